"""How many blocks fit on a multiprocessor at once, and what keeps more from fitting."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .._config import cdiv
from .._gpu import numba_cuda

WARP = 32
MOST_THREADS, MOST_REGISTERS = 1024, 255  # For a block; for a thread.
_SCHEDULERS = 4  # Each has its own share of the registers, and holds whole warps.
_REGISTER_STEP, _SHARED_STEP = 8, 128


class Gpu(NamedTuple):
    """A GPU's count of multiprocessors, and what each of them holds."""

    multiprocessors: int
    threads: int
    blocks: int
    registers: int
    shared_bytes: int
    reserved_bytes: int  # The shared memory that the system takes for each block.
    float64_slowdown: int

    def blocks_by(self, resources: Mapping[str, int]) -> dict[str, int]:
        """The blocks that each resource has room for."""
        warps = cdiv(resources["threads"], WARP)
        registers = cdiv(max(resources["registers"], 1), _REGISTER_STEP) * _REGISTER_STEP
        shared = cdiv(shared_bytes(resources) + self.reserved_bytes, _SHARED_STEP) * _SHARED_STEP
        return {
            "block": min(self.blocks, self.threads // WARP // warps),
            "registers": self.registers // _SCHEDULERS // WARP // registers * _SCHEDULERS // warps,
            "shared": self.shared_bytes // max(shared, 1),
        }

    def occupancy(self, resources: Mapping[str, int]) -> float:
        """The share of a multiprocessor's threads that the kernel can keep on it."""
        return min(self.blocks_by(resources).values()) * resources["threads"] / self.threads

    def registers_for(self, blocks: int, threads: int) -> int:
        """The most registers for each thread with which so many blocks fit."""
        warps = cdiv(blocks * cdiv(threads, WARP), _SCHEDULERS) * _SCHEDULERS
        most = self.registers // WARP // warps // _REGISTER_STEP * _REGISTER_STEP
        return min(most, MOST_REGISTERS)

    def shared_bytes_for(self, blocks: int) -> int:
        """The most shared memory for each block with which so many fit."""
        return self.shared_bytes // blocks // _SHARED_STEP * _SHARED_STEP - self.reserved_bytes


def shared_bytes(resources: Mapping[str, int]) -> int:
    return resources["shared_bytes"] + resources.get("dynamic_shared_bytes", 0)


def current_gpu() -> Gpu:
    device = numba_cuda().get_current_device()
    return Gpu(*(getattr(device, name) for name in _ATTRIBUTES))


_ATTRIBUTES = (
    "MULTIPROCESSOR_COUNT",
    "MAX_THREADS_PER_MULTIPROCESSOR",
    "MAX_BLOCKS_PER_MULTIPROCESSOR",
    "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "RESERVED_SHARED_MEMORY_PER_BLOCK",
    "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO",
)
