"""Runs a chain of layers on one band of the images at a time, which the CPU's caches can hold.

A layer is a task on (images, rows, columns, channels) that needs only nearby rows of its input: a
depthwise convolution, or a product with one small matrix. Rows that two bands need are computed
for both.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise, product
from typing import Any

from nbtune import Config, autotune, cdiv, space

from .._simd import VECTOR_BYTES
from ._graph import convolution
from ._places import Place, PlanTask
from ._steps import FusedKernel

# Of one value, for each thread: half of a core's own cache, which is larger with AVX-512.
BAND_BYTES = (512 if VECTOR_BYTES == 64 else 256) << 10
LARGEST_MATRIX = 128 << 10  # bytes; each band packs it again
ROWS_PER_REPEAT = 8  # At most one row in so many is computed twice.

Pair = tuple[int, int]


@dataclass(frozen=True)
class _Layer:
    """Row `i` of the task's result needs `reach` rows of its input, from `i * stride - top`."""

    task: PlanTask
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


def _as_layer(task: PlanTask) -> _Layer | None:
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


def _for_this_team(configs: list[Config], meta: Mapping[str, Any]) -> list[Config]:
    return [config for config in configs if config["THREADS"] <= len(meta["team"])][-1:]


@autotune(
    name="fusion_bands",
    configs=space(THREADS=[1 << power for power in range(10)]),
    key=["team"],
    prune_configs_by={"early_config_prune": _for_this_team},
)
def band_bytes(team: Any, THREADS: int) -> int:
    """How large a band is. Nothing races: it is tuned so that it is stored with the winners.

    Their keys follow the bands' sizes. So where they outlive a change of threads, this must too.
    """
    return BAND_BYTES * THREADS


def _chains(tasks: list[PlanTask], room: int) -> Iterator[list[_Layer] | PlanTask]:
    """The tasks in order, with layers that pass on values of over `room` bytes in one list."""
    uses = Counter(buffer for task in tasks for buffer in task.buffers)

    def feeds(layer: _Layer, task: PlanTask) -> bool:
        value = layer.result
        is_private = value.buffer.slot is None and uses[value.buffer] == 2
        return is_private and value == task.reads[0] and _nbytes(value) > room

    chain: list[_Layer] = []
    for task in [*tasks, None]:
        layer = task and _as_layer(task)
        if chain and not (layer and feeds(chain[-1], layer.task)):
            yield chain if len(chain) > 1 else chain[0].task
            chain = []
        if layer:
            chain.append(layer)
        elif task:
            yield task


def has_bands(tasks: list[PlanTask]) -> bool:
    """Whether `in_bands` would change anything, for the smallest of bands."""
    return any(isinstance(each, list) for each in _chains(tasks, BAND_BYTES))


def in_bands(tasks: list[PlanTask], room: int) -> Iterator[PlanTask]:
    """Tasks with the same results, in which layers take turns on bands of about `room` bytes."""
    for each in _chains(tasks, room):
        yield from _cut(each, room) if isinstance(each, list) else [each]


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


def _cut(chain: list[_Layer], room: int) -> Iterator[PlanTask]:
    """A chain's tasks, for bands of about `room` bytes: of several images, or of rows of one."""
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
            yield PlanTask(kernel, [value, weights, *operands], [value := result])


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
