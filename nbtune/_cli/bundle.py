"""`bundle`: gathers the winners and their code from the cache and from other bundles."""

from __future__ import annotations

import collections
import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._settings import current_settings
from .._store import bundle as bundles
from .._store import code, uses
from .._store.records import ChecksumHistory, Record, latest
from .._store.store import Store, matches
from .._store.uses import PROGRAM, Owner, Use
from .output import Mistake, complain, count, say

_NOT_CACHED = "its code is not in the cache; run the program once here, and bundle again"
_MOST_WARNINGS = 8


def bundle(args: Namespace) -> None:
    root, others = current_settings().cache_dir, [*map(bundles.Bundle, args.merge)]
    found = latest(
        [*(r for other in others for r in other.records.values()), *Store(root).records()]
    )
    history = ChecksumHistory(found.values())
    winners = {
        Owner(address, record.winner.id): record
        for address, record in found.items()
        if record.winner and matches(record.address.kernel, args.pattern or "*")
        if not (args.skip_superseded and history.is_superseded(record))
    }
    known = [use for owner in (PROGRAM, *winners) for use in uses.noted(root, owner.address)]
    known += [use for other in others for use in other.uses]
    wanted = [use for use in known if use.owner == PROGRAM or use.owner in winners]
    digests = {use.digest for use in wanted if use.digest}
    pickles = {d: pickle for d in digests if (pickle := _pickle(d, root, others))}
    if not winners and (args.pattern or not pickles):  # It must not empty a good bundle.
        which = f"no winner matches {args.pattern!r}" if args.pattern else "no winners"
        raise Mistake(f"nothing to bundle: {which} in {root}; `nbtune list` shows what is there")
    kept = {use[:3]: use for use in wanted if use.digest in pickles or _is_launcher(use)}
    bundles.write(args.file, winners.values(), kept.values(), pickles)

    gaps = sorted(set(_gaps(winners, wanted, {key[:2] for key in kept})))
    for kernel, reason in gaps[:_MOST_WARNINGS]:
        complain(f"warning: {kernel} will be compiled at each start: {reason}")
    if len(gaps) > _MOST_WARNINGS:
        complain(f"warning: and so will {len(gaps) - _MOST_WARNINGS} more")
    if args.file.is_file():
        size = math.ceil(args.file.stat().st_size / 1024)
        what = f"{count(len(winners), 'winner')} and {count(len(pickles), 'compiled kernel')}"
        say(f"Bundled {what} in {args.file} ({size:,} KiB)")
        devices = collections.Counter(record.address.device for record in winners.values())
        for device, number in sorted(devices.items()):
            say(f"  {number:,} for {device}")


def _pickle(digest: str, root: Path, others: Sequence[bundles.Bundle]) -> bytes | None:
    shipped = filter(None, (other.code(digest) for other in others))
    return next(shipped, None) or code.cached(root, digest)


def _is_launcher(use: Use) -> bool:
    return use.digest is None and use.not_stored is None


def _gaps(
    winners: dict[Owner, Record], wanted: Sequence[Use], covered: set[tuple[Owner, str]]
) -> Iterator[tuple[str, str]]:
    """Each kernel that the bundle needs and has no code for, with the reason."""
    reasons = {(owner, record.address.kernel): _NOT_CACHED for owner, record in winners.items()}
    reasons |= {(use.owner, use.kernel): use.not_stored or _NOT_CACHED for use in wanted}
    return ((place[1], reason) for place, reason in reasons.items() if place not in covered)
