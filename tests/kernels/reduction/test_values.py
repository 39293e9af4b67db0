"""The answers that are easy to get wrong, under every config."""

import math
import operator
import types
import warnings

import ml_dtypes
import numpy as np
import pytest
from numba import njit, vectorize

import kernels
from kernels.reduction._reference import reference
from tests.kernels.helpers import assert_close, both_devices

from .forcing import check, cuda_in_the_sweep, every_result, random, under_every_choice

sweep = pytest.mark.sweep
REDUCTIONS = ["sum", "mean", "prod", "min", "max", "argmin", "argmax", "var"]
ALONG, IN_PARTS, ACROSS = ((6, 300), 1), ((6, 40_001), 1), ((700, 68), 0)


def swept(*values):
    return pytest.param(*values, marks=sweep)


def rows_along(shape, axis):
    """Random data, and a view of it in which the reduced axis is the last."""
    x = random(shape)
    return x, np.moveaxis(x, axis, -1)


@both_devices
@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        *[("max", *ALONG), ("max", *ACROSS), ("argmax", *ALONG), ("argmax", *IN_PARTS)],
        *[swept("min", *ALONG), swept("min", *IN_PARTS), swept("argmin", *ACROSS)],
    ],
)
def test_nan_wins_and_ties_go_to_the_first(device, name, shape, axis):
    x, rows = rows_along(shape, axis)
    rows[0, -1] = rows[1, 0] = rows[2, 67::64] = np.nan
    rows[3], rows[4] = -np.inf, np.inf
    rows[5] = np.round(rows[5]).clip(-2, 2)
    check(name, device, x, axis=axis)


@both_devices
def test_argmax_of_small_integers(device):
    x = np.array([[2, 3, 0, 3, 3], [1, 3, 1, 3, 1]])
    for _, result in every_result(kernels.argmax, device, x, 1):
        assert result.tolist() == [1, 1]


@cuda_in_the_sweep
def test_argmax_over_several_axes_counts_in_c_order(device):
    x = np.round(random((9, 4, 20)))
    expected = x.transpose(1, 0, 2).reshape(4, -1).argmax(1)
    for _, result in every_result(kernels.argmax, device, x, (2, 0)):
        assert result.tolist() == expected.tolist()
    check("argmax", device, x[0].T)


@both_devices
def test_sums_keep_infinities_and_nan(device):
    x = random((4, 70_001))
    x[0, 5], x[1, -1], x[2, 7], x[2, 30_000] = np.inf, np.nan, np.inf, -np.inf
    check("sum", device, x, axis=1)


@pytest.mark.parametrize(
    ("device", "size"),
    [
        ("cpu", 10**7),
        ("cuda", 10**6),
        pytest.param("cpu", 10**8, marks=sweep),
        pytest.param("cuda", 10**8, marks=sweep),
    ],
)
def test_long_float32_sums_are_as_accurate_as_numpys(device, size):
    for x in (np.random.default_rng(0).random(size, np.float32), np.full(size, 0.1, np.float32)):
        exact = x.sum(dtype=np.float64)
        for choice, result in under_every_choice(kernels.sum, device, x):
            assert abs(float(result) - exact) <= abs(float(x.sum()) - exact), choice.config


def test_one_threads_long_total_does_not_drift():
    # Broadcast, so that millions of batches need no memory.
    x = np.broadcast_to(np.full(1024, 0.1, np.float32), (100_000, 1024))
    for _, result in under_every_choice(kernels.sum, "cpu", x):
        assert_close(result, float(x[0, 0]) * x.size, rtol=2.0**-23)
    x = np.lib.stride_tricks.sliding_window_view(np.full(2_000_063, 0.1, np.float32), 32)[::2]
    for _, result in under_every_choice(kernels.sum, "cpu", x, 0):
        assert_close(result, np.full(32, float(x[0, 0]) * len(x)), rtol=2.0**-22)


@both_devices
@pytest.mark.parametrize(("shape", "axis"), [ALONG, swept(*IN_PARTS), swept(*ACROSS)])
def test_variance_far_from_zero(device, shape, axis):
    check("var", device, random(shape) + np.float32(1e4), axis=axis, ddof=1)


@both_devices
@pytest.mark.parametrize(
    ("name", "length"), [("layer_norm", 300), swept("layer_norm", 40_000), swept("rms_norm", 300)]
)
def test_norms_far_from_zero(device, name, length):
    x = random((6, length)) + np.float32(1e4)
    x[1] = 7
    parameters = [np.linspace(-1, 1, length, dtype=np.float32), random(length, seed=1)]
    check(name, device, x, *parameters[: 1 + (name == "layer_norm")], eps=1e-4)


@cuda_in_the_sweep
def test_norms_over_several_axes_and_without_parameters(device):
    x = random((3, 2, 4))
    check("layer_norm", device, x, x[0] / 2)
    check("layer_norm", device, x[0], None, x[1, 0].astype(np.float64))
    check("rms_norm", device, x)


