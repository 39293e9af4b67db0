"""Chains of layers that run on one band of the images at a time."""

import os
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import kernels
from kernels._simd import team
from kernels.conv._reference import depthwise
from kernels.fusion import _bands
from tests.kernels.helpers import assert_close, poisoned

from .checks import normal

pytestmark = pytest.mark.usefixtures("untuned")

CHANNELS = 48


def layers(x, a, w, b, shift, paddings, convolve=kernels.depthwise, **options):
    y = convolve(x @ a, w, (2, 1), paddings[0], layout="NHWC", **options)
    return convolve(y, w, (2, 1), paddings[1], layout="NHWC", **options) @ b + shift


def check(x, paddings, shift=(1, 1), **options):
    """`shift` says whether what is added differs from image to image, and from row to row."""
    weights = normal(x.shape[-1], CHANNELS), normal(5, 2, CHANNELS), normal(CHANNELS, 8)
    exact = [each.astype(float) for each in (x, *weights)]
    images, rows, *rest = (y := layers(*exact, 0, paddings, depthwise, **options)).shape
    added = normal(images ** shift[0], rows ** shift[1], *rest) * 100
    fused = kernels.fuse(lambda x, added: layers(x, *weights, added, paddings, **options))
    for _ in range(2):  # The second call repeats the first one's launches.
        fused(x, added, out=(out := poisoned(y.shape, np.float32)), device="cpu")
        assert_close(out, y + added, atol=2e-6 * abs(y).max(), label=f"{x.shape} {paddings}")
    return lambda: fused(x, added, device="cpu")


@pytest.fixture
def low_bands(monkeypatch):
    monkeypatch.setattr(_bands, "BAND_BYTES", 8192 // len(team()))
    monkeypatch.setattr(_bands, "ROWS_PER_REPEAT", 1)


def test_any_padding_and_any_operand(low_bands):
    draw = random.Random(0)
    for _ in range(16):
        # From 5, the padding is more than the filter's reach.
        paddings = [((draw.randint(0, 5), draw.randint(0, 5)), (1, 0)) for _ in range(2)]
        shape = draw.choice([1, 1, 2, 7]), draw.randint(17, 70), draw.choice([2, 9]), 4
        check(normal(*shape), paddings, (draw.randint(0, 1), draw.randint(0, 1)))


@pytest.mark.sweep
def test_padding_that_wraps_around(low_bands):
    check(normal(1, 64, 9, 4), (2, 2), padding_mode="circular")


def test_a_value_that_is_needed_later_is_whole(low_bands):
    def both(x, a, b):
        y = x @ a
        return y @ b, y

    arrays = normal(2, 30, 9, 4), normal(4, CHANNELS), normal(CHANNELS, 8)
    expected = both(*(each.astype(float) for each in arrays))
    for ours, exact in zip(kernels.fuse(both)(*arrays, device="cpu"), expected, strict=True):
        assert_close(ours, exact, atol=1e-4)


def test_values_between_layers_take_little_memory(low_bands):
    call = check(x := normal(4, 200, 9, 4), (2, 2))
    call()
    kernels.release_memory()
    tracemalloc.start()
    try:
        call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    whole = x[..., 0].nbytes * CHANNELS
    assert peak < whole / 4


PROGRAM = """
import numpy as np
from nbtune import kernels

shapes = (1, 112, 112, 4), (4, 96), (96, 8)
result = kernels.fuse(lambda x, a, b: x @ a @ b)(*(np.ones(s, "f4") for s in shapes), device="cpu")
assert (result == 4 * 96).all()
"""


@pytest.mark.sweep
def test_winners_outlive_a_change_of_threads(tmp_path):
    for threads, mode in (2, "tune"), (1, "strict"), (16, "strict"):
        settings = {"NBTUNE_MODE": mode, "NBTUNE_CACHE_DIR": str(tmp_path)}
        environment = os.environ | settings | {"NUMBA_NUM_THREADS": str(threads)}
        done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True)
        assert not done.returncode, done.stderr.decode()
