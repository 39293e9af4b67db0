"""How partial results combine, while a kernel is being emitted. A state is a list of values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._codegen import Value, bitcast, cast, where
from .._codegen.values import as_value, spread
from .._expr.functions import lanes_from, on_cuda
from .._expr.operations import OPERATIONS
from .._expr.table import OPERATOR
from ._stages import EXTREMES, Reduction

State = list[Value]
Operator = Callable[[Value, Value], Value]


def is_float_sum(reduction: Reduction) -> bool:
    return reduction.op == "add" and reduction.dtypes[0].startswith("float")


def _two_sum(a: State, b: State) -> State:
    """Add two (sum, error) pairs, keeping what the addition rounds away."""
    total = a[0] + b[0]
    taken = total - a[0]
    return [total, (a[1] + b[1]) + ((a[0] - (total - taken)) + (b[0] - taken))]


def _first_extreme(op: str, a: State, b: State, ordered: bool) -> State:
    """The better of two (value, index) pairs. A NaN beats any number, and ties go to the first."""
    no_better = b[0] <= a[0] if op == "argmax" else b[0] >= a[0]
    wins = ~no_better & (a[0] == a[0])
    if not ordered:
        ties = (a[0] == b[0]) | ((a[0] != a[0]) & (b[0] != b[0]))
        wins = wins | (ties & (b[1] < a[1]))
    return [where(wins, new, old) for new, old in zip(b, a, strict=True)]


def _extreme(op: str, a: Value, b: Value) -> Value:
    """The maximum or minimum of floats on the CPU, where any NaN will do for a NaN.

    A lane with all its bits set is a NaN. Setting them spares a blend, the slowest step.
    """
    better, bits = where(a > b if op == "maximum" else a < b, a, b), f"i{a.dtype.itemsize}"
    return bitcast(bitcast(better, bits) | -cast(a != a, bits), a.dtype)


class Accumulator:
    """Combines the states of all of one stage's reductions.

    If `compensated`, each float sum carries its rounding error as one more value. That error is
    rounded too, which shows in float32 after some 10**4 steps. A GPU's threads take far fewer, but
    the CPU's do not, so there such sums are kept in float64 instead.
    """

    def __init__(
        self, reductions: Sequence[Reduction], operator: Operator, compensated: bool = False
    ) -> None:
        self._reductions, self._operator = reductions, operator
        sums = [each.dtypes[0] if compensated and is_float_sum(each) else "" for each in reductions]
        self._is_wide = [dtype == "float32" and not on_cuda() for dtype in sums]
        self._has_error = [bool(s) and not w for s, w in zip(sums, self._is_wide, strict=True)]

    def _split(self, state: State, errors: bool = True) -> Iterable[State]:
        values = iter(state)
        for reduction, has_error in zip(self._reductions, self._has_error, strict=True):
            yield [next(values) for _ in range(len(reduction.dtypes) + (errors and has_error))]

    def identity(self, lanes: int | None) -> State:
        starts = (zip(each.identity, each.dtypes, strict=True) for each in self._reductions)
        return self.lift([spread(as_value(*pair), lanes) for start in starts for pair in start])

    def lift(self, terms: State) -> State:
        """The state that stands for one uncompensated state."""
        state: State = []
        parts = self._split(terms, False)
        for part, has_error, is_wide in zip(parts, self._has_error, self._is_wide, strict=True):
            state += [cast(part[0], "float64")] if is_wide else part
            if has_error:  # Adding -0.0 changes nothing, so LLVM drops it.
                state.append(spread(as_value(-0.0, part[0].dtype), part[0].lanes))
        return state

    def settle(self, state: State) -> State:
        """The reverse of `lift`."""
        terms: State = []
        parts = self._split(state)
        for part, has_error, is_wide in zip(parts, self._has_error, self._is_wide, strict=True):
            if has_error:
                total, error = part  # The error of an infinite sum is NaN.
                part = [where(OPERATIONS["absolute"](error) < math.inf, total + error, total)]
            terms += [cast(part[0], "float32")] if is_wide else part
        return terms

    def combine(self, a: State, b: State, ordered: bool = False) -> State:
        """`ordered` promises that `a` comes earlier in the row, which makes argmax cheaper."""
        state: State = []
        for reduction, x, y in zip(self._reductions, self._split(a), self._split(b), strict=True):
            if reduction.op.startswith("arg"):
                state += _first_extreme(reduction.op, x, y, ordered)
            elif len(x) == 2:
                state += _two_sum(x, y)
            elif reduction.op in EXTREMES.values() and x[0].dtype.kind == "f" and not on_cuda():
                state.append(_extreme(reduction.op, x[0], y[0]))
            else:
                combine = self._operator if reduction.op == OPERATOR else OPERATIONS[reduction.op]
                state.append(combine(x[0], y[0]))
        return state

    def tree(self, states: Sequence[State], ordered: bool = False) -> State:
        """Combine neighbours pairwise."""
        if len(states) == 1:
            return states[0]
        left, right = states[: len(states) // 2], states[len(states) // 2 :]
        return self.combine(self.tree(left, ordered), self.tree(right, ordered), ordered)

    def fold(self, state: State, lanes: int | None) -> State:
        """Combine the halves of vectors until `lanes` remain; None gives scalars."""
        while state and (width := state[0].lanes or 1) > (lanes or 1):
            half = width // 2
            low, high = ([lanes_from(value, at, half) for value in state] for at in (0, half))
            state = self.combine(low, high)
        return [value[0] if value.lanes and not lanes else value for value in state]

    def masked(self, state: State, live: Any) -> State:
        """`state` where `live` holds, else the identity. None is live everywhere."""
        if live is None or not state:
            return state
        blank = self.identity(state[0].lanes)
        return [where(live, *pair) for pair in zip(state, blank, strict=True)]
