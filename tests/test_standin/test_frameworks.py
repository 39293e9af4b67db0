"""What the imitations promise. With a GPU the same tests hold the real libraries to it."""

import ml_dtypes
import numpy as np
import pytest
from cuda.core.utils import StridedMemoryView
from numba import cuda

from .helpers import call, faults

X = np.arange(12, dtype="f4").reshape(3, 4)


def read(address, stream):
    host = np.zeros_like(X)
    call("cuMemcpyDtoHAsync", host, address, X.nbytes, stream)
    call("cuStreamSynchronize", stream)
    return host


@pytest.fixture
def stream():
    cuda.current_context()
    return int(call("cuStreamCreate", 1))


def test_dlpack_orders_the_consumer_after_the_producer(framework, stream):
    x = framework.array(X)
    view = StridedMemoryView.from_dlpack(x, stream_ptr=stream)
    assert (view.shape, view.dtype, view.device_id) == (X.shape, X.dtype, 0)
    assert (read(view.ptr, stream) == X).all() and (framework.fetch(x) == X).all()


@pytest.mark.standin
def test_the_array_interface_does_not(framework, stream):
    x = framework.array(X + 100)
    interface = x.__cuda_array_interface__
    assert interface.get("stream") == (1 if framework.name == "cupy" else None)
    with faults("LAUNCH_FAILED", "global-memory race"):
        assert (read(interface["data"][0], stream) != X + 100).all()


def test_views_and_bits_of_a_tensor(torch):
    x = torch.tensor(X, device="cuda")
    view = x.t()[1:, ::2]
    assert (view.shape, view.stride(), view.data_ptr()) == ((3, 2), (1, 8), x.data_ptr() + 4)
    assert view.__cuda_array_interface__["strides"] == (4, 32)
    assert view.tolist() == X.T[1:, ::2].tolist()
    before = x._version
    torch.autograd.graph.increment_version(view)
    assert x._version == before + 1

    z = torch.tensor(np.array([1 + 2j], "c8"), device="cuda")
    assert z.conj().is_conj() and z.conj().tolist() == [1 - 2j]
    assert z.conj().__cuda_array_interface__ == z.__cuda_array_interface__


def test_pytorch_reuses_a_block_at_once_unless_told_of_another_stream(torch):
    side = torch.cuda.Stream()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch._C._cuda_getCurrentRawStream(0) == torch.cuda.current_stream().cuda_stream != 0
        address = torch.empty(12, device="cuda").data_ptr()
        x = torch.empty(12, device="cuda")
        assert x.data_ptr() == address
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            x.zero_()
        x.record_stream(side)
        del x
        assert torch.empty(12, device="cuda").data_ptr() != address
    assert torch.cuda.current_stream().cuda_stream == 0


def test_a_pytorch_graph_keeps_the_memory_that_it_used(torch):
    x, graph = torch.zeros(3, 4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        y = x.clone().clone()
    torch.cuda.empty_cache()
    x.copy_(torch.tensor(X))
    graph.replay()
    assert y.tolist() == X.tolist()


def test_cupy_wraps_memory_and_captures(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.ndarray((3, 4), "f4", cupy.cuda.alloc(48), (4, 12))
        assert x.__cuda_array_interface__["stream"] == stream.ptr
        source = cupy.asarray(np.asfortranarray(X))
        stream.begin_capture()
        cupy.copyto(x, source)
        stream.end_capture().launch()
        assert x[::-1, 1].tolist() == [9, 5, 1] and x.data.device_id == 0
    assert cupy.cuda.get_current_stream().ptr == 0


def test_jax_takes_bfloat16_only_through_dlpack(jax):
    x = jax.device_put(X.astype(ml_dtypes.bfloat16))
    assert not hasattr(x, "__cuda_array_interface__")
    y = x.__array_namespace__().from_dlpack(x)
    del x
    jax.device_put(np.zeros(12, ml_dtypes.bfloat16))
    assert y.dtype == ml_dtypes.bfloat16 and y.tolist() == X.tolist()
