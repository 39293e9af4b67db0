"""`@cuda.jit` kernels of numba-cuda."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from cuda.core import Stream
from numba import cuda
from numba.cuda.extending import register_jitable

from .. import _numba_cuda
from .._arrays import DeviceView
from .._call import Meta, Placement, mapped
from .._config import cdiv
from .._gpu import bindings, call_driver, current_device, on_device
from .._store import code
from .._threads import on_large_stack
from . import access, native, packing
from .base import MAX_REGISTERS, Access, Compiled, Launch, PackedLaunch
from .jitted import Jitted, installed_version, saver
from .kernel import CompiledKernel, Limits, linking, refuse_device_function

_RESOURCES = {
    "registers": "NUM_REGS",
    "local_bytes": "LOCAL_SIZE_BYTES",
    "shared_bytes": "SHARED_SIZE_BYTES",
}


@functools.cache
def _teach_cdiv() -> None:
    register_jitable(cdiv)


class CudaKernel(Jitted):
    is_kernel = needs_gpu = True

    def __init__(self, dispatcher: Any) -> None:
        refuse_device_function(dispatcher)
        super().__init__(dispatcher)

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
            return _LinkedKernel(_numba_cuda.rebuild_kernel(stored[0]), names, stored[1], linked)

        _teach_cdiv()
        options = dict(self.function.targetoptions)
        options["link"] = list(options.get("link") or ())  # Numba appends to it.
        if operands.get(MAX_REGISTERS):
            options["max_registers"] = operands[MAX_REGISTERS]
        kernel = _numba_cuda.compile_kernel(function, types, **options)
        found = access.of_ptx(kernel.library.get_asm_str(), kernel.entry_name, names, types)
        device, save = current_device(), digest and saver(digest)

        def link() -> str | None:
            with on_device(device):
                _numba_cuda.link_kernel(kernel)
            return save(lambda: _numba_cuda.pickle_kernel(kernel, found)) if save else None

        # The linker needs neither the GIL nor Numba's lock: it runs while the next config is typed.
        return _LinkedKernel(kernel, names, found, on_large_stack(link))


class _LinkedKernel(CompiledKernel):
    """Launched by our own native code, or by Numba where that does more than pass arguments."""

    def __init__(
        self, kernel: Any, names: tuple[str, ...], found: Access | None, linked: Future[str | None]
    ) -> None:
        super().__init__(names)
        self.kernel, self._names, self._linked, self.access = kernel, names, linked, found
        self._headers: dict[int, bytes] = {}  # By device.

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
        if packer := self._packer:
            with contextlib.suppress(*packer.ERRORS):
                words = packer.pack(operands, self._headers[current_device()], placement)
                return PackedLaunch(words, packer.origins(operands), placement[3], self)
        return None

    def launch(self, placement: Placement, args: tuple[Any, ...]) -> None:
        grid, block, sharedmem, stream = placement
        handle = _numba_cuda.load_kernel(self.kernel)
        if sharedmem and self._packer:  # `Limits` has asked only for our own copy of the code.
            _allow_shared_memory(handle, current_device(), sharedmem)
        args = mapped(args, lambda arg: arg.to_numba() if type(arg) is DeviceView else arg)
        self.kernel.launch(args, grid, block, Stream.from_handle(stream), sharedmem)


def _attribute(name: str) -> int:
    return getattr(bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


def _allow_shared_memory(kernel: int, device: int, size: int) -> None:
    most = _attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
    if size > call_driver("cuKernelGetAttribute", most, kernel, device):
        call_driver("cuKernelSetAttribute", most, size, kernel, device)
