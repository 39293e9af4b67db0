"""Sizes that behave alike share a race, in products, reductions and fused steps."""

import numpy as np
import pytest

import kernels
import nbtune
from kernels import gemm, reduction
from kernels._operands import Layouts, dense
from kernels._sizes import size_class
from kernels.gemm import _cpu_kernel, _cuda
from kernels.reduction._reference import reference
from tests.kernels.helpers import assert_close, both_devices, place
from tests.kernels.reduction.forcing import random

MOST_RACES = 12
# Each side of every power of two, and of every remainder that decides an alignment.
LENGTHS = sorted({n for bit in range(13) for n in range(2**bit - 3, 2**bit + 9) if 0 < n <= 4096})
IMAGES = np.random.default_rng(0).integers(70, 331, (120, 2)).tolist()


def test_a_class_is_named_by_its_range():
    names = [size_class(size, (1, 4, 16)) for size in (1, 2, 4, 5, 17, 10**9)]
    assert names == ["1", "2..4", "2..4", "5..16", "17..", "17.."]


def arguments(bind, options, device, shapes, dtype="f2"):
    """What the tuned kernel would be given. A shape that is a list has its last axes swapped."""
    ordinal = None if device == "cpu" else 0
    layouts = [
        shape and dense(tuple(shape), np.dtype(dtype), ordinal, order)
        for shape in shapes
        for order in [(0, 2, 1) if type(shape) is list else None]
    ]
    bound = bind(Layouts(layouts, [None], ordinal), options)
    stand_ins = [shape and np.empty(0, dtype) for shape in shapes]
    given = bound.arguments([np.empty(0, dtype)], stand_ins)
    return dict(zip(bound.tuned.__signature__.parameters, given, strict=False))


PRODUCTS = {
    "linear": [((3, n, 384), (384, 1536)) for n in LENGTHS],
    "scores": [((12, n, 64), [12, 64, n]) for n in LENGTHS],
    "values": [((12, n, n), (12, n, 64)) for n in LENGTHS],
    "decoding": [((12, 1, n), (12, n, 64)) for n in LENGTHS],
    "channels last": [((h, w, 32), (32, 96)) for h, w in IMAGES],
    "channels first": [((96, 32), (32, h * w)) for h, w in IMAGES],
}


@both_devices
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(device, name):
    classes = (_cpu_kernel if device == "cpu" else _cuda).size_classes
    calls = [arguments(gemm.bind, (None, "ieee", None), device, [*s, None]) for s in PRODUCTS[name]]
    assert len({(meta["SPEC"], classes(meta)) for meta in calls}) <= MOST_RACES
    assert len({meta["SPEC"] for meta in calls}) <= 2


@pytest.mark.parametrize(
    ("name", "options", "shapes"),
    [
        *(("softmax", (-1,), [(heads, n, n) for n in LENGTHS]) for heads in (2, 12)),
        ("mean", (1, False), [(4, n, 384) for n in LENGTHS]),
        ("sum", (None, False), [(12, n, n) for n in LENGTHS]),
        ("sum", (1, False), [(12, n, n) for n in LENGTHS]),
        ("mean", ((1, 2), False), [(32, h, w) for h, w in IMAGES]),
    ],
)
def test_reductions(name, options, shapes):
    def bind(layouts, options):
        return reduction.bind(name, layouts, options)

    keys = {arguments(bind, options, "cpu", [shape])["problem"].key for shape in shapes}
    assert len(keys) <= MOST_RACES  # CUDA has the same key.


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.sweep)])
def test_a_winner_serves_every_length_and_alignment_of_its_class(device):
    kernels.softmax(place(random((19, 100)), device), device=device)
    with nbtune.settings(mode="strict"):  # a race would raise
        for x in random((17, 65)), random((64, 256)):
            result = kernels.softmax(place(x, device), device=device)
            assert_close(result, reference("softmax", x), rtol=2e-6)


def test_a_constant_that_follows_the_size_stops_being_compiled_in():
    fused = kernels.fuse(lambda x: x / len(x) + 1)
    plans = [fused.plan(np.ones(n, "f4")) for n in range(1, 9)]
    assert len({plan.steps[0]._kernel.program for plan in plans}) == 3
    with nbtune.settings(mode="off"):
        assert fused(np.ones(8, "f4"), device="cpu").tolist() == [1.125] * 8
