"""A race as a table, for the terminal and for notebooks."""

from __future__ import annotations

import html
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ._config import spelled
from ._store.records import Record

if TYPE_CHECKING:
    from rich.table import Table

Row = dict[str, str]
_MOST_SKIPPED = 3  # More configs than this that were never tried share one row.
_RACE_COLUMNS = ("config", "time", "spread", "GFLOP/s", "GB/s", "note")
_TEXT_COLUMNS = ("config", "note", "kernel", "key", "device", "done")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that no name can steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def duration(ms: float) -> str:
    if ms >= 999.5:
        return f"{ms / 1e3:.3g} s"
    return f"{ms:.3g} ms" if ms >= 0.9995 else f"{ms * 1e3:.3g} us"


def rate(amount: float | None, ms: float | None) -> str:
    """GFLOP/s from operations, or GB/s from bytes."""
    if not amount or not ms:
        return ""
    value = amount / ms / 1e6
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def copy_share(record: Record, ms: float | None) -> float | None:
    """The bandwidth of a run that takes `ms` over that of a copy, if the race has measured one."""
    copy = next((r.facts["copy_gb_s"] for r in record.results if "copy_gb_s" in r.facts), None)
    if not (record.nbytes and ms and isinstance(copy, int | float) and 0 < copy < 1e300):
        return None
    return record.nbytes / ms / 1e6 / copy


def race_title(record: Record) -> str:
    address = record.address
    return " ".join(filter(None, (address.kernel, spelled(address.key), "on", address.device)))


def race_rows(record: Record) -> list[Row]:
    """One row of text for each config, the fastest first. Empty columns are left out."""
    rows, winner = [], record.winner
    skipped = [result for result in record.results if not result.is_trial]
    if len(skipped) <= _MOST_SKIPPED:
        skipped = []
    for result in record.results:
        if skipped and not result.is_trial:
            continue
        ms, note = result.time_ms, ""
        if result.error is not None:
            note = f"{result.stage}: {' '.join(result.error.split())}"
        elif result.removed:
            note = "no longer a config"
        elif result is winner:
            note = f"winner, {record.gain:.2f}x the median config"
            if share := copy_share(record, ms):
                note += f", {percent(share)} of a copy's bandwidth"
        rows.append(
            {
                "config": result.label,
                "time": "" if ms is None else duration(ms),
                "spread": f"{result.spread_ms / ms:.0%}" if ms and result.spread_ms else "",
                "GFLOP/s": rate(record.flops, ms),
                "GB/s": rate(record.nbytes, ms),
                "note": note,
            }
        )
    if skipped:
        stages = " or ".join(sorted({f"`{result.stage}`" for result in skipped}))
        last = {"config": f"{len(skipped)} more", "note": f"not tried: {stages}"}
        rows.append(dict.fromkeys(_RACE_COLUMNS, "") | last)
    used = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return [{name: row[name] for name in used} for row in rows]


def rich_table(rows: Sequence[Row]) -> Table:
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, header_style="bold")
    for name in rows[0] if rows else ():
        is_text = name in _TEXT_COLUMNS
        table.add_column(
            name, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row.values()))
    return table


def advice_lines(advice: Sequence[str]) -> list[str]:
    return [f"advice: {sentence}" for sentence in advice]


def as_text(lines: Sequence[str], rows: Sequence[Row], advice: Sequence[str] = ()) -> str:
    """Some lines, a table and advice, with no colour and no wrapping."""
    from rich.console import Console

    file = io.StringIO()
    Console(file=file, width=10_000, color_system=None, force_jupyter=False).print(rich_table(rows))
    table = [line.rstrip() for line in file.getvalue().splitlines() if line.strip()]
    return "\n".join([*map(printable, lines), *table, *advice_lines(advice)]).rstrip()


def as_html(lines: Sequence[str], rows: Sequence[Row], advice: Sequence[str] = ()) -> str:
    def cells(tag: str, row: Row) -> str:
        sides = ("left" if name in _TEXT_COLUMNS else "right" for name in row)
        return "".join(
            f'<{tag} style="text-align: {side}">{html.escape(printable(cell))}</{tag}>'
            for side, cell in zip(sides, row.values(), strict=True)
        )

    head = cells("th", {name: name for name in rows[0]}) if rows else ""
    body = "".join(f"<tr>{cells('td', row)}</tr>" for row in rows)
    text = "<br>".join(html.escape(printable(line)) for line in lines)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    after = "".join(f"<p>{html.escape(line)}</p>" for line in advice_lines(advice))
    return f"<p>{text}</p>{table}{after}"
