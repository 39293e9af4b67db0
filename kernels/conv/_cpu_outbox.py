"""Writing results past the caches, for a kernel whose tiles do not cover whole cache lines.

An ordinary store first reads its line from memory, which is a third of a convolution's traffic.
Here a *run* of neighbouring outputs is gathered in one half of a buffer, while the run before it
leaves the other half in whole lines, a few after each tile.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .. import _simd as simd
from .._simd import CACHE_LINE, VECTOR_BYTES, Pointer, Value, staged

LONGEST_RUN = 64 << 10  # bytes
_HALF = LONGEST_RUN + CACHE_LINE


class Transfer(NamedTuple):
    """Bytes that go from one address to another. Both are equally far into a cache line."""

    source: Any
    target: Any
    size: Any


class Outbox(NamedTuple):
    room: Any
    filling: Transfer
    leaving: Transfer


@staged
def reserve_outbox() -> Outbox:
    room = simd.address(simd.stack(2 * _HALF, np.uint8))
    return Outbox(room, Transfer(room, room, 0), Transfer(room, room, 0))


@staged
def send(outbox: Outbox, lines: Any) -> Outbox:
    """Write out up to this many lines of the run that is leaving."""
    source, target, size = outbox.leaving
    sent = simd.minimum(size, lines * CACHE_LINE)

    def line(n: Value, _: Any) -> None:
        here, there = (simd.at_address(at + n * CACHE_LINE, np.uint8) for at in (source, target))
        for i in range(0, CACHE_LINE, VECTOR_BYTES):
            simd.store_streaming(there, i, simd.load(here, i, VECTOR_BYTES))

    simd.loop(0, sent >> CACHE_LINE.bit_length() - 1, line, unroll=False)
    return outbox._replace(leaving=Transfer(source + sent, target + sent, size - sent))


def _trim(run: Transfer, bits: np.dtype) -> Transfer:
    """Store the elements that share a line with other runs, and return the rest."""
    source, target = (simd.at_address(at, bits) for at in run[:2])
    head = simd.minimum(-run.target & CACHE_LINE - 1, run.size)
    whole = (run.size - head) & -CACHE_LINE

    def copy(i: Value, _: Any) -> None:
        target[i] = source[i]
        simd.reload()  # or LLVM turns this short loop into a call to memcpy

    for start, stop in (0, head), (head + whole, run.size):
        simd.loop(start // bits.itemsize, stop // bits.itemsize, copy, unroll=False)
    return Transfer(run.source + head, run.target + head, whole)


@staged
def begin_run(outbox: Outbox, start: Pointer, count: Any) -> Outbox:
    """Start on the `count` outputs from `start`. Those of the last run must all be written."""
    room, filled, _ = send(outbox, _HALF)
    half = simd.where(filled.source < room + _HALF, room + _HALF, room)
    target = simd.address(start)
    run = Transfer(half + (target & CACHE_LINE - 1), target, count * start.bits.itemsize)
    simd.prefetch(start, count, 2, True)  # the line that it shares with the next run
    return Outbox(room, run, _trim(filled, start.bits))


@staged
def redirect(outbox: Outbox, place: Pointer) -> Pointer:
    """Where to write an output of the present run. With no run begun, that is `place` itself."""
    source, target, _ = outbox.filling
    return simd.at_address(simd.address(place) + (source - target), place.dtype)


@staged
def close_outbox(outbox: Outbox, anywhere: Pointer) -> None:
    """Write out all that is left. `anywhere` gives the outputs' dtype."""
    send(begin_run(outbox, anywhere, 0), _HALF)
    simd.fence()
