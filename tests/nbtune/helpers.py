"""Kernels with known costs and known faults, and ways to watch the tuner."""

import contextlib
import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import numpy as np
from numba import cuda

import nbtune
from nbtune import Config, autotune, cdiv
from nbtune._store.store import Store
from tests import standin

ROOT = Path(__file__).parents[2]


def by_return_value(call):
    """A `do_bench` for functions that return what they should be taken to cost."""
    return call()


def costed(costs, key=("x",), log=None, **options):
    """A launcher that adds 1 to `x`, with a config `COST` for each of `costs`."""
    log = [] if log is None else log

    def add_one(x, COST):
        log.append(COST)
        x += 1
        return COST

    options = {"do_bench": by_return_value, "check": False} | options
    return autotune([Config(COST=cost) for cost in costs], key, **options)(add_one)


def saxpy_grid(meta):
    return cdiv(meta["n"], meta["block"] * meta["ITEMS"])


def make_saxpy(configs=None, key=("n",), **options):
    @autotune(configs or nbtune.space(ITEMS=[1, 4], block=[64, 128]), key, **options)
    @cuda.jit
    def saxpy(a, x, y, n, ITEMS):
        """Adds a times x to y."""
        first = cuda.blockIdx.x * cuda.blockDim.x * ITEMS + cuda.threadIdx.x
        for j in range(ITEMS):
            i = first + j * cuda.blockDim.x
            if i < n:
                y[i] += a * x[i]

    return saxpy


def ramp(n=300, dtype="f4"):
    return np.arange(1, n + 1, dtype=dtype)


def records():
    return list(Store(nbtune.current_settings().cache_dir).records())


def errors_of(record):
    return {result.label: result.stage for result in record.results if result.error}


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", nbtune.TuningWarning)
        yield


def start(source, *args, folder=None, env=None, **popen):
    """Start Python on some source, as a script in `folder` if there is one."""
    source, env = textwrap.dedent(source), dict(env or standin.environment())
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (env.get("PYTHONPATH"), str(ROOT))))
    program = ["-c", source]
    if folder:
        (script := folder / "script.py").write_text(source)
        program = [str(script)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | popen
    return subprocess.Popen([sys.executable, *program, *map(str, args)], env=env, **pipes)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert status is None or process.returncode == status, out + err
    return out, err


def run(source, *args, status=0, **options):
    return finish(start(source, *args, **options), status)
