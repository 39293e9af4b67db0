"""`clear` and `prune`."""

from __future__ import annotations

import collections
import math
import time
from argparse import Namespace

from .._store.records import ChecksumHistory, Record
from .output import count, print_json, print_table, say
from .selection import cache, matching, nothing_found


def clear(args: Namespace) -> None:
    store = cache()
    found = store.survey()
    code = store.compiled_code() if args.pattern is None else {}
    removed = store.clear(args.pattern, dry_run=args.dry_run)
    sizes = [status.st_size for status in code.values()]
    _tell(args, removed, sizes, repaired=found.trouble is not None, newer=len(found.newer))
    if args.json:
        return
    if found.records and not removed:
        say(f"Note: {nothing_found(found.records, args.pattern, store.root)}")
    if found.trouble:
        say(f"{'Would repair' if args.dry_run else 'Repaired'} the database ({found.trouble})")
    if found.newer:
        say(f"Left alone: {count(len(found.newer), 'result')} from a later release of nbtune")


def prune(args: Namespace) -> None:
    store = cache()
    records = list(store.records())
    history = ChecksumHistory(records)
    by_checksum = args.superseded or args.older_than is None
    cutoff = -math.inf if args.older_than is None else time.time() - args.older_than
    removed = [
        record
        for record in matching(records, args.pattern)
        if record.tuned_at < cutoff or (by_checksum and history.is_superseded(record))
    ]
    # A file of code does not say whose it is, so a pattern cannot select it.
    code = store.compiled_code() if args.pattern is None else {}
    code = {path: status for path, status in code.items() if status.st_mtime < cutoff}
    if not args.dry_run:
        for path in code:
            path.unlink(missing_ok=True)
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
    say(f"{'Would remove' if args.dry_run else 'Removed'} {what} from {cache().root}")
