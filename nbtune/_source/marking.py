"""Puts calls into a function's bytecode, through which a back end tells the compiler what is known.

The calls return nothing and change no variable, so every value keeps the type that it had.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType

from .._premises import Value
from .bytecode import Op, assemble, decode
from .folding import LOADS, PROLOGUE, STORES, WRITES

Marker = Callable[[Value], object]  # Gives the function to call on a variable that has this value.


def marked(
    function: FunctionType, values: Mapping[str, Value], first: object, marker: Marker
) -> FunctionType:
    """A copy of `function` that calls `first()`, and marks each of the parameters in `values`.

    The body of a `prange` loop becomes a function of its own, so it gets the marks again.
    """
    code, scope = function.__code__, dict(function.__globals__)
    ops = decode(code)

    def call(callee: object, name: str = "") -> list[Op]:
        scope[label := f"known_{len(scope)}_"] = callee
        statement = decode(compile(f"lambda {name}: {label}({name})", "", "eval").co_consts[0])
        for op in statement:
            if op.name == "LOAD_FAST" and name in code.co_cellvars:
                op.name = "LOAD_DEREF"
        return [*statement[1:-1], Op("POP_TOP")]

    def insert(place: int, statements: list[list[Op]]) -> None:
        beside = ops[place - 1] if ops[place - 1].name in STORES else ops[place]
        for op in (new := [op for statement in statements for op in statement]):
            op.line, op.handler = beside.line, beside.handler
        ops[place:place] = new

    known = {name: value for name, value in values.items() if value is not None}
    writes = collections.Counter(op.value for op in ops if op.name in WRITES)
    if not code.co_cellvars and "len" not in scope:  # An inner function may assign to a cell.
        lasting = {name: value for name, value in known.items() if not writes[name]}
        lasting |= {name: size for name, size in _sizes(ops, lasting) if writes[name] == 1}
        for place, read in reversed(list(_parallel_loops(ops))):
            insert(place, [call(marker(lasting[n]), n) for n in lasting if n in read])
    start = next(place for place, op in enumerate(ops) if op.name not in PROLOGUE)
    insert(start, [call(first), *(call(marker(value), name) for name, value in known.items())])
    code = assemble(ops, code.replace(co_stacksize=code.co_stacksize + 2))
    copy = FunctionType(code, scope, closure=function.__closure__)
    copy.__qualname__, copy.__module__ = function.__qualname__, function.__module__
    return copy


def _parallel_loops(ops: list[Op]) -> Iterator[tuple[int, set[str]]]:
    """Where the body of each loop over `prange` starts, and the variables that it reads."""
    is_next = False
    for place, op in enumerate(ops):
        is_next |= op.name.startswith("LOAD") and type(op.value) is str and op.value == "prange"
        if op.name == "FOR_ITER" and op.target:
            if is_next and ops[place + 1].name in STORES:
                body = ops[place : ops.index(op.target)]
                yield place + 2, {each.value for each in body if each.name in LOADS}
            is_next = False


def _sizes(ops: list[Op], known: Mapping[str, Value]) -> Iterator[tuple[str, int]]:
    """The variables that are set to known sizes before the first branch: `n, k = x.shape`."""
    stack: list[object] = []  # The top of the stack, as far as it is followed.
    shapes = {name: value[0] for name, value in known.items() if isinstance(value, tuple)}
    for op in ops:
        top = stack[-1] if stack else None
        if op.target:
            return
        if op.name in ("PRECALL", "NOP"):
            continue
        if op.name == "LOAD_FAST" and op.value in shapes:
            stack.append([*shapes[op.value]])  # A list stands for an array, a tuple for its shape.
        elif op.name == "LOAD_CONST":
            stack.append(op.value if type(op.value) is int else None)
        elif op.name == "LOAD_GLOBAL" and op.value == "len":
            stack.append(len)
        elif op.name == "LOAD_ATTR" and isinstance(top, list) and op.value in ("shape", "size"):
            size = None if None in top else math.prod(top)
            stack[-1] = tuple(top) if op.value == "shape" else size
        elif op.name == "CALL" and op.arg == 1 and stack[-2:-1] == [len] and isinstance(top, list):
            stack[-2:] = top[:1] or [None]
        elif op.name == "UNPACK_SEQUENCE" and isinstance(top, tuple) and len(top) == op.arg:
            stack[-1:] = top[::-1]
        elif op.name == "SWAP" and len(stack) >= op.arg:
            stack[-1], stack[-op.arg] = stack[-op.arg], top
        elif (
            op.name == "BINARY_SUBSCR" and len(stack) > 1 and isinstance(shape := stack[-2], tuple)
        ):
            stack[-2:] = [shape[top] if type(top) is int and abs(top) < len(shape) else None]
        elif op.name == "STORE_FAST" and stack:
            if isinstance(stored := stack.pop(), int):
                yield op.value, stored
        else:
            stack.clear()
