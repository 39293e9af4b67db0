import pytest

import nbtune


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Each test of the tuner starts with an empty cache, as do the processes that it starts."""
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path / "cache"))
    return nbtune.current_settings().cache_dir
