"""Which configs race, when they race again, and where they launch."""

import numpy as np
import pytest
from numba import cuda

import kernels
import nbtune
from kernels import _expr
from kernels.gemm import _cpu_kernel
from tests import standin
from tests.kernels.gemm.cases import bound, bound_with, check, expected, pair, random
from tests.kernels.helpers import assert_close, both_devices, every_choice, place


@both_devices
def test_a_neighbours_winner_is_right_on_an_unaligned_shape(device):
    a = random((512, 128))
    check(device, a, random((128, 8)))
    check(device, a, random((128, 7), layout="shifted"))
    check(device, a, random((128, 7)))


@both_devices
def test_a_changing_batch_size_does_not_tune_again(device):
    weights = random((24, 16))
    check(device, random((32, 2, 24)), weights)
    with nbtune.settings(mode="strict"):  # a race would raise
        for batch in range(17, 32):
            check(device, random((batch, 2, 24)), weights)


def test_a_large_product_races_on_a_corner_and_is_computed_whole(monkeypatch):
    monkeypatch.setattr(_cpu_kernel, "RACE_WORK", 1000)
    a, b = pair(1300, 1100, 5)
    meta = bound("cpu", a, b).arguments
    assert _cpu_kernel._corner(meta) == {"batch": 1, "m": 256, "n": 1024}
    check("cpu", a, b)


@pytest.mark.filterwarnings("error")
def test_an_epilogue_that_magnifies_rounding_races_without_a_warning():
    (a, b), x = pair(20, 64, 900), _expr.variable("float32")
    out = np.empty((20, 64), "f4")
    call = bound_with(_expr.Program.of([x], [x * 2**20 % 8]), [a, b], out)
    results = [result.tobytes() for _, result in every_choice(call)]
    assert len(set(results)) > 1
    call.tuned(*call.arguments.values())
    assert out.tobytes() in results


def test_ieee_never_offers_tensor_cores():
    choices = bound("cuda", *pair(129, 136, 16)).choices()
    assert {choice.candidate for choice in choices} == {"tiled"}


def test_tf32_rounds_the_inputs_and_ieee_does_not():
    if cuda.get_current_device().compute_capability < (8, 0):
        pytest.skip("TF32 came with sm_80")
    a, b = np.full((16, 16), 1 + 2**-15, "f4"), np.ones((16, 16), "f4")
    with nbtune.settings(mode="off"):
        assert (kernels.matmul(a, b, device="cuda") == 16 + 2**-11).all()
        assert (kernels.matmul(a, b, precision="tf32", device="cuda") == 16).all()


@pytest.mark.standin
def test_a_deep_narrow_product_uses_only_its_stream():
    a, b = pair(20, 24, 2400)
    x, y, stream = place(a, "cuda"), place(b, "cuda"), cuda.stream()
    with standin.counters() as counters:
        result = kernels.matmul(x, y, stream=stream)  # the race includes split-K
    assert any("add_parts" in launch.kernel for launch in counters.launch_log)
    assert {launch.stream for launch in counters.launch_log} == {int(stream)}
    stream.synchronize()
    reference, _, tolerance = expected(a, b)
    assert_close(result, reference, **tolerance)
