"""The commands on stored results: those that read, remove, export and import them."""

from __future__ import annotations

import collections
import math
import time
from argparse import Namespace
from collections.abc import Iterable

from .._advice.sentences import advice_on
from .._config import spelled
from .._settings import current_settings
from .._store import bundle, files
from .._store.records import ChecksumHistory, Record, in_reading_order, latest
from .._store.store import Store, matches
from .._tables import Row, advice_lines, duration, race_rows, race_title
from .output import Mistake, complain, count, print_json, print_table, say, when


class _Selection:
    """The records that calls would use, or those of `--from`, as far as they match the pattern."""

    def __init__(self, args: Namespace) -> None:
        self._pattern = args.pattern
        if args.source:
            self._place, self._shipped = args.source, {}
            found = latest(bundle.read_records(args.source))
        else:
            store = _cache()
            self._place, self._shipped = store.root, bundle.shipped_records(current_settings())
            found = latest(store.records()) | self._shipped
        self._all = list(found.values())
        self._history = ChecksumHistory(self._all)
        self.records = in_reading_order(_matching(self._all, args.pattern))

    def why_empty(self) -> str:
        if self.records:
            return "no race has a winner; `nbtune show '*'` says why"
        return _nothing_found(self._all, self._pattern, self._place)

    def required(self) -> list[Record]:
        if not self.records:
            raise Mistake(self.why_empty())
        return self.records

    def flags(self, record: Record) -> dict[str, bool]:
        shipped = bool(self._shipped) and record.address.text in self._shipped
        return {"superseded": self._history.is_superseded(record), "shipped": shipped}

    def notes(self, record: Record) -> list[str]:
        return [name for name, applies in self.flags(record).items() if applies]

    def summary(self, record: Record) -> dict[str, object]:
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
        print_json([selection.summary(record) | _details(record) for record in records])
        return
    for index, record in enumerate(records):
        if index:
            say()
        say(race_title(record))
        origin = f"checksum {record.address.checksum[:12]}, tuned {when(record.tuned_at)}"
        facts = [spelled(record.address.types), origin, *selection.notes(record)]
        say("; ".join(filter(None, facts)))
        print_table(race_rows(record))
        for line in advice_lines(advice_on(record)):
            say(line)
        if not record.results:
            say("No config has been tried yet.")


def _details(record: Record) -> dict[str, object]:
    return {"results": [*map(vars, record.results)], "advice": advice_on(record)}


def report(args: Namespace) -> None:
    from .._report import page

    records = _Selection(args).required()
    files.write_text(args.output, page(records))
    if args.output.is_file():
        say(f"Wrote {count(len(records), 'race')} to {args.output}")


def path(args: Namespace) -> None:
    say(str(_cache().root))


def clear(args: Namespace) -> None:
    store = _cache()
    found = store.survey()
    code = store.compiled_code() if args.pattern is None else {}
    removed = store.clear(args.pattern, dry_run=args.dry_run)
    sizes = [status.st_size for status in code.values()]
    _tell(args, removed, sizes, repaired=found.trouble is not None, newer=len(found.newer))
    if args.json:
        return
    if found.records and not removed:
        say(f"Note: {_nothing_found(found.records, args.pattern, store.root)}")
    if found.trouble:
        say(f"{'Would repair' if args.dry_run else 'Repaired'} the database ({found.trouble})")
    if found.newer:
        say(f"Left alone: {count(len(found.newer), 'result')} from a later release of nbtune")


def prune(args: Namespace) -> None:
    store = _cache()
    records = list(store.records())
    history = ChecksumHistory(records)
    by_checksum = args.superseded or args.older_than is None
    cutoff = -math.inf if args.older_than is None else time.time() - args.older_than
    removed = [
        record
        for record in _matching(records, args.pattern)
        if record.tuned_at < cutoff or (by_checksum and history.is_superseded(record))
    ]
    # A file of code does not say whose it is, so a pattern cannot select it.
    code = store.compiled_code() if args.pattern is None else {}
    code = {file: status for file, status in code.items() if status.st_mtime < cutoff}
    if not args.dry_run:
        for file in code:
            file.unlink(missing_ok=True)
        if removed:
            store.remove(removed)
    _tell(args, removed, [status.st_size for status in code.values()])


