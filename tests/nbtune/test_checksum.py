"""Which edits tune again, and how much."""

import sys
import types

import numpy as np
import pytest
from numba import cuda

import nbtune
from nbtune import TuningError, autotune, bucket, space
from tests import standin
from tests.nbtune.helpers import costed, make_saxpy, ramp, records, run, saxpy_grid

LIBRARY = """
from numba import njit
OFFSET = 1
@njit
def inner(v):
    return v + OFFSET
@njit
def outer(v):
    return inner(v)
"""
SOURCE = """
import numpy as np, library
from numba import njit
from nbtune import autotune, space
SCALE, TABLE = 2, np.arange(3)
def make(width):
    @autotune(space(A=[1, 2]), key=["x"])
    @njit(fastmath=False)
    def kernel(x, A):
        return library.outer(x) * SCALE + TABLE[1] + width
    return kernel
kernel = make(4)
"""


def loaded(monkeypatch, old="", new="", path="kernel.py"):
    assert old in LIBRARY + SOURCE
    for name, text in (("library", LIBRARY), ("user", SOURCE)):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(compile(text.replace(old, new), path, "exec"), vars(module))
    return module.kernel


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [
        ("* SCALE", "* -SCALE", -3),
        ("v + OFFSET", "v - OFFSET", 9),
        ("OFFSET = 1", "OFFSET = 2", 15),
        ("TABLE = 2,", "TABLE = 3,", 17),
        ("arange(3)", "arange(1, 4)", 14),
        ("make(4)", "make(8)", 17),
        ("fastmath=False", "fastmath=True", 13),
    ],
)
def test_what_decides_the_result_tunes_and_compiles_again(monkeypatch, old, new, result):
    assert loaded(monkeypatch)(3) == 13
    edited = loaded(monkeypatch, old, new)
    assert edited.explain(3).reason.startswith("changed source")
    assert edited(3) == result and len(records()) == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def make", "\n\n# A comment.\ndef make"),
        ("(x, A):", '(x, A):\n        """Words."""  # More words.\n'),
        ("inner(v)\n", "inner(\n        v\n    )\n"),
        ('space(A=[1, 2]), key=["x"]', 'configs=[{"A": 2}, {"A": 1}], key="x", nbytes=len'),
    ],
)
def test_what_does_not_is_ignored(monkeypatch, old, new):
    loaded(monkeypatch)(3)
    assert (
        loaded(monkeypatch, old, new, path="/elsewhere/other.py").explain(3).source == "the cache"
    )


def test_the_compilers_version_counts(monkeypatch):
    loaded(monkeypatch)(3)
    monkeypatch.setattr("numba.__version__", "99.0")
    assert loaded(monkeypatch).explain(3).config is None


def test_a_cuda_kernels_device_functions_and_options_count():
    def checksum(step, **options):
        helper = cuda.jit(device=True)(lambda v: v + step)

        @autotune([{"block": 1}], grid=1)
        @cuda.jit(**options)
        def kernel(x):
            x[0] = helper(x[0])

        return kernel.explain(ramp()).checksum

    assert checksum(4) == checksum(4)
    assert (
        len({checksum(4), checksum(8), checksum(4, fastmath=True), checksum(4, max_registers=32)})
        == 4
    )


def test_adding_a_config_times_only_it_and_the_leader():
    log, x = [], np.zeros(1)
    costed([3, 2, 4])(x)
    assert costed([3, 2, 4, 2.5], log=log)(x) == 2 and sorted(log) == [2, 2, 2.5]
    assert costed([1, 3, 2, 4, 2.5])(x) == 1
    assert [r.relative for r in records()[0].results] == pytest.approx([1, 2, 2.5, 3, 4])


def test_removing_the_winner_picks_the_runner_up():
    log, x = [], np.zeros(1)
    costed([3, 1, 2])(x)
    assert costed([3, 2], log=log)(x) == 2 and records()[0].winner.config == {"COST": 2}
    assert costed([3, 1, 2], log=log)(x) == 1 and log == [2, 1]


def test_an_illegal_winner_gives_way_and_an_untried_config_is_raced_when_none_is_left():
    log = []
    options = {"key": [bucket("x")], "when": lambda meta: meta["x"].size % meta["COST"] == 0}
    kernel = costed([2, 3, 5, 7], log=log, **options)
    assert [kernel(np.zeros(n)) for n in (18, 27, 20)] == [2, 3, 2] and len(log) == 2 + 3
    assert [kernel(np.zeros(n)) for n in (25, 30, 25)] == [5, 2, 5] and len(records()) == 1
    with pytest.raises(TuningError, match="COST=7: not legal"):
        kernel(np.zeros(29))


