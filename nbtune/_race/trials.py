"""A batch of trials: some entries are compiled, run on copies, checked and timed side by side."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from .._advice.facts import with_facts
from .._backends import Compiled, Device
from .._backends.binding import noting
from .._backends.regions import NoRoom
from .._call import Call
from .._candidates import Entry
from .._errors import Illegal, TuningError
from .._settings import current_settings
from .._spec import KernelSpec
from .._store import locks
from .._store.records import Record, Result
from .._tables import printable
from .._tuning_state import TuningState, Work, failure
from .ahead import building
from .check import Verifier, tolerances
from .runs import TrialRunner, is_out_of_memory, is_refusal, users_timer
from .sampler import MOST_ROUNDS, WARM_UP_MS, WARM_UP_RUNS, Sampler
from .scratch import ScratchCall
from .vetting import vet

T = TypeVar("T")
Watch = Callable[[Entry | None], None]

_DEVICE_PATIENCE_S = 10.0
_LAUNCHER_PATIENCE_S = 1.0  # A launcher may be waiting for the very thread that waits for it.
_MOST_RECALLED = 32
_PROGRESS_DELAY_S = 1.0
_terminal = threading.Lock()  # One bar at a time, however races nest or overlap.


class DeviceFault(TuningError):
    """A config left the device unusable for this process."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"{self.result.label} {self.result.error}"


class TrialBatch:
    """Gives each entry a result, with times relative to the fastest of this batch.

    `watch` is told which entry is about to run, and None after it, so that someone can tell what
    crashed. An error that is no refusal reaches the caller, unless the batch is `lenient`.
    """

    def __init__(
        self,
        spec: KernelSpec,
        call: Call,
        device: Device,
        watch: Watch,
        lenient: bool = False,
    ) -> None:
        self._spec, self._options = spec, spec.options
        self._call, self._device, self._watch, self._lenient = call, device, watch, lenient
        self._failed: dict[Entry, Result] = {}
        self._progress, self._ran_out = _Progress(spec.name), False

    def run(self, votes: Mapping[Entry, int]) -> list[Result]:
        """Try the entries in `votes`. One that was checked before stands for several configs."""
        with self._progress:
            builds = self._build(list(votes))
            if not builds:
                return self.failures
            root, name = current_settings().cache_dir, self._device.identity
            with locks.hold(root, name, _DEVICE_PATIENCE_S) as lock:
                if not all(entry.candidate.target.is_compiled for entry in builds):
                    lock.hurry_threads(_LAUNCHER_PATIENCE_S)
                timed = self._check_and_time(builds, votes)
        return [*timed, *self.failures]

    def build(self, entries: Sequence[Entry]) -> None:
        """Only compile the entries, and see whether the device accepts them."""
        with self._progress:
            self._build(entries)

    def _build(self, entries: Sequence[Entry]) -> dict[Entry, Compiled]:
        builds = {}
        with building(entries, self._call):
            for done, entry in enumerate(entries):
                self._progress.show("compiling", done / len(entries))
                build = functools.partial(entry.build, self._call)
                if built := self._attempt(entry, build, "build"):
                    builds[entry] = built
        for entry in builds:  # A second loop, so that linking overlaps compiling.
            self._attempt(entry, functools.partial(entry.prepare, self._call), "build")
        return {entry: builds[entry] for entry in self._standing(builds)}

    @property
    def failures(self) -> list[Result]:
        return list(self._failed.values())

    def _standing(self, entries: Iterable[Entry]) -> list[Entry]:
        return [entry for entry in entries if entry not in self._failed]

    def _attempt(self, entry: Entry, action: Callable[[], T], stage: str = "run") -> T | None:
        self._watch(entry if stage == "run" or self._lenient else None)
        try:
            return action()
        except Exception as error:
            if isinstance(error, DeviceFault | NoRoom):
                raise
            if stage == "run" and self._device.is_faulted():
                reason = f"faulted the device ({error})"
                raise DeviceFault(failure(entry, "crash", reason, crashes=2)) from error
            self._ran_out |= is_out_of_memory(error)
            if is_refusal(error):
                stage = "when" if isinstance(error, Illegal) else "refused"
            elif not self._lenient:
                error.add_note(f"while tuning {self._spec.name}: {entry.result.label}")
                raise
            self._failed[entry] = failure(entry, stage, error)
            return None
        finally:
            self._watch(None)

    def _check_and_time(
        self, builds: dict[Entry, Compiled], votes: Mapping[Entry, int]
    ) -> list[Result]:
        options, names = self._options, self._spec.typed
        read, written = _access(builds, names)
        compared = written if options.outputs is None else set(options.outputs)
        protected = {*compared, *(options.restore_value or ())}
        for entry, compiled in builds.items():
            own = entry.candidate.options
            protected.update(own.reset_to_zero or (), own.restore_value or ())
            protected.update(compiled.access.stores if compiled.access else ())
            if options.outputs is None and (own.pre_hook or own.post_hook):
                protected.update(names)
        self._device.synchronize()  # An earlier fault of the caller's is not a config's.
        outputs = () if options.reference else noting.written  # It takes arguments as they are.
        with ScratchCall(self._call, names, protected, outputs) as scratch:
            if all(entry.candidate.target.needs_gpu for entry in builds):
                scratch.stage()
            runner = TrialRunner(scratch, self._device)
            self._first_runs({entry: votes[entry] for entry in builds}, runner, compared, read)
            timed = self._time(self._standing(builds), runner)
            if not timed and self._ran_out and scratch.holds_memory:
                raise NoRoom("the configs run out of memory beside the copies")
            return timed

    def _first_runs(
        self,
        votes: dict[Entry, int],
        runner: TrialRunner,
        compared: set[str],
        read: set[str] | None,
    ) -> None:
        """Run each entry, which loads its code, and check what it computes."""
        options, places = self._options, {entry: n for n, entry in enumerate(votes)}

        def attempt(entry: Entry, action: Callable[[], T]) -> T | None:
            self._progress.show("checking", places[entry] / len(places))
            return self._attempt(entry, action)

        is_on = options.check is not False and math.inf not in tolerances(options, self._call)
        if is_on and (options.reference or len(votes) > 1):
            verifier = Verifier(self._spec, self._call, runner, attempt, compared, read)
            for entry, reason in verifier.losers(votes).items():
                self._failed[entry] = failure(entry, "check", reason)
        elif not options.do_bench:
            for entry in votes:
                attempt(entry, functools.partial(runner.run, entry))

    def _time(self, entries: list[Entry], runner: TrialRunner) -> list[Result]:
        if not entries:
            return []
        do_bench = self._options.do_bench and users_timer(self._options.do_bench)
        sampler = Sampler(len(entries), 1 if do_bench else MOST_ROUNDS)
        own_timer = self._device.timer(runner.scratch.size)
        with contextlib.nullcontext(do_bench) if do_bench else own_timer as timer:

            def sample(entry: Entry) -> float | None:
                return self._attempt(entry, functools.partial(runner.time, entry, timer))

            if not do_bench and len(entries) > 1:
                _warm_up(functools.partial(sample, entries[0]))
            for index in sampler:
                self._progress.show("timing", sampler.progress)
                began = time.perf_counter()
                if entries[index] in self._failed or (ms := sample(entries[index])) is None:
                    sampler.drop(index)
                else:
                    # Resetting and flushing are not the config's time, but the caller waits.
                    sampler.add(index, ms, (time.perf_counter() - began) * 1e3 / 4)
        return [
            dataclasses.replace(
                entries[i].result, **standing._asdict(), resources=runner.resources(entries[i])
            )
            for i, standing in sampler.standings().items()
        ]


