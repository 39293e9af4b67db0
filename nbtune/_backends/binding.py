"""Binding: note the launches that some Python makes, then repeat them on other addresses."""

from __future__ import annotations

import array
import contextlib
import dataclasses
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._arrays import DeviceView, Layout, View, address, extent, view_of
from . import native
from .base import PackedLaunch

Operand = View | np.generic | None

_ALIGNMENT = 256  # of each temporary in the workspace, as of any device allocation
_WORKSPACE, _FIRST_OPERAND = 1, 2  # Among the values that `launch` gets, after the stream.


class _Span(NamedTuple):
    """An array's address, and the range of bytes that it covers."""

    address: int
    start: int
    end: int

    @classmethod
    def of(cls, view: View) -> _Span:
        low, high = extent(view.shape, view.strides, view.dtype.itemsize)
        return cls(first := address(view), first + low, first + high)


@dataclasses.dataclass
class _Temporary:
    span: _Span
    owner: Callable[[], object]  # Once that is dead, the same addresses may be another array's.
    steps: list[int] = dataclasses.field(default_factory=list)
    offset: int = 0  # In the workspace.


class _Noting(threading.local):
    binding: Binding | None = None
    written: tuple[View, ...] = ()  # By the blocks under way. A race keeps out of their gaps.


noting = _Noting()
under_way: list[Binding] = []  # In any thread. While it is empty, calls need not look at `noting`.


def _unfit(*arguments: object) -> bool:
    return False


