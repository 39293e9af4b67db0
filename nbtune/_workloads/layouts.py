"""Arrays without their values, and made-up arrays that lie in memory as they did."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import DeviceView, address, extent, is_inexact, view_of
from .._backends.regions import Region, RegionCopy, fetch, is_readonly, regions
from .._call import is_transfer_hint, leaves, mapped

ALIGNMENT = 256
_PATTERN = 100_003  # Random values repeat after this many: drawing a billion takes too long.


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """An array's place: `offset` bytes into the aligned buffer number `buffer`.

    `fill` is "random" or "zeros", or "real" for values that cannot be made up. Those are in
    `values` for as long as the workload stays in memory.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    on_gpu: bool
    library: str
    readonly: bool
    buffer: int
    offset: int
    fill: str = "random"
    values: Any = None


def describe(value: Any, fill: Callable[[Any, Any], str]) -> Any:
    """`value` with a `Layout` for each array. `fill(array, view)` says how to make its values."""
    value = mapped(value, lambda leaf: leaf.value if is_transfer_hint(leaf) else leaf)
    views = {id(leaf): view for leaf in leaves(value) if (view := view_of(leaf)) is not None}
    places = {
        id(view): (index, address(view) - region.start + region.start % ALIGNMENT)
        for index, region in enumerate(regions(views.values()))
        for view in region.views
    }

    def layout(leaf: Any) -> Any:
        if (view := views.get(id(leaf))) is None or view.dtype.hasobject:
            return leaf
        how, on_gpu = fill(leaf, view), isinstance(view, DeviceView)
        library = type(leaf).__module__.partition(".")[0]
        library = "record" if isinstance(leaf, np.void) else library
        return Layout(
            *(view.shape, view.strides, view.dtype, on_gpu, library, is_readonly(view)),
            *places.get(id(view), (0, 0)),
            fill=how,
            values=fetch(view) if how == "real" else None,
        )

    return mapped(value, layout)


def make(value: Any) -> Any:
    """`value` with an array for each `Layout`. Those that overlapped do so again."""
    layouts = [leaf for leaf in leaves(value) if isinstance(leaf, Layout)]
    random = np.random.default_rng(0)
    arrays: dict[int, Any] = {}
    for place in dict.fromkeys((layout.buffer, layout.on_gpu) for layout in layouts):
        sharing = [layout for layout in layouts if (layout.buffer, layout.on_gpu) == place]
        ends = (s.offset + extent(s.shape, s.strides, s.dtype.itemsize)[1] for s in sharing)
        size = max(1, *ends)
        raw = np.zeros(size + ALIGNMENT, np.uint8)
        memory = raw[-address(raw) % ALIGNMENT :][:size]
        views = [np.ndarray(s.shape, s.dtype, memory, s.offset, s.strides) for s in sharing]
        for layout, view in sorted(
            zip(sharing, views, strict=True), key=lambda p: p[0].fill == "real"
        ):
            _fill(view, layout, random)
            view.flags.writeable = not layout.readonly
        if place[1]:
            copy = RegionCopy(
                Region(False, address(memory), address(memory) + size, []), True, share=1
            )
            copy.load().free_when_unused()
            views = [copy.view(view) for view in views]  # type: ignore[misc]
        arrays |= {
            id(s): _of_library(view, s.library) for s, view in zip(sharing, views, strict=True)
        }
    return mapped(value, lambda leaf: arrays[id(leaf)] if isinstance(leaf, Layout) else leaf)


def _fill(array: Any, layout: Layout, random: Any) -> None:
    if layout.fill == "real":
        array[...] = layout.values
    elif layout.fill == "random" and array.dtype.kind == "V" and array.dtype.names:
        for name in array.dtype.names:
            _fill(array[name], layout, random)
    elif layout.fill == "random" and array.size:
        count = min(array.size, _PATTERN)
        # Away from zero and below one, where roots, logarithms and powers are all finite.
        values = (
            random.uniform(0.25, 1, count)
            if is_inexact(array.dtype)
            else random.integers(0, 4, count)
        )
        array[...] = np.resize(values.astype(array.dtype), array.shape)


def _of_library(view: Any, library: str) -> Any:
    if isinstance(view, DeviceView):
        view = view.to_numba()
        if library == "cupy":
            import cupy

            return cupy.asarray(view)
    if library == "torch":
        import torch

        if view.dtype.name == "bfloat16":
            return _of_library(view.view(np.int16), library).view(torch.bfloat16)
        return torch.as_tensor(view, device="cpu" if isinstance(view, np.ndarray) else "cuda")
    return view[()] if library == "record" else view
