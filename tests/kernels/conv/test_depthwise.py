"""The public function: what it takes, what it returns, and what it refuses."""

import tracemalloc

import numpy as np
import pytest
from numba import cuda

import kernels
import nbtune
from kernels.conv._reference import depthwise as reference
from tests import standin
from tests.kernels.conv.cases import Case
from tests.kernels.helpers import assert_close, both_devices, fetch, place, poisoned

layouts = pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
SHAPE = (2, 16, 6, 8)


@pytest.fixture(autouse=True)
def _untuned():
    with nbtune.settings(mode="off"):
        yield


def run(case, device, **replaced):
    result = kernels.depthwise(**{**case.arguments(device), **replaced})
    expected, bounds = case.expected()
    assert_close(np.asarray(result) if device == "cpu" else result, expected, **bounds)
    return result


@both_devices
@layouts
def test_the_result_is_of_the_inputs_kind(device, layout):
    case = Case(SHAPE, layout=layout)
    result = run(case, device)
    assert type(result) is type(place(case.x, device)) and result.dtype == np.float32
    out = case.output(device)
    assert run(case, device, out=out) is out


@both_devices
def test_unbatched_and_empty(device):
    case = Case(SHAPE)
    expected, bounds = case.expected()
    one = kernels.depthwise(**{**case.arguments(device), "x": place(case.x[1], device)})
    assert_close(one, expected[1], rtol=bounds["rtol"], atol=bounds["atol"][1])
    none = kernels.depthwise(**{**case.arguments(device), "x": place(case.x[:0], device)})
    assert none.shape == (0, *SHAPE[1:])


def test_every_spelling_of_the_weights_and_the_options():
    case = Case(SHAPE, padding=(0, 0))
    run(case, "cpu", w=case.w, padding="valid", stride=np.int64(1), dilation=[1])
    run(case, "cpu", w=np.asfortranarray(case.w), padding=0, stride=np.array([1, 1]))
    case = Case(SHAPE, layout="NHWC")
    run(case, "cpu", w=case.w.transpose(1, 2, 0)[..., None])


def views(array):
    """The array's values, behind other strides and flags."""
    spaced = np.full([2 * size + 1 for size in array.shape], np.nan, array.dtype)
    for part in (
        spaced[(slice(1, None, 2),) * 4],
        spaced[tuple(slice(1, n + 1) for n in array.shape)],
    ):
        spaced[...] = np.nan
        part[...] = array
        yield part
    yield np.flip(np.flip(array).copy())
    yield array.astype(array.dtype.newbyteorder())
    yield np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@layouts
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.sweep)])
def test_views(device, layout):
    case = Case(SHAPE, layout=layout)
    for x in views(case.arranged(case.x)):
        on_host = min(x.strides) < 0 or not (x.dtype.isnative and x.flags.aligned)
        run(case, device, x=x if on_host else place(x, device))
    for out in list(views(case.output("cpu")))[:2]:
        run(case, device, out=place(out, device))


def test_read_only_and_broadcast_inputs_after_ordinary_ones():
    case = Case(SHAPE)
    case.x[1] = case.x[0]
    run(case, "cpu")
    run(case, "cpu", x=np.broadcast_to(case.x[:1], SHAPE))
    case.x.flags.writeable = False
    run(case, "cpu")


def test_a_strided_out_keeps_its_gaps():
    room = poisoned((2, 16, 8, 11), np.float32)
    run(Case(SHAPE), "cpu", out=room[:, :, 1:-1, 2:-1])
    assert np.isfinite(room).sum() == np.prod(SHAPE)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "channels_last"])
