"""Arguments without their arrays' values, and made-up arrays that lie in memory as those did."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from .._arrays import DeviceView, Layout, Shape, View, address, extent, is_inexact, view_of
from .._backends.regions import RegionCopy, fetch, regions
from .._call import is_transfer_hint, leaves, mapped
from .._gpu import numba_cuda, on_device

Fill = Literal["random", "zeros", "real"]
HostArray = np.ndarray[Any, Any]

_ALIGNMENT = 256
_PATTERN = 100_003  # Random values repeat after this many: drawing a billion takes too long.
_LARGEST = 8.0  # A long sum of products of such values still fits a float16.


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayOutline:
    """An array that lies `offset` bytes into the aligned buffer number `buffer`.

    `gpu` is None on the host. A `fill` of "real" is for values that cannot be made up. Those are
    in `values`, and never in a file.
    """

    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
    gpu: int | None
    library: str
    readonly: bool
    buffer: int
    offset: int
    fill: Fill = "random"
    values: HostArray | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class ObjectOutline:
    """An object that holds arrays, such as a fused plan with its weights.

    Its `__nbtune_split__()` gave `state`, which is JSON, and the arrays. Its class's
    `__nbtune_join__(state, arrays)` makes another.
    """

    kind: Any
    state: Any
    arrays: tuple[ArrayOutline, ...]


def outline(value: Any, fill: Callable[[object, View], Fill] = lambda *array: "random") -> Any:
    """`value` with an outline in place of each array. `fill(array, view)` says how to make it."""
    value = mapped(value, lambda leaf: leaf.value if is_transfer_hint(leaf) else leaf)
    views = {id(leaf): view for leaf in leaves(value) if (view := view_of(leaf)) is not None}
    places = {
        id(view): (index, address(view) - region.start + region.start % _ALIGNMENT)
        for index, region in enumerate(regions(views.values()))
        for view in region.views
    }

    def outlined(leaf: Any) -> Any:
        if hasattr(type(leaf), "__nbtune_split__"):
            with contextlib.suppress(TypeError):  # It holds code too, and stays whole.
                state, arrays = leaf.__nbtune_split__()
                return ObjectOutline(type(leaf), state, outline(tuple(arrays)))
        if (view := views.get(id(leaf))) is None or view.dtype.hasobject:
            return leaf
        how, layout = fill(leaf, view), Layout.of(view)
        library = "record" if isinstance(leaf, np.void) else type(leaf).__module__.partition(".")[0]
        return ArrayOutline(
            *(view.shape, view.strides, view.dtype, layout.device, library, layout.readonly),
            *places.get(id(view), (0, 0)),
            fill=how,
            values=fetch(view) if how == "real" else None,
        )

    return mapped(value, outlined)


def make(value: Any, uses_gpu: bool = True) -> Any:
    """`value` with an array in place of each outline. Those that overlapped do so again.

    Unless it `uses_gpu`, a GPU's arrays have no memory behind them, and serve only to compile for.
    """
    outlines = [leaf for leaf in leaves(value) if isinstance(leaf, ArrayOutline)]
    arrays: dict[ArrayOutline, Any] = {}
    random = np.random.default_rng(0)
    for buffer, gpu in dict.fromkeys((each.buffer, each.gpu) for each in outlines):
        sharing = [each for each in outlines if (each.buffer, each.gpu) == (buffer, gpu)]
        if gpu is not None and not uses_gpu:
            arrays.update((each, _without_memory(each)) for each in sharing)
            continue
        with on_gpu(gpu):
            arrays.update(zip(sharing, _in_one_buffer(sharing, random), strict=True))

    def made(leaf: Any) -> Any:
        if isinstance(leaf, ObjectOutline):
            return leaf.kind.__nbtune_join__(leaf.state, make(leaf.arrays))
        return arrays[leaf] if isinstance(leaf, ArrayOutline) else leaf

    return mapped(value, made)


def tamed(value: Any) -> Any:
    """`value`, or a copy of its arrays in which floats that have grown large are made up again.

    Made-up weights make a model's values grow with every layer, and a check of outputs that are
    all infinite would pass any config.
    """

    def large(values: HostArray) -> HostArray:
        return ~(abs(values) <= _LARGEST)

    views = [view for leaf in leaves(value) if (view := view_of(leaf)) is not None]
    if not any(is_inexact(view.dtype) and large(fetch(view)).any() for view in views):
        return value
    copy, random = outline(value, lambda *array: "real"), np.random.default_rng(0)
    for each in leaves(copy):
        if isinstance(each, ArrayOutline) and each.values is not None and is_inexact(each.dtype):
            np.copyto(each.values, _random(each.values, random), where=large(each.values))
    return make(copy)


def on_gpu(ordinal: int | None) -> contextlib.AbstractContextManager[object]:
    """Work on the GPU that had this ordinal where a call was made. With fewer here, they wrap."""
    if ordinal is None or _gpu_count() < 2:
        return contextlib.nullcontext()
    return on_device(ordinal % _gpu_count())


@functools.cache
def _gpu_count() -> int:
    try:
        cuda = numba_cuda()
    except ImportError:
        return 0
    return len(cuda.gpus) if cuda.is_available() else 0


def _without_memory(array: ArrayOutline) -> DeviceView:
    layout = array.shape, array.strides, array.dtype
    return DeviceView(_ALIGNMENT + array.offset, *layout, None, array.readonly, device=array.gpu)


def _in_one_buffer(outlines: Sequence[ArrayOutline], random: np.random.Generator) -> list[Any]:
    size = max(1, *(o.offset + extent(o.shape, o.strides, o.dtype.itemsize)[1] for o in outlines))
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    memory = raw[-address(raw) % _ALIGNMENT :][:size]
    arrays = {o: np.ndarray(o.shape, o.dtype, memory, o.offset, o.strides) for o in outlines}
    for each in sorted(outlines, key=lambda each: each.fill == "real"):
        if each.fill == "real":
            arrays[each][...] = each.values
        elif each.fill == "random":
            _fill_randomly(arrays[each], random)
        arrays[each].flags.writeable = not each.readonly
    if outlines[0].gpu is None:
        return [_of_library(arrays[each], each.library) for each in outlines]
    copy = RegionCopy(regions([memory])[0], on_gpu=True, share=1).load()
    return [_of_library(copy.view(arrays[each]), each.library) for each in outlines]


def _fill_randomly(array: HostArray, random: np.random.Generator) -> None:
    if array.dtype.kind == "V" and array.dtype.names:
        for name in array.dtype.names:
            _fill_randomly(array[name], random)
    elif array.size:
        array[...] = _random(array, random)


def _random(like: HostArray, random: np.random.Generator) -> HostArray:
    count = min(like.size, _PATTERN)
    # Away from zero and below one, where roots, logarithms and powers are all finite.
    values = (
        random.uniform(0.25, 1, count) if is_inexact(like.dtype) else random.integers(4, size=count)
    )
    return np.resize(values.astype(like.dtype), like.shape)


def _of_library(view: View, library: str) -> Any:
    if library == "nbtune":
        return view
    array: Any = view.to_numba() if isinstance(view, DeviceView) else view
    if library == "cupy":
        import cupy

        return cupy.asarray(array)
    if library == "torch":
        import torch

        is_bfloat16, gpu = view.dtype.name == "bfloat16", Layout.of(view).device
        array = array.view(np.int16) if is_bfloat16 else array
        tensor = torch.as_tensor(array, device="cpu" if gpu is None else f"cuda:{gpu}")
        return tensor.view(torch.bfloat16) if is_bfloat16 else tensor
    return array[()] if library == "record" else array
