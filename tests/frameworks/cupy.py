"""A part of CuPy, after `cupy/_core/core.pyx` of version 14. It has no `record_stream`."""

import warnings
from types import SimpleNamespace

import numpy as np

from . import _gpu
from ._gpu import Queue, Strided

__version__ = "14.0.0"
_allocator = _gpu.Allocator()
_current = _gpu.CurrentStreams()


def _queue():
    return _current.on(_gpu.current_device())


class _Device:
    def __init__(self, device=None):
        self.id, self._before = _gpu.current_device() if device is None else int(device), []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, _Device) and self.id == other.id

    def __enter__(self):
        self._before.append(_gpu.current_device())
        return self.use()

    def __exit__(self, *error):
        _gpu.set_device(self._before.pop())

    def use(self):
        _gpu.set_device(self.id)
        return self

    def synchronize(self):
        Queue(self.id, 0).call("cuCtxSynchronize")


class _Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False):
        self._queue = Queue(_gpu.current_device(), 0 if null else 2 if ptds else None, non_blocking)
        self._before = []

    ptr = property(lambda self: self._queue.handle)
    device_id = property(lambda self: self._queue.device)

    def __cuda_stream__(self):
        return 0, self.ptr

    def __eq__(self, other):
        return isinstance(other, _Stream) and self.ptr == other.ptr

    def __enter__(self):
        self._before.append(_queue())
        return self.use()

    def __exit__(self, *error):
        _current.set(self._before.pop())

    def use(self):
        if self.device_id != _gpu.current_device():
            raise RuntimeError(f"this stream was not created on device {_gpu.current_device()}")
        _current.set(self._queue)
        return self

    def synchronize(self):
        self._queue.synchronize()

    def record(self):
        return self._queue.record()

    def wait_event(self, event):
        self._queue.wait_for(event)

    def is_capturing(self):
        return bool(self._queue.capture_id())

    def begin_capture(self, mode=_gpu.CAPTURE_MODES["relaxed"]):
        self._queue.begin_capture(mode)

    def end_capture(self):
        executable = self._queue.end_capture()

        def launch(stream=None):
            queue = stream._queue if stream else _queue()
            queue.call("cuGraphLaunch", executable, queue.handle)

        return SimpleNamespace(launch=launch)


class _ExternalStream(_Stream):
    def __init__(self, ptr, device_id=-1):
        self._queue = Queue(_gpu.current_device() if device_id < 0 else device_id, ptr)
        self._before = []


class _MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.address + offset, mem.device

    device = property(lambda self: _Device(self.device_id))

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return _MemoryPointer(self.mem, self.ptr - self.mem.address + offset)


def _alloc(size):
    """On the current device, for the current stream."""
    return _MemoryPointer(_allocator.allocate(size, _queue()), 0)


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.shape, self.dtype = (shape,) if isinstance(shape, int) else (*shape,), np.dtype(dtype)
        if strides is None:
            step = 1 if order == "C" else -1
            strides = _gpu.dense_strides(self.shape[::step], self.dtype.itemsize)[::step]
        self.strides, self.ndim, self.itemsize = (
            tuple(strides),
            len(self.shape),
            self.dtype.itemsize,
        )
        self.data = memptr or _alloc(_gpu.span(self.shape, self.strides, self.itemsize)[1])
        where = self.data.mem, self.data.device_id, self.data.ptr
        self._data = Strided(*where, self.shape, self.strides, self.dtype)
        self.size, self.nbytes = self._data.size, self._data.size * self.itemsize

    device = property(lambda self: self.data.device)
    T = property(lambda self: self.transpose())

    def _view(self, data):
        return ndarray(
            data.shape, data.dtype, self.data + (data.address - self.data.ptr), data.strides
        )

    def __getitem__(self, index):
        return self._view(self._data.sliced(index))

    def transpose(self, *axes):
        return self._view(self._data.viewed(lambda x: x.transpose(*axes)))

    def reshape(self, *shape):
        return self._view(self._data.viewed(lambda x: x.reshape(*shape)))

    def view(self, dtype):
        return self._view(self._data.viewed(lambda x: x.view(dtype)))

    def _write(self, source):
        self._data.write(source, _current.on(self.data.device_id))

    set = fill = _write

    def copy(self):
        with self.device:
            result = ndarray(self.shape, self.dtype, strides=self.strides)
        result._write(self._data)
        return result

    def get(self):
        return self._data.read(_current.on(self.data.device_id))

    def tolist(self):
        return self.get().tolist()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("implicit conversion to a NumPy array is not allowed; use .get()")

    @property
    def __cuda_array_interface__(self):
        """The stream is the current device's, even if the array is on another."""
        more = {"descr": self.dtype.descr, "stream": _queue().handle or 1}
        return self._data.interface(version=3) | more

    def __dlpack_device__(self):
        return _gpu.DLPACK_CUDA, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if stream == 0:
            warnings.warn("stream 0 violates the DLPack protocol", stacklevel=2)
        if (stream := stream or 1) not in (-1, _queue().handle or 1):
            Queue(_gpu.current_device(), stream).wait_for(_queue().record())
        return self._data.capsule(max_version)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def zeros(shape, dtype=float):
    result = empty(shape, dtype)
    result.fill(0)
    return result


def asarray(a, dtype=None):
    """The copy is queued on the current stream."""
    if isinstance(a, ndarray):
        return a
    a = np.asarray(a, dtype)
    result = empty(a.shape, a.dtype, "F" if np.isfortran(a) else "C")
    result.set(a)
    return result


def asnumpy(a):
    return a.get()


def copyto(dst, src):
    dst._write(src._data)


def get_default_memory_pool():
    return SimpleNamespace(
        used_bytes=lambda: _allocator.allocated,
        total_bytes=lambda: _allocator.reserved,
        free_all_blocks=_allocator.release,
    )


def _get_current_stream(device_id=-1):
    device_id = _gpu.current_device() if device_id < 0 else device_id
    return _ExternalStream(_current.on(device_id).handle, device_id)


cuda = SimpleNamespace(
    Device=_Device,
    ExternalStream=_ExternalStream,
    MemoryPointer=_MemoryPointer,
    Stream=_Stream,
    alloc=_alloc,
    get_current_stream=_get_current_stream,
    runtime=SimpleNamespace(getDevice=_gpu.current_device, getDeviceCount=_gpu.device_count),
)
