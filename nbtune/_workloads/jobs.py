"""A job: all that another process needs to set up one task's contest."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import secrets
from typing import Any

import numpy as np

from .._backends import geometry
from .._call import Geometry, Meta, leaves
from .._candidates import Entry
from .._config import canonical, spelled
from .._errors import Refused, TuningError
from .._lookup import known_bad, untuned
from .._plans import Plan
from .._race.check import is_inexact
from .._race.contest import Contest
from .._regions import fetch
from .._settings import override
from .._source.naming import plain
from .._tuned import Tuned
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


def job_for(contest: Contest, outer: Invocation | None, position: int = 0) -> Job:
    """The job that repeats a contest's call, through `outer` if it came from there."""
    address, tuned, call = contest.address, contest.tuned, contest.call
    job = Job(address.kernel, address.key, address.types, position=position)
    job.device, job.checksum = address.device, address.checksum
    if outer:
        kwargs = {name: value for name, value in outer.kwargs.items() if name != "stream"}
        job.function = outer.function
        job.args, job.kwargs = describe((outer.args, kwargs), lambda array, view: "random")
        return job
    needed = {
        id(leaf) for name in _read_arguments(contest) for leaf in leaves(call.arguments[name])
    }

    def fill(array: Any, view: Any) -> str:
        if is_inexact(view.dtype) or all(
            is_inexact(f[0].base) for f in (view.dtype.fields or {0: [view.dtype]}).values()
        ):
            return "random"
        return "real" if id(array) in needed and any(fetch(view).tobytes()) else "zeros"

    arguments = dict(call.arguments)
    if tuned._takes_stream:
        default = tuned.__signature__.parameters["stream"].default
        arguments["stream"] = 0 if default is inspect.Parameter.empty else default
    bound = inspect.BoundArguments(tuned.__signature__, describe(arguments, fill))
    job.function, job.args, job.kwargs = tuned, bound.args, bound.kwargs
    parts = call.geometry._replace(stream=None)
    job.geometry = Geometry(*(_tabulated(p, contest) if callable(p) else p for p in parts))
    return job


def _read_arguments(contest: Contest) -> set[str]:
    """The arguments whose values may matter, and that the kernel has no `inputs` for."""
    options = contest.options
    names = {*contest.tuned._typed} - {*(options.reset_to_zero or ())}
    if options.inputs:
        names -= options.inputs(dict(contest.call.arguments)).keys()
    access = untuned(contest, "").entries[-1].build(contest.call).access
    if access and len(contest.tuned._candidates) == 1:
        return names & access.reads
    return names - {*(options.outputs or ())}


def _tabulated(function: Any, contest: Contest) -> Any:
    """`function` as a table, which keeps nothing that it captured, unless that is too long."""
    entries = list(itertools.islice(contest.tuned._entries(), _MOST_TABULATED + 1))
    if len(entries) > _MOST_TABULATED:
        return function
    table = Tabulated(sorted({name for entry in entries for name in entry.config}), {})
    for entry in entries:
        if entry.is_legal(contest.call):
            meta, call = entry.bind(contest.call)
            rows = [table.row(meta)]
            if entry.candidate.target.is_kernel:  # This puts the block into `meta`.
                geometry.resolve(contest.address.kernel, meta, call.geometry, entry)
            value = np.asarray(function(meta)).tolist()
            table.values |= dict.fromkeys([*rows, table.row(meta)], value)
    return table


class Listener:
    """While it is the settings' recorder, calls run untuned and each is shown to `heard`."""

    def heard(self, contest: Contest) -> Any:
        """Called for the first call of a kind. Returns what to call for each one."""
        raise NotImplementedError

    def _plan_for(self, contest: Contest) -> Plan:
        entries = untuned(contest, "", known_bad(contest.stored())).entries
        return _ListeningPlan(contest.tuned, entries, self.heard(contest))


class _ListeningPlan(Plan):
    def __init__(self, tuned: Tuned, entries: Any, on_call: Any) -> None:
        super().__init__(tuned, entries, "recording: the first valid config")
        self._on_call = on_call

    def shorten(self) -> None:
        """Every call must come through `start`."""

    def start(self, entry: Entry, launch: Any) -> Any:
        self._on_call()
        return super().start(entry, launch)


class _Probe(Listener):
    def __init__(self) -> None:
        self.contests: list[Contest] = []

    def heard(self, contest: Contest) -> Any:
        return lambda: self.contests.append(contest)


def contest_for(job: Job) -> Contest:
    """Make the job's call again, on made-up arrays and this process's device."""
    args, kwargs = make((job.args, job.kwargs))
    if isinstance(job.function, Tuned):
        contest = Contest(job.function, job.function._call_of(args, kwargs, job.geometry))
        if contest.address.key != job.key:
            raise TuningError(
                f"made-up arguments give the key {spelled(contest.address.key)}; if the kernel has "
                f"changed, record the workload again"
            )
        return contest
    probe = _Probe()
    with override(_recorder=probe):
        job.function(*args, **kwargs)
    found = [
        c for c in probe.contests if (c.address.kernel, c.address.key) == (job.kernel, job.key)
    ]
    # Another device or release reaches other kernels and keys by the same call.
    found = found or probe.contests[job.position : job.position + 1]
    for contest in probe.contests:
        contest.tuned._forget()  # Its plans hold the probe, and the probe holds the arrays.
    if not found:
        raise TuningError("the call no longer launches it; record the workload again")
    return Contest(found[0].tuned, found[0].call)
