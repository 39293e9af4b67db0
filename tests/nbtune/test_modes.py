"""Settings and modes, and a cache that does not work."""

import threading
import time

import numpy as np
import pytest
from numba import cuda

import nbtune
from nbtune import CacheWarning, TuningError, autotune, settings, space
from nbtune._store.files import write_results
from nbtune._store.store import Store
from tests import standin
from tests.nbtune.helpers import costed, make_saxpy, no_warnings, ramp, records, saxpy_grid
from tests.nbtune.stored import full_disk


def by_size():
    """Its best config is the one nearest to `n`."""

    @autotune(space(A=[1, 100, 10_000]), ["n"], do_bench=lambda call: call()[1], check=False)
    def nearest(n, A):
        return A, 1 + abs(np.log(A / n))

    return lambda n: nearest(n)[0]


def test_off_takes_the_first_valid_config_and_stores_nothing(cache_dir):
    log = []
    with settings(mode="off"):
        assert costed([9, 3, 1], log=log, when=lambda meta: meta["COST"] < 9)(ramp()) == 3
        saxpy = make_saxpy(space(ITEMS=[1], block=[4096, 64, 32]), grid=saxpy_grid)
        saxpy(1.0, x := cuda.to_device(ramp()), x, 300)
    assert log == [3] and saxpy.best_config["block"] == 64 and not cache_dir.exists()


def test_cached_takes_the_nearest_key_and_never_races():
    kernel = by_size()
    with settings(mode="cached"):
        assert kernel(9000) == 1
    assert [kernel(90), kernel(20_000)] == [100, 10_000]
    with settings(mode="cached"):
        assert [by_size()(n) for n in (90, 2, 500, 5000)] == [100, 100, 100, 10_000]
    assert len(records()) == 2 and kernel(2) == 1


def test_strict_raises_on_a_miss_and_says_why():
    x, kernel = np.zeros(1), costed([2, 1])
    with settings(mode="strict"), pytest.raises(TuningError, match=r"strict.*new key"):
        kernel(x)
    assert x[0] == 0 and kernel(x) == 1
    with settings(mode="strict"):
        assert costed([2, 1, 0.5])(x) == 1


def test_a_results_file_is_read_first_and_needs_no_cache(tmp_path):
    costed([2, 1])(np.zeros(1))
    write_results(shipped := tmp_path / "results.json", records())
    assert costed([2, 1, 0.5])(np.zeros(1)) == 0.5
    log = []
    with settings(results=shipped):
        assert costed([2, 1, 0.5], log=log)(np.zeros(1)) == 1
    with settings(results=shipped, mode="strict", cache_dir=tmp_path / "none"):
        assert costed([2, 1], log=log)(np.zeros(1)) == 1
    assert log == [1, 1] and not (tmp_path / "none").exists()


def test_online_launches_once_per_call_until_it_has_stored_a_winner():
    log, x = [], np.zeros(1)
    kernel = costed([3, 1, 2], log=log)
    with settings(mode="online"):
        returned = [kernel(x) for _ in range(12)]
    assert returned == log and x[0] == 12 and sorted(log[:3]) == [1, 2, 3] and log[8:] == [1] * 4
    assert costed([3, 1, 2], log=log)(x) == 1 and len(log) == 13


@pytest.mark.standin
def test_online_on_the_gpu():
    saxpy = make_saxpy(space(ITEMS=[1, 4], block=[4096, 128]), grid=saxpy_grid)
    x, y = cuda.to_device(np.ones(2048)), cuda.to_device(np.zeros(2048))
    with settings(mode="online"), standin.counters() as counted:
        for _ in range(15):
            saxpy(1.0, x, y, 2048)
    assert counted.launches == 15 and (y.copy_to_host() == 15).all()
    assert records()[0].winner.config == saxpy.best_config == {"ITEMS": 4, "block": 128}


def test_settings_come_from_the_environment_and_nest(monkeypatch):
    monkeypatch.setenv("NBTUNE_MODE", "off")
    kernel, seen = costed([2, 1]), []
    assert kernel(ramp()) == 2
    with settings(mode="tune"), settings(verbose=False):
        thread = threading.Thread(target=lambda: seen.append(kernel(ramp())))
        thread.start()
        thread.join()
    assert seen == [1] and kernel(ramp()) == 2
    monkeypatch.setenv("NBTUNE_MODE", "fast")
    with pytest.raises(ValueError, match="NBTUNE_MODE is 'fast'; use one of tune, off"):
        kernel(ramp())
    with pytest.raises(ValueError, match="device is 'gpu'"):
        settings(device="gpu")


def test_clear_makes_this_process_tune_again():
    log = []
    first, second = costed([2, 1], log=log, name="first"), costed([2, 1], log=log, name="second")
    first(ramp()), second(ramp())
    assert nbtune.clear("f*") == 1
    log.clear()
    first(ramp()), second(ramp())
    assert len(log) == 3 + 1


def calls_survive(count):
    log = []
    with pytest.warns(CacheWarning, match="nbtune clear") as caught:
        for size in (1, 2, 1):
            assert costed([2, 1], log=log)(x := np.zeros(size)) == 1 and x[0] == 1
    assert len(caught) == 1 and len(log) == count


def test_garbage_in_the_database_warns_once_and_clear_repairs_it(cache_dir):
    costed([1])(ramp())
    Store(cache_dir).database.write_bytes(b"garbage" * 999)
    calls_survive(3 + 3 + 1)
    nbtune.clear()
    with no_warnings():
        costed([2, 1])(ramp())
    assert len(records()) == 1


def test_a_folder_that_cannot_be_made_warns_once(tmp_path):
    (tmp_path / "file").touch()
    with settings(cache_dir=tmp_path / "file" / "cache"):
        calls_survive(3 + 3 + 1)


def test_a_full_disk_warns_once():
    with full_disk():
        calls_survive(3 + 3 + 1)


def test_planted_compiled_code_is_never_unpickled(cache_dir, tmp_path):
    def tuned_call():
        make_saxpy([{"ITEMS": 1, "block": 64}], grid=saxpy_grid)(
            1.0, x := cuda.to_device(ramp()), x, 300
        )
        return x[0]

    tuned_call()
    files = list(cache_dir.glob("nbtune-code/*.bin"))
    for path in files:
        attack = b"cos\nmkdir\n(V%s\ntR." % bytes(tmp_path / "unpickled")
        path.write_bytes(path.read_bytes()[:46] + attack)
    assert files and tuned_call() == 2 and not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("mode", ["tune", "off", "cached", "online"])
def test_a_launcher_that_refuses_a_call_gives_way_in_every_mode(mode):
    @autotune(space(STEP=[4, 2, 1]), do_bench=lambda call: 1 / call(), check=False)
    def strided(x, STEP):
        if x.size % STEP:
            raise TuningError("the size is not a multiple")
        x += 1
        return STEP

    with settings(mode=mode):
        for size in [8, 6, 5] * 6:
            assert size % strided(x := np.zeros(size)) == 0 and (x == 1).all()


def test_online_ends_with_a_reference_and_ignores_a_timer_that_repeats():
    @autotune(
        space(MS=[40, 0]), reference=lambda: None, do_bench=lambda call: (call(), call(), 1)[2]
    )
    def sleep(MS):
        slept.append(MS)
        time.sleep(MS / 1000)

    slept = []
    with settings(mode="online"):
        for _ in range(20):
            sleep()
    assert len(slept) == 20 and slept[12:] == [0] * 8 and records()[0].timed[1].time_ms >= 40
