"""Runs a public function's operation once under each legal choice, and compares it with float64."""

import inspect
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import kernels
import nbtune
from benchmarks._choices import BoundCall
from kernels._simd import team
from kernels.reduction import bind, bind_rows
from kernels.reduction._functions import bind_reduce
from kernels.reduction._operators import frozen_operator
from kernels.reduction._reference import reference
from tests.kernels.helpers import (
    ARCHITECTURES,
    assert_close,
    fetch,
    forced,
    launched_kernels,
    place,
)
from tests.standin._cubin import resources

cuda_in_the_sweep = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.sweep)]
)


def bound(function, *args, **options):
    """A call of a public function, on the device that its arrays are on."""
    given = inspect.signature(function).bind(*args, **options)
    given.apply_defaults()

    def among(*names):
        return tuple(given.arguments[name] for name in names if name in given.arguments)

    if function is kernels.reduce:
        binder = partial(bind_reduce, frozen_operator(*among("op")))
    else:
        binder = partial(bind, function.__name__)
    settings = among("identity", "axis", "keepdims", "ddof", "eps")
    return BoundCall(binder, settings, among("x", "weight", "bias"))


def bound_rows(program, inputs, outputs, axes):
    """A row program, as fused code binds it."""
    return BoundCall(
        lambda layouts, _: bind_rows(layouts.outs, layouts.inputs, program, axes),
        (),
        inputs,
        outputs,
    )


def under_every_choice(function, device, *args, only=None, **options):
    """Yields (the choice, a host copy of the result). Outputs start poisoned; nothing is raced."""
    call = bound(function, *(place(arg, device) for arg in args), **options)
    choices = call.choices(team=team(2)) if device == "cpu" else call.choices()
    for choice in forced(call, [each for each in choices if only in (None, each.candidate)]):
        yield choice, fetch(*call.outputs)


def every_result(function, device, *args, only=None, **options):
    """As `under_every_choice`, and then (None, what the function itself returns untuned)."""
    yield from under_every_choice(function, device, *args, only=only, **options)
    with nbtune.settings(mode="off"):
        result = function(*(place(arg, device) for arg in args), device=device, **options)
    yield None, fetch(result)


EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}


def is_float(array):
    return getattr(array, "dtype", np.dtype(int)).name in EPSILON


def check(name, device, *args, only=None, **options):
    """Every choice of `kernels.<name>` gives NumPy's dtype, and float64's values.

    Returns the strategies and configs that ran.
    """
    x = args[0]
    with warnings.catch_warnings(action="ignore"):
        expected = reference(name, *args, **options)
        dtype = x.dtype if is_float(x) and is_float(expected) else expected.dtype
        rtol, atol = 8 * EPSILON.get(dtype.name, 0), 0
        if name.removeprefix("nan") in ("sum", "mean"):
            # Cancellation leaves an error in proportion to the terms, not to the result.
            scale = np.nan_to_num(abs(x.astype(float)), posinf=0)
            atol = min(rtol, 2.0**-20) / 4 * reference(name, scale, *args[1:], **options)
        elif name == "prod":
            rtol *= max(1, (x.size / expected.size) ** 0.5)
        elif name.removeprefix("nan") in ("max", "min"):
            rtol = 0
        elif name.endswith(("softmax", "norm", "logsumexp")):
            atol = rtol * (1e-3 if name == "softmax" else 1)
    ran = set()
    function = getattr(kernels, name)
    for choice, result in every_result(function, device, *args, only=only, **options):
        label = f"{name} of {x.dtype}{x.shape}, {options}: {choice}"
        assert result.dtype == dtype, label
        assert_close(result, expected, rtol=rtol, atol=atol, label=label)
        if choice:
            ran.add((choice.candidate, choice.config))
    return ran


@contextmanager
def compiled_everywhere_without_spills():
    """Compiles the CUDA kernels that the block launches, for each architecture."""
    with launched_kernels() as launched:
        yield
    assert launched
    for kernel in launched:
        for major, minor in ARCHITECTURES:
            cubin = bytes(kernel.library.get_cubin(cc=(major, minor)).code)
            found = resources(cubin, kernel.entry_name)
            assert (found["arch"], found["stack_bytes"]) == (10 * major + minor, 0)


def random(shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "b":
        return rng.random(shape) < 0.5
    if np.dtype(dtype).kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(dtype)
