"""What a tuned kernel keeps in memory: for each key, the entries to launch, best first."""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from ._backends import Compiled, Launch
from ._backends.binding import Binding, noting, under_way
from ._call import NOWHERE, Call, Geometry, Meta, ordered_launch
from ._candidates import Entry
from ._errors import Refused, TuningError, is_declining
from ._spec import KernelSpec
from ._store.records import Result

UNABLE: Any = object()  # From a plan that has no entry for a call, in place of a result.

Place = tuple[Path, str]  # A cache folder, and a record's address in it.


@dataclasses.dataclass
class Memory:
    """All that one tuned kernel learns in this process."""

    plans: dict[Hashable, LaunchPlan] = dataclasses.field(default_factory=dict)
    sources: dict[Place, str] = dataclasses.field(default_factory=dict)  # Of the plans' winners.
    online_races: dict[Place, Any] = dataclasses.field(default_factory=dict)
    key_values: dict[Hashable, set[str]] = dataclasses.field(  # To notice a key that keeps growing.
        default_factory=lambda: collections.defaultdict(set)
    )
    warned: set[str] = dataclasses.field(default_factory=set)
    bindings: weakref.WeakSet[Binding] = dataclasses.field(default_factory=weakref.WeakSet)
    last: Entry | None = None  # What the last call launched.
    epoch: int = 0  # How often it has been forgotten.
    # These last, as compiled code does: the values that were folded, and how often none were.
    folded: set[Hashable] = dataclasses.field(default_factory=set)
    unfolded: int = 0
    geometry: Geometry = NOWHERE  # Of the last new key, as far as it counts towards that.

    def forget(self) -> None:
        for binding in list(self.bindings):
            binding._forget()
        for part in (self.plans, self.sources, self.online_races, self.key_values, self.warned):
            part.clear()
        self.epoch += 1


class LaunchPlan:
    """Launches the first of its entries that is legal for a call and that the device accepts.

    A warm call skips `launch` where `shorten` has found a quicker way to the first entry: `direct`
    takes the arguments, and `place` the `meta`, the converted arguments and the geometry of a
    kernel. Either may be used if `allows` is None, or says so of `meta` with the arguments in it.

    An unproven entry has no quicker way, and is launched only if `vet` finds no failure of it.
    """

    lasting = True  # Whether later calls with the same key may use it.
    is_settled = True  # Whether it need not see those calls.

    def __init__(self, entries: Sequence[Entry], source: str) -> None:
        self.entries, self.first, self.source = entries, entries[0], source
        self.builds: dict[Any, Compiled] = {}
        self.launched = self.first  # By the first call, and with this code:
        self.code: Compiled | None = None
        self.meta: Meta = {}
        self.allows: Callable[[Meta], object] | None = None
        self.direct: Callable[..., Any] | None = None
        self.place: Callable[[Meta, Meta, Geometry], Launch] | None = None
        self.vet: Callable[[Entry, Call], Sequence[Result]] | None = None
        self._vetted: dict[Entry, Sequence[Result]] = {}

    def prepare(self, call: Call) -> tuple[Entry, Launch] | None:
        for entry in self.entries:
            try:
                return entry, entry.prepare(call, self.builds)
            except Refused:
                continue
        return None

    def launch(self, call: Call, memory: Memory) -> Any:
        """Launch for `call`, and return the result, or `UNABLE`."""
        while prepared := self.prepare(call):
            if prepared[0].candidate.is_unproven and not self._admits(prepared[0], call):
                continue
            memory.last, launch = prepared
            if under_way and noting.binding:
                self._note(noting.binding, prepared[0], call, memory)
            try:
                return self.start(launch)
            except TuningError as error:
                if not is_declining(error):
                    raise
                call.declined = {**(call.declined or {}), prepared[0].result.id: str(error)}
        return UNABLE

    def _admits(self, entry: Entry, call: Call) -> bool:
        """Whether an unproven entry may run. If not, `call` declines it."""
        if (failures := self._vetted.get(entry)) is None:
            assert self.vet is not None
            failures = self.vet(entry, call)
            if not any(failure.stage == "when" for failure in failures):  # The next call may pass.
                self._vetted[entry] = failures
            elif noting.binding:
                noting.binding._forget()
        for failure in failures:
            call.declined = {**(call.declined or {}), failure.id: failure.error or ""}
        return not failures

    def start(self, launch: Launch) -> Any:
        return launch()

    def _note(self, binding: Binding, entry: Entry, call: Call, memory: Memory) -> None:
        memory.bindings.add(binding)
        if not (self.lasting and self.is_settled):
            binding._forget()
        elif entry.candidate.target.is_compiled:  # A launcher's kernels note themselves.
            compiled, operands, placement, others = entry.resolve(call, self.builds)
            fixed = []
            if entry.folding and (premises := entry.candidate.premises(call)):
                pairs = zip(premises.names, premises.values, strict=True)
                fixed = [operands[name] for name, value in pairs if value is not None]
            if 0 not in placement[0]:
                binding._note(None if others else compiled.step(operands, placement), fixed)

    def shorten(self, spec: KernelSpec, call: Call) -> None:
        """Look for a quicker way to the first entry, for calls with the same key as `call`."""
        entry, candidate = self.first, self.first.candidate
        compiled = self.builds.get(entry.build_key(call))
        if compiled is None or candidate.caller is not None or not self.is_settled:
            return
        if candidate.is_unproven:
            return
        names = spec.signature.parameters
        self.meta = entry.values | dict.fromkeys(names)
        if len(conditions := candidate.conditions) > 1:
            self.allows = lambda meta: all(condition(meta) for condition in conditions)
        elif conditions:
            self.allows = conditions[0]

        prepare = compiled.preparer()

        def place(meta: Meta, converted: Meta, geometry: Geometry) -> Launch:
            placement, others = entry.placement(meta, converted, geometry)
            launch = prepare(meta | converted if converted else meta, placement)
            return ordered_launch(launch, placement, others) if others else launch

        if candidate.target.is_kernel:
            self.place = place
        else:
            self.direct = compiled.direct(tuple(n for n in names if n not in spec.constexprs))