@both_devices
@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [("softmax", (6, 100), 1), ("softmax", *IN_PARTS), swept("log_softmax", *ACROSS)],
)
def test_softmax_of_huge_and_masked_values(device, name, shape, axis):
    x, rows = rows_along(shape, axis)
    rows[0] += 1e4
    rows[1] -= 1e4
    rows[2] = np.sign(rows[2]) * 1e4
    rows[3, :-3] = rows[4] = -np.inf
    rows[5, 9] = np.nan
    check(name, device, x, axis=axis)


def test_the_references_are_pytorchs():
    torch = pytest.importorskip("torch")
    x, w, b = (torch.from_numpy(random(shape, float)) for shape in [(3, 2, 5), (2, 5), (2, 5)])
    x[0, 0], x[0, 1, 2] = -math.inf, -math.inf
    expected = {
        "softmax": ((x,), x.softmax(-1)),
        "log_softmax": ((x,), x.log_softmax(-1)),
        "layer_norm": ((x[1:], w, b), torch.layer_norm(x[1:], w.shape, w, b)),
        "rms_norm": ((x[1:], w), torch.rms_norm(x[1:], w.shape, w, 1e-6)),
    }
    for name, (args, result) in expected.items():
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(reference(name, *(a.numpy() for a in args)), result, 1e-12)


USUAL = [("sum", "bool"), ("sum", "int8"), ("mean", "uint16"), ("prod", "int32")]
USUAL += [("min", "uint64"), ("argmin", "float16"), ("log_softmax", "bfloat16"), ("var", "float64")]
DTYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", "bfloat16", "float64"]


# The devices take turns, like the colours of a chessboard: each sees every function and dtype.
@pytest.mark.parametrize(
    ("device", "name", "dtype"),
    [
        pytest.param(device, name, dtype, marks=[] if (name, dtype) in USUAL else [sweep])
        for row, name in enumerate([*REDUCTIONS, "log_softmax", "layer_norm"])
        for column, dtype in enumerate(DTYPES)
        for device in [("cpu", "cuda")[(row + column) % 2]]
        if name in REDUCTIONS or "float" in dtype
    ],
)
def test_dtypes(device, name, dtype):
    x = random((5, 48), getattr(ml_dtypes, dtype, dtype))
    if name == "prod":
        x = (1 + x / 8).astype(x.dtype) if "float" in dtype else x | x.dtype.type(1)
    only = "rows" if device == "cpu" else "warp_per_row"
    check(name, device, x, only=only, **({} if name == "layer_norm" else {"axis": 1}))


@cuda_in_the_sweep
@pytest.mark.parametrize(
    "name", ["sum", "var", *map(swept, ["mean", "std", "nansum", "nanmean", "any", "all"])]
)
def test_complex_numbers(device, name):
    x = random((3, 4)).view(np.complex64) + 5
    if name not in ("sum", "mean", "var", "std"):
        x[0], x[1] = [complex(1, np.nan), 2j], 0
    for _, result in every_result(getattr(kernels, name), device, x, 1):
        np.testing.assert_allclose(result, getattr(np, name)(x, 1), 1e-6, strict=True)


def layouts_in_turn(*names):
    """Each name on both devices. The first layout of the first name is not in the sweep."""
    return pytest.mark.parametrize(
        ("device", "name", "shape", "axis"),
        [
            pytest.param(device, name, *layout, marks=[sweep] * bool(row + column + turn))
            for row, name in enumerate(names)
            for turn, device in enumerate(["cpu", "cuda"])
            for column, layout in enumerate([ALONG, IN_PARTS, ACROSS])
            if len(names) == 1 or column == (row + turn) % 3
        ],
    )


@layouts_in_turn("prod")
def test_complex_products_of_units_are_exact(device, name, shape, axis):
    x = np.array([1, 1j, -1, -1j], np.complex64)[random(shape, np.uint8) % 4]
    np.moveaxis(x, axis, -1)[:, [3, -1]] = 2 + 3j, 1 - 5j
    for choice, result in every_result(kernels.prod, device, x, axis):
        np.testing.assert_array_equal(result, x.prod(axis), str(choice), strict=True)


@layouts_in_turn("nanmean", "nanmax", "nansum", "nanmin")
def test_nan_is_left_out(device, name, shape, axis):
    x, rows = rows_along(shape, axis)
    rows[0, -1] = rows[1, :-1] = rows[2] = rows[3, ::3] = rows[4, 0] = np.nan
    rows[4, 1:], rows[5, 7] = -np.inf, np.inf
    check(name, device, x, axis=axis)


@layouts_in_turn("logsumexp")
def test_logsumexp_of_huge_and_infinite_values(device, name, shape, axis):
    x, rows = rows_along(shape, axis)
    rows[0] += 1e4
    rows[1, :-3] = rows[2] = -np.inf
    rows[3, 9], rows[4, 9] = np.inf, np.nan
    check(name, device, x, axis=axis)


