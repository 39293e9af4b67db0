"""The CUDA kernels that keep a tile of outputs in each thread's registers.

A thread reads each input of its tile once, in vectors, and adds it to every output that it reaches.
Neighbouring tiles read each other's borders again, from the L1 cache.
"""

from __future__ import annotations

from typing import Any

from numba import cuda

from nbtune import constexpr

from ..primitives import (
    convert,
    fma,
    index,
    index_range,
    load,
    pointer,
    registers,
    shared,
    shuffle_down,
    shuffle_up,
    store,
    unroll,
)
from ._cuda_common import (
    Array,
    Index,
    Ints,
    Pointer,
    activate,
    advance,
    as_indices,
    inside,
    load_afresh,
    repeat,
    split,
    thread_number,
)

GROUP_CHANNELS = 64  # the most channels that a block of `channel_tiles` takes


def channel_tiles(
    x: Array,
    w: Array,
    bias: Array,
    out: Array,
    sizes: Ints,
    x_steps: Ints,
    out_steps: Ints,
    SPEC: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    """Channels last: ROWS x COLUMNS pixels by one vector of channels.

    A block takes neighbouring vectors of channels along x, and neighbouring tiles along y.
    Its weights stay in shared memory: in registers, a 5 x 5 filter's would take 80 and spill.
    """
    DOWN, ACROSS, V, SOURCE = SPEC.rows, SPEC.columns, SPEC.vector, SPEC.source_vector
    HEIGHT, WIDTH = (ROWS - 1) * DOWN.step + DOWN.size, (COLUMNS - 1) * ACROSS.step + ACROSS.size
    LEAP = ACROSS.pitch - (ACROSS.step - 1) * ACROSS.dilation
    TALL, WIDE = ROWS * DOWN.spacing, COLUMNS * ACROSS.spacing
    batch, height, width, out_height, out_width, channels, top, left, biased = as_indices(
        sizes, SPEC.wide
    )
    x_image, x_row, x_column, x_channel = as_indices(x_steps, SPEC.wide)
    out_image, out_row, out_column, _ = as_indices(out_steps, SPEC.wide)

    lanes, tiles = index(cuda.blockDim.x), index(cuda.blockDim.y)
    number, first = split(batch * 0 + cuda.blockIdx.x, (channels // V + lanes - 1) // lanes)
    first *= lanes * V
    channel = first + index(cuda.threadIdx.x) * V
    filters = shared(SPEC.taps * GROUP_CHANNELS, SPEC.dtype)
    own = filters + index(cuda.threadIdx.x) * V
    if SPEC.taps_last:
        count = min(lanes * V, channels - first) * SPEC.taps
        for item in index_range(lanes * cuda.threadIdx.y + cuda.threadIdx.x, count, lanes * tiles):
            c, tap = split(item, SPEC.taps)
            filters[tap * GROUP_CHANNELS + c] = pointer(w)[first * SPEC.taps + item]
    elif channel < channels:
        for tap in index_range(cuda.threadIdx.y, SPEC.taps, tiles):
            store(
                own + tap * GROUP_CHANNELS, load(advance(pointer(w), tap * channels + channel), V)
            )
    cuda.syncthreads()

    number, column = split(number * tiles + cuda.threadIdx.y, (out_width + WIDE - 1) // WIDE)
    number, row = split(number, (out_height + TALL - 1) // TALL)
    column = column * WIDE + number % ACROSS.spacing
    row = row * TALL + number // ACROSS.spacing % DOWN.spacing
    image = number // (ACROSS.spacing * DOWN.spacing)
    if (image >= batch) | (channel >= channels):
        return

    sums = registers(ROWS * COLUMNS * V, x)
    for v in unroll(V):
        (start,) = load(pointer(bias) + channel + v, 1, biased != 0)
        for n in unroll(ROWS * COLUMNS):
            sums[n * V + v] = start

    def add_row(r: Index, sums: Pointer, filters: Pointer, source: Pointer, place: Any) -> None:
        first_row, first_column, height, width, x_row, x_column = place
        values = registers(WIDTH * SOURCE, source)
        y = first_row + (r // DOWN.step * DOWN.pitch + r % DOWN.step * DOWN.dilation)
        pixel = advance(source, y * x_row)
        for c in unroll(WIDTH):
            z = first_column + (c // ACROSS.step * ACROSS.pitch + c % ACROSS.step * ACROSS.dilation)
            store(values + c * SOURCE, load(pixel, SOURCE, inside(y, height * inside(z, width))))
            pixel = advance(pixel, x_column * (ACROSS.dilation if (c + 1) % ACROSS.step else LEAP))
        for i in unroll(ROWS):
            ky = r - i * DOWN.step
            if inside(ky, DOWN.size):
                for kx in unroll(ACROSS.size):
                    tap = filters + (ky * ACROSS.size + kx) * GROUP_CHANNELS
                    weights = load_afresh(tap, V) if SPEC.taps > 9 else load(tap, V)
                    for n in unroll(COLUMNS * V):
                        value = values[(n // V * ACROSS.step + kx) * SOURCE + n % V * SOURCE // V]
                        sums[i * COLUMNS * V + n] = fma(
                            weights[n % V], value, sums[i * COLUMNS * V + n]
                        )

    place = row * DOWN.stride - top, column * ACROSS.stride - left, height, width, x_row, x_column
    source = pointer(x) + (
        image * x_image + place[1] * x_column + channel // SPEC.multiplier * x_channel
    )
    repeat(HEIGHT, add_row, (sums, own, source, place))

    activate(SPEC.epilogue, sums, ROWS * COLUMNS * V)
    target = pointer(out) + (image * out_image + channel)
    for i in unroll(ROWS):
        y = row + i * DOWN.spacing
        line = advance(target, y * out_row)
        for j in unroll(COLUMNS):
            z = column + j * ACROSS.spacing
            wanted = inside(y, out_height * (z < out_width))
            store(advance(line, z * out_column), load(sums + (i * COLUMNS + j) * V, V), wanted)


def row_tiles(
    x: Array,
    w: Array,
    bias: Array,
    out: Array,
    sizes: Ints,
    x_steps: Ints,
    out_steps: Ints,
    SPEC: constexpr,
    ROWS: constexpr,
) -> None:
    """Channels first: ROWS rows by `SPEC.run` columns, so that a warp reads whole lines."""
    DOWN, ACROSS, V, COLUMNS = SPEC.rows, SPEC.columns, SPEC.source_vector, SPEC.run
    HEIGHT, TALL = (ROWS - 1) * DOWN.step + DOWN.size, ROWS * DOWN.spacing
    PIECE = min(COLUMNS, SPEC.vector)
    VECTORS = (SPEC.phase + (COLUMNS - 1) * ACROSS.stride + ACROSS.reach + V - 1) // V
    # With a stride, loading both neighbours' vectors too would take 14 values for each output.
    SHUFFLED = VECTORS == 3 and ACROSS.stride > 1 and COLUMNS * ACROSS.stride == V
    END = SPEC.phase + (COLUMNS - 1) * ACROSS.stride + ACROSS.reach
    batch, height, width, out_height, out_width, channels, top, left, biased = as_indices(
        sizes, SPEC.wide
    )
    x_image, x_row, x_column, x_channel = as_indices(x_steps, SPEC.wide)
    out_image, out_row, _, out_channel = as_indices(out_steps, SPEC.wide)

    number, column = split(thread_number(batch), (out_width + COLUMNS - 1) // COLUMNS)
    number, row = split(number, (out_height + TALL - 1) // TALL)
    column, row = column * COLUMNS, row * TALL + number % DOWN.spacing
    image, channel = split(number // DOWN.spacing, channels)
    if image >= batch:
        return

    sums, weights = registers(ROWS * COLUMNS, x), registers(SPEC.taps, x)
    start = load(pointer(bias) + channel, 1, biased != 0)
    for n in unroll(ROWS * COLUMNS):
        sums[n] = start[0]
    for tap in unroll(SPEC.taps):
        weights[tap] = advance(pointer(w), channel * SPEC.taps)[tap]

    def add_row(r: Index, sums: Pointer, weights: Pointer, source: Pointer, place: Any) -> None:
        first_row, first_column, height, width, x_row, x_column, left_end, right_end, limits = place
        values = registers(VECTORS * V, source)
        y = first_row + (r // DOWN.step * DOWN.pitch + r % DOWN.step * DOWN.dilation)
        line = advance(source, y * x_row)
        if SHUFFLED:
            store(values + V, load(line + V, V, inside(y, limits[1])))
            zero = convert(0, values[V])
            for n in unroll(SPEC.phase, V):
                passed = shuffle_up(values[n + V], 1)
                values[n] = zero if left_end else passed
            for n in unroll(2 * V, END):
                passed = shuffle_down(values[n - V], 1)
                values[n] = zero if right_end else passed
            for c in unroll(0, 3, 2):
                if inside(y, limits[c]):
                    store(values + c * V, load(line + c * V, V))
        else:
            for c in unroll(VECTORS):
                present = inside(y, height * inside(first_column + c * V, width))
                vector = advance(line, c * x_column) if V == 1 else line + c * V
                store(values + c * V, load(vector, V, present))
        for i in unroll(ROWS):
            ky = r - i * DOWN.step
            if inside(ky, DOWN.size):
                for kx in unroll(ACROSS.size):
                    for j in unroll(COLUMNS):
                        value = values[SPEC.phase + j * ACROSS.stride + kx * ACROSS.dilation]
                        n = i * COLUMNS + j
                        sums[n] = fma(weights[ky * ACROSS.size + kx], value, sums[n])

    corner = row * DOWN.stride - top, column * ACROSS.stride - left - SPEC.phase
    first = image * x_image + channel // SPEC.multiplier * x_channel + corner[1] * x_column
    # A thread at either end of its row or its warp has no neighbour on that side.
    lane = index(cuda.threadIdx.x) % 32
    left_end = (column == 0) | (lane == 0)
    right_end = (column + COLUMNS >= out_width) | (lane == 31)
    limits = registers(3, height)  # how many of the image's rows it loads each vector from
    for c in unroll(3):
        loads = (c == 1) | (left_end if c == 0 else right_end)
        limits[c] = height * (loads & inside(corner[1] + c * V, width))
    place = (corner[0], corner[1], height, width, x_row, x_column, left_end, right_end, limits)
    repeat(HEIGHT, add_row, (sums, weights, pointer(x) + first, place))

    activate(SPEC.epilogue, sums, ROWS * COLUMNS)
    target = pointer(out) + (image * out_image + channel * out_channel + column)
    for i in unroll(ROWS):
        y = row + i * DOWN.spacing
        for j in unroll(0, COLUMNS, PIECE):
            wanted = (y < out_height) & ((j == 0) | (column + j < out_width))
            store(advance(target, y * out_row) + j, load(sums + (i * COLUMNS + j), PIECE), wanted)


def one_output(
    x: Array,
    w: Array,
    bias: Array,
    out: Array,
    sizes: Ints,
    x_steps: Ints,
    out_steps: Ints,
    SPEC: constexpr,
) -> None:
    """One output for each thread: any filter and view, and the most threads for small images."""
    DOWN, ACROSS = SPEC.rows, SPEC.columns
    batch, height, width, out_height, out_width, channels, top, left, biased = as_indices(
        sizes, SPEC.wide
    )
    x_image, x_row, x_column, x_channel = as_indices(x_steps, SPEC.wide)
    out_image, out_row, out_column, out_channel = as_indices(out_steps, SPEC.wide)

    number = thread_number(batch)
    if SPEC.channels_last:
        number, channel = split(number, channels)
    number, column = split(number, out_width)
    image, row = split(number, out_height)
    if not SPEC.channels_last:
        image, channel = split(image, channels)
    if image >= batch:
        return

    total = registers(1, x)
    store(total, load(pointer(bias) + channel, 1, biased != 0))
    source = pointer(x) + (image * x_image + channel // SPEC.multiplier * x_channel)
    for ky in index_range(DOWN.size):
        y = row * DOWN.stride - top + (row * 0 + ky) * DOWN.dilation
        for kx in index_range(ACROSS.size):
            z, tap = (
                column * ACROSS.stride - left + (row * 0 + kx) * ACROSS.dilation,
                ky * ACROSS.size + kx,
            )
            at = channel * SPEC.taps + tap if SPEC.taps_last else tap * channels + channel
            (value,) = load(
                source + (y * x_row + z * x_column), 1, inside(y, height) & inside(z, width)
            )
            total[0] = fma(pointer(w)[at], value, total[0])
    activate(SPEC.epilogue, total, 1)
    at = image * out_image + row * out_row + column * out_column + channel * out_channel
    pointer(out)[at] = total[0]
