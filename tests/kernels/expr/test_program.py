"""Building, printing and storing programs."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba import njit
from numba.core.errors import TypingError

from kernels._expr import Program, apply, epilogue, first_extreme, position, reduce, variable


def shifted_relu():
    x, b = variable("float32"), variable("int8")
    return Program.of([x, b], [np.maximum((x + b) * 2, 0), x + b < -0.5])


def test_source_is_readable_and_shares_repeated_work():
    assert str(shifted_relu()).splitlines() == [
        "def program(x0: float32, x1: int8):",
        "    t0: float32 = float32(x1)",
        "    t1: float32 = x0 + t0",
        "    t2: float32 = t1 * 2.0",
        "    t3: float32 = maximum(t2, 0.0)",
        "    t4: bool = t1 < (-0.5)",
        "    return t3, t4",
    ]


def test_dtypes_follow_numpy():
    single, byte = variable("float32"), variable("uint8")
    results = [single * 0.5, single * np.float64(2), byte + 1, byte / 2, np.exp(byte), byte**2]
    expected = ["float32", "float64", "uint8", "float64", "float16", "uint8"]
    assert [result.dtype for result in results] == expected


def test_programs_that_differ_in_a_sign_of_zero_differ():
    x = variable("float32")
    assert len({Program.of([x], [x * zero]) for zero in (0.0, -0.0, 0, np.nan, np.nan)}) == 3


def test_a_program_survives_json_and_pickle():
    x = variable("float32")
    rows = Program.of([x], [reduce(x, "maximum", -np.inf), first_extreme("argmax", x, position())])
    for program in (shifted_relu(), rows, epilogue(np.float32, np.float16, "gelu", "bfloat16")):
        restored = Program.from_state(json.loads(json.dumps(program.to_state())))
        assert restored == program == pickle.loads(pickle.dumps(program))
        assert hash(restored) == hash(program)


@pytest.mark.parametrize(
    "step",
    [
        ["system", [0], "float32", ""],
        ["add", [0], "float32", ""],
        ["add", [0, 2], "float32", ""],
        ["add", [0, -1], "float32", ""],
        ["add", [0, 1], "float32", ""],
        ["exp", [0], "object", ""],
        ["constant", [], "float32", "print(1)"],
        ["constant", [], "int8", "300"],
        ["reduce", [0, 0], "float32", "subtract"],
        ["exp"],
        None,
    ],
)
def test_a_damaged_state_is_refused(step):
    with pytest.raises(ValueError, match="damaged program"):
        Program.from_state({"inputs": ["float32", "int8"], "steps": [step], "outputs": [2]})


def test_long_chains_do_not_exhaust_the_stack():
    x = y = variable("float32")
    for _ in range(3000):
        y = np.tanh(y)
    assert len(Program.of([x], [y]).steps) == 3000


def test_mistakes_are_named():
    x = variable("float32")
    with pytest.raises(ValueError, match=r"activation must be .*'relu'.* not 'Relu'"):
        epilogue(np.float32, activation="Relu")
    with pytest.raises(TypeError, match="'gelu' needs floating-point"):
        epilogue(np.int32, activation="gelu")
    with pytest.raises(TypeError, match="'gcd' is not a supported"):
        np.gcd(x, x)
    with pytest.raises(TypeError, match="no truth value"):
        bool(x > 0)
    with pytest.raises(ValueError, match="not among the inputs"):
        Program.of([], [x + 1])


def test_apply_checks_dtypes_and_ignores_surplus_arguments():
    program = epilogue(np.float32, activation="relu")
    kernel = njit(lambda x: apply(program, x, 1.0, ()))
    assert kernel(np.float32(-2)) == 0
    with pytest.raises(TypingError, match=r"takes \('float32',\), not \(float64,\)"):
        kernel(-2.0)


@pytest.mark.sweep
def test_the_cpu_still_compiles_after_a_process_has_begun_with_cuda():
    script = """
import numpy as np, numba
from kernels._expr import epilogue
from tests.kernels.expr.running import run
run(epilogue(np.float32, activation="relu"), [np.ones(4, np.float32)], "cuda")
assert numba.njit(lambda n: np.empty(n).size)(3) == 3
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], check=True)
