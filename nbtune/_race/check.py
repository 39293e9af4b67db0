"""The output check: which configs agree, and whom to believe when they do not.

It keeps the outputs of one config at a time, and runs a config again to see its outputs again.
"""

from __future__ import annotations

import cmath
import dataclasses
import functools
import inspect
import math
import numbers
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from .. import _numba_cuda
from .._arrays import DeviceView, View, address, is_inexact
from .._backends.regions import NoRoom, derived, identity, is_readonly, regions, share_bytes
from .._call import Call, leaves
from .._candidates import Entry
from .._options import Options
from .._spec import KernelSpec
from . import elements
from .elements import Bounds, are_equal, at_hand, fields, sample, widened
from .runs import TrialRunner
from .scratch import Slot, on_host, plain_view

T = TypeVar("T")
Outputs = dict[str, View]  # By label, such as "out" or "the result[1]".

_RETURNED = "the result"
_EPSILON = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "complex64": 2.0**-23}
_RTOL = {2.0**-7: 4e-2, 2.0**-10: 1e-2}
_LOOSEST_RTOL = 0.1
_RANDOM_STATE = ("s0", "s1")  # The fields of the states of `numba.cuda.random`.
_MOST_TERMS, _SAMPLED_TERMS = 1 << 24, 1 << 14
_MOST_REUSE_TRIES, _REUSE_PATIENCE_S = 24, 0.5
_MOST_SINGLY = 1000  # A longer list of numbers is compared as one array.
_UNFINISHED = 0.25  # A config that leaves this share of an output untouched has not done the job.


class Attempt(Protocol):
    """Calls `action`, which runs `entry`. Gives None if that fails, and takes the entry out."""

    def __call__(self, entry: Entry, action: Callable[[], T], /) -> T | None: ...


def tolerances(options: Options, call: Call) -> list[float | None]:
    """`rtol` and `atol` for a call. None is the default, and infinity compares nothing."""
    return [t(call.arguments) if callable(t) else t for t in (options.rtol, options.atol)]


class _Tolerance:
    """How far two right answers may lie apart.

    Without `rtol` and `atol` it follows from the rounding of the coarsest of the `arrays`. Where
    an output is much smaller than the input it is taken for a sum, and gets room for what the
    order of adding does to that input's values.
    """

    def __init__(self, rtol: float | None, atol: float | None, arrays: Sequence[View]) -> None:
        self._rtol, self._atol = rtol, atol
        self._input_size = max((view.size for view in arrays), default=1)
        self._epsilon = max((_epsilon(view.dtype) for view in arrays), default=2.0**-52)
        inexact = (view for view in arrays if is_inexact(view.dtype) and view.size)
        largest = fields(max(inexact, key=lambda view: view.size, default=np.ones(1)))[0]
        self._summing = functools.cache(lambda terms: _summing_error(largest, terms))

    def bounds(self, got: View, expected: View) -> Bounds | None:
        """None where values must be equal."""
        rtol, atol, cancelling = self._rtol, self._atol, 0.0
        if not is_inexact(got.dtype) and not is_inexact(expected.dtype):
            return None if rtol is atol is None else (rtol or 0, atol or 0)
        epsilon = max(self._epsilon, _epsilon(expected.dtype))
        if rtol is None:
            terms = self._input_size // max(expected.size, 1)
            relative, cancelling = self._summing(terms) if terms > 4 else (0.0, 0.0)
            rtol = max(_RTOL.get(epsilon, math.sqrt(epsilon)), min(relative, _LOOSEST_RTOL))
        if atol is None:  # Values near zero come from cancelling, and keep the larger ones' error.
            with np.errstate(all="ignore"):
                sizes = np.abs(widened(sample(expected))).astype(np.float64)
            sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
            small, large = np.quantile(sizes, [0.25, 0.9]).tolist() if sizes.size else (0.0, 0.0)
            atol = max(rtol * small, min(rtol, 512 * epsilon) * large, cancelling)
        return rtol, atol


def _epsilon(dtype: np.dtype[Any]) -> float:
    if dtype.names and not is_inexact(dtype):
        return max(_epsilon(dtype[name].base) for name in dtype.names)
    return _EPSILON.get(dtype.name, 2.0**-52)


