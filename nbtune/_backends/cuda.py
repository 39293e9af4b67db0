"""`@cuda.jit` kernels."""

from __future__ import annotations

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from cuda.bindings import driver as bindings

from .._arrays import DeviceView, layout
from .._call import Meta
from .._config import cdiv
from .._store import code
from . import access
from .base import MAX_REGISTERS, Compiled
from .geometry import Dim3
from .jitted import Jitted, installed_version
from .kernel import CompiledKernel, refuse_device_function
from .limits import Limits, linking
from .package import cuda, driver
from .packing import packer


@functools.cache
def _teach_cdiv() -> None:
    from numba.cuda.extending import register_jitable

    register_jitable(cdiv)


class CudaKernel(Jitted):
    is_kernel = needs_gpu = True

    def __init__(self, dispatcher: Any) -> None:
        refuse_device_function(dispatcher)
        super().__init__(dispatcher)

    def versions(self) -> tuple[Any, ...]:
        from numba.cuda.cudadrv import nvvm

        packages = ("numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink")
        packages_12 = ("nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12")
        installed = tuple(map(installed_version, packages + packages_12))
        return *super().versions(), installed, nvvm.NVVM().get_version()

    def typeof(self, operand: Any) -> Any:
        from numba.cuda import types
        from numba.cuda.np.numpy_support import from_dtype

        if isinstance(operand, DeviceView):
            order = layout(operand.shape, operand.strides, operand.dtype.itemsize)
            return types.Array(
                from_dtype(operand.dtype), len(operand.shape), order, operand.readonly
            )
        if isinstance(operand, tuple) and operand:
            return types.BaseTuple.from_types([*map(self.typeof, operand)], type(operand))
        return self.function.typeof_pyval(operand)

    def machine(self, operands: Meta) -> Any:
        return tuple(cuda.get_current_device().compute_capability), operands.get(MAX_REGISTERS)

    def build(
        self, function: Any, names: tuple[str, ...], types: Any, operands: Meta, digest: Any
    ) -> Compiled:
        from numba.cuda import serialize
        from numba.cuda.dispatcher import _Kernel

        linked: Future[Any] = Future()
        if digest and (stored := code.load(digest)) is not None:
            linked.set_result(None)
            return _LinkedKernel(
                self.python.__name__, _Kernel._rebuild(**stored[0]), names, stored[1], linked
            )

        _teach_cdiv()
        options = dict(self.function.targetoptions)
        options["link"] = list(options.get("link") or ())  # Numba appends to it.
        if operands.get(MAX_REGISTERS):
            options["max_registers"] = operands[MAX_REGISTERS]
        kernel = _Kernel(function, types, **options)
        found = access.of_ptx(kernel.library.get_asm_str(), kernel.entry_name, names, types)
        capability, device = kernel.library._ensure_cc(None), cuda.gpus.current
        save = code.saver(digest)

        def link() -> None:
            with device:
                kernel.library.get_cubin(capability)
            if digest:
                save(lambda: serialize.dumps((kernel._reduce_states(), found)))

        # The linker needs neither the GIL nor Numba's lock: it runs while the next config is typed.
        pool = ThreadPoolExecutor(1)
        linked = pool.submit(link)
        pool.shutdown(wait=False)
        return _LinkedKernel(self.python.__name__, kernel, names, found, linked)


class _LinkedKernel(CompiledKernel):
    def __init__(
        self, name: str, kernel: Any, names: tuple[str, ...], found: Any, linked: Future[Any]
    ) -> None:
        super().__init__(name, names)
        self.kernel, self._linked, self.access = kernel, linked, found
        if not kernel.extensions:
            kernel._prepare_args = packer(kernel._prepare_args)

    def load(self) -> Limits:
        with linking():
            self._linked.result()
        self.kernel.bind()
        function, device = self.kernel.library.get_cufunc(), cuda.get_current_device().id
        used = function.attrs
        attribute = bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        return Limits(
            {"registers": used.regs, "local_bytes": used.local, "shared_bytes": used.shared},
            used.maxthreads,
            lambda size: driver.cuKernelSetAttribute(attribute, size, function.handle, device),
        )

    def launch(self, grid: Dim3, block: Dim3, stream: Any, sharedmem: int, args: Any) -> None:
        # The kernel's own launch skips the dispatcher's typing, which the key has done already.
        self.kernel.launch(args, grid, block, stream, sharedmem)
