"""Kernels that take named tuples, whose code is stored like any other's."""

import pytest

from tests.nbtune.helpers import run

SCRIPT = """
import numpy as np
from numba import cuda, njit
from numba.core import event
import nbtune
from sizes import Sizes

@nbtune.specialize
@njit
def on_cpu(out, sizes):
    out[0] = sizes.rows

@nbtune.specialize
@cuda.jit
def on_cuda(out, sizes):
    out[1] = sizes.rows

out, sizes = np.zeros(2, int), Sizes(rows=3, columns=5)
with event.install_recorder("numba:run_pass") as compiled:
    on_cpu(out, sizes)
on_cuda[1, 1](device := cuda.to_device(out), sizes)
print(*device.copy_to_host(), bool(compiled.buffer))
"""


@pytest.mark.sweep
def test_stored_code_is_reused_until_the_fields_change_places(tmp_path, monkeypatch):
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    printed = []
    for fields in "rows columns", "rows columns", "columns rows":
        source = f"import collections\nSizes = collections.namedtuple('Sizes', {fields!r})"
        (tmp_path / "sizes.py").write_text(source)
        printed.append(run(SCRIPT, folder=tmp_path)[0].strip())
    assert printed == ["3 3 True", "3 3 False", "3 3 True"]
