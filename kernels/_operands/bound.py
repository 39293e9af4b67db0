"""`Bound`: an operation that is checked and planned for some layouts, and only has to launch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nbtune import Tuned
from nbtune.library import Binding, DeviceView, Layout, capture_of, compiling_ahead, extent

from .._simd import team
from .allocators import Allocator, Maker, host_maker, pool_maker
from .copies import copy
from .views import Shape, View, byte_view, dense, host_view, is_readable, overlaps, same_places

Input = Layout | np.dtype | None  # An array, a scalar that is passed by value, or nothing.
Operand = View | np.generic | None
Arguments = Callable[[Sequence[Any], Sequence[Any]], tuple[Any, ...]]

LARGEST_KEPT = 64 << 20  # bytes, on the host: a larger workspace is freed after each call
_MOST_BINDINGS = 4
_BYTE = np.dtype(np.uint8)


class Layouts(NamedTuple):
    """What `bind` gets. Kernels can read every input; an out is the caller's own, or None."""

    inputs: Sequence[Any]  # each an `Input`
    outs: Sequence[Layout | None]
    device: int | None

    def output(
        self,
        shape: Shape,
        dtype: np.dtype,
        order: Sequence[int] | None = None,
        fits: Callable[[Layout], bool] = lambda out: True,
        number: int = 0,
    ) -> Layout:
        """The layout for the kernels to write: the out's if that `fits` them, else a dense one."""
        fresh, out = dense(shape, dtype, self.device, order), self.outs[number]
        if out is None or (out.shape, out.dtype) != (shape, dtype) or not is_readable(out):
            return fresh
        return out if same_places(out, fresh) or fits(out) else fresh


class _Thread(threading.local):
    binding: Binding | None = None  # that this thread is making
    allocator: Allocator = staticmethod(pool_maker)  # of its temporaries
    workspace = np.empty(0, _BYTE)  # Fresh memory would cost a page fault for every 4 KiB.


_thread = _Thread()


def temporary(layout: Layout, stream: int) -> View:
    """An uninitialised array with a dense layout, for a call's own use on its stream.

    Once the call is bound, it is a part of the workspace for as long as it is referred to.
    """
    view: View
    if layout.device is None:
        view = host_maker(layout)()
        owner = view if view.base is None else view.base
    else:
        owner, place = _thread.allocator(layout)(stream, None)
        view = DeviceView.at(place, layout, owner)
    if _thread.binding:
        _thread.binding.add_temporary(view, owner)
    return view


def host_workspace(nbytes: int) -> np.ndarray:
    """At least so many bytes, which are this thread's until it asks again."""
    if nbytes <= (kept := _thread.workspace).size:
        return kept
    size = nbytes if nbytes > LARGEST_KEPT else 1 << max(nbytes - 1, 1 << 15).bit_length()
    memory = host_maker(dense((size,), _BYTE, None))()
    if nbytes <= LARGEST_KEPT:
        _thread.workspace = memory
    return memory


def release_host_workspace() -> None:
    _thread.workspace = _Thread.workspace


