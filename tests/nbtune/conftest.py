import gc

import pytest
from numba import cuda

import nbtune
from nbtune import kernels
from tests import standin


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Each test of the tuner starts with an empty cache, as do the processes that it starts."""
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path / "cache"))
    return nbtune.current_settings().cache_dir


@pytest.fixture
def tight_memory():
    """Leaves the stand-in 10 MB."""
    gc.collect()  # Or what earlier tests left would be freed meanwhile.
    kernels.release_memory()
    cuda.current_context().memory_manager.deallocations.clear()
    free, total = cuda.current_context().get_memory_info()
    with standin.options(memory_bytes=total - free + 10_000_000):
        yield
