"""Who is fastest: the sampler on made-up times, and the timers on the stand-in's clock."""

import io
import random
import time

import numpy as np
import pytest
from numba import cuda

from nbtune import TuningError, autotune, space
from nbtune._race.sampler import BUDGET_MS, Sampler
from tests import standin
from tests.nbtune.helpers import costed, errors_of, make_saxpy, ramp, records, saxpy_grid


def sampled(times, disturb=lambda ms, step: ms):
    sampler, order = Sampler(len(times)), []
    for step, index in enumerate(sampler):
        sampler.add(index, disturb(times[index], step))
        order.append(index)
    return sampler.standings(), order


def test_steady_times_are_settled_at_once():
    standings, order = sampled([1.0, 0.97, 5.0, 0.97])
    assert list(standings) == [1, 3, 0, 2]
    assert [order.count(i) for i in range(4)] == [3, 3, 2, 3]
    assert standings[0].relative == pytest.approx(1 / 0.97) and standings[1].time_ms == 0.97
    assert sorted(order[:4]) == sorted(order[4:8]) == [0, 1, 2, 3]


@pytest.mark.parametrize("hit", range(9))
def test_one_outlier_changes_nothing(hit):
    standings, _ = sampled([0.1, 0.09, 0.12], lambda ms, step: ms * (50 if step == hit else 1))
    assert next(iter(standings)) == 1


@pytest.mark.parametrize("rate", [0.99, 1.01])
def test_drift_does_not_favour_a_place_in_the_list(rate):
    for fastest in range(6):
        times = [0.097 if index == fastest else 0.1 for index in range(6)]
        standings, _ = sampled(times, lambda ms, step: ms * rate ** min(step, 100))
        assert next(iter(standings)) == fastest


def test_the_budget_goes_to_the_leaders():
    noise = random.Random(0)
    times = [0.5, 0.505, 0.7, 0.8, 2.0, 3.0]
    standings, order = sampled(times, lambda ms, step: ms * noise.lognormvariate(0, 0.05))
    assert min(standings[0].samples, standings[1].samples) > 5 * standings[3].samples
    assert sum(times[index] for index in order) < 1.25 * BUDGET_MS * len(times)


def test_a_slow_race_stays_short():
    assert len(sampled([1000.0, 9000.0, 1001.0])[1]) == 5


@pytest.mark.standin
@pytest.mark.parametrize("naps", [(2000, 4000), (4000, 2000)])
def test_the_hosts_launch_cost_and_transfers_are_not_timed(naps):
    @autotune(space(NAP=naps, block=[1]), grid=1)
    @cuda.jit
    def nap(x, NAP):
        cuda.nanosleep(NAP)
        x[0] += 1

    with standin.options(host_launch_us=30), pytest.warns(match="Host array"):
        nap(np.zeros(100_000))
    assert [round(r.time_ms * 1000) for r in records()[0].timed] == [4, 6]


@pytest.mark.standin
def test_a_race_keeps_to_the_callers_stream_and_flushes_l2_for_small_data():
    stream, l2 = cuda.stream(), cuda.get_current_device().L2_CACHE_SIZE
    for size, flushes in ((300, True), (l2, False)):
        x = cuda.to_device(np.ones(size, "f4"))
        y = cuda.to_device(np.ones(size, "f4"))
        with standin.counters() as counted:
            make_saxpy(key=["x"], grid=saxpy_grid)(1.0, x, y, 300, stream=stream)
        assert {launch.stream for launch in counted.launch_log} == {int(stream.handle)}
        assert any(t.kind == "memset" and t.bytes >= l2 for t in counted.transfers) == flushes


def test_the_wall_clock_times_host_functions():
    @autotune(space(MS=[60, 1]))
    def sleep(MS):
        time.sleep(MS / 1000)

    sleep()
    assert sleep.best_config["MS"] == 1 and records()[0].timed[1].time_ms >= 60


def test_a_timer_may_fail_a_config_but_must_give_a_number():
    assert costed([float("inf"), 3], do_bench=lambda call: [call(), 0, 0])(ramp(1)) == 3
    assert list(errors_of(records()[0]).values()) == ["refused"]
    with pytest.raises(TuningError, match="do_bench gave nan"):
        costed([float("nan")])(ramp(2))
    with pytest.raises(TypeError, match="do_bench must return milliseconds"):
        costed([1], do_bench=lambda call: None)(ramp(3))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_race_shows_progress_on_a_terminal_only(monkeypatch, is_terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr("nbtune._race.trials._PROGRESS_DELAY_S", 0)
    monkeypatch.setattr("sys.stderr", stream := Stream())
    monkeypatch.setenv("TERM", "xterm")
    costed([2, 1])(ramp())
    assert "Tuning add_one" in stream.getvalue() if is_terminal else not stream.getvalue()
