"""The shared test helpers must be able to fail."""

import numpy as np
import pytest

import kernels
import nbtune
from nbtune.library import address, view_of
from tests.kernels.helpers import (
    assert_close,
    both_devices,
    fetch,
    place,
    poison,
    poisoned,
    repeats_only,
)


@pytest.mark.parametrize(
    ("actual", "reference"),
    [(np.nan, 1.0), (1.0, np.nan), (np.inf, 1e308), (-np.inf, np.inf), (1.0, np.inf), (1.2, 1.0)],
)
def test_wrong_values_fail(actual, reference):
    with pytest.raises(AssertionError, match=r"1 of 2 elements are wrong; at \(1,\)"):
        assert_close(np.array([3, actual]), np.array([3, reference]), rtol=0.1)


def test_matching_special_values_pass_and_integers_are_exact():
    values = np.array([np.nan, np.inf, -np.inf, 1.0])
    assert_close((values * 1.05).astype(np.float32), values, rtol=0.1)
    with pytest.raises(AssertionError):
        assert_close(np.array([2**62 + 1]), np.array([2**62]), rtol=0.1)


def test_a_first_call_is_not_taken_for_a_repeat():
    with nbtune.settings(mode="off"), pytest.raises(AssertionError, match="bind"), repeats_only():
        kernels.sum(np.empty((0, 1234)), 1, device="cpu")


@both_devices
def test_a_placed_view_keeps_its_layout_and_poison_spares_its_gaps(device):
    whole = np.arange(60, dtype=np.float32).reshape(6, 10).copy()
    view = place(whole[1:, 1::2], device)
    assert (view.strides, address(view_of(view)) % 16) == ((40, 8), 12)
    np.testing.assert_array_equal(fetch(view), np.arange(60).reshape(6, 10)[1:, 1::2])
    assert np.isnan(fetch(poison(view))).all()
    assert not np.isnan(whole[:, ::2]).any()
    assert np.isnan(fetch(poisoned((2, 3), np.float16, device))).all()
