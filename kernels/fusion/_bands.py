"""Runs a chain of layers on one band of the images at a time, which the CPU's caches can hold.

A layer is a task on (images, rows, columns, channels) that needs only nearby rows of its input: a
depthwise convolution, or a product with one small matrix. Rows that two bands need are computed
for both.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise, product
from typing import Any

from nbtune import cdiv

from .._simd import VECTOR_BYTES, team
from ._graph import convolution
from ._places import Place, Task
from ._steps import FusedKernel

# Of one value, for each thread: half of a core's own cache, which is larger with AVX-512.
BAND_BYTES = (512 if VECTOR_BYTES == 64 else 256) << 10
LARGEST_MATRIX = 128 << 10  # bytes; each band packs it again
ROWS_PER_REPEAT = 8  # At most one row in so many is computed twice.

Pair = tuple[int, int]


@dataclass(frozen=True)
class _Layer:
    """Row `i` of the task's result needs `reach` rows of its input, from `i * stride - top`."""

    task: Task
    stride: int = 1
    reach: int = 1
    top: int = 0
    sides: Pair | None = None  # a convolution's padding of the columns

    @property
    def result(self) -> Place:
        return self.task.writes[0]

    def needs(self, rows: range) -> tuple[range, Pair]:
        """The rows of the input that give some of the result, and the padding around those."""
        start = rows.start * self.stride - self.top
        stop = start + (len(rows) - 1) * self.stride + self.reach
        inside = range(max(start, 0), min(stop, self.task.reads[0].shape[1]))
        return inside, (inside.start - start, stop - inside.stop)


def _nbytes(place: Place) -> int:
    return math.prod(place.shape) * place.buffer.dtype.itemsize


def _as_layer(task: Task) -> _Layer | None:
    node = task.kernel and task.kernel.product
    if not node or not node.size or not node.ndim == len(task.reads[0].shape) == 4:
        return None
    if node.kind == "matmul":
        matrix = task.reads[1]
        return (
            _Layer(task) if len(matrix.shape) == 2 and _nbytes(matrix) <= LARGEST_MATRIX else None
        )
    if node.options["layout"] != "NHWC" or node.options.get("padding_mode", "zeros") != "zeros":
        return None
    problem = convolution(*node.args, **node.options)
    axis, (_, ends, sides) = problem.spec.rows, problem.padding
    # With more padding, a band might need no row of the input at all.
    return _Layer(task, axis.stride, axis.reach, ends[0], sides) if max(ends) < axis.reach else None


def in_bands(tasks: list[Task]) -> Iterator[Task]:
    """Tasks with the same results, in which layers that pass on a large value take turns."""
    uses = Counter(buffer for task in tasks for buffer in task.buffers)
    room = BAND_BYTES * len(team())

    def feeds(layer: _Layer, task: Task) -> bool:
        value = layer.result
        is_private = value.buffer.slot is None and uses[value.buffer] == 2
        return is_private and value == task.reads[0] and _nbytes(value) > room

    chain: list[_Layer] = []
    for task in tasks:
        layer = _as_layer(task)
        if chain and not (layer and feeds(chain[-1], task)):
            yield from _cut(chain, room)
            chain = []
        if layer:
            chain.append(layer)
        else:
            yield task
    yield from _cut(chain, room)


def _parts(size: int, count: int) -> list[range]:
    return [range(*ends) for ends in pairwise(size * n // count for n in range(count + 1))]


def _most_bands(chain: list[_Layer]) -> int:
    """Into how many an image can be cut, without repeating much work."""
    most, shared = chain[-1].result.shape[1], 0
    for earlier, layer in reversed([*pairwise(chain)]):
        shared = max(0, (shared - 1) * layer.stride + layer.reach)  # rows that two bands need
        if shared:
            most = min(most, 1 + earlier.result.shape[1] // (ROWS_PER_REPEAT * shared))
    return most


def _cut(chain: list[_Layer], room: int) -> Iterator[Task]:
    """A chain's tasks, for bands of about `room` bytes: of several images, or of rows of one."""
    if len(chain) < 2:
        yield from (layer.task for layer in chain)
        return
    images, height = chain[-1].result.shape[:2]
    count = cdiv(max(_nbytes(layer.result) for layer in chain[:-1]), room)
    groups = _parts(images, min(count, images))
    bands = _parts(height, min(cdiv(count, images), _most_bands(chain)))
    resized = cache(_resized)  # so that like bands are bound once
    for group, last in product(groups, bands):
        rows, paddings = [last], list[Pair]()
        for layer in reversed(chain):
            inside, padding = layer.needs(rows[0])
            rows, paddings = [inside, *rows], [padding, *paddings]
        value = _band(chain[0].task.reads[0], group, rows[0])
        for layer, own, padding in zip(chain, rows[1:], paddings, strict=True):
            kernel, (_, weights, *operands), _ = layer.task
            result = _band(layer.result, group, own)
            if layer is not chain[-1]:
                result = Place.fresh(result.shape, result.buffer.dtype)
            if layer.sides is None:
                operands = [_band(each, group, own) for each in operands]
            kernel = resized(kernel, result.shape, layer.sides and (padding, layer.sides))
            yield Task(kernel, [value, weights, *operands], [value := result])


def _band(place: Any, images: range, rows: range) -> Any:
    """A band of an array that broadcasts to images. A scalar is the same for all."""
    if not isinstance(place, Place):
        return place
    shape, offset = [*place.shape], place.offset
    for axis, part in (-4, images), (-3, rows):
        if len(shape) >= -axis and shape[axis] > 1:
            shape[axis], offset = len(part), offset + part.start * place.strides[axis]
    return place._replace(shape=tuple(shape), offset=offset)


def _resized(kernel: Any, shape: tuple[int, ...], padding: Any) -> FusedKernel:
    options = kernel.product.options | ({"padding": padding} if padding else {})
    return replace(kernel, shape=shape, product=replace(kernel.product, options=options))
