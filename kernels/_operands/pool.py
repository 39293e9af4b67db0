"""Device memory for Numba's arrays, reused in stream order. Imported only for a call on a GPU.

A block goes back to the stream that it was taken for, and the next call on that stream may write
it at once, since that comes after all earlier work there. So a warm call needs no driver call.
This is the one file of the library that reaches into numba-cuda's arrays.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from numba import cuda
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.cudadrv.driver import CudaAPIError, Stream, binding

from nbtune.library import (
    PER_THREAD_STREAM,
    DeviceView,
    Layout,
    call_driver,
    capture_of,
    despite_capture,
    extent,
    on_device,
)

IDLE_SHARE = 1 / 8  # of a device's memory: the most that idle blocks may hold
_SMALLEST = 512
_OUT_OF_MEMORY = 2

Shelf = tuple[int, int, int | None, int]  # a size, a stream, its capture, and its thread or 0


class Allocation:
    """One allocation. `events` mark the last uses of it on other streams than its own."""

    __slots__ = ("address", "context", "events", "is_alive", "memory", "pointer", "pool", "shelf")

    def __init__(self, pool: Pool, shelf: Shelf) -> None:
        self.pool, self.shelf = pool, shelf
        self.context = cuda.current_context()
        self.memory = self.context.memalloc(shelf[0])
        self.pointer = self.memory.device_pointer
        self.address = int(self.pointer)
        self.is_alive = weakref.ref(self.memory.owner)  # A reset of the context frees it.
        self.events: dict[int, Any] = {}


class Lease(cuda.MemoryPointer):
    """A block as the memory of an array and its slices. It goes back when they are gone."""

    block: Allocation

    def __del__(self) -> None:
        self.block.pool.give_back(self.block)


class Pool:
    """One device's blocks. It takes no lock, since a block may come back at any moment."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.streams: set[int] = set()  # all that blocks were ever taken for
        self._idle: dict[Shelf, list[Allocation]] = collections.defaultdict(list)
        self._idle_bytes = 0
        self._most_idle = IDLE_SHARE * call_driver("cuDeviceTotalMem", device)
        self._in_graphs: list[Allocation] = []  # A graph uses its blocks whenever it is replayed.

    def take(self, size: int, stream: int) -> Allocation:
        """A block of `size`, which `rounded` gave, for work on `stream`."""
        capture = capture_of(stream, self.device) if stream else None
        shelf = size, stream, capture, threading.get_ident() if stream == PER_THREAD_STREAM else 0
        while True:
            try:
                block = self._idle[shelf].pop()
            except IndexError:
                return self._allocate(shelf)
            if capture is None:
                self._idle_bytes -= size
            if block.is_alive() is not None:
                if block.events:
                    self._wait_for_uses(block)
                return block

    def give_back(self, block: Allocation) -> None:
        self._idle[block.shelf].append(block)
        if block.shelf[2] is None:
            self._idle_bytes += block.shelf[0]
            if self._idle_bytes > self._most_idle:
                self.trim(self._most_idle)

    def trim(self, most: float) -> None:
        """Free idle blocks, those of the sizes that came first, until at most so many bytes are."""
        with on_device(self.device), despite_capture():
            for shelf, blocks in list(self._idle.items()):
                with contextlib.suppress(IndexError):
                    while shelf[2] is None and self._idle_bytes > most:
                        blocks.pop()
                        self._idle_bytes -= shelf[0]
                if not blocks:
                    self._idle.pop(shelf, None)
            cuda.current_context().memory_manager.deallocations.clear()  # Numba would wait.

    def forget_graphs(self) -> None:
        self._in_graphs.clear()
        for shelf in [shelf for shelf in list(self._idle) if shelf[2] is not None]:
            self._idle.pop(shelf, None)

    def _allocate(self, shelf: Shelf) -> Allocation:
        self.streams.add(shelf[1])
        with on_device(self.device), despite_capture():
            try:
                block = Allocation(self, shelf)
            except CudaAPIError as error:
                if error.code != _OUT_OF_MEMORY:
                    raise
                self.trim(0)
                block = Allocation(self, shelf)
        if shelf[2] is not None:
            self._in_graphs.append(block)
        return block

    def constant(self, size: int, fill: Callable[[int, int], object], stream: int) -> Allocation:
        """A block that `fill(address, stream)` writes now, for the graph that `stream` captures."""
        block = self._allocate((size, stream, capture_of(stream, self.device), 0))
        with on_device(self.device), despite_capture():
            aside = call_driver("cuStreamCreate", binding.CUstream_flags.CU_STREAM_NON_BLOCKING)
            fill(block.address, int(aside))
            call_driver("cuStreamSynchronize", aside)
            call_driver("cuStreamDestroy", aside)
        return block

    def note_uses(self, views: Iterable[object], stream: int) -> None:
        """Keep the blocks under these views from reuse until `stream`'s work so far is done."""
        for view in views:
            lease = getattr(view.owner, "owner", None) if type(view) is DeviceView else None
            if type(lease) is not Lease or lease.block.shelf[1] == stream:
                continue
            with on_device(self.device):
                if capture_of(stream, self.device) is None:
                    if stream not in (events := lease.block.events):
                        events[stream] = cuda.event(timing=False)
                    call_driver("cuEventRecord", events[stream].handle, stream)

    def _wait_for_uses(self, block: Allocation) -> None:
        with on_device(self.device):
            while block.events:
                _, event = block.events.popitem()
                call_driver("cuStreamWaitEvent", block.shelf[1], event.handle, 0)


pools: dict[int, Pool] = {}


def pool_of(device: int) -> Pool:
    if device not in pools:
        with on_device(device):
            pools.setdefault(device, Pool(device))
    return pools[device]


def rounded(nbytes: int) -> int:
    """A block's size: one of eight for each power of two, so that near sizes share blocks."""
    step = max(1 << max(nbytes.bit_length() - 4, 0), _SMALLEST)
    return max(-(-nbytes // step), 1) * step


def array_maker(layout: Layout) -> Callable[[int, object], tuple[DeviceNDArray, int]]:
    """`make(handle, stream)` gives a new array with a dense `layout`, and its address.

    `stream` is the caller's own name for the stream. Numba takes 10 us to make an array, so this
    copies the fields of one, in 1 us.
    """
    pool, nbytes = (
        pool_of(layout.device or 0),
        extent(layout.shape, layout.strides, layout.dtype.itemsize)[1],
    )
    size, take, new = rounded(nbytes), pool.take, object.__new__
    with on_device(pool.device):
        nowhere = cuda.MemoryPointer(None, binding.CUdeviceptr(0), nbytes)
        fields = vars(DeviceNDArray(layout.shape, layout.strides, layout.dtype, gpu_data=nowhere))

    def make(handle: int, stream: object) -> tuple[DeviceNDArray, int]:
        block = take(size, handle)
        lease = Lease(block.context, block.pointer, nbytes)
        lease.block = block
        array = new(DeviceNDArray)
        array.__dict__.update(fields)
        array.gpu_data = lease
        if handle:
            array.stream = stream if isinstance(stream, Stream) else _external(handle)
        return array, block.address

    return make


def _external(handle: int) -> Stream:
    return Stream(binding.CUstream(handle), external=True)
