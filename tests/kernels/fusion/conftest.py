import pytest

import nbtune
from kernels.fusion import _binding

from . import interpreter


@pytest.fixture
def untuned():
    """Each step runs its first legal config. The kernels' own tests cover the others."""
    with nbtune.settings(mode="off"):
        yield


@pytest.fixture
def interpreted(monkeypatch):
    """NumPy stands in for the row and matmul kernels, so that a plan runs without compiling."""
    monkeypatch.setattr(_binding, "bind_rows", interpreter.bind_rows)
    monkeypatch.setattr(_binding, "bind_product", interpreter.bind_product)
    with nbtune.settings(mode="off", device="cpu"):
        yield
