"""Workload files."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._call import Geometry
from .._pickling import SCRIPT, attribute, imported
from .._settings import override
from .._store.files import read_document, write_document
from .._store.records import FormatError, fields_of
from .._tuned import Tuned
from .jobs import Job
from .replay import is_replayable
from .values import Unsaveable, decode, encode

FORMAT, VERSION = "nbtune workload", 1
_TASK = {"kernel": str, "key": dict, "types": dict, "calls": int, "device": str, "checksum": str}
_CALL: dict[str, type] = {
    "function": str,
    "file": str,
    "args": list,
    "kwargs": dict,
    "launch": dict,
}
_CALL |= {"position": int, "problem": str}


def write(path: Path, jobs: Sequence[Job]) -> list[str]:
    """Save the jobs. Returns a line for each that is saved without its call."""
    items, problems = [], []
    for job in jobs:
        item = {name: getattr(job, name) for name in _TASK}
        try:
            item |= _call(job, path.absolute().parent)
        except Unsaveable as error:
            item["problem"] = str(error)
            problems.append(f"{job.title}: {error}")
        items.append(item)
    write_document(path, FORMAT, VERSION, "tasks", items)
    return problems


def _call(job: Job, folder: Path) -> dict[str, Any]:
    if job.problem:
        raise Unsaveable(job.problem)
    if job.origin is None:
        raise Unsaveable(
            "it cannot be imported. Define it at the top level of a module or script, or tune in "
            "the process that recorded"
        )
    call: dict[str, Any] = {"function": job.origin["name"]}
    source = job.origin["file"]
    if "site-packages" not in source and not call["function"].startswith("nbtune."):
        with contextlib.suppress(ValueError):  # On another drive.
            source = os.path.relpath(source, folder)
        call["file"] = Path(source).as_posix()
    names = list(job.function.__signature__.parameters) if isinstance(job.function, Tuned) else []
    names += [f"argument {index + 1}" for index in range(len(names), len(job.args))]
    launch = {name: part for name, part in job.geometry._asdict().items() if part is not None}
    call["args"] = list(map(encode, job.args, names))
    call["kwargs"] = {name: encode(value, name) for name, value in job.kwargs.items()}
    call["launch"] = {name: encode(part, f"the {name}") for name, part in launch.items()}
    return call | {"position": job.position}


def read(path: Path) -> list[Job]:
    """The saved jobs. One whose function cannot be found comes with that as its `problem`."""
    items = read_document(path, FORMAT, VERSION, "tasks")
    script = functools.cache(_script)
    jobs = []
    for index, item in enumerate(items):
        place = f"{path}: tasks[{index}]"
        job = Job(**fields_of(item, _TASK, place, required=_TASK))
        call = fields_of(item, _CALL, place, [] if item.get("problem") else ["function", "args"])
        if unknown := call.get("launch", {}).keys() - Geometry._fields:
            raise FormatError(f"{place}.launch cannot have {min(unknown)!r}")
        job.problem, job.position = call.get("problem", ""), call.get("position", 0)
        jobs.append((job, call, place))
    for job, call, place in jobs:
        if not job.problem:
            try:
                _fill(job, call, place, path.absolute().parent, script)
            except ImportError as error:
                job.problem = f"it cannot be imported ({error})"
    return [job for job, *_ in jobs]


def _fill(job: Job, call: dict[str, Any], place: str, folder: Path, script: Any) -> None:
    name, source = call["function"], Path(os.path.normpath(folder / call.get("file", "")))
    module, _, qualified = name.partition(":")
    if "file" in call:
        depth = module.count(".") + (source.name == "__init__.py")
        root = Path(os.path.normpath(source.joinpath(*[os.pardir] * (depth + 1))))
        # The kernel library is this installation's, even if another checkout wrote the file.
        is_library = module.partition(".")[0] == "kernels" and (root / "nbtune").is_dir()
        if not is_library and str(root) not in sys.path:
            sys.path.append(str(root))
    with override(mode="off"):  # What runs on import need not be tuned.
        job.function = (
            attribute(script(source), qualified) if module == "__main__" else imported(name)
        )
    if not isinstance(job.function, Tuned) and not is_replayable(job.function):
        raise ImportError(f"{name} is not a tuned kernel")
    job.origin = {"name": name, "file": str(source) if "file" in call else "site-packages"}
    job.args = decode(call["args"], f"{place}.args")
    job.kwargs = {k: decode(v, f"{place}.kwargs.{k}") for k, v in call.get("kwargs", {}).items()}
    launch = {k: decode(v, f"{place}.launch.{k}") for k, v in call.get("launch", {}).items()}
    job.geometry = Geometry(**launch)


def _script(path: Path) -> types.ModuleType:
    """Run a script as if imported, so that its `if __name__ == "__main__"` part does not run."""
    module = types.ModuleType(SCRIPT)
    module.__file__ = str(path)
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    except SystemExit:
        pass
    except Exception as error:
        raise ImportError(f"{path} raised {type(error).__name__}: {error}") from error
    finally:
        sys.argv = arguments
    return module
