"""The demo, and the simulation behind the sampler's figures."""

import numpy as np
import pytest
from numba import cuda

from benchmarks import demo, sampling
from tests import standin
from tests.nbtune.helpers import run


def test_every_config_of_the_demos_kernels_transposes():
    x = np.random.default_rng(0).random((37, 70), "f4")
    for kernel, place in ((demo.transpose, np.array), (demo.gpu_transpose(), cuda.to_device)):
        choices = kernel.choices(place(x), out := place(x.T.copy()))
        assert len(choices) == len(kernel.configs)
        for choice in choices:
            out[:] = np.nan
            choice.launch()
            np.testing.assert_array_equal(np.asarray(out), x.T)


@pytest.mark.sweep
def test_the_demo_races_once(tmp_path):
    env = standin.environment(gpu=False) | {"NBTUNE_CACHE_DIR": str(tmp_path)}
    first, second = (run("from benchmarks import demo; demo.main()", env=env)[0] for _ in "12")
    assert first.count("raced now") == first.count("winner,") == 5
    assert "raced now" not in second and "Nothing was benchmarked" in second


def test_a_config_three_percent_faster_wins_simulated_races_cheaply():
    field = [0.097] + [0.1] * 7
    wins, costs = zip(*(sampling.trial(sampling.ours, field, s) for s in range(60)), strict=True)
    assert sum(wins) >= 57 and max(costs) <= 25 * len(field)
