"""Arguments that a race may run on as often as it likes, while the caller's stay as they were."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from .. import _numba
from .._arrays import DeviceView, View, address, is_numba_array, view_of
from .._backends.pointers import Uncharted
from .._backends.regions import (
    Copies,
    NoRoom,
    Region,
    RegionCopy,
    identity,
    is_gapless,
    is_readonly,
    nbytes,
    regions,
    span,
    view_at,
)
from .._call import SCALAR_TYPES, Call, Meta, is_plain_container, is_transfer_hint, mapped
from .._gpu import DriverError
from .._source.checksum import is_opaque
from . import elements


@dataclasses.dataclass
class Slot:
    """One array among the arguments."""

    argument: str
    label: str  # Such as "out" or "outs[1]".
    value: Any  # As the caller passed it.
    view: View  # What a run works on.
    before: View  # Holds the caller's values throughout the race.
    writable: bool
    movable: bool  # Whether we can make another array of its kind, to pass in its place.


class ScratchCall:
    """A call that can be run again and again, while the caller's arguments keep their values.

    A written array is replaced by a copy. Where we cannot make one, as of a tensor, or where it
    would be larger than what is written, as of a slice with gaps, runs use the array itself, and
    its elements are put back from a backup. Raises `NoRoom` if that fits nowhere.

    Args:
        names: The arguments that may hold arrays.
        writable: Those that a run may change.
        outputs: Arrays with gaps. An argument within the span of one writes only its elements.
    """

    def __init__(
        self, call: Call, names: Collection[str], writable: Collection[str], outputs: Sequence[View]
    ) -> None:
        self._original, self._names = call, names
        self.slots, holders = _slots_of(call, names, writable)
        for name in writable:
            if isinstance(call.arguments.get(name), Iterator):  # Files are iterators too.
                raise NoRoom(f"{name} is an iterator or a file, which a race would use up")
            if isinstance(call.arguments.get(name), Uncharted):
                raise NoRoom(f"{name} is an address in no allocation that the driver knows")
        for slot in self.slots:
            if slot.writable and (output := _output_behind(slot.view, outputs)) is not None:
                slot.view = slot.before = output
                slot.movable = False
        self._keepers = [_keeper(holder) for holder in holders]
        if not call.on_gpu:
            self._keepers.append(_numba.random_state_keeper())
        self.size = sum(
            min(region.size, sum(map(nbytes, region.views)))
            for region in regions(slot.view for slot in self.slots)
        )
        self._copies: list[RegionCopy] = []
        self._backups: dict[Hashable, Slot] = {}
        self._staged: Copies | None = None
        self._standing_in: dict[int, Any] = {}

    def __enter__(self) -> ScratchCall:
        for region in regions(slot.view for slot in self.slots):
            self._protect(region)
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._put_back(is_last=True)
        except KeyboardInterrupt:
            self._put_back(is_last=True)
            raise

    @property
    def holds_memory(self) -> bool:
        return bool(self._copies or self._backups or self._staged)

    def _protect(self, region: Region) -> None:
        slots = [slot for slot in self.slots if any(slot.view is view for view in region.views)]
        written = {identity(slot.view): slot for slot in slots if slot.writable}
        if not written:
            return
        is_small = region.size <= sum(nbytes(slot.view) for slot in written.values())
        if is_small and all(slot.movable for slot in slots):
            with contextlib.suppress(NoRoom):
                self._copies.append(own := RegionCopy(region, region.on_gpu).load())
                for slot in slots:
                    slot.view = own.view(slot.view)
                    self._standing_in[id(slot.value)] = _like(slot.value, slot.view)
                return
        backups = {key: elements.snapshot(slot.view) for key, slot in written.items()}
        for slot in slots:
            slot.before = backups.get(identity(slot.view), slot.view)
        self._backups |= written

    def _put_back(self, is_last: bool = False) -> None:
        for slot in self._backups.values():
            try:
                elements.copy(slot.view, slot.before)
            except DriverError:
                if not is_last:  # A faulted device has lost all its memory anyway.
                    raise
        for put_back in self._keepers:
            put_back()

    def reset(self) -> Call:
        """Put back what the last run changed, and return the call for the next."""
        for own in self._copies:
            own.load()
        self._put_back()
        call = self._original

        def passed(leaf: Any) -> Any:
            return self._standing_in[id(leaf)] if id(leaf) in self._standing_in else _own(leaf)

        arguments = {name: mapped(call.arguments[name], passed) for name in self._names}
        return call.replacing({k: v for k, v in arguments.items() if v is not call.arguments[k]})

    def zero(self, names: Collection[str]) -> None:
        for slot in self.slots:
            if slot.argument in names and slot.writable:
                elements.fill(slot.view, b"\0")

    def _host_arrays(self, only_written: bool) -> list[View]:
        slots = (slot for slot in self.slots if slot.writable or not only_written)
        passed = (self._standing_in.get(id(slot.value), slot.value) for slot in slots)
        return [value for value in passed if isinstance(value, np.ndarray)]

    def stage(self) -> None:
        """Move the host arrays to the GPU for CUDA kernels, if they fit, once for all launches."""
        with contextlib.suppress(NoRoom):
            if arrays := self._host_arrays(only_written=False):
                self._staged = Copies(arrays, on_gpu=True, share=0.9)

    def upload(self, operands: Meta) -> Meta:
        """The operands of a run, with the staged arrays in place of the host's."""
        if self._staged is None:
            return operands
        self._staged.load(self._host_arrays(only_written=True))
        return self._staged.moved(dict(operands))

    def download(self) -> None:
        if self._staged:
            self._staged.store(self._host_arrays(only_written=True))


