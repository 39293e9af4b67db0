"""What only an asynchronous GPU shows: streams, other libraries' allocators, graphs and devices.

On the stand-in a missing wait gives a wrong value, or a fault that fails the test when it ends.
"""

import gc
import itertools
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda

import kernels
import nbtune
from tests import frameworks, standin
from tests.nbtune.helpers import records
from tests.test_standin.helpers import call, in_child

X = np.arange(12, dtype="f4").reshape(3, 4)
LONG_ROWS = np.random.default_rng(0).integers(0, 4, (2, 70_001)).astype("f4")
WEIGHTS = np.array([1, 0, 2, 1], "f4")
DEEP = np.random.default_rng(1).integers(0, 3, (5, 12_000)).astype("f4")
IN_PARTS = {"PER_SM", "PARTS"}  # parameters of the configs that need a workspace
_offsets = itertools.count()


def add_rows(x, out):
    i = cuda.grid(1)
    if i < len(out):
        out[i] = 0
        for j in range(x.shape[1]):
            out[i] += x[i, j]


def tuned(**options):
    return nbtune.autotune(nbtune.space(block=[32, 64]), ["x"], grid=1, **options)(
        cuda.jit(add_rows)
    )


row_sums = tuned()


@pytest.fixture(params=["decorated", "library"])
def sum_rows(request):
    """`sum_rows(x, out, **stream)`, by a user's kernel or by the library."""
    if request.param == "decorated":
        return row_sums
    return lambda x, out, **stream: kernels.sum(x, 1, out=out, **stream)


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path))


class NoBuilder(nbtune.Builder):
    def build(self, batch):
        pass


class WorkspaceWins(nbtune.Runner):
    def run(self, batch):
        for index in batch.open:
            batch.succeed(index, 1 if IN_PARTS & batch.configs[index].kwargs.keys() else 2)


@pytest.fixture(scope="module")
def winners(tmp_path_factory):
    """A cache in which the sum in two steps and split-K have won, though neither would here."""
    folder = tmp_path_factory.mktemp("winners")
    with nbtune.settings(cache_dir=folder):
        with nbtune.record() as workload:
            for function, _, values in CAPTURED["two-step sum"], CAPTURED["split-K"]:
                function(cuda.to_device(values))
        report = nbtune.tune(workload, builder=NoBuilder(), runner=WorkspaceWins())
    assert all(IN_PARTS & task.best_config.keys() for task in report.tasks), report
    return folder


@pytest.fixture
def with_workspaces(winners, monkeypatch):
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(winners))
    monkeypatch.setenv("NBTUNE_MODE", "cached")


def non_blocking():
    cuda.current_context()
    return cuda.external_stream(int(call("cuStreamCreate", 1)))


def cases():
    """Inputs that no memory holds yet, for a call that may race and two that are warm."""
    return [X + next(_offsets) for _ in range(3)]


# Streams


def test_a_call_follows_the_work_that_computes_its_argument(framework, sum_rows):
    for values in cases():
        out = cuda.device_array(3, "f4")
        sum_rows(x := framework.array(values), out)
        assert out.copy_to_host().tolist() == values.sum(1).tolist()
        del x


def test_an_argument_may_be_dropped_as_soon_as_the_call_returns(framework, sum_rows):
    out, stream = cuda.device_array(3, "f4"), non_blocking()
    for values in cases():
        sum_rows(framework.array(values), out, stream=stream)
        framework.fetch(framework.array(-values))  # in the memory that was just freed
        stream.synchronize()
        assert out.copy_to_host().tolist() == values.sum(1).tolist()


def test_small_dlpack_arrays_are_held_while_in_use_and_not_for_ever(jax, sum_rows):
    class Exported:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    out, stream, arrays = cuda.device_array(3, "f4"), non_blocking(), weakref.WeakSet()
    for offset in range(200):
        arrays.add(x := Exported(jax.device_put(X + offset)))
        sum_rows(x, out, stream=stream)
        del x
        jax.device_put(-X).block_until_ready()  # in the memory that was just freed
        stream.synchronize()
        assert out.copy_to_host().tolist() == (X + offset).sum(1).tolist()
    assert len(arrays) <= 128


@pytest.mark.parametrize("on_default", [True, False], ids=["default stream", "side stream"])
@pytest.mark.parametrize("framework", ["torch", "cupy"], indirect=True)
def test_another_stream_is_ordered_both_ways_with_the_current_one(framework, sum_rows, on_default):
    library, stream = framework.module.cuda, non_blocking()
    if framework.name == "torch":
        current = library.stream(None if on_default else library.Stream())
    else:
        current = library.Stream(null=on_default, non_blocking=not on_default)
    with current:
        for values in cases():
            x, out = framework.array(values), framework.array(np.zeros(3, "f4"))
            sum_rows(x, out, stream=stream)
            assert framework.fetch(out).tolist() == values.sum(1).tolist()