def test_the_cpu_allocates_nothing_beside_out(layout):
    case = Case((2, 32, 40, 40), layout=layout)
    arguments = {**case.arguments("cpu"), "out": case.output("cpu")}
    kernels.depthwise(**arguments)
    tracemalloc.start()
    kernels.depthwise(**arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < case.x.nbytes / 20


def test_channels_last_tensors_stay_so():
    torch = pytest.importorskip("torch")
    case = Case(SHAPE)
    x = torch.from_numpy(case.x).contiguous(memory_format=torch.channels_last)
    assert np.shares_memory(case.bound("cpu", x=x).arguments["x"], x.numpy())
    result = run(case, "cpu", x=x, w=torch.from_numpy(case.w))
    assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.standin
def test_a_call_is_one_launch_on_its_stream():
    case, stream = Case(SHAPE), cuda.stream()
    arguments = {**case.arguments("cuda"), "out": case.output("cuda"), "stream": stream}
    with standin.counters() as counters:
        kernels.depthwise(**arguments)
    assert [launch.stream for launch in counters.launch_log] == [int(stream)]
    assert not counters.transfers and np.isfinite(fetch(arguments["out"])).all()


X, W = np.ones((1, 4, 5, 5), "f4"), np.ones((4, 1, 3, 3), "f4")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, r"x must have shape \(N, C, H, W\) or \(C, H, W\)"),
        ({"x": X[:, :, :0]}, ValueError, "x may have an empty batch, but no other"),
        ({"x": X.astype(int)}, TypeError, "x must be float16, float32, float64"),
        ({"x": None}, TypeError, "x must be an array"),
        ({"w": None}, TypeError, "w must be an array"),
        ({"w": W[:3]}, ValueError, r"w must have shape \(C\*m, 1, kh, kw\).* C = 4"),
        ({"w": W.reshape(4, 3, 3, 1)}, ValueError, "w must have shape"),
        ({"w": W[0, 0]}, ValueError, "w must have shape"),
        ({"w": W[:, :, :0]}, ValueError, "w's filter must be 1 to 63"),
        ({"w": W.astype("f8")}, TypeError, "w must have x's dtype float32, not float64"),
        ({"layout": "NHWC"}, ValueError, r"w must have shape \(kh, kw, C\*m\).* C = 5"),
        ({"layout": "nchw"}, ValueError, "layout must be 'NCHW' or 'NHWC'"),
        ({"bias": W[0, 0, 0]}, ValueError, r"bias must have shape \(4,\)"),
        ({"bias": np.ones(4)}, TypeError, "bias must have x's dtype"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"stride": 1.0}, TypeError, "stride must be an integer or a pair"),
        ({"stride": (1, 1, 1)}, ValueError, "stride must be an integer or a pair"),
        ({"dilation": True}, TypeError, "dilation must be an integer or a pair"),
        ({"dilation": 3}, ValueError, "w's filter spans 7 x 7 .* padded image of 5 x 5"),
        ({"padding": (0, -1)}, ValueError, "padding must be at least 0"),
        ({"padding": "full"}, ValueError, "padding must be an integer, a pair, 'same' or"),
        ({"padding": "causal"}, ValueError, "padding must be an integer, a pair, 'same' or"),
        ({"padding": ((1, 1),)}, ValueError, r"one \(before, after\) for each of 2 axes"),
        ({"padding": ((1, 1), (0, -1))}, ValueError, "padding must be at least 0"),
        ({"padding_mode": "wrap"}, ValueError, "padding_mode must be one of"),
        ({"padding": 5, "padding_mode": "reflect"}, ValueError, "axis of 5 by at most 4, not 5"),
        ({"padding": 6, "padding_mode": "circular"}, ValueError, "axis of 5 by at most 5, not 6"),
        ({"layout": "NCL"}, ValueError, "layout must be 'NCHW' or 'NHWC'"),
        ({"activation": "tanh"}, ValueError, "activation must be None or one of"),
        ({"activation": np.tanh}, TypeError, "activation must be None or one of"),
        ({"out": np.ones((1, 4, 5, 5), "f4")}, ValueError, r"out must have .* \(1, 4, 3, 3\)"),
        ({"out": np.ones((1, 4, 3, 3))}, TypeError, "out must have the result's dtype"),
        ({"out": X[:, :, :3, :3]}, ValueError, "out overlaps x"),
        ({"out": W.reshape(1, 4, 3, 3)}, ValueError, "out overlaps w"),
    ],
)
@both_devices
def test_mistakes_are_named(device, changes, error, message):
    with pytest.raises(error, match=message):
        kernels.depthwise(**{"x": X, "w": W, "device": device, **changes})


@pytest.mark.parametrize(("stride", "padding"), [((2, 3), (2, 1)), (1, "same"), (2, "valid")])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_reference_is_pytorchs_convolution(stride, padding):
    torch = pytest.importorskip("torch")
    case = Case((2, 3, 9, 11), multiplier=2, dtype=np.float64)
    x, w, bias = case.x, case.w[:, None], case.bias
    tensors, options = map(torch.from_numpy, (x, w, bias)), (stride, padding, (2, 1))
    expected = torch.conv2d(*tensors, *options, groups=3).relu().numpy()
    assert_close(reference(x, w, *options, bias, activation="relu"), expected, atol=1e-13)
    x, w = x[0].transpose(1, 2, 0), w.transpose(2, 3, 0, 1).reshape(3, 4, 3, 2)
    found = reference(x, w, *options, bias, layout="NHWC", activation="relu")
    assert_close(found, expected[0].transpose(1, 2, 0), atol=1e-13)