def test_loosening_when_lets_a_config_in():
    assert costed([1, 2], when=lambda meta: meta["COST"] > 1)(np.zeros(1)) == 2
    assert costed([1, 2], when=lambda meta: meta["COST"] > 0)(np.zeros(1)) == 1


def test_a_winner_that_the_device_refuses_gives_way():
    configs = space(ITEMS=[4, 1], block=[64])
    shared = lambda meta: meta["n"] % 2 * (meta["ITEMS"] - 1) << 20  # noqa: E731
    ranked = iter([1, 2])
    saxpy = make_saxpy(
        configs,
        [bucket("n")],
        grid=saxpy_grid,
        sharedmem=shared,
        do_bench=lambda call: next(ranked),
    )
    x, y = cuda.to_device(ramp()), cuda.to_device(ramp())
    saxpy(1.0, x, y, 300)
    saxpy(1.0, x, y, 299)
    assert saxpy.best_config["ITEMS"] == 1 and (y[298], y[299]) == (3 * 299, 2 * 300)


def test_explain_says_where_a_winner_comes_from_and_launches_nothing():
    log, x = [], np.zeros(3)
    kernel = costed([2, 1, 9], log=log, when=lambda meta: meta["COST"] < 9)
    assert kernel.explain(x).reason.startswith("new key") and not log and not records()
    kernel(x)
    found = kernel.explain(x)
    assert (found.key, found.config, found.reason) == ({"x": [3]}, {"COST": 1}, None)
    assert found.source.startswith("memory") and x[0] == 1
    assert [(r.time_ms, r.stage) for r in found.results] == [(1, None), (2, None), (None, "when")]
    assert "COST=2 2 ms" in " ".join(str(found).split()) and "<td" in found._repr_html_()
    assert kernel.explain(np.zeros(4)).reason == (
        "new key: against the one key tuned on this device, the shape of x is (4), not (3)"
    )


def test_names_stay_text_in_tables():
    kernel = autotune([{"A": "<b>\x1b[31m[red]"}])(lambda A: None)
    kernel()
    assert r"<b>\x1b[31m[red]" in str(kernel.explain())
    assert "<b>" not in kernel.explain()._repr_html_()


@pytest.mark.standin
def test_two_models_of_gpu_each_get_their_own_winner():
    source = """
        import numpy as np
        from numba import cuda
        from tests.nbtune.helpers import make_saxpy, records, saxpy_grid
        configs = [dict(ITEMS=1, block=32, sharedmem=size) for size in (100_000, 0)]
        saxpy = make_saxpy(configs, grid=saxpy_grid)
        for number in (0, 1, 0, 1):
            with cuda.gpus[number]:
                x = cuda.to_device(np.ones(9))
                print(saxpy.explain(1.0, x, x, 9).reason)
                saxpy(1.0, x, x, 9)
                assert x[0] == 2
        print(sorted((r.address.device, len(r.timed)) for r in records()))
    """
    out = run(source, env=standin.environment(devices="H100,T4"))[0].splitlines()
    assert out[1:4] == ["other device: this key was tuned on Stand-in H100 (sm_90)", "None", "None"]
    assert out[4] == "[('Stand-in H100 (sm_90)', 2), ('Stand-in Tesla T4 (sm_75)', 1)]"


def test_a_key_that_keeps_changing_warns_once():
    kernel = costed([1])
    with pytest.warns(nbtune.KeyGrowthWarning, match=r'bucket\("x"\)') as caught:
        for size in range(45):
            kernel(np.zeros(size))
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_launchers_table_of_kernels_counts_and_its_logs_do_not():
    def checksum(step, calls):
        TABLE, CALLS = {1: lambda x: x + step}, [1] * calls
        return autotune([{"A": 1}])(lambda x, A: (TABLE[A](x), CALLS)).explain(1).checksum

    assert checksum(1, 0) == checksum(1, 5) != checksum(2, 0)


def test_failures_are_tried_again_once_their_cause_is_mended():
    def limited(limit):
        return costed([1, 2], when=lambda meta: meta["COST"] >= limit)(np.zeros(1))

    assert [limited(2), limited(1)] == [2, 1]
    configs, x = space(ITEMS=[1], block=[32, 128]), cuda.to_device(ramp(200))
    with pytest.warns(nbtune.CheckWarning, match="A grid of 2 may not suit"):
        make_saxpy(configs)[2](1.0, x, x, 200)
    (mended := make_saxpy(configs))[saxpy_grid](1.0, x, x, 200)
    assert all(result.time_ms for result in mended[saxpy_grid].explain(1.0, x, x, 200).results)
