"""Races as one self-contained web page."""

from __future__ import annotations

import base64
import hashlib
import importlib.resources
import json
import string
from collections.abc import Sequence

from .. import __version__
from .._store.records import Record
from .content import page_data


def page(records: Sequence[Record]) -> str:
    """The page's HTML. Users' names are only in its JSON, and the script sets them only as text."""
    folder = importlib.resources.files(__name__)
    frame, style, script = (
        (folder / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")
    )
    data = json.dumps(page_data(records), separators=(",", ":"), allow_nan=False)
    return string.Template(frame).substitute(
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}",
        version=__version__,
        style=style,
        script=script,
        data=data.replace("<", "\\u003c").replace(">", "\\u003e"),
    )


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
