"""Advice from a kernel's code. Each fix is applied, and judged by what the new code executes."""

import inspect
import math
import re

import numpy as np
import pytest
from numba import cuda, float32, float64, int32, njit
from numba.cuda.extending import register_jitable
from numba.cuda.random import create_xoroshiro128p_states, xoroshiro128p_uniform_float32

import nbtune
from benchmarks._sass import from_cubin
from nbtune import Config, autotune
from tests import standin

from .helpers import ramp

pytestmark = pytest.mark.standin  # The figures are an H100's.
sweep = pytest.mark.sweep
IMPORTED = {"math": math, "float64": float64, "int32": int32}  # For kernels that are text.
WEIGHTS = np.array([0.25, 0.3, 0.45])


@pytest.fixture(autouse=True)
def _every_kernel_is_understood(caplog):
    """One that is not gets no advice either."""
    caplog.set_level("DEBUG", "nbtune")
    yield
    assert not [record.exc_text for record in caplog.get_records("call") if record.exc_info]


def tuned(function, fold=None, **config):
    config = Config({"block": 256} | config)
    kernel = autotune([config], fold=fold)(cuda.jit(function))
    return kernel.with_config(config) if fold else kernel


def advice(kernel, *args):
    """On the code alone, which is compiled but not run."""
    with nbtune.settings(mode="off"):
        return kernel.forall(1 << 20).explain(*args).advice


def executed(kernel, *args):
    """The counters of one launch, and what it leaves in its last argument."""
    with nbtune.settings(mode="off"), standin.counters() as counters:
        kernel.forall(256)(*args)
    return counters, args[-1].copy_to_host()


def arrays(dtype="f4"):
    return cuda.to_device(ramp(512, dtype) / 512), cuda.to_device(np.zeros(512, dtype))


def at(function, text):
    lines, first = inspect.getsourcelines(getattr(function, "py_func", function))
    [(number, line)] = [(n, line) for n, line in enumerate(lines, first) if text in line]
    return f"test_advice_code.py:{number} (`{line.strip()}`)"


@njit
def damp(value, by):
    return value * 0.9 + by


@njit
def damp_fixed(value, by):
    return value * np.float32(0.9) + by


def smooth(x, a, out):
    i = cuda.grid(1)
    total = 0.0
    for j in range(3):
        total += x[i + j]
    out[i] = damp(total, a)
    out[i + 256] = x[i] * 2.0


def smooth_fixed(x, a, out):
    i = cuda.grid(1)
    total = np.float32(0.0)
    for j in range(3):
        total += x[i + j]
    out[i] = damp_fixed(total, np.float32(a))
    out[i + 256] = x[i] * 2.0


def test_float64_is_traced_to_its_lines_and_goes_with_the_fix():
    x, out = arrays()
    slow, fixed = tuned(smooth), tuned(smooth_fixed)
    assert advice(slow, x, 0.5, out) == [
        f"It does float64 arithmetic on float32 data, at 1/2 of this device's float32 rate. Put "
        f"np.float32() around 0.9 at {at(damp, '0.9')}; 0.0 at {at(smooth, '0.0')}; "
        f"the argument a at {at(smooth, 'damp')}."
    ]
    assert advice(fixed, x, 0.5, out) == []
    (before, expected), (after, got) = executed(slow, x, 0.5, out), executed(fixed, x, 0.5, out)
    assert arithmetic64(before) > 0 == arithmetic64(after)
    np.testing.assert_allclose(got, expected, rtol=1e-6)


def arithmetic64(counters):
    return sum(n for op, n in counters.opcodes.items() if re.match(r"(?!cvt|ld|mov).*f64", op))


@register_jitable
def hidden(value):
    return value * 0.3 + value * value * 0.1


def kernel_of(body, folder, **config):
    """A kernel of `x, n, out` with these statements, in a file of its own."""
    lines = ["def kernel(x, n, out):", "i = cuda.grid(1)", *body.split("; ")]
    (path := folder / f"k{len([*folder.glob('*.py')])}.py").write_text("\n    ".join(lines))
    exec(compile(path.read_text(), path, "exec"), names := globals() | IMPORTED)
    return tuned(names["kernel"], **config)


