"""Running one step on the library's kernels, in a race with its unfused form if that could win."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nbtune import OperationSet

from .._expr import REDUCTIONS, Program, dtype_of, variable
from .._operands.views import Array, Shape, is_contiguous
from .._simd import team
from ..conv import _depthwise
from ..gemm._product import bind_product
from ..reduction import _rows
from ..reduction._problem import COSTLY, power_of_two
from ._memory import temporaries
from ._steps import Kernel

Arrays = Sequence[Array]
# A launch takes inputs, outputs and a stream. It may return a quicker way to do the same again on
# the host, to whatever those arrays hold by then.
Repeat = Callable[[], None] | None
Launch = Callable[[Arrays, Arrays, Any], Repeat]

LEAST_RACED = 1 << 14  # elements; on fewer, one more launch costs more than it could save


def _run_rows(
    program: Program, kernel: Kernel | None, inputs: Arrays, outputs: Arrays, stream: Any
) -> Repeat:
    axes, operator = (kernel.axes, kernel.operator) if kernel else (None, None)
    bound = _rows.bind(program, inputs, outputs, axes, operator)
    bound(inputs, outputs, stream)
    return partial(bound, inputs, outputs)


def _run_matmul(
    program: Program, tf32: bool, inputs: Arrays, outputs: Arrays, stream: Any
) -> Repeat:
    a, b, *operands = inputs
    launch = bind_product(a, b, outputs[0], program, operands, tf32)
    launch.run(stream)
    return launch.run


def _run_depthwise(options: dict[str, Any], inputs: Arrays, outputs: Arrays, stream: Any) -> Repeat:
    x, w, bias = (*inputs, None)[:3]
    where = {"device": "cpu"} if isinstance(x, np.ndarray) else {"stream": stream}
    call, tuned, arguments, keywords = _depthwise.prepare(
        x, w, bias=bias, out=outputs[0], quick=True, **options, **where
    )
    if tuned is not None:
        tuned(*arguments, **keywords)
    call.finish()
    if tuned is None or call.cuda or not all(map(is_contiguous, (*inputs, *outputs))):
        return None  # Other layouts may have gone through copies.
    return partial(tuned, *arguments)


class Part(NamedTuple):
    """A launch that fills one temporary array from some of a step's inputs."""

    launch: Launch
    inputs: tuple[int, ...]
    shape: Shape
    dtype: np.dtype


class Rivals(NamedTuple):
    """A step as one launch, and as `parts` followed by `rest`, which takes them after `kept`."""

    key: str
    whole: Launch
    parts: tuple[Part, ...]
    kept: tuple[int, ...]
    rest: Launch


def _key(meta: Any) -> str:
    threads = f" threads={len(team())}" if isinstance(meta["outputs"][0], np.ndarray) else ""
    return meta["rivals"].key + threads


# Each side's kernels are checked in their own races. The two may add in different orders, which a
# comparison or a floor in the user's code turns into different, equally right answers.
race = OperationSet("fusion", key=[_key], outputs=["outputs"], check=False)


@race.candidate
def fused(rivals: Rivals, inputs: Arrays, outputs: Arrays, stream: Any = 0) -> None:
    rivals.whole(inputs, outputs, stream)


@race.candidate
def unfused(rivals: Rivals, inputs: Arrays, outputs: Arrays, stream: Any = 0) -> None:
    cuda = not isinstance(outputs[0], np.ndarray)
    made = temporaries(cuda, stream, [(part.shape, part.dtype) for part in rivals.parts])
    for part, array in zip(rivals.parts, made, strict=True):
        part.launch([inputs[number] for number in part.inputs], [array], stream)
    rivals.rest([*(inputs[number] for number in rivals.kept), *made], outputs, stream)


def _name(kernel: Kernel) -> str:
    axes = kernel.axes
    shapes = ["x".join(str(power_of_two(n)) for n in each.shape) or "1" for each in kernel.inputs]
    work = f"matmul tf32={kernel.product.options['tf32']}" if kernel.product else f"axes={axes}"
    return f"{work} #{kernel.program.digest[:8]} {','.join(shapes)}"


def _without_epilogue(kernel: Kernel, whole: Launch, tf32: bool) -> Rivals | None:
    """A costly epilogue takes registers from the product, and runs on its narrow tiles."""
    if not any(step.op in COSTLY for step in kernel.program.steps):
        return None
    total, *operands = map(variable, kernel.program.inputs)
    bare = partial(_run_matmul, Program.of([total], [total]), tf32)
    rest = Program.of([*operands, total], kernel.program(total, *operands))
    return Rivals(
        _name(kernel),
        whole,
        (Part(bare, (0, 1), kernel.shape, dtype_of(total.dtype)),),
        tuple(range(2, len(kernel.inputs))),
        partial(_run_rows, rest, None),
    )


def _without_repeats(kernel: Kernel, whole: Launch) -> Rivals | None:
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
        launch = partial(_run_rows, Program.of([inputs[i] for i in used], [values[cut]]), None)
        parts.append(Part(launch, used, shape(cut), dtype_of(values[cut].dtype)))
    if not parts:
        return None
    given = [*inputs, *(values[cut] for cut in sorted(cuts))]
    rest = partial(_run_rows, Program.of(given, [values[i] for i in program.outputs]), kernel)
    return Rivals(_name(kernel), whole, tuple(parts), tuple(range(len(inputs))), rest)


def _run_race(rivals: Rivals, inputs: Arrays, outputs: Arrays, stream: Any) -> None:
    if stream:
        race(rivals, tuple(inputs), tuple(outputs), stream=stream)
    else:
        race(rivals, tuple(inputs), tuple(outputs))


def check_for_cpu(kernel: Kernel) -> None:
    """Raise unless the CPU's kernels can run this one."""
    arrays = [node for node, _ in (*kernel.inputs, *kernel.outputs) if node.kind != "scalar"]
    if kernel.product and any(node.dtype.name == "bfloat16" for node in arrays):
        raise TypeError(
            f"a {kernel.product.kind} reads or writes bfloat16, which needs CUDA; "
            f"on the CPU, use float32"
        )


def launcher(kernel: Kernel) -> Launch:
    """What runs a kernel on arrays of its operands' shapes, all on the host or all on the GPU."""
    product, is_large = kernel.product, math.prod(kernel.shape) >= LEAST_RACED
    if product is None:
        whole = partial(_run_rows, kernel.program, kernel)
        rivals = _without_repeats(kernel, whole) if is_large else None
    elif product.kind == "matmul":
        tf32 = product.options["tf32"]
        whole = partial(_run_matmul, kernel.program, tf32)
        rivals = _without_epilogue(kernel, whole, tf32) if is_large else None
    else:  # Bound by memory, a convolution has time to spare for any activation.
        return partial(_run_depthwise, product.options | {"activation": kernel.program})
    return partial(_run_race, rivals) if rivals else whole
