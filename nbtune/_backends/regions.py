"""Room for copies of arrays, on the host or a GPU, and the driver's transfers between the two."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import _numba_cuda
from .._arrays import DeviceView, Shape, View, address, dense_strides, extent
from .._call import leaves, mapped
from .._gpu import bindings, call_driver

Array = np.ndarray[Any, Any]

CHUNK_BYTES = 1 << 20  # What a copy or a comparison may hold on the side.
_BYTE = np.dtype(np.uint8)
# A copy starts at the same offset from these boundaries: kernels may depend on their alignment.
_HOST_ALIGNMENT, _GPU_ALIGNMENT = 4096, 256
_OVERLAP_EFFORT = 10_000  # Candidate solutions that NumPy's exact test may try.
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class NoRoom(MemoryError):
    """The copies that a race or a launch needs cannot be made."""


class DeviceBuffer:
    """Device memory that is returned the moment it is unused, which Numba's is not.

    It takes at most `share` of what is free: the rest is for launchers that allocate.
    """

    def __init__(self, size: int, share: float = 0.5) -> None:
        _numba_cuda.free_pending()
        error, pointer = True, 0
        if size <= share * call_driver("cuMemGetInfo"):
            error, pointer = bindings().cuMemAlloc(size)
        if error:
            raise NoRoom(f"no room on the device for {size} bytes")
        self.address, self.size = int(pointer), size
        weakref.finalize(self, _free, self.address).atexit = False


def _free(pointer: int) -> None:
    bindings().cuCtxSynchronize()  # These fail only on a device that has lost its memory anyway.
    bindings().cuMemFree(pointer)


def _host_room() -> Iterator[int]:
    """The bytes left on the machine, and in each control group that limits this process."""
    groups = []
    with contextlib.suppress(OSError, KeyError):
        yield _table(_PROC / "meminfo")["MemAvailable:"] << 10
    with contextlib.suppress(OSError):
        groups = [line.split(":", 2) for line in (_PROC / "self/cgroup").read_text().splitlines()]
    for _, controllers, path in groups:
        if not controllers:
            root, names = _CGROUPS, ("max", "current", "")
        elif "memory" in controllers.split(","):
            root, names = _CGROUPS / "memory", ("limit_in_bytes", "usage_in_bytes", "total_")
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / part for part in (own, *own.parents)):
            with contextlib.suppress(OSError, KeyError, ValueError):  # No limit reads "max".
                limit, used = (int((folder / f"memory.{name}").read_text()) for name in names[:2])
                yield limit - used + _table(folder / "memory.stat")[f"{names[2]}inactive_file"]


def _table(path: Path) -> dict[str, int]:
    return {name: int(n) for name, n, *_ in map(str.split, path.read_text().splitlines())}


def allocate(size: int, on_gpu: bool, share: float = 0.5, aligned_as: int = 0) -> View:
    """Uninitialised bytes that take at most `share` of what is free. Raises `NoRoom`."""
    if on_gpu:
        offset = aligned_as % _GPU_ALIGNMENT
        buffer = DeviceBuffer(max(offset + size, 1), share)
        return DeviceView(buffer.address + offset, (size,), None, _BYTE, buffer)
    # Linux grants memory that it does not have and kills the process later, so ask first.
    if size <= CHUNK_BYTES or all(size <= share * room for room in _host_room()):
        with contextlib.suppress(MemoryError):
            memory = np.empty(size + _HOST_ALIGNMENT, _BYTE)
            return memory[(aligned_as - address(memory)) % _HOST_ALIGNMENT :][:size]
    raise NoRoom(f"no room on the host for {size} bytes")


def view_at(place: int, shape: Shape, strides: Shape, dtype: np.dtype[Any], within: View) -> View:
    """An array at an address in the memory of `within`, which it keeps alive. Not checked."""
    if isinstance(within, DeviceView):
        return DeviceView(place, shape, strides, dtype, within.owner, device=within.layout.device)
    return _as_numpy(place, shape, strides, dtype, within)


def _as_numpy(
    place: int, shape: Shape, strides: Shape, dtype: np.dtype[Any], owner: object = None
) -> Array:
    low, high = extent(shape, strides, dtype.itemsize)
    memory = np.asarray(_Bytes(place + low, high - low, owner))
    return np.ndarray(shape, dtype, memory, -low, strides)


class _Bytes:
    def __init__(self, place: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (place, False)}


def derived(view: View, function: Callable[[Array], Array]) -> View:
    """What NumPy's slicing or viewing makes of an array on either side. It must read no values."""
    if isinstance(view, np.ndarray):
        return function(view)
    made = function(_as_numpy(view.ptr, view.shape, view.strides, view.dtype))
    return view_at(address(made), made.shape, made.strides, made.dtype, view)


