"""Threads, processes, deaths and graph capture."""

import multiprocessing
import os
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda

import nbtune
from nbtune import TuningError, autotune, space
from nbtune._store import locks
from tests import standin
from tests.nbtune.helpers import (
    costed,
    errors_of,
    finish,
    make_saxpy,
    no_warnings,
    ramp,
    records,
    run,
    saxpy_grid,
    start,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")


def random_timer(path):
    def timer(call):
        with open(path, "a") as file:
            file.write(f"{os.getpid()} {threading.get_ident()}\n")
        time.sleep(0.01)
        return 1 + os.urandom(1)[0]

    return timer


def test_eight_threads_tune_once(tmp_path):
    kernel, barrier = (
        costed(range(6), do_bench=random_timer(tmp_path / "log")),
        threading.Barrier(8),
    )

    def call(_):
        barrier.wait()
        return kernel(x := np.zeros(1)), x[0]

    with ThreadPoolExecutor(8) as pool:
        [(_, added)] = set(pool.map(call, range(8)))
    assert added == 1 and len((tmp_path / "log").read_text().splitlines()) == 6


def test_eight_forked_processes_tune_once(tmp_path):
    context = multiprocessing.get_context("fork")
    kernel = costed(range(6), do_bench=random_timer(tmp_path / "log"))
    kernel(np.zeros(2))
    barrier, chosen = context.Barrier(8), context.SimpleQueue()

    def call():
        barrier.wait()
        chosen.put(kernel(np.zeros(1)))

    children = [context.Process(target=call) for _ in range(8)]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0] * 8
    assert {chosen.get() for _ in children} == {kernel(np.zeros(1))}
    assert len((tmp_path / "log").read_text().splitlines()) == 2 * 6


def test_races_on_one_device_take_turns():
    inside, most = [], []

    def timer(call):
        inside.append(1)
        time.sleep(0.01)
        most.append(len(inside))
        inside.pop()
        return call()

    kernel = costed([1, 2, 3], do_bench=timer)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(kernel, map(np.zeros, range(1, 5))))
    assert most == [1] * 12


def test_a_tuned_kernel_tunes_inside_another_race():
    inner = costed([2, 1])

    @autotune(space(A=[1, 2]))
    def outer(x, A):
        return inner(x)

    with no_warnings():
        assert outer(x := np.zeros(1)) == 1
    assert x[0] == 1 and len(records()) == 2


def test_a_cycle_of_waits_ends(cache_dir):
    barrier = threading.Barrier(2)

    def hold(names):
        with locks.hold(cache_dir, names[0], 0.2):
            barrier.wait()
            with locks.hold(cache_dir, names[1], 0.2):
                return names

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(hold, ["ab", "ba"], timeout=60)) == ["ab", "ba"]


STALLING = """
    import os, time, nbtune
    from nbtune._race import jobs
    jobs.LEAST_TIMEOUT_S = 2
    @nbtune.autotune(nbtune.space(A=[3, 1, 2]), do_bench=lambda call: call(), check=False)
    def kernel(A):
        if A == 1 and os.environ.get("STALL"):
            print("stalled", flush=True)
            time.sleep(600)
        return A
    print(kernel())
"""


def killed_while_stalled(tmp_path):
    env = standin.environment() | {"STALL": "1"}
    process = start(STALLING, folder=tmp_path, env=env)
    assert process.stdout.readline() == "stalled\n"
    waiting = start(STALLING, folder=tmp_path, env=env)
    process.kill()
    finish(process, status=-9)
    out, err = finish(waiting)
    assert out == "2\n" and "A=1: the process hung or died while it ran" in err
    return env


@pytest.mark.sweep
def test_a_config_that_hangs_is_named_skipped_and_in_the_end_left_alone(tmp_path):
    env = killed_while_stalled(tmp_path)
    out, err = run(STALLING, folder=tmp_path, env=env)
    assert out == "2\n" and err.count("stalled") == 1  # In a process of its own.
    assert run(STALLING, folder=tmp_path, env=env) == ("2\n", "")


@pytest.mark.sweep
def test_a_second_chance_imports_a_kernel_whose_globals_cannot_be_pickled(tmp_path):
    module = textwrap.dedent(STALLING).replace("if A == 1", "if not lock.locked() and A == 1")
    module = module.replace("print(kernel())", "import threading; lock = threading.Lock()")
    (tmp_path / "stalling.py").write_text(module)
    source, env = (
        "import stalling; print(stalling.kernel())",
        standin.environment() | {"STALL": "1"},
    )
    process = start(source, folder=tmp_path, env=env)
    assert process.stdout.readline() == "stalled\n"
    process.kill()
    finish(process, status=-9)
    assert [run(source, folder=tmp_path, env=env)[0] for _ in range(2)] == ["2\n"] * 2