def test_a_result_is_ready_for_its_own_library(framework):
    for stream in None, non_blocking():
        for values in cases():
            result = kernels.sum(framework.array(values), 1, stream=stream)
            assert framework.fetch(result).tolist() == values.sum(1).tolist()


def test_threads_on_their_own_streams_share_no_memory(with_workspaces):
    def work(scale):
        stream = non_blocking()
        x = cuda.to_device(scale * LONG_ROWS, stream)
        results = [kernels.sum(x, 1, stream=stream) for _ in range(2)]
        return stream, x, results

    work(0)[0].synchronize()
    with ThreadPoolExecutor(2) as pool:
        done = dict(zip((1, 2), pool.map(work, (1, 2)), strict=True))
    for scale, (stream, _, results) in done.items():
        stream.synchronize()
        assert all((each.copy_to_host() == scale * LONG_ROWS.sum(1)).all() for each in results)


def test_a_thread_with_no_context_can_make_a_warm_call(sum_rows):
    x, out = cuda.to_device(X), cuda.device_array(3, "f4")
    for stream in 0, non_blocking():
        sum_rows(x, out, stream=stream)
        cuda.synchronize()
        x.copy_to_device(values := cases()[0])
        cuda.synchronize()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(sum_rows, x, out, stream=stream).result()
        cuda.synchronize()
        assert out.copy_to_host().tolist() == values.sum(1).tolist()


def test_a_result_used_on_another_stream_is_not_reused_too_soon():
    stream, out = non_blocking(), cuda.device_array(3, "f4")
    for values in cases():
        stacked = cuda.to_device(values[None])
        result = kernels.sum(stacked, 0)
        cuda.synchronize()
        kernels.sum(result, 1, out=out, stream=stream)
        del result
        kernels.sum(cuda.to_device(-values[None]), 0).copy_to_host()
        stream.synchronize()
        assert out.copy_to_host().tolist() == values.sum(1).tolist()


def mix_libraries_on_per_thread_streams():
    frameworks.install("torch")
    torch = frameworks.Framework("torch")
    for sum_rows in row_sums, lambda x, out: kernels.sum(x, 1, out=out):
        for values in cases():
            sum_rows(cuda.to_device(values), out := cuda.device_array(3, "f4"))
            assert out.copy_to_host().tolist() == values.sum(1).tolist()
            sum_rows(torch.array(values), out := torch.array(np.zeros(3, "f4")))
            assert torch.fetch(out).tolist() == values.sum(1).tolist()
    cuda.synchronize()


