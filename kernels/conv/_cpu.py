"""The CPU strategies and their tilings, raced as one operation set."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from nbtune import Config, OperationSet, cdiv

from .._operands import Call, flat
from .._operands.views import flattener
from .._simd import CACHE_LINE, REGISTERS, as_storage, lanes_of, team
from ._cpu_channels import channel_vectors
from ._cpu_common import Array, Ints
from ._cpu_rows import row_tile, row_vectors
from ._cpu_strips import PixelTile
from ._problem import ConvProblem
from ._spec import ConvSpec
from ._strategy import Meta, Strategy

LARGE_BYTES = 8 << 20  # a smaller output is better left in the caches for the next layer
L1_BYTES = 32 << 10
L2_BYTES = 256 << 10  # the part of it that a strip's ring and weights may take
STACK_BYTES = 576 << 10
PIPELINE = 8  # the sums that it takes to keep the multiply-add units busy

_WIDEST = (12, 8) if REGISTERS == 32 else (8,)
PIXEL_TILES = (  # columns, lines of channels, and whether to stream the output past the caches
    *((columns, 4, False) for columns in (*_WIDEST, *((14, 7) if REGISTERS == 32 else (7,)), 1)),
    *((columns, 1, False) for columns in (_WIDEST[0], 1)),
    *((columns, *rest) for columns in _WIDEST for rest in ((16, False), (4, True), (16, True))),
)
ROW_TILES = (  # rows x vectors
    ((4, 3), (12, 1), (7, 2), (1, 8), (1, 1))
    if REGISTERS == 32
    else ((4, 2), (8, 1), (1, 8), (1, 1))
)


def _plausible(costs: dict[Any, float], slack: float) -> list[Any]:
    """The cheapest tile, and the next if it comes close. Each takes most of a second to compile."""
    best = min(costs.values())
    return [
        tile for tile in sorted(costs, key=costs.__getitem__)[:2] if costs[tile] <= slack * best
    ]


def _pixel_tile(meta: Meta) -> PixelTile:
    return PixelTile(meta["SPEC"], meta["COLUMNS"], meta["LINES"], meta["STREAM"])


def _pixel_obstacle(meta: Meta) -> str | None:
    tile = _pixel_tile(meta)
    if not tile.spec.channels_last:
        return "needs channels last"
    if (
        tile.nbytes > (L2_BYTES if tile.lines > 1 else STACK_BYTES)
        and tile.columns * tile.lines > 1
    ):
        return f"needs {tile.nbytes >> 10} KiB of scratch memory"
    if tile.stream and (
        tile.line * meta["out"].itemsize != CACHE_LINE
        or any(step % tile.line for step in meta["steps"][4:7])
    ):
        return "streaming needs pixels that are whole cache lines apart"
    return None


def _prune_pixels(configs: list[Config], meta: Meta) -> list[Config]:
    legal = {_pixel_tile({**meta, **config}): config for config in configs}
    spec, shape = meta["SPEC"], meta["sizes"][4:8]

    def cost(tile: PixelTile) -> float:
        strips = cdiv(shape[2], tile.columns * spec.columns.spacing)
        return strips * (max(tile.columns, PIPELINE) * spec.columns.size + tile.width)

    # Shorter runs of channels waste the memory's bandwidth, unless the filter is large.
    compact = any(
        tile.lines == 4 and tile.nbytes <= 2 * L1_BYTES for tile in legal if tile.columns > 1
    )
    plain = [tile for tile in legal if tile.lines == (4 if compact else 1) and not tile.stream]
    tiles = _plausible({tile: cost(tile) for tile in plain}, 1.05)
    if compact and prod(shape) * meta["out"].itemsize >= LARGE_BYTES:
        # Long runs and streaming pay only for what comes from memory, in several lines a pixel.
        others = [t for t in legal if t not in plain and shape[3] > max(2, t.lines // 4) * t.line]
        least = min(map(cost, others), default=0)
        tiles += [tile for tile in others if tile.lines > 1 and cost(tile) == least][:3]
    return [legal[tile] for tile in tiles]


def _row_obstacle(meta: Meta) -> str | None:
    if meta["SPEC"].channels_last:
        return "needs channels first"
    fits = row_tile(meta["SPEC"], meta["ROWS"], meta["VECTORS"]).width
    return None if fits else "the tile's inputs do not fit its buffer"


def _prune_rows(configs: list[Config], meta: Meta) -> list[Config]:
    spec, (height, width) = meta["SPEC"], meta["sizes"][5:7]

    def cost(config: Config) -> float:
        rows, vectors = config["ROWS"], config["VECTORS"]
        count = cdiv(height, rows * spec.rows.spacing) * cdiv(width, vectors * spec.vector)
        loads = spec.rows.slots(rows) * vectors
        return count * (max(rows * vectors, PIPELINE) * spec.rows.size + loads)

    tiles = _plausible({c: cost(c) for c in configs if not c["STREAM"]}, 1.25)
    if prod(meta["sizes"][4:8]) * meta["out"].itemsize < LARGE_BYTES:
        return tiles
    streaming = [c for tile in tiles for c in configs if dict(c) == {**tile, "STREAM": True}]
    return tiles[:1] + streaming if streaming else tiles


def shapes(meta: Meta) -> Ints:
    return meta["sizes"][:8]


tuned = OperationSet(
    "depthwise_cpu",
    key=["team", shapes, "steps"],
    outputs=["out"],
    flops=lambda meta: 2 * prod(meta["sizes"][4:8]) * meta["SPEC"].taps,
    nbytes=lambda meta: (prod(meta["sizes"][:4]) + prod(meta["sizes"][4:8])) * meta["x"].itemsize,
)
STRATEGIES = (
    Strategy(
        njit(channel_vectors, nogil=True, error_model="numpy"),
        [Config(COLUMNS=c, LINES=n, STREAM=s) for c, n, s in PIXEL_TILES],
        _pixel_obstacle,
        _prune_pixels,
    ),
    Strategy(
        njit(row_vectors, nogil=True, error_model="numpy"),
        [
            *(Config(ROWS=r, VECTORS=v, STREAM=False) for r, v in ROW_TILES),
            *(Config(ROWS=r, VECTORS=v, STREAM=True) for r, v in ROW_TILES if r > 1),
        ],
        _row_obstacle,
        _prune_rows,
    ),
)
for _strategy in STRATEGIES:
    tuned.candidate(_strategy.autotuned())


def _power_of_two_up_to(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _spec(problem: ConvProblem) -> ConvSpec:
    """The problem's spec, with the widest vectors that its shape can fill."""
    spec = problem.spec
    lanes = lanes_of(spec.dtype)
    if not spec.channels_last:
        narrow = lanes > 8 and problem.out_shape[2] <= lanes // 2
        return replace(spec, vector=lanes // 2 if narrow else lanes)
    channels = problem.x_shape[3]
    source = min(lanes, _power_of_two_up_to(channels))
    outputs = channels * spec.multiplier
    # A vector of outputs may start in the middle of an input channel's.
    fed = outputs if source in (channels, lanes) else (source - 1) * spec.multiplier + 1
    line = min(CACHE_LINE // spec.dtype.itemsize, _power_of_two_up_to(fed))
    return replace(spec, vector=line, source_vector=source)


class _Layout(NamedTuple):
    """What all calls with one problem and one set of strides and flags share."""

    flatten_x: Callable[[Array], Array]
    flatten_out: Callable[[Array], Array]
    constants: tuple[Any, ...]
    shortcut: Callable[..., None]


def _flatten_half(array: Array) -> Array:
    return as_storage(flat(array)[0])


@lru_cache(maxsize=1024)
def _layout(
    problem: ConvProblem,
    taps_last: bool,
    strides: tuple[Ints, Ints],
    dtype: np.dtype,
    biased: bool,
    *_: Any,
) -> _Layout:
    """The last arguments are what else a shortcut must not be shared across."""
    spec, shapes = _spec(problem), (problem.x_shape, problem.out_shape)
    steps: list[int] = []
    flatteners = []
    for shape, given in zip(shapes, strides, strict=True):
        steps += problem.steps([stride // dtype.itemsize for stride in given])
        in_bytes = tuple(step * dtype.itemsize for step in steps[-4:])
        flatten = flattener(cuda=False, dtype=dtype, shape=shape, strides=in_bytes)
        flatteners.append(_flatten_half if dtype.itemsize == 2 else flatten)
    size, channels = spec.columns.size, problem.out_shape[3]
    steps += (size, 1, spec.taps) if taps_last else (size * channels, channels, 1)
    sizes = (*problem.x_shape, *problem.out_shape, *problem.padding, int(biased))
    return _Layout(flatteners[0], flatteners[1], (sizes, tuple(steps), spec), tuned.shortcut())


def launch_of(
    call: Call, problem: ConvProblem, layout: str, x: Array, w: Array, bias: Array, out: Array
) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The quickest way to call `tuned`, and its arguments."""
    scattered = x.strides[problem.inner_axis] != x.itemsize
    if scattered and problem.spec.channels_last and problem.x_shape[3] > 1:
        x = call.copy(x, order=problem.order)
    threads, w, biased = team(), w.ravel(), bias is not None
    bias = bias if biased else w
    if x.itemsize == 2:
        w, bias = as_storage(w), as_storage(bias)
    flatten_x, flatten_out, constants, shortcut = _layout(
        problem,
        layout == "NCHW",
        (x.strides, out.strides),
        x.dtype,
        biased,
        len(threads),
        x.flags.writeable,
        w.flags.writeable,
        bias.flags.writeable,
    )
    return shortcut, (threads, flatten_x(x), w, bias, flatten_out(out), *constants)
