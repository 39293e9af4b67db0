"""What folded code takes for granted about a call, and how that is read from the arguments."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from mmap import mmap
from typing import Any, NamedTuple

import numpy as np

from ._arrays import DeviceView, Layout, Shape, View, address, extent, view_of
from ._call import SCALAR_TYPES, is_transfer_hint

FOLDED = "folded"  # The name in a config that says whether it is the folded form.
SHORT = 32  # The longest axis that is folded unasked.

_PART = re.compile(r"(\w+)(\.shape(?:\[(-?\d+)\])?)?")

Sizes = tuple[int | None, ...]  # For each axis a number, or None where it is left open.
Value = tuple[Sizes, Sizes] | int | float | None  # An array's shape and strides, or a scalar.


class Premises(NamedTuple):
    """What is true of one call, and so of every call that may run the code that is built on it."""

    names: tuple[str, ...]
    values: tuple[Value, ...]  # For each name.
    apart: tuple[str, ...]  # The arrays that share no memory with any other argument.

    def key(self) -> Iterator[tuple[str, object]]:
        """The values as they stand in a record."""
        for name, value in zip(self.names, self.values, strict=True):
            if not isinstance(value, tuple):
                yield from [(name, value)] * (value is not None)
                continue
            for attribute, sizes in zip(("shape", "strides"), value, strict=True):
                if any(size is not None for size in sizes):
                    yield f"{name}.{attribute}", ["*" if n is None else n for n in sizes]


def parsed(part: str) -> tuple[str, str | None, int | None]:
    """An item of `fold=`: the argument's name, then ".shape..." and the axis if they are there."""
    if not (found := _PART.fullmatch(part.replace(" ", ""))):
        raise ValueError(
            f'fold has {part!r}; it takes the name of an array or a number, as in "w", '
            f'a shape, as in "w.shape", or one axis, as in "x.shape[1]"'
        )
    return found[1], found[2], None if found[3] is None else int(found[3])


class Folding:
    """Reads the premises of calls of one function. Every warm call does so.

    Args:
        parts: The items of `fold=`, or None for the short axes of every array.
        names: The arguments that the compiled code takes, but for raw pointers.
        on_gpu: Whether it runs there. Host arrays are then copied, and may get other strides.
        has_pointers: Whether it takes raw pointers, which could point anywhere.
    """

    def __init__(
        self, parts: Sequence[str] | None, names: Sequence[str], on_gpu: bool, has_pointers: bool
    ) -> None:
        self._names, self._on_gpu, self._has_pointers = tuple(names), on_gpu, has_pointers
        self._asked: dict[str, list[str]] | None = None
        if parts is not None:
            self._asked = {name: [p for p in parts if parsed(p)[0] == name] for name in names}
        self._remembered: dict[tuple[object, ...], Premises] = {}

    def premises(self, operands: Mapping[str, Any]) -> Premises:
        """Looks the usual call up, in a third of the time: its arrays are plainly apart."""
        forms: list[object] = []
        ranges, asked = [], self._asked
        for name in self._names:
            if (kind := type(operand := operands[name])) in SCALAR_TYPES:
                forms.append((kind, operand) if asked and asked[name] else None)
            elif kind is np.ndarray and not self._on_gpu:
                owner = operand if operand.base is None else operand.base
                if type(owner) is not np.ndarray or not owner.flags.owndata:
                    return self._read(operands)
                forms.append((operand.shape, operand.strides) if asked else operand.shape)
                ranges.append((place := id(owner), place + 1))  # It stands for the memory.
            elif self._on_gpu and type(view := view_of(operand)) is DeviceView:
                low, high = _reach(layout := view.layout)
                forms.append(layout)
                ranges.append((view.ptr + low, view.ptr + high))
            else:
                return self._read(operands)
        ranges.sort()
        reached = 0
        for start, end in ranges:
            if start < reached:
                return self._read(operands)
            reached = end
        if (found := self._remembered.get(key := tuple(forms))) is None:
            if len(self._remembered) >= 4096:
                self._remembered.clear()
            found = self._remembered[key] = self._read(operands)
        return found

    def _read(self, operands: Mapping[str, Any]) -> Premises:
        asked, is_plain = self._asked, not self._has_pointers
        values: list[Value] = []
        arrays: dict[str, View] = {}
        for name in self._names:
            view, kind = None, type(operand := operands[name])
            if kind not in SCALAR_TYPES:
                view = view_of(operand.value if is_transfer_hint(operand) else operand)
                if kind is not np.ndarray and (view is None or not view.ndim):
                    # It may hold or be memory of another kind.
                    is_plain &= kind is tuple and SCALAR_TYPES.issuperset(map(type, operand))
            if view is not None:
                arrays[name] = view
            if asked is None:
                values.append(None if view is None else _short_axes(view.shape))
            elif not asked[name] or operand is None:
                values.append(None)
            elif view is None:
                values.append(_scalar(name, operand, asked[name]))
            else:
                has_strides = self._on_gpu == (type(view) is DeviceView)
                values.append(_form(view.shape, view.strides * has_strides, *asked[name]))
        return Premises(self._names, tuple(values), _apart(arrays) if is_plain else ())


