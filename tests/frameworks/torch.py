"""A part of PyTorch's CUDA build, after `torch/_tensor.py` and `torch/cuda/` of version 2.13."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from . import _gpu
from ._gpu import Queue, Strided

__version__ = "2.13.0"
_allocator = _gpu.Allocator(private_graphs=True)
_current = _gpu.CurrentStreams()
_dtypes = {}
strided = "torch.strided"


class dtype:
    def __init__(self, name):
        self._numpy = _gpu.BFLOAT16 if name == "bfloat16" else np.dtype(name)
        self.itemsize, self.is_complex = self._numpy.itemsize, "complex" in name
        self.is_floating_point = "float" in name
        _dtypes[self._numpy] = self

    def __repr__(self):
        return f"torch.{self._numpy.name}"


bool, bfloat16, complex64, complex128 = map(dtype, ("bool", "bfloat16", "complex64", "complex128"))
float16, float32, float64 = (dtype(f"float{bits}") for bits in (16, 32, 64))
int8, int16, int32, int64 = (dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (dtype(f"uint{bits}") for bits in (8, 16, 32, 64))


class device:
    def __init__(self, type, index=None):
        self.type, _, number = (f"cuda:{type}" if isinstance(type, int) else str(type)).partition(
            ":"
        )
        self.index = int(number) if number else index

    def __str__(self):
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __eq__(self, other):
        return isinstance(other, device) and str(self) == str(other)

    def __hash__(self):
        return hash(str(self))


def _index(where):
    index = None if where is None else device(where).index
    return _gpu.current_device() if index is None else index


class Size(tuple):
    pass


class Tensor:
    """Holds a `Strided` on a GPU, or a NumPy array on the host."""

    layout, is_sparse, __torch_dispatch__ = strided, False, None

    def __init__(self, data, base=None):
        self._data, self.is_cuda = data, isinstance(data, Strided)
        self.is_cpu, self.shape, self.ndim = not self.is_cuda, Size(data.shape), len(data.shape)
        self.dtype, self.device = (
            _dtypes[data.dtype],
            device(data.device if self.is_cuda else "cpu"),
        )
        self.requires_grad = base is not None and base.requires_grad
        self._conj, self._neg = (False, False) if base is None else (base._conj, base._neg)
        self._versions = [0] if base is None else base._versions

    @property
    def _version(self):
        return self._versions[0]

    @property
    def _queue(self):
        return _current.on(self._data.device)

    def data_ptr(self):
        return self._data.address if self.is_cuda else self._data.ctypes.data

    def stride(self, dim=None):
        strides = tuple(step // self.dtype.itemsize for step in self._data.strides)
        return strides if dim is None else strides[dim]

    def size(self, dim=None):
        return self.shape if dim is None else self.shape[dim]

    def dim(self):
        return self.ndim

    def numel(self):
        return self._data.size

    def element_size(self):
        return self.dtype.itemsize

    def get_device(self):
        return self._data.device if self.is_cuda else -1

    def is_contiguous(self):
        return self._data.is_dense if self.is_cuda else self._data.flags.c_contiguous

    def is_conj(self):
        return self._conj

    def is_neg(self):
        return self._neg

    def _with(self, **attributes):
        view = Tensor(self._data, self)
        vars(view).update(attributes)
        return view

    def detach(self):
        return self._with(requires_grad=False)

    def requires_grad_(self, requires_grad=True):
        self.requires_grad = requires_grad
        return self

    def conj(self):
        return self._with(_conj=not self._conj) if self.dtype.is_complex else self

    def _neg_view(self):
        return self._with(_neg=not self._neg)

    def resolve_conj(self):
        return self._resolved() if self._conj else self

    def resolve_neg(self):
        return self._resolved() if self._neg else self

    def _resolved(self):
        return tensor(self._values(), device=self.device)

    def _viewed(self, change):
        return Tensor(self._data.viewed(change) if self.is_cuda else change(self._data), self)

    def __getitem__(self, index):
        return Tensor(self._data.sliced(index) if self.is_cuda else self._data[index], self)

    def permute(self, *dims):
        return self._viewed(lambda x: x.transpose(*dims))

    def t(self):
        return self._viewed(np.transpose)

    def view(self, *shape):
        if isinstance(shape[0], dtype):
            return self._viewed(lambda x: x.view(shape[0]._numpy))
        return self._viewed(lambda x: x.reshape(*shape))

    def new_empty(self, size, *, dtype=None, device=None):
        return empty(size, dtype=dtype or self.dtype, device=device or self.device)

    def new_empty_strided(self, size, stride, *, dtype=None, device=None):
        return empty_strided(size, stride, dtype=dtype or self.dtype, device=device or self.device)

    def record_stream(self, stream):
        memory = self._data.owner
        if isinstance(memory, _gpu.Memory) and stream.cuda_stream != memory.handle:
            memory.used_on.append(stream._queue)

    def _values(self):
        values = self._data.read(self._queue) if self.is_cuda else self._data
        values = values.conj() if self._conj else values
        return np.asarray(-values if self._neg else values)

    def copy_(self, source):
        """From the host this waits for the stream, as PyTorch does unless told not to."""
        self._versions[0] += 1
        if self.is_cpu:
            self._data[...] = source._values()
        elif source.is_cuda:
            self._data.write(source.resolve_conj().resolve_neg()._data, self._queue)
        else:
            self._data.write(source._values(), self._queue)
            self._queue.synchronize()
        return self

    def fill_(self, value):
        self._versions[0] += 1
        self._data.write(value, self._queue) if self.is_cuda else self._data.fill(value)
        return self

    def zero_(self):
        return self.fill_(0)

    def clone(self):
        return self.new_empty_strided(self.shape, self.stride()).copy_(self)

    def to(self, where):
        return tensor(self._values(), device=where)

    def cuda(self, device=None):
        return self.to(_index(device))

    def cpu(self):
        return self.to("cpu") if self.is_cuda else self

    def numpy(self):
        if self.is_cuda or self.dtype is bfloat16:
            raise TypeError(f"can't convert a {self.dtype} tensor on {self.device} to numpy")
        if self.requires_grad or self._conj or self._neg:
            raise RuntimeError(
                "can't call numpy() on a tensor that requires grad or is not resolved"
            )
        return self._data

    def tolist(self):
        return self._values().tolist()

    def item(self):
        return self._values().item()

    @property
    def __cuda_array_interface__(self):
        """It names no stream, and does not look at the conjugate and negative bits."""
        if not self.is_cuda:
            raise AttributeError("a tensor on the host has no __cuda_array_interface__")
        if self.requires_grad:
            raise RuntimeError("a tensor that requires grad has no __cuda_array_interface__")
        return self._data.interface(version=2)

    def __dlpack_device__(self):
        return (_gpu.DLPACK_CUDA, self._data.device) if self.is_cuda else (_gpu.DLPACK_HOST, 0)

    def __dlpack__(self, *, stream=-1, max_version=None, dl_device=None, copy=None):
        if self.requires_grad or self._conj:
            raise BufferError("can't export a tensor that requires grad or has the conjugate bit")
        if self.is_cpu:
            return self._data.__dlpack__(max_version=max_version)
        if self._data.device != _gpu.current_device():
            raise BufferError("can't export a tensor that is not on the current device")
        if stream is not None and type(stream) is not int:
            raise TypeError("stream must be an int or None")
        if stream == 2:
            raise BufferError("the per-thread default stream is not supported")
        assert stream != 0, "unsupported stream on CUDA: 0"
        handle = 0 if stream in (None, 1) else stream
        if handle not in (-1, self._queue.handle):
            Queue(self._data.device, handle).wait_for(self._queue.record())
        return self._data.capsule(max_version)


def empty_strided(size, stride, *, dtype=None, device="cpu"):
    kind = (dtype or float32)._numpy
    if any(step < 0 for step in stride):
        raise RuntimeError("strides must not be negative")
    strides = [step * kind.itemsize for step in stride]
    if str(device) == "cpu":
        memory = np.empty(_gpu.span(size, strides, kind.itemsize)[1], np.uint8)
        return Tensor(np.ndarray(size, kind, memory, 0, strides))
    return Tensor(Strided.empty(_allocator, _current.on(_index(device)), size, kind, strides))


def empty(*size, dtype=None, device="cpu"):
    size = size if isinstance(size[0], int) else size[0]
    return empty_strided(size, _gpu.dense_strides(size, 1), dtype=dtype, device=device)


def empty_like(other):
    return other.new_empty(other.shape)


def zeros(*size, **options):
    return empty(*size, **options).zero_()


def is_grad_enabled():
    return True


def from_numpy(array):
    return Tensor(array)


def tensor(data, *, dtype=None, device="cpu"):
    values = np.array(data, dtype and dtype._numpy)
    if not dtype and not isinstance(data, np.ndarray) and values.dtype == np.float64:
        values = values.astype(np.float32)
    source = Tensor(values)
    result = empty_strided(values.shape, source.stride(), dtype=source.dtype, device=device)
    result.copy_(source)._versions[0] = 0
    return result


class _Event:
    def __init__(self, enable_timing=False):
        self._event = None

    def record(self, stream=None):
        self._event = (stream or _current_stream())._queue.record()

    def wait(self, stream=None):
        if self._event is not None:
            (stream or _current_stream())._queue.wait_for(self._event)

    def synchronize(self):
        _gpu.call("cuEventSynchronize", self._event)


class _Stream:
    """Those that PyTorch makes do not wait for the default stream."""

    def __init__(self, device=None, priority=0):
        self._queue = Queue(_index(device))

    cuda_stream = property(lambda self: self._queue.handle)
    device_index = property(lambda self: self._queue.device)
    device = property(lambda self: device(self._queue.device))

    def __cuda_stream__(self):
        return 0, self.cuda_stream

    def __eq__(self, other):
        return isinstance(other, _Stream) and vars(self._queue) == vars(other._queue)

    def __hash__(self):
        return hash(self.cuda_stream)

    def synchronize(self):
        self._queue.synchronize()

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self._queue.wait_for(other._queue.record())

    def record_event(self, event=None):
        event = event or _Event()
        event.record(self)
        return event


class _ExternalStream(_Stream):
    def __init__(self, stream_ptr, device=None):
        self._queue = Queue(_index(device), stream_ptr)


def _current_stream(device=None):
    return _ExternalStream(_current.on(_index(device)).handle, device)


def _set_stream(stream):
    _gpu.set_device(stream.device_index)
    _current.set(stream._queue)


@contextmanager
def _on_device(device):
    before = _gpu.current_device()
    _gpu.set_device(_index(device))
    try:
        yield
    finally:
        _gpu.set_device(before)


@contextmanager
def _on_stream(stream):
    stream = stream or _current_stream()
    with _on_device(stream.device):
        before = _current_stream()
        _set_stream(stream)
        try:
            yield
        finally:
            _set_stream(before)


def _synchronize(device=None):
    Queue(_index(device), 0).call("cuCtxSynchronize")


class _Graph:
    def capture_begin(self, capture_error_mode="global"):
        self._queue = _current_stream()._queue
        if not self._queue.handle:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self._queue.begin_capture(_gpu.CAPTURE_MODES[capture_error_mode])

    def capture_end(self):
        self._executable = self._queue.end_capture(flags=1)  # frees its allocations on each launch

    def replay(self):
        queue = _current.on(self._queue.device)
        queue.call("cuGraphLaunch", self._executable, queue.handle)


@contextmanager
def _capturing(cuda_graph, stream=None, capture_error_mode="global"):
    _synchronize()
    _allocator.release()
    with _on_stream(stream or _Stream()):
        cuda_graph.capture_begin(capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def _increment_version(tensors):
    for each in [tensors] if isinstance(tensors, Tensor) else tensors:
        each._versions[0] += 1


cuda = SimpleNamespace(
    CUDAGraph=_Graph,
    Event=_Event,
    ExternalStream=_ExternalStream,
    Stream=_Stream,
    _sleep=lambda cycles: None,  # the stand-in holds all work back already
    current_device=_gpu.current_device,
    current_stream=_current_stream,
    default_generators=(),
    default_stream=lambda device=None: _ExternalStream(0, device),
    device=_on_device,
    device_count=_gpu.device_count,
    empty_cache=_allocator.release,
    graph=_capturing,
    is_available=lambda: True,
    is_current_stream_capturing=lambda: _current_stream()._queue.capture_id() is not None,
    is_initialized=lambda: True,
    memory_allocated=lambda: _allocator.allocated,
    memory_reserved=lambda: _allocator.reserved,
    set_device=lambda device: _gpu.set_device(_index(device)),
    set_stream=_set_stream,
    stream=_on_stream,
    synchronize=_synchronize,
)
_C = SimpleNamespace(
    _any_requires_grad=lambda *values: any(getattr(x, "requires_grad", False) for x in values),
    _cuda_getCurrentRawStream=lambda index: _current.on(index).handle,
    _is_any_autocast_enabled=lambda: False,
    _is_tracing=lambda: False,
    _len_torch_dispatch_stack=lambda: 0,
)
autograd = SimpleNamespace(
    graph=SimpleNamespace(increment_version=_increment_version),
    forward_ad=SimpleNamespace(_current_level=-1),
)
default_generator = SimpleNamespace()  # nothing draws from it
compiler = SimpleNamespace(is_compiling=lambda: False)
