"""The entry point for fused code: any program, over several broadcast inputs and outputs."""

import numpy as np
import pytest

from kernels._expr import Program, reduce, variable
from kernels.reduction import _programs
from kernels.reduction._problem import stages_of
from kernels.reduction._reference import reference
from tests.kernels.helpers import assert_close, both_devices, forced, place, poisoned

from .forcing import bound_rows, random


def assert_every_choice(device, program, inputs, axes, expected):
    outputs = [
        poisoned(e.shape, t, device) for e, t in zip(expected, program.output_dtypes, strict=True)
    ]
    call = bound_rows(program, [place(x, device) for x in inputs], outputs, axes)
    for choice in forced(call, call.choices()):
        for output, wanted in zip(outputs, expected, strict=True):
            assert_close(output, wanted, rtol=2e-6, atol=1e-6, label=choice.candidate)


@both_devices
@pytest.mark.parametrize("length", [20, pytest.param(40_000, marks=pytest.mark.sweep)])
def test_masked_softmax_with_its_normaliser(device, length):
    x, keep, offset, scale = inputs = list(map(variable, ["f4", "bool", "f4", "f4"]))
    scores = x * scale + np.log(keep.astype("f4"))
    weights = np.exp(scores - _programs.largest(scores))
    total = reduce(weights, "add", 0)
    program = Program.of(inputs, [weights / total, np.log(total) + offset])

    x, keep, offset = random((2, 3, length)), random((2, 1, length), bool), random((3, 1))
    scores = np.where(keep, x / 2.0, -np.inf).astype(float)
    log_total = np.log(np.exp(scores - scores.max(2, keepdims=True)).sum(2))
    expected = [reference("softmax", scores), log_total + offset[:, 0]]
    assert_every_choice(device, program, [x, keep, offset, np.float32(0.5)], (2,), expected)


@both_devices
@pytest.mark.parametrize("shape", [(7, 6), pytest.param((1, 50_001), marks=pytest.mark.sweep)])
def test_a_program_without_reductions(device, shape):
    a, b = variable("float32"), variable("int8")
    program = Program.of([a, b], [a * b, a > b])
    a, b = random(shape), random(shape[::-1], np.int8).T
    assert_every_choice(device, program, [a, b], None, [a * b.astype(float), a > b])


def test_the_cpu_computes_a_softmaxs_exponential_once():
    x = variable("float32")
    stages = stages_of(Program.of([x], [_programs.softmax(x)]), (True, True), stash=True)
    operations = [[step.op for step in stage.element.steps] for stage in stages.passes]
    assert operations == [[], ["subtract", "exp"], ["multiply"]]


def test_outputs_must_fit_the_program():
    x, data = variable("float32"), random((4, 5))
    program = Program.of([x], [x + 1])
    with pytest.raises(ValueError, match="must be reduced over the row"):
        bound_rows(program, [data], [np.empty(4, np.float32)], (1,)).choices()[0].launch()
    with pytest.raises(ValueError, match="each output must have the shape"):
        bound_rows(program, [data], [np.empty((1, 5), np.float32)], (1,))
    with pytest.raises(TypeError, match="the program gives"):
        bound_rows(program, [data], [np.empty((4, 5))], (1,))
