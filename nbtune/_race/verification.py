"""Runs each config once and finds those whose output is wrong."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arrays import DeviceView, view_of
from .._call import Call, leaves
from .._candidates import Entry
from .._regions import fetch
from . import check
from .check import Array, Jury, Tolerance
from .runs import Runner
from .scratch import Slot, on_host

if TYPE_CHECKING:
    from .._tuned import Tuned

_RETURNED = "the result"
_SAMPLED_BYTES = 1 << 16


class Verifier:
    """`hear` each entry's first run, then ask for the `losers`."""

    def __init__(
        self,
        tuned: Tuned,
        call: Call,
        runner: Runner,
        compared: Collection[str],
        unread: Collection[str],
    ) -> None:
        self._runner, self._unread = runner, unread
        scratch, options = runner.scratch, tuned._options
        self._slots = [s for s in scratch.slots if s.writable and s.argument in compared]
        self._declared = options.outputs is not None
        self._zeroed = {n for c in tuned._candidates for n in c.options.reset_to_zero or ()}
        scratch.zero(self._zeroed)
        self._before = {slot.label: fetch(slot.view) for slot in self._slots}
        self._tolerance = _tolerance(options, call, scratch.slots)
        self._jury: Jury[Entry] = Jury(self._before, self._tolerance)
        self._votes: dict[Entry, int] = {}
        self._wrong: dict[Entry, str] = {}
        self._reference = options.reference and self._refer(tuned, call, options.reference)

    def _refer(self, tuned: Tuned, call: Call, reference: Any) -> tuple[dict[str, Array], Any]:
        """What the reference leaves in the outputs, and what it returns."""
        with on_host(call, tuned._typed) as (arguments, slots):
            for slot in slots:
                if slot.argument in self._zeroed and slot.writable:
                    slot.view[...] = 0  # type: ignore[index]
            if tuned._takes_stream and "stream" not in inspect.signature(reference).parameters:
                del arguments["stream"]
            bound = inspect.BoundArguments(tuned.__signature__, arguments)  # type: ignore[arg-type]
            returned = reference(*bound.args, **bound.kwargs)
            after: Any = {slot.label: slot.view for slot in slots if slot.label in self._before}
            return _changed(after, self._before), _returned(returned)

    def _expected(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """The reference's outputs. It may return what the kernel writes into its arguments."""
        assert self._reference
        written, returned = self._reference
        if not any(name.startswith(_RETURNED) for name in outputs):
            if written or not returned:
                return written
            changed = [name for name in self._before if name in outputs] or list(self._before)
            if len(changed) >= len(returned):
                names = changed[len(changed) - len(returned) :]
                pairs = zip(names, returned.values(), strict=True)
                return {
                    n: v.reshape(self._before[n].shape) if v.size == self._before[n].size else v
                    for n, v in pairs
                }
        elif not returned:
            return written | {
                n: v for n, v in outputs.items() if n.startswith(_RETURNED) and written
            }
        return written | returned

    def _read(self, before: Mapping[str, Array]) -> Callable[[Any], dict[str, Array]]:
        def read(returned: Any) -> dict[str, Array]:
            after = {slot.label: self._runner.scratch.read(slot) for slot in self._slots}
            return {k: v.copy() for k, v in _changed(after, before).items()} | _returned(returned)

        return read

    def hear(self, entry: Entry, votes: int) -> None:
        outputs = self._runner.run(entry, self._read(self._before))
        if self._reference and (found := self._jury.difference(outputs, self._expected(outputs))):
            self._wrong[entry] = f"{found} in the reference"
        else:
            self._votes[entry] = votes
            self._jury.hear(entry, outputs, votes)

    def losers(self, attempt: Callable[[Entry, Callable[[], Any]], Any]) -> dict[Entry, str]:
        """Those that are wrong. `attempt` guards any further runs."""
        if not self._reference:
            self._wrong |= self._jury.losers()
        right = [entry for entry in self._votes if entry not in self._wrong]
        if len(right) > 1 and (contents := self._other_contents(self._jury.trusted().outputs)):
            before = self._before | contents
            jury: Jury[Entry] = Jury(before, self._tolerance)

            def again(entry: Entry) -> None:
                outputs = self._runner.run(entry, self._read(before), contents)
                jury.hear(entry, outputs, self._votes[entry])

            for entry in right:
                attempt(entry, lambda entry=entry: again(entry))  # type: ignore[misc]
            self._wrong |= {e: f"{why}, on other old contents" for e, why in jury.losers().items()}
        return self._wrong

    def _other_contents(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """New contents for outputs that already held much of the answer.

        A config that skips part of such an output looks right. Integers that may be read stay as
        they are, since they may be indices.
        """
        contents = {}
        for slot in self._slots:
            old, unread = self._before[slot.label], slot.argument in self._unread
            is_output = unread or self._declared or slot.label in outputs
            if not is_output or slot.argument in self._zeroed or not old.size:
                continue
            if slot.label in outputs and _is_fresh(outputs[slot.label], old, self._tolerance):
                continue
            if check.is_inexact(old.dtype):
                with np.errstate(all="ignore"):
                    step = check.magnitude(outputs.get(slot.label, old)) or 1.0
                    plain = old.view(old.dtype.name)
                    contents[slot.label] = (
                        np.where(np.isfinite(plain), plain + step, step)
                        .astype(plain.dtype)
                        .view(old.dtype)
                    )
            elif unread and old.dtype.kind in "iub":
                contents[slot.label] = ~old
        return contents


def _is_fresh(after: Array, before: Array, tolerance: Tolerance) -> bool:
    """Whether most of `after` is beyond the tolerance from `before`."""
    after, before = check.sample(after), check.sample(before)
    changed = sum(int(wrong.sum()) for _, wrong, *_ in tolerance.differing(after, before))
    return changed > (1 - check.UNFINISHED) * after.size


def _changed(after: Mapping[str, Array], before: Mapping[str, Array]) -> dict[str, Array]:
    return {name: now for name, now in after.items() if not check.same_bytes(now, before[name])}


def _returned(value: Any) -> dict[str, Array]:
    """The arrays and numbers in a return value. Anything else is not compared."""
    found = {}
    for index, leaf in enumerate(leaves(value)):
        name = f"{_RETURNED}[{index}]" if index else _RETURNED
        if (view := view_of(leaf)) is not None and not view.dtype.hasobject:
            found[name] = fetch(view)
        elif isinstance(leaf, numbers.Number | np.bool_):
            found[name] = np.asarray(leaf)
    return found


def _tolerance(options: Any, call: Call, slots: list[Slot]) -> Tolerance:
    rtol, atol = (t(call.arguments) if callable(t) else t for t in (options.rtol, options.atol))
    views = [slot.view for slot in slots]
    inexact = [view for view in views if check.is_inexact(view.dtype) and view.size]
    size = max((view.size for view in views), default=1)
    magnitude = 0.0
    if inexact:
        view = max(inexact, key=lambda view: view.size)
        if isinstance(view, DeviceView):  # Its first row, at most: the whole may not fit the host.
            count = min(
                (view.shape or (1,))[-1],
                _SAMPLED_BYTES // max(abs((view.strides or (1,))[-1]), 1) + 1,
            )
            view = DeviceView(view.ptr, (count,), view.strides[-1:] or None, view.dtype, view)
            view = fetch(view)
        magnitude = check.magnitude(np.asarray(view).view(view.dtype.name))
    dtypes = [view.dtype for view in views]
    return Tolerance.of(rtol, atol, dtypes, input_size=size, input_magnitude=magnitude)