def _summing_error(array: View, terms: int) -> tuple[float, float]:
    """The relative and the absolute error to allow in a sum of so many values like `array`'s."""
    with np.errstate(all="ignore"):
        values = widened(sample(array, _SAMPLED_TERMS))
        values, epsilon = values[np.isfinite(values)], _epsilon(values.dtype)
        relative, sizes = 4 * epsilon * math.sqrt(terms), np.abs(values[:terms])
        if not sizes.any():
            return relative, 0.0
        repeats = round(min(terms, _MOST_TERMS) / sizes.size)
        # Equal terms all round the same way: one by one, a million times 0.1 is off by 1%.
        for added in (sizes, sizes * sizes):
            running = added[:0]
            for _ in range(repeats):
                running = np.cumsum(np.concatenate([running, added]))[-1:]
            error = abs(running[0] / (repeats * added.sum(dtype=np.float64)) - 1)
            relative = max(relative, 3 * float(np.nan_to_num(error, posinf=0)))
        total = float(sizes.sum(dtype=np.float64))
        cancels = abs(values[:terms].sum()) < total / 2
    return relative, epsilon * total * repeats * cancels


def _marker(dtype: np.dtype[Any], is_second: bool) -> bytes:
    """What to fill an output with, to see what a config leaves unwritten.

    For floats it is a NaN that no arithmetic gives. A narrow integer may well equal any one marker.
    """
    if not _is_narrow(dtype):
        return b"\xa5" if dtype.kind in "iu" else b"\xfd\xff"
    return b"\0" if is_second else b"\1" if dtype.kind == "b" else b"\xa5"


def _is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize < 4 and not is_inexact(dtype)


def _is_number(dtype: np.dtype[Any]) -> bool:
    is_long = dtype.char in "gG"  # No one pattern is a NaN in all the formats of `long double`.
    return (dtype.kind in "biu" or is_inexact(dtype)) and dtype.isnative and not is_long


@dataclasses.dataclass
class _Flaws:
    """How one config's outputs differ from another's. The counts are of elements that differ."""

    reason: str = ""  # The first difference in words, if there is any.
    garbage: int = 0  # Left as the allocator gave them.
    untouched: int = 0  # Left as they were, garbage included.
    unfinished: float = 0.0  # The largest share of an output that is untouched.
    nan: int = 0
    infinite: int = 0


@dataclasses.dataclass
class _Group:
    """Configs whose outputs agree with those of the first."""

    members: list[Entry]
    votes: int


