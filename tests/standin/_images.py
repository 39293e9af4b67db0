"""Finds the PTX behind a cubin.

Numba gives the driver machine code, which the stand-in cannot run. So each link's inputs are kept
on disk under the hash of its cubin, where any process that loads that cubin finds them.
"""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
import os
import tempfile
from pathlib import Path

from ._build import BUILD
from .ptx.parser import Unsupported

_FOLDER = BUILD / "links"


def _path(cubin: bytes) -> Path:
    return _FOLDER / f"{hashlib.sha256(cubin).hexdigest()[:32]}.json"


def _save(path: Path, record: dict) -> None:
    _FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=_FOLDER, delete=False) as file:
        json.dump(record, file)
    os.replace(file.name, path)


def _encoded(code: bytes | str) -> str:
    return base64.b64encode(Path(code).read_bytes() if isinstance(code, str) else code).decode()


def record_links(core) -> None:
    """Replace `cuda.core.Linker` with a subclass that keeps what it links."""

    class Linker(core.Linker):
        def __init__(self, *inputs, options=None):
            super().__init__(*inputs, options=options)
            self._inputs, self._given = inputs, options

        def link(self, target_type):
            linked = super().link(target_type)
            if target_type == "cubin" and not (path := _path(bytes(linked.code))).exists():
                inputs = [[str(each.code_type), _encoded(each.code)] for each in self._inputs]
                options = dataclasses.asdict(self._given) if self._given else {}
                _save(path, {"inputs": inputs, "options": options})
            return linked

    core.Linker = Linker


def link_ptx(ptx: bytes, arch: str) -> bytes:
    """The cubin that the real driver would compile from PTX."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    linker = Linker(ObjectCode.from_ptx(ptx), options=LinkerOptions(arch=arch))
    return bytes(linker.link("cubin").code)


def ptx_behind(cubin: bytes) -> list[str]:
    path = _path(cubin)
    if not path.exists():
        raise Unsupported("running a cubin that cuda.core.Linker did not make on the stand-in")
    record = json.loads(path.read_text())
    if "ptx" not in record:
        record = {"ptx": _to_ptx(record["inputs"], record["options"])}
        _save(path, record)
    return record["ptx"]


def _to_ptx(inputs: list[list[str]], options: dict) -> list[str]:
    """Inputs in machine code are left out, so a call into one is reported as unsupported."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    texts = [base64.b64decode(code) for kind, code in inputs if kind == "ptx"]
    lto = [
        ObjectCode.from_ltoir(base64.b64decode(code)) for kind, code in inputs if kind == "ltoir"
    ]
    if lto:
        linker = Linker(*lto, options=LinkerOptions(**options | {"ptx": True}))
        texts.insert(0, bytes(linker.link("ptx").code))
        linker.close()
    return [text.decode(errors="replace") for text in texts]
