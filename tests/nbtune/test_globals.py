"""Config values for globals and captured variables, in a kernel and in all that it calls."""

import functools
import operator
import sys
import textwrap
import types
from importlib.util import find_spec

import numpy as np
import pytest
from numba import cfunc, cuda, float32, njit, vectorize
from numba.experimental import jitclass
from numba.extending import overload, register_jitable

from nbtune import Config, TuningWarning, autotune, constexpr, space
from tests import standin

from .helpers import no_warnings, ramp, run

TPB = 32
SCALE = 1


@cuda.jit("float32(float32[::1])", device=True)
def block_sum(s):
    total = float32(0)
    for i in range(TPB):
        total += s[i]
    return total


@cuda.jit(device=True)
def staged_sum(x):
    s, t = cuda.shared.array(TPB, float32), cuda.threadIdx.x
    s[t] = x[t] if t < x.size else 0
    cuda.syncthreads()
    return block_sum(s)


def total(x, out):
    value = staged_sum(x)
    if cuda.threadIdx.x == TPB - 1:
        out[0] = value


def test_a_global_is_replaced_in_the_kernel_and_its_device_functions():
    configs = [Config(TPB=t, block=t) for t in (64, 128)]
    kernel = autotune(configs)(cuda.jit("void(float32[::1], float32[::1])")(total))
    x, out = cuda.to_device(ramp(64)), cuda.to_device(np.zeros(1, "f4"))
    with no_warnings():
        kernel[1](x, out)
    assert out[0] == ramp(64).sum()
    for choice in kernel[1].choices(x, out):
        out[0] = np.nan
        choice.launch()
        assert out[0] == ramp(64).sum()
    kernel.__wrapped__[1, 32](x, out)
    assert TPB == 32 and out[0] == ramp(32).sum()


def module_of(source, monkeypatch, name="their_helpers"):
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    exec(textwrap.dedent(source), vars(module))
    return module


def test_every_way_to_reach_a_variable_gets_the_config_value(monkeypatch):
    other = module_of(
        """
        from numba import njit
        SCALE = 1

        @njit("int32(int32)")
        def narrow(n):
            return n * SCALE

        @njit
        def recursive(n):
            return 0 if n == 0 else SCALE + recursive(n - 1)
        """,
        monkeypatch,
    )

    def make(SCALE):
        return njit(inline="always")(lambda n=1: n * SCALE)

    captured, jitable = make(1), register_jitable(lambda: SCALE)
    untouched = njit(lambda: 7)

    def function(late):
        renamed = other
        helpers = other.narrow(2**32 + 1), other.recursive(1), captured(), jitable(), late()
        return helpers, (SCALE, other.SCALE, renamed.SCALE, (lambda: SCALE)()), untouched()

    late = njit(lambda: SCALE)
    kernel = autotune([Config(SCALE=3, late=late)])(njit(function))
    assert kernel() == ((3,) * 5, (3,) * 4, 7)
    assert kernel.with_config(Config(late=late))() == ((1,) * 5, (1,) * 4, 7)
    assert other.SCALE == other.narrow(1) == captured.py_func.__closure__[0].cell_contents == 1
    assert len(untouched.signatures) == 1  # It needed no copy.


def test_a_captured_variable_is_replaced_and_its_cell_is_not():
    STEP = 1
    helper = njit(lambda: STEP)
    kernel = autotune(space(STEP=[2, 5]), check=False)(njit(lambda: STEP + helper()))
    assert [choice.launch() for choice in kernel.choices()] == [4, 10]
    assert STEP == helper() == 1


def test_a_variable_that_cannot_be_replaced_is_an_error():
    def stub():
        raise NotImplementedError

    overload(stub)(lambda: lambda: SCALE)
    scaled = vectorize(lambda x: x * SCALE)
    for function in (lambda: stub(), lambda: scaled(1)):
        with pytest.raises(ValueError, match="'SCALE', which <lambda> reads where it cannot be"):
            autotune(space(SCALE=[2]))(njit(function))()


def test_code_that_would_keep_the_old_value_is_an_error():
    @jitclass([])
    class Scaler:
        def __init__(self):
            pass

        @property
        def factor(self):
            return SCALE

    callback = cfunc("int64()")(lambda: SCALE)
    for function, arguments in [
        (lambda: SCALE * Scaler().factor, ()),
        (lambda: SCALE * callback(), ()),
        (lambda scaler: SCALE * scaler.factor, (Scaler(),)),
        (lambda helper: SCALE * helper(), (njit(lambda: SCALE),)),
    ]:
        with pytest.raises(ValueError, match=r"'SCALE', which \S+ reads where it cannot be"):
            autotune(space(SCALE=[2]))(njit(function))(*arguments)


def test_a_method_that_would_keep_the_old_value_is_an_error():
    run(  # An overload of an array's method would count in all later tests' code.
        """
        import numba, numpy, pytest
        from nbtune import autotune, space

        SCALE = 1
        numba.extending.overload_method(numba.types.Array, "scale")(lambda x: lambda x: SCALE)
        kernel = autotune(space(SCALE=[2]))(numba.njit(lambda x: SCALE * x.scale()))
        with pytest.raises(ValueError, match="where it cannot be replaced"):
            kernel(numpy.ones(1))
        """
    )


def test_a_helper_that_is_a_default_or_a_constexpr_gets_the_config_value():
    scale = njit(lambda: SCALE)
    by_default = njit(lambda helper=scale: helper())

    def product(given: constexpr):
        return SCALE * by_default() * given()

    assert autotune(space(SCALE=[2]))(njit(product))(scale) == 8