class Verifier:
    """Finds the entries whose outputs are wrong.

    Args:
        compared: The arguments that hold outputs.
        read: Those that the code may read, or None if the code cannot be seen into.
    """

    def __init__(
        self,
        spec: KernelSpec,
        call: Call,
        runner: TrialRunner,
        attempt: Attempt,
        compared: Collection[str],
        read: Collection[str] | None,
    ) -> None:
        self._spec, self._call, self._runner, self._attempt = spec, call, runner, attempt
        self._arrays = slots = [slot for slot in runner.scratch.slots if slot.view.size]
        slots = [slot for slot in slots if slot.view.dtype.names != _RANDOM_STATE]
        draws, self._arrays = len(slots) < len(self._arrays), slots
        self._slots = [s for s in slots if s.writable and s.argument in compared]
        self._inputs = [s for s in slots if read is None or s.argument in read]
        self._is_opaque, self._is_declared = read is None, spec.options.outputs is not None
        self._zeroed = {n for c in spec.candidates for n in c.options.reset_to_zero or ()}
        rtol, atol = tolerances(spec.options, call)
        # Which thread draws for which element follows from the config, so any number may be right.
        self._is_random = draws and rtol is atol is spec.options.reference is None
        if self._is_random:
            rtol, atol = 0.0, 1e300
        self._tolerance = _Tolerance(rtol, atol, [slot.before for slot in slots])
        self._wrong: dict[Entry, str] = {}
        self._stale: set[str] = set()  # The outputs that held much of the answer beforehand.
        self._returns_narrow = False

    def losers(self, votes: Mapping[Entry, int]) -> dict[Entry, str]:
        """The wrong entries, and what each got wrong. One may stand for several, by its votes."""
        self._votes, self._standing = votes, list(votes)
        self._start([], [], is_second=False)
        if reference := self._spec.options.reference:
            self._ask(reference)
        unread = [slot for slot in self._slots if self._is_markable(slot)]
        if not reference or (unread and len(self._standing) > 1):
            self._start(unread, [], is_second=False)
            self._vote()
        # A config that skips part of an output looks right if the answer was there already. One
        # that may be read could hold positions or indices, so it only gets its rows reversed.
        stale = [slot for slot in self._slots if slot.label in self._stale]
        is_unsure = self._returns_narrow or any(_is_narrow(slot.view.dtype) for slot in unread)
        if (stale or is_unsure) and len(self._standing) > 1:
            self._start(unread, stale, is_second=True)
            self._vote()
        return self._wrong

    def _is_markable(self, slot: Slot) -> bool:
        if slot.argument in self._zeroed or not _is_number(slot.view.dtype):
            return False
        return not any(share_bytes(slot.view, other.view) for other in self._inputs)

    def _start(self, marked: list[Slot], reversed_: list[Slot], is_second: bool) -> None:
        """Choose what the outputs hold before each run of a round."""
        self._is_second = is_second
        self._markers = {slot.label: _marker(slot.view.dtype, is_second) for slot in marked}
        self._reversed = {slot.label: _reversed(slot.before) for slot in reversed_}
        self._before: Outputs = {}
        for slot in self._slots:
            before = self._reversed.get(slot.label, slot.before)
            if pattern := b"\0" if slot.argument in self._zeroed else self._markers.get(slot.label):
                before = elements.constant(slot.view, pattern)
            self._before[slot.label] = at_hand(before)

    def _set_outputs(self) -> None:
        for slot in self._slots:
            if slot.label in self._markers:
                elements.fill(slot.view, self._markers[slot.label])
            elif slot.label in self._reversed:
                elements.copy(slot.view, self._reversed[slot.label])

    def _run(self, entry: Entry, look: Callable[[Outputs], T]) -> T | None:
        """What `look` makes of an entry's outputs, or None if the entry fails."""
        if entry not in self._standing:
            return None
        found = self._attempt(entry, functools.partial(self._observe, entry, look))
        if found is None:
            self._standing.remove(entry)
        return found

    def _observe(self, entry: Entry, look: Callable[[Outputs], T]) -> T:
        """Run an entry, so that what it leaves unwritten in a new array is no earlier answer.

        Arrays that two runs return in different memory are new. We mark those before we let them
        go, and the run that counts is the first to get marked memory from the allocator.
        """
        running = functools.partial(self._runner.running, entry, self._set_outputs)
        deadline = time.monotonic() + _REUSE_PATIENCE_S
        with running() as first:
            if not (made := self._own_arrays(first)):
                return self._look(first, look)
        with running() as second:
            others = self._own_arrays(second)
            new = [n for n in made if n in others and _are_apart(made[n], others[n])]
            marked = self._mark(_views(made, new) + _views(others, new))
        del first, second, made, others
        for tries_left in range(_MOST_REUSE_TRIES, -1, -1):
            if any(on_gpu for on_gpu, _ in marked):
                _numba_cuda.free_pending()
            with running() as last:
                views = _views(self._own_arrays(last), new)
                if not tries_left or _places(views) <= marked or time.monotonic() > deadline:
                    found = self._look(last, look)
                    self._mark(views)
                    break
                marked |= self._mark(views)
            del last, views
        return found

    def _own_arrays(self, returned: object) -> dict[str, object]:
        """The writable arrays in a return value that are not views of the arguments."""
        found = {}
        for name, leaf in _labelled(returned).items():
            view = plain_view(leaf)
            if view is None or not view.size or is_readonly(view):
                continue
            is_apart = all(len(regions([view, slot.view])) == 2 for slot in self._arrays)
            if is_apart and (_is_number(view.dtype) or view.dtype.names):
                found[name] = leaf
        return found

    def _mark(self, views: list[View]) -> set[tuple[bool, int]]:
        for view in views:
            self._returns_narrow |= _is_narrow(view.dtype)
            elements.fill(view, _marker(view.dtype, self._is_second))
        return _places(views)

    def _look(self, returned: object, look: Callable[[Outputs], T]) -> T:
        try:
            outputs = {slot.label: slot.view for slot in self._slots} | _returned(returned)
            return look({label: at_hand(view) for label, view in outputs.items()})
        except MemoryError as error:  # Ours, not the config's.
            raise NoRoom(str(error)) from None

    def _changed(self, outputs: Outputs) -> Outputs:
        """The outputs that are returned, or that a run did not leave as they were."""
        return {
            label: view
            for label, view in outputs.items()
            if label not in self._before or not are_equal(view, self._before[label])
        }

    def _kept(self, outputs: Outputs) -> Outputs:
        """Copies that outlast the run."""
        copies: dict[Hashable, View] = {}
        changed = self._changed(outputs)
        for view in changed.values():
            if identity(view) not in copies:
                copies[identity(view)] = elements.snapshot(view)
        self._note_stale(outputs)
        return self._before | {label: copies[identity(view)] for label, view in changed.items()}

    def _note_stale(self, outputs: Outputs) -> None:
        for slot in self._slots if self._is_declared and not self._is_second else ():
            may_move = slot.argument not in self._zeroed and not self._is_markable(slot)
            if may_move and is_inexact(slot.view.dtype) and slot.view.size > 1:
                after, old = (sample(fields(o[slot.label])[0]) for o in (outputs, self._before))
                moved = elements.tally(after, old, old, self._tolerance.bounds(after, old), False)
                is_fresh = moved.wrong > (1 - _UNFINISHED) * after.size
                if not is_fresh and not are_equal(slot.before, _reversed(slot.before)):
                    self._stale.add(slot.label)

    def _flaws(self, got: Outputs, expected: Outputs, are_samples: bool = False) -> _Flaws:
        flaws = _Flaws()
        for label in {**expected, **got}:
            ours, theirs = (side.get(label, self._before.get(label)) for side in (got, expected))
            if ours is None or theirs is None:
                reason = f"is {'missing' if ours is None else 'extra'}"
            elif ours.shape != theirs.shape or len(fields(ours)) != len(fields(theirs)):
                reason = f"is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
            else:
                reason = self._compare(_RETURNED if are_samples else label, ours, theirs, flaws)
            flaws.reason = flaws.reason or (reason and f"{label} {reason}")
        return flaws

    def _compare(self, label: str, got: View, expected: View, flaws: _Flaws) -> str:
        """Add one output's flaws to `flaws`, and say what they are."""
        if got is expected or not got.size or are_equal(got, expected):
            return ""
        is_returned = label not in self._before
        marked = label in self._markers or (is_returned and _is_number(got.dtype))
        marker = _marker(got.dtype, self._is_second)
        before = elements.constant(got, marker) if is_returned else self._before[label]
        wrong, example = 0, ""
        for ours, theirs, old in zip(*map(fields, (got, expected, before)), strict=True):
            if self._is_random and not is_inexact(ours.dtype):
                continue
            found = elements.tally(ours, theirs, old, self._tolerance.bounds(ours, theirs), marked)
            if not found.wrong:
                continue
            untouched = found.untouched + found.zero * is_returned  # Fresh pages hold zeros.
            if marked and not _is_narrow(ours.dtype) and (is_returned or self._was_blank(label)):
                flaws.garbage += found.untouched
            flaws.untouched += untouched
            flaws.unfinished = max(flaws.unfinished, untouched / ours.size)
            flaws.nan += found.nan
            flaws.infinite += found.infinite
            a, b = (_spelled(view, found.example, marker * marked) for view in (ours, theirs))
            example = example or f"{a} for {b} at {list(found.example)}"
            wrong += found.wrong
        return f"differs in {wrong} of {got.size} values, such as {example}" if wrong else ""

    def _was_blank(self, label: str) -> bool:
        """Whether the caller's array is full of NaN, as one that only waits for results may be."""
        before = next(fields(slot.before)[0] for slot in self._arrays if slot.label == label)
        with np.errstate(all="ignore"):
            return is_inexact(before.dtype) and bool(np.isnan(widened(sample(before))).all())

    def _vote(self) -> None:
        """Take out the entries that disagree with the largest group that is not plainly broken."""
        groups, reasons = self._groups()
        if len(groups) < 2:
            return
        contenders = sorted(groups, key=lambda group: -group.votes)
        trusted = contenders.pop(0)
        while rival := self._overruling(trusted, groups, contenders, reasons):
            contenders.remove(trusted := rival)
        after = ", on other old contents" * self._is_second
        for entry in [entry for entry in self._standing if entry not in trusted.members]:
            self._wrong[entry] = reasons.get(entry, "its outputs change from run to run") + after
            self._standing.remove(entry)

    def _groups(self) -> tuple[list[_Group], dict[Entry, str]]:
        """The entries in groups that agree, and how those outside the first differ from it."""
        groups: list[_Group] = []
        reasons: dict[Entry, str] = {}
        samples: dict[Entry, Outputs] = {}  # These spare most runs when many entries disagree.

        def judge(entry: Entry, kept: Outputs, outputs: Outputs) -> str:
            if (reason := self._flaws(outputs, kept).reason) and entry not in samples:
                samples[entry] = {label: sample(view) for label, view in outputs.items()}
                reasons[entry] = reason
            return reason

        pending = list(self._standing)
        while pending:
            members, alike = [first := pending.pop(0)], list(pending)
            if first in samples:
                alike = [
                    e for e in alike if not self._flaws(samples[e], samples[first], True).reason
                ]
            kept = self._run(first, self._kept) if alike or first not in samples else {}
            if kept is None:
                continue
            members += [e for e in alike if self._run(e, functools.partial(judge, e, kept)) == ""]
            del kept
            groups.append(_Group(members, sum(self._votes[entry] for entry in members)))
            pending = [e for e in pending if e not in members and e in self._standing]
        return groups, reasons

    def _overruling(
        self, trusted: _Group, groups: list[_Group], rivals: list[_Group], reasons: dict[Entry, str]
    ) -> _Group | None:
        """The first of `rivals` beside which `trusted` is plainly broken. Updates `reasons`."""
        kept = self._run(trusted.members[0], self._kept)
        if kept is None:
            return next(iter(rivals), None)

        def both(outputs: Outputs) -> tuple[_Flaws, _Flaws]:
            return self._flaws(kept, outputs), self._flaws(outputs, kept)

        for group in [*rivals, *(g for g in groups if g is not trusted and g not in rivals)]:
            if found := self._run(group.members[0], both):
                if group in rivals and self._is_broken(*found, group.votes >= trusted.votes):
                    return group
                reasons |= dict.fromkeys(group.members if found[1].reason else (), found[1].reason)
        return None

    def _is_broken(self, ours: _Flaws, theirs: _Flaws, is_tie: bool) -> bool:
        if bool(ours.garbage) != bool(theirs.garbage):
            return bool(ours.garbage)
        if ours.nan and not (theirs.nan or theirs.untouched) and self._has_finite_input:
            return True
        if not is_tie or abs(ours.unfinished - theirs.unfinished) >= _UNFINISHED:
            return is_tie and ours.unfinished > theirs.unfinished
        return bool(ours.nan + ours.infinite) and not theirs.nan + theirs.infinite

    @functools.cached_property
    def _has_finite_input(self) -> bool:
        scalars = (x for x in leaves(self._call.arguments) if isinstance(x, numbers.Complex))
        if not all(isinstance(x, numbers.Integral) or cmath.isfinite(x) for x in scalars):
            return False
        for slot in self._inputs:
            is_declared = self._is_opaque and self._is_declared
            if slot.label in self._before and (is_declared or self._was_blank(slot.label)):
                continue
            for part in (at_hand(part) for part in fields(slot.before) if is_inexact(part.dtype)):
                zero = elements.constant(part, b"\0")
                found = elements.tally(part, zero, zero, (0, 1e300), marked=False)
                if found.nan or found.infinite:
                    return False
        return True

    def _ask(self, reference: Callable[..., object]) -> None:
        """Take out the entries that disagree with the user's reference."""
        spec = self._spec
        arguments, slots = on_host(self._call, spec.typed)
        for slot in slots:
            if slot.argument in self._zeroed and slot.writable:
                elements.fill(slot.view, b"\0")
        if spec.takes_stream and "stream" not in inspect.signature(reference).parameters:
            del arguments["stream"]
        bound = inspect.BoundArguments(spec.signature, arguments)
        returned = _returned(reference(*bound.args, **bound.kwargs))
        after = {slot.label: slot.view for slot in slots}
        for slot in () if self._is_declared else self._arrays:
            # The reference may write what no config does.
            if slot.label not in self._before and not are_equal(after[slot.label], slot.before):
                self._before[slot.label] = slot.before
        written = self._changed({label: after[label] for label in self._before})
        del arguments, slots, bound, after

        def judge(outputs: Outputs) -> str:
            self._note_stale(outputs)
            return self._flaws(outputs, self._expected(outputs, written, returned)).reason

        for entry in list(self._standing):
            if reason := self._run(entry, judge):
                self._wrong[entry] = f"{reason} in the reference"
                self._standing.remove(entry)

    def _expected(self, outputs: Outputs, written: Outputs, returned: Outputs) -> Outputs:
        """What the reference wrote and returned, under the labels of a config's `outputs`."""
        theirs = {name: value for name, value in outputs.items() if name not in self._before}
        if theirs and (returned or written):
            return written | (returned or theirs)
        if written:
            return written
        # The reference returned what the kernel writes into its last outputs.
        changed = self._changed(outputs)
        names = [name for name in self._before if name in changed] or list(self._before)
        if not returned or len(names) < len(returned):
            return returned
        expected = dict(zip(names[-len(returned) :], returned.values(), strict=True))
        for name, value in expected.items():
            if value.size == self._before[name].size:
                expected[name] = elements.read(value).reshape(self._before[name].shape)
        return expected


