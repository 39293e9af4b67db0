"""Fused steps on the real kernels, on both back ends."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba.core import event

import kernels
import nbtune
from benchmarks._choices import BoundCall
from kernels._operands import bound, element_strides, view
from kernels.conv._reference import depthwise as convolve
from kernels.fusion._binding import bind_kernel, race
from kernels.fusion._steps import MOST_ARRAYS
from nbtune.library import view_of
from tests import standin
from tests.kernels.helpers import (
    assert_close,
    both_devices,
    fetch,
    forced,
    launched_kernels,
    place,
    poisoned,
)

from .checks import assert_like_numpy, assert_same, normal
from .test_steps import CASES, gelu, layer_norm, softmax

sweep = pytest.mark.sweep


def statistics(x, y):
    gap = x - y
    return np.sqrt((gap * gap).mean(1)) + 1, gap.max(1)


def dense(x, w, bias, residual):
    return np.maximum(x @ w * 0.5 + bias, 0) + residual


def sum_of(arrays):
    return sum(arrays)


def bound_step(function, args, device):
    """The one step of a function, bound for its arrays, and the result that its choices fill."""
    plan = kernels.fuse(function).plan(*args)
    [kernel], scalars = [step._kernel for step in plan.steps], plan._calculate({})

    def seen(array, operand):
        steps = element_strides(array := view_of(array))
        return view(array, operand.shape, [0 if at is None else steps[at] for at in operand.axes])

    def given(operand):
        if operand.node.kind == "scalar":
            return scalars[operand.node]
        return seen(place(args[operand.node.options["index"]], device), operand)

    results = tuple(poisoned(node.shape, node.dtype, device) for node, _ in kernel.outputs)
    call = BoundCall(
        lambda layouts, _: bind_kernel(kernel, layouts.outs, layouts.inputs),
        (),
        [*map(given, kernel.inputs)],
        [*map(seen, results, kernel.outputs)],
    )
    return call, results if len(results) > 1 else results[0]


def assert_like_float64(results, function, args, label=""):
    expected = function(*(x.astype(float) for x in args))
    pairs = zip(results, expected, strict=True) if type(results) is tuple else [(results, expected)]
    for ours, theirs in pairs:
        assert ours.dtype == np.float32
        assert_close(ours, theirs, rtol=1e-5, atol=1e-5, label=label)


@both_devices
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (gelu, [(7, 45)]),
        (softmax, [(7, 45)]),
        pytest.param(layer_norm, [(7, 45), (45,)], marks=sweep),
        pytest.param(statistics, [(7, 45), (45,)], marks=sweep),
        pytest.param(dense, [(19, 13), (13, 21), (21,), (19, 21)], marks=sweep),
        pytest.param(softmax, [(2, 40_001)], marks=sweep),
    ],
)
def test_every_config(untuned, device, function, shapes):
    args = [normal(*shape) for shape in shapes]
    call, results = bound_step(function, args, device)
    assert call.tuned is not race
    for choice in forced(call, call.choices()):
        assert_like_float64(results, function, args, choice)
    results = kernels.fuse(function)(*(place(x, device) for x in args), device=device)
    assert_like_float64(results, function, args)


@sweep
@both_devices
@pytest.mark.parametrize("name", list(CASES)[::2])
def test_steps(untuned, device, name):
    function, args, _ = CASES[name]
    with nbtune.settings(device="cpu"):  # for the library's functions in the unfused run
        assert_like_numpy(function, *args, device=device)


@both_devices
@pytest.mark.parametrize(
    ("layout", "dtype", "error"),
    [("NHWC", np.float32, 1e-5), pytest.param("NCHW", np.float16, 4e-3, marks=sweep)],
)
def test_depthwise_with_its_bias_and_any_activation(untuned, device, layout, dtype, error):
    @kernels.fuse
    def layer(x, w, bias):
        y = bias + kernels.depthwise(x, w, 2, 1, layout=layout)
        return np.where(y > 0, y, y * 0.125)

    x, w, bias = (
        normal(2, 5, 9, 7, dtype=dtype),
        normal(5, 3, 3, dtype=dtype),
        normal(5, 1, 1, dtype=dtype),
    )
    y = convolve(x, w, (2, 2), (1, 1)) + bias
    expected, args = np.where(y > 0, y, y * 0.125), (x, w, bias)
    if layout == "NHWC":
        expected = expected.transpose(0, 2, 3, 1)
        args = x.transpose(0, 2, 3, 1).copy(), w.transpose(1, 2, 0), bias.ravel()
    [step] = layer.plan(*args).steps
    assert step.operations == ("depthwise", "add", "greater", "multiply", "where")
    assert_close(layer(*args, device=device), expected, rtol=error, atol=error)


def costly_epilogue(x, w):
    return np.tanh(x @ w)


def costly_operand(x, row):
    return x * np.exp(row) + 1


def costly_operand_of_a_sum(x, row):
    return (x * np.exp(row)).mean(1)


RACED = [
    (costly_operand, [(130, 128), (128,)]),
    pytest.param(costly_epilogue, [(130, 4), (4, 128)], marks=sweep),
    pytest.param(costly_operand_of_a_sum, [(130, 128), (128,)], marks=sweep),
]


@both_devices
@pytest.mark.parametrize(("function", "shapes"), RACED)
def test_both_sides_of_the_race_with_the_unfused_form(untuned, device, function, shapes):
    args = [normal(*shape) for shape in shapes]
    call, result = bound_step(function, args, device)
    assert [choice.candidate for choice in call.choices()] == ["fused", "unfused"]
    for choice in forced(call, call.choices()):
        assert_like_float64(result, function, args, choice)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=sweep)])
def test_steps_and_their_race_are_tuned_and_stored(tmp_path, device):
    args = normal(130, 128), normal(128)
    with nbtune.settings(cache_dir=tmp_path, device=device):
        with nbtune.settings(mode="strict"), pytest.raises(nbtune.TuningError, match="fusion"):
            kernels.fuse(costly_operand)(*args)
        assert_like_float64(kernels.fuse(costly_operand)(*args), costly_operand, args)
        with nbtune.settings(mode="strict"):
            assert_like_float64(kernels.fuse(costly_operand)(*args), costly_operand, args)


def test_cheap_or_small_steps_skip_that_race():
    for function, rows in (costly_operand, 4), (lambda x, row: np.exp(x * (row + 1)), 130):
        call, _ = bound_step(function, [normal(rows, 128), normal(128)], "cpu")
        assert call.tuned is not race


def test_a_saved_workload_tunes_a_plan(tmp_path):
    x = normal(7, 45)
    with nbtune.settings(cache_dir=tmp_path, device="cpu"):
        with nbtune.record() as workload:
            kernels.fuse(softmax)(x)
        workload.save(tmp_path / "workload.json")
        nbtune.tune(nbtune.Workload.load(tmp_path / "workload.json"))
        with nbtune.settings(mode="strict"):
            assert_like_float64(kernels.fuse(softmax)(x), softmax, [x])


@both_devices
def test_changing_a_number_compiles_nothing(untuned, device):
    def function(x, scale, shift):
        return x * (1 - scale) + shift / math.sqrt(scale)

    fused, x = kernels.fuse(function), normal(3, 40)
    counts, seen = [], set()
    with event.install_recorder("numba:compile") as compiles:
        for scale, shift in [(0.25, 1), (2.0, -7), (1e-3, 0)]:
            with launched_kernels() as launched:
                assert_same(fused(x, scale, shift, device=device), function(x, scale, shift))
            seen.update(launched)
            counts.append(len(compiles.buffer) + len(seen))
    assert 0 < counts[0] == counts[1] == counts[2]
    for scale, shift in [(4.0, 3), (0.5, -1)]:  # Repeats take their own numbers.
        assert_same(fused(x, scale, shift, device=device), function(x, scale, shift))


@pytest.mark.standin
def test_a_hand_written_softmax_is_one_launch_that_moves_each_byte_once(untuned):
    x, fused = place(normal(7, 48), "cuda"), kernels.fuse(softmax)
    with standin.counters() as counted:
        result = fused(x)
    assert (counted.launches, counted.transfers, counted.float64_instructions) == (1, [], 0)
    assert counted.bytes_read(x) == counted.bytes_written(result) == x.nbytes
    assert fused.plan(x).steps[0].nbytes == 2 * x.nbytes


@pytest.mark.standin
def test_merging_heads_copies_nothing(untuned):
    def function(p, v, w):
        return (p @ v).swapaxes(1, 2).reshape(2, 5, 12) @ w

    arrays = normal(2, 3, 5, 7), normal(2, 3, 7, 4), normal(12, 6)
    assert_like_numpy(function, *arrays)
    fused, placed = kernels.fuse(function), [place(each, "cuda") for each in arrays]
    with standin.counters() as counted:
        result = fused(*placed)
    assert counted.launches == 2
    assert_same(fetch(result), function(*arrays))


@pytest.mark.standin
def test_every_step_and_copy_runs_on_the_given_stream(untuned):
    from numba import cuda

    def function(x):
        return softmax(softmax(x)[::-1]), x.T

    x, stream, fused = normal(7, 48), cuda.stream(), kernels.fuse(function)
    on_device, out = place(x, "cuda"), cuda.device_array_like(x)
    with standin.counters() as counted:
        results = fused(on_device, stream=stream, out=(out, None))
    assert results[0] is out and counted.launches == 4
    assert {launch.stream for launch in counted.launch_log} == {int(stream)}
    assert_same(tuple(map(fetch, results)), function(x))


@pytest.mark.parametrize("order", ["C", "F"])
def test_later_calls_see_new_arguments_and_changes_to_captured_arrays(untuned, order):
    filters, bias, w = normal(3, 3, 5).copy(order), normal(5), normal(5, 5)

    def function(x, scale):
        y = bias + kernels.depthwise(x @ w, filters, 2, 1, layout="NHWC")
        y = softmax(np.where(y > 0, y, y * 0.125))
        return softmax((y * scale) @ w) @ w

    fused = kernels.fuse(function)
    with nbtune.settings(device="cpu"):
        for seed in range(3):
            x = normal(2, 9, 7, 5, seed=seed)
            fresh = kernels.fuse(function)(x, seed + 1.0)
            assert_same(fused(x, seed + 1.0), fresh, tolerance=0)
            for array in (filters, bias, w):
                array += 0.25


def layers(x, w):
    for _ in range(10):
        x = np.tanh(x @ w)
    return x


def test_threads_do_not_share_intermediates():
    fused, w = kernels.fuse(layers), normal(6, 6)
    inputs = [normal(50, 6, seed=seed) for seed in range(40)]

    def run(x):
        with nbtune.settings(mode="off", device="cpu"):
            return fused(x, w)

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(run, inputs)), [layers(x, w) for x in inputs], tolerance=1e-3)


def test_intermediates_too_large_to_keep(untuned, monkeypatch):
    monkeypatch.setattr(bound, "LARGEST_KEPT", 16)
    kernels.release_memory()
    fused, w = kernels.fuse(layers), normal(6, 6)
    for seed in range(3):
        x = normal(50, 6, seed=seed)
        assert_same(fused(x, w, device="cpu"), layers(x, w), tolerance=1e-3)


def test_a_captured_array_on_the_gpu_takes_the_call_there(untuned):
    x, row = normal(3, 5), normal(5)
    on_gpu = place(row, "cuda")
    with nbtune.settings(device="cpu"):
        result = kernels.fuse(lambda x: x * on_gpu)(x)
    assert type(result) is np.ndarray
    assert_same(result, x * row)


def test_any_out_on_the_gpu_takes_the_call_there(untuned):
    x, out = normal(3, 5), place(np.zeros((3, 5), np.float32), "cuda")
    with nbtune.settings(device="cpu"):
        results = kernels.fuse(lambda x: (x + 1, x * 2))(x, out=(None, out))
    assert type(results[0]) is np.ndarray and results[1] is out
    assert_same(results, (x + 1, x * 2))


@sweep
@both_devices
def test_the_most_arrays_that_a_kernel_takes(untuned, device):
    arrays = [normal(2, 3, 4, 5, seed=seed)[:, :2, :3, :4] for seed in range(MOST_ARRAYS - 1)]
    assert len(assert_like_numpy(sum_of, arrays, device=device).plan(arrays).steps) == 1


@sweep
@both_devices
def test_an_operator_of_the_users(untuned, device):
    def function(x):
        return kernels.reduce(np.abs(x), lambda a, b: a + b + a * b, 0.0, axis=1) + 1

    x, fused = normal(3, 5), kernels.fuse(function)
    assert [(step.kind, step.num_ops_fused) for step in fused.plan(x).steps] == [("reduce", 3)]
    assert_same(fused(x, device=device), np.prod(np.abs(x) + 1, axis=1))


@sweep
@both_devices
def test_odd_operands(untuned, device):
    def function(x, none):
        ones = np.ones_like(x)
        return ones.sum(1), x.sum(()) * 2, x[:, :1].argmax(1), none.sum(0), none * 2, none.T @ none

    assert_like_numpy(function, normal(3, 5), normal(0, 4), device=device)


@sweep
def test_bfloat16(untuned):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x = np.arange(12).reshape(3, 4).astype(bfloat16)
    fused = kernels.fuse(lambda x, scale: x @ x.T * scale)
    for device in ("cuda", "cpu"):
        result = fused(x, 0.5, device=device)
        assert result.dtype == bfloat16
        assert_close(result, x.astype(float) @ x.astype(float).T * 0.5, rtol=2**-8)
    scaled = kernels.fuse(lambda x, scale: x * scale)(x, 0.5, device="cpu")
    assert scaled.dtype == bfloat16
    assert_close(scaled, x.astype(float) / 2)


@sweep
@both_devices
def test_configs_that_round_differently_are_not_called_wrong(device, recwarn):
    x, w = normal(40, 600), normal(600, 40)
    result = kernels.fuse(lambda x, w: (x @ w * 2**16).astype(np.int32))(x, w, device=device)
    assert_close(result * 2.0**-16, x.astype(float) @ w, atol=2e-4)
    x = np.abs(normal(2, 70_001))
    shares = kernels.fuse(lambda x: (x / x.sum(1)[:, None] * 2**40).astype(np.int32))
    expected = x / x.sum(1, float)[:, None] * 2**40
    assert_close(shares(x, device=device).astype(float), expected, rtol=1e-6, atol=1)
    assert not [each for each in recwarn if issubclass(each.category, nbtune.TuningWarning)]


@both_devices
def test_an_exponent_of_a_half_is_a_square_root_even_when_it_is_an_argument(untuned, device):
    x = np.array([-np.inf, -1, -0.0, 0, 4, np.inf, np.nan], np.float32)
    fused = kernels.fuse(lambda x, exponent: 1 / x**exponent)
    for exponent in (0.5, 1.5, -0.5, 2.0):
        with np.errstate(all="ignore"):
            expected = 1 / x**exponent
        assert_same(fused(place(x, device), exponent, device=device), expected, exponent)
