"""Sequences, volumes, borders and gradients: the reference against PyTorch, and the kernels."""

import random

import numpy as np
import pytest

import kernels
import nbtune
from benchmarks._depthwise_layers import strategies
from kernels.conv import _cpu_channels, _cpu_rows, bind
from kernels.conv import _reference as reference
from kernels.conv._spec import LAYOUTS, PADDING_MODES
from tests.kernels.conv.cases import each_strategy
from tests.kernels.conv.forms import Form
from tests.kernels.helpers import assert_close, both_devices, fetch, forced

sweep = pytest.mark.sweep


def first(choices):
    return choices[:1]


def random_form(draw, largest=5):
    rank = draw.randint(1, 3)

    def several(low, high):
        return tuple(draw.randint(low, high) for _ in range(rank))

    sides = tuple(zip(several(0, 4), several(0, 4), strict=True))
    return Form(
        draw.choice(LAYOUTS[rank]),
        several(1, largest),
        draw.choice([sides, sides, "same", "causal" if rank == 1 else several(0, 3)]),
        several(1, 3),
        several(1, 2),
        draw.choice(PADDING_MODES),
        draw.choice([1, 1, 2, 3]),
    )


def by_pytorch(torch, form):
    """The result and the three gradients, from `pad`, `convolution` and autograd."""
    rank, is_last = len(form.filter), form.layout[-1] == "C"
    x, w, bias = (torch.tensor(a, requires_grad=True) for a in (form.x, form.w, form.bias))
    images, filters = (x.movedim(-1, 1), w.movedim(-1, 0)[:, None]) if is_last else (x, w)
    sides = []
    for n, size in enumerate(images.shape[2:]):
        halo, stride = (form.filter[n] - 1) * form.dilation[n], form.stride[n]
        extra = max((-(-size // stride) - 1) * stride + halo + 1 - size, 0)
        named = {"causal": (halo, 0), "same": (extra // 2, extra - extra // 2)}
        sides[:0] = named.get(form.padding) or np.broadcast_to(form.padding[n], 2).tolist()
    padded = torch.nn.functional.pad(images, sides, form.mode.replace("zeros", "constant"))
    convolve = getattr(torch, f"conv{rank}d")
    y = convolve(padded, filters, bias, form.stride, 0, form.dilation, images.shape[1])
    y = y.movedim(1, -1) if is_last else y
    return y.detach(), *torch.autograd.grad(y, (x, w, bias), torch.tensor(form.dy))


def test_the_references_and_the_shapes_are_pytorchs():
    torch, draw = pytest.importorskip("torch"), random.Random(0)
    for _ in range(80):
        form = random_form(draw, 3)
        form.dtype = np.float64
        form.draw(
            draw.randint(1, 2), draw.randint(1, 3), *(draw.randint(5, 8) for _ in form.filter)
        )
        ours = form.y, *reference.depthwise_backward(form.dy, form.x, form.w, **form.options)
        for theirs, expected in zip(by_pytorch(torch, form), ours, strict=True):
            assert_close(theirs.numpy(), expected, atol=1e-12, label=repr(form))
        assert form.bound(bind, "cpu", form.x, form.w, None).outputs[0].shape == form.y.shape


# Shapes that share their compiled code: several tiles, strips and parts, and fewer than one.
SHAPES = {
    1: [(5, 20, 1100), (1, 24, 12), (2, 88, 388)],
    2: [(2, 20, 53, 44), (1, 24, 5, 20), (1, 88, 9, 28)],
    3: [(2, 20, 5, 9, 20), (1, 24, 5, 5, 12), (1, 72, 6, 7, 28)],
}
BORDERS = (1, 2), (3, 0), (2, 4)
SINGLE = [
    ("cpu", Form("NDHWC", (2, 3, 2), BORDERS, (2, 1, 2), mode="reflect", multiplier=2)),
    ("cpu", Form("NCDHW", (3, 2, 2), BORDERS, (1, 2, 2), mode="circular")),
    pytest.param(
        "cuda", Form("NCDHW", (2, 1, 3), BORDERS, (2, 1, 2), mode="replicate"), marks=sweep
    ),
    ("cuda", Form("NLC", (4,), "causal")),
]
FORMS = [
    Form("NCL", (4,), "causal"),
    Form("NLC", (5,), (7, 1), 2, 3, "circular"),
    Form("NHWC", (3, 3), BORDERS[:2], (3, 2), (1, 2), "replicate", 3),
    Form("NCHW", (3, 4), BORDERS[1:], (2, 3), (2, 1), "reflect", 2),
    Form("NDHWC", (3, 3, 3), 1, dilation=(2, 1, 1), dtype=np.float16, weights=np.float32),
    Form("NCHW", (2, 3), (4, 5), 2, dtype=np.float64),  # padding beyond the filter's reach
]


@pytest.mark.parametrize(
    ("device", "form"),
    [*SINGLE, *(pytest.param(d, form, marks=sweep) for form in FORMS for d in ("cpu", "cuda"))],
    ids=str,
)
def test_forward_and_backward(device, form):
    for shape in SHAPES[len(form.filter)][: 3 if device == "cpu" else 1]:
        form.draw(*shape).check_forward(device, first)
        form.check_backward(device)


@sweep
@both_devices
@pytest.mark.parametrize(
    "form",
    [
        Form("NCDHW", (2, 2, 3), BORDERS, mode="replicate"),
        Form("NHWC", (2, 3), BORDERS[1:], mode="circular"),
        Form("NCL", (3,), (4, 2), mode="reflect"),
    ],
    ids=str,
)
def test_each_strategy_with_borders(device, form):
    for shape in SHAPES[len(form.filter)][:2]:
        form.draw(*shape).check_forward(device, each_strategy if device == "cuda" else last_of_each)


@sweep
@pytest.mark.parametrize(
    ("device", "form", "shape"),
    [
        ("cuda", Form("NCL", (70,), "causal"), (3, 2, 200)),  # dw in groups of taps, the last cut
        ("cuda", Form("NHWC", (13, 11)), (1, 4, 9, 10)),
        ("cuda", Form("NHWC", (2, 2), (40, 70), (1, 2), (70, 130), multiplier=3), (2, 1, 19, 37)),
        ("cpu", Form("NCHW", (2, 2), (40, 70), (1, 2), (70, 130)), (2, 3, 19, 37)),
        ("cpu", Form("NHWC", (2, 2), 1, 2**31 - 1, multiplier=3), (2, 1, 1, 1)),
    ],
    ids=str,
)
def test_the_gradients_of_unusual_filters(device, form, shape):
    form.draw(*shape).check_backward(device)


@sweep
def test_channels_first_in_name_but_last_in_memory():
    form = Form("NCL", (4,), "causal").draw(2, 20, 50)
    x = form.x.transpose(0, 2, 1).copy().transpose(0, 2, 1)
    with nbtune.settings(mode="off"):
        y = kernels.depthwise1d(x, form.w, bias=form.bias, **form.options, device="cpu")
        gradients = kernels.depthwise_backward(form.dy, x, form.w, **form.options, device="cpu")
    assert y.strides == gradients[0].strides == x.strides
    assert_close(y, form.y, atol=1e-5)
    for got, (expected, allowed) in zip(gradients, form.gradients(), strict=True):
        assert_close(got, expected, **allowed)


@pytest.mark.parametrize(
    "form",
    [
        Form("NHWC", (3, 3), BORDERS[:2], 2, multiplier=9),
        pytest.param(Form("NHWC", (5, 5), BORDERS[1:], mode="reflect"), marks=sweep),
        pytest.param(Form("NHWC", (2, 3), (4, 5), (3, 4), dtype=np.float64), marks=sweep),
        pytest.param(Form("NHWC", (3, 1), 1, dtype=np.float16, weights=np.float32), marks=sweep),
    ],
    ids=str,
)
def test_window_tiles(form):
    def tiles(choices):
        return [choice for choice in choices if choice.candidate == "window_tiles"]

    # One vector and a little more; threads that share rows; and several parts of the channels.
    for batch, outputs, *image in (1, 17, 5, 6), (3, 40, 37, 30), (1, 1100, 7, 9):
        form.draw(batch, -(-outputs // form.multiplier), *image).check_forward("cpu", tiles)


def last_of_each(choices):
    return each_strategy(choices[::-1])


@sweep
@both_devices
@pytest.mark.parametrize("layout", LAYOUTS[2])
def test_each_strategy_with_zeros_between_the_inputs(device, layout):
    form = Form(layout, (3, 2), (1, 0), 2).draw(2, 20, 21, 40)
    form.check_transposed(device, each_strategy if device == "cuda" else last_of_each)


@sweep
@both_devices
@pytest.mark.parametrize("layout", LAYOUTS[1])
def test_the_longest_filter(device, layout):
    def racing(choices):
        meta = form.bound(bind, device, form.x, form.w, None).arguments
        ranked = [(s.name, c) for s in strategies(device == "cuda") for c in s.contenders(meta)]
        return [c for c in choices if (c.candidate, c.config) == ranked[0]]

    form = Form(layout, (250 if layout == "NCL" else 256,), "causal").draw(1, 16, 600)
    form.check_forward(device, racing)


@sweep
@pytest.mark.parametrize(
    ("device", "layout"), [("cpu", "NHWC"), ("cpu", "NCHW"), ("cuda", "NHWC"), ("cuda", "NCHW")]
)
def test_every_config_of_the_weights_gradient(device, layout):
    form = Form(layout, (2, 3)).draw(3, 72, 30, 36)
    (dw, allowed), (dbias, bias_allowed) = form.gradients()[1:]
    dw, atol = (
        a.reshape(6, -1) if layout == "NHWC" else a.reshape(-1, 6).T for a in (dw, allowed["atol"])
    )
    call, tiles = form.products(device), [{}]
    if device == "cpu" and layout == "NHWC":
        tiles += [{"COLUMNS": n} for n in {tile[0] for tile in _cpu_channels.PIXEL_TILES}]
    elif device == "cpu":
        tiles = [{"ROWS": rows, "VECTORS": vectors} for rows, vectors in _cpu_rows.ROW_TILES]
    for tile in tiles:
        choices = call.choices(**tile)[: 1 if tile else None]
        sums = [fetch(*call.outputs) for _ in forced(call, choices)]
        assert all(np.array_equal(each, sums[0]) for each in sums)  # whichever wins the race
        assert_close(sums[0].sum(0, float)[:-1], dw, atol=atol, label=tile)
        assert_close(sums[0].sum(0, float)[-1], dbias, **bias_allowed, label=tile)


@sweep
@both_devices
def test_bfloat16_with_float32_weights(device):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    form = Form("NCL", (4,), "causal", dtype=bfloat16, weights=np.float32).draw(2, 5, 520)
    form.check_forward(device, first)
    form.check_backward(device)


@sweep
@pytest.mark.parametrize("seed", range(4))
def test_random_forms(seed):
    draw, device = random.Random(seed), ("cpu", "cuda")[seed % 2]
    form = random_form(draw)
    form.draw(
        draw.randint(1, 3), draw.choice([1, 7, 12]), *(draw.randint(9, 20) for _ in form.filter)
    )
    form.check_forward(device, lambda choices: [draw.choice(choices)])
    form.check_backward(device)


def test_depthwise_names_depthwise1d_for_conv1ds_shapes(recwarn):
    w = np.ones((16, 1, 5), "f4")
    with pytest.raises(ValueError, match=r"w must have shape.*call kernels\.depthwise1d"):
        kernels.depthwise(np.ones((3, 16, 50), "f4"), w, device="cpu")
    with nbtune.settings(mode="off"):
        for batch in 2, 16:
            x = np.ones((batch, 16, 50), "f4")
            with pytest.warns(RuntimeWarning, match=r"one image.*kernels\.depthwise1d"):
                assert kernels.depthwise(x, w, device="cpu").shape == (16, 16, 46)
        kernels.depthwise(x, w[:, None], device="cpu")
        kernels.depthwise(x[:, :9], w, device="cpu")
    assert not recwarn
