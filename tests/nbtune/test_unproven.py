"""A launcher that is marked `unproven` passes in a worker before it runs in the caller."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from cuda.bindings.driver import CUstreamCaptureMode
from numba import cuda

import nbtune
from nbtune._cli import main
from nbtune.library import unproven
from tests import standin
from tests.test_standin.helpers import call as driver_call

from .helpers import errors_of, no_warnings, records, run
from .noted_runs import note_run, runs, trouble


@pytest.fixture(autouse=True)
def _log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEST_PROCESS", str(os.getpid()))
    (tmp_path / "runs").touch()
    trouble()


def doubling(*ways, factor=2, costs=(5,)):
    """A new set, as another process would have it. The unproven configs come first, and win."""

    @unproven
    def risky(x, out, WAY):
        note_run(WAY)
        out[:] = factor * x
        return 1

    def plain(x, out, COST):
        out[:] = factor * x
        return COST

    options = {"outputs": ["out"], "do_bench": lambda run: run(), "check": False}
    double = nbtune.OperationSet("double", ["x"], **options)
    double.candidate(risky, configs=nbtune.space(WAY=ways))
    double.candidate(plain, configs=nbtune.space(COST=costs))
    return double


def call(double, n=8, dtype="f8", factor=2):
    x, out = np.arange(n, dtype=dtype), np.zeros(n, dtype)
    double(x, out)
    assert (out == factor * x).all()


def crash_warning():
    return pytest.warns(nbtune.TuningWarning, match="WAY=a: in a worker, crashed the process")


def without_proofs(cache_dir):
    [proof] = cache_dir.glob("*/*.proof")
    proof.unlink()


def test_a_pass_is_remembered_for_other_keys_and_processes():
    with no_warnings():
        call(doubling("a"))
        assert runs()[:2] == ["a apart", "a here"]
        call(doubling("a"))
        call(doubling("a"), n=9)
    assert set(runs()) == {"a here"}


def test_a_stored_winner_without_its_proof_is_tried_again(cache_dir):
    call(doubling("a"))
    without_proofs(cache_dir), runs(), trouble(a="crash")
    double = doubling("a")
    with crash_warning():
        call(double)
    with no_warnings():
        call(double)
    with crash_warning():  # The failure is remembered too.
        call(doubling("a"), n=9)
    assert runs() == ["a apart"] and double.best_candidate == "plain"


@pytest.mark.parametrize("mode", ["tune", "online", "off"])
@pytest.mark.parametrize("program", ["python", "server"])
def test_without_a_worker_it_is_left_out_with_a_warning(program, mode, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing" / program))
    with nbtune.settings(mode=mode), pytest.warns(nbtune.TuningWarning, match="no worker could"):
        call(doubling("a", "b"))
    assert not runs()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("way", "mode", "reason"),
    [
        ("crash", "tune", "crashed the process"),
        ("crash", "online", "crashed the process"),
        ("hang", "tune", "hung"),
    ],
)
def test_a_crash_or_a_hang_costs_a_warning(way, mode, reason):
    double = doubling("a", "b")
    trouble(a=way)
    with nbtune.settings(mode=mode), pytest.warns(Warning, match=f"in a worker, {reason}") as told:
        for _ in range(4):
            call(double)
    assert set(runs()) == {"a apart", "b apart", "b here"} and len(told) == 1


@pytest.mark.sweep
def test_no_way_of_choosing_a_config_gets_round_the_worker(tmp_path):
    call(doubling("a"))
    main(["export", "results.json"]), main(["bundle", "bundle"])
    runs(), trouble(a="crash")

    def imported(mode, **options):
        main(["import", "results.json"])
        with nbtune.settings(mode=mode):
            call(doubling("a", **options))

    def under(**settings):
        with nbtune.settings(**settings):
            call(doubling("a"))

    def by_shortcut():
        shortcut = doubling("a").shortcut()
        for _ in range(3):
            call(shortcut)

    def recorded():
        with nbtune.record():
            call(doubling("a"))

    def forced(launch):
        with pytest.raises(nbtune.TuningError, match="crashed the process"):
            launch(np.ones(8), np.ones(8))

    ways = [
        lambda: under(results="results.json"),
        lambda: under(bundle="bundle", mode="strict"),
        lambda: under(mode="off"),
        lambda: under(mode="cached"),
        lambda: imported("strict"),
        lambda: imported("tune", costs=(5, 6)),  # It is the leader that a new config must race.
        lambda: imported("online", costs=(5, 6)),
        by_shortcut,
        recorded,
        lambda: forced(lambda *arrays: doubling("a").choices(*arrays)[0].launch()),
    ]
    for number, way in enumerate(ways):
        cache = tmp_path / str(number)
        if number:  # It has no result but the crash, which saves starting a worker.
            [proof] = tmp_path.glob("0/*/*.proof")
            (folder := cache / proof.parent.name).mkdir(parents=True)
            shutil.copy(proof, folder)
        with nbtune.settings(cache_dir=cache), crash_warning():
            way()
        assert runs() == ["a apart"] * (not number), number
    with crash_warning():  # With one candidate of the set, it has another checksum.
        forced(doubling("a").with_config({"WAY": "a"}))
    assert runs() == ["a apart"]


@pytest.mark.sweep
def test_a_proof_holds_only_for_its_code_and_only_while_it_can_be_read(cache_dir):
    def is_tried(dtype="f8", factor=2):
        call(doubling("a", factor=factor), dtype=dtype, factor=factor)
        return "a apart" in runs()

    assert is_tried() and not is_tried()
    [proof] = cache_dir.glob("*/*.proof")
    stored = json.loads(proof.read_text())
    for changed in ({"version": 2}, {"about": "another"}, {"passed": "yes"}):
        proof.write_text(json.dumps(stored | changed))
        assert is_tried()
    proof.write_text("{")
    assert is_tried() and is_tried(dtype="f4") and is_tried(factor=3)
    nbtune.clear("other")
    assert not is_tried()
    nbtune.clear("double")
    assert is_tried()


@pytest.mark.sweep
def test_an_error_in_the_worker_is_neither_a_pass_nor_remembered():
    trouble(a="raise")
    with pytest.warns(nbtune.TuningWarning, match="in a worker, MemoryError: no room"):
        call(doubling("a"))
    assert runs() == ["a apart"] and errors_of(*records()) == {"risky WAY=a": "refused"}
    trouble()
    call(doubling("a"), n=9)
    assert runs()[:2] == ["a apart", "a here"]


ON_A_GPU = """
    import warnings, numpy as np, nbtune
    from numba import cuda
    from nbtune.library import unproven

    @nbtune.specialize
    @cuda.jit
    def put(x, place):
        x[place] = 1

    @unproven
    def risky(x):
        put[1, 1](x, 1 << 30 if "L4" in str(cuda.get_current_device().name) else 0)

    first = nbtune.OperationSet("first")
    first.candidate(risky)
    first.candidate(lambda x: put[1, 1](x, 0), name="plain")
    for gpu in cuda.gpus:
        with gpu, nbtune.settings(mode="off"):
            first(x := cuda.to_device(np.zeros(2)))
            print(first.best_candidate, x.copy_to_host()[0])
"""


@pytest.mark.sweep
@pytest.mark.standin
def test_a_pass_on_one_model_does_not_let_another_fault(tmp_path):
    out, err = run(ON_A_GPU, folder=tmp_path, env=standin.environment(devices="H100,L4"))
    assert out.split() == ["risky", "1.0", "plain", "1.0"]
    assert "in a worker, faulted the device" in err


@pytest.mark.sweep
def test_a_graph_gets_no_config_that_has_yet_to_pass():
    marks, x, stream = nbtune.OperationSet("marks"), cuda.device_array(2), cuda.stream()
    marks.candidate(unproven(lambda x, stream: note_run("a")), name="risky")
    marks.candidate(lambda x, stream: None, name="plain")
    with nbtune.settings(mode="off"):
        driver_call("cuStreamBeginCapture", stream.handle, CUstreamCaptureMode(0))
        with pytest.warns(nbtune.TuningWarning, match="call it once before capturing"):
            marks(x, stream)
        driver_call("cuStreamEndCapture", stream.handle)
        assert not runs()
        marks(x, stream)
    assert runs() == ["a apart", "a here"]