def test_a_parameter_that_hides_a_helpers_global_is_pointed_out():
    helper = njit(lambda: SCALE)
    function = njit(lambda SCALE: SCALE + helper())
    with no_warnings():
        assert autotune(space(SCALE=[1]))(function)() == 2
    with pytest.warns(TuningWarning, match="sets to 2, but <lambda> still reads .* which is 1"):
        autotune(space(SCALE=[2]))(function)()


def test_a_name_that_nothing_reads_is_refused_with_its_fix(monkeypatch):
    def local(x):
        TILE = 4
        return x * TILE * SCALE

    with pytest.raises(ValueError, match="did you mean 'SCALE'"):
        autotune(space(SCAEL=[2]))(njit(local))
    with pytest.raises(ValueError, match="a local variable; move `TILE = "):
        autotune(space(TILE=[2]))(njit(local))
    later = module_of(
        """
        from numba import njit
        from nbtune import autotune, space
        right = autotune(space(N=[2]))(njit(lambda: helper()))
        wrong = autotune(space(M=[2]))(njit(lambda: helper()))
        N, helper = 1, njit(lambda: N)
        """,
        monkeypatch,
    )
    assert later.right() == 2
    with pytest.raises(ValueError, match="a config has 'M'"):
        later.wrong()


@cuda.jit
def count_threads(out):
    for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        out[i] = cuda.gridDim.x


def pick(name, meta):
    return meta[name]


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("grid", None),
        ("BLOCKS", lambda meta: meta["BLOCKS"]),
        ("BLOCKS", operator.itemgetter("BLOCKS")),
        ("BLOCKS", functools.partial(pick, "BLOCKS")),
    ],
)
def test_the_grid_is_tunable(name, grid):
    kernel = autotune(space(block=[32], **{name: [2, 3]}), grid=grid, check=False)(count_threads)
    out = cuda.to_device(np.zeros(200))
    kernel(out)
    assert set(out.copy_to_host()) == {kernel.best_config[name]}
    assert kernel.explain(out).config == kernel.best_config
    kernel.with_config({name: 5, "block": 32})(out)
    assert set(out.copy_to_host()) == {5}


def test_a_callers_grid_comes_before_the_configs_and_is_pointed_out():
    kernel = autotune(space(block=[32], grid=[2, 3]))(count_threads)
    with pytest.warns(TuningWarning, match="the caller's grid instead of its own"):
        kernel[4](out := cuda.to_device(np.zeros(200)))
    assert set(out.copy_to_host()) == {4}


def test_a_parameter_called_grid_keeps_its_meaning():
    def fill(out, grid):
        out[0] = 10 * grid + cuda.gridDim.x

    out = cuda.to_device(np.zeros(1))
    autotune([Config(grid=7, block=1)], grid=2)(cuda.jit(fill))(out)
    assert out[0] == 72
    with pytest.raises(ValueError, match="a config's grid must be an integer"):
        autotune([Config(grid=1.5, block=1)])(count_threads)


SCRIPT = """
    import sys
    from numba import njit
    from numba.core import event
    from nbtune import autotune, space
    A, B = 1, int(sys.argv[2])
    helper = njit(sys.argv[3])(lambda n: n * A + B)
    kernel = autotune(space(A=[int(sys.argv[1])]))(njit(lambda n: helper(n)))
    with event.install_recorder("numba:run_pass") as passes:
        print(kernel(257), bool(passes.buffer))
"""


@pytest.mark.sweep
def test_stored_code_follows_the_value_the_other_globals_and_the_helpers_signature():
    steps = {
        (2, 0, "i8(i8)"): "514 True",
        (2, 0, "i8(i8) "): "514 False",
        (3, 0, "i8(i8)"): "771 True",
        (3, 1, "i8(i8)"): "772 True",
        (3, 1, "i8(u1)"): "4 True",
    }
    assert [run(SCRIPT, *arguments)[0].strip() for arguments in steps] == [*steps.values()]


@pytest.mark.sweep
@pytest.mark.skipif(not find_spec("numba_cuda_mlir"), reason="needs numba-cuda-mlir")
def test_globals_are_replaced_under_numba_cuda_mlir():
    source = """
        import numpy as np
        from numba_cuda_mlir import cuda
        from nbtune import autotune, space
        N = 1

        @cuda.jit(device=True)
        def helper():
            return N

        @cuda.jit
        def fill(out):
            if cuda.grid(1) < out.size:
                out[cuda.grid(1)] = N + helper()

        out = np.zeros(2)
        autotune(space(N=[4], block=[2]))(fill)[1](out)
        assert out.tolist() == [8, 8]
        autotune(fill).forall(2)(out)
        assert out.tolist() == [2, 2]
    """
    run(source)


@pytest.mark.sweep
def test_globals_are_replaced_under_the_simulator():
    source = """
        import numpy as np
        from numba import cuda
        from nbtune import autotune, space
        N = 1
        helper = cuda.jit(device=True)(lambda: N)

        @cuda.jit
        def fill(out):
            out[cuda.grid(1)] = N + helper()

        out = np.zeros(2)
        autotune(space(N=[4], block=[2]))(fill)[1](out)
        assert out.tolist() == [8, 8]
        autotune(fill)[1, 2](out)
        assert out.tolist() == [2, 2]
    """
    run(source, env=standin.environment(gpu=False) | {"NUMBA_ENABLE_CUDASIM": "1"})
