"""JSON files that people commit, copy and edit: exported results and workloads."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .records import FormatError, Record, check_version, fields_of, latest

MAX_BYTES = 256 << 20
MAX_DEPTH = 64
ZIP_START = b"PK"
MAX_RECORD_VALUES = 4_000_000  # Some 300,000 configs.
_MAX_FIELDS = 64
_RESULTS_FORMAT, _RESULTS_VERSION = "nbtune results", 1
_CHUNK = 1 << 16
_SPACE = re.compile(r"[ \t\r\n]*")


def read_document(
    path: Path, kind: str, newest: int, name: str, most_values: float = math.inf
) -> Iterator[Any]:
    """The items of the list `name` in a JSON file of the format `kind`, up to version `newest`.

    Each is parsed only when it is asked for, so a caller that refuses one pays for no more. The
    file is known to be good only once the last has been taken.
    """
    yield from parse_document(_content(path), str(path), kind, newest, name, most_values)


def _content(path: Path) -> bytes:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size  # A pipe does not tell its size.
        content = file.read(MAX_BYTES + 1 if size <= MAX_BYTES else 0)
    if max(size, len(content)) > MAX_BYTES:
        raise FormatError(f"{path} is larger than {MAX_BYTES >> 20} MiB; split it")
    return content


def parse_document(
    content: bytes, path: str, kind: str, newest: int, name: str, most_values: float = math.inf
) -> Iterator[Any]:
    """As `read_document`, for the bytes of the file that messages call `path`."""
    try:
        reader: _Reader = json.loads(content, cls=_Reader, most_values=most_values)
        del content
        yield from _items(reader, path, kind, newest, name)
    except UnicodeDecodeError as error:
        message = f"{path}: byte {error.start} is not valid text; save the file as UTF-8"
        raise FormatError(message) from None
    except json.JSONDecodeError as error:
        conflict = error.doc.startswith("<<<<<<<", error.pos)
        problem = "resolve this merge conflict" if conflict else error.msg
        raise FormatError(f"{path}, line {error.lineno}, column {error.colno}: {problem}") from None


def _items(reader: _Reader, place: str, kind: str, newest: int, name: str) -> Iterator[object]:
    header: dict[str, object] = {}

    def check_format() -> None:
        if (found := header.get("format")) != kind:
            hint = f"it says {found[:40]!r}" if isinstance(found, str) else "it has none"
            raise FormatError(f'{place} should have "format": "{kind}", but {hint}')

    if not reader.peek():
        raise FormatError(f"{place} is empty")
    if reader.peek() != "{":
        reader.value()
        check_format()
    for _ in reader.members("{", "}"):
        if reader.peek() != '"':
            raise reader.error("not valid JSON (Expecting a name in double quotes)")
        if (field := str(reader.value())) in header:
            raise reader.error(f"the file has {field[:40]!r} twice; keep one")
        if len(header) == _MAX_FIELDS:
            raise reader.error(f"the file has more than {_MAX_FIELDS} fields")
        reader.expect(":")
        if field == name and reader.peek() == "[":
            header[name] = []
            yield from (reader.value() for _ in reader.members("[", "]"))
        else:
            value = reader.value()
            header[field] = value if field in ("format", "version", name) else None
        if field == "format":
            check_format()
        if header.keys() >= {"format", "version"}:
            check_version(header, newest, place)
    if reader.peek():
        raise reader.error("not valid JSON (Extra data)")
    check_format()
    fields_of(header, {"version": int, name: list}, place, required=["version", name])


class _Reader(json.JSONDecoder):
    """Takes JSON text a value at a time, where `json.loads` would build all of it at once.

    A few bytes such as `{},` take 25 times as many as an object. So the parser is only ever shown
    a window of the text that can hold about `most_values` values.
    """

    def __init__(self, most_values: float) -> None:
        super().__init__(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
        self._most_values = most_values

    def decode(self, s: str, *_: object) -> _Reader:
        """Start on the text that `json.loads` has made of a file's bytes."""
        self._text, self._at = s, 0
        self._move_window()
        return self

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        if space := _SPACE.match(self._text, self._at):
            self._at = space.end()
        return self._text[self._at : self._at + 1]

    def expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self.error(f"not valid JSON (Expecting {mark!r})")
        self._at += 1

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stop at each member of a list or an object, for the caller to read it."""
        self.expect(opening)
        if self.peek() != closing:
            yield
        while self.peek() != closing:
            self.expect(",")
            yield
        self.expect(closing)

    def value(self) -> object:
        self.peek()
        if self._at + _CHUNK > self._start + len(self._window) < len(self._text):
            self._move_window()
        try:
            value, end = self.raw_decode(self._window, self._at - self._start)
        except json.JSONDecodeError as error:
            if self._start + len(self._window) < len(self._text):  # The window may have cut it.
                if self._start < self._at:
                    self._move_window()
                    return self.value()
                if error.pos + _CHUNK > len(self._window):
                    raise self.error(f"this holds more than {self._most_values:,} values") from None
            self._at = self._start + error.pos
            raise self.error(f"not valid JSON ({error.msg})") from None
        except ValueError as error:  # From a hook, or a number of thousands of digits.
            raise self.error(str(error)) from None
        except RecursionError:
            raise self.error(f"nested more than {MAX_DEPTH} levels deep") from None
        if _is_too_deep(value):
            raise self.error(f"nested more than {MAX_DEPTH} levels deep")
        self._at = self._start + end
        return value

    def error(self, message: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(message, self._text, self._at)

    def _move_window(self) -> None:
        end, values = self._at, 0
        while end < len(self._text) and values <= self._most_values:
            values += _count_values(self._text[end : end + _CHUNK])
            end += _CHUNK
        self._start, self._window = self._at, self._text[self._at : end]


def _count_values(text: str) -> int:
    """At least the number of values that `text` has inside lists and objects."""
    return sum(map(text.count, ",[{"))


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        twice = next(a for a, b in zip(names, [*found, None], strict=False) if a != b)
        raise ValueError(f"the object that begins {str(found)[:60]} has {twice!r} twice; keep one")
    return found


def _finite(word: str) -> float:
    if not math.isfinite(number := float(word)):
        raise ValueError(f"{word[:40]} is not a finite number")
    return number


def _is_too_deep(value: object) -> bool:
    """The parser takes more levels than the code that prints and compares its values could."""
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        if not (level := [v for values in inner for v in values if type(v) in (dict, list)]):
            return False
    return True


def write_document(path: Path, kind: str, version: int, name: str, items: Sequence[object]) -> None:
    """Write a readable file whose one list is `items`. A failure leaves the old file whole."""
    write_text(path, document_text(path, kind, version, name, items))


def document_text(path: Path, kind: str, version: int, name: str, items: Sequence[object]) -> str:
    text = _render({"format": kind, "version": version, name: list(items)}, depth=0) + "\n"
    if len(text) > MAX_BYTES:
        raise FormatError(
            f"{path} would be larger than the {MAX_BYTES >> 20} MiB that can be read back; "
            f"write fewer {name} to each file"
        )
    return text


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replace a file in one step, keeping its permissions and any link that leads to it."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        path.write_bytes(content)
        return
    check_writable(path)
    target = Path(os.path.realpath(path))
    try:
        with replacing(target) as draft:
            draft.write_bytes(content)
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


def _render(value: object, depth: int) -> str:
    """JSON with a line for each field of an item, and for each entry of such a field's list."""
    pad = "\n" + "  " * (depth + 1)
    if isinstance(value, dict) and value and depth < 3:
        lines = [f"{json.dumps(k)}: {_render(v, depth + 1)}" for k, v in value.items()]
        return "{" + pad + ("," + pad).join(lines) + pad[:-2] + "}"
    if isinstance(value, list) and value and depth < 4:
        return "[" + pad + ("," + pad).join(_render(v, depth + 1) for v in value) + pad[:-2] + "]"
    return json.dumps(value)


def write_results(path: Path, records: Iterable[Record]) -> None:
    write_text(path, results_text(path, records))


def results_text(path: Path, records: Iterable[Record]) -> str:
    items = [record.to_json() for record in sorted(records, key=lambda r: r.address.text)]
    for item in items:
        if _count_values(json.dumps(item)) > MAX_RECORD_VALUES:
            raise FormatError(
                f"a race of {item['kernel']} has {len(item['results']):,} configs, too many to be "
                f"read back from {path}; leave it out with a pattern, or tune it with max_trials="
            )
    return document_text(path, _RESULTS_FORMAT, _RESULTS_VERSION, "records", items)


def read_results(path: Path) -> list[Record]:
    """The records of an exported file. The first bad one ends the reading."""
    return parse_results(_content(path), str(path))


def parse_results(content: bytes, path: str) -> list[Record]:
    if content.startswith(ZIP_START):
        raise FormatError(f"{path} is not exported results; if it is a bundle, use NBTUNE_BUNDLE")
    kind = _RESULTS_FORMAT, _RESULTS_VERSION
    items = parse_document(content, path, *kind, "records", MAX_RECORD_VALUES)
    del content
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
