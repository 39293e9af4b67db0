"""`replayable` changes nothing about a function, and a workload sees how it was called."""

import functools
import inspect
import json
import sys

import numpy as np
import pytest

import nbtune
from nbtune import autotune, replayable, space
from tests.nbtune.helpers import by_return_value


@autotune(space(A=[1]), ["n"], do_bench=by_return_value)
def kernel(n, A):
    return A


@replayable
def plain(a, /, b, c=3, stream=None, *, d, e=5):
    kernel(0)
    return a, b, c, d, e


@replayable
def assigning(a, /, b, c=3, stream=None, *, d, e=5):
    given = a, b, c, d, e
    a, b = None, None
    del c
    kernel(0)
    return given


@replayable
def assigning_inside(a, /, b, c=3, stream=None, *, d, e=5):
    def change():
        nonlocal b
        b = None

    given = a, b, c, d, e
    change()
    kernel(0)
    return given


@replayable
def starred(*args, **kwargs):
    d = kwargs.pop("d")
    return plain(*args, d=d, **kwargs)


@pytest.mark.parametrize("function", [plain, assigning, assigning_inside, starred])
def test_a_file_has_the_arguments_as_they_were_given(function, tmp_path):
    with nbtune.record() as workload:
        assert function(1, 2, stream=7, d=4, e=6) == (1, 2, 3, 4, 6)
    workload.save(path := tmp_path / "workload.json")
    [task] = json.loads(path.read_text())["tasks"]
    assert task["function"] == f"{__name__}:{function.__name__}"
    assert (task["args"], task["kwargs"]) == ([1, 2], {"d": 4, "e": 6})
    assert not nbtune.Workload.load(path).tasks[0].note
    assert inspect.signature(function) == inspect.signature(function.__wrapped__)


def test_mistakes_in_a_call_name_the_function():
    for function in (plain, assigning):
        with pytest.raises(TypeError, match=rf"{function.__name__}\(\) missing .* 'd'"):
            function(1, 2)
        with pytest.raises(TypeError, match="positional-only"):
            function(a=1, b=2, d=4)


def test_a_function_that_leaves_its_parameters_alone_gets_no_frame(tmp_path):
    def caller(x):
        kernel(x)
        return sys._getframe(1)

    assert replayable(caller)(1) is sys._getframe()
    with nbtune.record() as workload:
        plain.__wrapped__(1, 2, d=4)  # The original is not marked.
    workload.save(path := tmp_path / "workload.json")
    assert json.loads(path.read_text())["tasks"][0]["function"] == f"{__name__}:kernel"


def test_a_launcher_that_calls_one_keeps_the_checksum_of_release_0_1():
    def as_released(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            wrapper  # noqa: B018
            return function(*args, **kwargs)

        return wrapper

    def checksum(helper):
        launcher = autotune(space(A=[1]))(lambda x, A: helper(x))
        return launcher.explain(np.ones(1)).checksum

    for function in (plain.__wrapped__, assigning.__wrapped__):
        assert checksum(replayable(function)) == checksum(as_released(function))
        assert checksum(replayable(function)) != checksum(function)
