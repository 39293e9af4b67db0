"""Views of host and device arrays, against NumPy's."""

import ml_dtypes
import numpy as np
import pytest

import kernels
import nbtune
from kernels._operands import (
    alignment,
    element_strides,
    flat,
    order_of,
    overlaps,
    reshaped_strides,
    view,
)
from kernels._operands.views import overlaps_itself
from nbtune.library import address, view_of
from tests import standin
from tests.kernels.helpers import both_devices, fetch, place

BASE = np.arange(2 * 6 * 4, dtype=np.float32).reshape(2, 6, 4)
VIEWS = [BASE, BASE.T, BASE[:, 1:5], BASE[:, :, ::2], BASE[1, 2, 3, ...], BASE[:, :0]]
VIEWS += [np.broadcast_to(BASE[0, 0], (2, 6, 4)), BASE.astype(ml_dtypes.bfloat16)[:, ::3]]


@both_devices
@pytest.mark.parametrize("host", VIEWS)
def test_flat_strides_find_every_element(device, host):
    array = view_of(place(host, device))
    memory, strides = fetch(flat(array)), element_strides(array)
    found = [memory[np.dot(index, strides).astype(int)] for index in np.ndindex(host.shape)]
    assert found == list(host.ravel())
    assert memory.size == 0 if not host.size else memory[-1] == host.ravel()[-1]


@both_devices
@pytest.mark.parametrize("host", VIEWS)
def test_reshape_is_a_view_exactly_when_numpys_is(device, host):
    array = view_of(place(host, device))
    for shape in [(-1,), (2, -1), (-1, 2), (1, 2, 2, -1), (-1, 1, 4), (4, 2, -1)]:
        if host.size > 1:
            expected = host.reshape(shape)
            strides = reshaped_strides(host.shape, element_strides(array), expected.shape)
            assert (strides is not None) == np.shares_memory(expected, host)
            if strides is not None:
                assert np.array_equal(fetch(view(array, expected.shape, strides)), expected)
    with pytest.raises(ValueError, match="cannot reshape"):
        kernels.fuse(lambda x: x.reshape(7))(place(host, device))


@both_devices
def test_views_share_memory(device):
    array = view_of(place(BASE, device))
    moved = view(array, (4, 2, 6), (1, 24, 4))
    assert np.array_equal(fetch(moved), BASE.transpose(2, 0, 1))
    assert order_of(moved.shape, moved.strides) == (1, 2, 0)
    assert np.array_equal(fetch(view(array, (3, 2, 6, 4), (0, 24, 4, 1))), [BASE] * 3)
    odd, even = view(moved, (24,), (2,), 1), view(array, (24,), (2,))
    assert fetch(odd).tolist() == list(range(1, 48, 2))
    assert address(odd) - address(array) == 4
    assert device == "cpu" or alignment(odd.layout) == 4
    assert overlaps(odd, moved)
    assert not overlaps(odd, even)
    assert not overlaps(array, view_of(place(BASE.copy(), device)))


def test_large_results_start_on_a_cache_line_or_a_huge_page():
    with nbtune.settings(mode="off", device="cpu"):
        for _ in range(2):
            assert address(kernels.max(np.zeros((100, 100), "f4"), ())) % 64 == 0
            large = kernels.max(np.zeros((1 << 10, 1 << 10), "f4").T, ())
            assert address(large) % (2 << 20) == 0
            assert large.flags.f_contiguous


@pytest.mark.standin
def test_workspace_is_reused_on_one_stream_only():
    from numba import cuda

    fused = kernels.fuse(lambda x: x[::-1] + 1)  # The reversed copy is an intermediate.
    x, out = place(BASE, "cuda"), place(BASE, "cuda")

    def parameters(stream):
        with nbtune.settings(mode="off"), standin.counters() as counted:
            fused(x, out=out, stream=stream)
        return [launch.parameters for launch in counted.launch_log]

    parameters(0)
    first = parameters(0)
    assert len(first) == 2 and parameters(0) == first != parameters(cuda.stream())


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
