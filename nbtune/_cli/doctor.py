"""`doctor`: checks each thing that tuning depends on, and says how to fix what is wrong."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .. import __version__
from .._driver import Driver, find_driver, toolkit_for
from .._settings import current_settings
from .._store import CODE, LOCKS, RESULTS, bundle, database, files
from .._store.store import TROUBLE, Store
from .output import count, print_json, say

_PROBE_SECONDS = 180
_HOME = Path(__file__).resolve().parents[2]  # The folder that holds `nbtune` and `kernels.py`.


class _CudaWheels(NamedTuple):
    """What the wheels of one major version of CUDA are called."""

    nvvm: str
    nvrtc: str
    linker: str
    bindings_for_core: tuple[int, ...]  # The oldest cuda-bindings that cuda-core 1.3 accepts.


_WHEELS = {
    13: _CudaWheels("nvidia-nvvm", "nvidia-cuda-nvrtc", "nvidia-nvjitlink", (13, 5)),
    12: _CudaWheels(
        "nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvrtc-cu12", "nvidia-nvjitlink-cu12", (12, 9, 8)
    ),
}


class Finding(NamedTuple):
    status: str  # "ok", "note" or "fail"
    detail: str
    fix: str | None = None


def doctor(args: Namespace) -> int:
    findings = {}
    for name, finding in _examine():
        findings[name] = finding
        if not args.json:
            say(f"{finding.status:<6}{name:<13}{finding.detail}")
            if finding.fix:
                say(f"{'':<19}fix: {finding.fix}")
    if args.json:
        print_json([{"check": name, **finding._asdict()} for name, finding in findings.items()])
    return int(any(finding.status == "fail" for finding in findings.values()))


def _examine() -> Iterator[tuple[str, Finding]]:
    yield "nbtune", Finding("ok", f"{__version__} on Python {platform.python_version()}")
    yield "numpy", (numpy := check_import("numpy"))
    yield "numba", (numba := check_import("numba"))
    driver = find_driver()
    yield "driver", (gpu := check_driver(driver))
    yield "numba-cuda", (compiler := check_numba_cuda(driver))
    yield "settings", check_settings()
    yield "cache", check_cache()
    yield "kernels", check_name_clash()
    if numpy.status == numba.status == "ok":
        on_gpu = gpu.status == compiler.status == "ok"
        if finding := check_bundle(driver if on_gpu else None):
            yield "bundle", finding
        yield "test kernel", check_kernel("GPU" if on_gpu else "CPU", driver)
    else:
        yield "test kernel", Finding("note", "not run, since NumPy and Numba must work first")


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def check_import(name: str) -> Finding:
    try:
        return Finding("ok", importlib.import_module(name).__version__)
    except Exception as error:  # Numba refuses a NumPy that it does not know, and says so here.
        fix = "pip install --upgrade --force-reinstall numba (it brings a NumPy that fits)"
        return Finding("fail", f"cannot be imported: {error}", fix)


def check_driver(driver: Driver | None) -> Finding:
    if driver is None and shutil.which("nvidia-smi"):
        fix = "add the folder of libcuda.so.1 to LD_LIBRARY_PATH; start a container with --gpus all"
        return Finding("note", "nvidia-smi is here, but the driver's library is not", fix)
    if driver is None:
        return Finding("note", "no NVIDIA driver, so only CPU kernels run")
    version = "CUDA {}.{}".format(*driver.version)
    if driver.error not in (None, "CUDA_ERROR_NO_DEVICE"):
        fix = (
            "reboot if the driver was just upgraded; otherwise reinstall it until nvidia-smi works"
        )
        return Finding("fail", f"{version}, which does not start: {driver.error}", fix)
    if not driver.gpus:
        hidden = "CUDA_VISIBLE_DEVICES" in os.environ
        fix_hidden = "unset CUDA_VISIBLE_DEVICES, or name a GPU in it" if hidden else None
        return Finding(
            "note", f"{version} with no GPU in sight, so only CPU kernels run", fix_hidden
        )
    if driver.version < (12, 0):
        return Finding("fail", f"{version} is too old", "install NVIDIA driver 525 or later")
    names = [f"{name} (sm_{major}{minor})" for name, (major, minor) in driver.gpus]
    models = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return Finding("ok", f"{version}; {models}")


def _install_cuda(driver: Driver) -> str:
    """The other CUDA's NVVM must go, since whichever is found first gets loaded."""
    removals = [f"pip uninstall -y {wheel}" for wheel in _other_nvvms(driver)]
    return " && ".join([*removals, f'pip install "nbtune[cu{toolkit_for(driver)}]"'])