def _output_behind(view: View, outputs: Sequence[View]) -> View | None:
    """The array with gaps that `view` stands for, with the type of `view` if that fits."""
    own = span(view)
    for output in outputs:
        whole = span(output)
        is_within = whole.start <= own.start < own.stop <= whole.stop
        if is_within and type(view) is type(output) and not is_gapless(output):
            dtype = (view if view.dtype.itemsize == output.dtype.itemsize else output).dtype
            return view_at(address(output), output.shape, output.strides, dtype, output)
    return None


def on_host(call: Call, names: Collection[str]) -> tuple[Meta, list[Slot]]:
    """The arguments with every array copied to the host, and the slots of those copies."""
    slots, _ = _slots_of(call, names, names)
    moved = Copies((slot.view for slot in slots), on_gpu=False, share=0.5).moved
    for slot in slots:
        view = slot.view
        slot.view = moved(view) if nbytes(view) else np.empty(view.shape, view.dtype)
    copies = {id(slot.value): slot.view for slot in slots}

    def own(leaf: Any) -> Any:
        if id(leaf) in copies:
            return copies[id(leaf)]
        is_mutable = isinstance(leaf, dict | list | set | np.random.Generator) or _attributes(leaf)
        return copy.deepcopy(leaf, dict(copies)) if is_mutable else _own(leaf)

    return call.arguments | {name: mapped(call.arguments[name], own) for name in names}, slots


def _slots_of(
    call: Call, names: Collection[str], writable: Collection[str]
) -> tuple[list[Slot], list[Any]]:
    """The arrays in the arguments `names`, and the objects that hold them or other state.

    Plain containers are not among those objects, since a run gets new ones.
    """
    slots: list[Slot] = []
    holders: dict[int, Any] = {}
    pending = [(name, name, call.arguments[name], True) for name in reversed(list(names))]
    while pending:
        argument, label, value, direct = pending.pop()
        if (view := plain_view(value)) is not None:
            ours = type(value) in (np.ndarray, np.recarray, np.void, DeviceView)
            may_write = argument in writable and not is_readonly(view)
            movable = direct and (ours or is_numba_array(value))
            slots.append(Slot(argument, label, value, view, view, may_write, movable))
            if not isinstance(value, np.ma.MaskedArray):
                continue
        if not (direct := direct and is_plain_container(value)):
            if argument not in writable or id(value) in holders:
                continue
            holders[id(value)] = value
        found = [(text, item) for text, item in _parts(value) if type(item) not in SCALAR_TYPES]
        pending += [(argument, label + text, item, direct) for text, item in reversed(found)]
    return slots, [value for value in holders.values() if type(value) not in SCALAR_TYPES]


