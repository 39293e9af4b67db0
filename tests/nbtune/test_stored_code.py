"""Code from disk is used only when all that went into it is unchanged."""

import types

import numpy as np
import pytest
from numba import cuda

from nbtune import autotune, current_settings
from tests.nbtune import edits
from tests.nbtune.helpers import run

EDIT = "import sys; from tests.nbtune import edits; edits.main(*sys.argv[1:])"


def test_a_few_edits_give_what_plain_numba_gives():
    wanted = "ufunc's signature", "lowering,", "address"
    assert run(EDIT, 1, *wanted)[0].splitlines()[0].endswith(" programs")


@pytest.mark.sweep
@pytest.mark.parametrize("half", [0, 1])
def test_every_edit_gives_what_plain_numba_gives(half):
    wanted = list(edits.chosen(0))[half::2]
    assert run(EDIT, 0, *wanted)[0] == f"{len(wanted)} programs\n"


HEAD = """
import functools, os, numpy as np
from numba import njit, vectorize
from numba.extending import intrinsic, overload, register_jitable
from nbtune import autotune
def tuned(): return autotune([{"A": 1}])(njit(lambda x, A: h(x)))
def plain(): return njit(lambda x: h(x))(1.0)
"""
HELPERS = {
    "jitted": "h = njit(lambda x: x * K)",
    "through another": "inner = njit(lambda x: x * K)\nh = njit(lambda x: inner(x))",
    "jitable": "h = register_jitable(lambda x: x * K)",
    "ufunc": "h = vectorize(lambda x: x * K)",
    "overload": "def h(x): pass\n@overload(h)\ndef _(x):\n    k = K\n    return lambda x: x * k",
    "intrinsic": "@intrinsic\ndef h(t, x):\n    k = K\n"
    "    return x(x), lambda c, b, s, a: c.get_constant(x, k)",
}


def notebook(source, **values):
    exec(HEAD + source, scope := {"__name__": "notebook", **values})
    return scope


def stored():
    return len(list(current_settings().cache_dir.glob("nbtune-code/*.bin")))


@pytest.mark.parametrize("helper", HELPERS)
@pytest.mark.parametrize("first", ["tuned()(1.0)", "plain()"])
def test_code_with_an_outdated_helper_is_not_kept(helper, first):
    scope = notebook(f"{HELPERS[helper]}\n{first}\nK = 3.0", K=2.0)
    before, kernel = stored(), scope["tuned"]()
    assert kernel(1.0) == scope["plain"]() == 2 and stored() == before
    assert "compiled again in each process" in str(kernel.explain(1.0))
    fresh = notebook(HELPERS[helper], K=3.0)["tuned"]()
    assert fresh(1.0) == 3 and fresh.explain(1.0).not_stored is None


def test_a_value_that_changed_and_changed_back_is_noticed():
    source = HELPERS["jitted"] + "\ntuned()(1)\nK = 3.0\nplain()\nK = 2.0"
    assert notebook(source, K=2.0)["tuned"]()(1.0) == 3
    assert notebook(HELPERS["jitted"], K=2.0)["tuned"]()(1.0) == 2


def test_a_helper_that_reads_nothing_variable_may_have_been_compiled_before():
    kernel = notebook("h = njit(lambda x: abs(np.sqrt(x)))\nplain()")["tuned"]()
    assert kernel(4.0) == 2 and kernel.explain(4.0).not_stored is None and stored() == 1


def test_explain_names_what_cannot_be_described():
    source = "def h(x): pass\n@overload(h)\ndef choose(x): return os.environ and (lambda x: x)"
    kernel = notebook(source)["tuned"]()
    assert kernel(1.0) == 1 and not stored()
    assert kernel.explain(1.0).not_stored.startswith("choose reads os.environ")


def test_configs_that_cannot_be_described_do_not_share_code():
    source = "h = njit(lambda module: module.K)\nbody = njit(lambda A: h(settings) * A)"
    settings = types.ModuleType("settings")
    settings.K = 2
    body = autotune([{"A": 1}, {"A": 2}], check=False)(notebook(source, settings=settings)["body"])
    assert [choice.launch() for choice in body.choices()] == [2, 4] and not stored()


CUDA = """
from numba import cuda, types
from numba.cuda.cudadecl import registry
from numba.cuda.cudaimpl import lower
from numba.cuda.typing.templates import ConcreteTemplate
def h(x): pass
class Typing(ConcreteTemplate):
    key, cases = h, [types.float64(types.float64)]
registry.register_global(h, types.Function(Typing))
lower(h, types.float64)(lambda c, b, s, a: c.get_constant(types.float64, opts["k"]))
device = cuda.jit(device=True)(lambda x: h(x))
@autotune([{"block": 1}], grid=1)
@cuda.jit
def kernel(x):
    x[0] = device(x[0])
"""


def test_extensions_of_numba_cuda_count():
    counts = []
    for value in (2, 3, 2):
        kernel = notebook(CUDA, opts={"k": value})["kernel"]
        kernel(x := cuda.to_device(np.zeros(1)))
        assert x[0] == value and kernel.explain(x).not_stored is None
        counts.append(stored())
    assert counts[0] + 1 == counts[1] == counts[2]


RECURSIVE = """
    import sys, nbtune
    from numba import njit
    class Mine(Exception): pass

    def make(factor):
        @njit
        def power(n):
            if n < 2:
                return factor
            return power(n - 1) * power(n - 2)
        return nbtune.specialize(njit(lambda n: power(n)))

    @nbtune.specialize
    @njit
    def fail(n):
        raise Mine()

    print([make(int(factor))(3) for factor in sys.argv[1:]])
    try:
        fail(1)
    except Mine:
        pass
"""


def test_code_from_two_processes_keeps_its_own_helpers_and_raises_todays_classes():
    outputs = [run(RECURSIVE, *factors)[0] for factors in ([2], [3], [2, 3, 4])]
    assert outputs == ["[8]\n", "[27]\n", "[8, 27, 64]\n"]