def is_readonly(view: View) -> bool:
    return view.readonly if isinstance(view, DeviceView) else not view.flags.writeable


def span(view: View) -> range:
    """The addresses from an array's lowest byte to its highest."""
    low, high = extent(view.shape, view.strides, view.dtype.itemsize)
    return range(address(view) + low, address(view) + high)


def nbytes(view: View) -> int:
    return view.size * view.dtype.itemsize


def identity(view: View) -> Hashable:
    """Equal for views of the very same elements."""
    return type(view) is DeviceView, address(view), view.shape, view.strides, view.dtype


def axis_order(view: View) -> Shape:
    """The axes from slowest to fastest."""
    return tuple(sorted(range(view.ndim), key=lambda axis: -abs(view.strides[axis])))


def is_gapless(view: View) -> bool:
    """Whether every byte of an array's span is its own."""
    covered = view.dtype.itemsize
    for axis in axis_order(view)[::-1]:
        if view.shape[axis] > 1 and abs(view.strides[axis]) > covered:
            return False
        covered += (view.shape[axis] - 1) * abs(view.strides[axis])
    return True


def empty_like(view: View, on_gpu: bool, share: float = 0.5) -> View:
    """Room for an array's values, with the order of its axes but without its gaps."""
    shape, strides, itemsize = view.shape, view.strides, view.dtype.itemsize
    if len(span(view)) > nbytes(view):
        distinct = tuple(size if step else 1 for size, step in zip(shape, strides, strict=True))
        packed = dense_strides(distinct, axis_order(view), itemsize)
        strides = tuple(new if old else 0 for new, old in zip(packed, strides, strict=True))
    low, high = extent(shape, strides, itemsize)
    memory = allocate(high - low, on_gpu, share)
    return view_at(address(memory) - low, shape, strides, view.dtype, memory)


def halves(*views: View, axis: int) -> Iterator[list[View]]:
    """The first halves of arrays of one shape, and then the second."""
    middle = views[0].shape[axis] // 2
    for half in (slice(middle), slice(middle, None)):
        index = (*[slice(None)] * axis, half)
        yield [derived(view, lambda array: array[index]) for view in views]  # noqa: B023


def lie_alike(a: View, b: View) -> bool:
    """Whether two arrays of one shape are each one run of bytes, in the same order."""
    axes = zip(a.shape, a.strides, b.strides, strict=True)
    return is_gapless(a) and all(size == 1 or ours == theirs for size, ours, theirs in axes)


def transfer(target: View, source: View) -> None:
    """`target[...] = source`, after all work on the GPU and before any more.

    A target on the GPU must have no gaps, and must `lie_alike` with a source that is there too.
    """
    if not target.size:
        return
    if isinstance(target, np.ndarray) and isinstance(source, np.ndarray):
        np.copyto(target, source)
    elif lie_alike(target, source):
        ends = ("D" if isinstance(view, DeviceView) else "H" for view in (source, target))
        to, size = span(target).start, len(span(target))
        call_driver("cuCtxSynchronize")
        call_driver("cuMemcpy{}to{}".format(*ends), to, span(source).start, size)
        call_driver("cuCtxSynchronize")
    elif len(span(there := target if isinstance(target, DeviceView) else source)) > CHUNK_BYTES:
        axis = next(axis for axis in axis_order(there) if there.shape[axis] > 1)
        for parts in halves(target, source, axis=axis):
            transfer(*parts)
    else:
        copy = RegionCopy(regions([there])[0], on_gpu=False)
        if there is source:
            transfer(target, copy.load().view(source))
        else:
            transfer(copy.view(target), source)
            transfer(copy.original, copy.memory)


def fetch(view: View) -> Array:
    """An array's values, in new host memory."""
    found = np.empty(view.shape, view.dtype)
    transfer(found, view)
    return found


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
    merged: list[Region] = []
    spans = [(isinstance(view, DeviceView), span(view), view) for view in views if nbytes(view)]
    for on_gpu, own, view in sorted(spans, key=lambda each: (each[0], each[1].start)):
        if merged and merged[-1].on_gpu == on_gpu and own.start < merged[-1].end:
            merged[-1].end = max(merged[-1].end, own.stop)
            merged[-1].views.append(view)
        else:
            merged.append(Region(on_gpu, own.start, own.stop, [view]))
    return merged


