"""A whole plan, bound for inputs of known layouts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from nbtune.library import Layout

from .._operands import (
    Bound,
    Layouts,
    View,
    copy,
    dense,
    element_strides,
    temporary,
    view,
)
from .._simd import team
from ._bands import band_bytes, has_bands, in_bands
from ._binding import bind_kernel
from ._graph import Node
from ._places import Buffer, Place, Placer, PlanTask, merged_orders
from ._steps import FusedKernel


class _BoundTask(NamedTuple):
    task: PlanTask
    bound: Bound | None
    spent: set[Buffer]  # which no later task uses


class Schedule(Bound):
    """A whole plan. `given` has the node of each input, or None for one that nothing reads."""

    def __init__(
        self,
        kernels: Sequence[FusedKernel],
        given: Sequence[Node | None],
        results: Sequence[Node],
        layouts: Layouts,
        options: tuple[()] = (),
    ) -> None:
        places, self._scalars = {}, {}
        for slot, (node, layout) in enumerate(
            zip(given, layouts.inputs, strict=True), len(results)
        ):
            if node and node.kind == "scalar":
                self._scalars[node] = slot
            elif node:
                _check_unchanged(node, layout)
                buffer = Buffer(0, layout.dtype, slot=slot)
                places[node] = Place(buffer, layout.shape, element_strides(layout))
        placer = Placer(places, merged_orders(kernels, results))
        for kernel in kernels:
            placer.add(kernel)
        ends = [placer.result(node, slot) for slot, node in enumerate(results)]
        outputs = [
            layouts.output(end.shape, end.buffer.dtype, end.order, lambda out: False, slot)
            for slot, end in enumerate(ends)
        ]
        super().__init__(outputs, layouts.inputs)
        self._whole = placer.tasks
        self._has_bands = self.device is None and has_bands(placer.tasks)
        # By the size of a band, which only a launch can look up, or under 0 if there are none.
        self._bound = {} if self._has_bands else {0: self._bind(placer.tasks)}

    def _bind(self, tasks: list[PlanTask]) -> list[_BoundTask]:
        last_use = {buffer: task for task in tasks for buffer in task.buffers}
        bind, result = cache(bind_kernel), []  # Most bands are alike.
        for task in tasks:
            sides = (tuple(map(self._layout, places)) for places in (task.writes, task.reads))
            spent = {buffer for buffer in task.buffers if last_use[buffer] is task}
            bound = bind(task.kernel, *sides) if task.kernel else None
            result.append(_BoundTask(task, bound, spent))
        return result

    def _tasks(self) -> list[_BoundTask]:
        room = band_bytes(team()) if self._has_bands else 0
        if room not in self._bound:
            self._bound[room] = self._bind([*in_bands(self._whole, room)])
        return self._bound[room]

    def _layout(self, place: Place | Node) -> Any:
        given: list[Any] = [*self.outputs, *self.inputs]
        if isinstance(place, Node):
            return given[self._scalars[place]]
        buffer, itemsize = place.buffer, place.buffer.dtype.itemsize
        start = place.offset * itemsize + (
            0 if buffer.slot is None else given[buffer.slot].misalignment
        )
        strides = tuple(step * itemsize for step in place.strides)
        misalignment = 0 if self.device is None else start % 16
        return Layout(place.shape, strides, buffer.dtype, self.device, False, misalignment)

    def launch(self, outputs: Sequence[View], inputs: Sequence[Any], stream: int) -> None:
        given = [*outputs, *inputs]
        passing: dict[Buffer, View] = {}

        def operand(place: Place | Node) -> Any:
            if isinstance(place, Node):
                return given[self._scalars[place]]
            if (buffer := place.buffer).slot is not None:
                return view(given[buffer.slot], *place[1:])
            if buffer not in passing:
                layout = dense((buffer.size,), buffer.dtype, self.device)
                passing[buffer] = temporary(layout, stream)
            return view(passing[buffer], *place[1:])

        for (_, reads, writes), bound, spent in self._tasks():
            if bound is None:
                copy(operand(reads[0]), operand(writes[0]), stream)
            else:
                absent = [None] * (len(bound.inputs) - len(reads))
                bound.run([*map(operand, writes)], [*map(operand, reads), *absent], stream)
            for buffer in spent:
                passing.pop(buffer, None)


def _check_unchanged(node: Node, layout: Layout) -> None:
    if (layout.shape, layout.dtype) != (node.shape, node.dtype):
        raise ValueError(
            f"an array that the plan captured was {node.dtype}{list(node.shape)} and is now "
            f"{layout.dtype}{list(layout.shape)}; make the plan again"
        )
