"""Puts processes on the stand-in, or keeps them off it."""

from __future__ import annotations

import importlib
import os
import subprocess
import sys

from ._build import BUILD, HERE, driver_path
from ._native import driver

OPTIONS = ("devices", "memory_bytes", "l2_bytes", "order", "races", "idle", "host_launch_us")
_SITE = HERE / "site"
_PROBE = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"


def is_active() -> bool:
    """Whether this process is on the stand-in."""
    return "STANDIN_DRIVER" in os.environ


def has_real_gpu() -> bool:
    """Asks in a child, because a process can load only one `libcuda.so.1`."""
    command = [sys.executable, "-S", "-c", _PROBE]
    return not subprocess.run(command, env=_without_standin(), capture_output=True).returncode


def environment(*, gpu: bool = True, **options: object) -> dict[str, str]:
    """The environment for a child process.

    With no arguments the child gets this process's GPU, real or not. With any of `OPTIONS` it gets
    the stand-in, and with `gpu=False` no GPU at all.
    """
    if unknown := options.keys() - set(OPTIONS):
        raise TypeError(f"unknown options {sorted(unknown)}; the options are {OPTIONS}")
    if not gpu:
        return _without_standin() | {"CUDA_VISIBLE_DEVICES": ""}
    return with_standin(options) if options else dict(os.environ)


def with_standin(options: dict[str, object]) -> dict[str, str]:
    env = _without_standin()
    env["STANDIN_DRIVER"] = str(driver_path())
    for name, first in ("LD_LIBRARY_PATH", driver_path().parent), ("PYTHONPATH", _SITE):
        env[name] = os.pathsep.join(filter(None, (str(first), env.get(name))))
    if not is_active():
        env.pop("CUDA_VISIBLE_DEVICES", None)  # it was about the real devices
    for name, value in options.items():
        env[f"STANDIN_{name.upper()}"] = str(int(value) if isinstance(value, bool) else value)
    return env


def _without_standin() -> dict[str, str]:
    env = dict(os.environ)
    env.pop("STANDIN_DRIVER", None)
    for name in "LD_LIBRARY_PATH", "PYTHONPATH":
        entries = env.pop(name, "").split(os.pathsep)
        if kept := [e for e in entries if e and not e.startswith((str(BUILD), str(_SITE)))]:
            env[name] = os.pathsep.join(kept)
    return env


def activate(**options: object) -> None:
    """Put this process and its children on the stand-in, before anything imports CUDA."""
    if is_active():
        return
    if "cuda.bindings" in sys.modules:
        raise RuntimeError("the stand-in GPU must be activated before CUDA is imported")
    env = with_standin(options)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(env)
    driver()
    importlib.import_module(".site.sitecustomize", __package__)
