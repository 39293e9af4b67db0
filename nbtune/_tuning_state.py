"""How far a kernel is tuned for one call: its stored record, and what is left to try."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ._backends import Compiled, Target, device_for
from ._backends.toolchain import file_of, toolchain_of
from ._blocks import BlockChoice
from ._call import Call, type_name
from ._candidates import Entry
from ._config import Bucket, bucketed, frozen, key_value, spelled
from ._errors import CheckWarning, TuningError, warn
from ._pickling import SCRIPT
from ._replayable import invocation, outermost
from ._settings import current_settings
from ._source.checksum import KernelChecksum, checksum
from ._source.extensions import LIBRARY
from ._source.naming import plain
from ._spec import KernelSpec
from ._store import code, locks, uses
from ._store.records import PER_CALL, Address, Record, Result
from ._store.store import load_record, save_record
from ._tables import as_text, race_rows, race_title

log = logging.getLogger("nbtune")

_STRENGTH = {"off": 0, "online": 1, "configs": 1, "reference": 2}
_KEY_PATIENCE_S = 120.0  # One compilation may show no sign of life for long.
_NAMED = 8


class Work(NamedTuple):
    """What one run does, as `flops=` and `nbytes=` say."""

    flops: float | None
    nbytes: float | None


def merge(record: Record, results: Sequence[Result], work: Work | None = None) -> Record:
    """`record` with the results of one more batch of trials, put on its scale.

    Every kind of race adds its results this way. `work` is that of the call that the batch ran on.
    """
    amounts = work._asdict() if work else {}
    return dataclasses.replace(record.with_batch(results), tuned_at=time.time(), **amounts)


def failure(entry: Entry, stage: str, reason: object, crashes: int = 0) -> Result:
    if isinstance(reason, BaseException) and not isinstance(reason, TuningError):
        reason = f"{type(reason).__name__}: {reason}"
    return entry.result.failed(stage, str(reason), crashes)


def note_use(owner: uses.Owner, kernel: str, target: Target, compiled: Compiled) -> None:
    """Tell `nbtune bundle` that `owner` needs this code."""
    if code.is_saved(settings := current_settings()):
        digest = None if compiled.not_stored else compiled.digest
        made = (toolchain_of(target), file_of(target)) if digest else ({}, {})
        uses.note(settings.cache_dir, uses.Use(owner, kernel, digest, compiled.not_stored, *made))


def _users_call() -> dict[str, str]:
    """The call of a replayable function that this thread is in, as `Record.caller`."""
    if (frame := outermost()) is None:
        return {}
    function, args, kwargs = invocation(frame)
    found = {"": function.__name__}
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    if given.keys() >= {"names", "arrays"}:  # That is how a fused function passes its own on.
        found, given = (
            {"": "the fused function"},
            dict(zip(given["names"], given["arrays"], strict=False)),
        )
    for name, value in given.items():
        if name not in ("stream", "out"):
            found |= _in_words(name, value)
    return found


def _in_words(name: str, value: object) -> dict[str, str]:
    if (shape := getattr(value, "shape", ())) and hasattr(value, "dtype"):
        return {name: f"{value.dtype}[{', '.join(map(str, shape))}]"}
    if isinstance(value, tuple | list) and any(hasattr(item, "shape") for item in value):
        parts = (_in_words(f"{name}[{i}]", item) for i, item in enumerate(value[:_NAMED]))
        return {place: text for part in parts for place, text in part.items()}
    items = value if isinstance(value, tuple) else [value]
    return {name: repr(value)} if all(isinstance(item, int | str) for item in items) else {}


class TuningState:
    """One call of a kernel, with the device that it runs on and the `address` of its record.

    It holds the call's arguments, so nothing should keep it.
    """

    def __init__(self, spec: KernelSpec, checksum: str, call: Call) -> None:
        self.spec, self.call, self.options = spec, call, spec.options
        self.settings = current_settings()
        self.device = device_for(call, [candidate.target for candidate in spec.candidates])
        self.address = Address(spec.name, checksum, self.device.name, self._types(), self._key())
        self.source, self.tools = "", dict[str, str]()
        if isinstance(checksum, KernelChecksum):
            self.source, self.tools = checksum.source, checksum.tools
        self.is_librarys = f"{spec.module}.".startswith(f"{LIBRARY}.")
        self._caller = _users_call() if self.is_librarys else {}

    @functools.cached_property
    def thread_part(self) -> str | None:
        """The part of the key that is the shape of the library's `team`: a row for each thread."""
        for index, part in enumerate((self.options.key or ()) if self.is_librarys else ()):
            if getattr(part, "__name__", part) in ("team", "_team"):
                return f"key{index}" if callable(part) else "team"
        return None

    def _types(self) -> dict[str, str]:
        operands = self.call.operands
        return {name: type_name(operands[name]) for name in self.spec.typed}

    def _key(self) -> dict[str, object]:
        call, operands, key = self.call, self.call.operands, {}
        for index, part in enumerate(self.options.key or ()):
            if isinstance(part, Bucket):
                key[f"bucket({part.name})"] = bucketed(key_value(operands[part.name]), part.name)
            elif callable(part):
                key[f"key{index}"] = key_value(part(call.arguments))
            else:
                key[part] = key_value(operands[part])
        key |= {name: frozen(call.arguments[name], name) for name in self.spec.constexprs}
        key |= self.spec.implied_key(call)
        return {name: plain(value) for name, value in key.items()}

    @functools.cached_property
    def blocks(self) -> BlockChoice:
        return BlockChoice(self.spec.name, self.spec.candidates, self.call)

    def is_legal(self, entry: Entry) -> bool:
        """Whether `when`, and a block that the caller gives, let `entry` run this call."""
        return self.blocks.suits(entry) and entry.is_legal(self.call)

    @property
    def title(self) -> str:
        return race_title(Record(self.address))

    @functools.cached_property
    def trial_call(self) -> Call:
        """The call that configs are tried on: the caller's, or what `inputs` makes of it."""
        if self.options.inputs is None:
            return self.call
        given = self.options.inputs(dict(self.call.arguments))
        if not isinstance(given, dict) or not given.keys() <= self.call.arguments.keys():
            found = list(given) if isinstance(given, dict) else type(given).__name__
            raise TypeError(
                f"inputs= of {self.spec.name} must return a dict of its arguments "
                f"({', '.join(self.call.arguments)}), not {found}"
            )
        return self.call.replacing(given)

    @property
    def check(self) -> str:
        options = self.options
        if self.settings.mode == "online" and options.check is not False:
            return "online"
        return "off" if options.check is False else "reference" if options.reference else "configs"

    @functools.cached_property
    def _failure_options(self) -> str:
        """A digest of the options that can make a config fail, a dash, and one of the launch."""
        at = self.call.geometry
        launch = (callable(part) or key_value(part) for part in (at.grid, at.sharedmem, at.tasks))
        return f"{self.spec.options_digest}-{checksum(tuple(launch))[:8]}"

    def stored(self) -> Record | None:
        """The record in the cache."""
        return self.trusted(load_record(self.settings, self.address))

    def trusted(self, record: Record | None) -> Record | None:
        """`record` without the verdicts of configs that ran with a block that is not theirs."""
        if record is None or not self.call.geometry.fixed_block:
            return record
        entries = filter(None, map(self.spec.find, record.timed))
        if not (unfit := {entry.result.id for entry in entries if not self.blocks.suits(entry)}):
            return record
        results = (r for r in record.results if r.id not in unfit and r.stage != "check")
        return dataclasses.replace(record, results=()).with_results(results)

    def save(self, record: Record) -> None:
        save_record(self.settings, record)

    @contextlib.contextmanager
    def locked(self) -> Iterator[locks.Lock]:
        with locks.hold(self.settings.cache_dir, self.address.text, _KEY_PATIENCE_S) as lock:
            yield lock

    def current(self, record: Record | None) -> Record:
        """What still holds of `record` under today's configs and options, ready to be added to."""
        if record is None or _STRENGTH.get(record.check, 0) < _STRENGTH[self.check]:
            crashes = [r for r in record.results if r.crashes] if record else []
            record = Record(self.address, tuple(crashes), check=self.check)
        results = record.results
        if record.options[:16] != self._failure_options[:16]:
            results = tuple(r for r in results if r.error is None or r.crashes)
        elif record.options != self._failure_options:
            results = tuple(r for r in results if r.stage != "check")
        results = tuple(
            r
            if r.removed == (gone := self.spec.find(r) is None)
            else dataclasses.replace(r, removed=gone)
            for r in results
        )
        module = (self.spec.module or "").removeprefix("nbtune.")  # Stored as `kernels...`.
        module = "__main__" if module in (SCRIPT, "__mp_main__") else module
        options = self._failure_options
        return dataclasses.replace(
            record,
            results=results,
            module=module,
            options=options,
            source=self.source,
            tools=self.tools,
            caller=record.caller or self._caller,
        )

    def ranking(self, record: Record | None) -> list[Entry]:
        """The entries that `record` has a time for, the fastest first."""
        timed = (r for r in record.results if r.time_ms is not None) if record else ()
        return [*filter(self.blocks.suits, filter(None, map(self.spec.find, timed)))]

    def prepare_leader(self, record: Record) -> Entry | None:
        """The fastest entry that can run this call. Finding that out compiles and loads it."""
        for entry in self.ranking(record):
            with contextlib.suppress(TuningError):
                entry.prepare(self.call)
                return entry
        return None

    def note_code(self, entry: Entry) -> uses.Owner:
        """Tell `nbtune bundle` of the code that `entry` needs if it wins, before any call has."""
        owner = uses.Owner(self.address.text, entry.result.id)
        with contextlib.suppress(TuningError):
            note_use(owner, self.spec.name, entry.candidate.target, entry.build(self.call))
        return owner

    def settled(self, record: Record, has_leader: bool) -> set[str]:
        """The ids of the configs that need no trial. With no leader, failures get another."""
        if has_leader:
            return {result.id for result in record.results}
        if record.timed:
            return {r.id for r in record.results if r.is_trial and r.stage not in PER_CALL}
        crashed = {result.id for result in record.results if result.crashes}
        others = (entry for entry in self.spec.entries() if entry.result.id not in crashed)
        # If every config has crashed, the arguments were at fault.
        return crashed if any(map(self.is_legal, others)) else set()

    def screen(self, settled: set[str]) -> tuple[list[Entry], list[Result]]:
        """The entries to try, and the results of those that are ruled out without a trial."""
        wanted: list[Entry] = []
        ruled_out: list[Result] = []
        for candidate in self.spec.candidates:
            entries = list(candidate.entries_for(self.call))
            if all(entry.result.id in settled for entry in entries):
                continue
            legal = [entry for entry in entries if self.is_legal(entry)]
            kept = {entry.result.id for entry in candidate.pruned(legal, self.call)}
            allowed = set(legal)
            for entry in (entry for entry in entries if entry.result.id not in settled):
                if entry.result.id in kept:
                    wanted.append(entry)
                elif entry in allowed:
                    ruled_out.append(failure(entry, "pruned", "prune_configs_by left it out"))
                else:
                    ruled_out.append(failure(entry, "when", "not legal for these arguments"))
        return wanted, ruled_out

    def call_for(self, entries: Iterable[Entry]) -> Call:
        """The call to try `entries` on: `trial_call`, unless `when` rules one out for it."""
        call = self.trial_call
        return call if all(entry.is_legal(call) for entry in entries) else self.call

    def work(self, call: Call) -> Work:
        return Work(self._amount("flops", call), self._amount("nbytes", call))

    def _amount(self, name: str, call: Call) -> float | None:
        function = getattr(self.options, name)
        amount = function and float(function(dict(call.arguments)))
        return amount if amount and 0 < amount < 1e300 else None

    def announce(self, record: Record, results: Sequence[Result]) -> None:
        """Say how a race ended, and warn about the configs among `results` that were wrong."""
        if self.settings.verbose:
            print(as_text([f"nbtune: {self.title}"], race_rows(record)), file=sys.stderr)
        if (winner := record.winner) is None:
            return
        failed = sum(r.error is not None and r.is_trial for r in record.results)
        log.info(
            "%s: %s won of %d timed, %d failed", self.title, winner.label, len(record.timed), failed
        )
        if wrong := [result for result in results if result.stage == "check"]:
            basis = "the reference" if self.options.reference else f"{winner.label} and any like it"
            grid, advice = self.call.geometry.grid, ""
            if grid is not None and not callable(grid):
                advice = f"A grid of {grid} may not suit every config: make it a function of meta. "
            advice += (
                "If the outputs may differ, set rtol= and atol=, name the results in outputs= and "
                "all else that it writes in restore_value=, or pass check=False."
            )
            if self.is_librarys:
                advice = "The call runs one of the others. Please report this as a fault of nbtune."
            warn(
                f"{self.title}: these configs disagree with {basis}, and were left out:\n"
                f"{listed(wrong, _NAMED)}\n{advice}",
                CheckWarning,
            )

    def nothing_works(self, record: Record) -> TuningError:
        failures = [r for r in record.results if r.error is not None and not r.removed]
        types = spelled(self.address.types)
        return TuningError(f"no config works for {self.title} ({types}):\n{listed(failures, 200)}")


def listed(failures: Sequence[Result], most: int) -> str:
    lines = [f"  {result.label}: {result.error}" for result in failures[:most]]
    return "\n".join(lines + [f"  and {len(failures) - most} more"] * (len(failures) > most))
