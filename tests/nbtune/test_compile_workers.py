"""Compiling in other processes: when it happens, what it leaves, and how it falls back."""

import json
import os
import signal
import sys
import textwrap
import time

import numpy as np
import pytest
from numba import njit

import nbtune
from nbtune._processes.capacity import Capacity, allowed_cores
from nbtune.library import compiling_ahead
from tests import standin
from tests.nbtune.helpers import finish, run, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# The parent's first compilation waits for `until()`, so that no test depends on who is quicker.
PRELUDE = """
import json, logging, os, pathlib, sys, time
import numpy as np
from numba import njit
from numba.core import event
import nbtune

def stored():
    return len(list(nbtune.current_settings().cache_dir.glob("*/*.bin")))

def workers(of=os.getpid()):
    found = []
    for path in pathlib.Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
        except OSError:
            continue
        found += [int(path.parent.name)] * (int(parent) == of and state != "Z")
    return found

said, compiled, seen = [], [], set()
logging.getLogger("nbtune").setLevel(logging.DEBUG)
logging.getLogger("nbtune").addFilter(lambda record: said.append(record.getMessage()))

def gave_up():
    return [line for line in said if "compiled in this process" in line]

def hold_back(until):
    deadline = time.monotonic() + 200
    while not until() and time.monotonic() < deadline:
        time.sleep(0.02)
    seen.update(workers())

def watch(until, names=("add",)):
    class Listener(event.Listener):
        def on_start(self, happening):
            if (name := happening.data["dispatcher"].py_func.__name__) in names:
                compiled.append(name)
                hold_back(until)
        def on_end(self, happening):
            pass
    event.register("numba:compile", Listener())

def report(**more):
    print(json.dumps({"compiled": compiled, "workers": sorted(seen), "why": gave_up(), **more}))
"""
ADD = """
@njit
def shifted(value):
    return value + SHIFT

SHIFT = 3

@nbtune.autotune(nbtune.space(STEP=[1, 2, 4, 8]))
@njit
def add(x, out, STEP):
    for first in range(STEP):
        for i in range(first, x.size, STEP):
            out[i] = shifted(x[i])

def check_every_config():
    x, out = np.arange(37.0), np.empty(37)
    add(x, out)
    for choice in add.choices(x, out):
        out[:] = np.nan
        choice.launch()
        assert (out == x + 3).all()
"""


def environment(workers="1", gpu=False):
    return standin.environment(gpu=gpu) | {"NBTUNE_COMPILE_WORKERS": workers}


def outcome(*parts, env=None, **options):
    source = PRELUDE + "\n".join(map(textwrap.dedent, parts))
    out, err = run(source, env=env or environment(), **options)
    assert not err
    [line] = out.splitlines()  # A second line would be that of a worker that ran the script.
    return json.loads(line)


def has_ended(pid):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            with open(f"/proc/{pid}/stat") as file:
                if file.read().rpartition(")")[2].split()[0] == "Z":
                    return True
        except OSError:
            return True
        time.sleep(0.02)
    return False


def test_a_worker_compiles_for_a_script_with_no_guard_and_ends_with_it(tmp_path):
    program = "watch(lambda: stored() == 3); check_every_config(); report()"
    found = outcome(ADD, program, folder=tmp_path)
    assert found["compiled"] == ["add"] and not found["why"]
    assert len(found["workers"]) == 1 and has_ended(*found["workers"])


@pytest.mark.sweep
def test_a_worker_compiles_for_a_session_with_no_file_and_ends_once_it_is_idle():
    program = """
        watch(lambda: stored() == 3)
        check_every_config()
        hold_back(lambda: not workers())
        report(left=workers())
    """
    found = outcome(ADD, program)
    assert found["compiled"] == ["add"] and found["workers"] and not found["left"]


@pytest.mark.sweep
def test_no_worker_is_at_work_during_a_trial():
    program = """
        def ticks():
            stats = [open(f"/proc/{pid}/stat").read().rpartition(")")[2].split() for pid in seen]
            return sum(int(stat[11]) + int(stat[12]) for stat in stats if stat)

        used = []
        def do_bench(launch):
            seen.intersection_update(workers())
            used.append(ticks())
            time.sleep(0.1)
            return 1.0

        add = nbtune.autotune(nbtune.space(STEP=range(1, 9)), do_bench=do_bench)(add.__wrapped__)
        watch(lambda: stored() >= 1)
        check_every_config()
        report(used=used)
    """
    found = outcome(ADD, program)
    assert len(found["compiled"]) < 8 and len(found["used"]) == 8
    assert max(found["used"]) - min(found["used"]) <= 1


