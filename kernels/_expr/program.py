"""An expression frozen into plain data: hashable, printable, and safe to read back from JSON.

Depthwise and matmul end with such a program, their *epilogue*: a bias, an activation and a cast.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numba.extending import models, register_model

from .._codegen.staging import ConstantType
from .graph import (
    ARITY,
    COMBINERS,
    COMPARISONS,
    DTYPES,
    HALVES,
    OPERATOR,
    PRODUCT_PARTS,
    REDUCTIONS,
    Expr,
    constant,
    erf,
    fma,
    is_float,
    operate,
    resolve,
    variable,
    where,
)

DType = np.dtype | type | str

_SYMBOLS = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**"},
    **{"floor_divide": "//", "remainder": "%", "left_shift": "<<", "right_shift": ">>"},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
    **dict(zip(COMPARISONS, ("<", "<=", ">", ">=", "==", "!="), strict=True)),
}


class Instruction(NamedTuple):
    """One operation. `args` number the program's values: its inputs, then its steps."""

    op: str
    args: tuple[int, ...]
    dtype: str
    detail: str


@dataclass(frozen=True)
class Program:
    """Straight-line code from inputs of given dtypes to outputs. `str()` shows it as source."""

    inputs: tuple[str, ...]
    steps: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, inputs: Sequence[Expr], outputs: Sequence[Expr]) -> Program:
        """The program that computes `outputs`, each distinct operation once.

        An input may be any expression: the graph is cut there.
        """
        numbers = {id(expr): number for number, expr in enumerate(inputs)}
        steps: dict[Instruction, int] = {}
        pending = list(reversed(outputs))
        while pending:
            expr = pending.pop()
            if id(expr) in numbers:
                continue
            if expr.op == "input":
                raise ValueError("the outputs depend on a variable that is not among the inputs")
            if missing := [arg for arg in expr.args if id(arg) not in numbers]:
                pending += [expr, *reversed(missing)]
                continue
            step = Instruction(
                expr.op, tuple(numbers[id(a)] for a in expr.args), expr.dtype, expr.detail
            )
            numbers[id(expr)] = steps.setdefault(step, len(inputs) + len(steps))
        results = tuple(numbers[id(expr)] for expr in outputs)
        return cls(tuple(expr.dtype for expr in inputs), tuple(steps), results)

    def values(self, *inputs: Expr) -> list[Expr]:
        """An expression for each of the program's values, given its inputs."""
        if (given := tuple(expr.dtype for expr in inputs)) != self.inputs:
            raise TypeError(f"the program takes {self.inputs}, not {given}")
        values = list(inputs)
        for op, args, dtype, detail in self.steps:
            values.append(Expr(op, tuple(values[number] for number in args), dtype, detail))
        return values

    def __call__(self, *inputs: Expr) -> list[Expr]:
        """The outputs as expressions of `inputs`, to build a larger program from."""
        values = self.values(*inputs)
        return [values[number] for number in self.outputs]

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The dtype of each value."""
        return (*self.inputs, *(step.dtype for step in self.steps))

    @cached_property
    def output_dtypes(self) -> tuple[str, ...]:
        return tuple(self.dtypes[number] for number in self.outputs)

    @cached_property
    def digest(self) -> str:
        """A name for the program that is the same in every process."""
        return hashlib.sha256(json.dumps(self.to_state()).encode()).hexdigest()[:16]

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Program({self.digest})"

    def __str__(self) -> str:
        names = [f"x{number}" for number in range(len(self.inputs))]
        parameters = ", ".join(map("{}: {}".format, names, self.inputs))
        lines = [f"def program({parameters}):"]
        for step in self.steps:
            if step.op == "constant":
                names.append(f"({step.detail})" if step.detail.startswith("-") else step.detail)
                continue
            source = _source(step, [names[number] for number in step.args])
            names.append(f"t{len(lines) - 1}")
            lines.append(f"    {names[-1]}: {step.dtype} = {source}")
        return "\n".join([*lines, f"    return {', '.join(names[n] for n in self.outputs)}"])

    @property
    def _numba_type_(self) -> ProgramType:
        return ProgramType(self)

    def to_state(self) -> dict[str, Any]:
        """The program as lists, strings and integers."""
        steps = [[op, list(args), dtype, detail] for op, args, dtype, detail in self.steps]
        return {"inputs": list(self.inputs), "steps": steps, "outputs": list(self.outputs)}

    @classmethod
    def from_state(cls, state: Any) -> Program:
        """Read what `to_state` gave. Anything but a well-typed program is a ValueError."""
        try:
            steps = tuple(Instruction(op, tuple(args), *rest) for op, args, *rest in state["steps"])
            program = cls(tuple(state["inputs"]), steps, tuple(state["outputs"]))
            _check(program)
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            raise ValueError(f"damaged program: {error}") from error
        return program


class ProgramType(ConstantType):
    """The Numba type of one program. Staged functions receive the program itself."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.program, self.name = program, repr(program)


