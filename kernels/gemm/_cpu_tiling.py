"""How the CPU kernel cuts a product into blocks that suit the caches and the threads."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _simd as simd
from .._simd import CACHE_LINE, Value, compile_time, loop
from ._cpu_packing import cdiv
from ._spec import GemmSpec

TALLEST_BLOCK = 1024  # rows: packing B again for each block then costs about 1%
FEW_ROWS = 128  # the tallest block of the methods that do not pack B
TURNED_WIDTH = 384  # columns whose sums wait in the cache to be transposed
SERIAL_WORK = 400_000  # multiply-adds that take less time than handing half to another thread
# What a block pays for each of its columns and rows, in multiply-adds for each step of k.
COLUMN_COST, ROW_COST = 8, 4


class BlockGrid(NamedTuple):
    """The run-time result: blocks `down` and `across` each product, and their scratch memory."""

    threads: Any
    down: Any
    across: Any
    depth: Any  # of one step along k
    b_room: Any  # where packed B starts; packed A comes first
    sums_room: Any
    room: Any  # elements for each thread


def _round_up(size: Any, unit: int) -> Any:
    return cdiv(size, unit) * unit


@compile_time
@dataclass(frozen=True)
class Blocking:
    """A config, for one spec. A register tile is `rows` by `vectors`."""

    spec: GemmSpec
    method: str
    rows: int
    vectors: int
    depth: int  # the most of k that one step takes
    block_kb: int  # what a block keeps in the cache: the packed matrix, or else the sums

    @property
    def lanes(self) -> int:
        return simd.lanes_of(self.spec.accumulator)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def line(self) -> int:
        return CACHE_LINE // self.spec.accumulator.itemsize

    @property
    def pitch(self) -> int:
        """Of packed A: an odd number of cache lines, so that rows spread over the cache's sets."""
        return (cdiv(self.depth, self.line) | 1) * self.line

    @property
    def unit(self) -> tuple[int, int]:
        """The height and width that every block but the last is a multiple of."""
        if self.method == "turned":
            return self.columns, math.lcm(self.rows, self.lanes)
        return self.rows, self.columns

    def panel_height(self, depth: Value) -> Value:
        """Of packed B: room for a transposed square's overrun, and odd like `pitch`."""
        return _round_up(depth, self.lanes) + 1

    def _largest_block(self, m: Value, depth: Value) -> tuple[Any, Any]:
        elements = self.block_kb * 1024 // self.spec.accumulator.itemsize
        if self.method == "packed":
            return TALLEST_BLOCK, elements // simd.maximum(depth, self.depth // 4)
        if self.method == "turned":
            return simd.minimum(elements // depth, FEW_ROWS), TURNED_WIDTH
        return FEW_ROWS, elements // simd.minimum(_round_up(m, self.unit[0]), FEW_ROWS)

    def rooms(self, height: Value, width: Value, k: Value, depth: Value) -> list[Value]:
        """The elements that a block needs for packed A, packed B and its sums."""
        if self.method == "turned":
            height, width = width, height
        a_rows = height if self.method == "direct" else self.rows
        a = simd.maximum(_round_up(a_rows, self.lanes) * self.pitch, self.columns * self.lanes)
        b_columns = {"packed": width, "turned": width, "direct": self.columns}.get(self.method, 0)
        b = self.panel_height(depth) * b_columns
        sums = (height + self.rows) * width
        if self.method == "packed":
            sums = simd.where(k > depth, sums, self.rows * self.columns)
        return [_round_up(size, self.line) for size in (a, b, sums)]

    def cut(self, sizes: tuple[Value, ...], team: Value) -> BlockGrid:
        """Equal steps along k, and the blocks with which the threads end soonest."""
        batch, m, n, k = sizes
        some = simd.maximum(k, 1)
        depth = simd.minimum(_round_up(cdiv(some, cdiv(some, self.depth)), self.lanes), self.depth)
        threads = simd.where(batch * (m + COLUMN_COST) * n * some > SERIAL_WORK, team, 1)
        units = cdiv(m, self.unit[0]), cdiv(n, self.unit[1])
        fewest = [
            cdiv(count, cdiv(largest, unit))
            for count, largest, unit in zip(
                units, self._largest_block(m, depth), self.unit, strict=True
            )
        ]

        def size(down: Value, across: Value) -> tuple[Value, Value]:
            return cdiv(units[0], down) * self.unit[0], cdiv(units[1], across) * self.unit[1]

        def consider(down: Value, best: list[Value]) -> list[Value]:
            waves = cdiv(batch * down * fewest[1], threads)
            across = simd.minimum(units[1], waves * threads // (batch * down))
            height, width = size(down, across)
            cost = waves * (height * width + COLUMN_COST * width + ROW_COST * height)
            pairs = zip((cost, down, across), best, strict=True)
            return [simd.where(cost < best[0], new, old) for new, old in pairs]

        last = simd.minimum(units[0] + 1, fewest[0] + threads)
        _, down, across = loop(fewest[0], last, consider, [2**63 - 1, *fewest], unroll=False)
        a, b, sums = self.rooms(*size(down, across), k, depth)
        return BlockGrid(threads, down, across, depth, a, a + b, a + b + sums + 2 * self.line)
