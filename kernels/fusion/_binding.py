"""Binds one step to the library's kernels, in a race with its unfused form if that could win."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbtune import OperationSet
from nbtune.library import Layout

from .. import conv
from .._expr import REDUCTIONS, Program, dtype_of, variable
from .._operands import Bound, Layouts, Shape, dense, temporary
from .._simd import team
from .._sizes import powers_of_four, size_class
from ..gemm import bind_product
from ..reduction import COSTLY, bind_rows
from ._steps import FusedKernel

LEAST_RACED = 1 << 14  # elements; on fewer, one more launch costs more than it could save
# The upper ends of the classes that share a race: of a step's elements, of a product's depth, and
# of how often an operand is repeated.
_SIZES, _DEPTHS, _REPEATS = powers_of_four(4 * LEAST_RACED, 1 << 22), (64, 512), (1, 8, 128)


class Part(NamedTuple):
    """What fills one temporary array from some of a step's inputs."""

    bound: Bound
    inputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Alternatives:
    """A step as one launch, and as `parts` followed by `rest`, which takes them after `kept`."""

    key: str
    whole: Bound
    parts: tuple[Part, ...]
    kept: tuple[int, ...]
    rest: Bound


def _key(meta: Any) -> str:
    return meta["step"].key


def _team(meta: Any) -> Shape:
    """By this name the tuner knows the count of threads, a change of which winners outlive."""
    return team().shape if isinstance(meta["outputs"][0], np.ndarray) else ()


# Each side's kernels are checked in their own races. The two may add in different orders, which a
# comparison or a floor in the user's code turns into different, equally right answers.
race = OperationSet("fusion", key=[_key, _team], outputs=["outputs"], check=False)


@race.candidate
def fused(step: Alternatives, inputs: Any, outputs: Any, stream: int = 0) -> None:
    step.whole.launch(outputs, inputs, stream)


@race.candidate
def unfused(step: Alternatives, inputs: Any, outputs: Any, stream: int = 0) -> None:
    made = [temporary(part.bound.outputs[0], stream) for part in step.parts]
    for part, array in zip(step.parts, made, strict=True):
        part.bound.launch([array], [inputs[number] for number in part.inputs], stream)
    step.rest.launch(outputs, [*(inputs[number] for number in step.kept), *made], stream)


def _name(kernel: FusedKernel) -> str:
    size = math.prod(kernel.shape)
    if kernel.product:
        depth = size_class(kernel.inputs[0].shape[-1], _DEPTHS)
        work = f"matmul tf32={kernel.product.options['tf32']} k={depth}"
    else:
        repeats = (size_class(size // math.prod(each.shape), _REPEATS) for each in kernel.inputs)
        work = f"axes={kernel.axes} repeats={','.join(repeats)}"
    return f"{work} #{kernel.program.digest[:8]} size={size_class(size, _SIZES)}"


def _without_epilogue(kernel: FusedKernel, whole: Bound, tf32: bool) -> Alternatives | None:
    """A costly epilogue takes registers from the product, and runs on its narrow tiles."""
    if not any(step.op in COSTLY for step in kernel.program.steps):
        return None
    total, *operands = map(variable, kernel.program.inputs)
    rest = Program.of([*operands, total], kernel.program(total, *operands))
    sums = dense(kernel.shape, dtype_of(total.dtype), whole.device)
    bare = bind_product(sums, whole.inputs[:2], Program.of([total], [total]), tf32)
    return Alternatives(
        _name(kernel),
        whole,
        (Part(bare, (0, 1)),),
        tuple(range(2, len(kernel.inputs))),
        bind_rows(whole.outputs, [*whole.inputs[2:], sums], rest, None),
    )


def _without_repeats(kernel: FusedKernel, whole: Bound) -> Alternatives | None:
    """Fusing repeats the work on an operand for every element that it is broadcast to."""
    program = kernel.program
    inputs = list(map(variable, program.inputs))
    values = program.values(*inputs)
    # For each value, the inputs that it depends on; None if it needs a whole row.
    sources: list[frozenset[int] | None] = [frozenset([i]) for i in range(len(inputs))]
    is_costly = [False] * len(inputs)
    for step in program.steps:
        needs = [sources[number] for number in step.args]
        needs_row = step.op in (*REDUCTIONS, "position") or None in needs
        sources.append(None if needs_row else frozenset().union(*filter(None, needs)))
        is_costly.append(step.op in COSTLY or any(is_costly[number] for number in step.args))

    def shape(number: int) -> Shape:
        if (numbers := sources[number]) is None:
            return kernel.shape
        return np.broadcast_shapes(*(kernel.inputs[i].shape for i in numbers))

    def is_repeated(number: int) -> bool:
        return is_costly[number] and 1 < math.prod(shape(number)) < math.prod(kernel.shape)

    users = enumerate(program.steps, len(inputs))
    cuts = {arg for at, step in users if not is_repeated(at) for arg in step.args}
    cuts = set(filter(is_repeated, cuts))
    parts = []
    for cut in sorted(cuts):
        used = tuple(sorted(sources[cut] or ()))
        part = Program.of([inputs[i] for i in used], [values[cut]])
        out = dense(shape(cut), dtype_of(values[cut].dtype), whole.device)
        parts.append(Part(bind_rows([out], [whole.inputs[i] for i in used], part, None), used))
    if not parts:
        return None
    given = [*inputs, *(values[cut] for cut in sorted(cuts))]
    rest = bind_rows(
        whole.outputs,
        [*whole.inputs, *(part.bound.outputs[0] for part in parts)],
        Program.of(given, [values[i] for i in program.outputs]),
        kernel.axes,
        kernel.operator,
    )
    return Alternatives(_name(kernel), whole, tuple(parts), tuple(range(len(inputs))), rest)


def bind_kernel(kernel: FusedKernel, outputs: Sequence[Layout], inputs: Sequence[Any]) -> Bound:
    """A step, for operands of these layouts. A convolution takes None where it has no bias."""
    product, is_large = kernel.product, math.prod(kernel.shape) >= LEAST_RACED
    if product is None:
        whole = bind_rows(outputs, inputs, kernel.program, kernel.axes, kernel.operator)
        step = _without_repeats(kernel, whole) if is_large else None
    elif product.kind == "matmul":
        tf32 = product.options["tf32"]
        whole = bind_product(outputs[0], inputs, kernel.program, tf32)
        step = _without_epilogue(kernel, whole, tf32) if is_large else None
    else:  # Bound by memory, a convolution has time to spare for any activation.
        options = conv.ConvOptions(**product.options)._replace(activation=kernel.program)
        return conv.bind(Layouts([*inputs, None][:3], outputs, outputs[0].device), options)
    if step is None:
        return whole
    return Bound(outputs, inputs, race, lambda writes, reads: (step, tuple(reads), tuple(writes)))
