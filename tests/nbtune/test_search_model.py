"""The cost model finds fast configs in made-up spaces, and its arithmetic is right."""

import math
import statistics

import numpy as np
import pytest

from nbtune import Config, space
from nbtune._search import model, regression, search
from nbtune._search.encoding import Features
from nbtune._search.model import ModelGuided
from nbtune._search.regression import GaussianProcess, product, scores_of, whitener
from nbtune._source.naming import stored_form

SIZES = [1, 2, 4, 8, 16, 32, 64, 128]
TILES = space(m=SIZES, n=SIZES, k=SIZES, unroll=[1, 2, 3, 4], order=["mn", "nm", "split"])


def tile_ms(config, best=(16, 4, 32)):
    """One config in 6,144 takes 1 ms, and the best of 50 random ones about 1.5 ms."""
    misses = [math.log2(config[name] / size) for name, size in zip("mnk", best, strict=True)]
    shape = 0.1 * sum(miss**2 for miss in misses) + 0.05 * (misses[0] + misses[1]) ** 2
    return (1 + shape + 0.1 * abs(config["unroll"] - 3)) * (1 if config["order"] == "nm" else 1.3)


def times_of(configs, measure, trials, seed, batch=1, history=()):
    strategy = ModelGuided(configs, seed=seed, history=history)
    while len(strategy.results) < trials:
        for config in strategy.ask(batch):
            strategy.tell(config, measure(config))
    return [math.inf if ms is None else ms for _, ms in strategy.results]


def typical_best(*arguments, **options):
    return statistics.median(min(times_of(*arguments, seed, **options)) for seed in range(3))


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("configs", [TILES, list(TILES)], ids=["space", "list"])
def test_finds_the_one_best_config_in_thousands(configs, batch):
    assert typical_best(configs, tile_ms, 56, batch=batch) == 1


def test_learns_to_avoid_failures():
    def measure(config):
        return tile_ms(config) if config["m"] * config["n"] * config["k"] <= 512 else None

    runs = [times_of(TILES, measure, 56, seed) for seed in range(3)]
    best = min(filter(None, map(measure, TILES)))
    assert statistics.median(map(min, runs)) < 1.05 * best
    # Of all the configs, 60% fail.
    assert statistics.mean(ms == math.inf for run in runs for ms in run[8:]) < 0.45


def test_finds_the_parameters_that_matter_among_a_hundred_million_configs():
    configs = space(**{name: range(10) for name in "abcdefgh"}, where=lambda c: c["a"] != c["h"])
    assert typical_best(configs, lambda c: 1 + sum((c[n] - 6) ** 2 for n in "beg"), 60) == 1


def test_searches_a_space_whose_filter_keeps_one_config_in_a_hundred():
    axes = {name: range(10) for name in "abcdef"}
    configs = space(**axes, where=lambda c: c["a"] == c["b"] and c["c"] == c["d"])
    assert typical_best(configs, lambda c: sum((n - 6) ** 2 for n in c.values()), 40) <= 1


def test_follows_a_trend_along_long_lists_of_values():
    configs = space(x=range(1, 3001), y=range(1, 3001))

    def measure(config):
        return math.hypot(math.log(config["x"] / 700), math.log(config["y"] / 90))

    assert typical_best(configs, measure, 80) < 0.1


def test_looks_inside_tuples():
    configs = space(block=[(x, y) for x in range(1, 33) for y in range(1, 33)])
    assert typical_best(configs, lambda c: math.dist(c["block"], (11, 20)), 48) <= 1


def test_an_algorithm_with_one_config_is_tried_among_thousands():
    configs = [Config(config, candidate="tiled") for config in TILES]
    configs.insert(3000, Config(candidate="library"))
    for seed in range(3):
        assert 0.5 in times_of(configs, lambda c: tile_ms(c) if "m" in c else 0.5, 8, seed)


def test_the_first_config_is_tried_first():
    assert search(TILES, tile_ms, max_trials=1).best_config == TILES[0]


def test_a_pending_config_makes_its_neighbours_less_promising():
    fitted = GaussianProcess(Features([range(200)]))
    fitted.fit(np.array([[0], [100], [199]]), scores_of([2.0, 1.0, 2.0]))
    near_and_far = np.array([[51], [149]])
    alone = fitted.log_expected_gain(near_and_far, np.empty((0, 1), int), 0)
    near, far = fitted.log_expected_gain(near_and_far, np.array([[50]]), 0) - alone
    assert near < -0.2 < far <= 0


def test_a_resumed_search_uses_what_it_is_told():
    strategy = ModelGuided(TILES)
    for config in TILES[::29]:
        strategy.tell(config, tile_ms(config))
    assert len(strategy.results) > model.MOST_RESULTS
    assert min(map(tile_ms, strategy.ask(4))) < min(ms for _, ms in strategy.results)