def _tell(args: Namespace, records: list[Record], code_sizes: list[int], **more: object) -> None:
    kernels = dict(sorted(collections.Counter(r.address.kernel for r in records).items()))
    if args.json:
        code = {"code_files": len(code_sizes), "code_bytes": sum(code_sizes)}
        totals = {"dry_run": args.dry_run, "removed": len(records), "kernels": kernels}
        print_json(totals | code | more)
        return
    print_table([{"kernel": name, "results": f"{n:,}"} for name, n in kernels.items()])
    what = count(len(records), "result")
    if code_sizes:
        size = f"{math.ceil(sum(code_sizes) / 1024):,} KiB"
        what += f" and {count(len(code_sizes), 'file')} of compiled code ({size})"
    say(f"{'Would remove' if args.dry_run else 'Removed'} {what} from {_cache().root}")


_OUTCOMES = {
    "added": "added",
    "replaced": "replaced",
    "unchanged": "already here",
    "stale": "skipped as stale",
    "older": "skipped as older than the cache's",
}


def export(args: Namespace) -> None:
    store = _cache()
    stored = list(store.records())
    records = _matching(stored, args.pattern)
    if not records:  # The wrong cache folder must not empty a committed file.
        raise Mistake(f"nothing to export: {_nothing_found(stored, args.pattern, store.root)}")
    if args.skip_superseded:
        history = ChecksumHistory(stored)
        records = [record for record in records if not history.is_superseded(record)]
    files.write_results(args.file, records)
    if args.file.is_file():
        say(f"Exported {count(len(records), 'result')} to {args.file}")


def merge(args: Namespace) -> None:
    incoming = latest(files.read_results(args.file))
    store = _cache()
    stored = latest(store.records())
    history = ChecksumHistory(stored.values())
    outcomes = collections.defaultdict(list)
    for address, record in incoming.items():
        present = stored.get(address)
        if record == present:
            outcome = "unchanged"
        elif present and (present.tuned_at > record.tuned_at or not record.results):
            outcome = "older"
        elif history.is_stale(record) and not args.keep_stale:
            outcome = "stale"
        else:
            outcome = "replaced" if present else "added"
        outcomes[outcome].append(record)
    counts = {name: len(outcomes[name]) for name in _OUTCOMES}
    imported = store.put(*outcomes["added"], *outcomes["replaced"])
    # The store keeps a later release's record, which looked absent from here.
    counts["older"] += (refused := counts["added"] + counts["replaced"] - imported)
    counts["added"] -= refused
    if args.json:
        print_json(counts)
        return
    parts = [f"{n:,} {_OUTCOMES[name]}" for name, n in counts.items() if n or name == "stale"]
    say(f"Imported {imported:,} of {count(len(incoming), 'result')}: {', '.join(parts)}")
    if names := sorted({record.address.kernel for record in outcomes["stale"]}):
        say(
            f"Tuned here since, under another checksum (--keep-stale overrides): {', '.join(names)}"
        )


def _cache() -> Store:
    return Store(current_settings().cache_dir)


def _matching(records: Iterable[Record], pattern: str | None) -> list[Record]:
    return [r for r in records if pattern is None or matches(r.address.kernel, pattern)]


def _nothing_found(records: Iterable[Record], pattern: str | None, place: object) -> str:
    """Why a selection is empty, with the names that may have been meant."""
    import difflib

    names = sorted({record.address.kernel for record in records})
    if pattern is None or not names:
        return f"no results in {place}"
    near = [name for name in names if pattern.lower() in name.lower()]
    if near := near[:5] or difflib.get_close_matches(pattern, names):
        return f"no kernel matches {pattern!r}; did you mean {' or '.join(map(repr, near))}?"
    return f"no kernel matches {pattern!r}; `nbtune list` shows their names"
