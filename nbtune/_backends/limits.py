"""What a GPU lets a kernel launch. Asking first keeps a refusal apart from a failure."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator

from .._errors import Refused
from .geometry import Dim3
from .package import cuda

_DEFAULT_SHARED_BYTES = 48 << 10  # A kernel must ask for more than this.


class Limits:
    """For one kernel on the current device. `ask_for` raises its limit on dynamic shared memory."""

    def __init__(
        self, resources: dict[str, int], most_threads: int, ask_for: Callable[[int], object]
    ) -> None:
        self.resources, self._most_threads, self._ask_for = resources, most_threads, ask_for
        self._device = device = cuda.get_current_device()
        self._grid = device.MAX_GRID_DIM_X, device.MAX_GRID_DIM_Y, device.MAX_GRID_DIM_Z
        self._block = device.MAX_BLOCK_DIM_X, device.MAX_BLOCK_DIM_Y, device.MAX_BLOCK_DIM_Z
        self._allowed: set[tuple[Dim3, int]] = set()
        self._dynamic = _DEFAULT_SHARED_BYTES - resources["shared_bytes"]

    def check(self, grid: Dim3, block: Dim3, sharedmem: int) -> None:
        if (block, sharedmem) not in self._allowed:
            self._allow(block, sharedmem)
        if _exceeds(grid, self._grid):
            raise Refused(f"a grid of {grid} is past the device's limit of {self._grid}")

    def _allow(self, block: Dim3, sharedmem: int) -> None:
        threads, most = block[0] * block[1] * block[2], self._device.MAX_THREADS_PER_BLOCK
        if not 0 < threads <= most:
            raise Refused(
                f"a block of {threads} threads is outside the device's limit of 1 to {most}"
            )
        if _exceeds(block, self._block):
            raise Refused(f"a block of {block} is past the device's limit of {self._block}")
        if threads > self._most_threads:
            raise Refused(
                f"a block of {threads} threads is too large: with {self.resources['registers']} "
                f"registers each and its launch bounds, this kernel allows {self._most_threads}"
            )
        if sharedmem > self._dynamic:
            needed = self.resources["shared_bytes"] + sharedmem
            if needed > (most := self._device.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN):
                raise Refused(
                    f"it needs {needed} bytes of shared memory, and the device has {most} per block"
                )
            self._ask_for(sharedmem)
            self._dynamic = sharedmem
        self._allowed.add((block, sharedmem))


def _exceeds(sizes: Dim3, limits: Dim3) -> bool:
    return sizes[0] > limits[0] or sizes[1] > limits[1] or sizes[2] > limits[2]


@contextlib.contextmanager
def linking() -> Iterator[None]:
    """Turns the linker's complaints about resources into refusals."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"uses too much.*|Register allocation failed.*", str(error)):
            raise Refused(found[0].strip()) from None
        raise