def test_a_strategy_rebuilt_for_each_batch_does_not_start_over():
    def best(seed):
        results = []
        while len(results) < 56:
            strategy = ModelGuided(TILES, seed=seed, history=[[(stored_form(TILES[-1]), 1.0)]])
            for result in results:
                strategy.tell(*result)
            results += [(config, tile_ms(config)) for config in strategy.ask(4)]
        return min(ms for _, ms in results)

    assert statistics.median(map(best, range(3))) == 1


def record(measure, step=1):
    return [(stored_form(config), measure(config)) for config in TILES[::step]]


def test_starts_from_the_winners_of_other_records_nearest_first():
    history = [record(lambda c: 1000 * tile_ms(c, (8, 8, 8))), [(stored_form(TILES[77]), 0.01)]]
    first, second = ModelGuided(TILES, history=history).ask(2)
    assert (first, second) == (Config(m=8, n=8, k=8, unroll=3, order="nm"), TILES[77])


def test_a_similar_record_shortens_the_search_beyond_giving_its_winner():
    similar = record(lambda config: 50 * tile_ms(config, (32, 2, 64)), step=7)
    winner = [min(similar, key=lambda pair: pair[1])]
    taught, hinted = (
        statistics.mean(ms for s in range(3) for ms in times_of(TILES, tile_ms, 16, s, 1, [r])[8:])
        for r in (similar, winner)
    )
    assert taught < 0.9 * hinted


@pytest.mark.parametrize("measure", [lambda c: 1 / tile_ms(c), lambda c: tile_ms(c, (1, 128, 1))])
def test_recovers_from_a_misleading_record(measure):
    assert typical_best(TILES, tile_ms, 56, history=[record(measure, step=7)]) == 1


def test_history_may_hold_names_and_values_that_are_gone():
    wanted = {"m": 4, "n": 64, "k": 2, "order": "split"}
    history = [
        [],
        [({"other": 1}, 1.0)],
        [({**wanted, "m": 8}, None)],
        [({**wanted, "n": 3}, 0.1), ({**wanted, "n": 1}, math.nan), ({**wanted, "old": [1]}, 2.0)],
    ]
    (first,) = ModelGuided(TILES, history=history).ask(1)
    assert wanted.items() <= first.items()


def test_a_past_winner_that_is_now_illegal_gives_way_to_a_neighbour():
    winner = stored_form(TILES[777])
    strategy = ModelGuided(TILES, legal=lambda c: c["k"] != winner["k"], history=[[(winner, 1.0)]])
    (first,) = strategy.ask(1)
    assert [name for name in winner if first[name] != winner[name]] == ["k"]


def test_scores_depend_only_on_the_order_and_count_failures_as_poor():
    scores = scores_of([3.0, None, 1.0, 3.0, 1e9, None])
    np.testing.assert_array_equal(scores, scores_of([2, None, 0, 2, 3, None]))
    assert scores[2] > scores[0] == scores[3] > scores[4]
    assert scores[1] == scores[5] < scores[0]


@pytest.mark.parametrize("order", [1, 48, 49, 161])
def test_the_algebra_in_pieces_equals_numpy(order):
    rng = np.random.default_rng(order)
    a, b = rng.normal(size=(300, order)), rng.normal(size=(order, order))
    np.testing.assert_allclose(product(a, b), a @ b, atol=1e-10)
    expected = np.linalg.inv(np.linalg.cholesky(a.T @ a))
    np.testing.assert_allclose(whitener(a.T @ a), expected, atol=1e-10)


def test_the_likelihood_gradient_equals_finite_differences():
    rng = np.random.default_rng(0)
    traits = Features([[1, 2, 3, 4, 6], ["a", "b", "c"], [(1, 2), (4, 4), (8, 1), None]])
    codes, scores = rng.integers([5, 3, 4], size=(20, 3)), rng.normal(size=20)
    fitted = GaussianProcess(traits)
    fitted.fit(codes, scores)
    differences = traits.differences(codes).astype(float)

    def log_likelihood(settings):
        *weights, noise, variance = np.exp(settings)
        root = np.sqrt(5 * np.tensordot(weights, differences, 1))
        covariance = 1 + variance * (1 + root + root**2 / 3) * np.exp(-root)
        covariance += (noise + regression.LEAST_NOISE) * np.eye(20)
        return (
            -(scores @ np.linalg.solve(covariance, scores) + np.linalg.slogdet(covariance)[1]) / 2
        )

    here = fitted._settings
    steps = 1e-5 * np.eye(len(here))
    expected = [(log_likelihood(here + h) - log_likelihood(here - h)) / 2e-5 for h in steps]
    np.testing.assert_allclose(fitted._slope(traits.differences(codes), scores), expected, 1e-3)


@pytest.mark.sweep
def test_a_long_search_with_noise_and_many_pending_configs_stays_finite():
    rng = np.random.default_rng(0)
    history = [record(tile_ms, step) for step in (1, 5, 11)]
    with np.errstate(all="raise", under="ignore"):
        times = times_of(TILES, lambda c: tile_ms(c) + rng.uniform(0, 0.02), 640, 0, 64, history)
    assert min(times) < 1.02
