"""Copies of arrays, on the host or a GPU, that overlap and align as the originals do."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .. import _numba_cuda
from .._arrays import DeviceView, View, address, extent, order_name
from .._call import leaves, mapped
from .._gpu import bindings, call_driver

# A copy starts at the same offset from these boundaries: kernels may depend on their alignment.
_HOST_ALIGNMENT, _GPU_ALIGNMENT = 4096, 256


class DeviceBuffer:
    """Device memory that is returned the moment it is freed, which Numba's is not.

    It takes at most `share` of what is free: the rest is for launchers that allocate.
    """

    def __init__(self, size: int, share: float = 0.5) -> None:
        _numba_cuda.free_pending()
        error, pointer = True, 0
        if size <= share * call_driver("cuMemGetInfo"):
            error, pointer = bindings().cuMemAlloc(size)
        if error:
            raise MemoryError(f"no room on the device for {size} bytes")
        self.address, self.size = int(pointer), size

    def free(self) -> None:
        bindings().cuCtxSynchronize()
        bindings().cuMemFree(self.address)


@dataclasses.dataclass
class Region:
    """A range of bytes, and the arrays in it."""

    on_gpu: bool
    start: int
    end: int
    views: list[View]

    @property
    def size(self) -> int:
        return self.end - self.start


def regions(views: Iterable[View]) -> list[Region]:
    """The smallest ranges that keep overlapping arrays together. Empty arrays are in none."""
    spans = []
    for view in views:
        low, high = extent(view.shape, view.strides, view.dtype.itemsize)
        if high > low:
            start = address(view)
            spans.append(Region(isinstance(view, DeviceView), start + low, start + high, [view]))
    merged: list[Region] = []
    for span in sorted(spans, key=lambda span: (span.on_gpu, span.start)):
        if merged and merged[-1].on_gpu == span.on_gpu and span.start < merged[-1].end:
            merged[-1].end = max(merged[-1].end, span.end)
            merged[-1].views += span.views
        else:
            merged.append(span)
    return merged


class RegionCopy:
    """Room for a region's bytes, on the GPU or the host. Raises `MemoryError` if there is none."""

    def __init__(self, region: Region, on_gpu: bool, share: float = 0.5) -> None:
        self.region, self.on_gpu = region, on_gpu
        self._memory: Any
        if on_gpu:
            offset = region.start % _GPU_ALIGNMENT if region.on_gpu else 0
            self._memory = DeviceBuffer(offset + region.size, share)
            self._start = self._memory.address + offset
        else:
            _check_host_room(region.size, share)
            memory = np.empty(region.size + _HOST_ALIGNMENT, np.uint8)
            self._memory = memory[(region.start - address(memory)) % _HOST_ALIGNMENT :]
            self._start = address(self._memory)

    def view(self, original: View) -> View:
        """The array that lies here as `original` lies in the region."""
        offset, dtype = address(original) - self.region.start, original.dtype
        readonly = is_readonly(original)
        if self.on_gpu:
            shape, strides = original.shape, original.strides
            return DeviceView(self._start + offset, shape, strides, dtype, self._memory, readonly)
        view: Any = np.ndarray(original.shape, dtype, self._memory, offset, original.strides)
        view.flags.writeable = not readonly
        return view

    def load(self) -> RegionCopy:
        """Copy the region to here."""
        _copy(self._start, self.on_gpu, self.region.start, self.region.on_gpu, self.region.size)
        return self

    def store(self) -> None:
        """Copy back. On the host, bytes that lie between the arrays' elements are left alone."""
        region = self.region
        if region.on_gpu:
            _copy(region.start, True, self._start, self.on_gpu, region.size)
            return
        source = self
        if self.on_gpu:
            source = RegionCopy(region, on_gpu=False, share=1)
            _copy(source._start, False, self._start, True, region.size)
        for view in region.views:
            if isinstance(view, np.ndarray) and view.flags.writeable:
                np.copyto(np.asarray(view), source.view(view))  # type: ignore[arg-type]

    def free_when_unused(self) -> None:
        """Free the GPU's memory once no view of it is left."""
        weakref.finalize(self._memory, copy.copy(self._memory).free).atexit = False

    def free(self) -> None:
        if self.on_gpu:
            self._memory.free()


