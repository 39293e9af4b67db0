"""Other libraries' arrays, through a real operation.

The GPU builds of PyTorch, CuPy and JAX do not run on the stand-in, so they are imitated.
"""

import gc
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import kernels
import nbtune
from kernels._operands import transpose
from kernels._operands.memory import device_empty
from kernels._operands.views import device_view
from tests import standin
from tests.kernels.helpers import fetch, place

X = np.arange(12, dtype=np.float32).reshape(3, 4)
TOTALS = [6, 22, 38]


class OnDevice:
    """What PyTorch's and CuPy's device arrays have in common."""

    device = SimpleNamespace(index=0, id=0)

    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


class Tensor(OnDevice):
    is_cuda, requires_grad = True, False

    def new_empty_strided(self, shape, strides, dtype):
        memory = device_empty(shape, np.dtype(dtype), None, 0)
        return Tensor(device_view(memory, shape, tuple(4 * step for step in strides), dtype))


class CupyArray(OnDevice):
    def transpose(self, axes):
        return CupyArray(transpose(self.array, axes))


class JaxArray:
    """Speaks only DLPack and the array API."""

    def __init__(self, exporter):
        self.exporter = exporter

    def __dlpack__(self, **options):
        return self.exporter.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.exporter.__dlpack_device__()

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=JaxArray)


class HostJaxArray(JaxArray):
    @property
    def dtype(self):
        return self.exporter.dtype

    def __array__(self, dtype=None, copy=None):
        return self.exporter

    def __array_namespace__(self):
        return SimpleNamespace(
            from_dlpack=lambda result: HostJaxArray(np.from_dlpack(result)), asarray=HostJaxArray
        )


@pytest.fixture
def current(monkeypatch):
    """Installs the imitations. `current.stream` is the handle of their current stream."""
    current = SimpleNamespace(stream=0)
    torch = SimpleNamespace(Tensor=Tensor, float32=np.float32)
    torch.cuda = SimpleNamespace(
        current_stream=lambda device: SimpleNamespace(cuda_stream=current.stream)
    )
    cupy = SimpleNamespace(ndarray=CupyArray)
    cupy.empty = lambda shape, dtype: CupyArray(device_empty(tuple(shape), dtype, None, 0))
    cupy.cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=current.stream))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return current


@pytest.mark.standin
@pytest.mark.parametrize("kind", [Tensor, CupyArray])
def test_device_arrays_come_back_in_kind_on_the_current_stream(current, kind):
    from numba import cuda

    stream, x = cuda.stream(), kind(place(X, "cuda"))
    current.stream = int(stream)
    kernels.sum(x, 1)
    with standin.counters() as counted:
        result = kernels.sum(x, 1)
    assert [launch.stream for launch in counted.launch_log] == [int(stream)]
    assert not counted.transfers
    assert type(result) is kind
    assert fetch(result.array).tolist() == TOTALS


@pytest.mark.parametrize("kind", [Tensor, CupyArray])
def test_another_stream_waits_for_the_current_one(current, kind):
    from numba import cuda

    ours, theirs, x = cuda.stream(), cuda.stream(), kind(place(X, "cuda"))
    for current.stream, waits in [(0, 1), (int(theirs), 1), (int(ours), 0)]:
        with mock.patch.object(cuda.cudadrv.driver.Event, "wait") as wait:
            kernels.sum(x, 1, stream=ours)
        assert wait.call_args_list == [mock.call(ours)] * waits


def test_an_array_on_another_gpu_is_refused(current):
    x = Tensor(place(X, "cuda"))
    x.device = SimpleNamespace(index=1)
    with pytest.raises(ValueError, match="x is on GPU 1, but the current one is 0"):
        kernels.sum(x)


def test_dlpack_device_arrays_come_back_in_kind():
    from cuda.core.utils import StridedMemoryView

    x = JaxArray(StridedMemoryView.from_cuda_array_interface(place(X, "cuda"), stream_ptr=-1))
    result = kernels.sum(x, 1)
    gc.collect()
    assert type(result) is JaxArray
    assert fetch(nbtune.as_array(result)).tolist() == TOTALS


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_dlpack_host_arrays_come_back_in_kind(dtype):
    result = kernels.sum(HostJaxArray(X.astype(dtype)), 1, device="cpu")
    assert (type(result), result.dtype) == (HostJaxArray, dtype)
    assert np.asarray(result).tolist() == TOTALS


def test_pytorch_on_the_host():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X)
    assert torch.equal(kernels.sum(x, 1, device="cpu"), x.sum(1))
    with pytest.raises(TypeError, match=r"weight: .*requires grad.*detach"):
        kernels.layer_norm(x, torch.nn.Parameter(x[0]))
    with pytest.raises(TypeError, match=r"out: .*requires grad"):
        kernels.sum(x, 1, out=torch.ones(3, requires_grad=True))


def test_autograd_notices_that_out_was_overwritten():
    torch = pytest.importorskip("torch")
    saved = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    kernels.sum(X, 1, out=saved, device="cpu")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_with_a_gpu_and_only_the_required_packages(tmp_path):
    for name in ("numba", "llvmlite", "numpy", "diskcache", "platformdirs", "nbtune", "kernels"):
        folder = Path(importlib.util.find_spec(name).origin).parent
        for needed in (folder, *folder.parent.glob(f"{name}.libs")):
            (tmp_path / needed.name).symlink_to(needed)
    script = (
        "import sys, kernels; print(kernels.sum([1.0, 2.0]), kernels.sum([3.0, 4.0]));"
        "assert 'numba.cuda' not in sys.modules"
    )
    command = [sys.executable, "-S", "-W", "always::UserWarning", "-c", script]
    environment = {**os.environ, "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "3.0 7.0\n"), done.stderr
    assert done.stderr.count("pip install 'nbtune[cu1") == 1
    assert done.stderr.startswith("<string>:1:")
