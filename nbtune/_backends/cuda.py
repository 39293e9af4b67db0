"""`@cuda.jit` kernels."""

from __future__ import annotations

import functools
import re
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver as bindings
from numba import cuda

from .._arrays import DeviceView, layout
from .._cache import code
from .._call import Call, Meta
from .._errors import Refused
from .._keys import cdiv
from . import access, geometry, streams, transfers
from .base import Compiled, Launch
from .jitted import Jitted, getter, installed_version

if TYPE_CHECKING:
    from .._candidates import Entry

_DEFAULT_SHARED_BYTES = 48 << 10  # A kernel must ask for more than this.


@functools.cache
def _teach_cdiv() -> None:
    from numba.cuda.extending import register_jitable

    register_jitable(cdiv)


class CudaKernel(Jitted):
    is_kernel = needs_gpu = True

    def __init__(self, dispatcher: Any) -> None:
        if dispatcher.targetoptions.get("device"):
            raise TypeError(
                f"{dispatcher.__name__} is a device function; put @autotune on the kernel that "
                f"calls it"
            )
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
        return tuple(cuda.get_current_device().compute_capability), operands.get("max_registers")

    def build(
        self, function: Any, names: tuple[str, ...], types: Any, operands: Meta, digest: Any
    ) -> Compiled:
        from numba.cuda import serialize
        from numba.cuda.dispatcher import _Kernel

        linked: Future[Any] = Future()
        if digest and (stored := code.load(digest)) is not None:
            linked.set_result(None)
            return _CompiledKernel(
                self.python.__name__, _Kernel._rebuild(**stored[0]), names, stored[1], linked
            )

        _teach_cdiv()
        options = dict(self.function.targetoptions)
        options["link"] = list(options.get("link") or ())  # Numba appends to it.
        if operands.get("max_registers"):
            options["max_registers"] = operands["max_registers"]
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
        return _CompiledKernel(self.python.__name__, kernel, names, found, linked)


class _Limits:
    """What one device lets one kernel launch."""

    def __init__(self, kernel: Any) -> None:
        kernel.bind()
        self.function = kernel.library.get_cufunc()
        self.device = device = cuda.get_current_device()
        self.grid = device.MAX_GRID_DIM_X, device.MAX_GRID_DIM_Y, device.MAX_GRID_DIM_Z
        self.block = device.MAX_BLOCK_DIM_X, device.MAX_BLOCK_DIM_Y, device.MAX_BLOCK_DIM_Z
        self.allowed: set[tuple[geometry.Dim3, int]] = set()
        self._dynamic = _DEFAULT_SHARED_BYTES - self.function.attrs.shared

    def allow(self, block: geometry.Dim3, sharedmem: int) -> None:
        threads, used = block[0] * block[1] * block[2], self.function.attrs
        if not 0 < threads <= self.device.MAX_THREADS_PER_BLOCK or _exceeds(block, self.block):
            raise Refused(
                f"a block of {block} is past the device's limit of "
                f"{self.device.MAX_THREADS_PER_BLOCK} threads and {self.block}"
            )
        if threads > used.maxthreads:
            raise Refused(
                f"a block of {threads} threads is too large: with {used.regs} registers per thread "
                f"and its launch bounds, this kernel allows {used.maxthreads}"
            )
        if sharedmem > self._dynamic:
            most = self.device.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            if used.shared + sharedmem > most:
                raise Refused(
                    f"it needs {used.shared + sharedmem} bytes of shared memory, and the device "
                    f"has {most} per block"
                )
            attribute = (
                bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            )
            streams.driver.cuKernelSetAttribute(
                attribute, sharedmem, self.function.handle, self.device.id
            )
            self._dynamic = sharedmem
        self.allowed.add((block, sharedmem))


def _exceeds(sizes: geometry.Dim3, limits: geometry.Dim3) -> bool:
    return sizes[0] > limits[0] or sizes[1] > limits[1] or sizes[2] > limits[2]


class _CompiledKernel(Compiled):
    def __init__(
        self, name: str, kernel: Any, names: tuple[str, ...], found: Any, linked: Future[Any]
    ) -> None:
        self._name, self._kernel, self._linked = name, kernel, linked
        self._pick = getter(names)
        self._limits: dict[int, _Limits] = {}
        self.access = found

    def loaded(self) -> Any:
        """Numba's kernel object, once the linker has finished with it."""
        try:
            self._linked.result()
        except Exception as error:
            if found := re.search(r"uses too much.*|Register allocation failed.*", str(error)):
                raise Refused(found[0].strip()) from None
            raise
        return self._kernel

    def prepare(self, meta: Meta, operands: Meta, call: Call, entry: Entry) -> Launch:
        device = streams.current_device()
        limits = self._limits.get(device)
        if limits is None:
            limits = self._limits[device] = _Limits(self.loaded())
        grid, block, sharedmem = geometry.resolve(self._name, meta, call.geometry, entry)
        if (block, sharedmem) not in limits.allowed:
            limits.allow(block, sharedmem)
        if _exceeds(grid, limits.grid):
            raise Refused(f"a grid of {grid} is past the device's limit of {limits.grid}")
        if 0 in grid:
            return geometry.nothing
        stream = streams.core_stream(streams.handle_for(call), device)
        args = self._pick(operands)
        if transfers.is_awkward(args):
            launch = functools.partial(
                self._kernel.launch,
                griddim=grid,
                blockdim=block,
                stream=stream,
                sharedmem=sharedmem,
            )
            return functools.partial(transfers.run_staged, launch, args)
        # The kernel's own launch skips the dispatcher's typing, which the key has done already.
        return functools.partial(self._kernel.launch, args, grid, block, stream, sharedmem)

    def resources(self) -> dict[str, int]:
        used = self._limits[streams.current_device()].function.attrs
        return {"registers": used.regs, "local_bytes": used.local, "shared_bytes": used.shared}
