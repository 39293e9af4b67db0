"""Cooperative launches. `tests/nbtune/test_porting.py` has one that works."""

import numpy as np
import pytest
from numba import cuda

from tests import standin

pytestmark = pytest.mark.standin


@cuda.jit
def pass_on(x, waiting):
    value = x[(cuda.blockIdx.x + 1) % x.size]
    if cuda.blockIdx.x < waiting:
        cuda.cg.this_grid().sync()
    x[cuda.blockIdx.x] = value


@pytest.mark.parametrize("order", ["forward", "reverse"])
def test_every_block_must_reach_the_grids_barrier(order):
    x = cuda.to_device(np.arange(3))
    with standin.options(order=order):
        pass_on[3, 1](x, 3)
        assert x.copy_to_host().tolist() == [1, 2, 0]
        pass_on[3, 1](x, 2)
        assert "some blocks wait for the grid" in standin.take_fault().message


def test_a_grid_that_the_device_cannot_hold_is_refused():
    x = cuda.to_device(np.arange(3))
    (kernel,) = pass_on.specialize(x, 3).overloads.values()
    most = kernel.max_cooperative_grid_blocks(1024)
    with pytest.raises(Exception, match=r"COOPERATIVE_LAUNCH_TOO_LARGE|exceeds"):
        pass_on[most + 1, 1024](x, 3)
