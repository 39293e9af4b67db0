"""Every config, forced in turn, on shapes that are multiples of nothing."""

import itertools

import numpy as np
import pytest

import nbtune
from kernels._simd import team
from kernels.gemm import _cpu_kernel, _cuda, _cuda_fma
from tests.kernels.gemm.cases import BF16, bound, check_every_choice, pair, random
from tests.kernels.helpers import both_devices, every_choice

AWKWARD = [(129, 127, 7), (7, 129, 127), (1, 1000, 129), (127, 7, 1000), (3, 1, 1), (1000, 129, 1)]
# Rows of whole vectors, which CUDA reads 128 bits at a time, in no whole number of tiles.
ALIGNED = [(129, 136, 1000), (127, 1000, 8), (7, 136, 1000), (1, 1000, 136)]


def check_shapes(device, shapes, dtype="f4", layouts=("rows", "rows"), **options):
    """Returns the labels of the choices that ran."""
    labels = set()
    for m, n, k in shapes:
        labels |= check_every_choice(device, *pair(m, n, k, dtype, layouts), **options)
    return labels


def ran(labels, configs):
    return [any(label.endswith(str(config)) for label in labels) for config in configs]


@pytest.mark.sweep
def test_cpu():
    several_blocks = [(1100, 17, 600), (13, 1000, 4500), (1, 17, 9000), (127, 900, 2100)]
    shapes = [*AWKWARD, *several_blocks, (300, 5, 4200), (1, 30000, 9), (1, 601, 523), (5, 7, 0)]
    labels = check_shapes("cpu", shapes[:-1], layouts=("shifted", "shifted"))
    labels |= check_shapes("cpu", shapes, layouts=("rows", "columns"))
    assert all(ran(labels, _cpu_kernel.CONFIGS))


def test_cpu_dot_products_with_a_copy_of_b():
    for shape in (131, 7, 129), (5, 8, 4200), (1, 2, 3), (9, 3, 0):
        labels = check_shapes("cpu", [shape])
        assert any("dots" in label for label in labels) or not shape[2]


@pytest.mark.sweep
@pytest.mark.skipif(len(team()) < 2, reason="needs two threads")
@pytest.mark.parametrize(
    ("a", "b", "bias"),
    [
        ((20, 9001), (9001, 24), (24,)),
        ((300_007,), (300_007,), None),
        ((1, 40, 9000), (9000,), None),
    ],
)
def test_cpu_threads_share_a_deep_product(a, b, bias):
    with nbtune.settings(mode="off"):
        labels = check_every_choice("cpu", random(a), random(b, seed=1), bias and random(bias))
    assert {label.split()[0] for label in labels} == {"split_k", "whole_k"}


def test_cpu_every_edge_of_a_tile():
    widths = [2, 8, 9, 16, 17, 24, 25, 33, 48, 49, 64, 65, 113, 145, 250]
    for m, n, k in zip(range(1, 41), itertools.cycle(widths), itertools.cycle([19, 8, 33, 64])):
        check_every_choice("cpu", *pair(m, n, k, batch=(3,)))
        check_every_choice("cpu", *pair(1, n, m, batch=(3,)))
        check_every_choice("cpu", *pair(m, n, k, layouts=("rows", "columns"), batch=(3,)))


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_cpu_random_shapes_on_any_number_of_threads(threads):
    generator = np.random.default_rng(threads)
    for layout in ["rows", "columns"] * 15:
        batch, m, n, k = (int(2**power) for power in generator.uniform([0, 0, 1, 1], [2, 8, 9, 9]))
        a, b = pair(m, n, k, layouts=("rows", layout), batch=(batch,))
        check_every_choice("cpu", a, b, team=team(threads))


@pytest.mark.sweep
def test_cuda_float32_with_vector_loads():
    labels = check_shapes("cuda", ALIGNED)
    assert all(ran(labels, _cuda.TILED))
    assert any("split_k" in label for label in labels)


def test_cuda_float32_unaligned():
    labels = check_shapes("cuda", [*AWKWARD[:4], (3, 7, 65537)], layouts=("shifted", "shifted"))
    assert all(ran(labels, _cuda.SPLIT))
    assert {label.split()[0] for label in labels} == {"tiled", "matrix_vector", "split_k"}


def test_cuda_tensor_cores():
    labels = check_shapes("cuda", [(129, 136, 200), (127, 1000, 8)], "f2")
    assert all(ran(labels, _cuda.TENSOR[:3]))  # the others need more shared memory than some have


@both_devices
def test_nan_and_infinity_stay_in_their_row_and_column(device):
    a, b = pair(129, 136, 12)
    a[128, 11], a[3, 0], b[11, 135] = np.nan, np.inf, -np.inf
    check_every_choice(device, a, b)


@both_devices
def test_results_repeat_bit_for_bit(device):
    a, b = pair(20, 24, 2400)  # the last of 16 parts of k is empty
    check_every_choice(device, a, b)
    product = bound(device, a, b)
    first = dict(every_choice(product))
    assert device == "cpu" or sum("split_k" in label for label in first) == 2
    for label, result in every_choice(product):
        assert result.tobytes() == first[label].tobytes()


@pytest.mark.sweep
@both_devices
@pytest.mark.parametrize(
    ("dtype", "layouts"),
    [
        ("f4", ("columns", "columns")),
        ("f2", ("columns", "columns")),
        ("f8", ("rows", "rows")),
    ],
)
def test_other_layouts_with_vector_loads(device, dtype, layouts):
    check_shapes(device, [(136, 136, 520), (8, 136, 520)], dtype, layouts)


@pytest.mark.sweep
@both_devices
@pytest.mark.parametrize(
    ("dtype", "layouts"),
    [
        ("f2", ("strided", "columns")),
        ("i1", ("columns", "strided")),
        ("i8", ("shifted", "columns")),
    ],
)
def test_other_layouts_unaligned_in_batches_with_a_bias(device, dtype, layouts):
    for m, n, k in [(129, 127, 7), (7, 129, 527), (1, 129, 127)][: 2 + (device == "cpu")]:
        a, b = pair(m, n, k, dtype, layouts, batch=(2,))
        check_every_choice(device, a, b, random((n,), dtype))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "layouts", "shape"),
    [
        ("f4", ("rows", "rows"), (129, 136, 520)),
        ("f4", ("columns", "columns"), (136, 127, 40)),
        ("f4", ("shifted", "strided"), (129, 127, 129)),
        (BF16, ("rows", "columns"), (129, 136, 520)),
    ],
)
def test_tf32_and_bfloat16(dtype, layouts, shape):
    precision = "tf32" if dtype == "f4" else "ieee"
    check_shapes("cuda", [shape], dtype, layouts, precision=precision)


@pytest.mark.sweep
def test_cpu_bfloat16():
    shapes = [(37, 129, 527), (7, 67, 33), (1, 529, 527)]
    labels = check_shapes("cpu", shapes, BF16)
    labels |= check_shapes("cpu", shapes, BF16, ("rows", "columns"))
    assert all(ran(labels, _cpu_kernel.CONFIGS))


@pytest.mark.sweep
def test_every_matrix_vector_config():
    labels = check_shapes("cuda", [(1, 127, 1000), (7, 129, 1000)], layouts=("rows", "columns"))
    assert all(ran(labels, _cuda_fma.VECTOR))
