"""Complex products, against NumPy in complex128. The real kernels' tests cover their configs."""

import numpy as np
import pytest

import kernels
import nbtune
from tests.kernels.gemm.cases import LAYOUTS, random
from tests.kernels.helpers import fetch, place, poisoned, repeats_only
from tests.kernels.reduction.forcing import cuda_in_the_sweep


@pytest.fixture(autouse=True)
def _untuned():
    with nbtune.settings(mode="off"):
        yield


def numbers(shape, dtype="c8", layout="rows", seed=0):
    values = random(shape, seed=seed) + 1j * random(shape, seed=seed + 1)
    return LAYOUTS[layout](np.asarray(values, dtype))


def check(device, a, b, bias=None):
    dtype = (a @ b if bias is None else a @ b + bias).dtype
    exact = a.astype("c16") @ b.astype("c16") + (0 if bias is None else bias)
    bound = 8 * np.finfo((a @ b).dtype).eps * (abs(a.astype("c16")) @ abs(b) + abs(exact))
    out = poisoned(exact.shape, dtype, device)
    x, y, offset = (place(each, device) for each in (a, b, bias))
    kernels.matmul(x, y, bias=offset, out=out, device=device)
    assert np.all(abs(fetch(out) - exact) <= bound), (a.shape, b.shape)


@cuda_in_the_sweep
def test_a_product_is_bound_like_any_other(device):
    for seed in range(2):
        check(device, numbers((21, 13), seed=seed), numbers((13, 17), seed=seed + 2))
    a, b = place(numbers((21, 13)), device), place(numbers((13, 17)), device)
    first = fetch(kernels.matmul(a, b, device=device))
    with repeats_only():
        again = kernels.matmul(a, b, device=device)
    np.testing.assert_array_equal(fetch(again), first, strict=True)


@pytest.mark.sweep
def test_vectors_batches_and_empty_arrays():
    shapes = [((12,), (12, 20)), ((20, 12), (12,)), ((12,), (12,)), ((3, 1, 20, 12), (5, 12, 16))]
    for a, b in [*shapes, ((0, 4), (4, 8)), ((12, 0), (0, 8))]:
        check("cuda", numbers(a), numbers(b, seed=2))


@pytest.mark.sweep
def test_real_operands_views_and_biases():
    a, b = numbers((21, 13), layout="columns"), numbers((13, 17), layout="strided")
    check("cpu", a, b, numbers((21, 1), "c16"))
    for number in (2 - 1j, 2 + 1j):
        check("cpu", random((21, 13), "i1"), b, number)
    check("cpu", a, random((13,), "f8"), random((21,)))