def plain_view(value: Any) -> View | None:
    """The memory of an array of any kind, unless it holds Python objects."""
    if isinstance(value, bytearray | memoryview) or type(value).__module__ == "array":
        return np.asarray(memoryview(value))
    if getattr(value, "requires_grad", False) is True:  # A parameter of a model.
        value = value.detach()
    view = view_of(value.value if is_transfer_hint(value) else value)
    if view is None or view.dtype.hasobject:
        return None
    return np.asarray(view) if isinstance(view, np.ndarray) else view


def _is_state(value: Any) -> bool:
    """Whether `value` is something other than plain memory that a run may change."""
    if isinstance(value, np.ndarray):
        return value.dtype.hasobject
    is_typed = type(value).__module__.startswith("numba.typed")
    return is_typed or isinstance(value, np.random.RandomState)


def _own(value: Any) -> Any:
    if not _is_state(value):
        return value
    if type(value).__module__.startswith("numba.typed"):
        value = value.copy()
        for key, item in list(value.items() if hasattr(value, "items") else enumerate(value)):
            if isinstance(item, np.ndarray) or _is_state(item):
                value[key] = item.copy() if isinstance(item, np.ndarray) else _own(item)
        return value
    return value.copy() if hasattr(value, "copy") else copy.deepcopy(value)


def _like(value: Any, view: View) -> Any:
    """`view` as the same kind of array as `value`."""
    if isinstance(view, DeviceView):
        return (
            view
            if type(value) is DeviceView
            else view.to_numba(record=type(value).__name__ == "DeviceRecord")
        )
    return view[()] if isinstance(value, np.void) else view.view(type(value))


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What `value` holds, each after the text that reaches it: `[0]` or `.name`."""
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in list(value.items()))
    elif isinstance(value, tuple | list | collections.deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    yield from ((f".{name}", item) for name, item in _attributes(value).items())


def _attributes(value: Any) -> dict[str, Any]:
    """The attributes of the user's own objects, but not those of loggers, files and the like."""
    kind = type(value)
    if fields := getattr(getattr(value, "_numba_type_", None), "struct", None):  # A jitclass.
        return {name: getattr(value, name) for name in fields}
    is_data = isinstance(value, SimpleNamespace | np.ma.MaskedArray)
    is_data |= kind.__module__.startswith("torch.nn.modules")
    if isinstance(value, type) or (is_opaque(kind.__module__) and not is_data):
        return {}
    found = dict(getattr(value, "__dict__", ()))
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if type(member).__name__ == "member_descriptor" and "__slots__" in vars(base):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def _keeper(value: Any) -> Callable[[], None]:
    """A function that makes `value` hold the same objects again as it does now."""
    named = _attributes(value)
    items: Any = None
    if isinstance(value, dict | list | set | collections.deque):
        items = _items(value)
    random: Any = value.bit_generator if isinstance(value, np.random.Generator) else None
    state = random and random.state

    def put_back() -> None:
        if random:
            random.state = state
        if items is not None and not _same(_items(value), items):
            value.clear()
            if isinstance(value, dict):
                for key, item in zip(items[::2], items[1::2], strict=True):
                    value[key] = item
            else:
                (value.update if isinstance(value, set) else value.extend)(items)
        now = _attributes(value)
        for name in now.keys() - named.keys():
            object.__delattr__(value, name)
        for name, item in named.items():
            if name not in now or now[name] is not item:
                object.__setattr__(value, name, item)

    return put_back


def _items(value: Any) -> list[Any]:
    return (
        [part for pair in value.items() for part in pair] if isinstance(value, dict) else [*value]
    )


def _same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
