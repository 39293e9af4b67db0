"""Every config of every kernel, forced into a poisoned output, on awkward shapes."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from benchmarks._depthwise_layers import strategies
from kernels.conv import _cuda
from nbtune import Config
from tests.kernels.conv.cases import Case, check, each_strategy, only
from tests.kernels.helpers import both_devices, compile_for, launched_kernels, poisoned

FAR = 2**31 + 64
sweep = pytest.mark.sweep
layouts = pytest.mark.parametrize("layout", ["NCHW", "NHWC"])


def configs(cuda):
    """Each (strategy, config, layout) that is meant to run. One in four is outside the sweep."""
    for strategy in strategies(cuda):
        for number, config in enumerate(strategy.configs):
            marks = [sweep] if number % 4 else []
            first = strategy.name.startswith(("row", "shared", "one"))
            last = not strategy.name.startswith("row") and config.get("PLANES", 4) >= 4
            for layout in ["NCHW"] * first + ["NHWC"] * last:
                name = "-".join([strategy.name, *map(str, config.kwargs.values()), layout])
                yield pytest.param(only(strategy.name, config), layout, id=name, marks=marks)


def shapes_of_one_form(channels):
    """Shapes that share their compiled code."""
    yield from ((1, count, 3, 8) for count in channels)
    yield 1, 16, 2, 4  # fewer rows than the filter
    yield 2, 16, 53, 44  # several tiles and strips each way, all with a remainder


def shifted(shape, by):
    """A poisoned array that starts `by` elements after a cache line."""
    room = poisoned(np.prod(shape) + 32, np.float32)
    return room[-room.ctypes.data % 64 // 4 + by :][: np.prod(shape)].reshape(shape)


@pytest.mark.parametrize(("select", "layout"), list(configs(cuda=False)))
def test_cpu_config(select, layout):
    for shape in [*shapes_of_one_form((208, 336)), (1, 16, 1, 1), (3, 48, 3, 601)]:
        case = Case(shape, layout=layout)
        for by in 0, 1, 4, 15:
            check(case, "cpu", select, out=shifted(case.output("cpu").shape, by))
    for channels in 104, 440:  # not whole cache lines, so with a gap after each pixel
        case = Case((2, channels, 7, 12), layout=layout)
        room = poisoned((*case.output("cpu").shape[:3], 448), np.float32)
        used = case.output("cpu").shape[3]
        check(case, "cpu", select, out=room[..., :used])
        assert np.isnan(room[..., used:]).all()


@pytest.mark.parametrize(
    "form",
    [
        {"dilation": (3, 1)},
        pytest.param({"dtype": np.float16, "stride": (2, 2), "padding": (1, 1)}, marks=sweep),
        pytest.param({"dtype": np.float64, "multiplier": 2}, marks=sweep),
    ],
)
def test_streamed_rows_reach_their_own_places_and_no_others(form):
    def streaming(choices):
        return [c for c in choices if c.config.get("STREAM")][:1]

    # Runs shorter than a line, several to a plane, several bands across, and too long to stream.
    for shape in (3, 5, 1, 3), (2, 9, 7, 7), (1, 6, 150, 131), (1, 3, 29, 700), (1, 2, 9, 9000):
        case = Case(shape, layout="NCHW", **form)
        like = case.output("cpu")
        for before, gap in (0, 0), (3, 0), (13, 5):
            plane = like[0, 0].size
            room = poisoned((*like.shape[:2], before + plane + gap), like.dtype)
            out = room[..., before : before + plane].reshape(like.shape)
            check(case, "cpu", streaming, out=out)
            assert np.isnan(room).sum() == room.size - out.size


@pytest.mark.parametrize(("select", "layout"), list(configs(cuda=True)))
def test_cuda_config(select, layout):
    for shape in shapes_of_one_form((104, 208, 440)):
        check(Case(shape, layout=layout), "cuda", select)


def assert_compiles_everywhere(select, layout):
    with launched_kernels() as kernels:
        check(Case((1, 16, 2, 4), layout=layout), "cuda", select)
    for kernel in kernels:
        for architecture, sass in compile_for(kernel).items():
            assert sass.count("FFMA") and not sass.float64_instructions, architecture
    assert kernels


@sweep
@layouts
def test_each_strategy_compiles_for_every_architecture(layout):
    assert_compiles_everywhere(each_strategy, layout)


@sweep
@pytest.mark.parametrize(("select", "layout"), list(configs(cuda=True)))
def test_every_config_compiles_for_every_architecture(select, layout):
    assert_compiles_everywhere(select, layout)


@sweep
@both_devices
@layouts
@pytest.mark.parametrize("channels", [1, 3])
def test_every_config_with_few_channels(device, layout, channels):
    for image in (9, 20), (2, 4):
        check(Case((2, channels, *image), layout=layout), device)


@both_devices
@layouts
@pytest.mark.parametrize("select", [lambda all: all[:1], pytest.param(list, marks=sweep)])
def test_more_blocks_than_a_grid_has_rows(device, layout, select):
    channels = 16 if device == "cpu" else 4 if layout == "NHWC" else 1
    check(Case((1, channels, 1, 176_000), layout=layout), device, select)

    def modest(choices):  # the stand-in would take minutes over a large tile's idle threads
        return select([c for c in choices if c.config.get("PLANES", 8) == 8])

    check(Case((4096, 16, 1, 4), layout=layout), device, modest)


FORMS = {
    "strided": {"filter": (3, 2), "stride": (2, 3), "padding": (2, 1), "dilation": (3, 2)},
    "half": {"dtype": np.float16, "multiplier": 3, "activation": "hardswish", "filter": (2, 3)},
}
MORE_FORMS = {
    "31x31": {"filter": (31, 31), "biased": False},
    "1x15": {"filter": (1, 15), "dilation": (4, 3), "activation": "gelu"},
    "7x7": {"filter": (7, 7), "stride": (2, 2), "padding": (3, 3), "activation": "silu"},
    "1x1": {"filter": (1, 1), "stride": (3, 2), "padding": (2, 0), "multiplier": 2},
    "double": {"dtype": np.float64, "filter": (5, 5), "dilation": (2, 2), "activation": "relu6"},
    "patches": {"filter": (9, 8), "stride": (7, 8), "padding": (0, 0), "multiplier": 8},
    "sparse": {"filter": (2, 2), "dilation": (70, 130), "stride": (1, 2), "padding": (40, 70)},
}


@both_devices
@layouts
@pytest.mark.parametrize("form", [*FORMS, *(pytest.param(f, marks=sweep) for f in MORE_FORMS)])
def test_each_strategy(device, layout, form):
    check(Case((2, 5, 19, 37), layout=layout, **(FORMS | MORE_FORMS)[form]), device, each_strategy)


@pytest.mark.parametrize(
    ("size", "padding"), [(5, 2), pytest.param(8, 0, marks=sweep), pytest.param(7, 3, marks=sweep)]
)
def test_rows_that_get_their_neighbours_inputs_by_shuffles(size, padding):
    for width in 8, 44, 152:  # many rows to a warp, and several warps to a row
        case = Case((1, 3, 9, width), (3, size), (1, 2), (1, padding))
        check(case, "cuda", only("row_tiles", Config(ROWS=4, block=128)))


@sweep
@both_devices
@layouts
def test_every_config_at_stride_two(device, layout):
    case = Case((2, 48, 21, 40), (3, 3), (2, 2), (1, 1), layout=layout, activation="relu")
    check(case, device)


@pytest.mark.parametrize("layout", ["NHWC", pytest.param("NCHW", marks=sweep)])
def test_bfloat16(layout):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    check(Case((1, 8, 5, 16), (2, 2), layout=layout, dtype=bfloat16), "cuda", each_strategy)


@both_devices
@layouts
def test_infinities_and_nans_reach_only_their_outputs(device, layout):
    case = Case((2, 16, 11, 20), layout=layout)
    for at, value in enumerate([np.nan, np.inf, -np.inf] * 4):
        case.x[at % 2, at, (0, 5, 10)[at % 3], (0, 19, 7, 8)[at % 4]] = value
    case.w[13, 0, 0], case.w[14, 2, 3], case.bias[15] = np.inf, np.nan, -np.inf
    check(case, device, each_strategy)


@pytest.mark.parametrize("layout", ["NCHW", pytest.param("NHWC", marks=sweep)])
def test_wide_indices_are_right(layout, monkeypatch):
    monkeypatch.setattr(_cuda, "NARROW", 100)
    case = Case((2, 4, 6, 8), (2, 2), layout=layout)
    assert case.bound("cuda").arguments["SPEC"].wide
    check(case, "cuda", each_strategy)


@layouts
def test_an_image_past_two_to_the_31_on_the_cpu(layout):
    case = Case((2, 16, 5, 8), layout=layout)
    near = case.arranged(case.x)
    room = np.zeros(FAR + near.size, np.float32)  # only the pages that are written take memory
    x = as_strided(room, strides=(FAR * 4, *near.strides[1:]), shape=near.shape)
    x[...] = near
    check(case, "cpu", each_strategy, x=x)
