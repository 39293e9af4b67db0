"""Runs the suite on the real GPU if there is one, else on the stand-in, with a fresh cache."""

import os
import shutil
import sys
import tempfile

import pytest

from tests import frameworks, standin

if not standin.is_active() and not standin.has_real_gpu():
    standin.activate()

for name in [name for name in os.environ if name.startswith("NBTUNE_")]:
    del os.environ[name]
os.environ["NBTUNE_COMPILE_WORKERS"] = "0"  # Else a first call would depend on the load.
CACHE_DIR = os.environ["NBTUNE_CACHE_DIR"] = tempfile.mkdtemp(prefix="nbtune-tests-")

import nbtune  # noqa: E402, F401  (lets numba-cuda compile under NumPy 2.5)


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "standin: needs the stand-in GPU's counters, fault detection or profiles"
    )
    config.addinivalue_line("filterwarnings", "ignore:.*Grid size .* under-utilization")
    config.add_cleanup(lambda: shutil.rmtree(CACHE_DIR, ignore_errors=True))


def pytest_runtest_setup(item):
    if item.get_closest_marker("standin") and not standin.is_active():
        pytest.skip("needs the stand-in GPU: python -m tests.standin pytest -m standin")


@pytest.fixture(autouse=True)
def _nothing_swallowed_by_the_test():
    """A tuner records errors and moves on, which must not hide a fault or a gap in the stand-in.

    A test that provokes one calls `standin.take_fault()` or `standin.take_unimplemented()`.
    """
    yield
    if standin.is_active():
        fault, gaps = standin.take_fault(), standin.take_unimplemented()
        if fault:
            pytest.fail(f"a kernel faulted: {fault.message}", pytrace=False)
        if gaps:
            pytest.fail(f"the stand-in GPU does not implement: {gaps}", pytrace=False)


def _library_fixture(name):
    @pytest.fixture(name=name)
    def library(monkeypatch):
        """The library's GPU build, or its imitation: see `tests/frameworks`."""
        monkeypatch.setitem(sys.modules, name, frameworks.load(name))
        return sys.modules[name]

    return library


torch, cupy, jax = map(_library_fixture, frameworks.NAMES)


@pytest.fixture(params=frameworks.NAMES)
def framework(request):
    request.getfixturevalue(request.param)
    return frameworks.Framework(request.param)