@pytest.mark.sweep
def test_numba_may_default_to_the_per_thread_stream():
    env = standin.environment() | {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    in_child(mix_libraries_on_per_thread_streams, env=env)


@pytest.mark.standin
def test_the_wall_clock_waits_for_the_gpu(fresh_cache):
    finished, unfinished = cuda.mapped_array(1, "i4"), []
    finished[0] = 0

    @cuda.jit
    def count(total):
        total[0] += 1

    @nbtune.autotune(nbtune.space(A=[1, 2]), check=False)
    def launcher(A):
        unfinished.append(len(unfinished) - finished[0])
        count[1, 1](finished)

    launcher()
    assert len(unfinished) > 4 and max(unfinished[4:]) == 0


# What an array's interface leaves out


def test_a_lazy_conjugate_or_negation_is_refused(torch, sum_rows):
    x, out = torch.tensor(X, device="cuda"), torch.zeros(3, device="cuda")
    z, total = (
        torch.tensor(1j * X, device="cuda"),
        torch.zeros(3, dtype=torch.complex64, device="cuda"),
    )
    sum_rows(x, out)
    for arguments in (x._neg_view(), out), (x, out._neg_view()), (z.conj(), total):
        with pytest.raises(TypeError, match=r"resolve_conj\(\).resolve_neg"):
            sum_rows(*arguments)


def test_a_bfloat16_result_goes_back_to_its_library(framework):
    result = kernels.sum(framework.array(X.astype(ml_dtypes.bfloat16)), 1)
    values = framework.fetch(result)
    assert values.dtype == ml_dtypes.bfloat16 and values.tolist() == X.sum(1).tolist()


# Graphs


@kernels.fuse
def centred_sums(x):
    return (x - x.mean(0)).sum(1)


@kernels.fuse
def weighted(x):
    return x * WEIGHTS


def times_last_row(x, **stream):
    return kernels.matmul(x[:4], x[4], **stream)


CAPTURED = {
    "split-K": (times_last_row, lambda x: x[:4] @ x[4], DEEP),
    "two-step sum": (partial(kernels.sum, axis=1), lambda x: x.sum(1), LONG_ROWS),
    "two fused kernels": (centred_sums, lambda x: (x - x.mean(0)).sum(1), X),
    "a NumPy constant": (weighted, lambda x: x * WEIGHTS, X),
}


@pytest.mark.parametrize("name", CAPTURED)
def test_after_one_call_pytorch_can_capture_the_next(torch, name, with_workspaces):
    function, reference, values = CAPTURED[name]
    x, graph = torch.tensor(values, device="cuda"), torch.cuda.CUDAGraph()
    function(x)
    with torch.cuda.graph(graph):
        result = function(x)
    for scale in 2, 3:
        function(torch.tensor(-values, device="cuda"))  # must not disturb the graph's memory
        gc.collect()
        torch.cuda.empty_cache()
        x.copy_(torch.tensor(scale * values))
        graph.replay()
        assert result.tolist() == reference(scale * values).tolist()


@pytest.mark.parametrize("name", CAPTURED)
def test_numbas_arrays_can_be_captured_too(name, with_workspaces):
    function, reference, values = CAPTURED[name]
    x, stream = cuda.to_device(values), non_blocking()
    function(x)
    cuda.synchronize()
    call("cuStreamBeginCapture", stream.handle, driver.CUstreamCaptureMode(0))
    try:
        result = function(x, stream=stream)
    finally:
        graph = call("cuStreamEndCapture", stream.handle)
    assert call("cuGraphGetNodes", graph)[1] >= 2 or name == "a NumPy constant"
    executable = call("cuGraphInstantiate", graph, 0)
    for scale in 2, 3:
        x.copy_to_device(scale * values, stream)
        call("cuGraphLaunch", executable, stream.handle)
        function(cuda.to_device(-values))  # at the same time, on the default stream
        stream.synchronize()
        assert result.copy_to_host().tolist() == reference(scale * values).tolist()


# Memory


@pytest.mark.standin
def test_warm_calls_neither_allocate_nor_wait(with_workspaces):
    x = cuda.to_device(LONG_ROWS)
    kernels.sum(x, 1)
    with standin.counters() as counted:
        for _ in range(12):
            kernels.sum(x, 1)
    assert counted.launches == 24
    assert not [name for name in counted.driver_calls if "Mem" in name or "Synchronize" in name]


@pytest.mark.standin
def test_a_tensors_workspace_comes_from_pytorchs_allocator(torch, with_workspaces):
    def outside_pytorch():
        return -call("cuMemGetInfo")[0] - torch.cuda.memory_reserved()

    x = torch.tensor(LONG_ROWS, device="cuda")
    kernels.sum(x, 1)
    before, allocated = outside_pytorch(), torch.cuda.memory_allocated()
    with (
        cuda.defer_cleanup(),
        torch.cuda.stream(torch.cuda.Stream()),
        standin.counters() as counted,
    ):
        kernels.sum(x, 1)
    assert counted.launches == 2
    assert (outside_pytorch(), torch.cuda.memory_allocated()) == (before, allocated)


@pytest.mark.sweep
@pytest.mark.standin
def test_what_the_pool_holds_is_bounded_and_can_be_released():
    def free():
        gc.collect()
        cuda.current_context().memory_manager.deallocations.clear()
        return call("cuMemGetInfo")[0]

    total, inputs = call("cuMemGetInfo")[1], cuda.device_array((2, 2**24), "f4")
    kernels.release_memory()
    before = free()
    with nbtune.settings(mode="off"), standin.options(idle=True):
        for _ in range(2):
            results = [kernels.sum(inputs, 0) for _ in range(12)]  # 768 MiB
            del results
            assert 0 < before - free() <= total / 8
    kernels.release_memory()
    assert free() == before


@pytest.mark.standin
def test_a_race_zeroes_an_array_on_the_device(fresh_cache):
    x, out = cuda.to_device(X), cuda.device_array(3, "f4")
    with standin.counters() as counted:
        tuned(reset_to_zero=["out"])(x, out)
    copies = sum("HtoD" in name or "DtoH" in name for name in counted.driver_calls)
    samples = sum(result.samples for result in records()[0].results)
    assert counted.driver_calls.count("cuMemsetD8") >= samples
    assert copies < 2 * samples  # which a way to the host and back for each would take alone


@pytest.mark.parametrize("step", [1, 2])
def test_a_race_zeroes_every_element_and_nothing_between(fresh_cache, step):
    whole, seen = cuda.to_device(np.ones((4, 3), "f4", "F")), []

    @nbtune.autotune(nbtune.space(A=[1, 2]), reset_to_zero=["out"], check=False)
    def look(out, whole, A):
        seen.append(whole.copy_to_host().tolist())

    look(whole[::step], whole)
    assert [[float(row % step)] * 3 for row in range(4)] in seen


@pytest.mark.standin
def test_a_race_has_the_memory_of_arrays_that_are_gone(fresh_cache):
    x, out = cuda.to_device(X), cuda.device_array(3, "f4")
    gc.collect()
    cuda.current_context().memory_manager.deallocations.clear()
    free, total = cuda.current_context().get_memory_info()
    cuda.device_array(50_000_000, "u1")  # Numba puts off freeing it
    with standin.options(memory_bytes=total - free + 50_010_000), standin.counters() as counted:
        tuned()(x, out)
    l2_bytes = cuda.get_current_device().L2_CACHE_SIZE
    assert any(each.bytes == l2_bytes for each in counted.transfers), "no room to flush L2"


# Processes and devices


@pytest.mark.standin
def test_a_mistake_in_a_call_is_not_held_against_a_config(fresh_cache):
    x, out, kernel = cuda.to_device(X), cuda.device_array(3, "f4"), tuned()
    call("cuStreamDestroy", (destroyed := non_blocking()).handle)
    with pytest.raises(Exception, match="INVALID_HANDLE"):
        kernel(x, out, stream=destroyed)
    kernel(x, out)
    assert [len(record.timed) for record in records()] == [2]


def race_across_a_reset():
    for rows in 3, 2:
        x, out = cuda.to_device(X[:rows]), cuda.device_array(rows, "f4")
        tuned()(x, out)
        assert out.copy_to_host().tolist() == X[:rows].sum(1).tolist()
        with nbtune.settings(mode="off"):
            assert (
                kernels.sum(cuda.to_device(LONG_ROWS), 1).copy_to_host() == LONG_ROWS.sum(1)
            ).all()
        del x, out
        cuda.current_context().reset()


def test_a_context_may_be_reset(fresh_cache):
    in_child(race_across_a_reset)


def fork_after_a_call():
    with nbtune.settings(mode="off"):
        kernels.sum(X, 1)
        if not (child := os.fork()):
            try:
                os._exit(kernels.sum(X, 1).tolist() != X.sum(1).tolist())
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_forked_child_uses_the_cpu():
    in_child(fork_after_a_call)


def calls_on_the_second_gpu():
    for name in frameworks.NAMES:
        frameworks.install(name)
    for framework in map(frameworks.Framework, frameworks.NAMES):
        for device in 1, 0, 1:
            x = framework.array(X + device, device)
            with cuda.gpus[device]:
                out = cuda.device_array(3, "f4")
            for _ in range(2):
                with standin.counters() as counted, nbtune.settings(mode="off"):
                    result = kernels.sum(x, 1)
                with standin.counters() as raced:
                    row_sums(x, out)
                assert {each.device for each in counted.launch_log + raced.launch_log} == {device}
            assert framework.device_of(result) == device and cuda.get_current_device().id == 0
            with cuda.gpus[device]:
                values = out.copy_to_host()
            assert (
                framework.fetch(result).tolist() == values.tolist() == (X + device).sum(1).tolist()
            )

        x, out = framework.array(X, 1), cuda.device_array(3, "f4")
        for mistake in row_sums, lambda x, out: kernels.sum(x, 1, out=out):
            with pytest.raises(ValueError, match=r"x is on GPU 1.* out is on GPU 0"):
                mistake(x, out)
    assert not standin.take_fault()
    assert {record.address.device for record in records()} == {
        "Stand-in H100 (sm_90)",
        "Stand-in A100 (sm_80)",
    }
    assert not any(result.error for record in records() for result in record.results)


def test_a_call_runs_where_its_arguments_are(fresh_cache):
    in_child(calls_on_the_second_gpu, env=standin.environment(devices="H100,A100"))


def tune_for_the_second_gpu():
    torch = frameworks.install("torch")
    x, out = torch.tensor(X, device="cuda:1"), torch.zeros(3, device="cuda:1")
    with nbtune.record() as workload:
        row_sums(x, out)
    assert not nbtune.tune(workload).errors
    assert [record.address.device for record in records()] == ["Stand-in A100 (sm_80)"]
    with nbtune.settings(mode="strict"):
        row_sums(x, out)


@pytest.mark.sweep
def test_a_workload_is_tuned_on_the_gpu_that_it_ran_on(fresh_cache):
    in_child(tune_for_the_second_gpu, env=standin.environment(devices="H100,A100"))
