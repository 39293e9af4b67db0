"""float64 on tensor cores: results, machine code and bank conflicts."""

import numpy as np
import pytest

from kernels.gemm._cuda_float64 import FLOAT64
from tests import standin
from tests.kernels.gemm.cases import bound, expected, pair, random
from tests.kernels.helpers import assert_close, compile_for, forced, launched_kernels
from tests.test_standin.helpers import in_child, needs_sm


def choices(call):
    return [choice for choice in call.choices() if choice.candidate == "tensor_float64"]


def check(a, b, bias=None, count=None):
    needs_sm(80)
    call = bound("cuda", a, b, bias)
    reference, _, tolerance = expected(a, b, bias)
    for choice in forced(call, choices(call)[:count]):
        assert_close(call.outputs[0], reference, **tolerance, label=str(choice.config))


def test_ragged_edges_with_nan_and_infinity():
    a, b = pair(131, 140, 148, "f8")
    a[130, 147], a[3, 0], b[11, 139] = np.nan, np.inf, -np.inf
    check(a, b, count=1)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "layouts"),
    [
        ((131, 140, 148), ("rows", "rows")),
        ((132, 131, 148), ("columns", "columns")),
        ((129, 131, 133), ("shifted", "strided")),
    ],
)
def test_layouts_in_batches_with_a_bias(shape, layouts):
    check(*pair(*shape, "f8", layouts, batch=(2,)), random(shape[1:2], "f8"))


@pytest.mark.sweep
@pytest.mark.standin
def test_machine_code():
    found = choices(bound("cuda", *pair(131, 140, 148, "f8")))
    assert [choice.config for choice in found] == FLOAT64
    for choice in found:
        with launched_kernels() as kernels:
            choice.launch()
        for cc, sass in compile_for(kernels[0], [(8, 0), (9, 0), (12, 0)]).items():
            loop = sass.main_loop("DMMA")
            assert loop.count("LDGSTS") and not loop.count("DFMA"), cc
            assert sass.stack_bytes == 0, cc


@pytest.mark.sweep
@pytest.mark.standin
@pytest.mark.parametrize("layouts", [("rows", "rows"), ("columns", "columns")])
def test_the_main_loop_has_no_bank_conflict(layouts):
    conflicts = []
    for k in 132, 196:
        with standin.counters() as counters:
            choices(bound("cuda", *pair(132, 132, k, "f8", layouts)))[0].launch()
        conflicts.append(counters.bank_conflicts)
    assert conflicts[0] == conflicts[1]


def is_not_offered():
    assert not choices(bound("cuda", *pair(131, 140, 148, "f8")))


@pytest.mark.sweep
@pytest.mark.standin
def test_on_older_cards():
    in_child(test_ragged_edges_with_nan_and_infinity, env=standin.environment(devices="A100"))
    in_child(is_not_offered, env=standin.environment(devices="T4"))
