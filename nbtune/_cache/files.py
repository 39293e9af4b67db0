"""JSON files that people commit, copy and edit: exported results and workloads."""

from __future__ import annotations

import functools
import json
import os
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .records import FormatError, Record, check_version, fields_of

MAX_BYTES = 256 << 20
MAX_DEPTH = 64
_RESULTS_FORMAT, _RESULTS_VERSION = "nbtune results", 1
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')


def read_document(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """The JSON object in `path`, in any Unicode encoding, if it is a `kind` that we can read."""
    with open(path, "rb") as file:
        too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
        content = b"" if too_large else file.read(MAX_BYTES + 1)
    if too_large or len(content) > MAX_BYTES:
        raise FormatError(f"{path} is larger than {MAX_BYTES >> 20} MiB; split it")
    try:
        text = content.decode(json.detect_encoding(content))
        _check_depth(text, path)
        data = json.loads(text, object_pairs_hook=functools.partial(_object, path))
    except UnicodeDecodeError as error:
        raise FormatError(f"{path}: byte {error.start} is not valid text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise FormatError(f"{place}: not valid JSON ({error.msg})") from None
    except FormatError:
        raise
    except ValueError as error:  # A number of thousands of digits.
        raise FormatError(f"{path}: {error}") from None
    found = data.get("format") if isinstance(data, dict) else None
    if found != kind:
        hint = f"it says {found!r}" if isinstance(found, str) else "it has none"
        raise FormatError(f'{path} should have "format": "{kind}", but {hint}')
    check_version(data, newest, str(path))
    return data


def _object(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        twice = next(a for a, b in zip(names, [*found, None], strict=False) if a != b)
        raise FormatError(f"{path}: an object has {twice!r} twice; keep one")
    return found


def _check_depth(text: str, path: Path) -> None:
    depth = 0
    for bracket in re.sub(r"[^\[\]{}]+", "", _STRING.sub("", text)):
        depth += 1 if bracket in "[{" else -1
        if depth > MAX_DEPTH:
            raise FormatError(f"{path} is nested more than {MAX_DEPTH} levels deep")


def write_document(path: Path, kind: str, version: int, name: str, items: list[Any]) -> None:
    """Write a readable file whose one list is `items`. A failure leaves the old file whole."""
    text = _render({"format": kind, "version": version, name: items}, depth=0) + "\n"
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        path.write_text(text)
        return
    path = path.resolve()
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    try:
        draft.write_text(text, encoding="utf-8", newline="\n")
        draft.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _render(value: Any, depth: int) -> str:
    """JSON with a line for each field of an item, and for each entry of such a field's list."""
    pad = "\n" + "  " * (depth + 1)
    if isinstance(value, dict) and value and depth < 3:
        lines = [f"{json.dumps(k)}: {_render(v, depth + 1)}" for k, v in value.items()]
        return "{" + pad + ("," + pad).join(lines) + pad[:-2] + "}"
    if isinstance(value, list) and value and depth < 4:
        return "[" + pad + ("," + pad).join(_render(v, depth + 1) for v in value) + pad[:-2] + "]"
    return json.dumps(value)


def write_results(path: Path, records: Iterable[Record]) -> None:
    ordered = sorted(records, key=lambda record: record.address.text)
    items = [record.to_json() for record in ordered]
    write_document(path, _RESULTS_FORMAT, _RESULTS_VERSION, "records", items)


def read_results(path: Path) -> list[Record]:
    data = read_document(path, _RESULTS_FORMAT, _RESULTS_VERSION)
    items = fields_of(data, {"records": list}, str(path), required=["records"])["records"]
    return [Record.from_json(item, f"{path}: records[{i}]") for i, item in enumerate(items)]


def shipped(path: Path | None) -> dict[str, Record]:
    """The records of the file that the `results` setting names, by address."""
    if path is None:
        return {}
    try:
        status = path.stat()
        return _shipped(path, status.st_mtime_ns, status.st_size)
    except OSError as error:
        message = f"{error.strerror}; NBTUNE_RESULTS must name a file from `nbtune export`"
        raise type(error)(error.errno, message, str(path)) from None


@functools.lru_cache(maxsize=4)
def _shipped(path: Path, *_version: int) -> dict[str, Record]:
    return {record.address.text: record for record in read_results(path)}
