"""A race costs at most twice the memory that the kernel writes, and touches nothing else."""

import tracemalloc

import numpy as np
import pytest
from numba import cuda, njit

import nbtune
from nbtune import CheckWarning, autotune, space
from nbtune._arrays import bfloat16
from nbtune.library import Binding, DeviceView
from tests import standin
from tests.nbtune.helpers import costed, no_warnings, records

pytestmark = pytest.mark.filterwarnings("ignore:.*Host array used")
MIB = 1 << 20


def once(call):
    call()
    return 1.0


def peak_of(function, *args):
    tracemalloc.start()
    try:
        function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def transferred(counted):
    """The bytes that were copied to the host."""
    names = [name for name in counted.driver_calls if name.startswith("cuMemcpy")]
    sizes = [each.bytes for each in counted.transfers if each.kind == "memcpy"]
    return sum(size for name, size in zip(names, sizes, strict=True) if "DtoH" in name)


@pytest.mark.parametrize("step", [1, 8])
@pytest.mark.filterwarnings("ignore::nbtune.CheckWarning")
def test_the_cost_is_twice_the_output_however_many_configs_disagree(step):
    @autotune(space(A=[1, 2, 3, 4, 4.0]), outputs=["out"], do_bench=once)
    def add(x, out, A):
        out += A

    whole = np.zeros((2048, step, 1024), "f4")
    assert peak_of(add, np.ones(8 * MIB, "f4"), whole[:, 0]) < (2 * 8 + 4) * MIB
    assert (whole[:, 0] == 4).all() and not whole[:, 1:].any()


def test_a_slice_costs_no_more_with_a_reference_or_beside_its_own_array():
    @autotune(space(A=[1, 2]), reference=lambda x, out: x + 1, do_bench=once)
    def shift(x, out, A):
        np.add(x, 1, out=out)

    @autotune(space(A=[1, 2]), outputs=["out"], do_bench=once)
    def head(x, out, A):
        out += x[-1]

    whole = np.ones((64, 1024, 128), "f4")
    with no_warnings():
        assert peak_of(shift, whole[:, 3], whole[::-1, 5]) < 2 * MIB
        assert peak_of(head, whole.ravel(), whole.ravel()[:9]) < 2 * MIB
    assert whole.sum(dtype="f8") == whole.size + 64 * 128 + 9


def test_a_bound_call_tells_the_race_what_a_flat_view_stands_for():
    @autotune(space(ROWS=[64, 65, 63]), do_bench=once)
    @njit
    def bump(flat, pitch, ROWS):
        for row in range(min(ROWS, 64)):
            flat[row * pitch] += 1

    whole = np.zeros((64, 1 << 17), "f4")
    flat = whole.ravel()[: 63 * (1 << 17) + 1]
    for choice in bump.choices(np.zeros(1, "f4"), 0):
        choice.launch()
    with Binding([whole[:, 0]], 1), pytest.warns(CheckWarning, match="ROWS=63"):
        assert peak_of(bump, flat, 1 << 17) < 4 * MIB
    assert whole.sum() == whole[:, 0].sum() == 64


@cuda.jit
def add_rows(out, value):
    for i in range(cuda.grid(1), out.shape[0], cuda.gridsize(1)):
        for j in range(out.shape[1]):
            out[i, j] += value


class Foreign:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("zeroed", [None, ["out"]])
@pytest.mark.parametrize("wrap", [Foreign, lambda array: array])
def test_what_is_written_between_a_slices_rows_meanwhile_stays(wrap, zeroed):
    both, runs = cuda.to_device(np.ones((8, 7), "f4")), []

    @autotune(space(block=[32, 64]), outputs=["out"], reset_to_zero=zeroed, do_bench=once)
    def launcher(out, block):
        runs.append(block)
        add_rows[1, 32](both[:, 4:], 1.0)  # As another thread might.
        add_rows[1, block](nbtune.as_array(out), 1.0)

    with no_warnings():
        launcher(wrap(both[:, :4]))
    assert both.copy_to_host().tolist() == [[2] * 4 + [1 + len(runs)] * 3] * 8


@pytest.mark.standin
def test_a_slice_of_a_huge_host_array_reaches_a_full_gpu(tight_memory):
    kernel, whole = autotune(space(block=[32, 64]), grid=1)(add_rows), np.zeros((64, 1 << 16), "f4")
    with no_warnings():
        kernel(whole[::-1, 5:9], 1.0)
    assert whole.sum() == whole[:, 5:9].sum() == 256 and len(records()[0].timed) == 2


@pytest.mark.standin
@pytest.mark.parametrize("part", [np.s_[:, :], np.s_[:, :500]])
def test_zeroing_restoring_and_comparing_stay_on_the_device(part):
    kernel = autotune(space(block=[32, 64]), grid=8, reset_to_zero=["out"], do_bench=once)(add_rows)
    whole = cuda.to_device(np.ones((600, 512), "f4"))
    with no_warnings(), standin.counters() as counted:
        kernel(whole[part], 1.0)
    assert 0 < transferred(counted) < 100_000
    assert whole.copy_to_host().sum() == whole.size + whole[part].size


