"""The CUDA strategies and their tilings, raced as one operation set."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from math import gcd, prod
from typing import Any

from numba import cuda

from kernels._operands import Call, alignment, flat
from kernels.conv._cuda_common import Array, Ints
from kernels.conv._cuda_registers import GROUP_CHANNELS, channel_tiles, one_output, row_tiles
from kernels.conv._cuda_shared import BlockTile, shared_tiles
from kernels.conv._form import Axis, Form
from kernels.conv._problem import Problem
from nbtune import Config, OperationSet, autotune, cdiv

Meta = Any

VECTOR_BYTES = 16
WARP = 32
BLOCK = 128
SHARED_BYTES = 48 << 10
MOST_REGISTERS = 200  # for a tile's sums and the weights and inputs that are in use at one time
MOST_UNROLLED = 3200  # multiply-adds in a thread's straight-line code
NARROW = 2**31 - 2**22  # 32-bit indices stay below this, which leaves room for a tile's overhang
LONGEST_STEP = 2**16  # strides and dilations beyond this are left to the plain kernel


def _tiles(axis: Axis, outputs: int, size: int) -> int:
    return cdiv(outputs, size * axis.spacing) * axis.spacing


def _can_tile(axis: Axis, outputs: int, size: int) -> bool:
    """Whether tiles of `size` are legal along an axis, and not mostly empty."""
    return axis.stride * axis.dilation <= LONGEST_STEP and size * axis.spacing <= 4 * outputs + 8


def _fits(form: Form, threads: int, held: int, outputs: int) -> bool:
    words = held * form.dtype.itemsize // 4
    small = words <= MOST_REGISTERS and outputs * form.taps <= MOST_UNROLLED
    return small and (form.wide or threads < NARROW)


@lru_cache(maxsize=4096)
def _channel_block(form: Form, channels: int) -> tuple[int, int]:
    """Threads on neighbouring channels, for about a cache line with none idle; and tiles."""
    vectors, line = channels // form.vector, GROUP_CHANNELS // 2 // form.vector
    even = (lanes for lanes in range(line, 2 * line + 1, 2) if vectors % lanes == 0)
    lanes = vectors if vectors <= 2 * line else next(even, line)
    # Whole warps: 12 lanes take 8 tiles, not 10.
    unit = WARP // gcd(lanes, WARP)
    return lanes, BLOCK // lanes // unit * unit or BLOCK // lanes


@lru_cache(maxsize=4096)
def _channel_blocks(form: Form, sizes: Ints, rows: int, columns: int) -> int:
    """The grid of `channel_tiles`, or 0 if it cannot run."""
    batch, _, _, height, width, channels, *_ = sizes
    if not (
        form.channels_last
        and _can_tile(form.rows, height, rows)
        and _can_tile(form.columns, width, columns)
    ):
        return 0
    if form.taps * GROUP_CHANNELS * form.dtype.itemsize > SHARED_BYTES:
        return 0
    lanes, together = _channel_block(form, channels)
    tiles = batch * _tiles(form.rows, height, rows) * _tiles(form.columns, width, columns)
    blocks = cdiv(tiles, together) * cdiv(channels // form.vector, lanes)
    held = (rows * columns + form.columns.slots(columns) + form.columns.size) * form.vector
    return blocks if _fits(form, blocks * BLOCK, held, rows * columns * form.vector) else 0


@lru_cache(maxsize=4096)
def _row_blocks(form: Form, sizes: Ints, rows: int) -> int:
    """The grid of `row_tiles`, or 0 if it cannot run."""
    span = form.phase + (form.run - 1) * form.columns.stride + form.columns.reach
    if form.channels_last or not _can_tile(form.rows, sizes[3], rows):
        return 0
    threads = sizes[0] * sizes[5] * _tiles(form.rows, sizes[3], rows) * cdiv(sizes[4], form.run)
    held = rows * form.run + min(rows, form.rows.size) * form.columns.size + span
    return cdiv(threads, BLOCK) if _fits(form, threads, held, rows * form.run) else 0


_block_tile = lru_cache(maxsize=4096)(BlockTile)


@lru_cache(maxsize=4096)
def _shared_blocks(tile: BlockTile, sizes: Ints) -> int:
    """The grid of `shared_tiles`, or 0 if it cannot run."""
    form, (batch, _, _, height, width, channels, *_) = tile.form, sizes
    if tile.nbytes > SHARED_BYTES or (tile.span + tile.filter_width) * form.dtype.itemsize > 512:
        return 0
    return batch * cdiv(channels, tile.planes) * cdiv(height, tile.rows) * cdiv(width, tile.columns)


def _channel_grid(meta: Meta) -> int:
    return _channel_blocks(meta["FORM"], meta["sizes"], meta["ROWS"], meta["COLUMNS"])


def _row_grid(meta: Meta) -> int:
    return _row_blocks(meta["FORM"], meta["sizes"], meta["ROWS"])


def _tile_of(meta: Meta) -> BlockTile:
    return _block_tile(meta["FORM"], meta["PLANES"], meta["ROWS"], meta["COLUMNS"], meta["DEPTH"])


def _shared_grid(meta: Meta) -> int:
    return _shared_blocks(_tile_of(meta), meta["sizes"])


def _shared_suits(meta: Meta) -> bool:
    """Whether a tiling is legal, and plausible: it has the layout's and the image's shape."""
    form, (_, _, _, height, width, *_) = meta["FORM"], meta["sizes"]
    planes, rows, columns = meta["PLANES"], meta["ROWS"], meta["COLUMNS"]
    if form.channels_last:
        suits = planes >= 4 and (rows == 1) == (height == 1) and form.taps > 9
    elif height == 1:
        suits = rows == 1
    else:
        suits = (
            rows > 1
            and min(height, width, 32) / 2 < min(rows, columns)
            and rows < 2 * max(height, 8)
        )
    return suits and _shared_grid(meta) > 0


def _outputs(meta: Meta) -> int:
    batch, _, _, height, width, channels, *_ = meta["sizes"]
    return batch * height * width * channels


tuned = OperationSet(
    "depthwise_cuda",
    key=[lambda meta: meta["sizes"][:6], lambda meta: meta["x_steps"]],
    outputs=["out"],
    flops=lambda meta: 2 * _outputs(meta) * meta["FORM"].taps,
    nbytes=lambda meta: (
        (prod(meta["sizes"][:3]) * meta["sizes"][5] // meta["FORM"].multiplier + _outputs(meta))
        * meta["x"].dtype.itemsize
    ),
)
tuned.candidate(
    autotune(
        configs=[Config(ROWS=r, COLUMNS=c) for r, c in ((4, 4), (2, 8), (2, 4), (2, 2), (1, 4))],
        grid=_channel_grid,
        block=lambda meta: _channel_block(meta["FORM"], meta["sizes"][5]),
        when=lambda meta: _channel_grid(meta) > 0,
    )(cuda.jit(channel_tiles))
)
tuned.candidate(
    autotune(
        configs=[Config(ROWS=rows, block=BLOCK) for rows in (8, 12, 4, 1)],
        grid=_row_grid,
        when=lambda meta: _row_grid(meta) > 0 and (meta["ROWS"] > 1 or meta["sizes"][3] < 4),
    )(cuda.jit(row_tiles))
)
tuned.candidate(
    autotune(
        configs=[
            Config(
                PLANES=planes,
                ROWS=rows,
                COLUMNS=columns,
                DEPTH=depth,
                block=planes * rows * columns // (4 * depth),
            )
            for planes, rows, columns, depth in (
                (1, 32, 32, 2),
                (1, 32, 32, 4),
                (2, 16, 16, 1),
                (8, 8, 8, 1),
                (4, 8, 16, 1),
                (8, 16, 16, 2),
                (4, 1, 128, 1),
            )
        ],
        heuristics={"TILE": _tile_of},
        grid=_shared_grid,
        when=_shared_suits,
    )(cuda.jit(shared_tiles))
)
tuned.candidate(
    autotune(configs=[Config(block=256)], grid=lambda meta: cdiv(_outputs(meta), 256))(
        cuda.jit(one_output)
    )
)


def _widest(itemsize: int, aligned: int, size: int, steps: Ints, inner: int) -> int:
    """The longest vector along axis `inner` of an array, such that every one is aligned."""
    if steps[inner] != 1:
        return 1
    others = [step for axis, step in enumerate(steps) if axis != inner]
    return gcd(VECTOR_BYTES // itemsize, aligned // itemsize, size, *others)


@lru_cache(maxsize=1024)
def _geometry(
    problem: Problem,
    itemsize: int,
    strides: tuple[Ints, Ints],
    aligned: Ints,
    biased: bool,
    taps_last: bool,
) -> tuple[Any, ...]:
    form, x_shape, out_shape = problem.form, problem.x_shape, problem.out_shape
    x_steps, out_steps = (
        _steps(problem, x_shape, strides[0]),
        _steps(problem, out_shape, strides[1]),
    )
    inner = 3 if form.channels_last else 2
    source = _widest(itemsize, aligned[0], x_shape[inner], x_steps, inner)
    vector = _widest(itemsize, aligned[2], out_shape[inner], out_steps, inner)
    phase = 0
    if form.channels_last:
        # A vector of outputs must come from one input channel, or from a whole vector of them.
        multiplier = form.multiplier
        vector = gcd(
            vector,
            aligned[1] // itemsize,
            multiplier * source if multiplier in (1, 2, 4) else multiplier,
        )
        source = cdiv(vector, multiplier)
    else:
        phase = -problem.padding[1] % source

    # Offsets are also worked out for the padding, and for outputs that a tile has too many.
    axes = form.rows, form.columns
    padded = [x_shape[1 + i] + problem.padding[i] + axes[i].reach + axes[i].pitch for i in (0, 1)]
    spans = [
        sum(size * max(step, 1) for size, step in zip(shape, steps, strict=True))
        for shape, steps in (
            ((x_shape[0] - 1, *padded, x_shape[3]), x_steps),
            (out_shape, out_steps),
        )
    ]
    wide = max(*spans, form.taps * out_shape[3]) >= NARROW
    sizes = (*x_shape[:3], *out_shape[1:], *problem.padding, int(biased))
    form = replace(
        form, vector=vector, source_vector=source, phase=phase, taps_last=taps_last, wide=wide
    )
    return sizes, x_steps, out_steps, form


def launch_of(
    call: Call, problem: Problem, layout: str, x: Array, w: Array, bias: Array, out: Array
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


def _steps(problem: Problem, shape: Ints, strides: Ints) -> Ints:
    """Strides for (batch, row, column, channel); 0 along an axis of one element."""
    steps = problem.steps(strides)
    return tuple(step if size > 1 else 0 for size, step in zip(shape, steps, strict=True))
