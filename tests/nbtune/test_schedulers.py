"""Which task each scheduler chooses, on made-up progress."""

from collections import Counter

import pytest

from nbtune._workloads.schedulers import Gradient, RoundRobin, Scheduler, scheduler_for
from nbtune._workloads.tasks import Task


def finish_batch(task, latency):
    task.trials += 8
    task.latency_ms = latency
    task.history.append((task.trials, latency))


def task(*latencies, weight=1):
    made = Task("kernel", "key", weight)
    for latency in latencies:
        finish_batch(made, latency)
    return made


def shares(scheduler, tasks, batches):
    """How many batches each task gets, if none of them finds anything."""
    counts = Counter()
    for _ in range(batches):
        chosen = scheduler.next_task(tasks)
        finish_batch(chosen, chosen.latency_ms)
        counts[chosen] += 1
    return [counts[each] for each in tasks]


def test_a_task_derives_its_figures_and_equals_only_itself():
    timed = Task("kernel", "key", weight=3, flops=4e9, latency_ms=2.0)
    assert (timed.weighted_latency_ms, timed.gflops) == (6.0, 2000.0)
    assert (task().weighted_latency_ms, task().gflops, task(1.0).gflops) == (None, None, None)
    assert Task("kernel", "key", flops=1.0, latency_ms=0.0).gflops is None
    assert task() != task()


def test_round_robin_skips_nobody_when_a_task_ends():
    a, b, c, d = tasks = [task(), task(), task(), task()]
    scheduler = RoundRobin()
    assert [scheduler.next_task(tasks) for _ in range(6)] == [a, b, c, d, a, b]
    assert [scheduler.next_task([b, c, d]) for _ in range(4)] == [c, d, b, c]


def test_gradient_starts_every_task_heaviest_first_without_waiting_for_results():
    light, heavy, resumed = tasks = [task(weight=1), task(weight=9), task(100.0, weight=99)]
    scheduler = Gradient()
    assert [scheduler.next_task(tasks) for _ in range(3)] == [heavy, light, resumed]


def test_gradient_takes_turns_while_no_result_is_in():
    tasks, scheduler = [task(), task()], Gradient()
    assert [scheduler.next_task(tasks) for _ in range(4)] == tasks * 2


@pytest.mark.parametrize("heavy", [{"weight": 100}, {"latency": 100.0}])
def test_gradient_favours_the_larger_share_of_the_total_but_starves_nobody(heavy):
    tasks = [task(1.0), task(heavy.get("latency", 1.0), weight=heavy.get("weight", 1))]
    few, many = shares(Gradient(), tasks, 40)
    assert many > 4 * few > 0


def test_gradient_leaves_a_heavy_task_that_has_stalled_for_one_that_improves():
    stalled, improving = task(*[5.0] * 6), task(2.0, 1.8, 1.6, 1.4, 1.2, 1.0)
    assert Gradient().next_task([stalled, improving]) is improving


def test_gradient_prefers_a_task_whose_configs_differ():
    flat, varied = tasks = [task(5.0), task(1.0)]
    flat.median_ms, varied.median_ms = 5.1, 3.0
    assert Gradient().next_task(tasks) is varied


def test_alpha_weighs_recent_gains_against_hope():
    gaining, large = tasks = [task(2.0, 1.0), task(101.0, 100.9)]
    assert Gradient(alpha=1).next_task(tasks) is gaining
    assert Gradient(alpha=0).next_task(tasks) is large


def test_window_size_says_how_far_back_gains_count():
    early, late = tasks = [task(9.0, 1.0, 1.0, 1.0), task(1.1, 1.1, 1.1, 1.0)]
    assert Gradient(alpha=1, window_size=2).next_task(tasks) is late
    assert Gradient(alpha=1, window_size=3).next_task(tasks) is early


def test_batches_in_flight_count_against_a_task():
    first, second = tasks = [task(1.1), task(1.0)]
    scheduler = Gradient()
    assert [scheduler.next_task(tasks) for _ in range(2)] == [first, second]


def test_a_task_whose_configs_all_fail_gets_an_equal_share():
    assert shares(Gradient(), [task(None, weight=1000), task(1.0), task(1.0)], 30) == [10, 10, 10]


def test_gradient_takes_late_first_results_zero_times_and_tasks_resumed_without_history():
    late, free = task(None, None, 3.0), task(0.0)
    resumed = Task("kernel", "key", trials=8, latency_ms=900.0)
    assert Gradient().next_task([free, late]) is late
    assert Gradient().next_task([free, late, resumed]) is resumed


def test_the_seed_breaks_ties():
    def first(seed):
        tasks = [task(1.0) for _ in range(10)]
        return tasks.index(Gradient(seed=seed).next_task(tasks))

    assert list(map(first, range(9))) == list(map(first, range(9)))
    assert len(set(map(first, range(9)))) > 1


def test_a_scheduler_is_given_by_name_class_or_instance():
    mine = Gradient(alpha=0.5)
    assert scheduler_for(mine) is mine
    assert type(scheduler_for("gradient")) is Gradient
    assert type(scheduler_for("round_robin")) is type(scheduler_for(RoundRobin)) is RoundRobin


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: scheduler_for("fair"), ValueError, "'round_robin', 'gradient'"),
        (lambda: scheduler_for(min), TypeError, "or a Scheduler"),
        (lambda: Gradient(alpha=1.5), ValueError, "alpha"),
        (lambda: Gradient(alpha=float("nan")), ValueError, "alpha"),
        (lambda: Gradient(window_size=0), ValueError, "window_size"),
        (lambda: Gradient(seed="x"), ValueError, "seed"),
        (lambda: Scheduler().next_task([task()]), NotImplementedError, "must define next_task"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