class Bound:
    """Call it as `bound(stream, *outputs, *inputs)`, with arrays or their addresses.

    The first call runs in Python: it tunes, and notes the launches. Later ones only store the
    addresses and launch. So one `Bound` serves one set of layouts, though not necessarily its own.

    Attributes:
        outputs, inputs: The layouts that its kernels take. An array with another goes through a
            copy, and so does an output that overlaps an input.
        tuned: The tuned kernel or operation set, or None if there is nothing to compute.
        arguments: From lists of outputs and of inputs with those layouts, what `tuned` takes.
        warning: What each call must warn of.
    """

    def __init__(
        self,
        outputs: Sequence[Layout],
        inputs: Sequence[Input],
        tuned: Tuned | None = None,
        arguments: Arguments = lambda outputs, inputs: (),
        warning: str | None = None,
    ) -> None:
        self.outputs, self.warning = outputs, warning
        self.inputs: Sequence[Any] = inputs  # Which are arrays depends on the operation.
        self.tuned, self.arguments = tuned, arguments
        self.device = outputs[0].device
        # Several, since in-place calls or other settings may take turns with the usual ones.
        self.bindings: list[Binding] = []

    def launch(self, outputs: Sequence[View], inputs: Sequence[Operand], stream: int) -> None:
        """Launch on arrays that have this one's own layouts, and do not overlap."""
        if self.tuned is None:
            return
        if self.device is None:
            self.tuned(*self.arguments(outputs, inputs))
        else:
            self.tuned(*self.arguments(outputs, inputs), stream=stream)

    def run(self, outputs: Sequence[View], inputs: Sequence[Operand], stream: int) -> None:
        """The whole call in Python, with whatever copies its arrays need."""
        reads = list(inputs)
        for number, (array, wanted) in enumerate(zip(inputs, self.inputs, strict=True)):
            if isinstance(wanted, Layout) and isinstance(array, View) and not _fits(array, wanted):
                reads[number] = own = temporary(wanted, stream)
                copy(array, own, stream)
        arrays = [array for array in reads if isinstance(array, View)]
        writes = [
            out
            if _fits(out, wanted) and not any(overlaps(out, array) for array in arrays)
            else _stand_in(wanted, stream)
            for out, wanted in zip(outputs, self.outputs, strict=True)
        ]
        self.launch(writes, reads, stream)
        for own, out in zip(writes, outputs, strict=True):
            if own is not out:
                copy(own, out, stream)

    def repeat(
        self, stream: int, operands: Sequence[object], allocator: Allocator = pool_maker
    ) -> bool:
        """Repeat the launches on these addresses and scalars, unless no binding fits them.

        On a GPU the workspace comes from `allocator`, which must reuse memory in `stream`'s order.
        """
        for binding in self.bindings:
            workspace: object = None
            if (nbytes := binding.workspace_bytes) and self.device is None:
                workspace = host_workspace(nbytes)
            elif nbytes:
                _memory, workspace = _workspace_maker(allocator, nbytes, self.device)(stream, None)
            if binding.launch(stream, workspace, tuple(operands)):
                return True
        return False

    def bind(self, stream: int, operands: Sequence[Any], allocator: Allocator = pool_maker) -> None:
        """`run` with temporaries from `allocator`, and keep the launches for `repeat`."""
        count, outer = len(self.outputs), (_thread.binding, _thread.allocator)
        # A binding knows a scalar by its identity, and the caller may have passed one twice.
        operands = [np.array(x)[()] if isinstance(x, np.generic) else x for x in operands]
        if self.device is None:
            team()  # Starting the threads takes a launch, which must not be noted.

        def rehearse() -> None:
            if self.device is None or capture_of(stream, self.device) is None:
                outputs = [_stand_in(layout, stream) for layout in self.outputs]
                self.run(outputs, operands[count:], stream)

        with Binding(operands, count, stream) as binding, compiling_ahead(rehearse):
            _thread.binding, _thread.allocator = binding, allocator
            try:
                self.run(operands[:count], operands[count:], stream)
            finally:
                _thread.binding, _thread.allocator = outer
        if binding.is_bound:
            older = [each for each in self.bindings if each.is_bound]
            self.bindings = [binding, *older[: _MOST_BINDINGS - 1]]

    def __call__(self, stream: int, *operands: Operand | int) -> None:
        places = [each.ptr if isinstance(each, DeviceView) else each for each in operands]
        if not self.repeat(stream, places):
            pairs = zip(operands, (*self.outputs, *self.inputs), strict=True)
            self.bind(stream, [_viewed(*pair) for pair in pairs])


@lru_cache(maxsize=4096)
def _workspace_maker(allocator: Allocator, nbytes: int, device: int) -> Maker:
    return allocator(dense((nbytes,), _BYTE, device))


def _viewed(operand: Operand | int, layout: Input) -> Operand:
    if not isinstance(operand, int):
        return operand
    assert isinstance(layout, Layout)
    if layout.device is None:
        return host_view(operand, layout)
    return DeviceView.at(operand, layout, None)


def _fits(array: View, wanted: Layout) -> bool:
    layout = Layout.of(array)
    is_alike = (layout.dtype, layout.misalignment) == (wanted.dtype, wanted.misalignment)
    return is_alike and layout.is_aligned and same_places(layout, wanted)


def _stand_in(wanted: Layout, stream: int) -> View:
    """Fresh memory with any layout that has no negative stride."""
    itemsize = wanted.dtype.itemsize
    nbytes = wanted.misalignment + extent(wanted.shape, wanted.strides, itemsize)[1]
    memory = temporary(dense((nbytes,), _BYTE, wanted.device), stream)
    return byte_view(memory, wanted.shape, wanted.strides, wanted.dtype, wanted.misalignment)
