import pytest

import nbtune


@pytest.fixture(autouse=True)
def _first_configs_on_the_cpu():
    """A test that wants a race or the GPU says so itself."""
    with nbtune.settings(mode="off", device="cpu"):
        yield
