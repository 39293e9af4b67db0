"""Jobs for another process, which makes a kernel's call again on made-up arrays."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import inspect
import itertools
import os
import pickle
import secrets
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from .._arrays import View, is_inexact
from .._backends import Launch
from .._backends.regions import fetch
from .._call import Geometry, Meta, leaves
from .._candidates import Entry
from .._config import canonical, spelled
from .._errors import Refused, TuningError
from .._gpu import current_device
from .._pickling import dumps
from .._plans import LaunchPlan, Memory
from .._processes import worker
from .._processes.outlines import Fill, make, on_gpu, outline, tamed
from .._replayable import invocation
from .._settings import current_settings, override
from .._source.naming import plain
from .._spec import KernelSpec
from .._store.records import Record
from .._store.uses import on_behalf_of
from .._tuning_state import TuningState

LEAST_TIMEOUT_S = 10.0
_MOST_TABULATED = 5000
_MOST_REPLAYED = 4  # Each holds its arrays.


class Listener(abc.ABC):
    """While it is `listening`, tuned calls run their first valid config, and it hears of each."""

    def __init__(self) -> None:
        self._memories: dict[int, Memory] = {}

    @abc.abstractmethod
    def heard(self, kernel: object, state: TuningState, entry: Entry) -> Callable[[], None]:
        """Called for a kernel's first call with a key. Returns what to call before each one."""

    def plan_for(
        self, kernel: object, state: TuningState, entries: Sequence[Entry], memory: Memory
    ) -> LaunchPlan:
        self._memories[id(memory)] = memory
        return _ListeningPlan(entries, self.heard(kernel, state, entries[-1]))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        try:
            with override(_recorder=self):
                yield
        finally:
            while self._memories:  # Their plans would keep alive all that was heard.
                self._memories.popitem()[1].forget()


class _ListeningPlan(LaunchPlan):
    is_settled = False

    def __init__(self, entries: Sequence[Entry], on_call: Callable[[], None]) -> None:
        super().__init__(entries, "recording: the first valid config")
        self._on_call = on_call

    def start(self, launch: Launch) -> Any:
        self._on_call()
        with on_behalf_of(None):  # This config may lose, so a bundle need not have its kernels.
            return super().start(launch)


class _Collector(Listener):
    def __init__(self) -> None:
        super().__init__()
        self.states: list[TuningState] = []

    def heard(self, kernel: object, state: TuningState, entry: Entry) -> Callable[[], None]:
        given, call = state.call.arguments, state.call
        if self.states and (arguments := tamed(given)) is not given:
            call = call.replacing(arguments)
        with override(_recorder=None):
            own = TuningState(state.spec, state.address.checksum, call)
        return lambda: self.states.append(own)


