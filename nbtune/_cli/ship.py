"""`export` and `import`."""

from __future__ import annotations

import collections
from argparse import Namespace

from .._store import files
from .._store.records import ChecksumHistory, latest
from .output import Mistake, count, print_json, say
from .selection import cache, matching, nothing_found

_OUTCOMES = {
    "added": "added",
    "replaced": "replaced",
    "unchanged": "already here",
    "stale": "skipped as stale",
    "older": "skipped as older than the cache's",
}


def export(args: Namespace) -> None:
    store = cache()
    stored = list(store.records())
    records = matching(stored, args.pattern)
    if not records:  # The wrong cache folder must not empty a committed file.
        raise Mistake(f"nothing to export: {nothing_found(stored, args.pattern, store.root)}")
    if args.skip_superseded:
        history = ChecksumHistory(stored)
        records = [record for record in records if not history.is_superseded(record)]
    files.write_results(args.file, records)
    if args.file.is_file():
        say(f"Exported {count(len(records), 'result')} to {args.file}")


def merge(args: Namespace) -> None:
    incoming = latest(files.read_results(args.file))
    store = cache()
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
