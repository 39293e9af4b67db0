"""Raw device memory, for the copies that a race runs on."""

from __future__ import annotations

from cuda.bindings import driver as bindings

from .package import cuda, driver


class DeviceBuffer:
    """Device memory that is returned the moment it is freed, which Numba's is not.

    It takes at most `share` of what is free: the rest is for launchers that allocate.
    """

    def __init__(self, size: int, share: float = 0.5) -> None:
        cuda.current_context().deallocations.clear()
        error, pointer = True, 0
        if size <= share * driver.cuMemGetInfo()[0]:
            error, pointer = bindings.cuMemAlloc(size)
        if error:
            raise MemoryError(f"no room on the device for {size} bytes")
        self.address, self.size = int(pointer), size

    def free(self) -> None:
        bindings.cuCtxSynchronize()
        bindings.cuMemFree(self.address)


def copy(to: int, to_gpu: bool, source: int, from_gpu: bool, size: int) -> None:
    """Copy bytes to, from or within the GPU, after all work on it and before any more."""
    driver.cuCtxSynchronize()
    function = f"cuMemcpy{'D' if from_gpu else 'H'}to{'D' if to_gpu else 'H'}"
    getattr(driver, function)(to, source, size)
    driver.cuCtxSynchronize()
