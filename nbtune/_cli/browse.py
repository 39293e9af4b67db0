"""`list`, `show`, `report` and `path`: the commands that only read."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from .._config import spelled
from .._settings import current_settings
from .._store import files
from .._store.records import ChecksumHistory, Record, in_reading_order, latest
from .._tables import Row, duration, race_rows, race_title
from .output import Mistake, complain, count, print_json, print_table, say, when
from .selection import cache, matching, nothing_found


class _Selection:
    """The records that calls would use, or those of `--from`, as far as they match the pattern."""

    def __init__(self, args: Namespace) -> None:
        self._pattern = args.pattern
        if args.source:
            self._place, self._shipped = args.source, {}
            found = latest(files.read_results(args.source))
        else:
            store = cache()
            self._place, self._shipped = store.root, files.shipped(current_settings().results)
            found = latest(store.records()) | self._shipped
        self._all = list(found.values())
        self._history = ChecksumHistory(self._all)
        self.records = in_reading_order(matching(self._all, args.pattern))

    def why_empty(self) -> str:
        if self.records:
            return "no race has a winner; `nbtune show '*'` says why"
        return nothing_found(self._all, self._pattern, self._place)

    def required(self) -> list[Record]:
        if not self.records:
            raise Mistake(self.why_empty())
        return self.records

    def flags(self, record: Record) -> dict[str, bool]:
        shipped = bool(self._shipped) and record.address.text in self._shipped
        return {"superseded": self._history.is_superseded(record), "shipped": shipped}

    def notes(self, record: Record) -> list[str]:
        return [name for name, applies in self.flags(record).items() if applies]

    def summary(self, record: Record) -> dict[str, Any]:
        """The JSON object for one race. Where it has no winner, the winner's fields are null."""
        fields = ("config", "candidate", "time_ms", "spread_ms")
        winner = record.winner
        return {
            **record.address._asdict(),
            **{name: getattr(winner, name, None) for name in fields},
            "gain": record.gain if winner else None,
            **{name: getattr(record, name) for name in ("module", "tuned_at", "flops", "nbytes")},
            **self.flags(record),
        }

    def row(self, record: Record) -> Row:
        address, winner = record.address, record.timed[0]
        return {
            "kernel": address.kernel,
            "key": spelled(address.key),
            "types": spelled(address.types),
            "config": winner.label,
            "time": duration(winner.time_ms or 0.0),
            "gain": f"{record.gain:.2f}x",
            "device": address.device,
            "note": ", ".join(self.notes(record)),
        }


def list_winners(args: Namespace) -> None:
    selection = _Selection(args)
    won = [record for record in selection.records if record.winner]
    if args.json:
        print_json([selection.summary(record) for record in won])
        return
    if not won:
        complain(selection.why_empty())
        return
    rows = [selection.row(record) for record in won]
    hidden = {"note"} if not any(row["note"] for row in rows) else set()
    places = {(row["kernel"], row["key"], row["device"]) for row in rows}
    if len(places) == len({(r["kernel"], r["key"], r["device"], r["types"]) for r in rows}):
        hidden.add("types")  # They are long, and here they tell no two rows apart.
    rows = [{name: cell for name, cell in row.items() if name not in hidden} for row in rows]
    print_table(rows, text_columns=("types", "device"))


def show(args: Namespace) -> None:
    selection = _Selection(args)
    records = selection.required()
    if args.json:
        print_json([selection.summary(r) | {"results": [*map(vars, r.results)]} for r in records])
        return
    for index, record in enumerate(records):
        if index:
            say()
        say(race_title(record))
        origin = f"checksum {record.address.checksum[:12]}, tuned {when(record.tuned_at)}"
        facts = [spelled(record.address.types), origin, *selection.notes(record)]
        say("; ".join(filter(None, facts)))
        print_table(race_rows(record))
        if not record.results:
            say("No config has been tried yet.")


def report(args: Namespace) -> None:
    from .._report import page

    records = _Selection(args).required()
    files.write_text(args.output, page(records))
    if args.output.is_file():
        say(f"Wrote {count(len(records), 'race')} to {args.output}")


def path(args: Namespace) -> None:
    say(str(cache().root))
