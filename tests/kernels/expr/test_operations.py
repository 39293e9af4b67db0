"""Every operation of the table against NumPy, on the values where implementations differ."""

import math

import numpy as np
import pytest

from kernels._expr import (
    ACTIVATION_REFERENCES,
    ACTIVATIONS,
    ARITY,
    DTYPES,
    Program,
    dtype_of,
    epilogue,
    is_float,
    operate,
    variable,
    where,
)

from .running import run

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.filterwarnings("ignore:Grid size", "ignore:Host array"),
]
UFUNCS = [name for name in ARITY if isinstance(getattr(np, name, None), np.ufunc)]
erf = np.vectorize(math.erf)


def awkward(name):
    dtype = dtype_of(name)
    if name == "bool":
        return np.array([False, True])
    if is_float(name):
        sizes = [0.0, 1e-40, 1e-7, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 7.0, 88.0, 1e4, 1e30, np.inf]
        return np.array([*sizes, *np.negative(sizes), np.nan]).astype(dtype)
    info = np.iinfo(dtype)
    small = np.array([0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7]).astype(dtype)
    return np.concatenate([small, np.array([info.min, info.max], dtype)])


def assert_agrees(got, expected, label):
    assert got.dtype == expected.dtype, label
    if is_float(got.dtype.name):
        eps, tiny = {"float16": (1e-3, 6e-8), "bfloat16": (8e-3, 1e-40)}.get(got.dtype.name) or (
            4 * np.finfo(got.dtype).eps,
            np.finfo(got.dtype).smallest_subnormal,
        )
        np.testing.assert_allclose(
            got.astype(float), expected.astype(float), eps, tiny, True, label
        )
    else:
        np.testing.assert_array_equal(got, expected, label)


def cases(usual):
    return [
        pytest.param(name, target, marks=[] if (name, target) in usual else [pytest.mark.sweep])
        for name in DTYPES
        for target in (4, "cuda")
    ]


@pytest.mark.parametrize(
    ("name", "target"),
    cases([("float32", 4), ("float32", "cuda"), ("int8", 4), ("uint64", "cuda"), ("bool", 4)]),
)
def test_ufuncs_agree_with_numpy(name, target):
    a, b = (grid.ravel() for grid in np.meshgrid(awkward(name), awkward(name)))
    x, y = variable(name), variable(name)
    expected, outputs = {}, []
    for op in UFUNCS:
        arrays, exprs = (a, b)[: ARITY[op]], (x, y)[: ARITY[op]]
        if op == "power" and not is_float(name):
            arrays, exprs = (a, b & 63), (x, y & 63)
        if op == "reciprocal" and not is_float(name):
            arrays, exprs = (a | 1,), (x | 1,)
        try:
            expected[op] = getattr(np, op)(*arrays)
        except TypeError:
            with pytest.raises(TypeError):
                getattr(np, op)(*exprs)
        else:
            outputs.append(getattr(np, op)(*exprs))
    results = run(Program.of([x, y], outputs), [a, b], target)
    for (op, reference), result in zip(expected.items(), results, strict=True):
        assert_agrees(result, reference, op)


@pytest.mark.parametrize(("name", "target"), cases([("float64", 4), ("float16", "cuda")]))
def test_casts_are_exact(name, target):
    values = np.concatenate([awkward(name), np.array([1 + 2**-11 + 2**-40]).astype(dtype_of(name))])
    x = variable(name)
    results = run(Program.of([x], [x.astype(to) for to in DTYPES]), [values], target)
    for to, result in zip(DTYPES, results, strict=True):
        defined = np.ones(values.size, bool)
        if is_float(name) and "int" in to:
            defined = (values > (-1 if to.startswith("u") else -100)) & (values < 100)
        expected = values.astype(dtype_of(to))
        np.testing.assert_array_equal(
            result[defined].astype("g"), expected[defined].astype("g"), to
        )


def test_integers_compare_by_value():
    a, b = np.array([-1, 5, 2**63 - 1]), np.array([2**64 - 1, 5, 2**63], np.uint64)
    x, y = variable("int64"), variable("uint64")
    exprs = [x < y, y <= x, x == y, y > -1, x.astype("uint8") < 300, where(x < 0, 1, y)]
    expected = [[1, 0, 1], [0, 1, 0], [0, 1, 0], [1, 1, 1], [1, 1, 1], [1, 5, 2**63]]
    assert [r.tolist() for r in run(Program.of([x, y], exprs), [a, b], 1)] == expected


@pytest.mark.parametrize("lanes", [1, 32])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_vectorised_functions_are_within_a_few_ulp(dtype, lanes):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    lowest, highest = math.log(info.smallest_subnormal), math.log(info.max)
    spread = np.exp(rng.uniform(lowest, highest, 20_000))
    values = [rng.uniform(-7, 7, 40_000), rng.uniform(lowest - 2, highest + 2, 20_000), spread]
    values = np.concatenate([*values, -spread, awkward(info.dtype.name)]).astype(dtype)
    x, names = variable(dtype), ("exp", "log", "tanh", "erf", "log1p", "expm1")
    results = run(Program.of([x], [operate(name, x) for name in names]), [values], lanes)
    for name, result in zip(names, results, strict=True):
        exact = erf(values) if name == "erf" else getattr(np, name)(values.astype(np.longdouble))
        finite = np.isfinite(exact.astype(dtype))
        np.testing.assert_array_equal(result[~finite], exact[~finite].astype(dtype), name)
        ulps = abs(result - exact)[finite] / np.spacing(abs(exact[finite]).astype(dtype))
        assert ulps.max() <= (4 if name == "expm1" else 2), name


@pytest.mark.parametrize("target", [16, "cuda"])
def test_activations_follow_their_definitions(target):
    values = np.concatenate([awkward("float32"), np.linspace(-8, 8, 161, dtype=np.float32)])
    bias = np.full_like(values, 0.25)
    inputs = [variable("float32"), variable("float32")]
    outputs = [epilogue(np.float32, True, name)(*inputs)[0] for name in ACTIVATIONS]
    results = run(Program.of(inputs, outputs), [values, bias], target)
    for name, result in zip(ACTIVATIONS, results, strict=True):
        expected = ACTIVATION_REFERENCES[name]((values + bias).astype(float))
        np.testing.assert_allclose(result, expected, 1e-6, 3e-7, err_msg=name)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_definitions_treat_inf_and_nan_as_pytorch_does(name):
    torch = pytest.importorskip("torch")
    values = np.array([np.inf, -np.inf, np.nan, 1.5, -1.5])
    expected = getattr(torch.nn.functional, name)(torch.from_numpy(values)).numpy()
    np.testing.assert_allclose(ACTIVATION_REFERENCES[name](values), expected, 1e-12)