@layouts_in_turn("any", "all")
def test_one_element_decides_any_and_all(device, name, shape, axis):
    x, rows = rows_along(shape, axis)
    rows[:4] = 0 if name == "any" else np.nan
    rows[0, 0] = rows[1, -1] = rows[2, 67] = np.nan if name == "any" else -0.0
    check(name, device, x, axis=axis)


@cuda_in_the_sweep
def test_std_is_right_where_the_variance_overflows_its_dtype(device):
    check("std", device, random((6, 300), np.float16) * np.float16(1000), axis=1, ddof=1)


def outcome(function, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*args, **options)
        except ValueError as error:
            return str(error)
    said = {str(each.message) for each in caught if "slice" in str(each.message)}
    return repr(result), {text.rstrip(".") for text in said}


@both_devices
@pytest.mark.parametrize("name", REDUCTIONS)
def test_empty_input_does_what_numpy_does(device, name):
    for shape, axis in [((0,), None), ((3, 0), 1), ((0, 3), 1), ((0, 0), 1), ((2, 0, 0), 1)]:
        x = np.empty(shape, np.float32)
        expected = outcome(getattr(np, name), x, axis)
        assert outcome(getattr(kernels, name), x, axis, device=device) == expected


@sweep
@pytest.mark.filterwarnings("ignore:Mean of empty|Degrees of freedom")
def test_the_other_reductions_of_nothing():
    x = np.empty((2, 0), np.float32)
    for name in ("std", "any", "all", "logsumexp", "nansum", "nanmean"):
        check(name, "cpu", x, axis=1)
    for name in ("nanmin", "nanmax"):
        assert outcome(getattr(kernels, name), x, 1) == outcome(getattr(np, name), x, 1)


@both_devices
def test_rows_of_one_element_and_of_none(device):
    check("sum", device, random(()))
    check("sum", device, random((3, 2)), axis=())
    check("argmax", device, random((3, 1)), axis=1)
    check("softmax", device, random((3, 1)))
    assert kernels.softmax(np.empty((3, 0)), device=device).shape == (3, 0)


def gcd(a, b):
    while b:
        a, b = b, a % b
    return a


@both_devices
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 20), 1), *(pytest.param(s, a, marks=sweep) for s, a in [((40_000,), 0), ((90, 12), 0)])],
)
def test_reduce_with_a_function_of_the_users(device, shape, axis):
    x = (random(shape, np.uint8).astype(np.int32) + 1) * 12
    for _, result in every_result(kernels.reduce, device, x, gcd, 0, axis):
        np.testing.assert_array_equal(result, np.gcd.reduce(x, axis), strict=True)


@cuda_in_the_sweep
@pytest.mark.parametrize(
    ("op", "identity", "dtype", "reference"),
    [
        (np.bitwise_and, -1, np.uint8, np.bitwise_and.reduce),
        (np.logical_or, False, np.float32, np.any),
        (operator.add, 0, np.int8, lambda x: x.sum(dtype=np.int8)),
        (math.hypot, 0, np.float32, np.hypot.reduce),
        (njit(lambda a, b: max(abs(a), abs(b))), 0, np.float16, lambda x: abs(x).max()),
    ],
)
def test_reduce_with_other_kinds_of_operator(device, op, identity, dtype, reference):
    x = random(4, dtype)
    for _, result in every_result(kernels.reduce, device, x, op, identity):
        np.testing.assert_allclose(result, reference(x), 1e-6, strict=True)


def test_operators_that_are_not_python_functions_are_told_apart():
    x = np.array([12, 18, 30])
    lowest = vectorize(["int64(int64, int64)"])(lambda a, b: min(a, b))
    for op, identity, expected in (np.gcd, 0, 6), (np.lcm, 1, 180), (lowest, 99, 12):
        assert kernels.reduce(x, op, identity, device="cpu") == expected


def test_an_operator_sees_the_values_that_it_captures_now():
    x = np.arange(100)
    for modulus in (7, 11, 7):
        result = kernels.reduce(x, lambda a, b: (a + b) % modulus, 0, device="cpu")  # noqa: B023
        assert result == x.sum() % modulus


def test_an_operator_sees_a_modules_values_as_they_are_now():
    x, options = np.arange(100), types.ModuleType("options")
    for options.modulus in (7, 11):
        result = kernels.reduce(x, lambda a, b: (a + b) % options.modulus, 0, device="cpu")
        assert result == x.sum() % options.modulus


def test_an_operator_sees_what_a_function_inside_it_reads_now():
    x, options = np.arange(100), types.ModuleType("options")

    def op(a, b):
        def wrapped(total):
            return total % options.modulus

        return wrapped(a + b)

    for options.modulus in (7, 11):
        assert kernels.reduce(x, op, 0, device="cpu") == x.sum() % options.modulus


@both_devices
def test_results_repeat_bit_for_bit(device):
    x = random(300_000)
    first = kernels.sum(x, device=device)
    assert all(
        kernels.sum(x, device=device) == first for _ in range(3 if device == "cuda" else 200)
    )
