"""Runs each config once and finds those whose output is wrong."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from .._arrays import DeviceView, view_of
from .._backends.regions import View, fetch
from .._call import Call
from .._candidates import Entry
from .._spec import KernelSpec
from . import check
from .check import Agreement, Array, Tolerance
from .runs import TrialRunner
from .scratch import Slot, on_host

_RETURNED = "the result"
_CHEAP_BYTES = 16 << 20


class Verifier:
    """`hear` each entry's first run, then ask for the `losers`."""

    def __init__(
        self,
        spec: KernelSpec,
        call: Call,
        runner: TrialRunner,
        compared: Collection[str],
        unread: Collection[str],
    ) -> None:
        self._runner, self._unread = runner, unread
        scratch, options = runner.scratch, spec.options
        self._slots = [s for s in scratch.slots if s.writable and s.argument in compared]
        self._declared = options.outputs is not None
        self._zeroed = {n for c in spec.candidates for n in c.options.reset_to_zero or ()}
        scratch.zero(self._zeroed)
        self._before = {slot.label: fetch(slot.view) for slot in self._slots}
        self._tolerance = _tolerance(options, call, scratch.slots)
        self._jury: Agreement[Entry] = Agreement(self._before, self._tolerance)
        self._votes: dict[Entry, int] = {}
        self._wrong: dict[Entry, str] = {}
        self._reference = options.reference and self._refer(spec, call, options.reference)

    def _refer(self, spec: KernelSpec, call: Call, reference: Any) -> tuple[dict[str, Array], Any]:
        """What the reference leaves in the outputs, and what it returns."""
        with on_host(call, spec.typed) as (arguments, slots):
            for slot in slots:
                if slot.argument in self._zeroed and slot.writable:
                    slot.view[...] = 0  # type: ignore[index]
            if spec.takes_stream and "stream" not in inspect.signature(reference).parameters:
                del arguments["stream"]
            bound = inspect.BoundArguments(spec.signature, arguments)
            returned = reference(*bound.args, **bound.kwargs)
            after: Any = {slot.label: slot.view for slot in slots}
        scratch = self._runner.scratch
        for slot in () if self._declared else scratch.slots:
            # The reference may write what no config does.
            is_new = slot.label in after and slot.label not in self._before
            if is_new and not check.same_bytes(after[slot.label], old := scratch.read(slot)):
                self._before[slot.label] = old
        compared = {label: after[label] for label in self._before if label in after}
        return _changed(compared, self._before), _returned(returned)

    def _expected(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """The reference's outputs, to compare with a config's `outputs`."""
        assert self._reference
        written, returned = self._reference
        theirs = {name: value for name, value in outputs.items() if name.startswith(_RETURNED)}
        if theirs and (returned or written):
            return written | (returned or theirs)
        if written:
            return written
        # The reference returned what the kernel writes into its last outputs.
        names = [name for name in self._before if name in outputs] or list(self._before)
        if not returned or len(names) < len(returned):
            return returned
        expected = dict(zip(names[-len(returned) :], returned.values(), strict=True))
        for name, value in expected.items():
            if value.size == self._before[name].size:
                expected[name] = value.reshape(self._before[name].shape)
        return expected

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
            jury: Agreement[Entry] = Agreement(before, self._tolerance)

            def again(entry: Entry) -> None:
                outputs = self._runner.run(entry, self._read(before), contents)
                jury.hear(entry, outputs, self._votes[entry])

            for entry in right:
                attempt(entry, lambda entry=entry: again(entry))  # type: ignore[misc]
            self._wrong |= {e: f"{why}, on other old contents" for e, why in jury.losers().items()}
        return self._wrong

    def _other_contents(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """New contents for outputs that already held much of the answer.

        A config that skips part of such an output looks right. An output that may also be read
        could hold positions or indices, so it only has its own rows moved along.
        """
        contents = {}
        for slot in self._slots:
            old, unread = self._before[slot.label], slot.argument in self._unread
            if not (unread or self._declared) or slot.argument in self._zeroed or not old.size:
                continue
            is_cheap = unread and old.nbytes <= _CHEAP_BYTES
            if (
                not is_cheap
                and slot.label in outputs
                and _is_fresh(outputs[slot.label], old, self._tolerance)
            ):
                continue
            if unread and check.is_inexact(old.dtype):
                plain = old.view(old.dtype.name)
                step = check.magnitude(plain) or 1.0
                with np.errstate(all="ignore"):
                    moved = np.where(np.isfinite(plain), plain + step, step)
                    contents[slot.label] = moved.astype(plain.dtype).view(old.dtype)
            elif unread and old.dtype.kind in "iub":
                contents[slot.label] = ~old
            elif check.is_inexact(old.dtype) and old.ndim:
                rolled = np.roll(old, 1, int(np.argmax(np.array(old.shape) > 1)))
                if not check.same_bytes(rolled, old):
                    contents[slot.label] = rolled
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
    for index, leaf in enumerate(_in_order(value)):
        name = f"{_RETURNED}[{index}]" if index else _RETURNED
        if (view := view_of(leaf)) is not None and not view.dtype.hasobject:
            found[name] = fetch(view)
        elif isinstance(leaf, numbers.Number | np.bool_):
            found[name] = np.asarray(leaf)
    return found


def _in_order(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value, key=repr)]
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in _in_order(item)]
    return [value]


def tolerances(options: Any, call: Call) -> list[float | None]:
    """`rtol` and `atol` for a call. None is the default, and infinity compares nothing."""
    return [t(call.arguments) if callable(t) else t for t in (options.rtol, options.atol)]


def _tolerance(options: Any, call: Call, slots: list[Slot]) -> Tolerance:
    rtol, atol = tolerances(options, call)
    views = [slot.view for slot in slots]
    inexact = [view for view in views if check.is_inexact(view.dtype) and view.size]
    largest = max(inexact, key=lambda view: view.size, default=None)
    return Tolerance(
        rtol,
        atol,
        dtypes=[view.dtype for view in views],
        input_size=max((view.size for view in views), default=1),
        read_input=functools.partial(_some_values, largest),
    )


def _some_values(view: View | None) -> Array:
    """An array's values, or its first rows' if it is huge."""
    if view is None:
        return np.ones(1)
    if view.size > check.MOST_TERMS:
        shape = max(view.shape[0] * check.MOST_TERMS // view.size, 1), *view.shape[1:]
        if isinstance(view, DeviceView):
            view = DeviceView(view.ptr, shape, view.strides, view.dtype, view)
        else:
            view = view[: shape[0]]
    values = np.asarray(view) if isinstance(view, np.ndarray) else fetch(view)
    return values.view(values.dtype.name)
