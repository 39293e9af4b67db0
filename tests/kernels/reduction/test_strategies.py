"""Every strategy and config, on shapes that are multiples of nothing."""

from itertools import cycle

import numpy as np
import pytest

import kernels
from kernels.reduction import _cpu, _cuda
from tests.kernels.helpers import assert_close, both_devices

from .forcing import check, compiled_everywhere_without_spills, random

STRATEGIES = {
    "cpu": {"rows", "columns", "staged"},
    "cuda": {"thread_per_row", "warp_per_row", "block_per_row", "column_tiles", "staged"},
}
# Between them, these are legal for every config.
LAYOUTS = {
    "cpu": [((37, 3), 1), ((19, 1000), 1), ((2, 70_001), 1), ((101, 1101), 0)],
    "cuda": [*(((37, n), 1) for n in (3, 28, 116, 1000, 2044)), ((2, 70_001), 1), ((301, 268), 0)],
}
MORE_LAYOUTS = [
    *(((33, n), 1) for n in (1, 2, 8, 17, 64, 129, 384, 2050)),
    *(((n, 35), 0) for n in (2, 33, 4099)),
    ((9001, 3), 0),
    ((3, 16_384), 1),
    ((150_003,), None),
    ((5, 67, 24), 1),
    ((70, 5, 516), (0, 2)),
    ((40, 3, 50, 20), (0, 2)),
]


def check_every_config(name, device):
    ran = set().union(*(check(name, device, random(s), axis=axis) for s, axis in LAYOUTS[device]))
    assert {candidate for candidate, _ in ran} == STRATEGIES[device]
    assert {config for _, config in ran} == {
        *{"cpu": _cpu, "cuda": _cuda}[device].strategies.configs
    }


def test_every_cpu_config_of_sum():
    check_every_config("sum", "cpu")


@pytest.mark.parametrize("name", ["sum", pytest.param("argmax", marks=pytest.mark.sweep)])
def test_every_cuda_config_is_right_and_compiles_without_spills(name):
    with compiled_everywhere_without_spills():
        check_every_config(name, "cuda")


def test_a_winner_serves_the_other_sizes_and_flags_of_its_key():
    for rows, writable in [(101, True), (70, False), (128, True)]:
        x = random((rows, 1101))
        x.flags.writeable = writable
        assert_close(kernels.sum(x, 0, device="cpu"), x.sum(0, float), atol=1e-5)


@both_devices
@pytest.mark.parametrize(("shape", "axis"), [((19, 100), 1), ((131, 36), 0)])
def test_softmax(device, shape, axis):
    check("softmax", device, random(shape), axis=axis)


@both_devices
def test_axes_that_cannot_be_merged(device):
    x = random((6, 5, 7, 12))
    check("sum", device, x, axis=(0, -1), keepdims=True)
    check("sum", device, x, axis=(2, 0))


@both_devices
def test_views(device):
    x = random((41, 12))
    for view in (x.T, x[:, 1:], x[1::2, ::3], np.broadcast_to(x[0], (5, 12))):
        check("sum", device, view, axis=0 if view.shape[0] == 12 else 1)


@pytest.mark.sweep
@both_devices
@pytest.mark.parametrize(
    ("name", "layout"), list(zip(cycle(["sum", "argmax", "softmax"]), MORE_LAYOUTS))
)
def test_more_layouts(device, name, layout):
    shape, axis = layout
    name = "var" if name == "argmax" and isinstance(axis, tuple) else name
    check(name, device, random(shape), axis=axis)


@pytest.mark.sweep
@both_devices
@pytest.mark.parametrize("seed", range(8))
def test_random_views_and_axes(device, seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 5)
    dtype = rng.choice(["float32", "float64", "float16", "int16", "uint8", "bool"])
    x = random(rng.choice([1, 2, 5, 8, 21], rank), dtype, seed).transpose(rng.permutation(rank))
    x = x[tuple(slice(rng.integers(min(n, 2)), None, rng.integers(1, 3)) for n in x.shape)]
    axes = tuple(int(axis) for axis in rng.permutation(rank)[: rng.integers(rank + 1)])
    name = rng.choice(["sum", "mean", "max", "min", "var", "argmin"])
    axis = axes if name != "argmin" else axes[0] if axes else None
    check(name, device, x, axis=axis, keepdims=bool(seed % 2))
