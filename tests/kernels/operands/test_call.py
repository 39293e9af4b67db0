"""The front door, around an operation that only copies."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import nbtune
from kernels._operands import Call, address, backend, view
from kernels._operands.views import device_view, is_readable
from tests.kernels.helpers import both_devices, fetch, place, poisoned

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def identity(x, out=None, stream=None, device=None, **layout):
    call = Call(out, stream, device, x=x)
    (x,) = call.inputs
    assert is_readable(x)
    assert call.cuda != isinstance(x, np.ndarray)
    y = call.output(x.shape, x.dtype, **layout)
    if call.cuda:
        from kernels._operands.device import copy

        copy(x, y, call.stream)
    else:
        y[...] = x
    return call.finish()


class Exporter:
    """A library's host array that speaks only DLPack and the array API, as JAX's do."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda result: Exporter(np.from_dlpack(result)))


def foreign(array, **changes):
    """A library's device array that speaks only the CUDA array interface."""
    interface = {**array.__cuda_array_interface__, **changes}
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)


def unaligned(array):
    result = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    result[...] = array
    return result


@both_devices
@pytest.mark.parametrize(
    "x",
    [
        *(X, X.T, X[::-1, ::2], X.astype(">f4"), unaligned(X), np.broadcast_to(X[0], (3, 4))),
        *(X[:0], X > 3, X.astype(ml_dtypes.bfloat16), X.tolist()),
    ],
)
def test_any_host_array_comes_back_as_numpy(device, x):
    result = identity(x, device=device)
    assert type(result) is np.ndarray
    assert result.dtype == np.asarray(x).dtype.newbyteorder("=")
    assert np.array_equal(result, x)


def test_device_arrays_are_used_in_place():
    x, out = place(X, "cuda"), poisoned(X.shape, X.dtype, "cuda")
    with nbtune.settings(device="cpu"):
        call = Call(out, None, None, x=foreign(x), bias=X[0], absent=None)
    assert address(call.inputs[0]) == address(x)
    assert np.array_equal(fetch(call.inputs[1]), X[0])
    assert call.inputs[2] is None
    assert call.output(X.shape, X.dtype) is out is call.finish()


def test_device_views_that_kernels_cannot_read_are_copied():
    backwards = device_view(place(X, "cuda"), X.shape, (-16, 4), X.dtype, 32)
    assert np.array_equal(fetch(identity(backwards)), X[::-1])
    for host in (unaligned(X), X.astype(">f4"), (X + 1j).astype(">c8")):
        assert np.array_equal(fetch(identity(place(host, "cuda"))), host)


@both_devices
def test_contiguous_copies_only_when_it_must(device):
    call = Call(None, None, device, x=place(X.T, device))
    (x,) = call.inputs
    assert call.contiguous(x, order=(1, 0)) is x
    converted = call.contiguous(x, np.float16)
    assert converted.strides == (6, 2)
    assert np.array_equal(fetch(converted), X.T)


@both_devices
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_any_writable_out_is_filled(device, where):
    gaps = np.full((3, 8), -1, np.float32)
    for host in (gaps[:, ::2], np.empty((4, 3), np.float32).T, np.empty(X.shape, ">f4")):
        out = place(host, where)
        assert identity(X, out, device=device if where == "cpu" else None) is out
        assert np.array_equal(fetch(out), X)
    assert (gaps[:, 1::2] == -1).all()


@both_devices
def test_results_are_of_the_first_inputs_kind(device):
    assert type(identity(np.float32(2), device=device)) is np.float32
    assert np.array_equal(identity(Exporter(X), device=device).array, X)
    assert hasattr(identity(place(X, "cuda")), "copy_to_host")


@both_devices
def test_pytorch_tensors(device):
    torch = pytest.importorskip("torch")
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.arange(12, dtype=dtype).reshape(3, 4).T
        result = identity(x, device=device, order=(1, 0))
        assert (result.dtype, result.stride()) == (dtype, x.stride())
        assert torch.equal(result, x)
        assert torch.equal(identity(x[1, 1], device=device), x[1, 1])
    with pytest.raises(TypeError, match=r"x: .*requires grad"):
        identity(torch.ones(2, requires_grad=True))


def test_streams_of_every_kind():
    from numba import cuda

    stream, x = cuda.stream(), place(X, "cuda")
    handle = int(stream)
    torch_like, cupy_like = SimpleNamespace(cuda_stream=handle), SimpleNamespace(ptr=handle)
    protocol = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    for given in (stream, handle, torch_like, cupy_like, protocol):
        assert int(Call(None, given, None, x=x).stream) == handle
    assert int(Call(None, None, None, x=foreign(x, stream=handle)).stream) == handle
    assert Call(None, 0, None, x=foreign(x, stream=handle)).stream == 0
    with pytest.raises(TypeError, match="stream must be"):
        Call(None, "fast", None, x=x)


@both_devices
def test_a_wrong_out_is_refused(device):
    x = place(X.copy(), device)
    wrong = {
        r"shape \(3, 4\), not \(4, 3\)": place(X.T.copy(), device),
        "dtype float32, not float64": place(X.astype(float), device),
        "out overlaps x": x,
        r"overlap.*\(0, 4\)": place(np.ndarray((3, 4), "f4", X.copy(), 0, (0, 4)), device),
        r"overlap.*\(4, 4\)": view(place(X.copy(), device), (3, 4), (1, 1)),
        "out must be an array, not list": X.tolist(),
    }
    other = place(X.copy(), device)
    wrong["read-only"] = (
        np.broadcast_to(other, X.shape)
        if device == "cpu"
        else foreign(other, data=(address(other), True))
    )
    for message, out in wrong.items():
        with pytest.raises((TypeError, ValueError), match=message):
            identity(x, out, device=device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": None}, "x must be an array, not None"),
        ({"x": ["a"]}, "x must be an array of numbers"),
        ({"x": [[1], [1, 2]]}, "x: .*inhomogeneous"),
        ({"x": np.ma.array(X)}, "x is a masked array"),
        ({"x": X, "device": "gpu"}, "device must be one of"),
        ({"x": X, "device": "cpu", "stream": 7}, "stream is for CUDA"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        identity(**options)


def test_the_device_comes_from_the_argument_then_the_settings():
    assert Call(None, None, None, x=X).cuda
    with nbtune.settings(device="cpu"):
        assert not Call(None, None, None, x=X).cuda
        assert Call(None, None, "cuda", x=X).cuda
    with pytest.raises(ValueError, match="device='cpu', but x is on the GPU"):
        identity(place(X, "cuda"), device="cpu")


@pytest.fixture
def machine(monkeypatch):
    def pretend(extra, installed):
        monkeypatch.setattr(nbtune, "cuda_extra", lambda: extra)
        monkeypatch.setattr(backend, "find_spec", lambda name: installed or None)

    for cached in (backend._obstacle, backend.has_cuda):
        cached.cache_clear()
    yield pretend
    for cached in (backend._obstacle, backend.has_cuda):
        cached.cache_clear()


def test_without_a_gpu(machine):
    machine(extra=None, installed=True)
    assert not Call(None, None, None, x=X).cuda
    with pytest.raises(RuntimeError, match="cannot run on CUDA: no NVIDIA driver"):
        identity(X, device="cuda")


def test_a_gpu_without_numba_cuda_is_mentioned_once(machine):
    machine(extra="cu12", installed=False)
    with pytest.warns(UserWarning, match=r"pip install 'nbtune\[cu12\]'") as caught:
        assert not any(Call(None, None, None, x=X).cuda for _ in range(2))
    assert len(caught) == 1
