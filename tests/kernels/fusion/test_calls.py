"""Calling a fused function: when it is traced again, and where its results go."""

import copy
import math
import pickle
from collections import namedtuple

import numpy as np
import pytest

import kernels

from .checks import assert_like_numpy, assert_same, normal

pytestmark = pytest.mark.usefixtures("interpreted")

X, W = normal(4, 6), normal(6, 6)
GAIN = 2.0


def counted(function):
    """The function fused, and a list that grows with each trace."""
    traces = []
    return kernels.fuse(lambda *args: traces.append(args) or function(*args)), traces


def programs(plan):
    return [step._kernel.program for step in plan.steps]


@kernels.fuse
def amplified(x):
    return x * GAIN


def test_one_trace_for_each_signature():
    fused, traces = counted(lambda x, scale: x * (1 - scale) / 2)
    for x, scale in [(X, 0.5), (X * 2, -3.0), (np.asfortranarray(X), math.inf), (X[::-1], 1e-3)]:
        result = fused(x, scale)
        assert result.dtype == np.float32
        assert_same(result, x * (1 - scale) / 2)
    assert len(traces) == 1
    for args in [(X, 2), (X, np.float64(2)), (X[:2], 0.5), (X.astype(np.float16), 0.5)]:
        assert_same(fused(*args), args[0] * (1 - args[1]) / 2)
    assert len(traces) == 5


def test_a_branch_on_a_number_is_traced_once_for_each_way():
    def function(x, scale):
        return x * (1 / scale) if scale else x + isinstance(scale, float)

    fused, traces = counted(function)
    for scale in (2.0, 0.0, 4.0, -0.0, 8.0):
        assert_same(fused(X, scale), function(X, scale))
    assert len(traces) == 2


def test_a_number_that_is_an_axis():
    fused, traces = counted(lambda x, axis, keep: x.sum(axis, keepdims=keep))
    for axis, keep in [(0, False), (1, False), (0, False), ((0, 1), True), (0, True)]:
        assert_same(fused(X, axis, keep), X.sum(axis, keepdims=keep))
    assert len(traces) == 4


def test_a_number_that_leaves_the_trace_still_changes_no_kernel():
    fused = kernels.fuse(lambda x, size: x**2 / math.sqrt(size) + np.float32(size))
    for size in (4, 9):
        assert_same(fused(X, size), X**2 / math.sqrt(size) + size)
    assert programs(fused.plan(X, 4)) == programs(fused.plan(X, 9))
    assert "**" not in fused.plan(X, 4).source


def test_an_integer_power_whose_type_changes():
    fused, x = kernels.fuse(lambda x, n: x * 2**n), np.arange(3)
    for n in (2, -1, 3):
        assert_same(fused(x, n), x * 2**n)


def test_shapes_share_kernels():
    fused = kernels.fuse(lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True))
    assert programs(fused.plan(X)) == programs(fused.plan(normal(9, 100)))


def test_keywords_defaults_and_containers():
    Layer = namedtuple("Layer", ["weight", "scale"])

    def function(x, layers, *more, act=np.tanh, dtype=np.float32, mode="add", **named):
        for layer in layers:
            x = act(x @ layer.weight * layer.scale)
        return Layer((x + sum(more) if mode == "add" else x).astype(dtype), named)

    layers = [Layer(W, 0.5), Layer(W.T, 2)]
    assert_like_numpy(function, X, layers)
    assert_like_numpy(function, X, layers, X, 1, act=np.abs, dtype="f8", other={"y": X, "n": 2})
    assert_like_numpy(function, layers=[], x=X, mode="keep")


def test_parameters_named_like_the_options_are_the_functions_own():
    assert_same(kernels.fuse(lambda out, device, self: out * device)(X, device=3, self=None), X * 3)


def test_a_global_that_is_bound_anew(monkeypatch):
    assert_same(amplified(X), X * 2)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_same(amplified(X), X * 3)


def test_a_function_that_counts_its_traces_is_traced_once():
    count = 0

    @kernels.fuse
    def function(x):
        nonlocal count
        count += 1
        return x + 1

    assert function.plan(X) is function.plan(X)
    assert count == 1


def test_a_plan_tells_functions_of_one_name_apart():
    plan = kernels.fuse(lambda x, act: act(x)).plan(X, lambda x: x + 1)
    with pytest.raises(ValueError, match="is for act"):
        plan(X, lambda x: x + 2)


def test_a_captured_array_is_read_at_each_call():
    weight = W.copy()
    fused = kernels.fuse(lambda x: x @ weight.T)
    assert_same(fused(X), X @ W.T)
    weight *= 2
    assert_same(fused(X), X @ W.T * 2)
    weight = W[:3]
    assert_same(fused(X), X @ W[:3].T)


class Dense:
    def __init__(self, weight):
        self.weight = weight

    @kernels.fuse
    def __call__(self, x):
        return amplified(x @ self.weight)


def test_methods_and_fused_functions_inside_others():
    first, second = Dense(W), Dense(-W)
    assert_same((first(X), second(X)), (X @ W * 2, X @ W * -2))
    assert [step.operations for step in first.__call__.plan(X).steps] == [("matmul", "multiply")]
    for twin in (copy.copy(first), pickle.loads(pickle.dumps(first))):
        twin.weight = W * 4
        assert_same((twin(X), first(X)), (X @ W * 8, X @ W * 2))


def test_pickling():
    assert pickle.loads(pickle.dumps(amplified)) is amplified
    assert_same(pickle.loads(pickle.dumps(kernels.fuse(np.tanh)))(X), np.tanh(X))
    assert_same(pickle.loads(pickle.dumps(amplified.plan(X)))(X), X * 2)


def test_results_share_memory_with_nothing():
    fused = kernels.fuse(lambda x: (x, x[1:], y := x @ W, y, y.T, (y @ W)[0]))
    arrays = [X, *fused(X), *fused(X)]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_results_keep_their_inputs_order():
    assert amplified(np.asfortranarray(X)).flags.f_contiguous
    assert amplified(X).flags.c_contiguous


def test_out():
    fused = kernels.fuse(lambda x: (x[::-1] + x, x.sum(1)))
    x, sums = X.copy(), np.zeros(8, np.float32)
    first, second = fused(x, out=(x, sums[::2]))
    assert first is x
    assert_same((x, sums[::2], second), (X[::-1] + X, X.sum(1), X.sum(1)))
    assert not sums[1::2].any()
    assert_same(fused(X, out=(None, sums[:4])), (X[::-1] + X, X.sum(1)))
    with pytest.raises(ValueError, match=r"out\[0\] overlaps out\[1\]"):
        fused(X, out=(x, x[0, :4]))


def test_torch_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    weight = torch.from_numpy(W)
    results = kernels.fuse(lambda x: (x @ weight, x.max()))(torch.from_numpy(X))
    assert all(type(result) is torch.Tensor for result in results)
    assert_same(tuple(result.numpy() for result in results), (X @ W, X.max()))
