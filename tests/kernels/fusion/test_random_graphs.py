"""Results, dtypes and broadcasting agree with NumPy's on seeded random functions."""

import json

import pytest

import kernels
import nbtune
from kernels.fusion import _binding
from kernels.fusion._arguments import leaves, mapped
from tests.kernels.helpers import assert_close, both_devices, fetch, place

from .graphs import RandomFunction


def assert_agrees(case, run):
    expected = case.function(*case.args)
    for ours, theirs in zip(leaves(run(*case.args)), leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype, case.source
        reference = theirs.astype(float) if theirs.dtype.kind == "f" else theirs
        assert_close(
            fetch(ours), reference, rtol=case.tolerance, atol=case.tolerance, label=case.source
        )


def seeds(default, in_all):
    return [s if s < default else pytest.param(s, marks=pytest.mark.sweep) for s in range(in_all)]


def on(device, fused):
    return lambda *args: fused(*mapped(args, lambda x: place(x, device)), device=device)


@both_devices
@pytest.mark.parametrize("seed", seeds(8, 45))
def test_on_the_kernels(untuned, device, seed):
    case = RandomFunction(seed + 1000 * (device == "cuda"), lines=8)
    run = on(device, kernels.fuse(case.function))
    for _ in range(2):  # Only a repeat packs its intermediates into one workspace.
        assert_agrees(case, run)


@pytest.mark.sweep
@both_devices
@pytest.mark.parametrize("seed", range(4))
def test_tuned(device, seed, recwarn):
    case = RandomFunction(seed + 2000, lines=6)
    assert_agrees(case, on(device, kernels.fuse(case.function)))
    assert not [each for each in recwarn if issubclass(each.category, nbtune.TuningWarning)]


@pytest.mark.parametrize("batch", seeds(4, 30))
@pytest.mark.sweep
def test_many_more_plans_without_compiling(interpreted, batch):
    seen = set()
    for seed in range(100 * batch, 100 * batch + 100):
        case = RandomFunction(seed, lines=4 + seed % 20)
        plan = kernels.fuse(case.function).plan(*case.args)
        if seed % 2:
            plan = kernels.Plan.from_state(json.loads(json.dumps(plan.to_state())))
        assert_agrees(case, plan)
        seen.update(step.kind for step in plan.steps if step.num_ops_fused > 2)
    assert seen == {"elementwise", "matmul", "reduce", "reduce_broadcasted"}


def test_unfused_forms_without_compiling(interpreted, monkeypatch):
    raced = []

    def run_unfused(step, *operands):
        raced.append(step.key.partition(" ")[0])
        _binding.unfused(step, *operands)

    monkeypatch.setattr(_binding, "LEAST_RACED", 0)
    monkeypatch.setattr(_binding, "race", run_unfused)
    for seed in range(200):
        case = RandomFunction(seed, lines=14)
        assert_agrees(case, kernels.fuse(case.function))
    assert {"matmul", "axes=None"} < set(raced)