register_model(ProgramType)(models.OpaqueModel)


def _source(step: Instruction, args: list[str]) -> str:
    if step.op in _SYMBOLS:
        return f" {_SYMBOLS[step.op]} ".join(args)
    if step.op == "reduce":
        return f"{step.detail}.reduce({args[0]}, initial={args[1]})"
    return f"{step.dtype if step.op == 'cast' else step.op}({', '.join(args)})"


def _check(program: Program) -> None:
    dtypes = program.dtypes
    for dtype in dtypes:
        if dtype not in DTYPES:
            raise ValueError(f"unknown dtype {dtype!r}")
    for count, step in enumerate(program.steps, len(program.inputs)):
        _check_references(step.args, count)
        if not _is_well_typed(step, [dtypes[number] for number in step.args]):
            raise ValueError(f"invalid step {list(step)}")
    _check_references(program.outputs, len(dtypes))


def _check_references(numbers: tuple[int, ...], count: int) -> None:
    for number in numbers:
        if type(number) is not int or not 0 <= number < count:
            raise ValueError(f"value {number!r} is used before it is defined")


def _is_well_typed(step: Instruction, args: list[str]) -> bool:
    op, _, dtype, detail = step
    if op == "constant":
        number = float(detail) if is_float(dtype) else int(detail)
        return not args and constant(number, dtype).detail == detail
    if op in REDUCTIONS and any(arg in HALVES for arg in args):
        return False
    if op == "reduce":
        return (
            args == [dtype, dtype]
            and detail in COMBINERS
            and (detail == OPERATOR or resolve(detail, args) == [dtype] * 3)
        )
    if detail != "":
        return False
    if op == "position":
        return not args and dtype in ("int32", "int64")
    if op in PRODUCT_PARTS:
        return args == [dtype, dtype] and is_float(dtype)
    if op in REDUCTIONS:
        return args[1:] == [dtype] and dtype in ("int32", "int64")
    if op not in ARITY:
        raise ValueError(f"unknown operation {op!r}")
    if len(args) != ARITY[op]:
        return False
    if op == "where":
        return args == ["bool", dtype, dtype]
    if op == "fma":
        return args == [dtype] * 3 and is_float(dtype)
    return op == "cast" or resolve(op, args) == [*args, dtype]


def _relu(x: Expr) -> Expr:
    # A NaN fails the comparison and passes through, in one instruction where maximum() takes two.
    return where(x < 0, 0, x)


def _relu6(x: Expr) -> Expr:
    x = _relu(x)
    return where(x > 6, 6, x)


def _gelu(x: Expr) -> Expr:
    return x * fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)


_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": _relu,
    "relu6": _relu6,
    "gelu": _gelu,
    "silu": lambda x: x / (1 + operate("exp", -x)),
    "hardswish": lambda x: x * (_relu6(x + 3) * (1 / 6)),
}
ACTIVATIONS = tuple(_ACTIVATIONS)

# Their definitions, on NumPy's float64 arrays.
ACTIVATION_REFERENCES: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "gelu": lambda x: x * 0.5 * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


def _check_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and name in _ACTIVATIONS):
        raise ValueError(f"activation must be None or one of {ACTIVATIONS}, not {name!r}")


def activate(name: str | None, x: Expr) -> Expr:
    """A named activation of `x`, as PyTorch defines it; `x` itself for None."""
    _check_name(name)
    if name is None:
        return x
    if not is_float(x.dtype) and name not in ("relu", "relu6"):
        raise TypeError(f"activation {name!r} needs floating-point inputs, not {x.dtype}")
    return _ACTIVATIONS[name](x).astype(x.dtype)


def epilogue(
    dtype: DType, bias: Any = False, activation: str | None = None, result: DType | None = None
) -> Program:
    """The program `result(activation(total + bias))`, computed in `dtype`.

    Its inputs are the total and, unless `bias` is False, the bias: of that dtype, or of `dtype`
    for True.
    """
    _check_name(activation)
    return _epilogue(dtype, bias, activation, result)


@cache
def _epilogue(
    dtype: DType, bias: DType | bool, activation: str | None, result: DType | None
) -> Program:
    inputs = [total := variable(dtype)]
    if bias is not False:
        inputs.append(variable(dtype if bias is True else bias))
        total = total + inputs[1].astype(dtype)
    return Program.of(
        inputs, [activate(activation, total).astype(dtype if result is None else result)]
    )


def conversion(source: DType, target: DType) -> Program:
    """The program that casts its input."""
    return _epilogue(source, False, None, target)
