"""Stored winners outlive other tools and threads, and each miss says what differs."""

import dataclasses
import re

import numba
import numpy as np
import pytest
from numba import njit

import nbtune
from nbtune import TuningError, TuningWarning, autotune, bucket, kernels, settings, space
from nbtune._store.store import Store

from .helpers import by_return_value, costed, no_warnings, records, run
from .stored import nbtune_command as command


def make_cost(log, offset=0, parallel=False):
    def timed(call):
        log.append(cost := call())
        return cost

    function = njit(parallel=parallel)(lambda n, COST: COST + offset)
    return autotune(space(COST=[2, 1]), ["n"], do_bench=timed, check=False, name="cost")(function)


@pytest.mark.parametrize("mode", ["strict", "cached"])
def test_a_new_numba_keeps_the_winners_and_says_so_once(mode, monkeypatch, tmp_path):
    kernel, change = make_cost(log := []), f"tuned with Numba {numba.__version__}, now 9.9"
    assert [kernel(0), kernel(1)] == [1, 1] and command("export", tmp_path / "r.json").code == 0
    monkeypatch.setattr(numba, "__version__", "9.9")
    kernel, shipped = make_cost(log := []), {"results": tmp_path / "r.json", "cache_dir": tmp_path}
    with settings(mode=mode, **shipped if mode == "strict" else {}):
        with no_warnings():
            assert (found := kernel.explain(0)).source == f"an earlier race: {change}"
        with pytest.warns(TuningWarning, match=change) as caught:
            assert [kernel(0), kernel(1), make_cost(log)(0)] == [1, 1, 1]
        assert len(caught) == 1 and caught[0].filename == __file__ and not log
        assert len(found.results) == 2
        assert (
            mode == "cached" or "changed source: the kernel" in make_cost(log, 5).explain(0).reason
        )
    assert kernel.explain(0).reason == f"other conditions: {change}"
    assert kernel(0) == 1 and log and len(records()) == 3


def test_a_launcher_outlives_the_tools_of_the_kernel_that_it_calls(monkeypatch):
    def make():
        inner = nbtune.specialize(njit(lambda n: n))
        options = {"do_bench": by_return_value, "check": False}
        return autotune(space(COST=[2, 1]), **options)(lambda COST: inner(COST))

    assert make()() == 1
    monkeypatch.setattr(numba, "__version__", "9.9")
    with settings(mode="strict"), pytest.warns(TuningWarning, match="now 9.9"):
        assert make()() == 1


@pytest.mark.filterwarnings("ignore::numba.NumbaPerformanceWarning")
def test_a_parallel_kernel_keeps_its_winner_and_code_on_other_threads(monkeypatch, cache_dir):
    assert make_cost([], parallel=True)(0) == 1
    threads, code = numba.config.NUMBA_NUM_THREADS, sorted(cache_dir.glob("*/*.bin"))
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads + 1)
    with settings(mode="strict"):
        source = make_cost([], parallel=True).explain(0).source
    assert re.fullmatch(rf".*tuned with {threads} threads?, now {threads + 1}", source)
    assert sorted(cache_dir.glob("*/*.bin")) == code


@pytest.mark.sweep
def test_the_library_outlives_one_thread_fewer_and_names_the_users_argument(monkeypatch):
    source = """
        import numpy as np, nbtune, sys
        from nbtune import kernels

        layer = kernels.fuse(lambda x, gain: x * np.tanh(gain))
        x = np.ones((128, 128), "f4")
        assert np.allclose(layer(x, x[0]), np.tanh(1)) and (kernels.sum(x, 1) == 128).all()
        if nbtune.current_settings().mode == "strict":
            for call in (lambda: kernels.sum(x, 0), lambda: layer(np.tile(x, (8, 1)), x[0])):
                try:
                    call()
                except nbtune.TuningError as error:
                    print(error)
    """
    monkeypatch.setenv("NBTUNE_DEVICE", "cpu")
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    run(source)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    monkeypatch.setenv("NBTUNE_MODE", "strict")
    out, err = run(source)
    assert err.count("TuningWarning") == 1 and "tuned with 2 threads, now 1" in err
    assert "sum's axis is 0, not 1; tuned with 2 threads, now 1" in out
    assert "the fused function's x is float32[1024, 128], not float32[128, 128]" in out


def test_a_released_record_gains_its_source_when_it_is_hit(cache_dir):
    costed([2, 1])(np.zeros(3))
    [record] = records()
    released = dataclasses.replace(record, source="", tools={})
    Store(cache_dir).put(released)
    assert costed([2, 1]).explain(np.zeros(3)).source == "the cache" and records() == [record]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"source": ""}, "changed source or compiler"),
        ({"source": "?", "tools": {"Python": "3.0"}}, "other Python: it was tuned under 3.0"),
    ],
)
def test_what_cannot_be_outlived_is_named(cache_dir, fields, reason):
    make_cost([])(0)
    [record] = records()
    nbtune.clear()
    address = record.address._replace(checksum="other")
    Store(cache_dir).put(dataclasses.replace(record, address=address, **fields))
    with settings(mode="strict"), pytest.raises(TuningError, match=reason):
        make_cost([])(0)


@pytest.mark.parametrize(
    ("key", "argument", "difference"),
    [
        (["x"], np.zeros((3, 5)), "the shape of x is (3, 5), not (3, 4)"),
        (["x"], np.zeros((3, 4), "f4"), "the type of x is float32[2d C], not float64[2d C]"),
        ([bucket("x")], np.zeros((3, 9)), "the shape of x, rounded up, is (4, 16), not (4, 4)"),
        ([lambda meta: meta["x"].size], np.zeros((1, 2)), "the value of key[0] is 2, not 12"),
    ],
)
def test_a_new_key_names_the_argument_and_counts_each_record_once(
    key, argument, difference, tmp_path
):
    kernel = costed([1], key)
    assert "nothing is stored for add_one in" in kernel.explain(argument).reason
    kernel(np.zeros((3, 4)))
    command("export", tmp_path / "r.json")
    with settings(results=tmp_path / "r.json"):
        reason = kernel.explain(argument).reason
    assert reason == f"new key: against the one key tuned on this device, {difference}"


def test_a_growing_key_gets_advice_only_where_the_user_can_follow_it():
    kernel = costed([1], [lambda meta: meta["x"].size])
    with pytest.warns(nbtune.KeyGrowthWarning, match=r"key\[0\].*round what that function"):
        for size in range(21):
            kernel(np.zeros(size))

    def librarys(n, A): ...

    librarys.__module__ = f"{kernels.__name__}.new"
    kernel = autotune(space(A=[1]), ["n"], do_bench=lambda call: 1)(librarys)
    with no_warnings():
        for n in range(21):
            kernel(n)
    assert len(records()) == 42
