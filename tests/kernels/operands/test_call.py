"""What every public function does with its arrays, streams and devices."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import kernels
import nbtune
from kernels._operands import devices
from nbtune.library import address, view_of
from tests import standin
from tests.kernels.helpers import both_devices, device_view, fetch, place, poisoned

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(autouse=True)
def _untuned():
    with nbtune.settings(mode="off"):
        yield


def identity(x, out=None, **options):
    """A reduction over no axis, so that each element is its own result."""
    function = kernels.sum if getattr(x, "dtype", None) == ">c8" else kernels.max
    return function(x, (), out=out, **options)


def counted(function, *args, **options):
    """The result of a call that was made before, and the stand-in's counters for it."""
    function(*args, **options)
    with standin.counters() as counters:
        return function(*args, **options), counters


def runs_on_cuda(x, **options):
    return counted(identity, x, **options)[1].launches > 0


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
    for _ in range(2):
        result = identity(x, device=device)
        assert type(result) is np.ndarray
        assert result.dtype == np.asarray(x).dtype.newbyteorder("=")
        assert np.array_equal(result, x)


@pytest.mark.standin
def test_device_arrays_are_used_in_place():
    x, out, weight = place(X, "cuda"), poisoned(X.shape, X.dtype, "cuda"), X[1]
    with nbtune.settings(device="cpu"):
        result, counters = counted(kernels.layer_norm, foreign(x), weight, out=out)
    assert result is out and counters.launches == 1
    assert counters.bytes_read(x) == counters.bytes_written(out) == X.nbytes
    assert [transfer.bytes for transfer in counters.transfers] == [weight.nbytes]
    expected = (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True) * weight
    np.testing.assert_allclose(fetch(out), expected, rtol=1e-5)


def test_device_views_that_kernels_cannot_read_are_copied():
    backwards = device_view(place(X, "cuda"), X.shape, (-16, 4), X.dtype, 32)
    assert np.array_equal(fetch(identity(backwards)), X[::-1])
    for host in (unaligned(X), X.astype(">f4"), (X + 1j).astype(">c8")):
        assert np.array_equal(fetch(identity(place(host, "cuda"))), host)


@pytest.mark.standin
def test_an_input_is_copied_only_when_it_must_be():
    x, w = place(np.ones((1, 4, 5, 5), "f4"), "cuda"), np.arange(36, dtype="f4").reshape(4, 3, 3)
    for order, launches in ("C", 1), ("F", 2):
        result, counters = counted(kernels.depthwise, x, place(w.copy(order), "cuda"))
        assert counters.launches == launches
        assert (fetch(result) == w.sum((1, 2), keepdims=True)).all()
    assert counted(identity, place(X.T, "cuda"))[1].launches == 1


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
        result = identity(x, device=device)
        assert (result.dtype, result.stride()) == (dtype, x.stride())
        assert torch.equal(result, x)
        assert torch.equal(identity(x[1, 1], device=device), x[1, 1])
    with pytest.raises(TypeError, match=r"x: .*requires grad"):
        identity(torch.ones(2, requires_grad=True))


@pytest.mark.standin
def test_streams_of_every_kind():
    from numba import cuda

    stream, x = cuda.stream(), place(X, "cuda")
    handle = int(stream)
    torch_like, cupy_like = SimpleNamespace(cuda_stream=handle), SimpleNamespace(ptr=handle)
    protocol = SimpleNamespace(__cuda_stream__=lambda: (0, handle))

    def streams(x, given):
        return [launch.stream for launch in counted(identity, x, stream=given)[1].launch_log]

    for given in (stream, handle, torch_like, cupy_like, protocol):
        assert streams(x, given) == [handle]
    assert streams(foreign(x, stream=handle), None) == [handle]
    assert streams(foreign(x, stream=handle), 0) == streams(x, None) != [handle]
    with pytest.raises(TypeError, match="stream must be"):
        identity(x, stream="fast")


@both_devices
def test_a_wrong_out_is_refused(device):
    x = place(X.copy(), device)
    wrong = {
        r"shape \(3, 4\), not \(4, 3\)": place(X.T.copy(), device),
        "dtype float32, not float64": place(X.astype(float), device),
        r"overlap.*\(0, 4\)": place(np.ndarray((3, 4), "f4", X.copy(), 0, (0, 4)), device),
        r"overlap.*\(4, 4\)": place(np.ndarray((3, 4), "f4", X.copy(), 0, (4, 4)), device),
        "out must be an array, not list": X.tolist(),
    }
    other = place(X.copy(), device)
    wrong["read-only"] = (
        np.broadcast_to(other, X.shape)
        if device == "cpu"
        else foreign(other, data=(address(view_of(other)), True))
    )
    for message, out in wrong.items():
        with pytest.raises((TypeError, ValueError), match=message):
            identity(x, out, device=device)
    images, w = (place(np.ones(shape, "f4"), device) for shape in [(2, 3, 4), (2, 1, 1)])
    kernels.depthwise(images, w, out=poisoned((2, 3, 4), "f4", device), device=device)
    with pytest.raises(ValueError, match="out overlaps x"):
        kernels.depthwise(images, w, out=images, device=device)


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


@pytest.mark.standin
def test_the_device_comes_from_the_argument_then_the_settings():
    assert runs_on_cuda(X)
    with nbtune.settings(device="cpu"):
        assert not runs_on_cuda(X)
        assert runs_on_cuda(X, device="cuda")
    with pytest.raises(ValueError, match="device='cpu', but x is on the GPU"):
        identity(place(X, "cuda"), device="cpu")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def pretend(extra, installed):
        monkeypatch.setattr(nbtune, "cuda_extra", lambda: extra)
        monkeypatch.setattr(devices, "find_spec", lambda name: installed or None)

    devices._forget_gpu()
    with nbtune.settings(cache_dir=tmp_path):  # so that no call is repeated before or after
        yield pretend
    devices._forget_gpu()


@pytest.mark.standin
def test_without_a_gpu(machine):
    machine(extra=None, installed=True)
    assert not runs_on_cuda(X)
    with pytest.raises(RuntimeError, match="cannot run on CUDA: no NVIDIA driver"):
        identity(X, device="cuda")


@pytest.mark.standin
def test_a_gpu_without_numba_cuda_is_mentioned_once(machine):
    machine(extra="cu12", installed=False)
    with pytest.warns(UserWarning, match=r"pip install 'nbtune\[cu12\]'") as caught:
        assert not any(runs_on_cuda(X) for _ in range(2))
    assert len(caught) == 1
