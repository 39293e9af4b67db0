"""The replay of recorded spaces, which also takes the schedulers through the real budget loop."""

import gzip
import math

import pytest

from benchmarks._recorded import Recorded, load
from benchmarks._replay import total_latencies
from benchmarks.search import run, share_of_trials
from nbtune import Gradient, RoundRobin


def slope(name, size):
    """Configs that get faster in the order given, from 2 ms to just over 1."""
    return Recorded(name, ("n",), {(n,): 2 - n / size for n in range(size)})


def test_a_recorded_space_keeps_its_failures_and_the_types_of_its_values(tmp_path):
    (tmp_path / "k.csv.gz").write_bytes(gzip.compress(b"n,by,time_ms\n1,row,4\n2,0.5,\n4,col,2\n"))
    (space,) = load(tmp_path)
    assert (space.name, space.times) == ("k", {(1, "row"): 4, (2, 0.5): None, (4, "col"): 2})
    times, choosing = run(space, "exhaustive", seed=0, batch=2)
    assert (times, len(choosing)) == ([4, None, 2], 3)
    assert [space.score(times[1:2]), space.score(times[:2]), space.score(times)] == [0, 0.5, 1]


def test_a_file_without_times_is_refused(tmp_path):
    (tmp_path / "k.csv").write_text("n,seconds\n1,4\n")
    with pytest.raises(SystemExit, match=r"k\.csv: the last column must be named time_ms"):
        load(tmp_path)


def test_a_replay_counts_a_gain_only_when_its_batch_has_ended():
    totals = total_latencies(
        [slope("a", 16), slope("b", 8)], [16, 8], RoundRobin(), "exhaustive", 99, 0
    )
    assert totals == [math.inf] * 15 + [25 + 9] * 8 + [17 + 9]


def test_gradient_reaches_round_robins_total_early_when_one_task_dominates():
    spaces, weights = [slope(name, 400) for name in "abcd"], [1, 1, 50, 1]
    fair, ours = (
        total_latencies(spaces, weights, scheduler, "exhaustive", 320, 0)
        for scheduler in (RoundRobin(), Gradient())
    )
    assert len(fair) == len(ours) == 320
    assert share_of_trials(ours, fair[-1], 320) < 0.5