# What is to be wrapped stands in «», and how the advice calls it follows.
PROMOTED = [
    ("s = «0»; for j in range(n): s += x[j]; out[i] = s", "the integer 0 at k0.py:3"),
    ("out[i] = x[i] / «n» + x[0]", "the integer n at"),
    ("out[i] = x[i] * «3» + x[0]", "the integer 3 at"),
    ("out[i] = x[i] * («i» / «n»)", "the integer i and the integer n at"),
    ("out[i] = math.sqrt(«i + 1») * x[i]", "the integer i + 1 at"),
    ("out[i] = x[i] * «math.pi»", "math.pi at"),
    ("out[i] = x[int(x[i] * «out.shape[0]») % 512]", "the integer out.shape[0] at"),
    ("out[i] = max(x[i], «0.0»)", "0.0 at"),
    ("out[i] = x[i] if x[i] > «0.1» else x[0]", "0.1 at"),
    ("out[i] = x[i] ** «1.5»", "1.5 at"),
    ("out[i] = x[i] * «WEIGHTS[i % 3]»", "items of WEIGHTS at"),
    ("cuda.atomic.add(out, i, «0.1» * x[i] ** 2)", "0.1 at"),
    ("out[i] = cuda.fma(x[i], «0.1», x[0])", "0.1 at"),
    ("a, b = x[i] * «0.1», x[0]; out[i] = a + b", "0.1 at"),
    ("out[i] = math.exp(«-0.5» * x[i]) + float32(float64(x[0]) / 3)", "-0.5 at"),
]


@sweep
@pytest.mark.parametrize(("body", "named"), PROMOTED)
def test_every_way_into_float64_is_named(tmp_path, body, named):
    body = body.replace("; out[i] = s", "\n    out[i] = s")
    x, out = arrays()
    [sentence] = advice(kernel_of(re.sub("[«»]", "", body), tmp_path), x, 7, out)
    assert f"around {named}" in sentence and sentence.count(".py:") == 1
    fixed = kernel_of(body.replace("«", "np.float32(").replace("»", ")"), tmp_path)
    assert advice(fixed, x, 7, out) == []
    assert "float64" in body or not arithmetic64(executed(fixed, x, 7, out)[0])


@cuda.jit(device=True)
def scaled(value, by=0.7):
    return value * by


@sweep
def test_an_overload_and_a_default_are_named(tmp_path):
    x, out = arrays()
    [sentence] = advice(
        kernel_of("out[i] = hidden(x[i]); out[0] = scaled(x[i])", tmp_path), x, 7, out
    )
    assert "the default of by at test_advice_code.py:" in sentence
    assert "the constants inside hidden at k0.py:3" in sentence


CLEAN = [
    # The slow path of sine has float64 and local memory, and the array is in registers.
    "t = cuda.local.array(2, float32); t[0] = math.sin(x[i]); t[1] = math.cos(x[n]); "
    "out[i] = t[0] * t[1]; out[(i * n // 7) % 512] = x[i] * 0.5",
    pytest.param("out[i] = math.tan(x[i]) + x[int(math.ceil(i / n))]", marks=sweep),
    pytest.param("out[i] = x[i] * np.float32(1.0 / n) + x[i] ** 2", marks=sweep),
    pytest.param("s = float64(0); for j in range(n): s += 0.1 * x[j]\n    out[i] = s", marks=sweep),
    pytest.param("out[i] = math.sin(float64(x[i])) * 0.1", marks=sweep),
    pytest.param(
        "t = cuda.shared.array(256, float64); t[i] = x[i]; out[i] = t[i] / 3", marks=sweep
    ),
    pytest.param("out[i] = math.sin(x[i]) if x[i] > 0 else int32(x[0])", marks=sweep),
    pytest.param("print(i, x[i], n, x[0], x[1], x[2])", marks=sweep),
]


@pytest.mark.parametrize("body", CLEAN)
def test_a_clean_kernel_gets_none(tmp_path, body):
    x, out = arrays()
    assert advice(kernel_of(body, tmp_path), x, 7, out) == []


@sweep
@pytest.mark.parametrize("dtypes", [("f8", "f8"), ("f4", "f8"), ("i4", "i4")])
def test_only_a_float32_kernel_is_told_of_float64(dtypes):
    x, out = (cuda.to_device(ramp(512, dtype)) for dtype in dtypes)
    assert advice(tuned(smooth), x, 0.5, out) == []


@sweep
def test_the_float64_in_numbas_random_numbers_is_not_the_users():
    def draw(states, out):
        i = cuda.grid(1)
        out[i] = xoroshiro128p_uniform_float32(states, i) * 2.0

    assert advice(tuned(draw), create_xoroshiro128p_states(4, seed=1), arrays()[1]) == []


def window(x, n, out):
    i = cuda.grid(1)
    pair = cuda.local.array(2, float32)
    last = cuda.local.array(shape=(2, 12), dtype=float32)
    pair[0], pair[1] = x[i], x[0]
    for j in range(n):
        last[0, j], last[1, j] = x[i + j], x[i + j + 1]
    for j in range(n):
        out[i] = last[0, 11 - j] * last[1, j] + pair[0] * pair[1]


