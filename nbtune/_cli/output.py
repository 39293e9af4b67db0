"""What the commands print. Every name passes through `printable` on its way out."""

from __future__ import annotations

import datetime
import json
import sys
from collections.abc import Collection, Sequence

from .._tables import Row, printable, rich_table


class Mistake(Exception):
    """Something that the user can put right. The message says how."""


def say(text: str = "") -> None:
    print(printable(text))


def complain(text: str) -> None:
    print("nbtune:", "\n  ".join(map(printable, text.split("\n"))), file=sys.stderr)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def when(timestamp: float) -> str:
    try:
        return f"{datetime.datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M}"
    except (OverflowError, OSError, ValueError):
        return "?"


def print_json(value: object) -> None:
    """Print JSON, with a line for each item of a list."""
    if isinstance(value, list) and value:
        print("[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n]")
    else:
        print(json.dumps(value))


def print_table(rows: Sequence[Row], text_columns: Collection[str] = ()) -> None:
    """On a terminal, a table that fits its width. Elsewhere, exactly one line for each row."""
    if not rows:
        return
    if sys.stdout and sys.stdout.isatty():
        from rich.console import Console

        table = rich_table(rows)
        for column in table.columns:
            if column.header in text_columns:
                column.justify, column.no_wrap = "left", False
        Console().print(table)
        return
    # rich takes a millisecond for each row, and a cache may hold a hundred thousand.
    lines = [list(rows[0]), *([printable(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
