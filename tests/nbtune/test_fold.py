"""`fold=` and bare `@autotune`. Above all: no call reaches code that was folded for another."""

import pickle

import numpy as np
import pytest
from numba import carray, cuda, jit, njit, prange, types
from numba.extending import intrinsic

import nbtune
from nbtune import Config, OperationSet, TuningError, autotune, constexpr, space
from nbtune._fallback import MOST_FOLDINGS
from nbtune.library import Binding
from tests import standin

from .helpers import no_warnings, ramp, records, run

FOLDED = Config(folded=True)


def weighted(x, w, out):
    for i in range(out.size):
        out[i] = 0
        for k in range(w.shape[0]):
            out[i] += x[i + k] * w[k]


def weighted_kernel(x, w, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = 0
        for k in range(w.shape[0]):
            out[i] += x[i + k] * w[k]


def scaled(x, n, out):
    for i in range(out.size):
        out[i] = x[i] * n


def always_folded(function, **options):
    return autotune([FOLDED], **options)(function)


def check_weighted(call, x, w, out):
    """`call` must do what the plain Python does to these very arrays, overlap included."""
    owners = [array if array.base is None else array.base for array in (x, w, out)]
    before = [owner.copy() for owner in owners]
    weighted(x, w, out)
    expected = [owner.copy() for owner in owners]
    for owner, values in zip(owners, before, strict=True):
        owner[...] = values
    call(x, w, out)
    for owner, values in zip(owners, expected, strict=True):
        np.testing.assert_array_equal(owner, values)


def awkward_calls():
    """Calls that differ in one thing that could be folded, each made cold and then warm."""
    for _ in range(2):
        x, w, out = ramp(50) % 5, ramp(12) % 3, np.full(40, np.nan, "f4")
        yield x, w[:3].copy(), out
        yield x, w[:4].copy(), out
        yield x, w[:6:2], out
        yield x, w[:9:3], out
        yield x, w[:3].copy(), x[1:41]
        yield x, out[:3], np.nan_to_num(out, copy=False, nan=1)


@pytest.fixture(scope="module")
def folded_weighted():
    return always_folded(njit(weighted), fold=["w"])


@pytest.mark.parametrize("way", ["call", "shortcut", "cached", "off", "online"])
def test_each_call_gets_code_that_fits_it(folded_weighted, way):
    kernel = folded_weighted
    kernel(*next(awkward_calls()))
    call = kernel.shortcut() if way == "shortcut" else kernel
    with nbtune.settings(mode=way if way in ("cached", "off", "online") else "tune"):
        for arguments in awkward_calls():
            check_weighted(call, *arguments)
            assert kernel.best_config == FOLDED


@pytest.mark.sweep
def test_a_pinned_bare_kernel_fits_each_call():
    kernel = autotune(njit(weighted)).with_config(FOLDED)
    for arguments in awkward_calls():
        check_weighted(kernel, *arguments)
    assert not records()


@pytest.mark.sweep
def test_each_launch_gets_code_that_fits_it():
    kernel = always_folded(cuda.jit(weighted_kernel), fold=["w"])
    x, w = ramp(50) % 5, ramp(12) % 3
    on_gpu, out = cuda.to_device(w), cuda.device_array(40, "f4")
    for part in 2 * [slice(3), slice(4), slice(0, 6, 2), slice(0, 9, 3)]:
        kernel.forall(40)(cuda.to_device(x), on_gpu[part], out)
        np.testing.assert_array_equal(out.copy_to_host(), np.correlate(x, w[part])[:40])
    kernel.forall(40)(x, w[:6:2], host := np.zeros(40, "f4"))  # It is copied with other strides.
    np.testing.assert_array_equal(host, np.correlate(x, w[:6:2])[:40])


def test_arrays_that_overlap_on_a_gpu_are_not_taken_to_be_apart():
    def write_then_read(a, b, out):
        first = b[0]
        a[0] = 5
        out[0] = first + b[0]

    kernel = autotune(cuda.jit(write_then_read)).with_config(FOLDED)
    for start, expected in 2 * [(2, 2), (0, 6)]:
        memory = cuda.to_device(np.ones(6))
        kernel[1, 1](memory[:2], memory[start : start + 2], memory[4:])
        assert memory[4] == expected
        assert "noalias" in next(iter(kernel.inspect_llvm().values())).partition("define")[2]


@pytest.mark.sweep
def test_other_libraries_arrays_are_folded_by_their_own_sizes(framework):
    kernel, x = autotune(cuda.jit(weighted_kernel)).with_config(FOLDED), ramp(50) % 5
    for w in 2 * [ramp(3), ramp(4)]:
        kernel.forall(40)(*map(framework.array, (x, w)), out := np.zeros(40, "f4"))
        np.testing.assert_array_equal(out, np.correlate(x, w)[:40])


def test_threads_that_meet_at_a_barrier_see_each_others_stores():
    def exchange(a, out):
        t = cuda.threadIdx.x
        before = a[0]
        cuda.syncthreads()
        if t == 1:
            a[t - 1] = 7
        cuda.syncthreads()
        out[t] = before + a[0]

    kernel = autotune(cuda.jit(exchange)).with_config(FOLDED)
    kernel[1, 2](cuda.to_device(np.ones(1)), out := cuda.to_device(np.zeros(2)))
    assert out.copy_to_host().tolist() == [8, 8]
    header = next(iter(kernel.inspect_llvm().values())).partition("define")[2].partition("\n")[0]
    assert "noalias" not in header


def test_an_argument_may_be_a_global_array_or_lie_in_a_tuple():
    table = np.ones(200_000)  # Numba reaches so large an array by its address.

    def through_global(a):
        first = table[0]
        a[0] = 5
        return first + table[0]

    def through_tuple(a, others):
        first = others[0][0]
        a[0] = 9
        return first + others[0][0]

    kernel = autotune(njit(through_global)).with_config(FOLDED)
    assert kernel(table) == 6
    assert autotune(njit(through_tuple)).with_config(FOLDED)(table, (table,)) == 14


def test_an_argument_may_be_reached_through_its_address_in_an_integer():
    @intrinsic
    def pointer(typing, address):
        kind = types.CPointer(types.float64)
        return kind(address), lambda c, b, s, a: b.inttoptr(a[0], c.get_value_type(kind))

    def through_address(x, address):
        x[0] = 0
        carray(pointer(address), 1)[0] = 1
        return x[0]

    x = np.zeros(4)
    assert autotune(njit(through_address)).with_config(FOLDED)(x, x.ctypes.data) == 1


def test_code_for_a_new_size_sees_the_globals_that_the_first_call_saw():
    scope = {"SCALE": 1}
    kernel = autotune(njit(eval("lambda x: x.size * SCALE", scope)))
    assert kernel(np.ones(3)) == 3
    scope["SCALE"] = 2
    with no_warnings():
        assert kernel(np.ones(4)) == kernel.with_config(FOLDED)(np.ones(4)) == 4


def test_two_maps_of_one_file_are_not_taken_to_be_apart(tmp_path):
    def count(source, target):
        for i in range(source.size - 1):
            target[i + 1] = source[i] + 1

    target = np.memmap(tmp_path / "data", np.float64, "w+", shape=16)
    source = np.memmap(tmp_path / "data", np.float64, "r")
    autotune(njit(count)).with_config(FOLDED)(np.asarray(source), target)
    assert target.tolist() == list(range(16))


@pytest.mark.sweep
def test_a_folded_number_keeps_its_type_and_follows_the_call():
    kernel, x = always_folded(njit(scaled), fold=["n"]), ramp(4) / 3
    for n in (2, 3, 2, np.float32(0.1), 0.1, -0.0, 0.0, np.nan, np.nan):
        kernel(x, n, out := np.empty(4))
        assert (
            out.tobytes() == (x.astype(np.result_type(x, np.array(n))) * n).astype("f8").tobytes()
        )
    narrow = always_folded(njit("f8(i1, f4)")(lambda n, a: n + a), fold=["n", "a"])
    assert narrow(257, 0.1) == np.float32(1) + np.float32(0.1)


def test_a_binding_keeps_to_what_was_folded(folded_weighted):
    kernel = always_folded(njit(scaled), fold=["n"])
    x, n, out = ramp(4), np.float32(2), np.empty(4, "f4")
    with Binding((out, x, n), written=1) as binding:
        kernel(x, n, out)
    assert not binding.launch(0, None, (out, x, np.float32(3)))
    x, w, out = next(awkward_calls())
    with Binding((out, x, w), written=1) as binding:
        folded_weighted(x, w, out)
    assert binding.launch(0, None, (out, x, w)) and not binding.launch(0, None, (x[1:41], x, w))


def test_sizes_that_keep_changing_get_the_plain_form():
    function = njit(lambda n: 2 * n)
    kernel = autotune(fold=["n"])(function)
    with no_warnings():
        assert [kernel(n) for n in range(300)] == [*range(0, 600, 2)]
    assert kernel.best_config == Config(folded=False)
    assert len(records()) == MOST_FOLDINGS + 1 and len(kernel._memory.plans) < 100
    assert len(kernel._candidates[0].target._built) == MOST_FOLDINGS + 1
    for mode in ("strict", "tune"):  # Another process, which meets them in another order.
        again = autotune(fold=["n"])(function)
        with nbtune.settings(mode=mode):
            order = range(20, -1, -1) if mode == "strict" else range(20)
            assert all(again(n) == 2 * n for n in order)
        assert len(records()) == MOST_FOLDINGS + 1


@pytest.mark.sweep
def test_a_pinned_kernel_falls_back_too_also_while_calls_are_recorded():
    kernel = autotune(fold=["n"])(njit(lambda n: 2 * n)).with_config({})
    assert [kernel(n) for n in range(100)] == [*range(0, 200, 2)]
    with nbtune.record():
        assert [kernel(n) for n in range(200)] == [*range(0, 400, 2)]
    assert len(kernel._candidates[0].target._built) == MOST_FOLDINGS + 1


@pytest.mark.sweep
def test_one_line_leaves_unusual_functions_as_they_were():
    def each(x):
        for value in x.flat:
            yield 2 * value

    def starred(x, *rest):
        x[0] = len(rest)
        return x[0] + rest[0][0]

    x = np.ones(3)
    with no_warnings():
        assert list(autotune(njit(each))(x)) == [2] * 3
        assert autotune(njit(starred))(x, x, x) == 4
        assert autotune(jit(forceobj=True)(lambda x: x.size))(x) == 3
        assert autotune(njit(lambda x, s="ab", n=None: x.size + len(s)))(x) == 5
        assert autotune(njit(lambda x, z: x[()] + z.imag))(np.array(1.0), 2j) == 3


def test_the_folded_form_races_the_plain_one_and_what_is_folded_joins_the_key():
    kernel = autotune(space(REPEATS=[1]), fold=["x.shape[-1]", "w"])(
        njit(lambda x, w, REPEATS: x.shape[0] + x.shape[1] + w.size)
    )
    assert kernel(np.ones((5, 2)), np.ones(3)) == 10 and kernel(np.ones((6, 2)), np.ones(3)) == 11
    (record,) = records()
    key = {"fold(x.shape)": ["*", 2], "fold(w.shape)": [3], "fold(w.strides)": [8]}
    assert record.address.key == key
    assert sorted(result.config["folded"] for result in record.timed) == [False, True]


@pytest.mark.standin
def test_one_line_races_blocks_under_forall_and_runs_fewer_instructions():
    plain = cuda.jit(weighted_kernel)
    kernel = autotune(plain)
    x, w = cuda.to_device(ramp(263) / 7), cuda.to_device(ramp(8) / 3)
    outs = [cuda.to_device(np.full(256, np.nan, "f4")) for _ in range(2)]
    with no_warnings():
        kernel.forall(256)(x, w, outs[0])
        explanation = kernel.explain(x, w, outs[0])
        assert explanation.config == kernel.best_config and kernel.best_config["folded"]
        assert len({result.config["block"] for result in explanation.results}) == 5
        assert all(result.time_ms for result in explanation.results)
        kernel[8, 32](x, w, outs[0])
        assert kernel.best_config == FOLDED and len(kernel.explain(x, w, outs[0]).results) == 2
    counts = []
    for each, out in zip((kernel, plain), outs, strict=True):
        with standin.counters() as counters:
            each[8, 32](x, w, out)
        counts.append(counters.instructions)
    assert 3 * counts[0] < counts[1]
    assert outs[0].copy_to_host().tobytes() == outs[1].copy_to_host().tobytes()


def test_bare_forms_and_parameters_with_the_tuners_own_names():
    @cuda.jit
    def fill(out, block, folded, N: constexpr):
        if cuda.grid(1) < out.size:
            out[cuda.grid(1)] = block + folded + N

    out = cuda.to_device(np.zeros(3))
    kernel = autotune(key=["out"])(fill)
    kernel.forall(3)(out, 1, 2, 4)
    assert out.copy_to_host().tolist() == [7] * 3
    pickle.loads(pickle.dumps(kernel.with_config(kernel.best_config))).forall(3)(out, 2, 2, 4)
    assert out.copy_to_host().tolist() == [8] * 3


@pytest.mark.sweep
def test_a_parallel_loop_gets_the_sizes_too():
    @njit(parallel=True)
    def row_sums(x, w):
        (n, k), total = x.shape, 0.0
        m = len(w)
        for i in prange(n):
            for j in range(k):
                total += x[i, j]
            for j in range(m):
                total += w[j] * w.shape[0]
        return total

    kernel = autotune(row_sums).with_config(FOLDED)
    for k, m in ((3, 2), (4, 2), (3, 5)):
        assert kernel(np.ones((100, k)), np.ones(m)) == 100 * (k + m * m)


@pytest.mark.sweep
def test_helpers_keep_their_signatures_and_options_in_the_folded_form():
    SHIFT = 0
    narrow = njit("i1(i1)")(lambda n: n + SHIFT)
    ratio = njit(error_model="numpy")(lambda a, b: a / b)

    @njit
    def count(x):
        return 0 if x.size == 0 else 1 + count(x[1:])

    @njit
    def fresh(x):
        if x[0] < 0:
            raise ValueError("negative")
        return 2 * x

    function = njit(lambda x: (narrow(256 + x.size), ratio(x[0], 0), count(x), fresh(x).sum()))
    kernel = autotune([Config(SHIFT=1, folded=True)], fold=["x"])(function)
    assert [kernel(np.ones(n)) for n in (3, 4)] == [(4, np.inf, 3, 6), (5, np.inf, 4, 8)]
    with pytest.raises(ValueError, match="negative"):
        kernel(-np.ones(3))


def test_a_parameter_that_is_assigned_to_or_captured_is_folded_only_as_it_came():
    def function(x, n):
        x, n = x[1:], n + 1
        return x.size + (lambda: n + len(x))()

    assert always_folded(njit(function), fold=["x", "n"])(np.ones(4), 10) == 17


def test_a_set_folds_a_candidate_under_its_own_names():
    both = OperationSet("both", do_bench=lambda call: call(), check=False)
    both.candidate(lambda x: 100.0)
    both.candidate(njit(lambda y: float(y.size)), fold=["y"], configs=[FOLDED])
    assert [both(np.ones(n)) for n in (3, 4, 3)] == [3, 4, 3] and len(records()) == 2
    assert both.with_config(FOLDED)(np.ones(5)) == 5


def test_a_random_function_draws_as_if_it_had_run_once():
    seed, draw = njit(lambda: np.random.seed(1)), njit(lambda x: x.size + np.random.random())
    seed()
    expected = [draw(ramp(3)) for _ in range(2)]
    seed()
    with no_warnings():
        kernel = autotune(draw)
        assert [kernel(ramp(3)) for _ in range(2)] == expected


@pytest.mark.parametrize(
    ("fold", "argument", "message"),
    [
        (["y"], None, "fold has 'y', which is not a parameter"),
        (["x.size"], None, "it takes the name of an array or a number"),
        ([1], None, "fold must be a list of argument names"),
        (["x.shape[1]"], np.ones(3), r"but the shape of x is \(3,\)"),
        (["x.shape[0]"], 3, 'write "x" for a number'),
        (["x"], (1, 2), "annotate it with constexpr"),
    ],
)
def test_mistakes_in_fold_are_named(fold, argument, message):
    with pytest.raises((TypeError, ValueError), match=message):
        autotune(fold=fold)(njit(lambda x: x))(argument)


def test_folding_needs_compiled_code_and_a_typo_is_numbas_error():
    with pytest.raises(TypeError, match=r"fold= needs @cuda.jit or @njit"):
        autotune([{}], fold=["x"])(lambda x: x)
    with pytest.raises(Exception, match="lenght") as caught:
        autotune(njit(lambda x: x.lenght))(np.ones(3))
    assert not isinstance(caught.value, TuningError)


NO_COMPILING = "import nbtune._numba_cuda; nbtune._numba_cuda.compile_kernel = None"
PROGRAM = """
    import sys
    import numpy as np
    from numba import cuda
    import nbtune

    @nbtune.autotune
    @cuda.jit
    def sums(x, out):
        j, i = cuda.grid(2)
        if i < out.shape[0] and j < out.shape[1]:
            out[i, j] = 0
            for k in range(x.shape[2]):
                out[i, j] += x[i, j, k]

    def main():
        for depth in map(int, sys.argv[2:]):
            out = cuda.device_array((33, 34))
            sums.forall((34, 33))(cuda.to_device(np.ones((33, 34, depth))), out)
            assert (out.copy_to_host() == depth).all()

    if __name__ == "__main__" and sys.argv[1] == "workload":
        with nbtune.record() as workload:
            main()
        workload.save("workload.json")
        nbtune.tune(nbtune.Workload.load("workload.json"))
    elif __name__ == "__main__":
        with nbtune.settings(mode=sys.argv[1]):
            main()
        print(sums.best_config["folded"])
"""


@pytest.mark.sweep
@pytest.mark.standin
def test_workers_tune_what_a_later_process_finds_and_other_sizes_get_their_own_code(tmp_path):
    run(PROGRAM, "workload", 3, 4, folder=tmp_path, cwd=tmp_path)
    assert run(PROGRAM, "strict", 4, 3, folder=tmp_path)[0] == "True\n"
    assert run(PROGRAM, "cached", 3, 5, 6, folder=tmp_path)[0] == "True\n"


@pytest.mark.sweep
@pytest.mark.standin
def test_a_bundle_holds_all_the_code_of_a_folded_winner(tmp_path):
    run(PROGRAM, "tune", 3, folder=tmp_path)
    run("from nbtune._cli import main; main()", "bundle", bundle := tmp_path / "bundle")
    env = standin.environment() | {"NBTUNE_BUNDLE": str(bundle)}
    env["NBTUNE_CACHE_DIR"] = str(tmp_path / "empty")
    watched = PROGRAM.replace("import nbtune", NO_COMPILING)
    assert run(watched, "strict", 3, folder=tmp_path, env=env)[0] == "True\n"
