"""The catalogue's budgets for instructions and memory traffic on CUDA."""

import pytest

from benchmarks._depthwise_code import TRAINED, count, count_call
from benchmarks.depthwise import CATALOGUE

pytestmark = pytest.mark.standin

# One layer of each filter, the smallest, since the stand-in runs them whole.
BY_SIZE = sorted(CATALOGUE, key=lambda layer: -layer.channels * layer.size**2)
LAYERS = list({(layer.kernel, layer.stride, layer.dilation): layer for layer in BY_SIZE}.values())
LAYERS.append(CATALOGUE[4])  # its channels are no multiple of 32


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    "layer",
    [pytest.param(each, marks=[pytest.mark.sweep] * (each != CATALOGUE[1])) for each in LAYERS],
    ids=str,
)
def test_the_first_ranked_tiling_keeps_to_its_budget(layer, layout):
    (row,) = count(layer, layout)
    assert layer.kernel**2 < min(row["PTX run"], row["SASS listed"])
    assert max(row["PTX run"], row["SASS listed"]) <= row["allowed"]
    assert row["values loaded"] <= 10 and row["sectors used"] >= 0.85 and row["128-bit share"] > 0.5
    assert row["local bytes"] == row["float64"] == 0


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("number", "channels_last"), [(1, True), (5, True), (5, False), (6, False), (8, False)]
)
def test_training_keeps_to_the_forward_budget(number, channels_last):
    rows = count_call(TRAINED[number], channels_last)
    for row in rows:
        assert row["values loaded"] <= 10, row
        assert row["atomics"] == row["local bytes"] == row["float64"] == 0, row
    assert max(row["128-bit share"] for row in rows) > 0.6
