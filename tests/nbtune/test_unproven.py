"""A launcher that is marked `unproven` runs in a worker before it runs in a race."""

import os
import threading

import numpy as np
import pytest

import nbtune
from nbtune.library import unproven

ran = []


def doubling(*ways):
    def plain(x, out):
        out[:] = 2 * x

    @unproven
    def risky(x, out, WAY):
        ran.append(WAY)
        if WAY == "crash":
            os._exit(3)
        if WAY == "hang":
            threading.Event().wait()
        out[:] = 2 * x

    double = nbtune.OperationSet("double", outputs=["out"])
    double.candidate(plain)
    double.candidate(risky, configs=nbtune.space(WAY=ways))
    return double


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("way", "mode", "reason"),
    [
        ("crash", "tune", "crashed the process"),
        ("crash", "online", "crashed the process"),
        ("hang", "tune", "hung"),
    ],
)
def test_a_crash_or_a_hang_costs_a_warning(way, mode, reason):
    double, x, out = doubling(way, "fine"), np.arange(8.0), np.zeros(8)
    ran.clear()
    with nbtune.settings(mode=mode), pytest.warns(Warning, match=f"in a worker, {reason}"):
        for _ in range(4):
            double(x, out)
    assert (out == 2 * x).all() and set(ran) == {"fine"}
