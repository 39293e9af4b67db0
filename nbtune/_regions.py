"""Arrays grouped by the memory that they cover, so that copies overlap as the originals do."""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ._arrays import DeviceView, extent

View = np.ndarray[Any, Any] | DeviceView

# A copy starts at the same offset from these boundaries: kernels may depend on their alignment.
_HOST_ALIGNMENT, _GPU_ALIGNMENT = 4096, 256


def address(view: View) -> int:
    return view.ptr if isinstance(view, DeviceView) else view.__array_interface__["data"][0]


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


class Twin:
    """Room for a region's bytes, on the GPU or the host. Raises `MemoryError` if there is none."""

    def __init__(self, region: Region, on_gpu: bool, share: float = 0.5) -> None:
        self.region, self.on_gpu = region, on_gpu
        self._memory: Any
        if on_gpu:
            from ._backends.cuda_memory import DeviceBuffer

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

    def load(self) -> Twin:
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
            source = Twin(region, on_gpu=False, share=1)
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
        found = Twin(region, on_gpu=False).load().view(view)
    return found


def assign(view: View, values: Any) -> None:
    """`view[...] = values`, on the host or the GPU."""
    if isinstance(view, np.ndarray):
        view[...] = values
        return
    for region in regions([view]):
        twin = Twin(region, on_gpu=False).load()
        twin.view(view)[...] = values  # type: ignore[index]
        twin.store()


def _copy(to: int, to_gpu: bool, source: int, from_gpu: bool, size: int) -> None:
    if to_gpu or from_gpu:
        from ._backends import cuda_memory

        cuda_memory.copy(to, to_gpu, source, from_gpu, size)
    else:
        ctypes.memmove(to, source, size)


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