class Binding:
    """The launches of a `with` block, which `launch` then repeats without any Python.

    The block runs as usual, and tunes what it must. It may do nothing that matters but launch
    tuned or specialized kernels on `stream`, directly or through launchers. Every array that they
    get must be a view of an operand, a view of a temporary, or read-only and constant.

    Args:
        operands: NumPy arrays or `DeviceView`s, NumPy scalars, and None for what is absent. A
            scalar must reach its kernels as that very object.
        written: How many of them, from the first, the kernels write.
        stream: The handle of the stream.

    Attributes:
        launch: `launch(stream, workspace, operands)` repeats the launches and returns True. In
            the tuple `operands`, an array is its address, or itself if it is NumPy's, and must
            have the `Layout` that it had. It does nothing and returns False if the launches may no
            longer be right: the settings or winners have changed, or operands overlap otherwise.
        workspace_bytes: The size of `workspace`, which holds the temporaries and must be aligned
            as they were.
        is_bound: False if `launch` will never do anything, as in modes that watch every call.
    """

    def __init__(self, operands: Sequence[Operand], written: int, stream: int = 0) -> None:
        self.launch: Callable[..., bool] = _unfit
        self.workspace_bytes, self.is_bound = 0, False
        self._count, self._written, self._stream = len(operands), written, stream
        self._outputs = tuple(
            x for x in operands[:written] if isinstance(x, np.ndarray | DeviceView)
        )
        self._spans: dict[int, _Span] = {}
        self._scalars: dict[int, tuple[int, np.generic]] = {}
        self._is_spoilt = False
        for number, operand in enumerate(operands, _FIRST_OPERAND):
            if isinstance(operand, np.generic):
                self._is_spoilt |= id(operand) in self._scalars
                self._scalars[id(operand)] = number, operand
            elif operand is not None and operand.size:
                self._spans[number] = _Span.of(operand)
        self._unseen = set(self._scalars)
        self._temporaries: list[_Temporary] = []
        self._steps: list[tuple[array.array[int], list[tuple[int, int | _Temporary]]]] = []
        self._constants: list[object] = []  # The arrays and the code that the steps point at.

    def add_temporary(self, view: View, owner: object) -> None:
        """Declare a fresh array that is the block's own for as long as `owner` lives."""
        self._temporaries = [each for each in self._temporaries if each.owner() is not None]
        self._temporaries.append(_Temporary(_Span.of(view), weakref.ref(owner)))

    def __enter__(self) -> Binding:
        self._settings = native.functions().settings()
        self._outer, noting.binding = noting.binding, self
        if self._outer:  # It will not see these launches.
            self._outer._forget()
        self._outputs, noting.written = noting.written, (*self._outputs, *noting.written)
        under_way.append(self)
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        under_way.remove(self)
        noting.binding, self._outer = self._outer, None
        noting.written, self._outputs = self._outputs, ()
        if kind is None and not self._is_spoilt and not self._unseen:
            self.launch, self.is_bound = native.functions().runner_of(self._program()), True
            _bound.add(self)
        self._steps, self._temporaries = [], []

    def _forget(self) -> None:
        self.launch, self.is_bound, self._is_spoilt = _unfit, False, True

    def _note(self, step: PackedLaunch | None, fixed: Iterable[object] = ()) -> None:
        """Add a launch. None stands for one that only Python can make.

        Its code is right only for the present values of `fixed`.
        """
        may_change = any(id(value) in self._scalars for value in fixed)
        if step is None or step.stream not in (None, self._stream) or may_change:
            self._forget()
            return
        words = array.array("q", step.words)
        patches: list[tuple[int, int | _Temporary]] = []
        for index, origin in enumerate(step.origins, native.HEADER):
            if id(origin) in self._scalars:
                self._unseen.discard(id(origin))
                words[index] = 0
                patches.append((index, self._scalars[id(origin)][0]))
            elif (view := view_of(origin)) is None or not view.size:
                continue
            elif found := self._holder(words[index]):
                words[index] -= found[1].address
                patches.append((index, found[0]))
            elif Layout.of(view).readonly:
                self._constants.append(view.owner if isinstance(view, DeviceView) else view)
            else:
                self._forget()
        self._constants.append(step.code)
        self._steps.append((words, patches))

    def _holder(self, place: int) -> tuple[int | _Temporary, _Span] | None:
        for temporary in self._temporaries:
            span = temporary.span
            if span.start <= place < span.end and temporary.owner() is not None:
                temporary.steps.append(len(self._steps))
                return temporary, span
        spans = self._spans.items()
        return next(((n, span) for n, span in spans if span.start <= place < span.end), None)

    def _guards(self) -> Iterator[tuple[int, int, int, int, bool]]:
        """Two operands, a range for the distance between them, and whether it must be in it.

        An address in two operands could be either's, so they must keep their distance. One that
        is written and overlapped no other must stay apart.
        """
        for (i, a), (j, b) in itertools.combinations(self._spans.items(), 2):
            gap = b.address - a.address
            if a.start < b.end and b.start < a.end:
                yield i, j, gap, gap, True
            elif i < _FIRST_OPERAND + self._written:
                yield i, j, gap + a.start - b.end + 1, gap + a.end - b.start - 1, False

    def _program(self) -> bytes:
        used = {id(to): to for _, ps in self._steps for _, to in ps if isinstance(to, _Temporary)}
        self.workspace_bytes = _place(list(used.values()))
        guards = list(self._guards())
        longest = max((len(words) for words, _ in self._steps), default=0)
        program = [self._settings, _FIRST_OPERAND + self._count, len(guards), len(self._steps)]
        program += [longest, *itertools.chain(*guards)]
        for words, patches in self._steps:
            places: list[int] = []
            for index, to in patches:
                if isinstance(to, _Temporary):
                    words[index] += to.offset
                places += index, _WORKSPACE if isinstance(to, _Temporary) else to
            program += [len(words), *words, len(patches), *places]
        return array.array("q", program).tobytes()


def _place(temporaries: list[_Temporary]) -> int:
    """Give each its offset, in order of first use, and return the workspace's size.

    Each takes the lowest gap that is free while it is in use, so that the caches see few addresses.
    """
    in_use: list[tuple[int, int, int]] = []  # start, end, last step
    total = 0
    for temporary in temporaries:
        in_use = sorted(each for each in in_use if each[2] >= temporary.steps[0])
        span = temporary.span
        start, size = 0, -(-(span.end - span.start) // _ALIGNMENT) * _ALIGNMENT
        for taken, end, _ in in_use:
            if start + size <= taken:
                break
            start = max(start, end)
        temporary.offset = start
        in_use.append((start, start + size, temporary.steps[-1]))
        total = max(total, start + size)
    return total


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Keep a block's launches, such as a race's, out of this thread's binding."""
    outer, noting.binding = noting.binding, None
    try:
        yield
    finally:
        noting.binding = outer


_bound: weakref.WeakSet[Binding] = weakref.WeakSet()


def _forget_all() -> None:
    """A forked child has neither its parent's threads nor its GPU."""
    for binding in list(_bound):
        binding._forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
