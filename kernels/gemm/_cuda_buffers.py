"""The epilogue whose results wait in shared memory for TMA to store them."""

from __future__ import annotations

from typing import Any

from numba import cuda
from numba.core import types
from numba.cuda.extending import overload

from .. import _expr
from ..primitives import index, load, pointer, store, tile_element, unroll
from ..primitives._index import Index
from ..primitives._memory import Pointer
from ._cuda_common import PIECE, WARP, Ints, Operands, Place, Strides, device, offset

UNKNOWN = -1  # for an operand's step along a row, where only its strides tell


def _pairs(operands: Operands, strides: Strides, steps: Ints, sizes: Ints, place: Place) -> Any:
    """In a kernel: each operand at (batch, row, column), and each at the next column.

    With a constant among `steps`, the pair's address takes one instruction in place of ten.
    """


@overload(_pairs, strict=False)
def _typed_pairs(operands: Operands, strides: Strides, steps: Any, sizes: Any, place: Place) -> Any:
    def none(operands: Operands, strides: Strides, steps: Ints, sizes: Ints, place: Place) -> Any:
        return (), ()

    def scalar(operands: Operands, strides: Strides, steps: Ints, sizes: Ints, place: Place) -> Any:
        first, second = _pairs(operands[1:], strides[1:], steps[1:], sizes, place)
        return operands[:1] + first, operands[:1] + second

    def array(operands: Operands, strides: Strides, steps: Ints, sizes: Ints, place: Place) -> Any:
        step = strides[0][-1] if steps[0] == UNKNOWN else steps[0]
        row = pointer(operands[0]) + offset(strides[0], sizes, place[0], place[1], index(0))
        source = row + place[2] * step
        first, second = _pairs(operands[1:], strides[1:], steps[1:], sizes, place)
        return load(source, 1) + first, load(source + step, 1) + second

    if not len(operands):
        return none
    return array if isinstance(operands[0], types.Array) else scalar


@device
def finish_in_buffer(
    sums: Pointer,
    buffer: Pointer,
    start: Index,
    operands: Operands,
    sizes: Ints,
    strides: Strides,
    steps: Ints,
    place: Place,
    epilogue: _expr.Program,
) -> None:
    """Runs the epilogue on 16 x PIECE of a warp's `sums`, into a tile from its column `start`.

    The tile belongs at `place`. Results beyond the output's edges take the nearest operands, and
    TMA leaves them out.
    """
    batch, top, left = place
    lane = index(cuda.threadIdx.x) % WARP
    down, across = lane // 4, lane % 4 * 2
    for at in unroll(0, PIECE // 2, 2):
        below, beside = at % 4 * 4, start + at // 4 * 8
        row = min(top + down + below, index(sizes[-3]) - 1)
        column = min(left + across + beside, index(sizes[-2]) - 2)
        first, second = _pairs(operands, strides[3:], steps, sizes, (batch, row, column))
        pair = _expr.apply(epilogue, sums[at], first), _expr.apply(epilogue, sums[at + 1], second)
        # The swizzle repeats after eight rows, so both rows share the arithmetic.
        store(tile_element(tile_element(buffer, below, 0), down, across + beside), pair)
