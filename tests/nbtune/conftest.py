import pytest

import nbtune
from tests.test_standin.helpers import leaving


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Each test of the tuner starts with an empty cache, as do the processes that it starts."""
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path / "cache"))
    return nbtune.current_settings().cache_dir


@pytest.fixture
def tight_memory():
    """Leaves the stand-in 10 MB."""
    with leaving(10_000_000):
        yield
