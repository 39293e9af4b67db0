"""`nbtune.library.Binding` and `signature`."""

import itertools

import numpy as np
import pytest
from numba import njit

import nbtune
from nbtune.library import Binding, address, signature


@nbtune.autotune(nbtune.space(STEP=[1, 2]), outputs=["out"])
@njit
def scale(x, factor, out, STEP):
    for start in range(0, x.size, STEP):
        out[start : start + STEP] = x[start : start + STEP] * factor


def bound(launches, *operands):
    with Binding(operands, 1) as binding:
        launches(binding, *operands)
    return binding


def through_temporaries(binding, out, x, factor):
    for _ in range(4):
        between = np.empty(x.size)
        binding.add_temporary(between, between)
        scale(x, factor, x := between)
    scale(x[1:], 1.0, out[:-1])


def test_launches_are_repeated_on_other_addresses_and_scalars():
    binding = bound(through_temporaries, np.zeros(40), np.ones(40), np.float64(2))
    assert binding.workspace_bytes == 2 * 512  # Only two of the four are in use at a time.
    out, x, workspace = np.zeros(40), np.arange(40.0), np.empty(1024, np.uint8)
    assert binding.launch(0, workspace, (out, address(x), np.float64(3)))
    assert out.tolist() == [*(81 * x[1:]), 0]


def plain(binding, out, x):
    scale(x, 2.0, out)


def test_it_does_nothing_once_its_launches_may_be_wrong(tmp_path, monkeypatch):
    memory = np.ones(20)
    binding, operands = bound(plain, np.zeros(8), np.ones(8)), (memory[:8], memory[8:16])
    assert not binding.launch(0, None, (memory[1:9], memory[8:16]))
    assert not binding.launch(0, None, (memory[8:16], memory[1:9]))
    assert not binding.launch(0, None, operands[:1])
    assert not binding.launch(0, None, (operands[0], [1.0]))
    with nbtune.settings(mode="off"):
        assert not binding.launch(0, None, operands)
    with monkeypatch.context() as patch:
        patch.setenv("NBTUNE_CACHE_DIR", str(tmp_path))
        assert not binding.launch(0, None, operands)
    assert (memory == 1).all()
    assert binding.launch(0, None, operands) and memory.sum() == 28
    nbtune.clear("scale")
    assert not binding.is_bound and not binding.launch(0, None, operands)


def test_inputs_that_overlapped_must_keep_their_distance():
    def both(binding, out, x, y):
        scale(x, 1.0, out[:4])
        scale(y, 1.0, out[4:])

    x, out = np.arange(8.0), np.zeros(8)
    binding = bound(both, np.zeros(8), x[:4], x[1:5])
    assert not binding.launch(0, None, (out, x[:4], x[4:]))
    assert binding.launch(0, None, (out, x[3:7], x[4:]))
    assert out.tolist() == [3, 4, 5, 6, 4, 5, 6, 7]


def test_what_only_python_could_repeat_is_not_bound():
    def unknown_array(binding, out, x):
        scale(x.copy(), 2.0, out)

    def converted_scalar(binding, out, x, factor):
        scale(x, float(factor), out)

    assert not bound(unknown_array, np.zeros(8), np.ones(8)).is_bound
    assert not bound(converted_scalar, np.zeros(8), np.ones(8), np.float64(2)).is_bound
    with nbtune.record():
        assert not bound(plain, np.zeros(8), np.ones(8)).is_bound
    nbtune.clear("scale")  # A key with a winner binds in any mode.
    with nbtune.settings(mode="online"):
        assert not bound(plain, np.zeros(8), np.ones(8)).is_bound


def test_a_kernel_that_raises_is_reported():
    @nbtune.specialize
    @njit
    def positive(out, x):
        if x[0] < 0:
            raise ValueError

    binding = bound(lambda binding, out, x: positive(out, x), np.zeros(1), np.ones(1))
    with pytest.raises(RuntimeError, match="raised an exception"):
        binding.launch(0, None, (np.zeros(1), -np.ones(1)))


def test_signatures_are_equal_only_for_equal_values_and_layouts():
    x = np.zeros((4, 4), "f4")
    frozen, unaligned = x.copy(), np.zeros(65, "u1")[1:].view("f4").reshape(4, 4)
    frozen.flags.writeable = False
    values = [None, 0, 1, -1, -2, True, False, 0.0, -0.0, 1.0, "", "a", "b", "\ud800", (), ((),)]
    values += [(1,), (1.0,), (1, 2), ((1,), 2), ((1, 2),), np.float32(1), np.int32(1)]
    values += [x, x.T, x[:2], x.ravel(), x.view("i4"), x.astype(">f4"), frozen, unaligned]
    found = [signature(value) for value in values]
    assert None not in found and len(set(found)) == len(values)
    assert signature(x, np.float32(1), "ab") == signature(x[:], np.float32(2), "".join("ab"))
    unknown = [[1], 2**64, np.matrix(x), len, "a" * 1000, tuple(itertools.repeat(x, 20_000))]
    assert [signature(0, (value,)) for value in unknown] == [None] * len(unknown)
