"""A plan's steps laid out in memory, for inputs of known strides, and ready to run."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._operands import Call, view
from .._operands.views import (
    Shape,
    dense_strides,
    element_strides,
    order_of,
    reshaped_strides,
)
from .._simd import team
from . import _memory
from ._graph import VIEWS, Node
from ._launch import Arrays, Launch, Repeat
from ._steps import Kernel, Operand


@dataclass(eq=False)
class Buffer:
    """Memory that tasks `first` to `last` use. `slot` numbers it among the inputs and results."""

    size: int
    dtype: np.dtype
    first: int = 0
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


def _copy(inputs: Arrays, outputs: Arrays, stream: Any) -> None:
    if isinstance(outputs[0], np.ndarray):
        np.copyto(outputs[0], inputs[0])
    else:
        from .._operands.device import copy

        copy(inputs[0], outputs[0], stream)


class _Layout:
    """Gives each value a place. Views cost nothing, unless no kernel could read them."""

    def __init__(self, given: dict[Node, Place]) -> None:
        self.places = given
        self.tasks: list[tuple[Launch, list[Place | Node], list[Place]]] = []
        self.buffers: list[Buffer] = []

    def add(self, kernel: Kernel, launch: Launch) -> None:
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
            launch, inputs, [self.places[each.node].seen_as(each) for each in kernel.outputs]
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
        self.buffers.append(Buffer(math.prod(shape), dtype, len(self.tasks)))
        return Place(self.buffers[-1], shape, dense_strides(shape, order))

    def _copied(self, place: Place, order: Shape | None = None) -> Place:
        target = self._fresh(place.shape, place.buffer.dtype, order)
        self._task(_copy, [place], [target])
        return target

    def _task(self, launch: Launch, inputs: list[Place | Node], outputs: list[Place]) -> None:
        for each in (*inputs, *outputs):
            if isinstance(each, Place):
                each.buffer.last = len(self.tasks)
        self.tasks.append((launch, inputs, outputs))


def _order_for(kernel: Kernel, inputs: list[Place]) -> Shape:
    """The order in memory of a kernel's axes in its outputs: that of the input that leads it."""
    product = kernel.product
    if product and product.options.get("layout") != "NCHW":
        return tuple(range(len(kernel.shape)))

    def moved(place: Place) -> int:
        return math.prod(n for n, step in zip(place.shape, place.strides, strict=True) if step)

    return (inputs[0] if product else max(inputs, key=moved)).order


class _Kept(NamedTuple):
    """What one thread keeps from call to call, for as long as its block and its team last."""

    memory: Any
    team: Any
    values: list[Any]  # the list of operands, with those that pass between steps in place
    repeats: dict[int, Repeat]  # by task


class Schedule:
    """`given` are the nodes of `inputs`, or None for an input that nothing reads.

    `steady` are those of them, and of `scalars`, that every call brings as the same object.
    """

    def __init__(
        self,
        kernels: Sequence[tuple[Kernel, Launch]],
        given: Sequence[Node | None],
        inputs: Arrays,
        scalars: Sequence[Node],
        results: Sequence[Node],
        steady: set[Node],
    ) -> None:
        whole = [
            Place(Buffer(0, array.dtype, slot=slot), array.shape, element_strides(array))
            for slot, array in enumerate(inputs)
        ]
        layout = _Layout({node: place for node, place in zip(given, whole, strict=True) if node})
        for kernel, launch in kernels:
            layout.add(kernel, launch)
        ends = [layout.result(node, slot) for slot, node in enumerate(results, len(inputs))]
        self._results = [(each.shape, each.buffer.dtype, _unless_c(each.order)) for each in ends]

        # Tasks find their operands by number in one list, which starts with what a call brings.
        brought: list[Place | Node] = [*whole, *ends, *scalars]
        numbers = {each: i for i, each in enumerate(brought)}

        def numbered(operands: Sequence[Place | Node]) -> list[int]:
            return [numbers.setdefault(each, len(numbers)) for each in operands]

        self._tasks = [(run, numbered(ins), numbered(outs)) for run, ins, outs in layout.tasks]
        self._count = len(numbers)
        places = [(i, p) for p, i in numbers.items() if isinstance(p, Place) and i >= len(brought)]
        self._views = [(i, p.buffer.slot, p[1:]) for i, p in places if p.buffer.slot is not None]

        passing = [buffer for buffer in layout.buffers if buffer.slot is None]
        lifetimes = [(b.size * b.dtype.itemsize, b.first, b.last) for b in passing]
        offsets, self._nbytes = _memory.pack(lifetimes)
        starts = dict(zip(passing, offsets, strict=True))
        self._passing = [
            (i, (starts[buffer] + offset * buffer.dtype.itemsize, shape, strides, buffer.dtype))
            for i, (buffer, shape, strides, offset) in places
            if buffer.slot is None
        ]
        self._local = threading.local()

        # Tasks whose operands never move need not look at them again, which saves 10 to 30 us.
        still: set[Buffer | Node] = {*steady, *passing}
        still.update(
            place.buffer for node, place in zip(given, whole, strict=True) if node in steady
        )
        self._steady = {
            number
            for number, (_, ins, outs) in enumerate(layout.tasks)
            if still.issuperset(x.buffer if isinstance(x, Place) else x for x in (*ins, *outs))
        }

    def _kept(self, call: Call) -> _Kept:
        if not self._passing:
            return _Kept(None, None, [None] * self._count, {})
        memory = _memory.block(call.cuda, call.stream, self._nbytes, "fusion")
        threads, kept = None if call.cuda else team(), getattr(self._local, "kept", None)
        if kept is None or kept.memory is not memory or kept.team is not threads:
            kept = _Kept(memory, threads, [None] * self._count, {})
            for number, layout in self._passing:
                kept.values[number] = _memory.carved(memory, *layout)
            if self._nbytes <= _memory.LARGEST_KEPT or call.cuda:
                self._local.kept = kept
        return kept

    def run(self, calls: Sequence[Call], scalars: Sequence[Any]) -> list[Any]:
        """The results. Each has one of `calls`, which are siblings."""
        call = calls[0]
        results = [
            each.output(*layout, may_overlap=True)
            for each, layout in zip(calls, self._results, strict=True)
        ]
        kept = self._kept(call)
        values, repeats = kept.values.copy(), kept.repeats
        brought = *call.inputs, *results, *scalars
        values[: len(brought)] = brought
        for number, slot, layout in self._views:
            values[number] = view(values[slot], *layout)
        for number, (launch, inputs, outputs) in enumerate(self._tasks):
            if repeat := repeats.get(number):
                repeat()
                continue
            repeat = launch([values[i] for i in inputs], [values[i] for i in outputs], call.stream)
            if number in self._steady and not call.cuda:
                repeats[number] = repeat
        return [each.finish() for each in calls]


def _unless_c(order: Shape) -> Shape | None:
    return None if order == tuple(range(len(order))) else order
