"""Arguments that a race may run on as often as it likes, while the caller's stay as they were."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from .._arrays import DeviceView, is_numba_array, view_of
from .._backends.regions import (
    Region,
    RegionCopy,
    View,
    clear,
    fetch,
    is_readonly,
    regions,
    staged,
)
from .._call import SCALAR_TYPES, Call, is_plain_container, is_transfer_hint, mapped
from .state import attributes, keeper, parts


class Uncopyable(MemoryError):
    """An argument cannot be protected from a race."""


@dataclasses.dataclass
class Slot:
    """One array among the arguments."""

    argument: str
    label: str  # Such as "out" or "outs[1]".
    value: Any
    view: View
    writable: bool
    movable: bool  # Whether we can make another array of its kind, to pass in its place.


def slots_of(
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
        if (view := _view(value)) is not None:
            ours = type(value) in (np.ndarray, np.recarray, np.void, DeviceView)
            may_write = argument in writable and not is_readonly(view)
            movable = direct and (ours or is_numba_array(value))
            slots.append(Slot(argument, label, value, view, may_write, movable))
            if not isinstance(value, np.ma.MaskedArray):
                continue
        if not (direct := direct and is_plain_container(value)):
            if argument not in writable or id(value) in holders:
                continue
            holders[id(value)] = value
        found = [(text, item) for text, item in parts(value) if type(item) not in SCALAR_TYPES]
        pending += [(argument, label + text, item, direct) for text, item in reversed(found)]
    return slots, [value for value in holders.values() if type(value) not in SCALAR_TYPES]


def _view(value: Any) -> View | None:
    if isinstance(value, bytearray | memoryview) or type(value).__module__ == "array":
        return np.asarray(memoryview(value))
    if getattr(value, "requires_grad", False) is True:  # A parameter of a model.
        value = value.detach()
    view = view_of(value.value if is_transfer_hint(value) else value)
    return None if view is None or view.dtype.hasobject else view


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


class Scratch:
    """A call whose writable arrays are copies, or else are put back from copies on leaving.

    The second way serves arrays that we cannot make, such as tensors, and those whose copy fits
    only on the host. Raises `MemoryError` if it fits nowhere.
    """

    def __init__(self, call: Call, names: Collection[str], writable: Collection[str]) -> None:
        self._original, self._names = call, names
        self.slots, holders = slots_of(call, names, writable)
        for name in writable:
            if isinstance(call.arguments.get(name), Iterator):  # Files are iterators too.
                raise Uncopyable(f"{name} is an iterator or a file, which a race would use up")
        self._keepers = [keeper(holder) for holder in holders]
        self.size = sum(region.size for region in regions(slot.view for slot in self.slots))
        self._copies: list[RegionCopy] = []
        self._backups: list[RegionCopy] = []
        self._staged: list[RegionCopy] = []
        self._staging: Any = None
        self._standing_in: dict[int, Any] = {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Scratch:
        written = {id(slot.view) for slot in self.slots if slot.writable}
        self._cleanup.callback(self._restore_objects)
        try:
            for region in regions(slot.view for slot in self.slots):
                if not written.isdisjoint(map(id, region.views)):
                    self._protect(region)
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.close()

    def _protect(self, region: Region) -> None:
        slots = [slot for slot in self.slots if any(slot.view is view for view in region.views)]
        try:
            twin = RegionCopy(region, region.on_gpu)
        except MemoryError:
            if not region.on_gpu:
                raise
            twin = RegionCopy(region, on_gpu=False)
        self._cleanup.callback(twin.free)
        twin.load()
        if twin.on_gpu == region.on_gpu and all(slot.movable for slot in slots):
            self._copies.append(twin)
            views = {id(view): twin.view(view) for view in region.views}
            for slot in slots:
                slot.view = views[id(slot.view)]
                self._standing_in[id(slot.value)] = _like(slot.value, slot.view)
        else:
            self._backups.append(twin)
            self._cleanup.callback(_put_back, twin)

    def stage(self) -> None:
        """Move the host arrays to the GPU for CUDA kernels, if they fit, once for all launches."""
        with contextlib.suppress(MemoryError):
            views = [slot.view for slot in self.slots if isinstance(slot.value, np.ndarray)]
            self._staging = self._cleanup.enter_context(staged(views, share=0.9))
            written = {id(slot.view) for slot in self.slots if slot.writable}
            twins = self._staging.twins
            self._staged = [t for t in twins if not written.isdisjoint(map(id, t.region.views))]

    def _restore_objects(self) -> None:
        for put_back in self._keepers:
            put_back()

    def reset(self) -> Call:
        """Put back what the last run changed, and return the call for the next."""
        for twin in self._copies:
            twin.load()
        for twin in self._backups:
            twin.store()
        self._restore_objects()
        call = self._original

        def own(leaf: Any) -> Any:
            return self._standing_in[id(leaf)] if id(leaf) in self._standing_in else _own(leaf)

        arguments = {name: mapped(call.arguments[name], own) for name in self._names}
        return call.replacing({k: v for k, v in arguments.items() if v is not call.arguments[k]})

    def upload(self, call: Call) -> Call:
        """`call`, which `reset` returned, reading its host arrays from where they are staged."""
        if self._staging is None:
            return call
        for twin in self._staged:
            twin.load()
        hosts = {id(self._standing_in.get(id(s.value), s.value)): s.view for s in self.slots}
        operands = mapped(
            call.operands,
            lambda leaf: hosts.get(id(leaf), leaf) if isinstance(leaf, np.ndarray) else leaf,
        )
        return dataclasses.replace(call, converted=self._staging.moved(operands))

    def download(self) -> None:
        for twin in self._staged:
            twin.store()

    def read(self, slot: Slot) -> np.ndarray[Any, Any]:
        """A slot's values. On the host they are not a copy."""
        return np.asarray(slot.view) if isinstance(slot.view, np.ndarray) else fetch(slot.view)

    def zero(self, names: Collection[str]) -> None:
        for slot in self.slots:
            if slot.argument in names and slot.writable:
                clear(slot.view)


def _put_back(twin: RegionCopy) -> None:
    try:
        twin.store()
    except KeyboardInterrupt:
        twin.store()
        raise
    except Exception:
        if not twin.region.on_gpu:  # A faulted device has lost all its memory anyway.
            raise


@contextlib.contextmanager
def on_host(call: Call, names: Collection[str]) -> Iterator[tuple[dict[str, Any], list[Slot]]]:
    """The arguments with every array copied to the host, and the slots of those copies."""
    slots, _ = slots_of(call, names, names)
    views: dict[int, View] = {}
    for region in regions(slot.view for slot in slots):
        twin = RegionCopy(region, on_gpu=False).load()
        views |= {id(view): twin.view(view) for view in region.views}
    for slot in slots:
        slot.view = views[id(slot.view)] if id(slot.view) in views else fetch(slot.view)
    copies = {id(slot.value): slot.view for slot in slots}

    def own(leaf: Any) -> Any:
        if id(leaf) in copies:
            return copies[id(leaf)]
        is_mutable = isinstance(leaf, dict | list | set | np.random.Generator) or attributes(leaf)
        return copy.deepcopy(leaf, dict(copies)) if is_mutable else _own(leaf)

    yield call.arguments | {name: mapped(call.arguments[name], own) for name in names}, slots