def is_readonly(view: View) -> bool:
    return view.readonly if isinstance(view, DeviceView) else not view.flags.writeable


def fetch(view: View) -> np.ndarray[Any, Any]:
    """An array's values, in new host memory."""
    if isinstance(view, np.ndarray):
        return np.array(view, subok=False)
    found: Any = np.empty(view.shape, view.dtype)
    for region in regions([view]):
        found = RegionCopy(region, on_gpu=False).load().view(view)
    return found


def assign(view: View, values: Any) -> None:
    """`view[...] = values`, on the host or the GPU."""
    if isinstance(view, np.ndarray):
        view[...] = values
        return
    for region in regions([view]):
        twin = RegionCopy(region, on_gpu=False).load()
        twin.view(view)[...] = values  # type: ignore[index]
        twin.store()


def clear(view: View) -> None:
    """`view[...] = 0`. A GPU does that itself, unless there are gaps between the elements."""
    axes = sorted(zip(map(abs, view.strides), view.shape, strict=True), reverse=True)
    strides, shape = tuple(stride for stride, _ in axes), tuple(size for _, size in axes)
    itemsize = view.dtype.itemsize
    if isinstance(view, np.ndarray) or order_name(shape, strides, itemsize) != "C":
        assign(view, np.zeros((), view.dtype))
        return
    for region in regions([view]):
        call_driver("cuCtxSynchronize")
        call_driver("cuMemsetD8", region.start, 0, region.size)
        call_driver("cuCtxSynchronize")


def _copy(to: int, to_gpu: bool, source: int, from_gpu: bool, size: int) -> None:
    """Copy bytes. If a GPU takes part, that is after all work on it and before any more."""
    if not to_gpu and not from_gpu:
        ctypes.memmove(to, source, size)
        return
    call_driver("cuCtxSynchronize")
    call_driver(f"cuMemcpy{'D' if from_gpu else 'H'}to{'D' if to_gpu else 'H'}", to, source, size)
    call_driver("cuCtxSynchronize")


def _check_host_room(size: int, share: float) -> None:
    """Linux grants memory that it does not have and kills the process later, so ask first."""
    if size < 64 << 20:
        return
    try:
        with open("/proc/meminfo") as file:
            free = next(int(line.split()[1]) for line in file if line.startswith("MemAvailable"))
    except (OSError, StopIteration):
        return
    if size > share * (free << 10):
        raise MemoryError(f"no room on the host for {size} bytes")


class Staging:
    """Device copies of some host arrays."""

    def __init__(self, twins: list[RegionCopy]) -> None:
        self.twins = twins
        self._moved = {id(view): twin.view(view) for twin in twins for view in twin.region.views}

    def moved(self, value: Any) -> Any:
        """`value`, with the device copies in place of the host arrays in it."""
        return mapped(value, lambda leaf: self._moved.get(id(leaf), leaf))


@contextlib.contextmanager
def staged(views: list[View], share: float) -> Iterator[Staging]:
    with contextlib.ExitStack() as stack:
        twins = []
        for region in regions(view for view in views if isinstance(view, np.ndarray)):
            twins.append(RegionCopy(region, on_gpu=True, share=share))
            stack.callback(twins[-1].free)
        yield Staging([twin.load() for twin in twins])


def needs_staging(args: tuple[Any, ...], on_stream: bool) -> bool:
    """Whether a kernel's host arrays are beyond Numba's own transfers.

    Those refuse views and streams, and give an array that is passed twice two separate copies.
    """
    if not (arrays := _host_arrays(args)):
        return False
    if on_stream or not all(array.flags.forc for array in arrays):
        return True
    return any(len(region.views) > 1 for region in regions(arrays))


def _host_arrays(args: tuple[Any, ...]) -> list[Any]:
    found = []
    for arg in args:
        if isinstance(arg, np.ndarray) and not hasattr(arg, "__cuda_memory__"):
            found.append(arg)
        elif isinstance(arg, tuple):
            found += _host_arrays(arg)
    return found


def run_staged(launch: Callable[[Any], None], args: tuple[Any, ...]) -> None:
    with staged(leaves(args), share=1) as staging:
        launch(staging.moved(args))
        for twin in staging.twins:
            twin.store()
