"""Tables of figures, as text and as JSON files. Needs only the standard library."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Tables = dict[str, list[Row]]

TARGETS, SKIPPED, FAILED = "Targets", "Skipped", "Failed"  # Tables that any benchmark may have.


def columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def cell(value: Any) -> str:
    if isinstance(value, dict):  # A `Timing`, as JSON.
        note = " with host time" * bool(value.get("has_host_time"))
        return f"{cell(float(value['median_ms']))} ms ±{value['spread']:.0%}{note}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


def as_text(tables: Tables) -> str:
    """Each table under its name, with text to the left and numbers to the right."""
    lines = []
    for title in sorted(tables, key=lambda title: title in (TARGETS, SKIPPED, FAILED)):
        rows, aligned = tables[title], []
        for name in columns(rows):
            cells = [name, *(cell(row.get(name)) for row in rows)]
            is_text = all(isinstance(row.get(name, ""), str) for row in rows)
            pad, width = str.ljust if is_text else str.rjust, max(map(len, cells))
            aligned.append([pad(each, width) for each in cells])
        lines += ["", title, *(f" {'  '.join(c)}".rstrip() for c in zip(*aligned, strict=True))]
    return "\n".join(lines)


def write(path: Path, content: str | dict[str, Any]) -> None:
    """Replace a file in one step, so that a reader or a kill never meets half of it."""
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    (draft := path.with_name(f"{path.name}.part")).write_text(text + "\n", encoding="utf-8")
    draft.replace(path)