def test_one_outside_kill_does_not_condemn_a_config(tmp_path):
    killed_while_stalled(tmp_path)
    assert run(STALLING, folder=tmp_path) == ("1\n", "")


@pytest.mark.standin
def test_a_config_that_faults_the_device_is_remembered():
    def make():
        @autotune(space(AT=[0, 1 << 40], block=[1]), grid=1)
        @cuda.jit
        def poke(x, AT):
            x[AT] += 1

        return poke

    x = cuda.to_device(np.zeros(1))
    with pytest.raises(TuningError, match=f"AT={1 << 40} block=1 faulted the device"):
        make()(x)
    assert standin.take_fault()
    with pytest.warns(nbtune.TuningWarning, match=f"(?s)skipped.*AT={1 << 40}"):
        make()(x)
    assert x[0] == 1 and list(errors_of(records()[0]).values()) == ["crash"]


@pytest.mark.standin
def test_a_mistake_in_a_call_is_not_held_against_the_config_that_met_it():
    def make():
        @autotune(space(block=[1, 2]), grid=1)
        @cuda.jit
        def poke(x, at):
            if cuda.grid(1) == 0:
                x[at] += 1

        return poke

    x = cuda.to_device(np.zeros(1))
    with pytest.raises(TuningError, match="or a mistake in this call's arguments"):
        make()(x, 1 << 40)
    assert standin.take_fault() and "crash" not in errors_of(records()[0]).values()
    with no_warnings():
        make()(x, 0)
    assert x[0] == 1 and len(records()[0].timed) == 2


DYING = """
    import os, sys, nbtune
    @nbtune.autotune(nbtune.space(A=[1, 2]), do_bench=lambda call: call(), check=False)
    def kernel(fatal, A):
        return os._exit(3) if fatal in (A, 3) else A
    print(kernel(int(sys.argv[1])))
"""


@pytest.mark.parametrize(("first", "second", "winner"), [(3, 0, "1\n"), (1, 1, "2\n")])
def test_a_death_in_the_first_trial_counts_only_if_it_recurs(tmp_path, first, second, winner):
    run(DYING, first, folder=tmp_path, status=3)
    out, err = run(DYING, second, folder=tmp_path)
    assert out == winner and ("A=1: the process hung or died" in err) == (second == 1)


def captured(stream, launch):
    handle, mode = int(stream.handle), driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    assert not driver.cuStreamBeginCapture(handle, mode)[0]
    try:
        launch()
    finally:
        error, graph = driver.cuStreamEndCapture(handle)
    assert not error
    executable = driver.cuGraphInstantiate(graph, 0)[1]
    return lambda: (driver.cuGraphLaunch(executable, handle), stream.synchronize())


def test_a_cold_key_leaves_a_capture_valid_and_a_warm_one_is_captured():
    saxpy, stream = make_saxpy(grid=saxpy_grid), cuda.stream()
    x, y = cuda.to_device(ramp()), cuda.to_device(np.zeros(300, "f4"))

    def launch():
        saxpy(1.0, x, y, 300, stream=stream)

    with pytest.warns(nbtune.TuningWarning, match="warm up"):
        cold = captured(stream, launch)
    assert y[0] == 0 and not records()
    cold()
    launch()
    with no_warnings():
        warm = captured(stream, launch)
    warm(), warm()
    assert y[0] == 4 and len(records()) == 1


def test_a_launchers_own_threads_can_tune(monkeypatch):
    monkeypatch.setattr("nbtune._race.trials._DEVICE_PATIENCE_S", 600)
    inner = costed([2, 1])

    @autotune(space(THREADS=[1, 2]))
    def outer(x, THREADS):
        with ThreadPoolExecutor(THREADS) as pool:
            return set(pool.map(inner, [x[:1], x[1:]], timeout=60))

    assert outer(x := np.zeros(3)) == {1} and x.tolist() == [1, 1, 1]


def test_eight_threads_with_streams_of_their_own_share_one_gpu_race():
    saxpy, barrier = make_saxpy(grid=saxpy_grid), threading.Barrier(8)

    def call(scale):
        stream, x, y = cuda.stream(), cuda.to_device(ramp()), cuda.to_device(ramp())
        barrier.wait()
        saxpy(float(scale), x, y, 300, stream=stream)
        stream.synchronize()
        return y[0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(8))) == list(range(1, 9))
    assert [len(record.timed) for record in records()] == [4]
