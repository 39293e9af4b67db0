"""The CUDA strategies and their tilings, raced as one operation set."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from math import gcd, prod
from typing import Any, NamedTuple

from numba import cuda

from nbtune import Config, OperationSet, cdiv

from .._operands import Call, alignment, flat
from ._cuda_common import Array, Ints
from ._cuda_registers import GROUP_CHANNELS, channel_tiles, one_output, row_tiles
from ._cuda_shared import RUN, BlockTile, shared_tiles
from ._problem import ConvProblem
from ._spec import ConvSpec, FilterAxis
from ._strategy import Meta, Strategy

VECTOR_BYTES = 16
WARP = 32
BLOCK = 128
SHARED_BYTES = 48 << 10
MOST_REGISTERS = 200  # for a tile's sums and the weights and inputs that are in use at one time
MOST_UNROLLED = 3200  # multiply-adds in a thread's straight-line code
NARROW = 2**31 - 2**22  # 32-bit indices stay below this, which leaves room for a tile's overhang
LONGEST_STEP = 2**16  # strides and dilations beyond this are left to the plain kernel
FEWEST_BLOCKS = 256  # fewer leave a large GPU idle


class _Grid(NamedTuple):
    blocks: int
    obstacle: str | None


def _tiles(axis: FilterAxis, outputs: int, size: int) -> int:
    return cdiv(outputs, size * axis.spacing) * axis.spacing


def _tile_obstacle(
    spec: ConvSpec, sizes: Ints, threads: int, held: int, outputs: int
) -> str | None:
    """Why a thread cannot compute `outputs` with `held` values in registers, if it cannot."""
    if max(axis.stride * axis.dilation for axis in (spec.rows, spec.columns)) > LONGEST_STEP:
        return "the stride or the dilation is too large"
    if spec.rows.spacing > 4 * sizes[3] or spec.columns.spacing > 4 * sizes[4]:
        return "the dilation is so large that most threads would have no output"
    if (words := held * spec.dtype.itemsize // 4) > MOST_REGISTERS:
        return f"needs {words} registers"
    if outputs * spec.taps > MOST_UNROLLED:
        return f"would unroll {outputs * spec.taps} multiply-adds"
    return None if spec.wide or threads < NARROW else "needs too many threads"


@lru_cache(maxsize=4096)
def _channel_block(spec: ConvSpec, channels: int) -> tuple[int, int]:
    """Threads on neighbouring channels, for about a cache line with none idle; and tiles."""
    vectors, line = channels // spec.vector, GROUP_CHANNELS // 2 // spec.vector
    even = (lanes for lanes in range(line, 2 * line + 1, 2) if vectors % lanes == 0)
    lanes = vectors if vectors <= 2 * line else next(even, line)
    # Whole warps, unless that takes too many: 12 lanes take 16 tiles, not 10.
    unit = WARP // gcd(lanes, WARP)
    tiles = cdiv(BLOCK // lanes, unit) * unit
    return lanes, tiles if lanes * tiles <= 1.5 * BLOCK else BLOCK // lanes


@lru_cache(maxsize=4096)
def _channel_launch(spec: ConvSpec, sizes: Ints, rows: int, columns: int) -> _Grid:
    batch, _, _, height, width, channels, *_ = sizes
    if not spec.channels_last:
        return _Grid(0, "needs channels last")
    if spec.taps * GROUP_CHANNELS * spec.dtype.itemsize > SHARED_BYTES:
        return _Grid(0, "the weights do not fit in shared memory")
    lanes, together = _channel_block(spec, channels)
    tiles = batch * _tiles(spec.rows, height, rows) * _tiles(spec.columns, width, columns)
    blocks = cdiv(tiles, together) * cdiv(channels // spec.vector, lanes)
    held = (rows * columns + spec.columns.slots(columns) + spec.columns.size) * spec.vector
    return _Grid(
        blocks, _tile_obstacle(spec, sizes, blocks * BLOCK, held, rows * columns * spec.vector)
    )


@lru_cache(maxsize=4096)
def _row_launch(spec: ConvSpec, sizes: Ints, rows: int) -> _Grid:
    if spec.channels_last:
        return _Grid(0, "needs channels first")
    span = spec.phase + (spec.run - 1) * spec.columns.stride + spec.columns.reach
    threads = sizes[0] * sizes[5] * _tiles(spec.rows, sizes[3], rows) * cdiv(sizes[4], spec.run)
    held = rows * spec.run + min(rows, spec.rows.size) * spec.columns.size + span
    return _Grid(cdiv(threads, BLOCK), _tile_obstacle(spec, sizes, threads, held, rows * spec.run))


_block_tile = lru_cache(maxsize=4096)(BlockTile)


@lru_cache(maxsize=4096)
def _shared_launch(tile: BlockTile, sizes: Ints) -> _Grid:
    spec, (batch, _, _, height, width, channels, *_) = tile.spec, sizes
    if tile.nbytes > SHARED_BYTES:
        return _Grid(0, f"needs {tile.nbytes >> 10} KiB of shared memory")
    if (tile.span + tile.filter_width) * spec.dtype.itemsize > 512:
        return _Grid(0, "a row of the filter does not fit in registers")
    if spec.channels_last and tile.planes < 4:
        return _Grid(0, "needs channels first")
    planes = batch * cdiv(channels, tile.planes)
    return _Grid(planes * cdiv(height, tile.rows) * cdiv(width, tile.columns), None)


def _channels(meta: Meta) -> _Grid:
    return _channel_launch(meta["SPEC"], meta["sizes"], meta["ROWS"], meta["COLUMNS"])


def _rows(meta: Meta) -> _Grid:
    return _row_launch(meta["SPEC"], meta["sizes"], meta["ROWS"])


def _tile_of(meta: Meta) -> BlockTile:
    return _block_tile(meta["SPEC"], meta["PLANES"], meta["ROWS"], meta["COLUMNS"], meta["DEPTH"])


def _shared(meta: Meta) -> _Grid:
    return _shared_launch(_tile_of(meta), meta["sizes"])


def _outputs(meta: Meta) -> int:
    batch, _, _, height, width, channels, *_ = meta["sizes"]
    return batch * height * width * channels


def _prune_tiles(
    launch: Callable[[Meta], _Grid], configs: list[Config], meta: Meta
) -> list[Config]:
    """The three register tiles that do the least work, allowing for those that leave a GPU idle."""
    spec = meta["SPEC"]

    def cost(config: Config) -> float:
        rows, columns = config["ROWS"], config.get("COLUMNS", 1)
        loads = spec.rows.slots(rows) * spec.columns.slots(columns)
        work = rows * columns * spec.taps + 3 * loads + 30
        return max(launch({**meta, **config}).blocks, FEWEST_BLOCKS) * work

    return sorted(configs, key=cost)[:3]


def _prune_shared(configs: list[Config], meta: Meta) -> list[Config]:
    """The tiles that fetch and compute the least. One is enough for a filter that is small."""
    spec = meta["SPEC"]

    def cost(config: Config) -> float:
        tile = _tile_of({**meta, **config})
        # Channels last, a tile of fewer than eight channels wastes some of each sector.
        fetched = tile.height * tile.width * max(tile.planes, 8 * spec.channels_last)
        work = tile.planes * tile.rows * tile.columns * (spec.taps + 20 / tile.depth) + 8 * fetched
        return max(_shared_launch(tile, meta["sizes"]).blocks, FEWEST_BLOCKS) * work

    return sorted(configs, key=cost)[: 1 if spec.taps <= 25 else 3]


def shapes(meta: Meta) -> Ints:
    return meta["sizes"][:6]


tuned = OperationSet(
    "depthwise_cuda",
    key=[shapes, "x_steps"],
    outputs=["out"],
    flops=lambda meta: 2 * _outputs(meta) * meta["SPEC"].taps,
    nbytes=lambda meta: (
        (prod(meta["sizes"][:3]) * meta["sizes"][5] // meta["SPEC"].multiplier + _outputs(meta))
        * meta["x"].dtype.itemsize
    ),
)
_BLOCK_TILES = (  # planes, rows, columns, and rows for each thread
    (1, 32, 32, 2),
    (1, 32, 32, 4),
    (2, 16, 16, 1),
    (8, 8, 8, 1),
    (4, 8, 16, 1),
    (8, 16, 16, 2),
    (4, 1, 128, 1),
)
STRATEGIES = (
    Strategy(
        cuda.jit(channel_tiles),
        [Config(ROWS=r, COLUMNS=c) for r, c in ((2, 4), (4, 4), (2, 8), (2, 2), (1, 4))],
        lambda meta: _channels(meta).obstacle,
        partial(_prune_tiles, _channels),
        {
            "grid": lambda meta: _channels(meta).blocks,
            "block": lambda meta: _channel_block(meta["SPEC"], meta["sizes"][5]),
        },
    ),
    Strategy(
        cuda.jit(row_tiles),
        [Config(ROWS=rows, block=BLOCK) for rows in (8, 12, 4, 1)],
        lambda meta: _rows(meta).obstacle,
        partial(_prune_tiles, _rows),
        {"grid": lambda meta: _rows(meta).blocks},
    ),
    Strategy(
        cuda.jit(shared_tiles),
        [
            Config(PLANES=p, ROWS=r, COLUMNS=c, DEPTH=d, block=p * r * c // (RUN * d))
            for p, r, c, d in _BLOCK_TILES
        ],
        lambda meta: _shared(meta).obstacle,
        _prune_shared,
        {"grid": lambda meta: _shared(meta).blocks, "heuristics": {"TILE": _tile_of}},
    ),
    Strategy(
        cuda.jit(one_output),
        [Config(block=256)],
        lambda meta: None,
        lambda configs, meta: configs,
        {"grid": lambda meta: cdiv(_outputs(meta), 256)},
    ),
)
for _strategy in STRATEGIES:
    tuned.candidate(_strategy.autotuned())


def _widest(itemsize: int, aligned: int, size: int, steps: Ints, inner: int) -> int:
    """The longest vector along axis `inner` of an array, such that every one is aligned."""
    if steps[inner] != 1:
        return 1
    others = [step for axis, step in enumerate(steps) if axis != inner]
    return gcd(VECTOR_BYTES // itemsize, aligned // itemsize, size, *others)


@lru_cache(maxsize=1024)
def _geometry(
    problem: ConvProblem,
    itemsize: int,
    strides: tuple[Ints, Ints],
    aligned: Ints,
    biased: bool,
    taps_last: bool,
) -> tuple[Any, ...]:
    spec, x_shape, out_shape = problem.spec, problem.x_shape, problem.out_shape
    x_steps, out_steps = (
        _steps(problem, x_shape, strides[0]),
        _steps(problem, out_shape, strides[1]),
    )
    inner = 3 if spec.channels_last else 2
    source = _widest(itemsize, aligned[0], x_shape[inner], x_steps, inner)
    vector = _widest(itemsize, aligned[2], out_shape[inner], out_steps, inner)
    phase = 0
    if spec.channels_last:
        # A vector of outputs must come from one input channel, or from a whole vector of them.
        multiplier = spec.multiplier
        vector = gcd(
            vector,
            aligned[1] // itemsize,
            multiplier * source if multiplier in (1, 2, 4) else multiplier,
        )
        source = cdiv(vector, multiplier)
    else:
        phase = -problem.padding[1] % source

    # Offsets are also worked out for the padding, and for outputs that a tile has too many.
    axes = spec.rows, spec.columns
    padded = [x_shape[1 + i] + problem.padding[i] + axes[i].reach + axes[i].pitch for i in (0, 1)]
    spans = [
        sum(size * max(step, 1) for size, step in zip(shape, steps, strict=True))
        for shape, steps in (
            ((x_shape[0] - 1, *padded, x_shape[3]), x_steps),
            (out_shape, out_steps),
        )
    ]
    wide = max(*spans, spec.taps * out_shape[3]) >= NARROW
    sizes = (*x_shape[:3], *out_shape[1:], *problem.padding, int(biased))
    spec = replace(
        spec, vector=vector, source_vector=source, phase=phase, taps_last=taps_last, wide=wide
    )
    return sizes, x_steps, out_steps, spec


def launch_of(
    call: Call, problem: ConvProblem, layout: str, x: Array, w: Array, bias: Array, out: Array
) -> tuple[Any, tuple[Any, ...]]:
    """The quickest way to call `tuned`, and its arguments."""
    aligned = tuple([min(alignment(array), VECTOR_BYTES) for array in (x, w, out)])
    (x_flat, x_steps), (w_flat, _), (out_flat, out_steps) = flat(x), flat(w), flat(out)
    geometry = _geometry(
        problem,
        x.dtype.itemsize,
        (x_steps, out_steps),
        aligned,
        bias is not None,
        layout == "NCHW",
    )
    return tuned, (x_flat, w_flat, w_flat if bias is None else bias, out_flat, *geometry)


def _steps(problem: ConvProblem, shape: Ints, strides: Ints) -> Ints:
    """Strides for (batch, row, column, channel); 0 along an axis of one element."""
    steps = problem.steps(strides)
    return tuple(step if size > 1 else 0 for size, step in zip(shape, steps, strict=True))
