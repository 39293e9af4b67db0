"""Where a plan's values lie in memory, and the tasks that read and write them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbtune.library import dense_strides

from .._operands import Shape, order_of, reshaped_strides
from ._graph import VIEWS, Node
from ._steps import FusedKernel, Operand


@dataclass(eq=False)
class Buffer:
    """Memory for `size` elements. `slot` numbers it among the results and inputs, if it is one."""

    size: int
    dtype: np.dtype
    slot: int | None = None


class Place(NamedTuple):
    """An array in a buffer. `strides` and `offset` count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def fresh(cls, shape: Shape, dtype: np.dtype, order: Shape | None = None) -> Place:
        return cls(Buffer(math.prod(shape), dtype), shape, dense_strides(shape, order))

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


class PlanTask(NamedTuple):
    """A kernel's launch, or a copy if there is none. It reads places, and the nodes of scalars."""

    kernel: FusedKernel | None
    reads: list[Any]
    writes: list[Place]

    @property
    def buffers(self) -> list[Buffer]:
        return [each.buffer for each in (*self.reads, *self.writes) if isinstance(each, Place)]


class Placer:
    """Gives each value a place. Views cost nothing, unless no kernel could read them."""

    def __init__(self, given: dict[Node, Place], orders: dict[Node, Shape]) -> None:
        self.places, self._orders = given, orders
        self.tasks: list[PlanTask] = []

    def add(self, kernel: FusedKernel) -> None:
        inputs = [
            each.node if each.node.kind == "scalar" else self.place(each.node).seen_as(each)
            for each in kernel.inputs
        ]
        order = _order_for(kernel, [each for each in inputs if isinstance(each, Place)])
        for node, axes in kernel.outputs:
            moving = iter([axes[axis] for axis in order if axes[axis] is not None])
            own = [next(moving) if axis in axes else axis for axis in range(node.ndim)]
            wanted: Any = self._orders.get(node) or tuple(own)
            self.places[node] = Place.fresh(node.shape, node.dtype, wanted)
        outputs = [self.places[each.node].seen_as(each) for each in kernel.outputs]
        self.tasks.append(PlanTask(kernel, inputs, outputs))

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

    def _copied(self, place: Place, order: Shape | None = None) -> Place:
        target = Place.fresh(place.shape, place.buffer.dtype, order)
        self.tasks.append(PlanTask(None, [place], [target]))
        return target


def merged_orders(kernels: Sequence[FusedKernel], results: Sequence[Node]) -> dict[Node, Shape]:
    """The order in memory that spares a copy, for products that are transposed and then reshaped.

    That is how attention merges its heads. A product's rows stay dense.
    """
    orders, returned = {}, {node.root for node in results}
    for node in (operand.node for kernel in kernels for operand in kernel.inputs):
        if node.kind == "reshape" and (turned := node.args[0]).kind == "transpose":
            orders[turned.args[0]] = tuple(turned.options["axes"])
    products = (each for each in kernels if each.product and each.product.kind == "matmul")
    made = {kernel.outputs[0].node for kernel in products} - returned
    return {n: axes for n, axes in orders.items() if n in made and axes[-1:] == (n.ndim - 1,)}


def _order_for(kernel: FusedKernel, inputs: list[Place]) -> Shape:
    """The order in memory of a kernel's axes in its outputs: that of the input that leads it."""
    product = kernel.product
    if product and product.options.get("layout") != "NCHW":
        return tuple(range(len(kernel.shape)))

    def moved(place: Place) -> int:
        return math.prod(n for n, step in zip(place.shape, place.strides, strict=True) if step)

    return (inputs[0] if product else max(inputs, key=moved)).order
