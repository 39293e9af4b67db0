"""Config values are compile-time constants."""

import cmath
import decimal
import inspect
import itertools
import math
import re
import weakref

import numba
import numpy as np
import pytest
from numba import cuda, njit

from nbtune import autotune, cdiv, space
from nbtune._source.folding import fold

PAD = 1


def arithmetic(x, A, B):
    size = A * B + PAD
    return x + size, cdiv(A, 3), max(A, B) // 2, -A, A**2 % 5, (A, B)[1], math.floor(A / 3)


def branches(x, A, B):
    if A > 2 and B:
        x += 1
    elif not B or A in (1, 2):
        x -= 1
    return x if B is not None else None, A < B < 9, A or x, x and A


def reassigned(x, A, B):
    while A > 0:
        A -= 1
        B = B + x
    return A, B


def assigned_in_one_branch(x, A, B):
    y = A
    if x > 1:
        y = B
    return y * 2


def closures(x, A, B):
    def inner(y, B=5):
        return y * A + B

    return inner(x), [i * A + B for i in range(A)], sum(B for _ in range(x)), (lambda A: A)(x)


def guarded(x, A, B):
    try:
        return A // B
    except ZeroDivisionError:
        return x
    finally:
        x = A


def swapped(x, A, B):
    low, high = (A, B) if A < B else (B, A)
    for i in range(low):
        if i == high - 2:
            break
        x += i
    return low, high, x


@pytest.mark.parametrize(
    "function",
    [arithmetic, branches, reassigned, assigned_in_one_branch, closures, guarded, swapped],
)
def test_a_folded_function_computes_what_the_original_does(function):
    for x, a, b in itertools.product((0, 3), (0, 1, 4), (0, 2, 7)):
        folded = fold(function, {"A": a, "B": b})
        assert list(inspect.signature(folded).parameters) == ["x"]
        assert folded(x) == function(x, a, b)


def test_a_long_function_keeps_its_jumps_and_lines():
    body = "".join(f"    if x > {i} + A: x -= {i}.5\n" for i in range(400))
    exec(compile(f"def long(x, A):\n{body}    return 1 / (x - x)", "made.py", "exec"), scope := {})
    with pytest.raises(ZeroDivisionError) as caught:
        fold(scope["long"], {"A": 2})(1e4)
    assert caught.traceback[-1].lineno == 401


SOURCE = """
def tiled(out, TM, TN, TK, ITEMS):
    rows = TM * TN
    tile = cuda.shared.array((TM * TN, TK + 1), numba.float32)
    own = cuda.local.array(rows + PAD, numba.float32)
    if TK > 100:
        out.no_such_attribute
    for j in range(ITEMS):
        out[j] = math.sqrt(out[j]) + tile.size + own.size
"""


@pytest.mark.parametrize("items", [3, 6])
def test_shared_arrays_are_sized_and_loops_unroll_in_a_function_without_a_file(items):
    exec(SOURCE, scope := dict(globals()))
    config = {"TM": 2, "TN": 4, "TK": 3, "ITEMS": items, "block": 1}
    kernel = autotune([config], grid=1)(cuda.jit(scope["tiled"]))
    out = cuda.to_device(np.full(8, 4, "f4"))
    kernel(out)
    assert out.copy_to_host().tolist() == [2 + 32 + 9] * items + [4] * (8 - items)
    [compiled] = kernel._candidates[0]._builds.values()
    ptx = compiled.kernel.library.get_asm_str()
    assert len(re.findall(r"\bst\.global", ptx)) == items


def test_config_values_may_be_functions_dtypes_and_strings():
    double, negate = njit(lambda v: 2 * v), njit(lambda v: -v)

    @autotune(space(F=[double, negate], T=[np.int8], MODE=["sum"]), check=False)
    @njit
    def apply(x, F, T, MODE):
        return F(T(x)) if MODE == "sum" else "never typed"

    assert [choice.launch() for choice in apply.choices(3.7)] == [6, -3]


