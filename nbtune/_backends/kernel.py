"""What compiled kernels of both CUDA packages share: a GPU's limits, and host arrays."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from .._call import Dim3, Meta, Placement
from .._errors import Refused
from .._gpu import current_device, numba_cuda
from . import regions
from .base import Compiled, Launch, nothing, watch
from .jitted import getter

_DEFAULT_SHARED_BYTES = 48 << 10  # A kernel must ask for more than this.
LINKER_REFUSAL = re.compile(r"uses too much.*|Register allocation failed.*")  # Only its log tells.


class CompiledKernel(Compiled):
    """It is loaded onto each device that it is `prepare`d for, while that is the current one."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._pick = getter(names)
        self._limits: dict[int, Limits] = {}

    @abc.abstractmethod
    def load(self) -> Limits:
        """Put the code on the current device."""

    @abc.abstractmethod
    def launch(self, placement: Placement, args: tuple[Any, ...]) -> None:
        """Launch the loaded code as its package does, which moves host arrays there and back."""

    def limits(self) -> Limits:
        if (device := current_device()) not in self._limits:
            self._limits[device] = self.load()
        return self._limits[device]

    def prepare(self, operands: Meta, placement: Placement) -> Launch:
        return self.preparer()(operands, placement)

    def preparer(self) -> Callable[[Meta, Placement], Launch]:
        check, launcher = self.limits().check, self.launcher()
        accepted: Placement | None = None  # The last one. Comparing is quicker than checking.

        def prepare(operands: Meta, placement: Placement) -> Launch:
            nonlocal accepted
            if placement != accepted:
                grid, block, sharedmem, _ = placement
                check(grid, block, sharedmem)
                if 0 in grid:
                    return nothing
                accepted = placement
            if watch.kernels is not None:
                watch.kernels.append(self)
            return launcher(operands, placement)

        return prepare

    def launcher(self) -> Callable[[Meta, Placement], Launch]:
        """What gives a launch on the current device, which is known to accept it."""
        return self._packages_launch

    def _packages_launch(self, operands: Meta, placement: Placement) -> Launch:
        args, launch = self._pick(operands), functools.partial(self.launch, placement)
        if regions.needs_staging(args, on_stream=bool(placement[3])):
            return functools.partial(regions.run_staged, launch, args)
        return functools.partial(launch, args)

    def resources(self) -> dict[str, int]:
        return dict(self.limits().resources)


def refuse_device_function(dispatcher: Any) -> None:
    if dispatcher.targetoptions.get("device"):
        raise TypeError(
            f"{dispatcher.__name__} is a device function; put @autotune on the kernel that calls it"
        )


class Limits:
    """What the current device lets one kernel launch. Asking first tells a refusal from a failure.

    `ask_for` raises the kernel's limit on dynamic shared memory. A kernel that synchronises its
    grid has `most_blocks(block, sharedmem)`, the number that the device can hold at once.
    """

    def __init__(
        self,
        resources: dict[str, int],
        most_threads: int,
        ask_for: Callable[[int], object],
        most_blocks: Callable[[Dim3, int], int] | None = None,
    ) -> None:
        self._most_blocks = most_blocks and functools.cache(most_blocks)
        self.resources, self._most_threads, self._ask_for = resources, most_threads, ask_for
        self._device = device = numba_cuda().get_current_device()
        self._grid = device.MAX_GRID_DIM_X, device.MAX_GRID_DIM_Y, device.MAX_GRID_DIM_Z
        self._block = device.MAX_BLOCK_DIM_X, device.MAX_BLOCK_DIM_Y, device.MAX_BLOCK_DIM_Z
        self._allowed: set[tuple[Dim3, int]] = set()
        self._dynamic = _DEFAULT_SHARED_BYTES - resources["shared_bytes"]

    def check(self, grid: Dim3, block: Dim3, sharedmem: int) -> None:
        if (block, sharedmem) not in self._allowed:
            self._allow(block, sharedmem)
        x, y, z = self._grid
        if grid[0] > x or grid[1] > y or grid[2] > z:
            raise Refused(f"a grid of {grid} is past the device's limit of {self._grid}")
        if self._most_blocks and math.prod(grid) > (most := self._most_blocks(block, sharedmem)):
            raise Refused(
                f"a grid of {grid} is too large for a cooperative launch: the device holds "
                f"{most} blocks of {block} at once"
            )

    def _allow(self, block: Dim3, sharedmem: int) -> None:
        threads, most = block[0] * block[1] * block[2], self._device.MAX_THREADS_PER_BLOCK
        if not 0 < threads <= most:
            raise Refused(
                f"a block of {threads} threads is outside the device's limit of 1 to {most}"
            )
        if any(map(operator.gt, block, self._block)):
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


@contextlib.contextmanager
def linking() -> Iterator[None]:
    """Turns the linker's complaints about resources into refusals."""
    try:
        yield
    except Exception as error:
        if found := LINKER_REFUSAL.search(str(error)):
            error.__traceback__ = None  # The linker's future keeps it, and it the call's arguments.
            raise Refused(found[0].strip()) from None
        raise