@pytest.mark.standin
def test_a_backup_that_fits_only_on_the_host_is_made_there(tight_memory):
    kernel = autotune(space(block=[32, 64]), grid=8, do_bench=once)(add_rows)
    whole = cuda.to_device(np.ones((900, 1024)))
    with no_warnings():
        kernel(whole[:, :250], 1.0)
    assert whole.copy_to_host().sum() == 900 * 1274 and len(records()[0].timed) == 2


OTHER_TYPES = ["f2", "bf16", "f8", "c8", "u1", "i8", [("count", "i4"), ("value", "f4")]]


@pytest.mark.standin
@pytest.mark.parametrize(
    "dtype", ["f4", *(pytest.param(d, marks=pytest.mark.sweep) for d in OTHER_TYPES)], ids=str
)
def test_the_device_compares_as_the_host_does(dtype):
    dtype = bfloat16() if dtype == "bf16" else np.dtype(dtype)
    right = np.resize(np.arange(-9.0, 90), (2 + MIB // 64 // dtype.itemsize, 64)).astype(dtype)
    answers = {kind: right.copy() for kind in ("nan", "nan too", "off", "near", "right")}
    values = {kind: a["value"] if dtype.names else a for kind, a in answers.items()}
    is_float = dtype.kind not in "iu"
    values["nan"][1, 2] = values["nan too"][1, 2] = np.nan if is_float else right[1, 2]
    values["off"][-1, 3:5] += 30
    if is_float:
        values["near"].view(f"u{min(values['near'].itemsize, 4)}")[0, 0] += 1
    out = cuda.device_array(right.nbytes, "u1")
    view = DeviceView(out.device_ctypes_pointer.value, right.shape, None, dtype, out)

    def answer(out, KIND):
        if isinstance(out, np.ndarray):
            out[...] = answers[KIND]
        else:
            raw = DeviceView(out.ptr, (right.nbytes,), None, np.dtype("u1"), out).to_numba()
            raw.copy_to_device(answers[KIND].view("u1").ravel())

    verdicts = []
    for place in (np.zeros_like(right), view):
        kernel = autotune(space(KIND=answers), outputs=["out"], do_bench=once)(answer)
        with pytest.warns(CheckWarning), standin.counters() as counted:
            kernel(place)
        verdicts.append({r.config["KIND"]: r.error for r in kernel.explain(place).results})
    assert verdicts[0] == verdicts[1] and transferred(counted) < right.nbytes
    wrong = {kind for kind, error in verdicts[1].items() if error}
    assert wrong == ({"nan", "nan too", "off"} if is_float else {"off"})
    assert (
        "differs in 2 of" in verdicts[1]["off"] and f"[{len(right) - 1}, 3]" in verdicts[1]["off"]
    )


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts the process in a control group whose parent has so many bytes left."""

    def enter(version, room):
        line, folder, limit, usage, cache = {
            1: ("4:cpu,memory:/a/b", "memory/a", "limit_in_bytes", "usage_in_bytes", "total_"),
            2: ("0::/a/b", "a", "max", "current", ""),
        }[version]
        files = {"self/cgroup": f"9:pids:/\n{line}", f"{folder}/b/memory.{limit}": "max"}
        files |= {f"{folder}/memory.{limit}": 1 << 30, f"{folder}/memory.{usage}": 1 << 30}
        files[f"{folder}/memory.stat"] = f"anon 5\n{cache}inactive_file {room}"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        for root in ("_PROC", "_CGROUPS"):
            monkeypatch.setattr(f"nbtune._backends.regions.{root}", tmp_path)

    return enter


@pytest.mark.parametrize("version", [1, 2])
def test_with_no_room_in_its_container_the_call_runs_untuned(container, version):
    x = np.zeros(MIB, "f4")
    container(version, 3 * MIB)
    with pytest.warns(nbtune.TuningWarning, match="untuned: its arguments cannot be copied"):
        assert costed([2, 1])(x) == 2
    assert (x == 1).all() and not records()
    container(version, 9 * MIB)
    assert costed([2, 1])(x) == 1 and (x == 2).all()


def test_room_that_runs_out_in_mid_race_is_no_fault_of_the_configs(container):
    @autotune(space(A=[1, 2]))
    def shrinking(x, A):
        container(2, MIB)
        x += 1

    with pytest.warns(nbtune.TuningWarning, match="untuned"):
        shrinking(x := np.zeros(MIB))
    assert (x == 1).all() and not records()


@pytest.mark.standin
def test_nor_is_a_workspace_that_does_not_fit_beside_the_copies(tight_memory):
    @autotune(space(block=[32, 64]))
    def hungry(out, block):
        cuda.device_array(5_000_000, "u1")
        add_rows[1, block](out[:1], 1.0)

    out = cuda.to_device(np.zeros((750_000, 1), "f4"))
    with pytest.warns(nbtune.TuningWarning, match="untuned"):
        hungry(out)
    assert out[0, 0] == 1 and not records()