def test_configs_with_the_same_code_compile_once(monkeypatch):
    from numba.cuda.dispatcher import _Kernel

    compiled, original = [], _Kernel.__init__
    monkeypatch.setattr(
        _Kernel,
        "__init__",
        lambda k, f, *a, **o: compiled.append(f.__name__) or original(k, f, *a, **o),
    )

    @autotune(space(A=[1, 2], UNUSED=[1, 2], block=[32, 64]), grid=1, check=False)
    @cuda.jit
    def mark(out, A, UNUSED):
        out[0] = numba.float32(A)

    mark(cuda.device_array(1, "f4"))
    assert compiled.count("mark") == 2


HALO = np.int64(1)


def test_shapes_may_be_built_in_steps_and_from_numpy_integers():
    @autotune([{"T": 4, "block": 1}], grid=1)
    @cuda.jit
    def sized(out, T):
        width = T
        width += 2 * HALO
        out[0] = cuda.local.array((width, math.ceil(T / 3)), numba.int8).size

    sized(out := cuda.device_array(1))
    assert out[0] == 12


def test_unsigned_constants_stay_unsigned():
    hashed = autotune([{"M": np.uint64(2**62)}])(njit(lambda x, M: x * M))
    assert hashed(np.uint64(3)) == 3 * 2**62


def test_values_of_other_libraries_are_told_apart():
    values = [decimal.Decimal(1), decimal.Decimal(2), np.add.reduce, np.maximum.reduce]
    assert (
        len(autotune([{"V": v} for v in [*values, math.sqrt, cmath.sqrt]])(lambda V: V).configs)
        == 6
    )


def misspelt(x, A):
    x[0] = A
    x[cuda.gird(1)] = 1


def unknown_shape(x, A):
    x[0] = A
    x[1] = cuda.shared.array(x.size, numba.int8)[0]


def undefined(x, A):
    x[0] = A
    x[1] = nowhere  # noqa: F821


def too_many_indices(x, A):
    x[0] = A
    x[1] = x[0, 1]


@pytest.mark.parametrize("function", [misspelt, unknown_shape, undefined, too_many_indices])
def test_compile_errors_name_the_line(function):
    line = function.__code__.co_firstlineno + 2
    with pytest.raises(Exception, match=rf'test_folding.py", line {line}\b'):
        autotune([{"A": 1, "block": 1}], grid=1)(cuda.jit(function))(cuda.device_array(2))


def lanes(out, A):
    i, lane, width = cuda.threadIdx.x, cuda.laneid, numba.cuda.warpsize
    out[i, 0] = cuda.laneid == 0
    out[i, 1] = cuda.warpsize == 32
    out[i, 2] = A if cuda.laneid else -A
    out[i, 3] = cuda.laneid in (1, A)
    out[i, 4] = lane + width


def test_the_names_that_cuda_fills_in_are_no_constants():
    out = cuda.device_array((64, 5), "i4")
    autotune([{"A": 3, "block": 64}], grid=1)(cuda.jit(lanes))(out)
    expected = [[n == 0, 1, 3 if n else -3, n in (1, 3), n + 32] for n in range(32)]
    assert out.copy_to_host().tolist() == 2 * expected


def test_globals_that_a_kernel_does_not_read_are_not_kept_alive():
    scope = {"size": np.ones(9), "unused": np.ones(9), "__name__": "made"}
    exec("def first(x, A): return x.size + A", scope)
    kernel = autotune(space(A=[1]))(njit(scope["first"]))
    assert kernel(np.ones(2)) == 3
    arrays = [weakref.ref(scope.pop(name)) for name in ("size", "unused")]
    assert [array() for array in arrays] == [None, None]


def test_an_untried_python_is_refused(monkeypatch):
    kernel = autotune(space(A=[1]))(njit(lambda x, A: x - 17 * A))
    monkeypatch.setattr("sys.version_info", (3, 99, 0, "final", 0))
    with pytest.raises(RuntimeError, match=r"Python 3\.99; use Python 3\.11"):
        kernel(1)
