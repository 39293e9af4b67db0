"""Recording a program, and tuning it under one budget."""

import json
import os
import pickle
import threading
import time

import numpy as np
import pytest
from numba import cuda, njit

import nbtune
from nbtune import Builder, Runner, Scheduler, Workload, autotune, settings, space
from nbtune._processes import outlines
from nbtune._store.records import FormatError
from nbtune._workloads import file
from tests import standin
from tests.nbtune.helpers import (
    by_return_value,
    costed,
    make_saxpy,
    no_warnings,
    ramp,
    records,
    run,
    saxpy_grid,
)

bowl_log = []


@autotune(space(A=range(1, 31)), ["x"], do_bench=by_return_value, check=False, flops=lambda m: 1e6)
def bowl(x, A):
    bowl_log.append(A)
    return x.size * (1 + abs(A - 20))


@autotune(space(A=[1, 2]))
@njit
def gather(x, indices, out, A):
    for i in range(out.size):
        out[i] = x[indices[i]] > 0


@autotune(space(A=[1, 2]), inputs=lambda meta: {"indices": np.arange(meta["indices"].size)})
def gather_with_inputs(x, indices, A):
    return x[indices]


@nbtune.replayable
def library_function(x, scale=1):
    return bowl(np.repeat(x, scale))


@autotune(space(SLIP=[1, 1.0001, 2]), ["x"], rtol=0.01, do_bench=lambda call: 1)
def scaled(x, out, SLIP):
    out[:] = x * SLIP


@nbtune.replayable
def deep_model(x):
    bowl(x)
    scaled(x * np.inf, np.empty_like(x))


class Holder:
    def __init__(self, state):
        self.state = state

    def to_state(self):
        return self.state

    from_state = classmethod(lambda cls, state: cls(state))


@autotune(space(A=[1]))
def holding(holder, A):
    pass


def recorded(*sizes):
    with nbtune.record() as workload:
        for size in sizes:
            bowl(np.zeros(size))
    return workload


class Instant(Builder, Runner):
    """Times `bowl` with no worker."""

    def build(self, batch):
        pass

    def run(self, batch):
        for index in batch.open:
            batch.succeed(index, 1 + abs(batch.configs[index]["A"] - 20))


def test_recording_runs_untuned_and_counts_calls(cache_dir):
    bowl_log.clear()
    workload = recorded(2, 3, 2, 2)
    assert [(t.kernel, t.key, t.weight) for t in workload] == [
        ("bowl", "x=(2)", 3),
        ("bowl", "x=(3)", 1),
    ]
    assert bowl_log == [1] * 4 and not cache_dir.exists() and "x=(3)" in str(workload)


def test_limits_hold_callbacks_see_every_batch_and_the_program_then_runs_with_no_race():
    batches = []
    report = nbtune.tune(recorded(1, 1, 2, 300), 30, 12, 5, callbacks=[batches.append])
    assert report.trials == sum(len(b.results) for b in batches) == 30
    assert max(len(b.configs) for b in batches) == 5 and max(t.trials for t in report.tasks) == 12
    assert report.tasks[2].trials == 12 and min(task.trials for task in report.tasks) > 0
    bowl_log.clear()
    assert sum(bowl(np.zeros(size)) for size in (1, 1, 2, 300)) == report.total_latency_ms
    assert bowl_log[1:] == [task.best_config["A"] for task in report.tasks]
    columns = "weight FLOP GFLOP/s latency weighted latency trials errors done"
    assert columns in " ".join(str(report).split()) and "total" in report._repr_html_()
    assert json.loads(json.dumps(report.to_json()))["tasks"][0]["flops"] == 1e6


def test_tasks_that_the_budget_never_reaches_start_no_race():
    with pytest.warns(nbtune.TuningWarning, match="the budget ran out first"):
        assert nbtune.tune(recorded(1, 2, 3), max_trials_global=2).trials == 2
    bowl_log.clear()
    for size in (1, 2, 3):
        bowl(np.zeros(size))
    assert len(bowl_log) == 3


def test_an_interrupted_run_resumes_from_the_store():
    seen = []

    def note(batch):
        seen.extend(config["A"] for config in batch.configs)
        if len(seen) == 8:
            raise KeyboardInterrupt

    options = {"callbacks": [note], "builder": Instant(), "runner": Instant()}
    with pytest.raises(KeyboardInterrupt):
        nbtune.tune(recorded(1), num_trials_per_iter=4, **options)
    stored = len(records()[0].results)
    report = nbtune.tune(recorded(1), **options)
    assert stored >= 8 and report.trials == 30 - stored and len(seen) == len(set(seen))
    assert report.tasks[0].best_config == {"A": 20} and report.tasks[0].done


