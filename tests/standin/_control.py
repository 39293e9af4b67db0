"""Changes the stand-in's options, reads its reports, and runs raw PTX."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ._native import Options, driver


@contextmanager
def options(**changes: object) -> Iterator[None]:
    """Change any option but `devices`, for this process, inside the block."""
    if "order" in changes:
        changes["reverse"] = ("forward", "reverse").index(changes.pop("order"))
    current = Options.in_dll(driver(), "standin_options")
    before = {name: getattr(current, name) for name in changes}
    try:
        for name, value in changes.items():
            setattr(current, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(current, name, value)


@dataclass(frozen=True)
class Fault:
    error: str  # such as "CUDA_ERROR_ILLEGAL_ADDRESS"
    message: str


def take_fault() -> Fault | None:
    """Run what is queued, and give the fault if there is one. The device then works again."""
    message, name = ctypes.create_string_buffer(2048), ctypes.c_char_p()
    if not (code := driver().standin_take_fault(message, ctypes.c_size_t(len(message)))):
        return None
    driver().cuGetErrorName(code, ctypes.byref(name))
    return Fault(name.value.decode(), message.value.decode(errors="replace"))


def take_unimplemented() -> str:
    """What was asked for and is not implemented, a line each, since this was last called."""
    lines = ctypes.create_string_buffer(4096)
    driver().standin_take_gaps(lines, ctypes.c_size_t(len(lines)))
    return lines.value.decode(errors="replace")


def last_refusal() -> str:
    """Why the driver last refused a launch, an allocation or a copy."""
    return driver().standin_refusal().decode(errors="replace")


def run_ptx(ptx: str, name: str, grid, block, *arguments, shared: int = 0) -> None:
    """Launch a kernel written in PTX, and wait for it. This works on a real GPU too.

    A NumPy array is copied to the device, passed as a pointer and copied back. A NumPy scalar is
    passed by value.
    """
    import numpy as np
    from cuda.bindings.driver import CUfunction_attribute
    from cuda.core import Device, LaunchConfig, ObjectCode, launch
    from numba import cuda

    from ._images import link_ptx

    ordinal = cuda.current_context().device.id
    device = Device(ordinal)
    kernel = ObjectCode.from_cubin(link_ptx(ptx.encode(), f"sm_{device.arch}")).get_kernel(name)
    limit = CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    cuda.cudadrv.driver.driver.cuKernelSetAttribute(limit, shared, kernel.handle, ordinal)

    copies = {id(each): cuda.to_device(each) for each in arguments if isinstance(each, np.ndarray)}
    pointers = {key: each.__cuda_array_interface__["data"][0] for key, each in copies.items()}
    config = LaunchConfig(grid=grid, block=block, shmem_size=shared)
    launch(device.default_stream, config, kernel, *(pointers.get(id(e), e) for e in arguments))
    cuda.synchronize()
    for each in arguments:
        if id(each) in copies:
            copies[id(each)].copy_to_host(each)
