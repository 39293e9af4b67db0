"""Workload files: JSON that says what was called, and holds no array's values.

Among a call's arguments, numbers, strings, booleans and null stand for themselves, and a list for a
tuple. Anything else is an object with one field, whose name says what it is.

Version 2 added the ordinals of GPUs, `on_cpu`, objects without their arrays, and `same_call_as`, by
which the tasks of one call share it.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import enum
import functools
import json
import math
import os
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._arrays import bfloat16, extent
from .._call import Geometry, leaves
from .._config import spelled
from .._pickling import SCRIPT, attribute, import_path, imported
from .._processes.outlines import ArrayOutline, ObjectOutline, outline
from .._race.jobs import Job, Replay, Tabulated
from .._replayable import is_replayable
from .._settings import override
from .._store.files import read_document, write_document
from .._store.records import FormatError, fields_of
from .._tuned import Tuned

FORMAT, VERSION = "nbtune workload", 2
_TASK = {"kernel": str, "key": dict, "types": dict, "calls": int, "device": str, "checksum": str}
_PLACE = {"position": int, "gpu": int, "same_call_as": int, "problem": str}
_CALL: dict[str, type] = {"function": str, "file": str, "args": list, "kwargs": dict}
_CALL |= {"launch": dict, "on_cpu": bool}
_ARRAY = {"shape": list, "strides": list, "dtype": str, "on_gpu": bool, "library": str}
_ARRAY |= {"readonly": bool, "buffer": int, "offset": int, "fill": str}
_MOST_NUMBERS = 32  # A longer sequence is no shape.


class ImportPath(NamedTuple):
    """A function's `module:name`, and its module's file unless that is installed."""

    name: str
    file: str | None

    @classmethod
    def of(cls, function: object) -> ImportPath | None:
        if (name := import_path(function)) is None:
            return None
        if not (file := getattr(sys.modules[name.partition(":")[0]], "__file__", None)):
            return None
        is_installed = "site-packages" in file or name.startswith("nbtune.")
        return cls(name, None if is_installed else os.path.abspath(file))


@dataclasses.dataclass(eq=False)
class RecordedTask:
    """A kernel and key that a program called `calls` times, on `device` and with `checksum`.

    `job` makes such a call again. If there is none, `problem` says why.
    """

    kernel: str
    key: dict[str, Any]
    types: dict[str, str]
    calls: int
    device: str
    checksum: str
    job: Job | None = None
    origin: ImportPath | None = None  # Of the function that the job calls.
    problem: str = ""

    @property
    def title(self) -> str:
        return f"{self.kernel} {spelled(self.key)}".strip()


class _Unsaveable(ValueError):
    """No file can hold this call."""


def write(path: Path, tasks: Sequence[RecordedTask]) -> list[str]:
    """Save the tasks. Returns a line for each that is saved without its call."""
    items, problems = [], []
    saved: dict[Replay, int] = {}
    for index, task in enumerate(tasks):
        item = {name: getattr(task, name) for name in _TASK}
        try:
            if (job := task.job) is None:
                raise _Unsaveable(task.problem)
            if job.replay in saved:
                item["same_call_as"] = saved[job.replay]
            else:
                item |= _call(job.replay, task.origin, path.absolute().parent)
                saved[job.replay] = index
            item |= {"position": job.position} | ({} if job.gpu is None else {"gpu": job.gpu})
        except _Unsaveable as error:
            item["problem"] = str(error)
            problems.append(f"{task.title}: {error}")
        items.append(item)
    write_document(path, FORMAT, VERSION, "tasks", items)
    return problems


def _call(replay: Replay, origin: ImportPath | None, folder: Path) -> dict[str, Any]:
    if origin is None:
        raise _Unsaveable(
            "it cannot be imported. Define it at the top level of a module or script, or tune in "
            "the process that recorded"
        )
    call: dict[str, Any] = {"function": origin.name}
    if source := origin.file:
        with contextlib.suppress(ValueError):  # On another drive.
            source = os.path.relpath(source, folder)
        call["file"] = Path(source).as_posix()
    names, launch = [], {}
    if replay.geometry is not None:
        names, launch = list(replay.function()[0].signature.parameters), replay.geometry._asdict()
    names += [f"argument {index + 1}" for index in range(len(names), len(replay.args))]
    call["args"] = list(map(encode, replay.args, names))
    call["kwargs"] = {name: encode(value, name) for name, value in replay.kwargs.items()}
    call["launch"] = {n: encode(part, f"the {n}") for n, part in launch.items() if part is not None}
    return call | ({"on_cpu": True} if replay.on_cpu else {})


def read(path: Path) -> list[RecordedTask]:
    """The saved tasks. One whose function cannot be found comes with that as its `problem`."""
    checked: list[tuple[RecordedTask, dict[str, Any], dict[str, Any], str]] = []
    for index, item in enumerate(read_document(path, FORMAT, VERSION, "tasks")):
        place = f"{path}: tasks[{index}]"
        task = RecordedTask(**fields_of(item, _TASK, place, required=_TASK))
        own = fields_of(item, _PLACE, place, required=[])
        task.problem = own.get("problem", "")
        if (earlier := own.get("same_call_as")) is None:
            call = fields_of(item, _CALL, place, [] if task.problem else ["function", "args"])
        elif 0 <= earlier < index and not checked[earlier][0].problem:
            call = checked[earlier][2]
        else:
            raise FormatError(f"{place}.same_call_as must be the number of an earlier call")
        if unknown := call.get("launch", {}).keys() - Geometry._fields:
            raise FormatError(f"{place}.launch cannot have {min(unknown)!r}")
        checked.append((task, own, call, place))
    # Nothing is imported until the whole file has been read.
    script = functools.cache(_script)
    replays: dict[str, tuple[Replay, ImportPath]] = {}
    for task, own, call, place in checked:
        if task.problem:
            continue
        try:
            if (text := json.dumps(call)) not in replays:
                replays[text] = _replay(call, place, path.absolute().parent, script)
        except ImportError as error:
            task.problem = f"it cannot be imported ({error})"
        else:
            replay, task.origin = replays[text]
            task.job = Job(task.kernel, task.key, replay, own.get("position", 0), own.get("gpu"))
    return [task for task, *_ in checked]


def _replay(
    call: dict[str, Any], place: str, folder: Path, script: Callable[[Path], types.ModuleType]
) -> tuple[Replay, ImportPath]:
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
        function = attribute(script(source), qualified) if module == "__main__" else imported(name)
    if not isinstance(function, Tuned) and not is_replayable(function):
        raise ImportError(f"{name} is not a tuned kernel")
    args = decode(call["args"], f"{place}.args")
    kwargs, launch = (
        {name: decode(data, f"{place}.{part}.{name}") for name, data in call.get(part, {}).items()}
        for part in ("kwargs", "launch")
    )
    origin = ImportPath(name, str(source) if "file" in call else None)
    if isinstance(function, Tuned):
        return Replay(function._describe, args, kwargs, Geometry(**launch)), origin
    return Replay(function, args, kwargs, on_cpu=call.get("on_cpu", False)), origin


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


def encode(value: Any, label: str) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind in (tuple, list):
        numbers = [item for item in value if _is_number(item)]
        has_floats = {*map(type, numbers)} - {int}
        if len(numbers) > _MOST_NUMBERS or (kind is list and (has_floats or _is_data(value))):
            raise _Unsaveable(f"{label} is a list of data, which stays out of files. Pass an array")
        items = [encode(item, label) for item in value]
        return items if kind is tuple else {"list": items}
    if kind is dict:
        return {"dict": encode(tuple(value.items()), label)}
    if kind in (float, complex):
        return {kind.__name__: repr(value)}
    if isinstance(value, np.number | np.bool_):
        return {"scalar": [_dtype_text(value.dtype), encode(value.item(), label)]}
    if isinstance(value, np.dtype):
        return {"dtype": _dtype_text(value)}
    if isinstance(value, ArrayOutline):
        return {"array": _array_fields(value, label)}
    if isinstance(value, ObjectOutline):
        arrays = [_array_fields(array, label) for array in value.arrays]
        return {"object": [_path(value.kind, label), value.state, arrays]}
    if isinstance(value, Tabulated):
        return {"table": vars(value)}
    if isinstance(value, enum.Enum):
        return {"import": f"{_path(kind, label)}.{value.name}"}
    if hasattr(kind, "to_state") and hasattr(kind, "from_state"):
        return {"state": [_path(kind, label), _state_of(value, label)]}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"named": [_path(kind, label), encode(tuple(value), label)]}
    if isinstance(value, np.ufunc):
        return {"import": f"numpy:{value.__name__}"}
    return {"import": _path(value, label)}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | complex | np.number)


def _is_data(value: object) -> bool:
    """Whether `value` is or holds what `tolist()` makes of an array too long for a shape."""
    if isinstance(value, dict):
        return any(map(_is_data, value.values()))
    if not isinstance(value, list | tuple):
        return False
    items = leaves(value)
    return len(items) > _MOST_NUMBERS and (
        (all(map(_is_number, items)) and not any(isinstance(item, dict) for item in value))
        or any(map(_is_data, value))
    )


def _state_of(value: Any, label: str) -> Any:
    try:
        json.dumps(state := value.to_state())
    except TypeError as error:
        raise _Unsaveable(f"a file cannot hold the state of {label} ({error})") from None
    if _is_data(state):
        raise _Unsaveable(
            f"the state of {label} has a list of data, which stays out of files. Pass its arrays "
            f"as arguments of their own"
        )
    return state


def _array_fields(array: ArrayOutline, label: str) -> dict[str, Any]:
    if array.fill == "real":
        raise _Unsaveable(
            f"it needs real data: {label} holds {array.dtype} values, which may be indices, "
            f"and a workload file has no array's values. Give the kernel inputs= to make them"
        )
    known = vars(array) | {"dtype": _dtype_text(array.dtype), "on_gpu": array.gpu is not None}
    return {name: known[name] for name in [*_ARRAY, *["gpu"] * bool(array.gpu)]}


def _path(value: Any, label: str) -> str:
    path = import_path(value) if callable(value) else None
    if path is None or path.startswith("__main__:"):
        what = getattr(value, "__name__", f"a {type(value).__name__}")
        raise _Unsaveable(
            f"a file cannot hold {label} ({what}). Pass arrays, numbers, strings, tuples and what "
            f"can be imported from a module, or tune in the process that recorded"
        )
    return path


def _dtype_text(dtype: np.dtype[Any]) -> str:
    return str(dtype.name if dtype.kind == "f" else dtype)


def _dtype(text: str) -> np.dtype[Any]:
    if text == "bfloat16":
        return bfloat16()
    dtype = np.dtype(ast.literal_eval(text) if text[:1] in "[{" else text)
    if dtype.hasobject:
        raise ValueError("an array cannot hold objects")
    return dtype


def decode(data: Any, place: str) -> Any:
    """Raises `FormatError` for bad data, and `ImportError` for a name that is gone."""
    if isinstance(data, list):
        return tuple(decode(item, f"{place}[{i}]") for i, item in enumerate(data))
    if not isinstance(data, dict):
        return data
    try:
        [(tag, content)] = data.items()
        return _decode_tagged(tag, content, f"{place}.{tag}")
    except FormatError:
        raise
    except (ValueError, TypeError, SyntaxError, LookupError, OverflowError) as error:
        raise FormatError(f"{place} is not a valid argument ({error})") from None


def _decode_tagged(tag: str, content: Any, place: str) -> Any:
    match tag, content:
        case "list", list():
            return list(decode(content, place))
        case "dict", list():
            return dict(decode(content, place))
        case "float", str():
            return float(content)
        case "complex", str():
            return complex(content)
        case "scalar", [str(dtype), value]:
            return _dtype(dtype).type(decode(value, place))
        case "dtype", str():
            return _dtype(content)
        case "array", _:
            return _array(content, place)
        case "object", [str(path), state, list(arrays)]:
            if hasattr(kind := imported(path), "__nbtune_join__"):
                return ObjectOutline(kind, state, tuple(_array(each, place) for each in arrays))
        case "table", _:
            kinds = {"names": list, "values": dict}
            return Tabulated(**fields_of(content, kinds, place, required=kinds))
        case "import", str():
            return imported(content)
        case "state", [str(path), state] if hasattr(kind := imported(path), "from_state"):
            return outline(kind.from_state(state))  # Version 1 kept a fused plan's arrays here.
        case "named", [str(path), list(items)] if hasattr(kind := imported(path), "_fields"):
            return kind._make(decode(items, place))
    raise ValueError(f"{tag!r} with {str(content)[:40]}")


def _array(content: object, place: str) -> ArrayOutline:
    fields = fields_of(content, _ARRAY | {"gpu": int}, place, required=_ARRAY)
    shape, strides = tuple(fields["shape"]), tuple(fields["strides"])
    dtype, gpu = _dtype(fields["dtype"]), fields.get("gpu", 0) if fields.pop("on_gpu") else None
    are_whole = not {*map(type, shape + strides)} - {int}
    if not are_whole or len(shape) != len(strides) or min(shape, default=0) < 0:
        raise ValueError("shape and strides must be as many whole numbers")
    if fields["offset"] + extent(shape, strides, dtype.itemsize)[0] < 0:
        raise ValueError("the array starts before its buffer")
    if fields["fill"] not in ("random", "zeros"):
        raise ValueError('fill must be "random" or "zeros"')
    fields.update(shape=shape, strides=strides, dtype=dtype, gpu=gpu)
    return ArrayOutline(**fields)
