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

_FOLDER = BUILD / "cubins"
_own_links: dict[str, str] = {}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _save(name: str, text: str) -> None:
    _FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=_FOLDER, delete=False) as file:
        file.write(text)
    os.replace(file.name, _FOLDER / name)


def _record(cubin: bytes, inputs: list[list[str]], options: dict) -> None:
    """Different PTX can give the same cubin. The latest link counts, this process's own first."""
    key, text = _digest(cubin), json.dumps({"inputs": inputs, "options": options})
    link = _own_links[key] = f"{_digest(cubin + text.encode())}.json"
    if not (_FOLDER / link).exists():
        _save(link, text)
    _save(key, link)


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
            if target_type == "cubin":
                inputs = [[str(each.code_type), _encoded(each.code)] for each in self._inputs]
                options = dataclasses.asdict(self._given) if self._given else {}
                _record(bytes(linked.code), inputs, options)
            return linked

    core.Linker = Linker


def link_ptx(ptx: bytes, arch: str) -> bytes:
    """The cubin that the real driver would compile from PTX."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    arch += "a" * (f".target {arch}a".encode() in ptx)
    linker = Linker(ObjectCode.from_ptx(ptx), options=LinkerOptions(arch=arch))
    return bytes(linker.link("cubin").code)


def ptx_behind(cubin: bytes) -> list[str]:
    key = _digest(cubin)
    if not (_FOLDER / key).exists():
        raise Unsupported("running a cubin that cuda.core.Linker did not make on the stand-in")
    link = _own_links.get(key) or (_FOLDER / key).read_text()
    record = json.loads((_FOLDER / link).read_text())
    if "ptx" not in record:
        record = {"ptx": _to_ptx(record["inputs"], record["options"])}
        _save(link, json.dumps(record))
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
