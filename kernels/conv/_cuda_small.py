"""The CUDA kernels with nothing to tune: the ends of the two gradients, and a step of decoding."""

from __future__ import annotations

from typing import Any

from numba import cuda

from nbtune import constexpr, specialize

from .._codegen import PointerValue, Value, as_value, staged
from ..primitives import fma, index_range, load, pointer, registers, shared, store
from ._borders import sum_copies
from ._cuda_common import Array, activate, split, thread_number
from ._spec import ConvSizes, Dims

_VALUES, _SLICES = SUMMING_BLOCK = 8, 32  # a sector of neighbouring sums, by slices of the parts


@specialize
@cuda.jit
def add_parts(
    sums: Array, dw: Array, dbias: Array, counts: tuple[int, ...], steps: tuple[int, int]
) -> None:
    """`counts` are the parts, taps and channels of `sums`, and the range of a part to write."""
    parts, taps, channels, first, stop = counts
    number = first + cuda.blockIdx.x * _VALUES + cuda.threadIdx.x
    total, slices = registers(1, sums), shared(_VALUES * _SLICES, sums) + cuda.threadIdx.x
    for part in index_range(cuda.threadIdx.y, parts * (number < stop), _SLICES):
        total[0] += pointer(sums)[part * (taps + 1) * channels + number]
    slices[cuda.threadIdx.y * _VALUES] = total[0]
    cuda.syncthreads()
    if (cuda.threadIdx.y == 0) & (number < stop):
        for n in index_range(1, _SLICES):
            total[0] += slices[n * _VALUES]
        tap, channel = split(number, channels)
        if tap < taps:
            pointer(dw)[tap * steps[0] + channel * steps[1]] = total[0]
        else:
            pointer(dbias)[channel] = total[0]


@staged
def _folded(wide: PointerValue, place: Any, shape: Dims, steps: Dims, *rest: Any) -> Value:
    return sum_copies(wide.__getitem__, as_value(0, wide.dtype), Dims(*place), shape, steps, *rest)


@specialize
@cuda.jit
def fold(
    wide: Array,
    dx: Array,
    shape: Dims,
    wide_steps: Dims,
    steps: Dims,
    sides: tuple[tuple[int, int], ...],
    MULTIPLIER: constexpr,
    BORDER: constexpr,
    CHANNELS_LAST: constexpr,
) -> None:
    number = thread_number(shape.images)
    if CHANNELS_LAST:
        number, channel = split(number, shape.channels)
    number, column = split(number, shape.columns)
    number, row = split(number, shape.rows)
    image, layer = split(number, shape.layers)
    if not CHANNELS_LAST:
        image, channel = split(image, shape.channels)
    if image < shape.images:
        at = image * steps.images + layer * steps.layers + row * steps.rows
        pointer(dx)[at + column * steps.columns + channel * steps.channels] = _folded(
            wide, (image, row, column, channel, layer), shape, wide_steps, sides, MULTIPLIER, BORDER
        )


@specialize
@cuda.jit
def step(
    x: Array,
    w: Array,
    bias: Array,
    old: Array,
    new: Array,
    out: Array,
    sizes: ConvSizes,
    steps: tuple[Dims, ...],
    SPEC: constexpr,
) -> None:
    """`steps` are those of x, the old and the new state, which may be one, and the result."""
    HELD, GAP = SPEC.columns.reach - 1, SPEC.columns.dilation
    image, channel = split(thread_number(sizes.batch), sizes.channels)
    if image >= sizes.batch:
        return
    x_step, old_step, new_step, out_step = steps
    source = pointer(old) + (image * old_step.images + channel * old_step.channels)
    target = pointer(new) + (image * new_step.images + channel * new_step.channels)
    weights = pointer(w) + (channel * SPEC.taps if SPEC.taps_last else channel)
    tap_step = 1 if SPEC.taps_last else sizes.channels
    latest = pointer(x)[image * x_step.images + channel * x_step.channels]
    total = registers(1, x)
    store(total, load(pointer(bias) + channel, 1, sizes.biased != 0))
    for k in index_range(SPEC.taps - 1):
        total[0] = fma(weights[k * tap_step], source[k * GAP * old_step.columns], total[0])
    total[0] = fma(weights[(SPEC.taps - 1) * tap_step], latest, total[0])
    for i in index_range(1, HELD):
        target[(i - 1) * new_step.columns] = source[i * old_step.columns]
    target[(HELD - 1) * new_step.columns] = latest
    activate(SPEC.epilogue, total, 1)
    pointer(out)[image * out_step.images + channel * out_step.channels] = total[0]