def test_a_local_array_in_memory_is_named_and_folding_frees_it():
    x, out = arrays()
    slow, fixed = tuned(window), tuned(window, fold=["n"])
    [sentence] = advice(slow, x, 12, out)
    assert f"96 bytes in slow local memory, for the array at {at(window, '(2, 12)')}." in sentence
    assert "fold=" in sentence and advice(fixed, x, 12, out) == []
    (before, expected), (after, got) = executed(slow, x, 12, out), executed(fixed, x, 12, out)
    assert before.local_accesses > 0 == after.local_accesses
    np.testing.assert_allclose(got, expected, rtol=1e-6)


def tile(x, n, out, SIZE):
    i = cuda.grid(1)
    sums = cuda.local.array((SIZE, 8), float32)
    for a in range(SIZE):
        for b in range(8):
            sums[a, b] = 0
    for k in range(n):
        for a in range(SIZE):
            for b in range(8):
                sums[a, b] += x[i + k + a] * x[k + b]
    for a in range(SIZE):
        for b in range(8):
            out[(a * 8 + b) * n + i] = sums[a, b]


def machine_code(kernel):
    [candidate] = kernel._candidates
    [compiled] = candidate._builds.values()
    return from_cubin(bytes(compiled.kernel.library.get_cubin().code))


@sweep
def test_spills_under_a_limit_go_when_it_is_raised_as_advised():
    args = arrays()[0], 4, arrays()[1]
    [sentence] = advice(slow := tuned(tile, SIZE=4, max_registers=24), *args)
    assert "spills" in sentence and "its 24 registers" in sentence
    limit = int(re.search(r"Race max_registers=(\d+)", sentence)[1])
    assert "spills" not in "".join(advice(fixed := tuned(tile, SIZE=4, max_registers=limit), *args))
    assert machine_code(slow).spill_bytes > 0 == machine_code(fixed).spill_bytes


@sweep
def test_registers_that_limit_occupancy_are_named_with_a_limit_that_lifts_it():
    args = arrays()[0], 4, arrays()[1]
    [sentence] = advice(tuned(tile, SIZE=8), *args)
    assert re.match(r"Its occupancy is \d+%, limited by its \d+ registers", sentence)
    limit = int(re.search(r"max_registers=(\d+)", sentence)[1])
    assert "occupancy" not in "".join(
        advice(fixed := tuned(tile, SIZE=8, max_registers=limit), *args)
    )
    assert machine_code(fixed).registers * 1024 <= 65536


def chain(count):
    """Statements that hold so many values at once, which the compiler cannot load again."""
    loads = "; ".join(f"v{k} = x[{k}]" for k in range(count))
    product = " * ".join(f"v{k}" for k in range(count))
    return f"{loads}; out[i] = 0; cuda.syncthreads(); out[i] = x[n] * {product}"


@sweep
def test_spills_in_a_large_block_go_with_a_smaller_one(tmp_path):
    args = arrays()[0], 4, arrays()[1]
    [sentence] = advice(slow := kernel_of(chain(80), tmp_path, block=1024, max_registers=64), *args)
    assert "A block of 1024 threads can have no more: race a smaller one" in sentence
    fixed = kernel_of(chain(80), tmp_path, block=512, max_registers=128)
    assert "spills" not in "".join(advice(fixed, *args))
    assert machine_code(slow).spill_bytes > 0 == machine_code(fixed).spill_bytes


@sweep
def test_spills_past_all_registers_go_with_fewer_values(tmp_path):
    args = arrays()[0], 4, arrays()[1]
    [sentence] = advice(slow := kernel_of(chain(272), tmp_path), *args)
    assert "No thread can have more" in sentence and machine_code(slow).spill_bytes > 0
    assert advice(kernel_of(chain(20), tmp_path), *args) == []


@sweep
def test_an_array_too_large_for_registers_leaves_local_memory_for_shared(tmp_path):
    body = "t = cuda.{}; for j in range(160): t[j] = x[j]\n    out[i] = t[n]"
    args = arrays()[0], 4, arrays()[1]
    [sentence] = advice(kernel_of(body.format("local.array(160, float32)"), tmp_path), *args)
    assert "640 bytes" in sentence and "too much for registers" in sentence
    assert advice(kernel_of(body.format("shared.array(160, float32)"), tmp_path), *args) == []


@sweep
def test_the_code_is_what_numba_makes_without_advice():
    x, out = arrays()
    advice(kernel := tuned(smooth), x, 0.5, out)
    (plain := cuda.jit(smooth))[1, 32](x, 0.5, out)
    [theirs] = plain.overloads.values()
    cubin = bytes(theirs.library.get_cubin().code)
    assert machine_code(kernel).instructions == from_cubin(cubin).instructions


@sweep
def test_folding_adds_no_line_to_blame():
    x, out = arrays()
    assert advice(tuned(smooth, fold=["x", "a"]), x, 0.3, out) == advice(tuned(smooth), x, 0.3, out)