@pytest.mark.sweep
def test_a_worker_ends_when_its_parent_is_killed():
    program = """
        def stop_the_worker():
            if stored():  # Stopped, it cannot notice that its parent has hung up.
                os.kill(*workers(), 19)
                print(*workers(), flush=True)
                time.sleep(200)
        watch(stop_the_worker)
        check_every_config()
    """
    process = start(PRELUDE + ADD + textwrap.dedent(program), env=environment())
    worker = int(process.stdout.readline())
    process.kill()
    finish(process, -signal.SIGKILL)
    assert has_ended(worker)


@pytest.mark.sweep
def test_a_worker_that_dies_costs_nothing_but_time():
    program = """
        def kill_the_worker():
            for pid in workers():
                os.kill(pid, 9)
            return gave_up()
        watch(kill_the_worker)
        check_every_config()
        report()
    """
    found = outcome(ADD, program)
    assert len(found["compiled"]) == 4 and "Killed" in found["why"][0]


@pytest.mark.sweep
def test_a_worker_that_knows_less_of_numba_gives_no_code():
    program = """
        from numba.extending import overload

        @overload(np.size)
        def _size(a):
            return lambda a: 7

        watch(gave_up)
        check_every_config()
        report(stored=stored())
    """
    found = outcome(ADD, program)
    assert len(found["compiled"]) == found["stored"] == 4 and "worker sees" in found["why"][0]


@pytest.mark.sweep
def test_a_worker_imports_no_module_of_the_users(tmp_path):
    source = f"import nbtune, numpy as np\nfrom numba import njit\n{ADD}"
    (tmp_path / "noisy.py").write_text(f"{source}\nopen({str(tmp_path / 'log')!r}, 'a').write('x')")
    program = """
        import noisy
        watch(lambda: stored() >= 3)
        noisy.check_every_config()

        @nbtune.autotune(nbtune.space(STEP=[1, 2]))
        @njit
        def through_the_module(x, STEP):
            return noisy.shifted(x) + STEP - STEP

        assert through_the_module(1) == 4
        report()
    """
    found = outcome(program, folder=tmp_path)
    assert found["compiled"] == ["add"] and "noisy would have to be imported" in found["why"][0]
    assert (tmp_path / "log").read_text() == "x"


@pytest.mark.sweep
@pytest.mark.parametrize(
    "hindrance",
    [
        "os.environ['NBTUNE_COMPILE_WORKERS'] = '0'",
        "sys.executable = '/usr/bin/uwsgi'",
        "del os.environ['NBTUNE_COMPILE_WORKERS']; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",  # noqa: E501
    ],
    ids=["switched off", "embedded", "one core"],
)
def test_no_worker_starts(hindrance):
    found = outcome(ADD, hindrance, "watch(lambda: True); check_every_config(); report()")
    assert len(found["compiled"]) == 4 and not found["workers"]


@pytest.mark.sweep
def test_a_worker_compiles_for_the_gpu():
    program = """
        from numba import cuda
        from numba.cuda.core import event

        @nbtune.autotune(nbtune.space(ITEMS=[1, 2, 3, 4], block=[32]))
        @cuda.jit
        def scale(x, out, ITEMS):
            for i in range(cuda.grid(1) * ITEMS, min((cuda.grid(1) + 1) * ITEMS, x.size)):
                out[i] = 2 * x[i]

        class Listener(event.Listener):
            def on_start(self, happening):
                if happening.data["qualname"].startswith("scale"):
                    compiled[:] = {*compiled, happening.data["qualname"]}
                    hold_back(lambda: stored() >= 3 or gave_up())
            def on_end(self, happening):
                pass
        event.register("numba-cuda:run_pass", Listener())

        x, out = cuda.to_device(np.arange(74.0))[::2], cuda.device_array(37)
        scale.forall(37)(x, out)
        for choice in scale.forall(37).choices(x, out):
            out[:] = np.nan
            choice.launch()
            assert (out.copy_to_host() == np.arange(37) * 4).all()
        report()
    """
    env = environment(gpu=True) | {"NUMBA_CUDA_LOW_OCCUPANCY_WARNINGS": "0"}
    found = outcome(program, env=env)
    assert len(found["compiled"]) == 1 and not found["why"]


