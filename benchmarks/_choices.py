"""An operation's `bind` for some arrays, so that tests and benchmarks can force each choice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from nbtune.kernels._operands import Array, Bound, Layouts, View, copy, take, temporary

from nbtune.library import DeviceView, Layout, view_of


class BoundCall:
    """`bind(layouts, options)` for arrays that are all on the host, or all on the GPU.

    An input is copied if the kernels ask for another layout. They must be able to write an out
    as it is, and one that is None is allocated.

    Attributes:
        tuned: The tuned kernel or operation set, or None if there is nothing to compute.
        outputs: What its choices write.
        arguments: What it takes, by name.
    """

    def __init__(
        self,
        bind: Callable[[Layouts, Any], Bound],
        options: tuple[Any, ...],
        inputs: Sequence[Array],
        outs: Sequence[Array] = (None,),
    ) -> None:
        given = [x if x is None or isinstance(x, np.generic) else take("x", x) for x in inputs]
        targets = [None if out is None else take("out", out) for out in outs]
        layouts = [Layout.of(x) if isinstance(x, View) else getattr(x, "dtype", x) for x in given]
        places = [None if out is None else Layout.of(out) for out in targets]
        self.device = next(each.device for each in layouts if isinstance(each, Layout))
        bound = bind(Layouts(layouts, places, self.device), options)

        for number, wanted in enumerate(bound.inputs):
            if isinstance(wanted, Layout) and wanted is not layouts[number]:
                copy(given[number], own := _allocated(wanted), 0)
                given[number] = own
        self.outputs = []
        for out, place, written in zip(targets, places, bound.outputs, strict=True):
            if place not in (None, written):
                raise ValueError(f"the kernels write {written}, not {place}")
            self.outputs.append(_allocated(written) if out is None else out)
        self.tuned: Any = bound.tuned
        names = self.tuned.__signature__.parameters if self.tuned else ()
        self.arguments = dict(zip(names, bound.arguments(self.outputs, given), strict=False))

    def choices(self, **replaced: Any) -> list[Any]:
        """Each legal choice, ready to launch, with any arguments that are `replaced`."""
        return self.tuned.choices(*(self.arguments | replaced).values())


def _allocated(layout: Layout) -> View:
    """A dense array. On a GPU it ends where its allocation does, unlike a block of the pool."""
    if layout.device is None or not layout.size:
        return temporary(layout, 0)
    from numba import cuda

    memory = view_of(cuda.device_array(layout.size * layout.dtype.itemsize, np.uint8))
    assert isinstance(memory, DeviceView)
    return DeviceView.at(memory.ptr, layout, memory.owner)
