"""JSON files that people commit, copy and edit: exported results and workloads."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .records import FormatError, Record, check_version, fields_of, latest

MAX_BYTES = 256 << 20
MAX_DEPTH = 64
_RESULTS_FORMAT, _RESULTS_VERSION = "nbtune results", 1
_STRING = r'"(?:[^"\\]++|\\.?)*+"?'
# Everything up to the next bracket that is not inside a string.
_NEXT_BRACKET = rf'(?:[^"\[\]{{}}]++|{_STRING})*+([\[\]{{}}]|\Z)'


def read_document(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """The JSON object in `path`, in any Unicode encoding, if it is a `kind` that we can read."""
    text = _read_text(path)
    _check_depth(text, path)
    finite = functools.partial(_finite, text)
    try:
        data = json.loads(
            text, object_pairs_hook=_object, parse_float=finite, parse_constant=finite
        )
    except json.JSONDecodeError as error:
        conflict = text.startswith("<<<<<<<", error.pos)
        problem = "resolve this merge conflict" if conflict else f"not valid JSON ({error.msg})"
        raise FormatError(f"{path}, line {error.lineno}, column {error.colno}: {problem}") from None
    except ValueError as error:  # A name twice, or a number of thousands of digits.
        raise FormatError(f"{path}: {error}") from None
    found = data.get("format") if isinstance(data, dict) else None
    if found != kind:
        hint = f"it says {found[:40]!r}" if isinstance(found, str) else "it has none"
        raise FormatError(f'{path} should have "format": "{kind}", but {hint}')
    check_version(data, newest, str(path))
    return data


def _read_text(path: Path) -> str:
    with open(path, "rb") as file:
        size, content = os.fstat(file.fileno()).st_size, bytearray()
        while size <= MAX_BYTES and (chunk := file.read(1 << 20)):  # A pipe does not tell its size.
            content += chunk
            size = max(size, len(content))
    if size > MAX_BYTES:
        raise FormatError(f"{path} is larger than {MAX_BYTES >> 20} MiB; split it")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        message = f"{path}: byte {error.start} is not valid text; save the file as UTF-8"
        raise FormatError(message) from None
    # Tools that each add a byte order mark leave several, and `copy` ends a file with Ctrl-Z.
    if text := text.lstrip("\ufeff").rstrip("\x1a\0 \t\r\n"):
        return text
    raise FormatError(f"{path} is empty")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        twice = next(a for a, b in zip(names, [*found, None], strict=False) if a != b)
        raise ValueError(f"the object that begins {str(found)[:60]} has {twice!r} twice; keep one")
    return found


def _finite(text: str, word: str) -> float:
    if math.isfinite(number := float(word)):
        return number
    place = next(m for m in re.finditer(f"{_STRING}|{re.escape(word)}", text) if m[0] == word)
    raise json.JSONDecodeError(f"{word[:40]} is not a finite number", text, place.start())


def _check_depth(text: str, path: Path) -> None:
    depth = 0
    for match in re.finditer(_NEXT_BRACKET, text):
        depth += 1 if match[1] in ("[", "{") else -1
        if depth > MAX_DEPTH:
            line = text.count("\n", 0, match.end()) + 1
            raise FormatError(f"{path}, line {line}: nested more than {MAX_DEPTH} levels deep")
        if depth <= 0:  # The parser stops here too.
            return


def write_document(path: Path, kind: str, version: int, name: str, items: list[Any]) -> None:
    """Write a readable file whose one list is `items`. A failure leaves the old file whole."""
    text = _render({"format": kind, "version": version, name: items}, depth=0) + "\n"
    if len(text) > MAX_BYTES:
        raise FormatError(
            f"{path} would be larger than the {MAX_BYTES >> 20} MiB that can be read back; "
            f"write fewer {name} to each file"
        )
    write_text(path, text)


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step, keeping its permissions and any link that leads to it."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        path.write_text(text, encoding="utf-8", newline="\n")
        return
    check_writable(path)
    target = Path(os.path.realpath(path))
    try:
        with replacing(target) as draft:
            draft.write_text(text, encoding="utf-8", newline="\n")
            with contextlib.suppress(OSError):
                draft.chmod(target.stat().st_mode)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """An empty file to fill, which takes the place of `path` in one step if the block succeeds."""
    draft = path.with_name(f"{path.name[:70]}.{os.urandom(4).hex()}")
    draft.touch(mode, exist_ok=False)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Raise what writing `path` would raise, as far as that can be told beforehand."""
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not path.parent.is_dir():
        raise OSError(errno.ENOENT, "No such folder", str(path.parent))
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(path))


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
        return _shipped(path, status.st_mtime_ns, status.st_size, status.st_ino)
    except OSError as error:
        message = f"{error.strerror}; NBTUNE_RESULTS must name a file from `nbtune export`"
        raise type(error)(error.errno, message, str(path)) from None


@functools.lru_cache(maxsize=4)
def _shipped(path: Path, *_version: int) -> dict[str, Record]:
    return latest(read_results(path))
