"""Binds a causal convolution that starts from, and updates, the inputs that came before x."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbtune.library import Layout, address

from .._operands import (
    Bound,
    Layouts,
    View,
    copy,
    dense,
    dense_unless,
    element_strides,
    overlaps,
    temporary,
    view,
)
from ._forward import back_end, bind, problem_of
from ._problem import ConvOptions, ConvProblem

SHORT = 4  # times the state's length: a chunk up to this is copied whole to follow the state


class _Stateful(Bound):
    """The outputs are the result and the new state; the inputs x, w, the bias and the old state."""

    def __init__(
        self,
        outputs: Sequence[Layout],
        inputs: Sequence[Any],
        problem: ConvProblem,
        options: ConvOptions,
        in_place: bool,
    ) -> None:
        super().__init__(outputs, inputs)
        self._problem, self._options, self._in_place = problem, options, in_place

    def run(self, outputs: Sequence[Any], inputs: Sequence[Any], stream: int) -> None:
        """Updates the state in place, where `Bound` would write a copy for overlapping an input."""
        new, (*others, old) = outputs[1], inputs
        is_same = self._in_place and (address(new), new.strides) == (address(old), old.strides)
        if is_same and not any(
            overlaps(new, each) for each in (outputs[0], *others) if each is not None
        ):
            inputs = [*others, None]
        super().run(outputs, inputs, stream)

    def launch(self, outputs: Sequence[Any], inputs: Sequence[Any], stream: int) -> None:
        (out, new), (x, w, bias, old) = outputs, inputs
        problem, old = self._problem, new if old is None else old
        axis, length, held = problem.axes[-2], problem.x_shape.columns, problem.padding[2][0]
        if not out.size:
            return
        if length == problem.spec.multiplier == 1 and held:
            back_end(self.device).step(problem, outputs, (x, w, bias, old), stream)
            return

        def part(array: View, start: int, count: int) -> View:
            steps = element_strides(array)
            return view(array, _with(array.shape, axis, count), steps, start * steps[axis])

        def convolve(source: View, target: View, padding: str) -> None:
            arrays = source, w, bias
            given = [None if each is None else Layout.of(each) for each in arrays]
            layouts = Layouts(given, [Layout.of(target)], self.device)
            bind(layouts, self._options._replace(padding=padding)).run([target], arrays, stream)

        head = length if held and length <= SHORT * held else held
        if head < length:  # Only the first outputs reach into the state, and those are done again.
            convolve(x, out, "causal")
        if head:
            shape = _with(x.shape, axis, held + head)
            window = temporary(dense(shape, x.dtype, self.device, problem.order), stream)
            copy(old, part(window, 0, held), stream)
            copy(part(x, 0, head), part(window, held, head), stream)
            convolve(window, part(out, 0, head), "valid")
            copy(
                part(x, length - held, held) if head < length else part(window, head, held),
                new,
                stream,
            )


def _with(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def bind_stateful(layouts: Layouts, options: Sequence[Any]) -> Bound:
    """As `bind`, with the state as one more input and one more output."""
    (x, w, bias, state), options = layouts.inputs, ConvOptions(*options)
    problem = problem_of(x, w, bias, options, [1])
    is_causal = isinstance(options.padding, str) and options.padding == "causal"
    if not is_causal or options.padding_mode != "zeros" or problem.spec.columns.stride != 1:
        raise ValueError(
            "state takes the place of a causal convolution's padding: pass padding='causal', "
            "and leave out stride and padding_mode"
        )
    shape = _with(x.shape, problem.axes[-2], problem.padding[2][0])
    if state.shape != shape:
        raise ValueError(
            f"state must have shape {shape}, which is x's with the last (k - 1) * dilation inputs, "
            f"not {state.shape}"
        )
    if state.dtype != x.dtype:
        raise TypeError(f"state must have x's dtype {x.dtype}, not {state.dtype}; cast one")
    if (written := layouts.outs[1]) and written.readonly:
        raise ValueError("state is read-only, but is updated in place; pass a writable array")
    out = layouts.output(problem.result_shape, x.dtype, problem.order, problem.is_dense)
    w, bias = dense_unless(False, w), bias and dense_unless(False, bias)
    outputs = out, layouts.output(shape, x.dtype, number=1)
    return _Stateful(outputs, [x, w, bias, state], problem, options, outputs[1] is written)
