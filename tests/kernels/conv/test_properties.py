"""Seeded random problems, against PyTorch's rules."""

import random

import numpy as np
import pytest

import kernels
from kernels._expr import ACTIVATIONS
from tests.kernels.conv.cases import Case, check, each_strategy
from tests.kernels.helpers import assert_close, both_devices


def pair(draw, low, high):
    return draw.randint(low, high), draw.randint(low, high)


def random_form(draw):
    return {
        "filter": pair(draw, 1, 6),
        "stride": pair(draw, 1, 3),
        "dilation": pair(draw, 1, 3),
        "multiplier": draw.choice([1, 1, 2, 3]),
        "activation": draw.choice([None, *ACTIVATIONS]),
    }


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_shapes_errors_and_the_reference_agree_with_pytorch():
    torch, draw, accepted = pytest.importorskip("torch"), random.Random(0), 0
    for _ in range(300):
        padding = draw.choice([pair(draw, 0, 4), pair(draw, 0, 4), "same"])
        shape = (draw.randint(1, 2), draw.randint(1, 3), *pair(draw, 1, 12))
        case = Case(shape, padding=padding, dtype=np.float64, **random_form(draw))
        case.x.flat[draw.randrange(case.x.size)] = draw.choice([np.nan, 1, 1])
        arrays = map(torch.from_numpy, (case.x, case.w[:, None], case.bias))
        try:
            theirs = torch.conv2d(*arrays, case.stride, padding, case.dilation, shape[1])
        except RuntimeError:
            if padding == "same":  # PyTorch takes it only at stride 1.
                continue
            with pytest.raises(ValueError, match="filter spans"):
                kernels.depthwise(**case.arguments("cpu"))
            continue
        if case.activation:
            theirs = getattr(torch.nn.functional, case.activation)(theirs)
        assert case.bound("cpu").outputs[0].shape == theirs.shape
        assert_close(theirs.numpy(), case.expected()[0], atol=1e-12, label=case)
        accepted += 1
    assert 100 < accepted < 250


@both_devices
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_random_shapes(device, layout):
    """The form is that of the other tests, so this compiles nothing more."""
    draw = random.Random(1)
    for _ in range(25):
        unit = 4 if device == "cuda" else 1  # on CUDA, alignment is part of the form
        channels, width = draw.randrange(16, 90, unit), draw.randrange(4, 70, unit)
        shape = draw.randint(1, 3), channels, draw.randint(1, 60 // unit), width
        padding = "same" if device == "cuda" else (draw.randint(1, 9), draw.randint(0, 20))
        case = Case(shape, padding=padding, layout=layout, biased=draw.random() < 0.5)
        check(case, device, each_strategy)


@pytest.mark.sweep
@both_devices
@pytest.mark.parametrize("seed", range(6))
def test_random_forms(device, seed):
    draw = random.Random(seed)
    case = Case(
        (draw.randint(1, 3), draw.choice([2, 7, 12, 33]), *pair(draw, 16, 40)),
        padding=pair(draw, 0, 5),
        layout=draw.choice(["NCHW", "NHWC", "channels_last"]),
        dtype=draw.choice([np.float16, np.float32, np.float64]),
        **random_form(draw),
    )
    check(case, device, lambda choices: draw.sample(choices, min(2, len(choices))))
