"""What cannot be traced gets an error that names the line and the operation."""

import inspect
import math

import numpy as np
import pytest

import kernels

from .checks import normal

X = normal(4, 4)


def branch(x):
    return x if x.sum() > 0 else -x


def python_max(x):
    return max(x[0], x[1])


def unknown_function(x):
    return np.sort(x)


def unknown_in_a_package(x):
    return np.linalg.inv(x)


def unknown_ufunc(x):
    return np.nextafter(x, 1)


def ufunc_of_the_users(x):
    return np.frompyfunc(lambda value: value, 1, 1)(x)


def unknown_method(x):
    return x.cumsum()


def unknown_option(x):
    return x.sum(initial=1)


def masked_ufunc(x):
    return np.add(x, 1, where=x > 0)


def accumulation(x):
    return np.add.accumulate(x)


def from_math(x):
    return math.exp(x[0, 0])


def conversion(x):
    return np.asarray(x)


def mask(x):
    return x[x > 0]


def gather(x):
    return x[[0, 2]]


def positions(x):
    return np.where(x > 0)


def listed(x):
    return x[0, :2] + [x[1, 1], x[2, 2]]


def assignment(x):
    (x * 2)[0] = 1


def argument_in_place(x):
    x += 1


def view_in_place(x):
    return np.add(y := x * 2, y.T, out=y)


def plain_array_in_place(x):
    return np.add(x, 1, out=np.zeros_like(X))


def library_option(x):
    return kernels.softmax(x, device="cpu")


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (branch, "a branch on an array's data"),
        (python_max, "a branch on an array's data"),
        (unknown_function, "np.sort"),
        (unknown_in_a_package, "np.linalg.inv"),
        (unknown_ufunc, "the ufunc nextafter"),
        (ufunc_of_the_users, "the ufunc <lambda>"),
        (unknown_method, "ndarray.cumsum"),
        (unknown_option, "this call of np.sum; .* 'initial'"),
        (masked_ufunc, "add with where="),
        (accumulation, "add.accumulate"),
        (from_math, "the use of an array's data as a Python number"),
        (conversion, "a conversion to a real array"),
        (mask, "indexing with an array"),
        (gather, "indexing with an array"),
        (positions, "np.where with one argument"),
        (listed, "a list of traced arrays"),
        (assignment, "assignment to part of an array"),
        (argument_in_place, "writing to an argument"),
        (view_in_place, "writing to an array that shares memory"),
        (plain_array_in_place, "writing to an array that is not traced"),
        (library_option, "kernels.softmax with device="),
    ],
)
def test_the_error_names_the_line_and_the_operation(function, operation):
    with pytest.raises(TypeError, match=f"^kernels.fuse cannot trace {operation}") as caught:
        kernels.fuse(lambda x: function(x))(X)
    (_, line), first = inspect.getsourcelines(function)
    assert str(caught.value).splitlines()[1:] == [
        f'  File "{__file__}", line {first + 1}, in {function.__name__}',
        line.rstrip(),
    ]


def test_a_failed_trace_leaves_the_library_as_it_was(untuned):
    with pytest.raises(TypeError):
        kernels.fuse(branch)(X)
    assert kernels.max(np.arange(3), device="cpu") == 2


def test_a_value_kept_from_another_trace():
    kept = []
    fused = kernels.fuse(lambda x: kept.append(x) or kept[0] + x)
    fused.plan(X)
    with pytest.raises(TypeError, match="left over from another trace"):
        fused.plan(X[0])
    with pytest.raises(TypeError, match="left over from another trace"):
        kept[0] + 1


def test_a_scratch_array_that_changes_between_uses():
    def function(x):
        scratch = np.zeros(4, np.float32)
        y = x + scratch
        scratch += 1
        return y * scratch

    with pytest.raises(TypeError, match="changes a NumPy array after using it"):
        kernels.fuse(function)(X)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X.astype(complex), 1), {}, TypeError, "x has dtype complex128"),
        ((X, [np.array(["a"])]), {}, TypeError, r"y\[0\] must be an array of numbers"),
        ((X, np.ma.masked_array(X)), {}, TypeError, "y is a masked array"),
        ((X, object()), {}, TypeError, "y has type object, but a fused function takes"),
        ((X, 1j), {}, TypeError, "y has type complex"),
        ((X,), {}, TypeError, "missing a required argument: 'y'"),
        ((X, X), {"device": "tpu"}, ValueError, "device must be one of"),
        ((X, X), {"out": X[0].copy()}, ValueError, "out must have the result's shape"),
        ((X, X), {"out": (X, X)}, ValueError, "returns 1 array, so out must"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        kernels.fuse(lambda x, y: x + y)(*args, **options)


def test_bad_functions():
    with pytest.raises(TypeError, match="fuse takes a function"):
        kernels.fuse(3)
    with pytest.raises(TypeError, match=r"must return arrays.* not a generator"):
        kernels.fuse(lambda x: (row for row in x))(X)
