"""Builds the driver library on demand, once for each version of its source."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / "standin"
SONAME = "libcuda.so.1"

_FLAGS = [
    *("-std=gnu11", "-O2", "-ftree-vectorize", "-fPIC", "-fvisibility=hidden", "-pthread"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"),
    *(["-march=native"] if platform.machine() == "x86_64" else []),
]


@functools.cache
def driver_path() -> Path:
    sources = sorted((HERE / "native").glob("*.[ch]"))
    digest = hashlib.sha256(f"{_FLAGS} {_cpu_features()}".encode())
    for source in sources:
        digest.update(source.read_bytes())
    path = BUILD / f"driver-{digest.hexdigest()[:16]}" / SONAME
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.parent / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _compile([each for each in sources if each.suffix == ".c"], path)
    return path


def _cpu_features() -> str:
    """The library is built for this CPU, and the checkout may be shared with others."""
    with open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def _compile(sources: list[Path], path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:

        def cc(*arguments: str | Path) -> None:
            command = ["cc", *_FLAGS, *arguments]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"cannot build the stand-in GPU's driver:\n{done.stderr}")

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(functools.partial(cc, "-c"), sources))
        objects = [f"{source.stem}.o" for source in sources]
        cc("-shared", f"-Wl,-soname,{SONAME},-Bsymbolic", "-o", SONAME, *objects, "-lm", "-ldl")
        (path.parent / "libcuda.so").unlink(missing_ok=True)
        (path.parent / "libcuda.so").symlink_to(SONAME)
        os.replace(Path(scratch, SONAME), path)
