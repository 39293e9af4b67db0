"""`depthwise_backward` and `state=`: what they take, give and refuse, and what repeats."""

import numpy as np
import pytest

import kernels
import nbtune
from kernels.conv import _reference as reference
from tests.kernels.conv.forms import Form
from tests.kernels.conv.test_tuning import python
from tests.kernels.helpers import assert_close, both_devices, fetch, place, repeats_only

sweep = pytest.mark.sweep
FORM = Form("NLC", (4,), "causal")


@pytest.fixture(autouse=True)
def _untuned():
    with nbtune.settings(mode="off"):
        yield


def backward(form, device, **replaced):
    arrays = {name: place(getattr(form, name), device) for name in ("dy", "x", "w")}
    return kernels.depthwise_backward(**(arrays | form.options | replaced), device=device)


@both_devices
def test_only_the_needed_gradients_are_given(device):
    expected = FORM.draw(5, 20, 100).gradients()
    for needs in np.ndindex(2, 2, 2):
        results = backward(FORM, device, needs=needs)
        assert [each is not None for each in results] == [*needs]
        for got, (wanted, allowed) in zip(results, expected, strict=True):
            if got is not None:
                assert_close(got, wanted, **allowed)


@both_devices
def test_a_broadcast_dy_one_sequence_and_none(device):
    FORM.draw(5, 20, 100).dy[...] = 2
    results = backward(FORM, device, dy=np.broadcast_to(np.float32(2), FORM.dy.shape))
    for got, (wanted, allowed) in zip(results, FORM.gradients(), strict=True):
        assert_close(got, wanted, **allowed)
    dx, dw, dbias = backward(FORM, device, dy=FORM.dy[:0], x=FORM.x[:0])
    assert dx.shape == (0, 100, 20) and not fetch(dw).any() and not fetch(dbias).any()
    if device == "cpu":
        FORM.x, FORM.dy = FORM.x[0], FORM.dy[0]
        FORM.check_backward(device)


@both_devices
def test_a_warm_backward_pass_only_launches(device):
    arrays = [place(each, device) for each in (FORM.draw(5, 20, 100).dy, FORM.x, FORM.w)]
    before = kernels.depthwise_backward(*arrays, **FORM.options, device=device)
    with repeats_only():
        after = kernels.depthwise_backward(*arrays, **FORM.options, device=device)
    assert all(np.array_equal(fetch(a), fetch(b)) for a, b in zip(before, after, strict=True))


DIGEST = """
import hashlib, kernels
from tests.kernels.conv.forms import Form
for layout in "NCL", "NLC":
    form = Form(layout, (4,), "causal").draw(4, 80, 3000)
    options = form.options | {"needs": (False, True, True), "device": "cpu"}
    results = kernels.depthwise_backward(form.dy, form.x, form.w, **options)
    print(hashlib.sha256(b"".join(each.tobytes() for each in results[1:])).hexdigest())
"""


@sweep
def test_the_weights_gradient_has_the_same_bits_with_any_threads():
    assert python(DIGEST, NUMBA_NUM_THREADS="1") == python(DIGEST, NUMBA_NUM_THREADS="3")


@pytest.mark.parametrize(
    ("device", "layout", "dilation", "multiplier"),
    [
        ("cpu", "NLC", 1, 1),
        ("cuda", "NLC", 1, 1),
        pytest.param("cpu", "NCL", 2, 1, marks=sweep),
        pytest.param("cuda", "NCL", 2, 1, marks=sweep),
        pytest.param("cpu", "NLC", 1, 2, marks=sweep),
    ],
)
def test_steps_and_chunks_give_what_the_whole_sequence_does(device, layout, dilation, multiplier):
    form = Form(layout, (4,), "causal", 1, dilation, multiplier=multiplier).draw(2, 20, 64)
    axis, held = layout.index("L"), 3 * dilation
    start, *chunks = np.split(form.x, np.cumsum([held, 1, 1, 2, 41, 1, 6]), axis)
    state, expected = place(start.copy(), device), start.copy()
    w, options = place(form.w, device), form.options | {"bias": form.bias}
    results = []
    for chunk in chunks:
        x = place(chunk.copy(), device)
        results.append(fetch(kernels.depthwise1d(x, w, **options, state=state, device=device)))
        wanted = reference.depthwise1d(chunk, form.w, **options, state=expected)
        assert_close(results[-1], wanted, atol=1e-5)
        assert np.array_equal(fetch(state), expected)
    assert_close(np.concatenate(results, axis), form.y.take(range(held, 64), axis), atol=1e-5)


