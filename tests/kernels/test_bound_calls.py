"""Warm calls of the library: they only launch, and give what a first call would."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from nbtune.kernels._operands import Layouts
from numba import cuda

import nbtune
from benchmarks import _minilm, _mobilenet
from nbtune import kernels
from nbtune.kernels import gemm
from nbtune.library import Layout, address, view_of
from tests import standin
from tests.kernels.helpers import assert_close, both_devices, fetch, place, poisoned


def integers(*shape, seed=0, dtype="f4"):
    """Small enough for every sum to be exact."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@kernels.fuse
def two_steps(x, scale):
    return ((x * scale).T.reshape(2, -1) - x.max()).sum(1)


@both_devices
def test_an_array_given_twice_is_not_taken_for_the_other(device):
    a, b = integers(6, 6), integers(6, 6, seed=1)
    x, y = place(a, device), place(b, device)
    for first, second, expected in [(x, x, a @ a), (x, y, a @ b), (y, y, b @ b), (y, x, b @ a)] * 2:
        assert (fetch(kernels.matmul(first, second, device=device)) == expected).all()


@both_devices
def test_calls_in_place_take_turns_with_others(device):
    a, b = integers(7, 7), integers(7, 7, seed=1)
    for in_place in [False, True] * 3:
        x = place(a.copy(), device)
        out = x if in_place else poisoned((7, 7), "f4", device)
        kernels.matmul(x, place(b, device), out=out, device=device)
        assert (fetch(out) == a @ b).all()


@both_devices
def test_a_warm_call_still_refuses_an_out_that_overlaps(device):
    x, w = place(integers(1, 2, 4, 4), device), place(integers(2, 1, 1), device)
    kernels.depthwise(x, w, out=poisoned(x.shape, "f4", device), device=device)
    with pytest.raises(ValueError, match="out overlaps x"):
        kernels.depthwise(x, w, out=x, device=device)


@both_devices
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_numbers_change_from_call_to_call(device, dtype):
    fused, a = kernels.fuse(lambda x, p, q: np.where(p > 1, x * p, x) + q), integers(5, dtype=dtype)
    same = np.dtype(dtype).type(3)
    for p, q in [(same, same), (same - 1, same), (same - 3, same - 5), (2.0, 1.0), (0.5, 4.0)]:
        result = fused(place(a, device), p, q, device=device)
        assert (fetch(result) == np.where(p > 1, a * p, a) + q).all()


def test_each_alignment_on_a_gpu_gets_its_own_launches():
    fused, memory = kernels.fuse(lambda x: x[1:] * 2), integers(80)
    on_gpu = cuda.to_device(memory)
    for start in (3, 1, 0, 7):  # From 3 the slice is aligned for vectors, and from 1 it is not.
        result = fused(on_gpu[start : start + 65])
        assert (fetch(result) == 2 * memory[start + 1 : start + 65]).all()


def test_options_that_are_not_plain_count_by_value():
    x = integers(2, 3, 4)
    for axis in [np.int64(0), np.int64(1), np.array(2), np.array(1), [0, 1], [1, 2], (np.int8(0),)]:
        expected = x.sum(tuple(np.atleast_1d(axis)))
        assert np.array_equal(kernels.sum(x, axis, device="cpu"), expected)


@both_devices
def test_threads_share_a_bound_call(device):
    def work(seed):
        x = integers(8, 6, seed=seed)
        there = place(x, device)
        for scale in range(30):
            expected = two_steps.__wrapped__(x, scale)
            assert (fetch(two_steps(there, float(scale), device=device)) == expected).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@both_devices
def test_a_bound_operation_takes_addresses(device):
    def operands(seed):
        arrays = np.zeros((3, 5), "f4"), integers(3, 4, seed=seed), integers(4, 5, seed=seed)
        return [place(array, device) for array in arrays], arrays[1] @ arrays[2]

    out, a, b = (Layout.of(view_of(array)) for array in operands(0)[0])
    bound = gemm.bind(Layouts([a, b, None], [out], out.device), (None, "ieee", None))
    for seed in range(3):
        arrays, expected = operands(seed)
        bound(0, *(address(view_of(array)) for array in arrays), None)
        assert (fetch(arrays[0]) == expected).all()


def driver_calls(call):
    call()
    call()  # The first bound call takes its workspace from the pool.
    with standin.counters() as counted:
        result = call()
    return set(counted.driver_calls), counted.launches, result


@pytest.mark.standin
def test_every_function_only_launches():
    x, w = cuda.to_device(integers(4, 8)), cuda.to_device(integers(8))
    image, filters = cuda.to_device(integers(1, 2, 4, 4)), cuda.to_device(integers(2, 1, 1))
    calls = [partial(getattr(kernels, name), x) for name in ("sum", "argmax", "var", "softmax")]
    calls += [partial(kernels.layer_norm, x, w, w), partial(kernels.matmul, x, w, bias=2)]
    calls += [partial(kernels.depthwise, image, filters), partial(two_steps, x, 2.0)]
    calls += [lambda: kernels.reduce(x, lambda a, b: a + b, 0), partial(kernels.sum, x[::-1], 1)]
    with nbtune.settings(mode="off"):
        for call in calls:
            assert driver_calls(call)[0] == {"cuLaunchKernel"}, call


def to_gpu(weights):
    if isinstance(weights, tuple):
        items = map(to_gpu, weights)
        return weights._make(items) if hasattr(weights, "_make") else tuple(items)
    return cuda.to_device(weights) if isinstance(weights, np.ndarray) else weights


def minilm():
    shapes = [(32, 96), (32, 32), (32,), (32, 64), (64, 32), (32,)]
    layer = _minilm.Layer(*((integers(*s) / 8, integers(s[-1], seed=1) / 8) for s in shapes))
    return _minilm.block, (integers(8, 32), layer, 4, 1e-12)


def mobilenet():
    block = _mobilenet.seeded_block(np.random.default_rng(0), 24, 6, 24, stride=1)
    return _mobilenet.block, (integers(1, 7, 7, 24), block)


@pytest.mark.standin
@pytest.mark.parametrize("model", [minilm, mobilenet])
def test_a_block_of_a_model_only_launches(model):
    function, arguments = model()
    fused, on_gpu = kernels.fuse(function), to_gpu(arguments)
    with nbtune.settings(mode="off"):
        names, launches, result = driver_calls(lambda: fused(*on_gpu))
        expected = fused(*arguments, device="cpu")
    assert names == {"cuLaunchKernel"} and launches >= len(fused.plan(*on_gpu).steps)
    assert_close(result, expected.astype(float), rtol=2e-5, atol=2e-5)


def test_a_broken_installation_leaves_host_arrays_to_the_cpu(tmp_path):
    from tests.nbtune.helpers import run

    script = """
        import sys, warnings
        sys.modules["cuda.core"] = None  # as when it does not fit the installed bindings
        from nbtune import kernels
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(kernels.sum([1.0, 2.0]), kernels.sum([3.0, 4.0]))
        print([str(each.message).count("nbtune doctor") for each in caught])
        try:
            kernels.sum([1.0], device="cuda")
        except RuntimeError as error:
            print("cannot run on CUDA" in str(error))
    """
    assert run(script)[0].split("\n")[:3] == ["3.0 7.0", "[1]", "True"]