def share_bytes(a: View, b: View) -> bool:
    """Whether two arrays overlap. True too where that is very hard to decide."""
    if len(regions([a, b])) != 1 or not (a.size and b.size):
        return False
    first, second = (_as_numpy(address(v), v.shape, v.strides, v.dtype) for v in (a, b))
    try:
        return np.shares_memory(first, second, _OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


class RegionCopy:
    """Room in which a region's arrays overlap and align as they do there. Raises `NoRoom`.

    If `packed`, they are all the same array, and its gaps are left out.
    """

    def __init__(
        self, region: Region, on_gpu: bool, share: float = 0.5, packed: bool = False
    ) -> None:
        self.region, self._packed, self.original = region, packed, region.views[0]
        if packed:
            self.memory = empty_like(self.original, on_gpu, share)
        else:
            self.original = view_at(region.start, (region.size,), (1,), _BYTE, self.original)
            self.memory = allocate(region.size, on_gpu, share, region.start)

    def view(self, original: View) -> View:
        """The copy of one of the region's arrays."""
        place = address(self.memory) + address(original) - address(self.original)
        strides = (self.memory if self._packed else original).strides
        shape, dtype, readonly = original.shape, original.dtype, is_readonly(original)
        if isinstance(self.memory, DeviceView):
            return DeviceView(place, shape, strides, dtype, self.memory.owner, readonly)
        view = _as_numpy(place, shape, strides, dtype, self.memory)
        view.flags.writeable = not readonly
        return view

    def load(self) -> RegionCopy:
        transfer(self.memory, self.original)
        return self


class Copies:
    """Copies of arrays on the other side, or on the host. Those that overlap do so again."""

    def __init__(self, views: Iterable[View], on_gpu: bool, share: float) -> None:
        self._copies: list[RegionCopy] = []
        for region in regions(views):
            alike: dict[Hashable, list[View]] = {}
            for view in region.views:
                alike.setdefault(identity(view), []).append(view)
            distinct = [views[0] for views in alike.values()]
            packed = region.size > sum(map(nbytes, distinct)) and not any(
                itertools.starmap(share_bytes, itertools.combinations(distinct, 2))
            )
            for part in [regions(each)[0] for each in alike.values()] if packed else [region]:
                self._copies.append(RegionCopy(part, on_gpu, share, packed).load())
        self._moved = {id(v): copy.view(v) for copy in self._copies for v in copy.region.views}

    def moved(self, value: Any) -> Any:
        """`value`, with the copies in place of the arrays in it."""
        return mapped(value, lambda leaf: self._moved.get(id(leaf), leaf))

    def load(self, changed: Iterable[View]) -> None:
        """Copy some of the arrays again."""
        ids = set(map(id, changed))
        for copy in self._copies:
            if not ids.isdisjoint(map(id, copy.region.views)):
                copy.load()

    def store(self, written: Iterable[View]) -> None:
        """Copy back into some of the arrays, which are on the host, and not into their gaps."""
        for view in written:
            if id(view) in self._moved and not is_readonly(view):
                transfer(np.asarray(view), self._moved[id(view)])


def needs_staging(args: tuple[Any, ...], on_stream: bool) -> bool:
    """Whether a kernel's host arrays are beyond Numba's own transfers.

    Those refuse views and streams, and give an array that is passed twice two separate copies.
    """
    if not (arrays := _host_arrays(args)):
        return False
    if on_stream or not all(array.flags.forc for array in arrays):
        return True
    return any(len(region.views) > 1 for region in regions(arrays))


def _host_arrays(args: tuple[Any, ...]) -> list[Array]:
    found = []
    for arg in args:
        if isinstance(arg, np.ndarray) and not hasattr(arg, "__cuda_memory__"):
            found.append(arg)
        elif isinstance(arg, tuple):
            found += _host_arrays(arg)
    return found


def run_staged(launch: Callable[[Any], None], args: tuple[Any, ...]) -> None:
    """Launch with copies of the host arrays on the GPU, and bring them back."""
    arrays = [leaf for leaf in leaves(args) if isinstance(leaf, np.ndarray)]
    copies = Copies(arrays, on_gpu=True, share=1)
    launch(copies.moved(args))
    copies.store(arrays)