def test_a_state_that_kernels_cannot_write_in_place():
    form = Form("NLC", (4,), "causal").draw(2, 20, 5)
    state = form.x[:, 2::-1].copy()[:, ::-1]
    for n in 3, 4:
        y = kernels.depthwise1d(
            form.x[:, n : n + 1], form.w, bias=form.bias, **form.options, state=state, device="cpu"
        )
        assert_close(y, form.y[:, n : n + 1], atol=1e-5)
    assert np.array_equal(state, form.x[:, 2:])


@pytest.mark.standin
def test_a_step_is_one_launch():
    from tests import standin

    form = Form("NLC", (4,), "causal").draw(2, 20, 4)
    x, w, state = (place(a.copy(), "cuda") for a in (form.x[:, 3:], form.w, form.x[:, :3]))
    kernels.depthwise1d(x, w, **form.options, state=state)
    with standin.counters() as counters, repeats_only():
        kernels.depthwise1d(x, w, **form.options, state=state)
    assert counters.launches == 1 and not counters.transfers


X, W = np.ones((2, 4, 9), "f4"), np.ones((4, 1, 3), "f4")
STATE = np.ones((2, 4, 2), "f4")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"state": STATE[:, :, :1]}, ValueError, r"state must have shape \(2, 4, 2\)"),
        ({"state": STATE.astype("f8")}, TypeError, "state must have x's dtype"),
        ({"state": np.broadcast_to(STATE, STATE.shape)}, ValueError, "state is read-only"),
        ({"state": STATE, "padding": 2}, ValueError, "pass padding='causal'"),
        ({"state": STATE, "stride": 2}, ValueError, "leave out stride and padding_mode"),
        ({"state": STATE, "padding_mode": "reflect"}, ValueError, "leave out stride and"),
        ({"w": np.ones((4, 257), "f4")}, ValueError, "1 to 256 taps, not 257"),
        ({"w": W.astype("f2")}, TypeError, "w must have x's dtype float32, not float16"),
        ({"x": X.astype("f2"), "w": W.astype("f8")}, TypeError, "float16 or float32, not float64"),
        ({"x": X[None]}, ValueError, r"x must have shape \(N, C, L\) or \(C, L\)"),
        ({"stride": (1, 1)}, ValueError, "stride must be an integer, not"),
        ({"layout": "NCHW"}, ValueError, "layout must be 'NCL' or 'NLC'"),
    ],
)
def test_mistakes_with_sequences_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        kernels.depthwise1d(**{"x": X, "w": W, "padding": "causal", "device": "cpu", **changes})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dy": X[:1]}, ValueError, r"dy must have the result's shape \(2, 4, 9\)"),
        ({"dy": X.astype("f8")}, TypeError, "dy must have x's dtype"),
        ({"dy": None}, TypeError, "dy must be an array"),
        ({"x": None}, TypeError, "x must be an array"),
        ({"layout": "NCW"}, ValueError, "layout must be 'NCL' or 'NLC' or 'NCHW'"),
        ({"needs": True}, TypeError, "needs must be a tuple of three"),
        ({"out": X.copy()}, TypeError, "out must be a tuple of three"),
        ({"out": (X.copy(), None, None), "needs": (0, 1, 1)}, ValueError, "needs leaves out"),
        ({"out": (X, None, None)}, ValueError, "overlaps dy"),
        ({"out": (None, W[:, 0].copy(), None)}, ValueError, r"shape \(4, 1, 3\), not \(4, 3\)"),
    ],
)
def test_mistakes_with_gradients_are_named(changes, error, message):
    arguments = {"dy": X, "x": X, "w": W, "padding": 1, "layout": "NCL", "device": "cpu"}
    with pytest.raises(error, match=message):
        kernels.depthwise_backward(**arguments | changes)


def test_decoding_and_the_gradients_replay_from_a_graph(torch):
    form = FORM.draw(2, 20, 4)
    arrays = form.x[:, 3:], form.x[:, :3], form.w, form.dy, form.x
    step, state, w, dy, x = (torch.tensor(each.copy(), device="cuda") for each in arrays)

    def run():
        y = kernels.depthwise1d(step, w, **form.options, state=state)
        return y, *kernels.depthwise_backward(dy, x, w, **form.options)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, *gradients = run()
    graph.replay()
    window = form.x[:, [1, 2, 3, 3]]
    assert_close(y.cpu().numpy(), reference.depthwise1d(window, form.w, layout="NLC"), atol=1e-5)
    assert np.array_equal(state.cpu().numpy(), window[:, 1:])
    for got, (wanted, allowed) in zip(gradients, form.gradients(), strict=True):
        assert_close(got.cpu().numpy(), wanted, **allowed)
