"""Operation sets, and the options that narrow a race."""

import numpy as np
import pytest
from numba import cuda, njit

import nbtune
from nbtune import CheckWarning, OperationSet, TuningError, autotune, constexpr, space
from tests.nbtune.helpers import by_return_value, costed, errors_of, ramp, records


def slow(x):
    return 5


def fast(x):
    return 1


def set_of(*candidates, **options):
    chosen = OperationSet("set", key=["x"], do_bench=by_return_value, check=False, **options)
    for candidate in candidates:
        assert chosen.candidate(candidate) is candidate
    return chosen


def test_a_candidates_configs_join_the_race():
    chosen, x = set_of(slow, costed([7, 0.5]), fast), np.zeros(1)
    assert chosen(x) == 0.5 and x[0] == 1
    assert (chosen.best_candidate, chosen.best_config) == ("add_one", {"COST": 0.5})
    [record] = records()
    assert [r.label for r in record.timed] == ["add_one COST=0.5", "fast", "slow", "add_one COST=7"]


def test_reordering_adding_renaming_or_editing_never_selects_the_wrong_one():
    def renamed(name, cost):
        function = lambda x: cost  # noqa: E731
        function.__name__ = name
        return function

    assert set_of(slow, fast)(1) == 1
    with nbtune.settings(mode="strict"):
        assert set_of(fast, slow)(1) == 1
    assert set_of(renamed("new", 0.5), slow, fast)(1) == 0.5
    assert set_of(renamed("fast", 5), renamed("slow", 1))(1) == 1
    assert set_of(slow, renamed("fast", 9))(1) == 5
    assert set_of(renamed("twin", 3), renamed("twin", 2))(1) == 2
    assert set_of(renamed("twin", 2), renamed("twin", 3))(1) == 2
    chosen = set_of(slow)
    assert chosen(1) == 5
    chosen.candidate(fast)
    assert chosen(1) == 1


def test_when_is_asked_before_a_winner_is_reused():
    chosen = OperationSet("set", [nbtune.bucket("x")], do_bench=by_return_value, check=False)
    chosen.candidate(slow)
    chosen.candidate(when=lambda meta: meta["x"] % 2 == 0)(fast)
    assert [chosen(x) for x in (6, 7, 8, 7)] == [1, 5, 1, 5] and len(records()) == 1


def test_kernels_functions_and_launchers_compete_and_are_checked_together():
    row_sum = OperationSet("row_sum", key=["x"])

    @row_sum.candidate(configs=space(block=[32, 64]), grid=1)
    @cuda.jit
    def thread_per_row(x, out):
        if cuda.threadIdx.x < out.size:
            for value in x[cuda.threadIdx.x]:
                out[cuda.threadIdx.x] += value

    @row_sum.candidate
    @njit
    def loop(source, target):
        target += source.sum(1)

    @row_sum.candidate
    def wrong(out, x, scale=2, stream=None):
        out += scale * x.sum(1)

    x, out = ramp(12).reshape(3, 4), np.ones(3, "f4")
    with pytest.warns() as caught:
        row_sum(x, out=out)
    assert out.tolist() == [11, 27, 43] and errors_of(records()[0]) == {"wrong": "check"}
    assert CheckWarning in [warning.category for warning in caught]


def test_a_stream_reaches_the_candidates_that_take_one():
    def takes(x, stream=0):
        return stream

    assert set_of(slow, takes)(1, stream=0.25) == 0.25
    assert set_of(takes, fast)(2, stream=3) == 1


def test_a_candidates_constexpr_is_part_of_the_key():
    def folded(source, N: constexpr):
        return N

    chosen = set_of(lambda x, n: 2, njit(folded))
    assert [chosen(0, n) for n in (1, 3, 1)] == [1, 2, 1]


def test_sets_nest():
    outer = set_of(slow, set_of(slow, fast))
    assert outer(1) == 1 and outer.best_candidate == "set.fast"


def test_mistakes_in_a_set():
    with pytest.raises(TuningError, match="no candidates"):
        set_of()(1)
    with pytest.raises(ValueError, match="key has 'x'"):
        set_of(lambda y: 1)
    with pytest.raises(TypeError, match=r"cannot take the arguments of set\(x\)"):
        set_of(slow, lambda x, y: 1)
    with pytest.raises(ValueError, match="has a candidate 'slow'"):
        set_of(slow).candidate(fast, name="slow")
    with pytest.raises(TuningError, match=r"(?s)slow: not legal.*fast: not legal"):
        set_of(slow, fast, when=lambda meta: False)(1)


def test_a_launcher_may_refuse_but_its_bugs_surface():
    def refuses(x):
        raise TuningError("not today")

    assert set_of(refuses, slow)(1) == 5
    assert records()[0].results[1].error == "not today"
    with pytest.raises(ZeroDivisionError):
        set_of(slow, lambda x: 1 / 0)(1)


def test_pruning_has_tritons_meaning():
    def early(configs, named_args, **kwargs):
        return [config for config in configs if config.kwargs["COST"] > named_args["x"].size]

    log = []
    rules = {"early_config_prune": early, "perf_model": lambda x, COST: COST % 5, "top_k": 2}
    kernel = costed([1, 2, 3, 4, 5, 6], log=log, prune_configs_by=rules)
    assert kernel(np.zeros(1)) == 5 and set(log) == {5, 6}
    with nbtune.settings(mode="off"):
        assert kernel(np.zeros(1)) == 5
    assert costed([1, 2, 3, 4], prune_configs_by=rules | {"top_k": 0.25})(np.zeros(2)) == 3


def test_a_pruned_config_is_never_compiled():
    rules = {"early_config_prune": lambda configs, arguments: configs[1:]}

    @autotune(space(N=[None, 1], block=[1]), grid=1, prune_configs_by=rules)
    @cuda.jit
    def add(x, N):
        x[0] += N

    add(x := cuda.to_device(np.zeros(1)))
    assert x[0] == 1


@pytest.mark.parametrize("strategy", ["exhaustive", "random", "model"])
def test_max_trials_bounds_a_race_in_a_huge_space(strategy):
    log = []

    def make():
        options = {"strategy": strategy, "max_trials": 20, "do_bench": by_return_value}
        axes = dict.fromkeys("ABCDEF", range(10))

        @autotune(space(**axes), when=lambda meta: meta["F"] % 2, check=False, **options)
        def bowl(**config):
            log.append(tuple(config.values()))
            return 1 + sum((value - 3) ** 2 for value in config.values())

        return bowl

    best = make()()
    assert len(set(log)) == 20 and all(config[-1] % 2 for config in log)
    assert best == min(1 + sum((value - 3) ** 2 for value in config) for config in log)
    log.clear()
    assert make()() == best and len(log) == 1


def test_a_candidate_whose_cell_runs_again_replaces_its_old_self():
    notebook = {"chosen": set_of(slow)}
    for cost in (1, 2):
        exec(f"@chosen.candidate\ndef edited(x): return {cost}", notebook)
    assert notebook["chosen"](0) == 2 and len(notebook["chosen"].configs) == 2


def test_a_set_adopts_a_candidates_reference():
    chosen = OperationSet("set")
    chosen.candidate(autotune(space(A=[5, 1]), reference=lambda: 1)(lambda A: A))
    with pytest.warns(CheckWarning, match="the reference"):
        assert chosen() == 1