def check_numba_cuda(driver: Driver | None) -> Finding:
    version = _version("numba-cuda")
    if driver is None or not driver.gpus:
        if version and (mix := _bad_mix(version)):
            return mix._replace(status="note")
        return Finding("note", f"{version or 'not installed'}; not needed without a GPU")
    if version is None:
        return Finding("fail", "not installed, so the GPU goes unused", _install_cuda(driver))
    if not version.startswith("0.30."):
        return Finding("fail", f"{version}, but nbtune needs 0.30", _install_cuda(driver))
    for name in ("NUMBA_ENABLE_CUDASIM", "NUMBA_DISABLE_CUDA"):
        if os.environ.get(name, "0") not in ("", "0"):
            return Finding("note", f"{version}, which {name} keeps off the GPU", f"unset {name}")
    toolkit = next((major for major, wheels in _WHEELS.items() if _version(wheels.nvvm)), None)
    if toolkit and toolkit > driver.toolkit:
        detail = f"{version} with CUDA {toolkit}, which is too new for this driver or GPU"
        return Finding("fail", detail, _install_cuda(driver))
    detail = f"{version} with {f'CUDA {toolkit}' if toolkit else 'no CUDA from pip'}"
    return _bad_mix(version) or Finding("ok", detail)


def _bad_mix(version: str) -> Finding | None:
    """What is wrong among NVIDIA's wheels: the mixes that PyTorch's pins cause and pip allows."""
    problems, wanted = [], []
    for major, wheels in _WHEELS.items():
        is_old = (major,) < _release("cuda-bindings") < wheels.bindings_for_core
        if is_old and _release("cuda-core") >= (1, 3):
            problems.append(f"{_named('cuda-core')} refuses {_named('cuda-bindings')}")
            wanted.append('"cuda-core>=1.2,<1.3"')
        linker = _release(wheels.linker)[:2]
        for compiler in (wheels.nvvm, wheels.nvrtc):
            if linker and _release(compiler)[:2] > linker:
                problems.append(f"{_named(wheels.linker)} cannot link for {_named(compiler)}")
                wanted.append(f'"{compiler}=={linker[0]}.{linker[1]}.*"')
    detail = f"{version}, but {', and '.join(problems)}"
    return Finding("fail", detail, f"pip install {' '.join(wanted)}") if wanted else None


def _other_nvvms(driver: Driver) -> list[str]:
    others = (wheels.nvvm for major, wheels in _WHEELS.items() if major != toolkit_for(driver))
    return list(filter(_version, others))


def _release(distribution: str) -> tuple[int, ...]:
    """The numbers of a version, or none if it is not installed."""
    return tuple(map(int, re.findall(r"\d+", _version(distribution) or "")[:3]))


def _named(distribution: str) -> str:
    return f"{distribution} {_version(distribution)}"


def check_settings() -> Finding:
    try:
        settings = current_settings()
    except ValueError as error:
        return Finding("fail", str(error), "correct the variable or unset it")
    try:
        shipped = files.shipped(settings.results)
    except TROUBLE as error:
        return Finding(
            "fail", str(error), "write it again with `nbtune export`, or unset NBTUNE_RESULTS"
        )
    detail = f"mode {settings.mode}, device {settings.device}"
    if settings.results:
        detail += f", {count(len(shipped), 'result')} in {settings.results}"
    return Finding("ok", detail)


def check_bundle(driver: Driver | None) -> Finding | None:
    """None if no bundle is named. `driver` is None unless the GPUs work."""
    from .bundle_check import misfits

    try:
        found = bundle.named(current_settings().bundle)
    except TROUBLE as error:
        return Finding("fail", str(error), "put a whole bundle there, or unset NBTUNE_BUNDLE")
    except ValueError:  # `check_settings` has said so.
        return None
    if found is None:
        return None
    kernels = count(len({use.digest for use in found.uses} - {None}), "compiled kernel")
    detail = f"{found.path}, with {count(len(found.records), 'winner')} and {kernels}"
    try:
        reasons = list(misfits(found, driver))
    except Exception as error:  # The test kernel tells more of a compiler that does not load.
        return Finding("note", f"{detail}; whether it fits is unknown: {error}")
    if not reasons:
        return Finding("ok", detail)
    fix = "run the program here with NBTUNE_MODE=tune, then `nbtune bundle NEW --merge OLD`"
    return Finding("note", f"{detail}; {'; '.join(reasons)}", fix)


