"""The records that bear on a call: in the results file, the bundle and the cache, in that order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._settings import Settings
from .._source.checksum import Versions
from .._store import bundle, files
from .._store.records import Record
from .._store.store import TROUBLE, Store, report_trouble
from .._tuning_state import TuningState


def _files(settings: Settings) -> Iterator[tuple[dict[str, Record], str]]:
    found = bundle.named(settings.bundle)  # First, so that damage is told of whatever hits.
    yield files.shipped(settings.results), f"the results file {settings.results}"
    if found:
        yield found.records, f"the bundle {settings.bundle}"


def shipped(state: TuningState) -> Iterator[tuple[Record, str]]:
    """The records that were shipped for this very call, each with the name of its file."""
    for records, place in _files(state.settings):
        if record := state.trusted(records.get(state.address.text)):
            yield record, place


def record_for(state: TuningState) -> Record:
    """The record that best tells how this call's configs compare. It may be empty."""
    exact = next((record for record, _ in shipped(state)), None) or state.stored()
    return exact or next(iter(outlived(state)), Record(state.address))


def records_of(state: TuningState) -> list[Record]:
    """Every record of a kernel by this name, one for each address."""
    name, root = state.address.kernel, state.settings.cache_dir
    found = [r for records, _ in _files(state.settings) for r in records.values()]
    try:
        found += Store(root).records(name)
    except TROUBLE as error:
        report_trouble(root, error)
    return [*{r.address.text: r for r in reversed(found) if r.address.kernel == name}.values()]


def has_source(state: TuningState, record: Record) -> bool:
    """Whether `record` is about this kernel as it is written now, under whichever tools."""
    is_same = record.address.checksum == state.address.checksum
    return is_same or (bool(record.source) and record.source == state.source)


def key_of(state: TuningState, record: Record) -> dict[str, Any]:
    """The key of `record`, less any part that only counts threads."""
    return {k: v for k, v in record.address.key.items() if k != state.thread_part}


def tools_of(state: TuningState, record: Record) -> dict[str, str]:
    """The versions that `record` was tuned under, and on how many threads."""
    team = record.address.key.get(state.thread_part or "")
    return record.tools | ({Versions.THREADS: str(team[0])} if team else {})


def outlived(state: TuningState) -> list[Record]:
    """The records that would be this call's but for the tools' versions or the count of threads.

    The one that differs least comes first.
    """
    own, address = state.current(None), state.address
    key, tools = key_of(state, own), tools_of(state, own)

    def distance(record: Record) -> tuple[float, ...]:
        theirs = tools_of(state, record)
        threads = [each.get(Versions.THREADS, "") for each in (theirs, tools)]
        apart = abs(int(threads[0]) - int(threads[1])) if all(map(str.isdecimal, threads)) else 0
        return apart, len(theirs.items() ^ tools.items()), -record.tuned_at

    found = [
        state.trusted(record) or record
        for record in records_of(state)
        if has_source(state, record) and record.address.text != address.text
        if (record.address.device, record.address.types) == (address.device, address.types)
        if key_of(state, record) == key
    ]
    return sorted(found, key=distance)