@pytest.mark.sweep
def test_a_worker_compiles_the_later_steps_of_a_fused_plan():
    program = """
        from nbtune import kernels

        @kernels.fuse
        def steps(x):
            return np.abs(x - x.sum(axis=0)).max(axis=1)

        x = np.random.default_rng(0).random((40, 50))
        watch(lambda: stored() or gave_up(), names=["kernel"])
        np.testing.assert_allclose(steps(x), steps.__wrapped__(x))
        report(steps=len(steps.plan(x).steps), stored=stored())
    """
    found = outcome(program, env=environment() | {"NUMBA_NUM_THREADS": "1"})
    assert found["steps"] == 2 and 0 < len(found["compiled"]) < found["stored"]


@pytest.mark.sweep
def test_workers_compile_the_batches_of_a_workload():
    program = """
        import threading

        def count_grandchildren():
            while True:
                seen.update(pid for child in workers() for pid in workers(child))
                time.sleep(0.1)

        with nbtune.record() as workload:
            add(np.arange(37.0), np.empty(37))
        threading.Thread(target=count_grandchildren, daemon=True).start()
        tuned = nbtune.tune(workload)
        watch(lambda: True)
        check_every_config()
        report(trials=tuned.trials, errors=tuned.errors)
    """
    found = outcome(ADD, program)
    assert (found["trials"], found["errors"], found["compiled"]) == (4, 0, [])
    assert len(found["workers"]) == 1 and has_ended(*found["workers"])


def test_a_rehearsal_happens_once_and_launches_nothing_new(monkeypatch):
    monkeypatch.setenv("NBTUNE_COMPILE_WORKERS", "1")
    rehearsed = []

    @nbtune.specialize
    @njit
    def increment(x):
        x[0] += 1

    def rehearse():
        increment(spare := np.zeros(1))
        rehearsed.append(spare[0])

    x = np.zeros(1)
    for _ in range(2):
        with compiling_ahead(rehearse):
            increment(x)
    assert x[0] == 2 and rehearsed == [0]


def test_a_bad_count_of_workers_is_named(monkeypatch):
    monkeypatch.setenv("NBTUNE_COMPILE_WORKERS", "many")
    kernel = nbtune.autotune(nbtune.space(A=[1, 2]))(njit(lambda x, A: x))
    with pytest.raises(ValueError, match="NBTUNE_COMPILE_WORKERS is 'many'"):
        kernel(1)


def machine(root, files, idle_seconds=0):
    ticks = 1 + idle_seconds * os.sysconf("SC_CLK_TCK")
    stat = "".join(f"cpu{core} 1 0 1 {ticks} 0 0\n" for core in [*allowed_cores(), 10**6])
    for name, text in (files | {"proc/stat": stat}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


V2 = {"proc/self/cgroup": "0::/pod/app\n", "proc/meminfo": "MemAvailable: 8000 kB\n"}
V1 = V2 | {"proc/self/cgroup": "4:memory:/hidden\n3:cpu,cpuacct:/hidden\n"}
V1_QUOTA = {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "later", "idle_seconds", "spare"),
    [
        (V2, {}, 1000, 7),
        (V2, {}, 0, 0),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000\n"}, {}, 1000, 7),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "300000 100000\n"}, {}, 1000, 2),
        (
            V2 | {"sys/fs/cgroup/pod/cpu.max": "300000 100000\n"},
            {"sys/fs/cgroup/pod/cpu.stat": "usage_usec 1000000000\n"},
            *(1000, 0),
        ),
        (V1 | V1_QUOTA | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000\n"}, {}, 1000, 0),
        (V1 | V1_QUOTA | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}, {}, 1000, 7),
    ],
)
def test_spare_cores(tmp_path, monkeypatch, files, later, idle_seconds, spare):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    capacity = Capacity(machine(tmp_path, files))
    machine(tmp_path, later, idle_seconds)
    assert capacity.spare_cores() == spare


@pytest.mark.parametrize(
    ("base", "folder", "files", "spare"),
    [
        (V2, "pod", {"memory.max": "max", "memory.current": "600"}, 8000 * 1024),
        (V2, "pod", {"memory.max": "1000", "memory.current": "600"}, 400),
        (V2, "pod/app", {"memory.high": "900", "memory.stat": "anon 5\ninactive_file 50"}, 950),
        (V1, "memory", {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "1200"}, 0),
    ],
)
def test_spare_memory(tmp_path, base, folder, files, spare):
    limits = {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}
    assert Capacity(machine(tmp_path, base | limits)).spare_bytes() == spare
