"""Tests that ship inside numba-cuda, run unmodified.

`numba_cuda_plugin.py` names the tests excluded from these modules. Among the modules not listed,
some need what the stand-in lacks: array_methods and array_reductions (device-side allocation),
recursion, ipc and profiler. Others need cffi or take too long.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

QUICK = "warp_ops sync exception"
WIDER = {
    "atomics": "atomics",
    "intrinsics": "intrinsics idiv powi minmax frexp_ldexp casting fastmath",
    "arithmetic": "math operator complex bfloat16 bfloat16_bindings",
    "memory": "sm localmem constmem array record_dtype cuda_array_interface device_array_capture",
    "language": "print userexc debug enums iterators lang const_string datetime slicing",
    "programs": "reduction transpose random blackscholes gufunc vectorize_decor multithreads",
}
DRIVER = """cuda_memory cuda_ndarray cuda_array_slicing events host_alloc pinned managed_alloc
    context_stack deallocations linker inline_ptx module_callbacks emm_plugins select_device"""


def passing(package, modules):
    """How many tests passed, given that none failed."""
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "-p", "no:cacheprovider"]
    command += ["-o", "consider_namespace_packages=true"]
    command += ["-p", "tests.test_standin.numba_cuda_plugin", "--pyargs"]
    command += [f"numba.cuda.tests.{package}.test_{name}" for name in modules.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    print(done.stdout.splitlines()[-1])
    return int(re.findall(r"(\d+) passed", done.stdout)[-1])


@pytest.mark.sweep
def test_warps_barriers_and_exceptions():
    assert passing("cudapy", QUICK) >= 40


@pytest.mark.sweep
@pytest.mark.parametrize("group", WIDER)
def test_kernels(group):
    assert passing("cudapy", WIDER[group]) >= 40


@pytest.mark.sweep
def test_driver():
    assert passing("cudadrv", DRIVER) >= 150
