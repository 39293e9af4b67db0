"""Other libraries' arrays, through a real operation."""

import gc
import importlib.util
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import kernels
from tests import frameworks, standin
from tests.nbtune.helpers import run

X = np.arange(12, dtype=np.float32).reshape(3, 4)
TOTALS = [6, 22, 38]


class HostJaxArray:
    """Speaks only DLPack and the array API. The imitation of JAX has no arrays on the host."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array__(self, dtype=None, copy=None):
        return self.array

    def __array_namespace__(self):
        return SimpleNamespace(
            from_dlpack=lambda result: HostJaxArray(np.from_dlpack(result)), asarray=HostJaxArray
        )


with_streams = pytest.mark.parametrize("name", ["torch", "cupy"])


def on_a_new_stream(name, request):
    """The framework, a context that makes a new stream its current one, and that one's handle."""
    library = request.getfixturevalue(name)
    if name == "torch":
        stream = library.cuda.Stream()
        return frameworks.Framework(name), library.cuda.stream(stream), stream.cuda_stream
    stream = library.cuda.Stream(non_blocking=True)
    return frameworks.Framework(name), stream, stream.ptr


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_device_arrays_come_back_in_kind(framework, dtype):
    for scale in 1, 2:
        result = kernels.sum(framework.array((X * scale).astype(dtype)), 1)
        gc.collect()
        assert isinstance(result, framework.type)
        values = framework.fetch(result)
        assert (values.dtype, (values / scale).tolist()) == (dtype, TOTALS)


@pytest.mark.standin
@with_streams
def test_a_call_is_one_launch_on_the_current_stream(name, request):
    framework, current, handle = on_a_new_stream(name, request)
    with current:
        x = framework.array(X)
        kernels.sum(x, 1)
        with standin.counters() as counted:
            result = kernels.sum(x, 1)
        assert [launch.stream for launch in counted.launch_log] == [handle]
        assert not counted.transfers
        assert framework.fetch(result).tolist() == TOTALS


@pytest.mark.standin
@with_streams
def test_another_stream_and_the_current_one_wait_for_each_other(name, request):
    framework, theirs, _ = on_a_new_stream(name, request)
    _, ours, handle = on_a_new_stream(name, request)
    kernels.sum(framework.array(X), 1, stream=handle)
    for scale, (current, waits) in enumerate([(nullcontext(), 2), (theirs, 2), (ours, 0)], 2):
        with current:
            x = framework.array(X * scale)
            assert (framework.fetch(kernels.sum(x, 1, stream=handle)) / scale).tolist() == TOTALS
            with standin.counters() as counted:
                kernels.sum(x, 1, stream=handle)
        assert [launch.stream for launch in counted.launch_log] == [handle]
        assert counted.driver_calls.count("cuStreamWaitEvent") == waits


ON_TWO_GPUS = """
import numpy as np, pytest
from nbtune import kernels, settings
from tests import frameworks

for name in frameworks.NAMES:
    frameworks.install(name)
    framework = frameworks.Framework(name)
    first, second = (framework.array(np.ones((2, 4), "f4"), device) for device in (0, 1))
    with settings(mode="off"):
        for x in second, first, second:
            result = kernels.sum(x, 1)
            assert framework.fetch(result).tolist() == [4, 4]
            print(framework.device_of(result), end="")
    with pytest.raises(ValueError, match="x is on GPU 1, but weight is on GPU 0"):
        kernels.layer_norm(second, first)
"""


@pytest.mark.standin
def test_a_call_runs_on_its_arrays_gpu_and_two_are_refused():
    assert run(ON_TWO_GPUS, env=standin.environment(devices="H100,H100"))[0] == "101" * 3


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
        kernels.layer_norm(X, torch.nn.Parameter(x[0]))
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
    required = "numba", "llvmlite", "numpy", "bytecode", "diskcache", "platformdirs"
    for name in (*required, "nbtune", "kernels"):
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
