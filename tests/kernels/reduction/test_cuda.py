"""What the CUDA kernel does to memory and registers."""

import numpy as np
import pytest

import kernels
from kernels.reduction import _cuda
from tests import standin
from tests.kernels.helpers import assert_close, device_view, place

from .forcing import bound, check, compiled_everywhere_without_spills, random, under_every_choice

sweep = pytest.mark.sweep


@pytest.mark.standin
@pytest.mark.parametrize(
    ("name", "dtype", "length"),
    [
        ("sum", "float32", 1000),
        ("softmax", "float32", 100),
        ("layer_norm", "float32", 16_384),
        *(
            pytest.param(name, dtype, length, marks=sweep)
            for name, dtype, length in [
                *[("argmax", "float32", 4096), ("var", "float16", 16_384)],
                *[("softmax", "float64", 16_384), ("rms_norm", "float16", 4096)],
            ]
        ),
        pytest.param("softmax", "float32", 16_383, marks=sweep),
    ],
)
def test_rows_are_read_once_in_128_bit_loads(name, dtype, length):
    x = place(random((3, length), dtype), "cuda")
    options = {} if "norm" in name else {"axis": 1}
    runs = under_every_choice(getattr(kernels, name), "cuda", x, **options)
    choices = 0
    while True:
        with standin.counters() as counted:
            if next(runs, None) is None:
                break
        choices += 1
        assert counted.bytes_read(x) == x.nbytes
        if length % 8 == 0 or length == 100:
            assert counted.global_loads.by_width[16] * 16 >= x.nbytes
        assert counted.local_accesses == 0
        assert dtype == "float64" or counted.float64_instructions == 0
    assert choices


@pytest.mark.standin
def test_a_ragged_end_does_not_narrow_the_other_loads():
    x = place(random(70_003), "cuda")
    with standin.counters() as counted:
        next(under_every_choice(kernels.sum, "cuda", x, only="block_per_row"))
    assert counted.global_loads.by_width == {16: 17_500, 4: 3}


@sweep
@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("softmax", (33, 384), 1),
        ("softmax", (301, 268), 0),
        ("softmax", (3, 16_384), 1),
        ("layer_norm", (3, 16_384), None),
    ],
)
def test_rows_kept_in_registers_do_not_spill(name, shape, axis):
    with compiled_everywhere_without_spills():
        check(name, "cuda", random(shape), **({} if axis is None else {"axis": axis}))


def test_indices_widen_past_two_billion_elements():
    # One row, broadcast: the sizes are huge and the memory is not.
    row = place(random(64), "cuda")
    x = device_view(row, (2, 2**26, 64), (0, 0, 4), np.float32)
    problem = bound(kernels.sum, x, (1, 2)).arguments["problem"]
    launches, _ = _cuda._schedule(problem, 0, 64)
    assert {type(number) for number in launches[0].numbers} == {np.int64}


def test_wide_indices_give_the_same_results(monkeypatch):
    monkeypatch.setattr(_cuda, "_NARROW_REACH", 0)
    check("argmax", "cuda", random((5, 11, 13)), axis=1)
    check("sum", "cuda", random((5, 11, 13)), axis=(0, 2))


@pytest.mark.standin
def test_every_launch_is_on_the_callers_stream():
    from numba import cuda

    host, stream = random((2, 70_001)), cuda.stream()
    x = place(host, "cuda")
    with standin.counters() as counted:
        result = kernels.sum(x, 1, stream=stream)
    assert {launch.stream for launch in counted.launch_log} == {int(stream)}
    stream.synchronize()
    assert_close(result, host.sum(1, float), atol=1e-3)