def check_cache() -> Finding:
    try:
        settings = current_settings()
    except ValueError:
        return Finding("note", "not checked, since the settings must be right first")
    store = Store(root := settings.cache_dir)
    try:
        found = store.survey()
    except TROUBLE as error:
        return Finding("fail", f"{root}: {error}", "end the process that holds its database open")
    trouble = found.trouble or _write_error(store)
    if trouble and (found.is_damaged or database.is_damage(trouble)):
        return Finding("fail", f"{root} is damaged: {trouble}", "nbtune clear")
    if trouble:
        needed = found.trouble or settings.mode in ("tune", "online")
        fix = "make it writable, free some space, or set NBTUNE_CACHE_DIR to another folder"
        return Finding("fail" if needed else "note", f"{root} is unusable: {trouble}", fix)
    detail = f"{root}, with {count(len(found.records), 'result')}"
    if found.newer:
        detail += f" and {len(found.newer):,} from a later release"
        return Finding("note", detail, "upgrade nbtune to use those")
    return Finding("ok", detail)


def _write_error(store: Store) -> Exception | None:
    """What keeps the cache from being written, found without leaving anything behind."""
    try:
        for part in (RESULTS, CODE, LOCKS):
            place = store.root / part
            nearest = next(path for path in (place, *place.parents) if path.exists())
            with tempfile.TemporaryFile(dir=nearest) as file:
                file.write(bytes(1 << 16))
        store.try_writing()
    except TROUBLE as error:
        return OSError(error.strerror) if isinstance(error, OSError) else error
    return None


def check_name_clash() -> Finding:
    library = importlib.util.find_spec("nbtune.kernels")
    if library is None:
        return Finding("fail", "the kernel library is missing", "reinstall nbtune")
    spec = importlib.util.find_spec("kernels")
    found = Path(spec.origin).resolve() if spec and spec.origin else None
    checkout = _HOME / "kernels" / "__init__.py"
    if found in (_HOME / "kernels.py", checkout) or (spec and spec.name == library.name):
        return Finding("ok", "`import kernels` and `from nbtune import kernels` are the same")
    detail = f"`import kernels` finds {found or 'nothing'}"
    if version := _version("kernels"):
        detail += f" (Hugging Face's `kernels` {version} is installed)"
    return Finding("note", f"{detail}, so write `from nbtune import kernels`")


def check_kernel(device: str, driver: Driver | None) -> Finding:
    command = [sys.executable, "-P", "-m", f"{__package__}.probe", device]
    environment = {name: v for name, v in os.environ.items() if not name.startswith("NBTUNE_")}
    if (_HOME / "setup.py").exists():  # A checkout, which may not be installed.
        paths = environment.get("PYTHONPATH"), str(_HOME)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    fix = f"for the whole error, run: python -m {__package__}.probe {device}"
    if driver and device == "GPU" and _other_nvvms(driver):  # Two CUDAs often work, but not here.
        fix = _install_cuda(driver)
    elif driver and device == "GPU":
        fix += f"; or start from a new environment, with {_install_cuda(driver)}"
    with tempfile.TemporaryDirectory() as scratch:
        environment["NBTUNE_CACHE_DIR"] = scratch
        try:
            done = subprocess.run(
                command, env=environment, capture_output=True, timeout=_PROBE_SECONDS
            )
        except subprocess.TimeoutExpired:
            return Finding("fail", f"did not end on the {device} in {_PROBE_SECONDS} s", fix)
    if done.returncode:
        said = _last_error(done.stderr.decode(errors="replace"))
        return Finding("fail", f"failed on the {device}: {said or f'exit {done.returncode}'}", fix)
    return Finding("ok", f"tuned on the {device}, with the right result")


def _last_error(printed: str) -> str:
    """The exception that ends the last traceback, without its notes; or else the last line."""
    _, has_traceback, rest = printed.rpartition("Traceback (most recent call last):")
    lines = [line for line in rest.splitlines() if line[:1].strip()] or [""]
    return lines[0 if has_traceback else -1]
