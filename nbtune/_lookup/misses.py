"""Why a call has no stored winner, or its winner no code in the bundle, in the user's terms."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from .._backends.toolchain import GPU, changes, toolchain_here, toolchain_of
from .._candidates import Entry
from .._config import canonical
from .._store import bundle
from .._store.records import Record, nearest_first
from .._tuning_state import TuningState
from .stored import has_source, key_of, outlived, records_of, tools_of

_MOST_DIFFERENCES = 6


def why_missing(state: TuningState) -> str:
    """What sets this call apart from those that have been tuned."""
    address, own, records = state.address, state.current(None), records_of(state)
    exact = [record for record in records if record.address.text == address.text]
    for record in exact or outlived(state):
        if not state.ranking(record):
            return "none of today's configs has a time for this key"
        if not state.prepare_leader(record):
            return "no config that was timed for this key is legal for this call"
        if exact:
            return "new configs or a stricter check: the race is not finished"
        return f"other conditions: {change_since(state, record)}"
    key = key_of(state, own)
    same_key = [r for r in records if (r.address.types, key_of(state, r)) == (address.types, key)]
    here = [record for record in records if record.address.device == address.device]
    if same_key and not any(record in here for record in same_key):
        return f"other device: this key was tuned on {_devices(same_key)}"
    if records and not here:
        return f"other device: {address.kernel} was tuned only on {_devices(records)}"
    current = [record for record in here if has_source(state, record)]
    if here and (same_key or not current):
        edited = [record for record in same_key if record in here] or here
        return _changed_source(state, max(edited, key=lambda record: record.tuned_at))
    if not current:
        return f"new key: nothing is stored for {address.kernel} in {_places(state)}"
    nearest = nearest_first(current, address)[0]
    which = f"nearest of {len(current):,} keys" if len(current) > 1 else "one key"
    differences = _differences(state, own, nearest)[:_MOST_DIFFERENCES]
    return f"new key: against the {which} tuned on this device, {'; '.join(differences)}"


def _devices(records: list[Record]) -> str:
    return ", ".join(sorted({record.address.device for record in records}))


def _places(state: TuningState) -> str:
    settings = state.settings
    return " or ".join(
        map(str, filter(None, (settings.results, settings.bundle, settings.cache_dir)))
    )


def _changed_source(state: TuningState, record: Record) -> str:
    if not record.source:
        return (
            "changed source or compiler: it was tuned by a release of nbtune that did not record "
            "which versions it ran under"
        )
    if (python := record.tools.get("Python")) != (ours := state.tools.get("Python", python)):
        return f"other Python: it was tuned under {python}, and {ours} has other bytecode"
    if state.is_librarys:
        return "changed source: it was tuned with another release of nbtune.kernels"
    return (
        "changed source: the kernel, something that it calls or captures, or its jit options are "
        "not what was tuned"
    )


def change_since(state: TuningState, record: Record) -> str:
    """How today's tools differ from those that `record` was tuned under."""
    found = changes(tools_of(state, record), tools_of(state, state.current(None)), "tuned")
    return "; ".join(found) or "the tools of a kernel that it launches have changed"


def _differences(state: TuningState, own: Record, other: Record) -> list[str]:
    """The user's arguments that differ, or else the parts of the key, and then the tools."""
    found = []
    if own.caller and own.caller.get("") == other.caller.get(""):
        names = dict.fromkeys([*own.caller, *other.caller])
        found = [
            f"{own.caller['']}'s {name} is {new}, not {old}"
            for name in names
            if (new := own.caller.get(name, "left out"))
            != (old := other.caller.get(name, "left out"))
        ]
    found = found or list(_key_differences(state, own, other))
    return found + changes(tools_of(state, other), tools_of(state, own), "tuned") * bool(
        other.tools
    )


def _key_differences(state: TuningState, own: Record, other: Record) -> Iterator[str]:
    for name, kind in own.address.types.items():
        if kind != (tuned := other.address.types.get(name)):
            yield f"the type of {name} is {kind}, not {tuned}"
    ours, theirs = key_of(state, own), key_of(state, other)
    for name in ours | theirs:
        if name not in ours or name not in theirs:
            yield f"{_part(state, name)} is {'now' if name in ours else 'no longer'} in the key"
        elif canonical(ours[name]) != canonical(theirs[name]):
            yield f"{_part(state, name)} is {_shown(ours[name])}, not {_shown(theirs[name])}"


def _part(state: TuningState, name: str) -> str:
    """What a part of a stored key stands for."""
    if name == "[block]":
        return "the block that the caller gives"
    if name in state.call.arguments:
        return f"the shape of {name}" if getattr(state.call.arguments[name], "shape", ()) else name
    if found := re.fullmatch(r"bucket\((.*)\)", name):
        return f"{_part(state, found[1])}, rounded up,"
    if found := re.fullmatch(r"fold\((.*)\)", name):
        return f"{found[1]}, which is compiled in,"
    if name == "forall":
        return "the count that forall is given"
    if found := re.fullmatch(r"key(\d+)", name):
        return f"the value of key[{found[1]}]"
    return name


def _shown(value: Any) -> str:
    return f"({', '.join(map(_shown, value))})" if isinstance(value, list) else str(value)


def why_not_bundled(state: TuningState, entry: Entry) -> str | None:
    """Why the bundle, if there is one, does not give the code that `entry` runs."""
    if (found := bundle.named(state.settings.bundle)) is None:
        return None
    target, compiled, name = entry.candidate.target, entry.build(state.call), state.address.kernel
    if compiled.not_stored:
        return None  # That says why.
    if compiled.digest in found.failures:
        return f"its code could not be loaded ({found.failures[compiled.digest]})"
    if compiled.digest and found.code(compiled.digest):
        return None
    addresses = {state.address.text, *(record.address.text for record in outlived(state))}
    uses = [use for use in found.uses if use.digest and use.owner.address in addresses]
    if compiled.digest is None:  # A launcher, of which only the tools of its kernels can be told.
        misfits = [changes(u.toolchain, toolchain_here(GPU in u.toolchain), "built") for u in uses]
        least = min(misfits or [[]], key=len)
        return "; ".join(least) or None
    namesakes = uses or [use for use in found.uses if use.digest and use.kernel == name]
    if not namesakes:
        return f"it has no code for {name}"
    misfits = [changes(use.toolchain, toolchain_of(target), "built") for use in namesakes]
    if misfit := min(misfits, key=len):
        return "; ".join(misfit)
    if uses or state.address.text in found.records:
        return (
            "its code is for another config or other constants, or the source has changed: "
            "the kernel, or something that it reads"
        )
    is_same = any(has_source(state, record) for record in found.records.values())
    return "it has no winner for this key" if is_same else "its code is for another source"