@functools.lru_cache(maxsize=4096)
def _short_axes(shape: Shape) -> Value:
    return tuple(size if size <= SHORT else None for size in shape), ()


def _scalar(name: str, operand: Any, parts: list[str]) -> Value:
    if parts != [name] or not isinstance(
        operand, int | float | np.integer | np.floating | np.bool_
    ):
        fix = "annotate it with constexpr" if parts == [name] else f'write "{name}" for a number'
        raise TypeError(
            f"fold has {parts[-1]!r}, but {name} is a {type(operand).__name__}; "
            f"fold takes arrays and real numbers, so {fix}"
        )
    value = operand.item() if isinstance(operand, np.generic) else operand
    return value if math.isfinite(value) else None


@functools.lru_cache(maxsize=4096)
def _form(shape: Shape, strides: Shape, *parts: str) -> Value:
    """What `parts` ask for of an array. A stride that is never used is not sure to be passed on."""
    sizes: list[int | None] = [None] * len(shape)
    steps: Sizes = ()
    for part in parts:
        name, attribute, axis = parsed(part)
        if axis is not None and not -len(shape) <= axis < len(shape):
            raise ValueError(f"fold has {part!r}, but the shape of {name} is {shape}")
        for each in range(len(shape)) if axis is None else [axis]:
            sizes[each] = shape[each]
        if not attribute and strides and 0 not in shape:
            steps = tuple(step if n > 1 else None for n, step in zip(shape, strides, strict=True))
    return tuple(sizes), steps


@functools.lru_cache(maxsize=4096)
def _reach(layout: Layout) -> tuple[int, int]:
    return extent(layout.shape, layout.strides, layout.dtype.itemsize)


def _apart(arrays: dict[str, View]) -> tuple[str, ...]:
    """The arrays whose ranges of bytes meet no other's."""
    apart = dict(arrays)
    for (name, a), (other, b) in itertools.combinations(arrays.items(), 2):
        if type(a) is not DeviceView and type(b) is not DeviceView:
            meet = np.may_share_memory(a, b)  # The same test, in a tenth of the time.
            meet = meet or _are_two_mappings(a, b)
        else:
            (start, end), (other_start, other_end) = _range_of(a), _range_of(b)
            meet = start < other_end and other_start < end
        if meet:
            apart.pop(name, None)
            apart.pop(other, None)
    return tuple(apart)


def _are_two_mappings(a: View, b: View) -> bool:
    """Whether they lie in different memory maps, which may both show the same file."""
    first = _owner(a)
    return isinstance(first, mmap) and isinstance(other := _owner(b), mmap) and first is not other


def _owner(array: Any) -> object:
    while (
        base := array.obj if type(array) is memoryview else getattr(array, "base", None)
    ) is not None:
        array = base
    return array


def _range_of(view: View) -> tuple[int, int]:
    first, layout = (
        (view.ptr, view.layout) if type(view) is DeviceView else (address(view), Layout.of(view))
    )
    low, high = _reach(layout)
    return first + low, first + high
