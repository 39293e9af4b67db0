"""What a key leads to in memory: the entries to launch, best first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ._errors import Refused, TuningError, is_declining

if TYPE_CHECKING:
    from ._backends import Compiled, Launch
    from ._call import Call, Meta
    from ._candidates import Entry
    from ._tuned import Tuned


class Plan:
    """Launches the first of its entries that is legal for a call and that the device accepts.

    Where one plain function call is the whole launch of the first entry, `direct` is that
    function, to be used if `allows` is None or says so of `meta` with the arguments filled in.
    """

    lasting = True  # Whether later calls with the same key may use it.

    def __init__(self, tuned: Tuned, entries: Sequence[Entry], source: str) -> None:
        self.tuned, self.entries, self.source = tuned, entries, source
        self.builds: dict[Any, Compiled] = {}
        self.direct: Callable[..., Any] | None = None
        self.allows: Callable[[Meta], Any] | None = None
        self.first = entries[0]
        self.meta = self.first.values | dict.fromkeys(tuned.__signature__.parameters)

    def prepare(self, call: Call) -> tuple[Entry, Launch] | None:
        for entry in self.entries:
            try:
                return entry, entry.prepare(call, self.builds)
            except Refused:
                continue
        return None

    def launch(self, key: Any, call: Call) -> Any:
        if (prepared := self.prepare(call)) is None:
            return self.tuned._miss(key, call)
        try:
            return self.start(*prepared)
        except TuningError as error:
            if not is_declining(error):
                raise
            call.declined = {**(call.declined or {}), prepared[0].result.id: str(error)}
        return self.launch(key, call)

    def start(self, entry: Entry, launch: Launch) -> Any:
        self.tuned._last = entry
        return launch()

    def shorten(self) -> None:
        """Look for a direct way to the first entry, which a call has compiled by now."""
        candidate, compiled = self.first.candidate, self.builds.get(self.first)
        if compiled is None or candidate.caller is not None:
            return
        if len(conditions := candidate.conditions) > 1:
            self.allows = lambda meta: all(condition(meta) for condition in conditions)
        elif conditions:
            self.allows = conditions[0]
        names = self.tuned.__signature__.parameters
        passed = tuple(name for name in names if name not in self.tuned._constexprs)
        self.direct = compiled.unchecked(passed)
