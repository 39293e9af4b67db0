"""Plans that note the code which they launch, for `nbtune bundle` to find."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from .._backends.binding import noting
from .._call import Call
from .._candidates import Entry
from .._errors import warn
from .._plans import LaunchPlan, Memory
from .._settings import current_settings
from .._spec import KernelSpec
from .._store import bundle
from .._store.records import Record
from .._store.uses import PROGRAM, Owner, caller
from .._tuning_state import TuningState, note_use

_said: dict[object, object] = {}


class _NotingPlan(LaunchPlan):
    """Notes its builds after its first launch, and after any other that has added one."""

    def __init__(
        self, entries: Sequence[Entry], source: str, kernel: str, owner: Owner | None
    ) -> None:
        super().__init__(entries, source)
        self.kernel, self.owner, self._noted = kernel, owner, 0

    def launch(self, call: Call, memory: Memory) -> Any:
        try:
            return LaunchPlan.launch(self, call, memory)
        finally:
            if len(self.builds) != self._noted:
                self._noted = len(self.builds)
                if owner := self._owner_now(memory):
                    for key, compiled in list(self.builds.items()):
                        entry = key[0] if isinstance(key, tuple) else key
                        note_use(owner, self.kernel, entry.candidate.target, compiled)

    def _owner_now(self, memory: Memory) -> Owner | None:
        return self.owner

    def _withdraw(self, memory: Memory) -> None:
        """Have the kernel's next call ask for a plan again."""
        for key, plan in list(memory.plans.items()):
            if plan is self:
                memory.plans.pop(key, None)
        memory.epoch += 1  # Shortcuts look again.


class RankedPlan(_NotingPlan):
    """A record's entries. A runner-up that runs for the winner counts as the winner's code."""

    def __init__(self, state: TuningState, record: Record, source: str) -> None:
        entries = state.ranking(record)
        owner = Owner(record.address.text, (record.winner or entries[0].result).id)
        super().__init__(entries, source, state.address.kernel, owner)


class OutlivedPlan(RankedPlan):
    """The same, for a record from other tools. One warning serves all that share the `change`."""

    def __init__(self, state: TuningState, record: Record, change: str) -> None:
        super().__init__(state, record, f"an earlier race: {change}")
        self._change, self._root = change, state.settings.cache_dir

    def launch(self, call: Call, memory: Memory) -> Any:
        mine = object()
        if not self._noted and _said.setdefault((self._root, self._change), mine) is mine:
            warn(
                f"nbtune uses winners that were tuned under other conditions, first for "
                f"{self.kernel}: {self._change}. Other configs may be faster now; to race again, "
                f"run once with NBTUNE_MODE=tune."
            )
        return super().launch(call, memory)


class TrialPlan(_NotingPlan):
    """`plan`, for only as long as the trials of the launcher that calls this kernel."""

    def __init__(self, state: TuningState, plan: LaunchPlan) -> None:
        super().__init__(plan.entries, plan.source, state.address.kernel, None)

    def _owner_now(self, memory: Memory) -> None:
        if caller.owner != PROGRAM:
            caller.undo.append(functools.partial(self._withdraw, memory))


class _OnlyPlan(_NotingPlan):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(list(spec.entries()), "its only config", spec.name, PROGRAM)
        self._has_constants = bool(spec.constexprs or spec.model.tuned_names)

    def _owner_now(self, memory: Memory) -> Owner | None:
        # A launcher's config cannot vary code without constants, and a loser may be the one to
        # start a thread pool with it. A binding goes on to launch for any config, unseen.
        is_bound = noting.binding and not current_settings()._recorder
        if caller.owner == PROGRAM or not self._has_constants or is_bound:
            return PROGRAM
        caller.undo.append(functools.partial(self._withdraw, memory))
        return caller.owner


def only_plan(spec: KernelSpec) -> LaunchPlan:
    """The plan of a kernel that has nothing to race."""
    bundle.named(current_settings().bundle)  # Damage is told of here, and not as a compile error.
    return _OnlyPlan(spec)
