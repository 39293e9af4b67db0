"""`kernels.matmul` as a user meets it. The first legal config runs, unless a test tunes."""

import math

import numpy as np
import pytest

import kernels
import nbtune
from kernels import _expr
from tests.kernels.gemm.cases import BF16, bound_with, check, expected, pair, random
from tests.kernels.helpers import assert_close, both_devices, fetch, place, poisoned


@pytest.fixture(autouse=True)
def _untuned():
    with nbtune.settings(mode="off"):
        yield


@both_devices
def test_vectors_and_broadcast_batches(device):
    shapes = [
        ((12,), (12, 20)),
        ((20, 12), (12,)),
        ((12,), (12,)),
        ((12,), (3, 12, 20)),
        ((3, 20, 12), (12, 16)),
        ((3, 1, 20, 12), (5, 12, 16)),
        ((2, 1, 3, 20, 12), (1, 2, 1, 12, 16)),
    ]
    for a, b in shapes:
        check(device, random(a), random(b, seed=1))


@both_devices
def test_zero_sized_dimensions(device):
    for a, b in [((0, 4), (4, 8)), ((12, 4), (4, 0)), ((0, 12, 4), (4, 8)), ((12, 0), (0, 8))]:
        check(device, random(a), random(b))


@both_devices
@pytest.mark.parametrize(
    ("left", "right"),
    [("f2", "f2"), ("f8", "f4"), ("i1", "u1"), ("u8", "u8"), ("?", "?")],
)
def test_dtypes_follow_numpy_and_integers_are_exact(device, left, right):
    check(device, random((33, 70), left), random((70, 21), right, "columns"))


@pytest.mark.sweep
@both_devices
@pytest.mark.parametrize(
    ("left", "right"), [("f2", "i1"), ("i2", "f2"), ("u4", "u2"), ("i8", "u8"), ("?", "f4")]
)
def test_more_mixed_dtypes(device, left, right):
    a, b = random((33, 70), left, "columns"), random((70, 21), right)
    check(device, a, b)


@both_devices
def test_bfloat16_runs(device):
    check(device, *pair(33, 24, 72, BF16), random((24,), BF16))


def test_bfloat16_tensors_on_the_cpu():
    torch = pytest.importorskip("torch")
    arrays = *pair(33, 24, 72, BF16), random((24,), BF16)
    a, b, bias = (torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) for x in arrays)
    result = kernels.matmul(a, b, bias=bias, device="cpu")
    assert result.dtype == torch.bfloat16
    reference, _, tolerance = expected(*arrays)
    assert_close(result.float().numpy(), reference, **tolerance)


@both_devices
def test_views_of_any_stride(device):
    a, b = pair(33, 21, 70, layouts=("columns", "strided"))
    check(device, a, b)
    a, b = pair(20, 16, 12)
    assert_close(kernels.matmul(a[::-1], b, device=device), expected(a[::-1], b)[0], atol=1e-5)
    check(device, np.broadcast_to(a[0], a.shape), b)


@both_devices
def test_bias_and_activation(device):
    (a, b), bias = pair(20, 16, 12, batch=(3,)), random((16,))
    x, _, tolerance = expected(a, b, bias)
    result = kernels.matmul(a, b, bias=bias, activation="gelu", device=device)
    gelu = x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
    assert_close(result, gelu, rtol=4 * tolerance["rtol"], atol=2 * tolerance["atol"])


@both_devices
def test_a_python_number_as_bias_does_not_widen(device):
    assert check(device, *pair(20, 16, 12), bias=0.25).dtype == np.float32


@pytest.mark.sweep
@both_devices
def test_bias_takes_part_in_promotion(device):
    check(device, *pair(20, 16, 12), random((20, 1), "f8"))
    check(device, *pair(20, 16, 12, "i1"), random((16,), "i4"))
    check(device, random((20, 12)), random((12,)), random((20,)))


