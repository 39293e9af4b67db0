"""A plan's steps laid out in memory, and bound for inputs of known layouts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbtune.library import Layout, dense_strides

from .._operands import (
    Bound,
    Layouts,
    Shape,
    View,
    copy,
    dense,
    element_strides,
    order_of,
    reshaped_strides,
    temporary,
    view,
)
from ._binding import bind_kernel
from ._graph import VIEWS, Node
from ._steps import FusedKernel, Operand


@dataclass(eq=False)
class Buffer:
    """Memory that no task after `last` uses. `slot` numbers it among the results and inputs."""

    size: int
    dtype: np.dtype
    last: int = 0
    slot: int | None = None


class Place(NamedTuple):
    """An array in a buffer. `strides` and `offset` count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    def seen_as(self, operand: Operand) -> Place:
        strides = [0 if axis is None else self.strides[axis] for axis in operand.axes]
        return self._replace(shape=operand.shape, strides=tuple(strides))

    @property
    def order(self) -> Shape:
        return order_of(self.shape, self.strides)

    @property
    def fills_buffer(self) -> bool:
        """Whether it has each of the buffer's elements once."""
        steps = zip(self.shape, self.strides, dense_strides(self.shape, self.order), strict=True)
        is_dense = all(size == 1 or step == dense for size, step, dense in steps)
        return is_dense and not self.offset and math.prod(self.shape) == self.buffer.size > 0


class _Placer:
    """Gives each value a place. Views cost nothing, unless no kernel could read them."""

    def __init__(self, given: dict[Node, Place]) -> None:
        self.places = given
        self.tasks: list[tuple[FusedKernel | None, list[Any], list[Place]]] = []  # None is a copy.

    def add(self, kernel: FusedKernel) -> None:
        inputs = [
            each.node if each.node.kind == "scalar" else self.place(each.node).seen_as(each)
            for each in kernel.inputs
        ]
        order = _order_for(kernel, [each for each in inputs if isinstance(each, Place)])
        for node, axes in kernel.outputs:
            moving = iter([axes[axis] for axis in order if axes[axis] is not None])
            own = [next(moving) if axis in axes else axis for axis in range(node.ndim)]
            self.places[node] = self._fresh(node.shape, node.dtype, tuple(own))  # type: ignore[arg-type]
        self._task(
            kernel, inputs, [self.places[each.node].seen_as(each) for each in kernel.outputs]
        )

    def result(self, node: Node, slot: int) -> Place:
        """A place that fills a buffer of its own, which the caller will be given."""
        place = self.place(node)
        if place.buffer.slot is not None or not place.fills_buffer:
            place = self._copied(place, place.order)
        place.buffer.slot = slot
        return place

    def place(self, node: Node) -> Place:
        chain = []
        while node not in self.places and node.kind in VIEWS:
            chain.append(node)
            node = node.args[0]
        place = self.places[node]
        for each in reversed(chain):
            place = self.places[each] = self._viewed(place, each)
        return place

    def _viewed(self, place: Place, node: Node) -> Place:
        buffer, shape, steps, offset = place
        strides: Any
        if node.kind == "transpose":
            strides = [steps[axis] for axis in node.options["axes"]]
        elif node.kind == "broadcast":
            own = [0 if size == 1 else step for size, step in zip(shape, steps, strict=True)]
            strides = [0] * (node.ndim - len(shape)) + own
        elif node.kind == "slice":
            pairs = list(zip(node.options["ranges"], steps, strict=True))
            strides = [stride * step for (_, stride, _), step in pairs]
            offset += sum(first * step for (first, _, _), step in pairs)
        elif (strides := reshaped_strides(shape, steps, node.shape)) is None:
            return Place(self._copied(place).buffer, node.shape, dense_strides(node.shape))
        if not node.size:
            return Place(buffer, node.shape, dense_strides(node.shape))
        place = Place(buffer, node.shape, tuple(strides), offset)
        return self._copied(place) if min(strides, default=0) < 0 else place

    def _fresh(self, shape: Shape, dtype: np.dtype, order: Shape | None) -> Place:
        return Place(Buffer(math.prod(shape), dtype), shape, dense_strides(shape, order))

    def _copied(self, place: Place, order: Shape | None = None) -> Place:
        target = self._fresh(place.shape, place.buffer.dtype, order)
        self._task(None, [place], [target])
        return target

    def _task(self, kernel: FusedKernel | None, inputs: list[Any], outputs: list[Place]) -> None:
        for each in (*inputs, *outputs):
            if isinstance(each, Place):
                each.buffer.last = len(self.tasks)
        self.tasks.append((kernel, inputs, outputs))


def _order_for(kernel: FusedKernel, inputs: list[Place]) -> Shape:
    """The order in memory of a kernel's axes in its outputs: that of the input that leads it."""
    product = kernel.product
    if product and product.options.get("layout") != "NCHW":
        return tuple(range(len(kernel.shape)))

    def moved(place: Place) -> int:
        return math.prod(n for n, step in zip(place.shape, place.strides, strict=True) if step)

    return (inputs[0] if product else max(inputs, key=moved)).order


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
        placer = _Placer(places)
        for kernel in kernels:
            placer.add(kernel)
        ends = [placer.result(node, slot) for slot, node in enumerate(results)]
        outputs = [
            layouts.output(end.shape, end.buffer.dtype, end.order, lambda out: False, slot)
            for slot, end in enumerate(ends)
        ]
        super().__init__(outputs, layouts.inputs)
        self._tasks: list[tuple[Bound | None, Any, Any]] = []
        for step, reads, writes in placer.tasks:
            sides = [*map(self._layout, writes)], [*map(self._layout, reads)]
            self._tasks.append((bind_kernel(step, *sides) if step else None, reads, writes))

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

        for number, (bound, reads, writes) in enumerate(self._tasks):
            if bound is None:
                copy(operand(reads[0]), operand(writes[0]), stream)
            else:
                absent = [None] * (len(bound.inputs) - len(reads))
                bound.run([*map(operand, writes)], [*map(operand, reads), *absent], stream)
            for buffer in [buffer for buffer in passing if buffer.last <= number]:
                del passing[buffer]


def _check_unchanged(node: Node, layout: Layout) -> None:
    if (layout.shape, layout.dtype) != (node.shape, node.dtype):
        raise ValueError(
            f"an array that the plan captured was {node.dtype}{list(node.shape)} and is now "
            f"{layout.dtype}{list(layout.shape)}; make the plan again"
        )