def test_a_scheduler_and_the_two_parts_can_be_replaced_and_building_overlaps_running():
    building = threading.Semaphore(0)
    order, overlapped = [], []

    class Last(Scheduler):
        def next_task(self, tasks):
            return tasks[-1]

    class Parts(Instant):
        def build(self, batch):
            building.release()
            batch.fail(0, "no such instruction", "build")

        def run(self, batch):
            if not order:
                overlapped.extend(building.acquire(timeout=60) for _ in range(2))
            order.append(batch.task.key)
            if len(order) == 2:
                raise OSError("the cable is loose")
            super().run(batch)

    report = nbtune.tune(
        recorded(1, 2), None, 6, 3, Last(), "random", builder=Parts(), runner=Parts()
    )
    assert order == ["x=(2)"] * 2 + ["x=(1)"] * 2 and overlapped == [True, True]
    assert [(task.trials, task.errors) for task in report.tasks] == [(6, 2), (6, 4)]


def test_a_config_that_crashes_hangs_or_raises_costs_one_trial():
    @autotune(space(KIND=["crash", 2, "hang", "raise", 1]), do_bench=by_return_value, check=False)
    def unruly(KIND):
        if KIND == "crash" and os.getpid() != parent:
            os._exit(3)
        time.sleep(600 * (KIND == "hang"))
        return 9 if KIND == "crash" else KIND + 0

    parent = os.getpid()
    with nbtune.record() as workload:
        unruly()
    [task] = nbtune.tune(workload, trial_timeout=3, strategy="exhaustive").tasks
    assert (task.trials, task.errors, unruly()) == (5, 3, 1)
    errors = {r.config["KIND"]: r.error for r in records()[0].results}
    assert (
        "exit status 3" in errors["crash"]
        and "hung" in errors["hang"]
        and "TypeError" in errors["raise"]
    )


def test_the_time_limit_ends_a_run():
    @autotune(space(SECONDS=[0, 600]))
    def sleep(SECONDS):
        time.sleep(SECONDS)

    with nbtune.record() as workload:
        sleep()
    with pytest.warns(nbtune.TuningWarning, match="ran out first"):
        report = nbtune.tune(workload, max_seconds=4, trial_timeout=600)
    assert report.trials == 0 and report.seconds < 60


def test_a_gpu_kernel_is_tuned_with_the_grid_of_its_launch():
    saxpy, x = make_saxpy(space(ITEMS=[1, 4], block=[64, 4096])), cuda.to_device(ramp())
    launch = saxpy[lambda meta: saxpy_grid(meta) + 0 * x.size]
    with nbtune.record() as workload:
        launch(1.0, x, x, 300)
    [task] = nbtune.tune(workload).tasks
    with settings(mode="strict"):
        launch(1.0, x, x, 300)
    assert (task.trials, task.errors, x[0]) == (4, 2, 4) and saxpy.best_config == task.best_config


def test_a_kernel_that_cannot_be_pickled_is_tuned_here():
    lock, log = threading.Lock(), []
    kernel = costed([2, 1], log=log, when=lambda meta: not lock.locked())
    with nbtune.record() as workload:
        kernel(ramp())
    with pytest.warns(nbtune.TuningWarning, match="tuned in this one"):
        nbtune.tune(workload)
    assert sorted(log) == [1, 2, 2] and kernel(ramp()) == 1


def test_a_file_has_shapes_but_no_data_and_says_what_needs_real_data(tmp_path):
    x, indices, path = np.full(4, 123456.0), np.array([3, 1, 2]), tmp_path / "workload.json"
    with nbtune.record() as workload:
        gather(x, indices, np.ones(3, "i4"))
        gather_with_inputs(x, indices)
        library_function(x, scale=2)
        costed([1])(x)
    with pytest.warns(
        nbtune.TuningWarning,
        match=r"(?s)gather: it needs real data: indices.*inputs=.*add_one.*top level",
    ):
        workload.save(path)
    assert "123456" not in path.read_text() and json.loads(path.read_text())["version"] == 2
    with pytest.warns(nbtune.TuningWarning, match="(?s)not tuned.*gather.*needs real data"):
        report = nbtune.tune(path, max_trials_per_task=2)
    assert {t.kernel: t.trials for t in report.tasks} == {
        "gather": 0,
        "gather_with_inputs": 2,
        "bowl": 2,
        "add_one": 0,
    }
    assert nbtune.tune(workload, max_trials_per_task=2).trials == 2 + 1
    with settings(mode="strict"):
        library_function(x, scale=2)


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (Holder({"shape": [2, 3], "steps": [{"at": n} for n in range(40)]}), ""),
        (Holder({"layers": [{"w": np.ones((20, 4)).tolist()}]}), "list of data"),
        (Holder({"w": np.ones(2)}), "cannot hold the state"),
        (np.ones((20, 4), int).tolist(), "list of data"),
    ],
)
def test_data_in_lists_and_states_stays_out_of_a_file(tmp_path, value, problem):
    with nbtune.record() as workload:
        holding(value)
    with pytest.warns(nbtune.TuningWarning, match=problem) if problem else no_warnings():
        workload.save(path := tmp_path / "workload.json")
    assert ("args" in json.loads(path.read_text())["tasks"][0]) == (not problem)


