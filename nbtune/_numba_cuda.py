"""Every private part of numba-cuda that nbtune reaches.

Nothing here has a default, so a release of numba-cuda that renames a part fails loudly. It is
imported only inside functions, since it may be absent.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from types import FunctionType, SimpleNamespace
from typing import Any

from ._gpu import bindings, numba_cuda

Array = Any  # numba-cuda's DeviceNDArray or DeviceRecord
Kernel = Any  # its `_Kernel`: one function, compiled for some types
NumbaType = Any


def is_device_array_type(kind: type) -> bool:
    """Whether `kind` is that of numba-cuda's own device arrays or records."""
    home = "numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase"
    return any((base.__module__, base.__name__) == home for base in kind.__mro__)


# A number that stands for a device array's Numba type.
type_code: Callable[[Array], int] = operator.attrgetter("_numba_type_._code")


def simulated_contents(value: object) -> Any:
    """The NumPy array behind an array of Numba's simulator, or None for its other objects."""
    return value._ary if hasattr(type(value), "copy_to_host") else None  # type: ignore[attr-defined]


def device_array(address: int, size: int, layout: Any, owner: object, record: bool) -> Array:
    """A device array or record over `size` bytes that `owner` keeps alive."""
    from numba.cuda.cudadrv import devicearray, driver

    context = numba_cuda().gpus[layout.device].get_primary_context()
    memory = driver.MemoryPointer(context, bindings().CUdeviceptr(address), size, owner=owner)
    if record:
        return devicearray.DeviceRecord(layout.dtype, gpu_data=memory)
    return devicearray.DeviceNDArray(layout.shape, layout.strides, layout.dtype, gpu_data=memory)


def free_pending() -> None:
    """Free the memory of dead device arrays now, which Numba would do later."""
    numba_cuda().current_context().memory_manager.deallocations.clear()


def nvvm_version() -> tuple[int, int]:
    from numba.cuda.cudadrv import nvvm

    return nvvm.NVVM().get_version()


def array_type(dtype: Any, rank: int, order: str, readonly: bool) -> NumbaType:
    from numba.cuda import types
    from numba.cuda.np.numpy_support import from_dtype

    return types.Array(from_dtype(dtype), rank, order, readonly)


def tuple_type(items: list[NumbaType], kind: type) -> NumbaType:
    from numba.cuda import types

    return types.BaseTuple.from_types(items, kind)


def compile_without_context(capability: tuple[int, int]) -> None:
    """Let this process compile and link for such a GPU, and nothing else, from now on.

    Numba would make a context, which takes hundreds of megabytes of the GPU, to ask for its model.
    """
    from numba.cuda.cudadrv import devices

    context = SimpleNamespace(device=SimpleNamespace(compute_capability=capability))
    devices._runtime.get_or_create_context = lambda device: context
    devices._DeviceContextManager.__exit__ = lambda *arguments: None


def compile_kernel(function: FunctionType, types: tuple[NumbaType, ...], **options: Any) -> Kernel:
    from numba.cuda.dispatcher import _Kernel

    return _Kernel(function, types, **options)


def element_dtype(pointer: NumbaType) -> Any:
    """The NumPy type of what a `CPointer` points at, or bytes where there is none."""
    import numpy
    from numba.cuda.np.numpy_support import as_dtype

    try:
        return as_dtype(pointer.dtype)
    except Exception:  # Its kind differs between releases.
        return numpy.dtype("u1")


def holds_device_arrays(kernel: Kernel) -> bool:
    """Whether the code has the addresses of arrays that it found among its globals."""
    return bool(kernel.library.referenced_objects)


def dispatcher_of(original: Any, kernels: Iterable[Kernel], specialized: bool) -> Any:
    """A dispatcher with the function and the options of `original`, which holds these kernels."""
    dispatcher = type(original)(original.py_func, targetoptions=original.targetoptions)
    dispatcher.overloads.update({kernel.argument_types: kernel for kernel in kernels})
    dispatcher._specialized = specialized or original.specialized
    return dispatcher


def pickle_kernel(kernel: Kernel, *extras: object) -> bytes:
    """A pickle of (what `rebuild_kernel` takes, *extras)."""
    from numba.cuda import serialize

    return serialize.dumps((kernel._reduce_states(), *extras))


def rebuild_kernel(state: dict[str, Any]) -> Kernel:
    from numba.cuda.dispatcher import _Kernel

    return _Kernel._rebuild(**state)


def link_kernel(kernel: Kernel) -> bytes:
    """The kernel's machine code for the current device. It is linked once."""
    return bytes(kernel.library.get_cubin().code)


def needs_numbas_launch(kernel: Kernel) -> bool:
    """Whether Numba does more for the kernel than to load its code and pass its arguments."""
    from numba.cuda.memory_management import nrt

    hooks = kernel.library._setup_functions or kernel.library._teardown_functions
    extras = kernel.extensions or hooks or nrt.config.CUDA_NRT_STATS
    has_carveout = kernel.shared_memory_carveout is not None
    return bool(kernel.debug or kernel.cooperative or extras or has_carveout)


def load_kernel(kernel: Kernel) -> int:
    """Load the kernel as Numba does, and return the driver's handle of it."""
    kernel.bind()
    return int(kernel.library.get_cufunc().handle)


def files_of_extern(function: object) -> list[Any]:
    """What was given as `link` to `cuda.declare_device`."""
    from numba.cuda.descriptor import cuda_target

    [(_, lowering)] = cuda_target.target_context._defns[function].versions
    return [file for library in lowering.libs for file in library._linking_files]