@both_devices
def test_any_epilogue_with_any_operands(device):
    """The entry point for fused code: a column, a transposed matrix, a row and a scalar."""
    (a, b), column = pair(21, 20, 12, batch=(2,)), random((21, 1), "f2")
    full, row = random((2, 21, 20), "f8", "columns"), random((20,), "?")
    inputs = [_expr.variable(name) for name in ("float32", "float16", "float64", "bool", "float32")]

    def formula(product, column, full, row, scale):
        return (product * column + full) * scale + row

    program = _expr.Program.of(inputs, [formula(*inputs).astype("float16")])
    x, y, *operands = (place(array, device) for array in (a, b, column, full, row))
    result = poisoned((2, 21, 20), "f2", device)
    call = bound_with(program, [x, y, *operands, np.float32(3)], result)
    call.tuned(*call.arguments.values())
    assert_close(result, formula(expected(a, b)[0], column, full, row, 3), rtol=5e-4, atol=1e-4)


@both_devices
def test_out_may_be_a_view_or_an_input(device):
    a, b = pair(16, 16, 16)
    reference, _, tolerance = expected(a, b)
    for key in np.s_[1:17, 3:19], np.s_[:32:2, 1:33:2]:
        whole = poisoned((40, 40), "f4", device)
        out = whole[key]
        assert kernels.matmul(place(a, device), place(b, device), out=out, device=device) is out
        assert_close(fetch(whole)[key], reference, **tolerance)
        assert np.isnan(fetch(whole)).sum() == 40 * 40 - 16 * 16
    x = place(a.copy(), device)
    kernels.matmul(x, place(b, device), out=x, device=device)
    assert_close(x, reference, **tolerance)


def test_the_result_is_the_first_inputs_kind():
    a, b = pair(20, 16, 12)
    assert type(kernels.matmul(a, b, device="cuda")) is np.ndarray
    assert type(kernels.matmul(place(a, "cuda"), b)) is type(place(a, "cuda"))
    assert type(kernels.matmul(a[0], a[1], device="cpu")) is np.float32


A, B = pair(2, 4, 3)


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (A, A, {}, ValueError, r"shapes \(2, 3\) and \(2, 3\): a has 3 columns but b has 2 rows"),
        (A, 2.0, {}, ValueError, r"shapes \(2, 3\) and \(\): .* at least one axis"),
        (np.ones((2, 2, 3)), np.ones((5, 3, 4)), {}, ValueError, r"\(2, 2, 3\) and \(5, 3, 4\)"),
        (A, None, {}, TypeError, "b must be an array"),
        (A, B.astype("c8"), {"activation": "relu"}, TypeError, "'relu' needs real numbers"),
        (A, B, {"bias": 1j}, TypeError, "bias is complex, but a and b are real"),
        (A, B.astype(np.clongdouble), {}, TypeError, "b must have at most double precision"),
        (A, B, {"bias": np.ones(3)}, ValueError, r"bias of shape \(3,\) .* shape \(2, 4\)"),
        (A, B, {"bias": np.ones((2, 2, 4))}, ValueError, "bias of shape"),
        (A, B, {"activation": "tanh"}, ValueError, "activation must be None or one of"),
        (A, B, {"activation": ["relu"]}, ValueError, "activation must be None or one of"),
        (A.astype(int), B.astype(int), {"activation": "gelu"}, TypeError, "needs floating-point"),
        (A, B, {"precision": "fast"}, ValueError, "precision must be one of"),
        (A, B, {"out": np.ones((4, 2), "f4")}, ValueError, r"out must have .* shape \(2, 4\)"),
        (A, B, {"out": np.ones((2, 4))}, TypeError, "out must have .* dtype float32"),
    ],
)
def test_mistakes_are_explained(a, b, options, error, message):
    with pytest.raises(error, match=message):
        kernels.matmul(a, b, device="cpu", **options)