def test_values_that_overflow_on_the_way_do_not_blind_the_check():
    with nbtune.record() as workload:
        deep_model(np.ones(9))
    with pytest.warns(nbtune.CheckWarning, match="SLIP=2"):
        nbtune.tune(workload, max_trials_per_task=3)


def test_code_is_shared_between_equal_dtypes_as_a_worker_unpickles_them(cache_dir):
    def code_files(first, second):
        @nbtune.specialize
        @njit
        def typed():
            return np.ones(1, first)[0] + np.ones(1, second)[0]

        typed()
        return sorted(cache_dir.glob("nbtune-code/**/*"))

    dtype = np.dtype("f4")
    assert (stored := code_files(dtype, dtype))
    assert code_files(dtype, pickle.loads(pickle.dumps(dtype))) == stored


@pytest.mark.sweep
@pytest.mark.standin
def test_workers_tune_on_the_gpu_where_the_call_was(tmp_path):
    source = """
        import numpy as np, nbtune
        from numba import cuda

        @nbtune.autotune(nbtune.space(block=[32, 64]), ["x"])
        @cuda.jit
        def double(x):
            i = cuda.grid(1)
            if i < x.size:
                x[i] *= 2

        @nbtune.replayable
        def function(x):
            double.forall(x.size)(x)

        def program():
            with cuda.gpus[1]:
                far, further = cuda.to_device(np.ones(9)), cuda.to_device(np.ones(10))
                double.forall(11)(np.ones(11))
            double.forall(9)(far)
            function(further)
            function(cuda.to_device(np.ones(10)))

        if __name__ == "__main__":
            with nbtune.record() as workload:
                program()
            workload.save("workload.json")
            report = nbtune.tune("workload.json")
            print(report.errors, *(task.device.split()[-1] for task in report.tasks))
            with nbtune.settings(mode="strict"):
                program()
    """
    env = standin.environment(devices="H100,T4")
    out, _ = run(source, folder=tmp_path, env=env, cwd=tmp_path)
    assert out == "0 (sm_75) (sm_75) (sm_75) (sm_90)\n"


