"""Copying, filling and comparing arrays where they lie, without touching the gaps in them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import DeviceView, Shape, View, address, is_inexact
from .._backends import target_for
from .._backends.regions import (
    CHUNK_BYTES,
    Array,
    NoRoom,
    allocate,
    axis_order,
    derived,
    empty_like,
    fetch,
    halves,
    is_gapless,
    lie_alike,
    nbytes,
    span,
    transfer,
    view_at,
)
from .._gpu import call_driver

Bounds = tuple[float, float]  # rtol and atol

_CHUNK = 1 << 16  # Elements that NumPy compares at a time, to stay in the cache.
_BLOCK, _MOST_BLOCKS = 256, 1024
# The bits of the fraction and of the exponent.
_FORMATS = {"float16": (10, 5), "bfloat16": (7, 8), "float32": (23, 8), "float64": (52, 11)}


def copy(target: View, source: View) -> None:
    """`target[...] = source`, for arrays of one shape and type, with any strides."""
    there = [view for view in (target, source) if isinstance(view, DeviceView) and view.size]
    if len(there) == 2 and not lie_alike(target, source):
        places = (n for view in there for n in (view.ptr, *view.strides))
        _launch("copy_words", there, math.gcd(8, target.dtype.itemsize, *places))
    elif len(there) != 1 or is_gapless(there[0]):
        transfer(target, source)
    else:
        for to, part in _chunks([target, source], there[0], CHUNK_BYTES // target.dtype.itemsize):
            memory = allocate(nbytes(to), on_gpu=True, share=1)
            packed = derived(memory, lambda raw: raw.view(to.dtype).reshape(to.shape))  # noqa: B023
            copy(packed, part)
            copy(to, packed)


def _chunks(views: Sequence[View], leading: View, most: int) -> Iterator[Sequence[View]]:
    """Matching parts of at most so many elements, in the order of the memory of `leading`."""
    shape = views[0].shape
    if views[0].size <= max(most, 1):
        yield views
        return
    for parts in halves(*views, axis=next(a for a in axis_order(leading) if shape[a] > 1)):
        yield from _chunks(parts, leading, most)


def constant(like: View, pattern: bytes) -> View:
    """An array beside `like` whose bytes repeat `pattern`. It takes the room of one element."""
    element: View = np.resize(np.frombuffer(pattern, np.uint8), like.dtype.itemsize)
    if isinstance(like, DeviceView):
        values, element = element, allocate(element.size, on_gpu=True, share=1)
        transfer(element, values)
    return view_at(address(element), like.shape, (0,) * like.ndim, like.dtype, element)


def fill(view: View, pattern: bytes) -> None:
    """Make each element's bytes repeat a `pattern` of one or two."""
    own, width = span(view), len(pattern)
    is_whole = not (own.start % width or view.dtype.itemsize % width)
    if isinstance(view, DeviceView) and own and is_whole and is_gapless(view):
        value = int.from_bytes(pattern, "little")
        call_driver("cuCtxSynchronize")
        call_driver(f"cuMemsetD{8 * width}", own.start, value, len(own) // width)
        call_driver("cuCtxSynchronize")
    else:
        copy(view, constant(view, pattern))


def snapshot(view: View) -> View:
    """A copy of an array: beside it if there is room, else on the host. Raises `NoRoom`."""
    try:
        kept = empty_like(view, isinstance(view, DeviceView))
    except NoRoom:
        kept = empty_like(view, on_gpu=False, share=0.9)
    copy(kept, view)
    return kept


def read(view: View) -> Array:
    """An array's values on the host, which need not be a copy."""
    if isinstance(view, np.ndarray):
        return view
    if len(span(view)) <= max(2 * nbytes(view), _CHUNK):
        return fetch(view)
    copy(found := np.empty(view.shape, view.dtype), view)
    return found


def at_hand(view: View) -> View:
    """An array where it is best compared: a small one on the host, and a large one where it is."""
    return read(view) if nbytes(view) <= CHUNK_BYTES else view


def sample(view: View, most: int = 4096) -> Array:
    """At most so many of the elements, spread over the array."""
    steps, counts = [1] * view.ndim, list(view.shape)
    while math.prod(counts) > most:
        axis = counts.index(max(counts))
        steps[axis] = 2 * steps[axis] + 1
        counts[axis] = -(-view.shape[axis] // steps[axis])
    if not view.size:
        return np.empty(0, view.dtype)
    view = fetch(view) if isinstance(view, DeviceView) and len(span(view)) <= CHUNK_BYTES else view
    index: Any = (*(slice(None, None, step) for step in steps), ...)
    return read(derived(view, lambda array: array[index])).flatten()


def fields(view: View) -> list[View]:
    """An array, or the fields of a record array."""
    dtype = view.dtype
    if not dtype.names or not view.size:
        return [view]
    if is_inexact(dtype):
        return [derived(view, lambda array: array.view(dtype.name))]
    parts = (derived(view, lambda array: array[name]) for name in dtype.names)  # noqa: B023
    return [field for part in parts for field in fields(part)]


def widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.itemsize == 2 else array


class Tally(NamedTuple):
    """How many of an array's values are not as expected, and of those how many are of each kind."""

    wrong: int = 0
    untouched: int = 0  # As before the run, where a number or a marked element's value is due.
    zero: int = 0  # Where a number is due.
    nan: int = 0  # Where a finite number is due. Markers do not count.
    infinite: int = 0  # Likewise.
    example: Shape = ()  # The index of one.


def tally(got: View, expected: View, before: View, bounds: Bounds | None, marked: bool) -> Tally:
    """Compare arrays of one shape, within `bounds` or else bit for bit.

    `before` is what `got` held before the run. If that was a marker, it equals only itself.
    """
    views = [got, expected, before]
    if _suit_gpu(views):
        return _tally_on_gpu(views, bounds, marked)
    order = axis_order(got)
    views = [derived(view, lambda array: array.transpose(order)) for view in views]
    counts, start, first = np.zeros(5, np.int64), 0, None
    for parts in _chunks(views, views[0], _CHUNK):
        a, b = read(parts[0]), read(parts[1])
        if a.dtype != b.dtype or a.tobytes() != b.tobytes():
            with np.errstate(all="ignore"):
                kinds = _kinds(a.ravel(), b.ravel(), read(parts[2]).ravel(), bounds, marked)
            counts += [np.count_nonzero(kind) for kind in kinds]
            if first is None and counts[0]:
                first = start + int(kinds[0].argmax())
        start += a.size
    return Tally() if first is None else Tally._make([*counts.tolist(), _index(first, got)])


def are_equal(a: View, b: View) -> bool:
    """Whether two arrays of one shape hold the same bits."""
    if a.dtype != b.dtype:
        return False
    return all(
        not _tally_on_gpu([x, y, y], None, marked=False).wrong
        if _suit_gpu([x, y])
        else all(read(p).tobytes() == read(q).tobytes() for p, q in _chunks([x, y], x, _CHUNK))
        for x, y in zip(fields(a), fields(b), strict=True)
    )


def _suit_gpu(views: Sequence[View]) -> bool:
    dtype = views[0].dtype
    return (dtype.kind in "biuc" or dtype.name in _FORMATS) and all(
        isinstance(v, DeviceView) and v.dtype == dtype and v.size and v.layout.is_aligned
        for v in views
    )


def _kinds(a: Array, b: Array, old: Array, bounds: Bounds | None, marked: bool) -> list[Array]:
    """Which elements are of each of the kinds in a `Tally`. `tally_words` does this on a GPU."""
    untouched = _same_bits(a, old)
    if not is_inexact(a.dtype) and not is_inexact(b.dtype):
        is_rough = bounds and a.dtype.kind in "iu"
        wrong = ~np.isclose(a, b, *bounds) if bounds and is_rough else (a != b) & ~_same_bits(a, b)
        return [wrong, wrong & untouched, wrong & (a == np.zeros_like(a)), wrong[:0], wrong[:0]]
    x, y = widened(a), widened(b)
    wrong = ~np.isclose(x, y, *bounds, equal_nan=True) if bounds else ~_same_bits(a, b)
    if marked:
        wrong |= untouched != _same_bits(b, old)
    if not wrong.any():
        return [wrong] * 5
    is_number, is_finite = wrong & ~np.isnan(y), wrong & np.isfinite(y)
    kinds = [wrong, untouched & (wrong if marked else is_number), is_number & (x == 0)]
    return [*kinds, is_finite & np.isnan(x) & ~(untouched & marked), is_finite & np.isinf(x)]


def _same_bits(a: Array, b: Array) -> Array:
    if a.dtype != b.dtype:
        return np.zeros(a.shape, bool)
    word = f"u{math.gcd(a.itemsize, 8)}"
    return (a.view(word) == b.view(word)).reshape(a.size, -1).all(axis=1)


def _index(number: int, view: View) -> Shape:
    """The index of the element that comes so far along, from the slowest axis to the fastest."""
    order = axis_order(view)
    found = np.unravel_index(number, [view.shape[axis] for axis in order])
    return tuple(int(found[order.index(axis)]) for axis in range(view.ndim))


def _tally_on_gpu(views: Sequence[View], bounds: Bounds | None, marked: bool) -> Tally:
    got, dtype = views[0], views[0].dtype
    if dtype.kind == "c":
        real = np.finfo(dtype).dtype
        parts = [derived(view, lambda array: array[..., None].view(real)) for view in views]
        found = _tally_on_gpu(parts, bounds, marked)
        return found._replace(wrong=min(found.wrong, got.size), example=found.example[:-1])
    counts = derived(allocate(48, on_gpu=True, share=1), lambda raw: raw.view(np.int64))
    transfer(counts, np.array([0, 0, 0, 0, 0, got.size], np.int64))
    rtol, atol = bounds if bounds and dtype.kind != "b" else (0.0, -1.0)
    wrap = 2.0 ** (8 * dtype.itemsize) * (dtype.kind == "u")
    options = {"format": _FORMATS.get(dtype.name, (0, 0)), "bounds": (float(rtol), float(atol))}
    _launch("tally_words", views, dtype.itemsize, **options, wrap=wrap, marked=marked, out=counts)
    *found, first = fetch(counts).tolist()
    return Tally._make([*found, _index(first, got)]) if found[0] else Tally()


def _launch(name: str, views: Sequence[View], width: int, **others: Any) -> None:
    """Run one of `cuda_device`'s kernels over matching words of arrays of one shape."""
    from .._backends import cuda_device

    first = views[0]
    axes: list[tuple[int, list[int]]] = []  # The fastest first, each with every array's step.
    pairs = [(first.shape[a], [v.strides[a] // width for v in views]) for a in axis_order(first)]
    for size, steps in [(first.dtype.itemsize // width, [1] * len(views)), *pairs[::-1]]:
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1]]:
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size > 1:
            axes.append((size, steps))
    shape, steps_of = zip(*axes or [(1, [0] * len(views))], strict=True)
    operands = {"shape": shape, "size": (size := math.prod(shape)), **others}
    for letter, view, own_steps in zip("abc", views, zip(*steps_of, strict=True), strict=False):
        own, word = span(view), np.dtype(f"i{width}")
        operands[letter] = view_at(own.start, (len(own) // width,), (width,), word, view)
        operands[f"{letter}_steps"] = *own_steps, (address(view) - own.start) // width
    grid = min(-(-size // _BLOCK), _MOST_BLOCKS), 1, 1
    placement = grid, (_BLOCK, 1, 1), 0, 0
    launch = cuda_device.own_launch(target_for, getattr(cuda_device, name), operands, placement)
    call_driver("cuCtxSynchronize")
    launch()
    call_driver("cuCtxSynchronize")
