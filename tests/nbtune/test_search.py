"""What every strategy promises, and `search`."""

import itertools
import math
import random
import subprocess
import sys

import numpy as np
import pytest

from nbtune import Config, TuningError, space
from nbtune._search import Strategy, search, strategy_class
from nbtune._search.strategy import identity
from nbtune._source.naming import stored_form

every_strategy = pytest.mark.parametrize("name", ["exhaustive", "random", "model"])


def grid():
    return space(a=range(1, 7), b=[1, 2, 4, 8], where=lambda c: c["a"] != c["b"])


def cost(config):
    return 1 + abs(config["a"] - 3) + abs(config["b"] - 4)


def drain(strategy, measure, batch=3):
    tried = []
    while configs := strategy.ask(batch):
        tried += configs
        for config in configs:
            strategy.tell(config, measure(config))
    return tried


def same(these, those):
    return len(these) == len(those) and set(map(identity, these)) == set(map(identity, those))


@every_strategy
@pytest.mark.parametrize("kind", [list, lambda configs: configs], ids=["list", "space"])
@pytest.mark.parametrize("measure", [cost, lambda c: None, lambda c: 1.0, lambda c: math.nan])
def test_every_config_is_offered_exactly_once(name, kind, measure):
    assert same(drain(strategy_class(name)(kind(grid())), measure), list(grid()))


@every_strategy
def test_batches_in_flight_do_not_overlap(name):
    strategy = strategy_class(name)(grid())
    first, second = strategy.ask(6), strategy.ask(6)
    for config in first:
        strategy.tell(config, cost(config))
    assert strategy.pending == second
    third, rest = strategy.ask(6), strategy.ask(100)
    assert [len(batch) for batch in (first, second, third, rest)] == [6, 6, 6, 3]
    assert same(first + second + third + rest, list(grid()))
    assert strategy.ask(1) == []


@every_strategy
def test_a_resumed_search_repeats_nothing_and_ignores_configs_that_are_gone(name):
    strategy = strategy_class(name)(grid())
    configs = list(grid())
    for config in configs[::2]:
        strategy.tell(config, cost(config))
    for gone in (Config(a=99, b=1), Config(a=1), Config(a=1, b=2, c=3), Config(a=1, b=1)):
        strategy.tell(gone, 0.1)
    assert same(drain(strategy, cost), configs[1::2])


@every_strategy
def test_configs_that_are_being_measured_elsewhere_are_pending(name):
    strategy = strategy_class(name)(grid())
    configs = list(grid())
    for config in configs[:5]:
        strategy.expect(config)
    assert same(drain(strategy, cost), configs[5:])
    assert strategy.pending == configs[:5]


@every_strategy
@pytest.mark.parametrize("least", [5, 99])
def test_illegal_configs_are_never_offered_and_asked_about_once(name, least):
    asked = []

    def legal(config):
        asked.append(config)
        return config["a"] >= least

    tried = drain(strategy_class(name)(grid(), legal=legal), cost)
    assert same(tried, [config for config in grid() if config["a"] >= least])
    assert same(asked, list(grid()))


@every_strategy
def test_a_space_whose_filter_leaves_three_configs_yields_them(name):
    sparse = space(a=range(100), b=range(100), where=lambda c: c["a"] * c["b"] == 49)
    assert same(drain(strategy_class(name)(sparse), cost, batch=1), list(sparse))


@every_strategy
@pytest.mark.parametrize(
    ("configs", "count"),
    [
        ([], 0),
        ([Config()], 1),
        ([Config(a=1), Config(a=1)], 1),
        ([Config(), Config(a=1)], 2),
        (space(a=[1]), 1),
        (space(a=[1, 2], where=lambda c: False), 0),
        (space(a=[1, 1.0, True, 0, False]), 5),
    ],
)
def test_tiny_inputs(name, configs, count):
    history = [[({"a": 1}, 1.0), ({"a": 2}, 2.0)]]
    times = itertools.count(1.0)
    assert (
        len(drain(strategy_class(name)(configs, history=history), lambda c: next(times))) == count
    )