@dataclasses.dataclass(eq=False)
class Replay:
    """A call whose arrays are outlines.

    It is that of a replayable `function`, or else of a kernel itself: then `function` takes
    nothing and gives the kernel's spec and checksum, and there is a `geometry`. `on_cpu` is
    whether the program's settings kept the function off the GPU.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    geometry: Geometry | None = None
    on_cpu: bool = False
    id: str = dataclasses.field(default_factory=secrets.token_hex)

    @classmethod
    def of_function(cls, frame: FrameType) -> Replay:
        function, args, kwargs = invocation(frame)
        kwargs = {name: value for name, value in kwargs.items() if name != "stream"}
        args, kwargs = outline((args, kwargs))
        return cls(function, args, kwargs, on_cpu=current_settings().device == "cpu")

    @classmethod
    def of_kernel(
        cls, describe: Callable[[], tuple[KernelSpec, str]], state: TuningState, entry: Entry
    ) -> Replay:
        """`entry` is one that can run the call. Integers that it reads keep their values."""
        spec, arguments = state.spec, dict(state.call.arguments)
        read = {id(leaf) for name in _read_by(entry, state) for leaf in leaves(arguments[name])}

        def fill(array: object, view: View) -> Fill:
            parts = [field[0].base for field in (view.dtype.fields or {}).values()]
            if all(map(is_inexact, parts or [view.dtype])):
                return "random"
            return "real" if id(array) in read and any(fetch(view).tobytes()) else "zeros"

        if spec.takes_stream:
            default = spec.signature.parameters["stream"].default
            arguments["stream"] = 0 if default is inspect.Parameter.empty else default
        bound = inspect.BoundArguments(spec.signature, outline(arguments, fill))
        parts = state.call.geometry._replace(stream=None)
        geometry = Geometry(*(_tabulated(p, state) if callable(p) else p for p in parts))
        return cls(describe, bound.args, bound.kwargs, geometry)

    def states(self, checksum: str | None) -> list[TuningState]:
        """Make the call again, and return a state for each tuned call that it makes."""
        args, kwargs = make((self.args, self.kwargs))
        if self.geometry is not None:
            spec, own = self.function()
            return [TuningState(spec, checksum or own, spec.call_of(args, kwargs, self.geometry))]
        collector = _Collector()
        with collector.listening():
            self.function(*args, **kwargs)
        return collector.states


def _read_by(entry: Entry, state: TuningState) -> set[str]:
    """The arguments whose values may matter, and that the kernel has no `inputs` for."""
    options = state.options
    names = {*state.spec.typed} - {*(options.reset_to_zero or ())}
    if options.inputs:
        names -= options.inputs(dict(state.call.arguments)).keys()
    access = entry.build(state.call).access
    if access and len(state.spec.candidates) == 1:
        return names & access.reads
    return names - {*(options.outputs or ())}


@dataclasses.dataclass
class Tabulated:
    """A function of `meta`, such as a grid, as its value for each config."""

    names: list[str]
    values: dict[str, Any]

    def row(self, meta: Meta) -> str:
        return canonical([plain(meta.get(name)) for name in self.names])

    def __call__(self, meta: Meta) -> Any:
        if (row := self.row(meta)) not in self.values:
            raise Refused("its grid is not in the workload; record the workload again")
        return self.values[row]


def _tabulated(function: Callable[[Meta], Any], state: TuningState) -> Callable[[Meta], Any]:
    """`function` as a table, which keeps nothing that it captured, unless that is too long."""
    entries = list(itertools.islice(state.spec.entries(), _MOST_TABULATED + 1))
    if len(entries) > _MOST_TABULATED:
        return function
    table = Tabulated(sorted({name for entry in entries for name in entry.config}), {})
    for entry in entries:
        if entry.is_legal(state.call):
            meta, call = entry.bind(state.call)
            rows = [table.row(meta)]
            if entry.candidate.target.is_kernel:  # This puts the block into `meta`.
                entry.placement(meta, {}, call.geometry)
            value = np.asarray(function(meta)).tolist()
            table.values |= dict.fromkeys([*rows, table.row(meta)], value)
    return table


@dataclasses.dataclass(frozen=True)
class Job:
    """`kernel` at `key`, which is tuned call number `position` of `replay`, on GPU `gpu`."""

    kernel: str
    key: dict[str, Any]
    replay: Replay
    position: int = 0
    gpu: int | None = None

    @classmethod
    def of(cls, state: TuningState, replay: Replay, position: int = 0) -> Job:
        gpu = current_device() if state.call.on_gpu else None
        return cls(state.address.kernel, state.address.key, replay, position, gpu)

    def pick(self, states: Sequence[TuningState]) -> TuningState:
        """This job's, among the states of its replay."""
        for state in states:
            if (state.address.kernel, state.address.key) == (self.kernel, self.key):
                return state
        if self.replay.geometry is not None:
            if (key := states[0].address.key) != self.key:
                raise TuningError(
                    f"made-up arguments give the key {spelled(key)}; if the kernel has changed, "
                    f"record the workload again"
                )
        elif self.position >= len(states):
            raise TuningError("the call no longer launches it; record the workload again")
        # Another device or release reaches other kernels and keys by the same call.
        return states[self.position]


_replayed: dict[tuple[str, int | None], list[TuningState]] = {}  # The least recently used first.


@dataclasses.dataclass(frozen=True)
class StepRequest:
    """`step(state, *arguments)` for a job's state. `checksum` replaces a kernel's own, if given."""

    step: Callable[..., Any]
    job: Job
    arguments: tuple[Any, ...]
    cache_dir: Path
    device: str
    checksum: str | None = None

    def __call__(self) -> Any:
        device = "cpu" if self.device == "auto" and self.job.replay.on_cpu else self.device
        # Kernels that the job's own kernel calls must not start races outside the budget.
        settings: dict[str, Any] = {"mode": "cached", "device": device, "_recorder": None}
        if os.path.isdir(self.cache_dir):
            settings["cache_dir"] = self.cache_dir
        job, place = self.job, (self.job.replay.id, self.job.gpu)
        with override(**settings), on_gpu(job.gpu), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(under-utilization|Host array used)")
            if (states := _replayed.pop(place, None)) is None:
                while len(_replayed) >= _MOST_REPLAYED:
                    _replayed.pop(next(iter(_replayed)), None)
                states = job.replay.states(self.checksum)
            _replayed[place] = states
            return self.step(job.pick(states), *self.arguments)


class Packed:
    """A replay that is pickled once and unpickled once, however many requests carry it."""

    def __init__(self, replay: Replay) -> None:
        self._pickled = dumps(replay)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self._pickled,)


@functools.lru_cache(maxsize=_MOST_REPLAYED)
def _unpacked(pickled: bytes) -> Any:
    return pickle.loads(pickled)


def release() -> None:
    """Let go of the made-up arrays, where requests ran in the caller's own process."""
    _replayed.clear()


def run_apart(
    child: worker.Worker,
    state: TuningState,
    record: Record,
    replay: Replay,
    step: Callable[..., Any],
    *arguments: Any,
) -> Any:
    """`step(state, *arguments)` in `child`, with a time limit that suits the record's times.

    Raises `worker.Died`.
    """
    slowest_s = max((result.time_ms or 0 for result in record.timed), default=0) / 1e3
    job, settings = Job.of(state, replay), state.settings
    request = StepRequest(step, job, arguments, settings.cache_dir, settings.device)
    return child.call(dumps(request), max(LEAST_TIMEOUT_S, 20 * slowest_s))