def test_made_up_arrays_lie_as_the_real_ones_did():
    memory = np.zeros(100, "f4")
    frozen = np.ones((2, 3), [("a", "f2"), ("b", "i8")]).T
    frozen.flags.writeable = False
    scalars = np.float32(2), float("inf"), 1j, np.dtype("i2"), np.add, [None, {"a": "b"}]
    real = memory[1::2], memory[50:10:-1], frozen, cuda.to_device(memory)[3:], memory[:0], scalars
    text = json.dumps(file.encode(outlines.outline(real), "x"))
    made = outlines.make(file.decode(json.loads(text), "x"))
    for a, b in zip(real[:5], made[:5], strict=True):
        assert (type(a), a.shape, a.strides, a.dtype) == (type(b), b.shape, b.strides, b.dtype)
    assert made[1].ctypes.data - made[0].ctypes.data == 49 * 4 and not made[2].flags.writeable
    assert made[0].ctypes.data % 256 == real[0].ctypes.data % 256
    assert made[0].all() and made[3].copy_to_host().all() and repr(made[5]) == repr(scalars)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "upgrade nbtune"),
        ('"calls": 1', '"calls": "many"', r"tasks\[0\].calls must be a whole number"),
        ('"calls": 1', '"calls": 1, "same_call_as": 0', "number of an earlier call"),
        ('"float64"', '"float65"', r"tasks\[0\].args\[0\] is not a valid argument"),
        ('"shape": [2]', '"shape": [2, 2]', "shape and strides"),
    ],
)
def test_a_damaged_file_names_the_place(tmp_path, old, new, message):
    recorded(2).save(path := tmp_path / "workload.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(FormatError, match=message):
        Workload.load(path)


def test_a_file_cannot_make_nbtune_call_other_functions(tmp_path):
    recorded(2).save(path := tmp_path / "workload.json")
    path.write_text(path.read_text().replace(f"{__name__}:bowl", "os:remove"))
    assert "os:remove is not a tuned kernel" in Workload.load(path).tasks[0].note


@pytest.mark.parametrize(
    "options",
    [
        {"max_trials_global": 0},
        {"num_trials_per_iter": 1.5},
        {"scheduler": "fair"},
        {"strategy": "best"},
        {"callbacks": [1]},
        {"client": "localhost"},
        {"max_seconds": -1},
        {"runner": Runner},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        nbtune.tune(recorded(1), **options)


@pytest.mark.sweep
def test_results_that_dask_is_slow_to_deliver_cost_no_trial(tmp_path):
    """Dask fetches results that are ready together in one request, which their waiters share."""
    source = """
        import asyncio, numpy as np, nbtune
        from dask.distributed import Client
        from tests.nbtune.helpers import costed, records

        class Slow(Client):
            async def _gather_remote(self, *arguments):
                await asyncio.sleep(0.7)
                return await super()._gather_remote(*arguments)

        with nbtune.record() as workload:
            costed(range(1, 5))(np.zeros(3))
        local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
        with Slow(n_workers=1, threads_per_worker=2, processes=False, **local) as client:
            report = nbtune.tune(workload, None, 4, 2, strategy="random", client=client)
        print(report.errors, [result.error for record in records() for result in record.results])
    """
    assert run(source, folder=tmp_path)[0] == "0 [None, None, None, None]\n"


@pytest.mark.sweep
def test_a_dask_cluster_files_results_by_device_and_outlives_a_worker(tmp_path):
    source = """
        import os, signal, numpy as np, nbtune
        from dask.distributed import Client, Nanny, Scheduler, SpecCluster
        from numba import cuda
        from tests.nbtune.helpers import make_saxpy, records, saxpy_grid

        def worker(model):
            options = {"nthreads": 2, "env": {"STANDIN_DEVICES": model}, "host": "127.0.0.1"}
            return {"cls": Nanny, "options": options}

        if __name__ == "__main__":
            head = {"cls": Scheduler, "options": {"host": "127.0.0.1", "dashboard_address": None}}
            workers = dict(enumerate(map(worker, ["T4", "A100", "A100"])))
            configs = nbtune.space(ITEMS=[1, 2], block=range(32, 257, 32))
            with nbtune.record() as workload:
                make_saxpy(configs, grid=saxpy_grid)(1.0, x := cuda.to_device(np.ones(99)), x, 99)
            with SpecCluster(workers, head) as cluster, Client(cluster) as client:
                models = client.run(lambda: (os.environ["STANDIN_DEVICES"], os.getpid()))
                victims = [next(pid for model, pid in models.values() if model == "A100")]

                def kill_one(batch):
                    if victims:
                        os.kill(victims.pop(), signal.SIGKILL)

                options = {"strategy": "random", "callbacks": [kill_one], "client": client}
                report = nbtune.tune(workload, None, 16, 2, **options)
            print(sorted((task.device, task.trials) for task in report.tasks))
            print(*sorted(len(record.timed) for record in records()), report.errors)
    """
    env = standin.environment(devices="H100")
    tasks, counts = run(source, folder=tmp_path, env=env)[0].splitlines()
    assert tasks == "[('Stand-in A100 (sm_80)', 16), ('Stand-in Tesla T4 (sm_75)', 16)]"
    fewer, more, lost = map(int, counts.split())
    assert more == 16 and fewer == 16 - lost and lost <= 2


@nbtune.autotune(nbtune.space(COST=[2, 1]), key=["where"], do_bench=lambda call: 1.0, check=False)
def _placed(where, COST):
    pass


@nbtune.replayable
def follows_the_setting():
    _placed(nbtune.current_settings().device)


@pytest.mark.sweep
def test_a_call_that_was_kept_on_the_cpu_is_tuned_there(tmp_path):
    with nbtune.settings(device="cpu"), nbtune.record() as workload:
        follows_the_setting()
    workload.save(tmp_path / "workload.json")
    assert nbtune.tune(tmp_path / "workload.json").trials == 2
    with nbtune.settings(device="cpu", mode="strict"):
        follows_the_setting()