ODD_VALUES = [
    *(None, True, False, "", "rows", 0, -3, 1, 2, 48, 10**400, 0.5, -0.0, 1e300, math.inf),
    *((), (1,), (16, 16), (32, 4, 2), ((1, 2), "x"), (0, -1), (1e300, 1e300), (10**400, 0.5)),
    *(np.float32, np.dtype("f2"), np.dtype("f8"), np.float32(2), len, frozenset([1]), 2j),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(12, 200))]
)
def test_the_model_takes_any_hashable_values_and_configs_with_different_names(seed):
    rng = random.Random(seed)
    configs = space(**{name: rng.sample(ODD_VALUES, rng.randint(1, 6)) for name in "abc"})
    if seed % 2:
        configs = [Config({k: v for k, v in c.items() if rng.random() < 0.8}) for c in configs]
    times = [None, 0.0, -1.0, 1e-9, 1.0, 1.0, 1e12, math.inf]
    history = [[(stored_form(c), rng.choice(times)) for c in configs] for _ in range(seed % 3)]
    strategy = strategy_class("model")(configs, seed=seed, history=history)
    tried = drain(strategy, lambda config: rng.choice(times), batch=rng.randint(1, 9))
    assert same(tried, list({identity(config): config for config in configs}.values()))


@every_strategy
def test_a_huge_space_is_never_built(name):
    looked_at = itertools.count()
    axes = {name: range(10) for name in "abcdefghijklmnopqrstuv"}
    huge = space(**axes, where=lambda c: next(looked_at) >= 0 and c["v"] != 5)
    found = search(huge, cost, name, max_trials=15)
    assert len(found.trials) == 15
    assert all(trial.config["v"] != 5 for trial in found.trials)
    assert next(looked_at) < 20_000


@pytest.mark.parametrize("name", ["random", "model"])
def test_the_seed_alone_decides_the_order(name):
    state = random.getstate(), np.random.get_state()[1].tolist()
    first, again, other = (search(grid(), cost, name, 12, seed).trials for seed in (-1, -1, 2))
    assert first == again != other
    assert state == (random.getstate(), np.random.get_state()[1].tolist())


def test_exhaustive_keeps_the_order_given():
    found = search(grid(), cost, "exhaustive", max_trials=None)
    assert [trial.config for trial in found.trials] == list(grid())
    assert (found.best_config, found.best_ms) == (Config(a=3, b=4), 1)


def test_a_subclass_sees_each_result_before_it_yields_again():
    class Doubling(Strategy):
        def candidates(self):
            yield {"n": 1}
            while self.results[-1][1] is not None:
                yield self.results[-1][0]
                yield {"n": 2 * self.results[-1][0]["n"]}

    found = search(space(n=range(1, 20)), lambda c: 1 / (8 - c["n"]), Doubling)
    assert [trial.config["n"] for trial in found.trials] == [1, 2, 4, 8]


def test_a_subclass_without_candidates_is_told_what_to_write():
    with pytest.raises(NotImplementedError, match=r"Lazy must define candidates\(self\)"):
        search(grid(), cost, type("Lazy", (Strategy,), {}))


def test_failures_cost_a_trial_and_keep_their_reason():
    outcomes = [lambda: 1 / 0, lambda: math.nan, lambda: np.float32(2), lambda: 3, lambda: 1]
    found = search(({"n": n} for n in range(5)), lambda c: outcomes[c["n"]](), "exhaustive", 4)
    assert (found.best_config, found.best_ms) == (Config(n=2), 2.0)
    assert [trial[1:] for trial in found.trials] == [
        (None, "ZeroDivisionError: division by zero"),
        (None, "measure returned nan"),
        (2.0, None),
        (3.0, None),
    ]


def test_an_interrupt_is_not_a_failed_config():
    def interrupted(config):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(grid(), interrupted)


def test_when_nothing_works_the_error_gives_the_reasons():
    with pytest.raises(TuningError, match=r"(?s)none of the 21.*KeyError: 'c'.*and 1 more"):
        search(grid(), lambda config: config["c"])
    with pytest.raises(TuningError, match="no config to try"):
        search([], cost)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"configs": {"a": [1, 2]}}, TypeError, "configs must be a list"),
        ({"configs": [3]}, TypeError, "a config is a Config or a dict"),
        ({"measure": 3}, TypeError, "measure must be a function"),
        ({"measure": lambda config: None}, TypeError, "must return milliseconds"),
        ({"measure": lambda config: np.ones(2)}, TypeError, "must return milliseconds"),
        ({"measure": lambda config: "1"}, TypeError, "must return milliseconds"),
        ({"strategy": "bayes"}, ValueError, "'exhaustive', 'random', 'model'"),
        ({"strategy": Strategy([])}, TypeError, "subclass of Strategy"),
        ({"max_trials": 0}, ValueError, "max_trials must be 1 or more"),
        ({"max_trials": 2.5}, TypeError, "max_trials must be an integer"),
        ({"seed": "x"}, TypeError, "seed must be an integer"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        search(**{"configs": grid(), "measure": cost, **arguments})


def test_the_model_is_imported_only_when_it_is_used():
    code = "import sys, nbtune._search; sys.exit('nbtune._search.model' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