def _views(arrays: Mapping[str, object], names: Collection[str]) -> list[View]:
    views = (plain_view(array) for name, array in arrays.items() if name in names)
    return [view for view in views if view is not None]


def _places(views: list[View]) -> set[tuple[bool, int]]:
    return {(isinstance(view, DeviceView), address(view)) for view in views}


def _are_apart(a: Any, b: Any) -> bool:
    """Whether two arrays lie in different allocations, rather than in one that outlives them."""
    if hasattr(a, "untyped_storage"):  # PyTorch's
        return bool(a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr())
    roots = []
    for root in (a, b):
        while plain_view(base := getattr(root, "base", None)) is not None:
            root = base
        roots.append(plain_view(root))
    return len(regions(root for root in roots if root is not None)) == 2


def _reversed(view: View) -> View:
    axis = next(axis for axis, size in enumerate(view.shape) if size > 1)
    return derived(view, lambda array: np.flip(array, axis))


def _spelled(view: View, index: tuple[int, ...], marker: bytes) -> str:
    place: Any = (*index, ...)
    value = elements.read(derived(view, lambda array: array[place]))
    is_marker = not _is_narrow(view.dtype) and marker and not value.tobytes().replace(marker, b"")
    return "nothing written" if is_marker else str(value[()])


def _returned(value: object) -> Outputs:
    """The arrays and numbers in a return value. Anything else is not compared."""
    found = {}
    for name, leaf in _labelled(value).items():
        view = plain_view(np.asarray(leaf) if isinstance(leaf, numbers.Number | np.bool_) else leaf)
        if view is not None:
            found[name] = view
    return found


def _labelled(returned: object) -> dict[str, object]:
    items = _in_order(returned)
    return {f"{_RETURNED}[{n}]" if n else _RETURNED: item for n, item in enumerate(items)}


def _in_order(value: Any, within: tuple[int, ...] = ()) -> list[object]:
    if id(value) in within:
        return []
    within = *within, id(value)
    is_typed = type(value).__module__.startswith("numba.typed")
    if isinstance(value, dict) or (is_typed and isinstance(value, Mapping)):
        value = [value[key] for key in sorted(value, key=repr)]
    elif dataclasses.is_dataclass(value) and plain_view(value) is None:
        value = [getattr(value, f.name, None) for f in dataclasses.fields(value) if f.compare]
    elif is_typed:
        value = list(value)
    if not isinstance(value, tuple | list):
        return [value]
    if len(value) > _MOST_SINGLY and {*map(type, value)} in ({int}, {float}, {bool}, {complex}):
        array = np.array(value)
        array.flags.writeable = False  # It is ours, so there is no use in marking it.
        if not array.dtype.hasobject:
            return [array]
    return [leaf for item in value for leaf in _in_order(item, within)]
