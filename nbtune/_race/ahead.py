"""At the first compilation, finds those that will follow, so that other cores can do them.

Nothing is looked for while all the code is stored, so a warm start pays nothing for this.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

from .._backends import Compiled, binding, scouting
from .._call import Call
from .._candidates import Entry
from .._plans import LaunchPlan
from .._settings import current_settings
from .._spec import KernelSpec
from .._tuning_state import TuningState

if TYPE_CHECKING:
    from .._processes.compilations import Compilation


class _Noted(Exception):
    """Raised in place of compiling, while scouting."""


class _Scout:
    """Notes the compilations that some code asks for, and does none."""

    def __init__(self, found: dict[str, Compilation]) -> None:
        self.found, self.has_found_any = found, False
        self.raced: set[str] = set()  # The addresses of the races that it has seen coming.

    def __call__(self, unbuilt: scouting.Unbuilt) -> NoReturn:
        from .._processes.compilations import Compilation

        if unbuilt.digest and unbuilt.digest not in self.found:
            self.found[unbuilt.digest] = Compilation.of(unbuilt)
        self.has_found_any = True
        raise _Noted


class _Outlook:
    """The compilations that are to come in some nested blocks."""

    def __init__(self) -> None:
        self.sources: dict[Callable[[], object], float] = {}  # With the most that each asks for.
        self._coming: dict[str, Compilation] = {}

    def __call__(self, unbuilt: scouting.Unbuilt) -> Compiled:
        from .._processes import compilers, worker  # 20 ms, which a warm start is spared.

        # A workload's worker answers for one config at a time, and shares out its batches itself.
        count = 0 if worker.is_worker() else len(self._coming) + sum(self.sources.values())
        if compilers.room_for(count):
            with scouting.handled_by(_Scout(self._coming)), binding.suspended():
                while self.sources:
                    with contextlib.suppress(Exception):  # The real call will meet it again.
                        self.sources.popitem()[0]()
            with scouting.handled_by(None):
                if compilers.compile_together(self._coming.values()):
                    self._coming.clear()
                    return unbuilt.build()
        self._coming.pop(unbuilt.digest or "", None)
        for source in self.sources:
            self.sources[source] = max(self.sources[source] - 1, 0)
        return compilers.timed(unbuilt.build)


@contextlib.contextmanager
def _expecting(source: Callable[[], object], most: float) -> Iterator[None]:
    if is_rehearsing():
        yield
        return
    outlook = outer if isinstance(outer := scouting.handler.get(), _Outlook) else _Outlook()
    outlook.sources[source] = most
    try:
        with scouting.handled_by(outlook):
            yield
    finally:
        outlook.sources.pop(source, None)


def _build_each(entries: Sequence[Entry], call: Call) -> None:
    for entry in entries:
        with contextlib.suppress(Exception):
            entry.build(call)


def building(entries: Sequence[Entry], call: Call) -> contextlib.AbstractContextManager[None]:
    """For a block that compiles each of `entries` for `call`."""
    build = functools.partial(_build_each, entries, call)
    count = sum(entry.candidate.target.is_compiled for entry in entries)
    return _expecting(build, count) if count > 1 else contextlib.nullcontext()


def missing_code(entries: Sequence[Entry], call: Call) -> tuple[bool, list[Compilation]]:
    """Whether any of `entries` must be compiled, and what workers could do of that."""
    with scouting.handled_by(scout := _Scout({})):
        _build_each(entries, call)
    return scout.has_found_any, list(scout.found.values())


def compiling_ahead(rehearse: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """For a block that calls many tuned kernels: compile them all at once, on the idle cores.

    If the block has to compile anything, `rehearse` may be called, once, in the middle of it. It
    makes the same calls, and must write only to arrays that it then throws away. A call that is new
    to its kernel launches nothing and returns None, though the Python of its launchers runs, once
    for each config. Any other call runs as usual, on whatever those left in the arrays.
    """
    if current_settings()._recorder or current_settings().mode == "online":
        return contextlib.nullcontext()
    return _expecting(rehearse, math.inf)


def is_rehearsing() -> bool:
    return type(scouting.handler.get()) is _Scout


def rehearse_call(
    spec: KernelSpec,
    call: Call,
    state: TuningState | None,
    stored_plan: Callable[[TuningState], LaunchPlan | None],
) -> None:
    """Ask for the code that a new call needs. A kernel that never races has no `state`."""
    entries: Sequence[Entry] = ()
    with contextlib.suppress(_Noted):  # Looking a winner up asks for its code.
        if state is None:
            entries = list(spec.entries())
        elif plan := stored_plan(state):
            entries = [plan.first]
        else:
            entries = _contenders(state)
    for entry in entries:
        with contextlib.suppress(Exception):
            if entry.candidate.target.is_compiled:
                entry.build(call)
            elif not entry.candidate.is_unproven:
                entry.prepare(call)()


def _contenders(state: TuningState) -> list[Entry]:
    """The entries of the race that a call will start, if they are known beforehand."""
    scout = scouting.handler.get()
    assert isinstance(scout, _Scout)
    is_known = state.settings.mode == "tune" and state.options.max_trials is None
    if not is_known or state.address.text in scout.raced:
        return []
    scout.raced.add(state.address.text)
    return state.screen(state.settled(state.current(state.stored()), has_leader=False))[0]
