"""A bundle: winners with their compiled code, in one zip file that a program only ever reads."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

from .._settings import Settings
from . import files
from .records import FormatError, NewerFormat, Record, latest
from .uses import Use

_FORMAT, _VERSION = "nbtune bundle", 1
_INDEX, _RESULTS = "bundle.json", "results.json"


class Bundle:
    """The content of a bundle, all of which has been checked.

    The file is read at once, so replacing it does not disturb a running program.
    """

    def __init__(self, path: Path) -> None:
        import zipfile  # It takes 8 ms, which a program without a bundle is spared.

        self.path, content = path, path.read_bytes()
        self.failures: dict[str, str] = {}  # Why code that fits could not be loaded, by digest.
        if not content.startswith(files.ZIP_START):
            raise FormatError(f"{path} is not a bundle: {_what_else(content)}")
        try:
            self._archive = archive = zipfile.ZipFile(io.BytesIO(content))
            index = files.parse_document(archive.read(_INDEX), _INDEX, _FORMAT, _VERSION, "code")
            self.uses = [Use.from_json(item, f"code[{i}]") for i, item in enumerate(index)]
            self.records = latest(files.parse_results(archive.read(_RESULTS), _RESULTS))
            self._digests = {use.digest for use in self.uses if use.digest}
            for digest in self._digests:
                self.code(digest)  # Reading compares its checksum.
        except NewerFormat as error:
            raise NewerFormat(f"{path}: {error}") from None
        except Exception as error:  # zipfile and zlib have a dozen kinds.
            is_cut = str(error) == "File is not a zip file"
            problem = "its end is missing" if is_cut else str(error).strip('"')
            raise FormatError(
                f"the bundle {path} is damaged ({problem}); copy it again, or write it again "
                f"with `nbtune bundle`"
            ) from None

    def code(self, digest: str) -> bytes | None:
        """The pickle of the code with this digest, if it is here."""
        return self._archive.read(_member(digest)) if digest in self._digests else None


def _member(digest: str) -> str:
    return f"code/{digest}.bin"


def _what_else(content: bytes) -> str:
    if content.startswith(b"version https://git-lfs"):
        return "it is a pointer of Git LFS; run `git lfs pull`"
    if b"nbtune results" in content[:200]:
        return "it is from `nbtune export`, so name it in NBTUNE_RESULTS"
    return f"it is {'not a zip file' if content else 'empty'}; write one with `nbtune bundle`"


def named(path: Path | None) -> Bundle | None:
    """The bundle that the `bundle` setting names."""
    if path is None:
        return None
    try:
        status = path.stat()
        return _opened(path, status.st_mtime_ns, status.st_size, status.st_ino)
    except OSError as error:
        message = f"{error.strerror}; NBTUNE_BUNDLE must name a file from `nbtune bundle`"
        raise type(error)(error.errno, message, str(path)) from None


@functools.lru_cache(maxsize=2)
def _opened(path: Path, *_version: int) -> Bundle:
    return Bundle(path)


def shipped_records(settings: Settings) -> dict[str, Record]:
    """The records that calls find before the cache's, by address."""
    found = named(settings.bundle)
    return (found.records if found else {}) | files.shipped(settings.results)


def read_records(path: Path) -> list[Record]:
    """The records of a bundle or of an exported file."""
    if path.is_file():  # A pipe can be read only once.
        with open(path, "rb") as file:
            if file.read(len(files.ZIP_START)) == files.ZIP_START:
                return list(Bundle(path).records.values())
    return files.read_results(path)


def write(
    path: Path, records: Iterable[Record], uses: Iterable[Use], code: Mapping[str, bytes]
) -> None:
    """The same content gives the same bytes. A failure leaves the old file whole."""
    import zipfile

    items = sorted((use.to_json() for use in uses), key=str)
    members = {
        _INDEX: files.document_text(path, _FORMAT, _VERSION, "code", items).encode(),
        _RESULTS: files.results_text(path, records).encode(),
        **{_member(digest): code[digest] for digest in sorted(code)},
    }
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    files.write_bytes(path, buffer.getvalue())
