"""What can be decorated, how it is launched, and what a key is made of."""

import dataclasses
import functools
import inspect
import logging
import pickle
import warnings

import numba
import numpy as np
import pytest
from numba import cuda, njit

import nbtune
from nbtune import Config, TuningError, autotune, bucket, constexpr, heuristics, space
from nbtune._store.store import save_record
from tests import standin
from tests.nbtune.helpers import costed, errors_of, make_saxpy, ramp, records, run, saxpy_grid

at_top_level = costed([2, 1])


def plain(x, n, A, B=2):
    return A * B


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": ["m"]}, "key has 'm'.*valid names are: x, n, B"),
        ({"key": [bucket("N")]}, "key has 'N'.*did you mean 'n'"),
        ({"key": ["A"]}, "the configs of plain choose"),
        ({"key": [3]}, "key must be a list of argument names"),
        ({"configs": [{"C": 1}]}, "a config has 'C'.*x, n, A, B"),
        ({"configs": [{"A": 1, "num_warps": 4}]}, "Triton's: use block="),
        ({"configs": [{"A": 1, "block": 4}]}, "not a @cuda.jit kernel"),
        ({"configs": []}, "no configs"),
        ({"configs": space(A=[1], where=lambda c: False)}, "`where` rejects every config"),
        ({"configs": [{"A": 1}, Config(A=1)]}, r"duplicate: Config\(A=1\)"),
        ({"configs": [{"A": 1}, {"B": 1}]}, "lacks 'A'"),
        ({"configs": Config(A=1)}, "a list of configs"),
        ({"outputs": ["y"]}, "outputs has 'y'"),
        ({"reset_to_zero": ["y"]}, "reset_to_zero has 'y'"),
        ({"heuristics": {"A": len}}, "both a config and heuristics"),
        ({"when": True}, "when must be a function"),
        ({"check": len}, "a function is a reference="),
        ({"rtol": -1}, "rtol must be a number"),
        ({"max_trials": 0}, "max_trials must be an integer"),
        ({"strategy": "best"}, "strategy"),
        ({"prune_configs_by": {"topk": 1}}, "did you mean 'top_k'"),
        ({"refrence": len}, "did you mean 'reference'"),
    ],
)
def test_mistakes_are_reported_when_decorating(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        autotune(**{"configs": [Config(A=1)], "key": ["n"]} | options)(plain)


def test_misplaced_decorators_are_reported():
    with pytest.raises(TypeError, match="autotune needs configs"):
        autotune(plain)
    with pytest.raises(TypeError, match="tuned already"):
        autotune([{}])(costed([1]))
    with pytest.raises(TypeError, match="device function"):
        autotune([{"A": 1}])(cuda.jit(device=True)(plain))


def test_decorating_opens_nothing(cache_dir):
    make_saxpy()
    assert not cache_dir.exists()


def test_a_caller_who_passes_a_config_value_is_told_to_leave_it_out():
    kernel = costed([1])
    for call in (lambda: kernel(ramp(), 1), lambda: kernel(ramp(), COST=1)):
        with pytest.raises(TypeError, match="leave out COST"):
            call()
    with pytest.raises(TypeError, match=r"add_one.*missing.*'x'"):
        kernel()
    with pytest.raises(TypeError, match="takes no grid"):
        kernel[4]


def test_every_launch_form_runs_once():
    saxpy, stream, x = make_saxpy(space(ITEMS=[1], block=[64, 128])), cuda.stream(), ramp()
    with_grid, unblocked = make_saxpy(grid=saxpy_grid), make_saxpy(space(ITEMS=[1, 2]))
    forms = [
        with_grid,
        with_grid[saxpy_grid],
        saxpy[5],
        saxpy[(5,),],
        saxpy[saxpy_grid],
        unblocked[5, 64],
        saxpy[5, lambda meta: meta["block"]],
        saxpy[saxpy_grid, None, stream],
        unblocked[5, 64, stream, 16],
        saxpy.forall(300),
        saxpy.forall(300, stream=stream),
    ]
    for launch in forms:
        dx, dy = cuda.to_device(x), cuda.to_device(x)
        launch(2.0, dx, dy, 300)
        launch(n=300, y=dy, a=2.0, x=dx)
        cuda.synchronize()
        np.testing.assert_array_equal(dy.copy_to_host(), 5 * x)


def test_a_launch_says_what_it_lacks():
    x = cuda.to_device(ramp())
    with pytest.raises(TypeError, match="no grid: pass grid="):
        make_saxpy()(1.0, x, x, 300)
    with pytest.raises(TypeError, match="no block size"):
        make_saxpy([{"ITEMS": 1}])[5](1.0, x, x, 300)
    with pytest.raises(ValueError, match=r"use nbtune\.cdiv"):
        make_saxpy()[lambda meta: 300 / 64](1.0, x, x, 300)


def test_a_grid_that_python_reads_as_grid_and_block_is_pointed_out():
    x = cuda.to_device(ramp())
    with pytest.raises(ValueError, match=r"write saxpy\[\(3, 4\),\]"):
        make_saxpy([{"ITEMS": 1, "block": (8, 8)}])[3, 4](1.0, x, x, 300)
    with pytest.warns(nbtune.TuningWarning, match="block of 100 instead of its own"):
        make_saxpy([{"ITEMS": 1, "block": 64}])[3, 100](1.0, x, x, 300)


@pytest.mark.parametrize("block", [64, (64, 1)])
def test_a_launch_line_that_keeps_its_old_block_is_pointed_out(block):
    x, y = cuda.to_device(ramp()), cuda.to_device(ramp())
    with warnings.catch_warnings(action="error", category=nbtune.TuningWarning):
        make_saxpy(space(ITEMS=[1, 2], block=[64]))[5, block](1.0, x, y, 300)
    with pytest.warns(nbtune.TuningWarning, match=r"instead of its own.*saxpy\.forall"):
        make_saxpy(space(ITEMS=[1], block=[32, 128]))[5, block](1.0, x, y, 300)
    np.testing.assert_array_equal(y.copy_to_host(), 3 * ramp())


def doubling(configs, **options):
    """Right only where T is the size of the block."""

    @autotune(configs, **options)
    @cuda.jit
    def double(x, out, T):
        for i in range(cuda.threadIdx.x, x.size, T):
            out[i] += 2 * x[i]

    return double


SIZES = (64, 128, 32)
TIED = [
    {"configs": [Config(T=t, block=t) for t in SIZES]},
    {"configs": space(T=SIZES, block=SIZES, where=lambda c: c["T"] == c["block"])},
    {"configs": space(T=SIZES), "block": lambda meta: meta["T"]},
    {"configs": space(T=SIZES), "heuristics": {"block": lambda meta: meta["T"]}},
]


@pytest.mark.parametrize(
    ("mode", "tie"), [("tune", 0), ("off", 1), ("cached", 2), ("online", 3), ("tune", 2)]
)
def test_only_the_configs_that_have_the_callers_block_run(mode, tie):
    kernel, x, out = doubling(**TIED[tie]), cuda.to_device(ramp(64)), cuda.to_device(ramp(64))
    with nbtune.settings(mode=mode):
        with pytest.warns(nbtune.TuningWarning, match="Only the configs .* block of 32"):
            kernel[1, 32](x, out)
        np.testing.assert_array_equal(out.copy_to_host(), 3 * ramp(64))
        assert [choice.config["T"] for choice in kernel[1, 32].choices(x, out)] == [32]
        for launch in (kernel[1, 48], kernel.forall(48, 48)):
            with pytest.raises(ValueError, match="no config of double has a block of 48"):
                launch(x, out)


@pytest.mark.filterwarnings("ignore::nbtune.TuningWarning")
@pytest.mark.parametrize("mode", ["tune", "cached"])
def test_a_stored_winner_that_ran_with_another_block_is_not_believed(mode):
    x, out = cuda.to_device(ramp(64)), cuda.to_device(np.zeros(64, "f4"))
    doubling(**TIED[0])[1, 32](x, out)
    [record] = records()
    wrong = dataclasses.replace(record.winner, config={"T": 64, "block": 64})
    record = record.with_results([wrong, record.winner.failed("check", "outvoted")])
    save_record(nbtune.current_settings(), record)
    with nbtune.settings(mode=mode):
        doubling(**TIED[0])[1, 32](x, out)
    np.testing.assert_array_equal(out.copy_to_host(), 4 * ramp(64))


def test_configs_that_would_reach_nothing_are_refused():
    def first(v, out):
        out[0] = v[0]

    def same(v):
        return v

    layout = ["void(float32[:], float32[:])"], "(n)->()"
    functions = [
        numba.guvectorize(*layout, target="cuda")(first),
        numba.vectorize(["float32(float32)"], target="cuda")(same),
        numba.guvectorize(layout[1])(first),
        numba.vectorize(lambda v: v),
        numba.stencil(lambda v: v[0]),
        cuda.reduce(lambda a, b: a + b),
    ]
    for function in [*functions, functools.partial(functions[0])]:
        for name in ("block", "TILE"):
            with pytest.raises(ValueError, match=f"a config has '{name}'"):
                autotune(space(**{name: [32, 64]}))(function)


@pytest.mark.parametrize("configs", [space(ITEMS=[1, 2], block=[64]), space(ITEMS=[1, 2])])
def test_explain_needs_no_grid(configs):
    saxpy, x = make_saxpy(configs), cuda.to_device(ramp())
    saxpy.forall(300)(1.0, x, x, 300)
    assert saxpy.explain(1.0, x, x, 300).config == saxpy.best_config


def test_slips_in_a_ported_kernel_get_their_fix():
    x = cuda.to_device(ramp())
    with pytest.raises(AttributeError, match=r'write meta\["block"\]'):
        make_saxpy(grid=lambda meta: 300 // meta.block)(1.0, x, x, 300)
    with pytest.raises(ValueError, match="add TILE to its parameters"):
        autotune(space(TILE=[8]))(lambda x: x[TILE])  # noqa: F821


def test_an_empty_grid_launches_and_stores_nothing():
    x = cuda.to_device(ramp())
    make_saxpy(grid=saxpy_grid)(1.0, x, x, 0)
    np.testing.assert_array_equal(x.copy_to_host(), ramp())
    assert not records()


def test_the_winner_is_launched_from_memory_and_then_from_disk():
    log, x = [], np.zeros(4)
    kernel = costed([3, 1, 2], log=log)
    assert kernel.best_config is None and kernel.configs == [Config(COST=c) for c in (3, 1, 2)]
    assert kernel(x) == 1 and kernel.best_config == {"COST": 1}
    assert sorted(log) == [1, 1, 2, 3]
    log.clear()
    assert kernel(x) == 1 and costed([3, 1, 2], log=log)(x) == 1
    assert log == [1, 1] and (x == 3).all()
    [record] = records()
    assert [(r.config["COST"], r.time_ms) for r in record.results] == [(1, 1), (2, 2), (3, 3)]


def test_a_warm_call_touches_no_file(monkeypatch):
    kernel, x = costed([2, 1]), np.zeros(4)
    kernel(x)
    for name in ("builtins.open", "os.open", "os.stat", "sqlite3.connect"):
        monkeypatch.setattr(name, None)
    result = kernel(x)
    monkeypatch.undo()
    assert result == 1


def test_what_counts_in_a_key():
    @autotune([{"A": 1}], key=["x", bucket("n"), lambda meta: meta["m"] % 2])
    def kernel(x, y, n, m, free, A): ...

    four = ramp(4)

    def is_new(x=four, y=four, n=100, m=0, free=0):
        before = len(records())
        kernel(x, y, n, m, free)
        return len(records()) > before

    square = np.zeros((2, 2), "f4")
    assert is_new()
    assert not any([is_new(), is_new(y=ramp(9)), is_new(n=128), is_new(m=2), is_new(free=7)])
    assert all([is_new(x=ramp(5)), is_new(n=129), is_new(m=1), is_new(free=0.5)])
    assert all(
        [is_new(y=ramp(4, "f8")), is_new(y=square), is_new(y=square.T), is_new(y=ramp()[::2])]
    )
    assert is_new(y=cuda.to_device(ramp(4)))


def test_a_key_that_cannot_be_hashed_is_named():
    with pytest.raises(TypeError, match="key's x is a set"):
        costed([1])(set())


def test_constexpr_arguments_compile_and_tune_apart():
    @autotune(space(A=[1]))
    @njit
    def scaled(S: constexpr, x, A):
        return S * x * A, np.signbit(S)

    assert [scaled(s, 3)[0] for s in (2, 2.5, 2, True)] == [6, 7.5, 6, 3]
    assert [scaled(s, 3)[1] for s in (0.0, -0.0)] == [False, True]
    assert type(scaled(2.0, 3)[0]) is float and len(records()) == 6


def test_heuristics_fill_constants_at_every_call():
    def tail(x, EVEN, A):
        return A if EVEN else -A

    rule = {"EVEN": lambda meta: meta["x"].size % meta["A"] == 0}
    forms = [
        autotune([{"A": 2}], heuristics=rule)(njit(tail)),
        autotune([{"A": 2}])(heuristics(rule)(njit(tail))),
        heuristics(rule)(autotune([{"A": 2}])(tail)),
    ]
    for kernel in forms:
        assert [kernel(ramp(n)) for n in (4, 5, 6)] == [2, -2, 2]


def test_warm_calls_of_many_types_never_reach_each_others_code():
    def weigh(x, n, SCALE):
        return x.ravel()[1] * SCALE, n * 0.5

    tuned = autotune(space(SCALE=[3]), key=[])(njit(weigh))
    x = np.arange(12.0)
    arrays = [x, x[::2], x.reshape(3, 4).T, x.view("i8"), x.astype("f4"), np.broadcast_to(x, 12)]
    calls = [(array, 7) for array in arrays]
    calls += [(x, n) for n in (2**63 + 2, -7, 7.5, True, np.uint8(7))]
    for arguments in calls * 2:
        assert tuned(*arguments) == weigh(*arguments, 3)


def test_specialize_folds_without_a_race():
    @nbtune.specialize
    @cuda.jit
    def fill(out, N: constexpr):
        out[0] = cuda.local.array(N * 2, numba.int32).size

    out = cuda.device_array(1, "i4")
    fill[1, 1](out, N=3)
    assert out[0] == 6 and not records()


def test_launchers_take_any_signature():
    @autotune([{"A": 1, "block": 8}], key=["x"])
    def launcher(x, /, y=2, *rest, scale=1, A, **named):
        return x, y, rest, scale, A, named

    assert launcher(1) == (1, 2, (), 1, 1, {"block": 8})
    assert launcher(1, 3, 4, scale=5, z=6) == (1, 3, (4,), 5, 1, {"block": 8, "z": 6})

    class Layer:
        @autotune([{"A": 1}, {"A": 2, "B": 3}], do_bench=lambda call: 1 / call()[1], check=False)
        def forward(self, A, B=7):
            return self, A * B

    layer = Layer()
    assert layer.forward() == (layer, 7)


def test_an_integer_past_63_bits_stays_unsigned():
    @autotune([{"block": 1}], grid=1)
    @cuda.jit
    def halve(out, seed):
        out[0] = seed / 2

    out = cuda.device_array(1)
    halve(out, 2)
    halve(out, 2**63)
    assert out[0] == 2.0**62


def test_jit_options_are_kept():
    @autotune([{"A": 5}])
    @njit(boundscheck=True)
    def checked(x, A):
        return x[A]

    @autotune([{"A": 0}])
    @njit("float32(float32, int64)", error_model="numpy")
    def divided(x, A):
        return x / A

    with pytest.raises(IndexError):
        checked(ramp(3))
    assert divided(1) == np.inf


def test_refused_configs_are_recorded_and_skipped():
    configs = [{"N": 8, "block": 2048}, {"N": 1 << 20, "block": 32}, {"N": 8, "block": 32}]
    configs.append({"N": 8, "block": 32, "sharedmem": 1 << 30})

    @autotune(configs, grid=1)
    @cuda.jit
    def staged(out, N):
        tile = cuda.shared.array(N, numba.float32)
        if cuda.threadIdx.x == 0:
            tile[out.size] = 1
        cuda.syncthreads()
        out[0] = tile[1]

    out = cuda.device_array(1, "f4")
    staged(out)
    [record] = records()
    assert out[0] == 1 and staged.best_config == configs[2]
    assert list(errors_of(record).values()) == ["refused"] * 3
    assert record.winner.resources["registers"] > 0
    with pytest.raises(TuningError, match=r"(?s)block=2048: .*limit.*N=1048576 block=32: .*shared"):
        autotune(configs[:2], grid=1, name="none")(staged.__wrapped__)(out)


def test_a_launcher_whose_own_launch_is_refused_is_skipped():
    @cuda.jit
    def bump(x):
        if cuda.grid(1) == 0:
            x[0] += 1

    @autotune(space(block=[4096, 32]))
    def launcher(x, block):
        bump[1, block](x)

    x = cuda.to_device(np.zeros(1))
    launcher(x)
    assert x[0] == 1 and errors_of(records()[0]) == {"block=4096": "refused"}


@pytest.mark.parametrize("jit", [njit, cuda.jit])
def test_a_typo_reaches_the_caller_as_numbas_error_with_its_line(jit):
    def typo(x, A):
        x[0] = x.lenght + A

    kernel = autotune(space(A=[1, 2]), **{} if jit is njit else {"grid": 1, "block": 1})(jit(typo))
    line = typo.__code__.co_firstlineno + 1
    with pytest.raises(Exception, match=rf"(?s)lenght.*test_decorator.py\D+{line}") as caught:
        kernel(ramp())
    assert type(caught.value).__name__ == "TypingError" and not records()


def test_name_docstring_and_signature_are_kept():
    saxpy = make_saxpy()
    assert (saxpy.__name__, saxpy.__doc__) == ("saxpy", "Adds a times x to y.")
    assert str(inspect.signature(saxpy)) == "(a, x, y, n)"


def test_kernels_pickle_by_name_or_by_value():
    assert pickle.loads(pickle.dumps(at_top_level)) is at_top_level
    saxpy, y = make_saxpy(grid=saxpy_grid), ramp()
    saxpy(1.0, ramp(), y, 300)
    with nbtune.settings(mode="strict"):
        pickle.loads(pickle.dumps(saxpy))(1.0, ramp(), y, 300)
    np.testing.assert_array_equal(y, 3 * ramp())


def test_a_scripts_kernel_works_in_a_spawned_process(tmp_path):
    source = """
        import multiprocessing, numpy as np, nbtune, numba
        @nbtune.autotune(nbtune.space(A=[1, 2]), key=["x"])
        @numba.njit
        def total(x, A):
            return x.sum()
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(total, [np.ones(3)]))
            with nbtune.settings(mode="strict"):
                print(total(np.ones(3)))
    """
    assert run(source, folder=tmp_path)[0] == "[3.0]\n3.0\n"


def test_a_shortcut_follows_settings_and_clear():
    log, x = [], np.zeros(1)
    fast = costed([2, 1], log=log).shortcut()
    assert [fast(x), fast(x)] == [1, 1]
    with nbtune.settings(mode="off"):
        assert [fast(x), fast(x)] == [2, 2]
    with nbtune.record() as workload:
        fast(x), fast(x)
    assert fast(x) == 1 and workload.tasks[0].weight == 2
    nbtune.clear()
    log.clear()
    assert fast(x) == 1 and len(log) == 3 and x[0] == 8


def test_a_race_is_logged_and_verbose_prints_its_table(caplog, capsys):
    with caplog.at_level(logging.INFO, "nbtune"):
        costed([2, 1])(ramp(3))
    assert "COST=1 won of 2 timed" in caplog.text and capsys.readouterr() == ("", "")
    with nbtune.settings(verbose=True):
        costed([2, 1], flops=lambda meta: 8e6, nbytes=lambda meta: 4e6)(ramp(4))
    assert "COST=1 1 ms 8 4 winner, 1.50x" in " ".join(capsys.readouterr().err.split())


def test_importing_nbtune_imports_nothing_heavy():
    out, _ = run("import sys, nbtune; print(*sys.modules)")
    assert not {"numba", "numpy", "rich", "diskcache", "dask"} & set(out.split())
    assert all(hasattr(nbtune, name) for name in nbtune.__all__)


def test_kernels_tune_under_numbas_simulator():
    source = """
        import numpy as np
        from numba import cuda
        from tests.nbtune.helpers import make_saxpy, records, saxpy_grid
        configs = [dict(ITEMS=i, block=b) for i, b in ((1, 4), (2, 4), (1, 2048))]
        saxpy = make_saxpy(configs, grid=saxpy_grid)
        x, y, z = np.ones(6), np.zeros(6), cuda.to_device(np.zeros(6))
        saxpy(2.0, x, y, 5)
        saxpy(2.0, cuda.to_device(x), z, 6)
        print(y, z.copy_to_host(), {r.address.device for r in records()})
    """
    out, _ = run(source, env=standin.environment(gpu=False) | {"NUMBA_ENABLE_CUDASIM": "1"})
    assert out == "[2. 2. 2. 2. 2. 0.] [2. 2. 2. 2. 2. 2.] {'CUDA simulator'}\n"


def test_a_new_process_neither_races_nor_compiles():
    source = """
        import sys, numpy as np, nbtune
        from numba import cuda, njit
        from numba.core import compiler
        from numba.cuda import dispatcher
        from tests.nbtune.helpers import make_saxpy, saxpy_grid
        @nbtune.autotune(nbtune.space(A=[1, 2]))
        @njit
        def total(x, A):
            return x.sum() + A * 0
        if sys.argv[1] == "strict":
            compiler.compile_extra = dispatcher._Kernel.__init__ = None
        y = cuda.to_device(np.zeros(9))
        with nbtune.settings(mode=sys.argv[1]):
            make_saxpy(grid=saxpy_grid)(2.0, cuda.to_device(np.ones(9)), y, 9)
            print(total(y.copy_to_host()))
    """
    assert run(source, "tune")[0] == run(source, "strict")[0] == "18.0\n"


def test_arguments_may_be_named_like_launch_options():
    @autotune(space(A=[1]), when=lambda meta: meta["block"] == 2)
    @cuda.jit
    def divide(out, block, max_registers, A):
        out[cuda.grid(1)] = cuda.grid(1) // block + max_registers

    divide[1, 4](out := cuda.device_array(4, "i8"), 2, -1)
    assert out.copy_to_host().tolist() == [-1, -1, 0, 0]


def test_the_decorators_block_is_in_meta_and_guards_against_a_misread_grid():
    x, configs = cuda.to_device(ramp()), [{"ITEMS": 1}]
    make_saxpy(configs, block=64, grid=saxpy_grid, when=lambda meta: meta["block"])(1.0, x, x, 300)
    with pytest.raises(ValueError, match="grid of two dimensions"):
        make_saxpy(configs, block=lambda meta: (4, 4))[np.int64(4), 4](1.0, x, x, 300)
    with pytest.raises(KeyError) as caught:
        make_saxpy(grid=lambda meta: meta["N"])(1.0, x, x, 9)
    assert "meta has: a, x, y, n" in caught.value.__notes__[-1] and x[0] == 2
