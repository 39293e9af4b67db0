"""Views of host and device arrays, against NumPy's."""

import ml_dtypes
import numpy as np
import pytest

from kernels._operands import (
    address,
    alignment,
    broadcast_to,
    empty,
    flat,
    is_contiguous,
    memory_order,
    overlaps,
    reshape,
    transpose,
    view,
    workspace,
)
from kernels._operands.views import overlaps_itself
from tests.kernels.helpers import both_devices, fetch, place

BASE = np.arange(2 * 6 * 4, dtype=np.float32).reshape(2, 6, 4)
VIEWS = [BASE, BASE.T, BASE[:, 1:5], BASE[:, :, ::2], BASE[1, 2, 3, ...], BASE[:, :0]]
VIEWS += [np.broadcast_to(BASE[0, 0], (2, 6, 4)), BASE.astype(ml_dtypes.bfloat16)[:, ::3]]


@both_devices
@pytest.mark.parametrize("host", VIEWS)
def test_flat_strides_find_every_element(device, host):
    buffer, strides = flat(place(host, device))
    memory = fetch(buffer)
    found = [memory[np.dot(index, strides).astype(int)] for index in np.ndindex(host.shape)]
    assert found == list(host.ravel())
    assert memory.size == 0 if not host.size else memory[-1] == host.ravel()[-1]


@both_devices
@pytest.mark.parametrize("host", VIEWS)
def test_reshape_is_a_view_exactly_when_numpys_is(device, host):
    array = place(host, device)
    for shape in [(-1,), (2, -1), (-1, 2), (1, 2, 2, -1), (-1, 1, 4), (4, 2, -1)]:
        if host.size > 1:
            expected, result = host.reshape(shape), reshape(array, shape)
            assert (result is not None) == np.shares_memory(expected, host)
            assert result is None or np.array_equal(fetch(result), expected)
    with pytest.raises(ValueError, match="cannot reshape"):
        reshape(array, (7,))


@both_devices
def test_views_share_memory(device):
    array = place(BASE, device)
    moved = transpose(array, (2, 0, 1))
    assert np.array_equal(fetch(moved), BASE.transpose(2, 0, 1))
    assert memory_order(moved) == (1, 2, 0)
    assert is_contiguous(moved, (1, 2, 0))
    assert not is_contiguous(moved)
    assert np.array_equal(fetch(broadcast_to(array, (3, 2, 6, 4))), [BASE] * 3)
    odd, even = view(moved, (24,), (2,), 1), view(array, (24,), (2,))
    assert fetch(odd).tolist() == list(range(1, 48, 2))
    assert (address(odd) - address(array), alignment(odd)) == (4, 4)
    assert overlaps(odd, moved)
    assert not overlaps(odd, even)
    assert not overlaps(array, place(BASE.copy(), device))


def test_large_results_start_on_a_cache_line_or_a_huge_page():
    single = np.dtype(np.float32)
    assert address(empty((100, 100), single)) % 64 == 0
    large = empty((1 << 10, 1 << 10), single, (1, 0))
    assert address(large) % (2 << 20) == 0
    assert large.flags.f_contiguous


def test_workspace_is_reused_on_one_stream_only():
    from numba import cuda

    requests = (100, np.float32), (3, np.int64)
    first, second = workspace(0, *requests)
    assert (first.shape, second.dtype) == ((100,), np.int64)
    assert not overlaps(first, second)
    assert address(workspace(0, *requests)[0]) == address(first)
    assert not overlaps(workspace(cuda.stream(), *requests)[0], first)


def test_a_layout_overlaps_itself_exactly_when_a_byte_comes_twice():
    draw, answers = np.random.default_rng(0), set()
    for _ in range(1000):
        rank, itemsize = draw.integers(0, 4), int(draw.choice([1, 4]))
        shape, strides = draw.integers(0, 5, rank).tolist(), draw.integers(-30, 31, rank).tolist()
        starts = sorted(np.dot(index, strides) for index in np.ndindex(*shape))
        expected = bool((np.diff(starts) < itemsize).any())
        assert overlaps_itself(tuple(shape), tuple(strides), itemsize) == expected, (shape, strides)
        answers.add(expected)
    assert answers == {False, True}


def test_large_slices_do_not_overlap_themselves():
    part = np.broadcast_to(np.float32(0), (9973, 211, 307, 401))
    assert overlaps_itself(part.shape, part.strides, 4)
    assert not overlaps_itself(part.shape, (12, -(10**6), 10**12, 10**9), 4)
