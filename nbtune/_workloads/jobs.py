"""A job: all that another process needs to set up one task's tuning state."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import secrets
from typing import Any

import numpy as np

from .._arrays import is_inexact
from .._backends.regions import fetch
from .._call import Geometry, Meta, leaves
from .._config import canonical, spelled
from .._errors import Refused, TuningError
from .._lookup import known_bad, untuned
from .._plans import LaunchPlan
from .._settings import override
from .._source.naming import plain
from .._tuned import Tuned
from .._tuning_state import TuningState
from .layouts import describe, make
from .replay import Invocation

_MOST_TABULATED = 5000


@dataclasses.dataclass
class Job:
    """A call of `function` that reaches `kernel` at `key`, made `calls` times.

    `function` is that kernel, or a replayable function whose tuned call number `position` it is.
    `problem` says why the call cannot be made again, if so.
    """

    kernel: str
    key: dict[str, Any]
    types: dict[str, str]
    calls: int = 0
    device: str = ""  # Where it was recorded, and the kernel's checksum there.
    checksum: str = ""
    function: Any = None
    origin: dict[str, str] | None = None  # Where `function` can be imported from.
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    geometry: Geometry = Geometry()  # noqa: RUF009
    position: int = 0
    problem: str = ""
    id: str = dataclasses.field(default_factory=secrets.token_hex)

    @property
    def title(self) -> str:
        return f"{self.kernel} {spelled(self.key)}".strip()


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


def job_for(state: TuningState, outer: Invocation | None, position: int = 0) -> Job:
    """The job that repeats a state's call, through `outer` if it came from there."""
    address, spec, call = state.address, state.spec, state.call
    job = Job(address.kernel, address.key, address.types, position=position)
    job.device, job.checksum = address.device, address.checksum
    if outer:
        kwargs = {name: value for name, value in outer.kwargs.items() if name != "stream"}
        job.function = outer.function
        job.args, job.kwargs = describe((outer.args, kwargs), lambda array, view: "random")
        return job
    needed = {id(leaf) for name in _read_arguments(state) for leaf in leaves(call.arguments[name])}

    def fill(array: Any, view: Any) -> str:
        if is_inexact(view.dtype) or all(
            is_inexact(f[0].base) for f in (view.dtype.fields or {0: [view.dtype]}).values()
        ):
            return "random"
        return "real" if id(array) in needed and any(fetch(view).tobytes()) else "zeros"

    arguments = dict(call.arguments)
    if spec.takes_stream:
        default = spec.signature.parameters["stream"].default
        arguments["stream"] = 0 if default is inspect.Parameter.empty else default
    bound = inspect.BoundArguments(spec.signature, describe(arguments, fill))
    job.function, job.args, job.kwargs = state.kernel, bound.args, bound.kwargs
    parts = call.geometry._replace(stream=None)
    job.geometry = Geometry(*(_tabulated(p, state) if callable(p) else p for p in parts))
    return job


def _read_arguments(state: TuningState) -> set[str]:
    """The arguments whose values may matter, and that the kernel has no `inputs` for."""
    options = state.options
    names = {*state.spec.typed} - {*(options.reset_to_zero or ())}
    if options.inputs:
        names -= options.inputs(dict(state.call.arguments)).keys()
    access = untuned(state, "").entries[-1].build(state.call).access
    if access and len(state.spec.candidates) == 1:
        return names & access.reads
    return names - {*(options.outputs or ())}


def _tabulated(function: Any, state: TuningState) -> Any:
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


class Listener:
    """While it is the settings' recorder, calls run untuned and each is shown to `heard`."""

    def heard(self, state: TuningState) -> Any:
        """Called for the first call of a kind. Returns what to call for each one."""
        raise NotImplementedError

    def plan_for(self, tuned: Tuned, state: TuningState) -> LaunchPlan:
        entries = untuned(state, "", known_bad(state.stored())).entries
        return _ListeningPlan(entries, self.heard(state))


class _ListeningPlan(LaunchPlan):
    is_settled = False

    def __init__(self, entries: Any, on_call: Any) -> None:
        super().__init__(entries, "recording: the first valid config")
        self._on_call = on_call

    def start(self, launch: Any) -> Any:
        self._on_call()
        return super().start(launch)


class _Probe(Listener):
    def __init__(self) -> None:
        self.states: list[TuningState] = []

    def heard(self, state: TuningState) -> Any:
        return lambda: self.states.append(state)


def state_for(job: Job) -> TuningState:
    """Make the job's call again, on made-up arrays and this process's device."""
    args, kwargs = make((job.args, job.kwargs))
    if isinstance(job.function, Tuned):
        state = job.function._tuning_state(job.function._spec.call_of(args, kwargs, job.geometry))
        if state.address.key != job.key:
            raise TuningError(
                f"made-up arguments give the key {spelled(state.address.key)}; if the kernel has "
                f"changed, record the workload again"
            )
        return state
    probe = _Probe()
    with override(_recorder=probe):
        job.function(*args, **kwargs)
    found = [c for c in probe.states if (c.address.kernel, c.address.key) == (job.kernel, job.key)]
    # Another device or release reaches other kernels and keys by the same call.
    found = found or probe.states[job.position : job.position + 1]
    for state in probe.states:
        state.kernel._memory.forget()  # Its plans hold the probe, and the probe holds the arrays.
    if not found:
        raise TuningError("the call no longer launches it; record the workload again")
    return found[0].kernel._tuning_state(found[0].call)
