"""A part of JAX on a GPU, after `jax/_src/dlpack.py` and jaxlib's `py_array.cc`.

Its streams are private and do not wait for the default stream. Only `__dlpack__` orders a consumer
after an array's computation, and nothing orders the reuse of its memory after the consumer.
"""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from . import _gpu
from ._gpu import Queue, Strided

_allocator = _gpu.Allocator()
_WITHOUT_X64 = {"float64": "f4", "int64": "i4", "uint64": "u4", "complex128": "c8"}


@dataclass(frozen=True)
class Device:
    id: int
    platform = "gpu"


@functools.cache
def _stream(device, purpose="compute"):
    return Queue(device)


class Array:
    def __init__(self, data, queue):
        self._data, self._ready = data, queue.record()
        self.shape, self.dtype, self.size = data.shape, data.dtype, data.size
        self.ndim, self.device = len(data.shape), Device(data.device)

    def _queue(self):
        """The stream that computes, made to wait for this array."""
        queue = _stream(self.device.id)
        queue.wait_for(self._ready)
        return queue

    def devices(self):
        return {self.device}

    def block_until_ready(self):
        _gpu.call("cuEventSynchronize", self._ready)
        return self

    def copy(self):
        queue = self._queue()
        data = Strided.empty(_allocator, queue, self.shape, self.dtype, self._data.strides)
        data.write(self._data, queue)
        return Array(data, queue)

    def view(self, dtype):
        """A copy, as every operation of JAX gives."""
        copy = self.copy()
        return Array(copy._data.viewed(lambda x: x.view(dtype)), copy._queue())

    def tolist(self):
        return self.__array__().tolist()

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._data.read(self._queue()), dtype)

    def __array_namespace__(self, *, api_version=None):
        return numpy

    @property
    def __cuda_array_interface__(self):
        """It names no stream and does not wait."""
        if self.dtype == _gpu.BFLOAT16 or not self._data.is_dense:
            raise AttributeError("__cuda_array_interface__ needs row-major order and no bfloat16")
        interface = self._data.interface(version=2, readonly=True)
        del interface["strides"]
        return interface

    def __dlpack_device__(self):
        return _gpu.DLPACK_CUDA, self.device.id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """Any number is taken for a stream. The capsule cannot say that it is read-only."""
        if stream is None:
            self.block_until_ready()
        else:
            Queue(self.device.id, stream % 2**64).wait_for(self._ready)
        return self._data.capsule()


def devices(backend=None):
    return [Device(i) for i in range(_gpu.device_count())]


def device_put(x, device=None):
    values = np.asarray(x)
    dtype = _WITHOUT_X64.get(values.dtype.name, values.dtype)
    queue = _stream(device.id if device else 0)
    data = Strided.empty(_allocator, queue, values.shape, dtype)
    data.write(values, queue)
    return Array(data, queue)


def _asarray(a, dtype=None, *, device=None):
    if isinstance(a, Array) and dtype is None and device in (None, a.device):
        return a
    return device_put(np.asarray(a, dtype), device)


def _from_dlpack(x, /):
    kind, device = x.__dlpack_device__()
    if kind != _gpu.DLPACK_CUDA:
        raise NotImplementedError("the imitation has arrays only on GPUs")
    queue = _stream(device, "external events")
    data = Strided.from_capsule(x.__dlpack__(stream=queue.handle))
    if not data.is_compact:
        raise RuntimeError("only DLPack tensors with compact striding are supported")
    array = Array(data, queue)
    return device_put(array, array.device) if data.dtype.name in _WITHOUT_X64 else array


numpy = SimpleNamespace(
    __name__="jax.numpy", asarray=_asarray, from_dlpack=_from_dlpack, bfloat16=_gpu.BFLOAT16.type
)
dlpack = SimpleNamespace(from_dlpack=_from_dlpack)