def run_batch(
    state: TuningState,
    record: Record,
    batch: Sequence[Entry],
    watch: Watch,
    lenient: bool = False,
) -> tuple[list[Result], Work]:
    """Race `batch` against the record's leader. Returns the results, and the work of one run."""
    earlier = (state.spec.find(r) for r in record.results if r.stage == "check")
    outvoted = [entry for entry in earlier if entry and state.is_legal(entry)]
    barred = vet(state, [*batch, *state.ranking(record), *outvoted])
    leader, declined = state.prepare_leader(record), state.call.declined or {}

    def attempt(entries: list[Entry]) -> tuple[list[Result], Work]:
        unfit = {e for e in entries if e.candidate.is_unproven and e.result.id in declined}
        left_out = [failure(e, "refused", declined[e.result.id]) for e in entries if e in unfit]
        entries = [*filter(None, [leader]), *(entry for entry in entries if entry not in unfit)]
        call = state.call_for(entries)
        votes = {entry: len(record.timed) if entry is leader else 1 for entry in entries}
        trials = TrialBatch(state.spec, call, state.device, watch, lenient)
        results, work = trials.run(votes), state.work(call)
        failures = {result.id: result for result in (*left_out, *barred)}
        return [*with_facts(state, call, results, work.nbytes), *failures.values()], work

    results, work = attempt(list(batch))
    is_disputed = not state.options.reference and any(r.stage == "check" for r in results)
    if leader and outvoted and is_disputed:  # Those may have a majority now.
        return attempt([*batch, *outvoted[:_MOST_RECALLED]])
    return results, work


def _warm_up(sample: Callable[[], float | None]) -> None:
    """Keep the device busy for a moment, so that its clocks are up."""
    began = time.perf_counter()
    for _ in range(WARM_UP_RUNS):
        if sample() is None or (time.perf_counter() - began) * 1e3 > WARM_UP_MS:
            return


def _access(
    builds: dict[Entry, Compiled], names: Sequence[str]
) -> tuple[set[str] | None, set[str]]:
    """The arguments that any entry may read, or None if there is no telling, and may write."""
    read: set[str] = set()
    written: set[str] = set()
    for entry, compiled in builds.items():
        own = entry.candidate.signature.parameters
        if compiled.access is None or (entry.candidate.caller and not {*names} <= own.keys()):
            return None, set(names)
        read |= compiled.access.reads
        written |= compiled.access.writes
    return read, written


class _Progress:
    """A progress bar for long races, on a terminal and nowhere else."""

    def __init__(self, name: str) -> None:
        self._name, self._began = printable(name), time.monotonic()
        self._bar: Any = None
        self._drawn = 0.0
        self._wanted = bool(getattr(sys.stderr, "isatty", bool)())

    def show(self, phase: str, share: float) -> None:
        locks.progress()
        if self._bar is None:
            if not self._wanted or time.monotonic() - self._began < _PROGRESS_DELAY_S:
                return
            if not _terminal.acquire(blocking=False):
                return
            self._start()
        self._bar.update(self._task, completed=share, description=f"Tuning {self._name}: {phase}")
        if time.monotonic() - self._drawn > 0.1:
            self._bar.refresh()
            self._drawn = time.monotonic()

    def _start(self) -> None:
        from rich import console, progress

        # Drawn only between samples: a thread that redraws would disturb them.
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=1)
        self._bar.start()

    def __enter__(self) -> _Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            _terminal.release()
            self._bar.stop()
