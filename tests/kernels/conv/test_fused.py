"""The convolutions under `kernels.fuse`."""

import json

import numpy as np
import pytest

import kernels
import nbtune
from kernels.conv import _reference as reference
from tests.kernels.helpers import assert_close

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("depthwise1d", (40,), {"padding": "causal"}),
        pytest.param(
            "depthwise",
            (5, 20),
            {"padding": ((1, 0), (2, 1)), "padding_mode": "reflect"},
            marks=pytest.mark.sweep,
        ),
        pytest.param("depthwise3d", (3, 4, 20), {"padding": 1}, marks=pytest.mark.sweep),
    ],
)
def test_a_convolution_and_its_epilogue_are_one_step(name, shape, options):
    x, w = (RANDOM.standard_normal(s, "f4") for s in ((2, 4, *shape), (4, 1, *[2] * len(shape))))
    fused = kernels.fuse(lambda x, w: abs(getattr(kernels, name)(x, w, **options)))
    plan = kernels.Plan.from_state(json.loads(json.dumps(fused.plan(x, w).to_state())))
    assert len(plan.steps) == 1
    with nbtune.settings(mode="off"):
        result = plan(x, w, device="cpu")
    assert_close(result, abs(getattr(reference, name)(x, w, **options)), atol=1e-5)


def test_what_writes_or_gives_several_arrays_is_refused():
    x, w, state = np.ones((1, 4, 8), "f4"), np.ones((4, 2), "f4"), np.ones((1, 4, 1), "f4")
    for function in (
        lambda x, state: kernels.depthwise1d(x, w, padding="causal", state=state),
        lambda x, _: kernels.depthwise_backward(x, x, w, padding="causal", layout="NCL"),
    ):
        with pytest.raises(TypeError, match="call it outside the fused function"):
            kernels.fuse(function)(x, state)
