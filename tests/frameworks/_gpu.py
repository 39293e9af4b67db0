"""What the three imitations share: devices, streams, a caching allocator and strided memory."""

import ctypes
import functools
import math
import threading
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from cuda.bindings import driver

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DLPACK_HOST, DLPACK_CUDA = 1, 2
CAPTURE_MODES = {"global": 0, "thread_local": 1, "relaxed": 2}


def call(name, *arguments):
    error, *values = getattr(driver, name)(*arguments)
    if error:
        raise RuntimeError(f"CUDA error in {name}: {error.name}")
    return values[0] if values else None


@functools.cache
def _context(device):
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", device)


def device_count():
    call("cuInit", 0)
    return call("cuDeviceGetCount")


def set_device(device):
    """As in CUDA's runtime, the current device is that of the driver's current context."""
    call("cuCtxSetCurrent", _context(device))


def current_device():
    call("cuInit", 0)
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0


@contextmanager
def on(device):
    call("cuCtxPushCurrent", _context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@contextmanager
def relaxed():
    before = call("cuThreadExchangeStreamCaptureMode", driver.CUstreamCaptureMode(2))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", before)


class Queue:
    """A stream's handle with its device. With no handle, a new stream."""

    def __init__(self, device, handle=None, non_blocking=True):
        self.device = device
        self.handle = int(self.call("cuStreamCreate", non_blocking)) if handle is None else handle

    def call(self, name, *arguments):
        with on(self.device):
            return call(name, *arguments)

    def record(self):
        event = self.call("cuEventCreate", 2)
        self.call("cuEventRecord", event, self.handle)
        return event

    def wait_for(self, event):
        self.call("cuStreamWaitEvent", self.handle, event, 0)

    def synchronize(self):
        self.call("cuStreamSynchronize", self.handle)

    def capture_id(self):
        """None unless it is being captured."""
        with on(self.device):
            error, status, number, *_ = driver.cuStreamGetCaptureInfo(self.handle)
        return int(number) if not error and status else None

    def begin_capture(self, mode):
        self.call("cuStreamBeginCapture", self.handle, driver.CUstreamCaptureMode(mode))

    def end_capture(self, flags=0):
        return self.call("cuGraphInstantiate", self.call("cuStreamEndCapture", self.handle), flags)


class CurrentStreams(threading.local):
    """Each thread's current stream on each device, which starts as the legacy stream."""

    def __init__(self):
        self.queues = {}

    def on(self, device):
        return self.queues.get(device) or Queue(device, 0)

    def set(self, queue):
        self.queues[queue.device] = queue


class Allocator:
    """Hands a freed block out again at once, on the stream that it was allocated on.

    With `private_graphs`, what is allocated during a capture is reused only in that capture.
    """

    def __init__(self, private_graphs=False):
        self.private_graphs, self.lock = private_graphs, threading.RLock()
        self.cached, self.in_use_elsewhere = [], []
        self.allocated = self.reserved = 0

    def allocate(self, size, queue):
        size, capture = -(-size // 512) * 512, self.private_graphs and queue.capture_id()
        key = queue.device, queue.handle, capture
        with self.lock:
            if not capture:
                self._collect()
            fits = [each for each in self.cached if each.key == key and each.size >= size]
            if fits and size:
                block = min(reversed(fits), key=lambda each: each.size)
                self.cached.remove(block)
            else:
                with relaxed() if capture else on(queue.device):
                    address = int(queue.call("cuMemAlloc", size)) if size else 0
                block = SimpleNamespace(address=address, size=size, key=key)
                self.reserved += size
            self.allocated += block.size
        return Memory(self, block)

    def _collect(self):
        """Take back the blocks that other streams have finished with."""
        for entry in self.in_use_elsewhere[:]:
            with relaxed():
                if not any(driver.cuEventQuery(event)[0] for event in entry[1]):
                    self.in_use_elsewhere.remove(entry)
                    self.cached.append(entry[0])

    def free(self, block, queues):
        with self.lock:
            self.allocated -= block.size
            if not block.size or any(queue.capture_id() for queue in queues):
                return
            if queues:
                self.in_use_elsewhere.append((block, [queue.record() for queue in queues]))
            else:
                self.cached.append(block)

    def release(self):
        with self.lock:
            for block in [each for each in self.cached if not each.key[2]]:
                self.cached.remove(block)
                self.reserved -= block.size
                Queue(block.key[0], 0).call("cuMemFree", block.address)


class Memory:
    """A block, for as long as something refers to it. `used_on` delays its reuse."""

    def __init__(self, allocator, block):
        self.used_on = []
        weakref.finalize(self, allocator.free, block, self.used_on).atexit = False
        self.address, self.size = block.address, block.size
        self.device, self.handle, _ = block.key


def dense_strides(shape, itemsize):
    return tuple(itemsize * math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))


def span(shape, strides, itemsize):
    """The bytes that an array covers, from its first element."""
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + itemsize
    return (0, 0) if 0 in shape else (low, high)


class _Tensor(ctypes.Structure):
    """The start of DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_UNSIGNED, _BFLOAT = 1, 4  # DLPack's type codes


def _tensor_in(capsule):
    name = _capsule_name(capsule)
    return _Tensor.from_address(_capsule_pointer(capsule, name) + 32 * name.endswith(b"versioned"))


class Strided:
    """An array on a GPU. Strides are in bytes, and `owner` keeps the memory alive."""

    def __init__(self, owner, device, address, shape, strides, dtype):
        self.owner, self.device, self.address, self.dtype = owner, device, address, np.dtype(dtype)
        self.shape, self.strides, self.size = tuple(shape), tuple(strides), math.prod(shape)

    @classmethod
    def empty(cls, allocator, queue, shape, dtype, strides=None):
        itemsize = np.dtype(dtype).itemsize
        strides = dense_strides(shape, itemsize) if strides is None else strides
        memory = allocator.allocate(span(shape, strides, itemsize)[1], queue)
        return cls(memory, queue.device, memory.address, shape, strides, dtype)

    def _on_host(self):
        """Host memory for the same span, where the span starts, and an array laid out alike."""
        low, high = span(self.shape, self.strides, self.dtype.itemsize)
        memory = np.empty(high - low, np.uint8)
        return (
            memory,
            self.address + low,
            np.ndarray(self.shape, self.dtype, memory, -low, self.strides),
        )

    @property
    def is_dense(self):
        return self._on_host()[2].flags.c_contiguous

    @property
    def is_compact(self):
        """Whether it is dense in some order of its axes."""
        return self.viewed(lambda x: x.transpose(np.argsort(x.strides)[::-1])).is_dense

    def viewed(self, change):
        """What a function that makes a view of a NumPy array makes of this."""
        before = self._on_host()[2]
        after = change(before)
        if after.size and not np.may_share_memory(before, after):
            raise NotImplementedError("the imitation makes only views")
        address = self.address + (after.ctypes.data - before.ctypes.data if after.size else 0)
        return Strided(self.owner, self.device, address, after.shape, after.strides, after.dtype)

    def sliced(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return self.viewed(lambda x: x[index if ... in index else (*index, ...)])

    def read(self, queue):
        memory, start, array = self._on_host()
        if memory.size:
            queue.call("cuMemcpyDtoHAsync", memory, start, memory.size, queue.handle)
        queue.synchronize()
        return array.copy("K")

    def write(self, source, queue):
        """Queue a copy from a NumPy array, a number, or a `Strided` that is laid out alike."""
        memory, start, array = self._on_host()
        if not memory.size:
            return
        if not self.is_compact:
            raise NotImplementedError("the imitation writes only to arrays with no gaps")
        if isinstance(source, Strided):
            if (source.shape, source.strides, source.dtype) != (
                self.shape,
                self.strides,
                self.dtype,
            ):
                raise NotImplementedError("the imitation copies only between arrays laid out alike")
            queue.call("cuMemcpyDtoDAsync", start, source.address, memory.size, queue.handle)
            return
        array[...] = source
        if (memory == memory[0]).all():  # unlike a copy from the host, this can be captured
            queue.call("cuMemsetD8Async", start, int(memory[0]), memory.size, queue.handle)
        else:
            queue.call("cuMemcpyHtoDAsync", start, memory, memory.size, queue.handle)

    def interface(self, version, readonly=False):
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None if self.is_dense else self.strides,
            "data": (self.address if self.size else 0, readonly),
            "version": version,
        }

    def capsule(self, max_version=None):
        """NumPy makes the DLPack capsule, and its device and type are then put right."""
        dtype = np.dtype("u2") if self.dtype == BFLOAT16 else self.dtype
        interface = {"shape": self.shape, "strides": self.strides, "typestr": dtype.str}
        interface |= {"data": (self.address or 1, False), "version": 3}
        exporter = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        options = {"max_version": max_version} if max_version else {}
        capsule = np.asarray(exporter).__dlpack__(**options)
        tensor = _tensor_in(capsule)
        tensor.data, tensor.device = self.address, (DLPACK_CUDA, self.device)
        if self.dtype == BFLOAT16:
            tensor.code = _BFLOAT
        return capsule

    @classmethod
    def from_capsule(cls, capsule):
        tensor = _tensor_in(capsule)
        (kind, device), is_bfloat16 = tensor.device, tensor.code == _BFLOAT
        if kind != DLPACK_CUDA:
            raise BufferError("the capsule is not of CUDA memory")
        tensor.device, tensor.code = (DLPACK_HOST, 0), _UNSIGNED if is_bfloat16 else tensor.code
        exporter = type("Exporter", (), {"__dlpack__": lambda self, **options: capsule})
        unreadable = np.from_dlpack(exporter())
        layout = unreadable.shape, unreadable.strides, BFLOAT16 if is_bfloat16 else unreadable.dtype
        return cls(unreadable.base, device, unreadable.ctypes.data, *layout)
