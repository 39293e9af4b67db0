"""`@cuda.jit` kernels of numba-cuda."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from cuda.core import Stream
from numba import cuda
from numba.cuda.extending import register_jitable

from .. import _numba, _numba_cuda
from .._arrays import DeviceView
from .._call import Meta, Placement, mapped
from .._config import cdiv
from .._gpu import bindings, call_driver, current_device, on_device
from .._premises import Premises
from .._store import code
from .._threads import on_large_stack
from . import access, assuming, native, packing
from .base import MAX_REGISTERS, Access, Compiled, Launch, PackedLaunch
from .jitted import Jitted, installed_version, saver
from .kernel import CompiledKernel, Limits, linking, refuse_device_function
from .pointers import pointer_value
from .remarks import remarks_on

_RESOURCES = {
    "registers": "NUM_REGS",
    "local_bytes": "LOCAL_SIZE_BYTES",
    "shared_bytes": "SHARED_SIZE_BYTES",
}
# The PTX by which threads wait for each other or exchange values, and calls of code not seen here.
_MEETS_OTHERS = re.compile(
    r"\b(bar|barrier|mbarrier|membar|fence|atom|red|shfl|vote|match|redux|nanosleep)\."
    r"|\.(volatile|relaxed|acquire|cv)\b|\.extern\s+\.func"
)


@functools.cache
def _teach_cdiv() -> None:
    register_jitable(cdiv)


class CudaKernel(Jitted):
    is_kernel = needs_gpu = True

    def __init__(self, dispatcher: Any) -> None:
        refuse_device_function(dispatcher)
        super().__init__(dispatcher)
        self.can_fold = not dispatcher.extensions  # Those may pass anything for an argument.

    def assuming(
        self, function: Any, premises: Premises, names: tuple[str, ...], types: Any
    ) -> Any:
        return assuming.with_premises(function, premises, names, types, cuda, is_kernel=True)

    def pointer_types(self) -> dict[str, Any]:
        declared = _numba.declared_signatures(self.function)[:1]
        pairs = (
            pair for each in declared for pair in zip(self._parameters, each.args, strict=True)
        )
        return {p.name: kind for p, kind in pairs if "CPointer" in _numba.class_names(type(kind))}

    def pointers(self) -> dict[str, Any]:
        return {name: _numba_cuda.element_dtype(t) for name, t in self.pointer_types().items()}

    def dispatcher(self, builds: Sequence[Any], specialized: bool = False) -> Any:
        return _numba_cuda.dispatcher_of(
            self.function, (build.kernel for build in builds), specialized
        )

    def versions(self) -> dict[str, Any]:
        packages = ("numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink")
        packages_12 = ("nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12")
        installed = {name: installed_version(name) for name in packages + packages_12}
        return super().versions() | {"packages": installed, "NVVM": _numba_cuda.nvvm_version()}

    def typeof(self, operand: Any) -> Any:
        if isinstance(operand, DeviceView):
            layout = operand.layout
            return _numba_cuda.array_type(layout.dtype, layout.ndim, layout.order, layout.readonly)
        if isinstance(operand, tuple) and operand:
            return _numba_cuda.tuple_type([*map(self.typeof, operand)], type(operand))
        return self.function.typeof_pyval(operand)

    def machine(self, operands: Meta) -> Any:
        return tuple(cuda.get_current_device().compute_capability), operands.get(MAX_REGISTERS)

    def build(
        self, function: Any, names: tuple[str, ...], types: Any, operands: Meta, digest: Any
    ) -> Compiled:
        linked: Future[str | None] = Future()
        if digest and (stored := code.load(digest)) is not None:
            linked.set_result(None)
            return _LinkedKernel(_numba_cuda.rebuild_kernel(stored[0]), names, linked, *stored[1:])

        _teach_cdiv()
        options = dict(self.function.targetoptions)
        options["link"] = list(options.get("link") or ())  # Numba appends to it.
        if operands.get(MAX_REGISTERS):
            options["max_registers"] = operands[MAX_REGISTERS]
        kernel = _numba_cuda.compile_kernel(function, types, **options)
        found = access.of_ptx(kernel.library.get_asm_str(), kernel.entry_name, names, types)
        remarks = remarks_on(kernel)
        device, save = current_device(), digest and saver(digest)

        def link() -> str | None:
            with on_device(device):
                _numba_cuda.link_kernel(kernel)
            return save(lambda: _numba_cuda.pickle_kernel(kernel, found, remarks)) if save else None

        # The linker needs neither the GIL nor Numba's lock: it runs while the next config is typed.
        return _LinkedKernel(kernel, names, on_large_stack(link), found, remarks)


class _LinkedKernel(CompiledKernel):
    """Launched by our own native code, or by Numba where that does more than pass arguments."""

    def __init__(
        self,
        kernel: Any,
        names: tuple[str, ...],
        linked: Future[str | None],
        found: Access | None,
        remarks: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(names)
        self.kernel, self._names, self._linked, self.access = kernel, names, linked, found
        self.remarks = remarks
        self._headers: dict[int, bytes] = {}  # By device.
        self._pointers = ["CPointer" in _numba.class_names(type(t)) for t in kernel.argument_types]

    def keeps_to_arguments(self) -> bool:
        is_opaque = self.kernel.debug or _numba_cuda.holds_device_arrays(self.kernel)
        return not is_opaque and not _MEETS_OTHERS.search(self.kernel.library.get_asm_str())

    @functools.cached_property
    def _packer(self) -> packing.Packer | None:
        if _numba_cuda.needs_numbas_launch(self.kernel):
            return None
        try:
            parameters = packing.parameters_of(self._names, self.kernel.argument_types)
        except packing.Unpackable:
            return None
        return packing.Packer(parameters)

    def wait_until_stored(self) -> None:
        self._linked.result()

    def load(self) -> Limits:
        with linking():
            self.not_stored = self._linked.result() or self.not_stored
        with on_device(device := current_device()):
            if self._packer is None:
                handle = _numba_cuda.load_kernel(self.kernel)
            else:  # Code that Numba loads would be lost when its context is reset.
                image, name = _numba_cuda.link_kernel(self.kernel), self.kernel.entry_name.encode()
                library = call_driver("cuLibraryLoadData", image, [], [], 0, [], [], 0)
                handle = int(call_driver("cuLibraryGetKernel", library, name))
                context, count = int(call_driver("cuCtxGetCurrent")), len(self._packer.parameters)
                self._headers[device] = native.cuda_header(handle, count, context)

            def attribute(name: str) -> int:
                return call_driver("cuKernelGetAttribute", _attribute(name), handle, device)

            return Limits(
                {resource: attribute(name) for resource, name in _RESOURCES.items()},
                attribute("MAX_THREADS_PER_BLOCK"),
                functools.partial(_allow_shared_memory, handle, device),
                self.kernel.max_cooperative_grid_blocks if self.kernel.cooperative else None,
            )

    def launcher(self) -> Callable[[Meta, Placement], Launch]:
        numbas = super().launcher()
        if self._packer is None:
            return numbas
        pack, header = self._packer.pack, self._headers[current_device()]
        launch = native.functions().launch

        def launcher(operands: Meta, placement: Placement) -> Launch:
            try:
                return functools.partial(launch, pack(operands, header, placement), placement[3])
            except packing.Packer.ERRORS:
                return numbas(operands, placement)

        return launcher

    def step(self, operands: Meta, placement: Placement) -> PackedLaunch | None:
        if (packer := self._packer) and not any(self._pointers):  # Their extent is not known.
            with contextlib.suppress(*packer.ERRORS):
                words = packer.pack(operands, self._headers[current_device()], placement)
                return PackedLaunch(words, packer.origins(operands), placement[3], self)
        return None

    def launch(self, placement: Placement, args: tuple[Any, ...]) -> None:
        grid, block, sharedmem, stream = placement
        handle = _numba_cuda.load_kernel(self.kernel)
        if sharedmem and self._packer:  # `Limits` has asked only for our own copy of the code.
            _allow_shared_memory(handle, current_device(), sharedmem)
        pairs = zip(args, self._pointers, strict=True)
        args = tuple(pointer_value(arg) if is_pointer else arg for arg, is_pointer in pairs)
        args = mapped(args, lambda arg: arg.to_numba() if type(arg) is DeviceView else arg)
        self.kernel.launch(args, grid, block, Stream.from_handle(stream), sharedmem)


def _attribute(name: str) -> int:
    return getattr(bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


def _allow_shared_memory(kernel: int, device: int, size: int) -> None:
    most = _attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
    if size > call_driver("cuKernelGetAttribute", most, kernel, device):
        call_driver("cuKernelSetAttribute", most, size, kernel, device)
