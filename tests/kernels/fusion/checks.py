"""Comparing a fused function with the same function in NumPy."""

import numpy as np

import kernels
from kernels.fusion._arguments import leaves, mapped
from tests.kernels.helpers import assert_close, fetch, place

TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-12}


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def kinds(function, *args, **kwargs):
    plan = kernels.fuse(function).plan(*args, **kwargs)
    return [(step.kind, step.num_ops_fused) for step in plan.steps]


def assert_same(actual, expected, label="", tolerance=None):
    """The same containers, shapes and dtypes, and values that differ only by rounding."""
    assert mapped(actual, lambda _: 0) == mapped(expected, lambda _: 0), label
    for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
        if not isinstance(theirs, np.ndarray | np.generic):
            assert (type(ours), ours) == (type(theirs), theirs), label
            continue
        assert ours.dtype == theirs.dtype, f"{label}: {ours.dtype}, not {theirs.dtype}"
        if theirs.dtype.kind != "f":
            assert_close(ours, theirs, label=label)
            continue
        rtol = TOLERANCES[theirs.dtype.name] if tolerance is None else tolerance
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        assert_close(fetch(ours), theirs.astype(float), rtol=rtol, atol=rtol * scale, label=label)


def assert_like_numpy(function, *args, device="cpu", **kwargs):
    """Returns the fused function."""
    fused = kernels.fuse(function)
    placed = mapped(args, lambda value: place(value, device))
    with np.errstate(all="ignore"):
        expected = function(*args, **kwargs)
    assert_same(fused(*placed, device=device, **kwargs), expected)
    return fused
