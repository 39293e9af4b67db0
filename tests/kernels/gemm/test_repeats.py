"""A call like an earlier one skips the checks, which must never change what it does."""

import numpy as np
import pytest

import kernels
import nbtune
from tests.kernels.gemm.cases import expected, pair, random
from tests.kernels.helpers import assert_close, poisoned, repeats_only


@pytest.fixture(autouse=True)
def _untuned_on_the_cpu():
    with nbtune.settings(mode="off", device="cpu"):
        yield


def check(a, b, bias=None, out=None):
    reference, _, tolerance = expected(a, b, bias)
    result = kernels.matmul(a, b, bias=bias, out=out)
    assert_close(result, reference, **tolerance)
    assert out is None or result is out
    return result


@pytest.mark.parametrize("shapes", [((20, 12), (12, 16)), ((3, 20, 12), (12,))])
def test_a_repeat_reads_its_own_arrays_and_skips_the_checks(shapes):
    def arrays(seed):
        a, b = (random(shape, seed=seed + i) for i, shape in enumerate(shapes))
        return a, b, random((a @ b).shape[-1:], seed=seed)

    first = check(*arrays(0))
    check(*arrays(0), out=poisoned(first.shape, "f4"))
    with repeats_only():
        assert not np.shares_memory(check(*arrays(2)), first)
        check(*arrays(4), out=poisoned(first.shape, "f4"))


def test_a_repeat_notices_that_out_overlaps_an_input():
    for which in range(3):
        inputs = [random((40, 40), seed=seed) for seed in range(3)]
        check(*inputs, out=poisoned((40, 40), "f4"))
        check(*inputs, out=inputs[which])


def test_a_call_that_needs_a_copy_makes_it_every_time():
    a, b = pair(20, 16, 12)
    for _ in range(2):
        check(a[::-1], b)
        check(a.astype(a.dtype.newbyteorder()), b)
        check(a, b, out=poisoned((16, 20), "f4").T)
        assert type(check(a[0], a[1])) is np.float32
        assert check(a[:0], b).shape == (0, 16)


def test_a_repeat_with_a_mistake_is_refused():
    (a, b), out = pair(20, 16, 12), poisoned((20, 16), "f4")
    check(a, b, out=out)
    for name, wrong in ("precision", "fast"), ("activation", "tanh"), ("device", ""), ("stream", 7):
        with pytest.raises(ValueError, match=name):
            kernels.matmul(a, b, out=out, **{name: wrong})
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        kernels.matmul(a, b, out=out)


def test_a_repeat_follows_the_settings(tmp_path):
    a, b = pair(20, 16, 12)
    check(a, b)
    for device in "cpu", "cuda":
        with (
            nbtune.settings(mode="strict", cache_dir=tmp_path, device=device),
            pytest.raises(nbtune.TuningError, match=f"matmul_{device}"),
        ):
            kernels.matmul(a, b)
