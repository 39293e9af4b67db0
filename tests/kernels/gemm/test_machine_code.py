"""What the CUDA kernels compile to, and what they do to shared and global memory."""

import os
import subprocess
import sys

import pytest

from kernels._simd import VECTOR_BYTES
from kernels.gemm import _cuda, _cuda_fma
from tests import standin
from tests.kernels.gemm.cases import BF16, bound, pair
from tests.kernels.helpers import ARCHITECTURES, compile_for, launched_kernels

pytestmark = pytest.mark.standin


def launched(shape, dtype="f4", precision="ieee", layouts=("rows", "rows")):
    """Yields (choice, its kernels, its counters) for each legal choice."""
    for choice in bound("cuda", *pair(*shape, dtype, layouts), precision=precision).choices():
        with launched_kernels() as kernels, standin.counters() as counters:
            choice.launch()
        yield choice, kernels, counters


def check_machine_code(choice, kernel, architectures):
    for cc, sass in compile_for(kernel, architectures).items():
        label = f"{choice.candidate} {choice.config} for {cc}"
        assert (sass.stack_bytes, sass.float64_instructions) == (0, 0), label
        if choice.candidate == "tiled" and choice.config["TM"] * choice.config["TN"] >= 64:
            assert sass.main_loop("FFMA").share("FFMA") >= 0.8, label
        if choice.candidate == "tensor":
            loop = sass.main_loop("HMMA")
            assert loop.count("LDSM") and loop.count("LDGSTS" if cc >= (8, 0) else "LDG.128"), label


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_tiles_use_wide_loads_and_no_bank_twice(dtype):
    for choice, [kernel], counters in launched((129, 136, 64), dtype):
        assert counters.bank_conflicts == 0, choice.config
        assert set(counters.global_loads.by_width) == {16}, choice.config
        assert counters.local_accesses == counters.float64_instructions == 0, choice.config
        if choice.config["BM"] == choice.config["BN"] == 128:
            check_machine_code(choice, kernel, [(12, 0)])


def test_matrix_times_vector_reads_the_matrix_once():
    a, b = pair(1, 136, 1000)
    call = bound("cuda", a, b)
    for choice in call.choices():
        with standin.counters() as counters:
            choice.launch()
        assert counters.bytes_read(call.arguments["b"]) == b.nbytes, choice.config


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "dtype", "precision", "layouts", "configs"),
    [
        ((129, 136, 512), "f4", "ieee", ("rows", "rows"), _cuda.TILED),
        ((129, 136, 64), "f2", "ieee", ("rows", "rows"), _cuda.TENSOR),
        ((129, 136, 520), "f4", "tf32", ("rows", "rows"), _cuda.TENSOR),
        ((129, 136, 520), BF16, "ieee", ("rows", "columns"), _cuda.TENSOR),
        ((1, 127, 129), "f4", "ieee", ("rows", "columns"), _cuda_fma.VECTOR[:2]),
        ((7, 127, 129), "f4", "ieee", ("rows", "columns"), _cuda_fma.VECTOR[2:]),
    ],
)
def test_every_config_compiles_for_every_architecture(shape, dtype, precision, layouts, configs):
    architectures = ARCHITECTURES[1:] if precision == "tf32" or dtype == BF16 else ARCHITECTURES
    seen = []
    for choice, kernels, counters in launched(shape, dtype, precision, layouts):
        seen.append(choice.config)
        if choice.candidate in ("tiled", "tensor"):
            assert counters.bank_conflicts == 0, choice.config
        for kernel in kernels:
            check_machine_code(choice, kernel, architectures)
    assert all(config in seen for config in configs)


def run_tests(environment, *selection, first="pass"):
    script = f"{first}\nimport sys, pytest\nsys.exit(pytest.main())"
    options = ["-q", os.path.dirname(__file__), "-k", " or ".join(selection)]
    command = [sys.executable, "-c", script, *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"{len(selection)} passed" in done.stdout and not done.returncode, done


@pytest.mark.sweep
def test_on_sm_75():
    selection = "test_cuda_tensor_cores", "(test_bfloat16_runs and cuda)"
    run_tests(standin.environment(devices="T4"), *selection)


# Only the library is told of these features. LLVM splits what the real processor cannot hold.
PRETEND = """
from unittest import mock
from numba.core.registry import cpu_target
cpu_target.target_context.codegen()  # Numba asks first, and hears the truth
with mock.patch("numba.core.codegen.get_host_cpu_features", lambda: "{features}"):
    import kernels._simd
assert kernels._simd.VECTOR_BYTES == {size}
"""


@pytest.mark.sweep
@pytest.mark.parametrize(("size", "features"), [(16, ""), (32, "+avx"), (64, "+avx512f")])
def test_with_other_vector_widths(size, features):
    if size == VECTOR_BYTES:
        pytest.skip("the other tests use these vectors")
    first = PRETEND.format(features=features, size=size)
    run_tests(os.environ, "test_cpu_every_edge", "(test_views and cpu)", first=first)
