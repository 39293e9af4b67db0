"""Runs snippets of PTX, and catches faults."""

import gc
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError

from nbtune import kernels
from tests import standin

_KERNEL = """
.version 8.3
.target sm_{arch}
.address_size 64
.extern .shared .align 16 .b8 dynamic[];
{outside}
.visible .entry snippet({parameters}) {directives}
{{
    .reg .pred %p<8>;
    .reg .b16 %h<8>;
    .reg .b32 %r<32>, %t;
    .reg .b64 %d<16>, %a<8>;
    mov.u32 %t, %tid.x;
    {pointers}
    {body}
    ret;
}}
"""


def module(body, pointers=0, *, outside="", directives="", arch=75):
    """A kernel `snippet`, in which %t is the thread's index and %a0, %a1... are its arguments."""
    return _KERNEL.format(
        arch=arch,
        outside=outside,
        parameters=", ".join(f".param .u64 a{i}" for i in range(pointers)),
        directives=directives,
        pointers="".join(f"ld.param.u64 %a{i}, [a{i}];" for i in range(pointers)),
        body=body,
    )


def run(body, *arrays, threads=32, blocks=1, shared=0, **options):
    needs_sm(options.get("arch", 75))
    ptx = module(body, len(arrays), **options)
    standin.run_ptx(ptx, "snippet", blocks, threads, *arrays, shared=shared)


def each(body, out_dtype, *inputs, **options):
    """One thread for each element. The inputs are in x, y and z, and the result goes in `out`."""
    out = np.zeros(len(inputs[0]), out_dtype)
    lines = []
    for i, (name, array) in enumerate(zip(("out", "x", "y", "z"), (out, *inputs), strict=False)):
        bits = 8 * array.itemsize
        lines += [f".reg .b{bits} {name};", f"mad.wide.u32 %a{i}, %t, {array.itemsize}, %a{i};"]
        lines += [f"ld.global.b{bits} {name}, [%a{i}];"]
    lines += [body, f"st.global.b{8 * out.itemsize} [%a0], out;"]
    run("\n".join(lines), out, *inputs, threads=len(out), **options)
    return out


def needs_sm(arch):
    major, minor = cuda.get_current_device().compute_capability
    if 10 * major + minor < arch:
        pytest.skip(f"this GPU is older than sm_{arch}")


def needs_hopper():
    if cuda.get_current_device().compute_capability != (9, 0):
        pytest.skip("only sm_90 has wgmma")


def call(name, *arguments):
    """A driver call's values. It must succeed."""
    error, *values = getattr(driver, name)(*arguments)
    assert error == driver.CUresult.CUDA_SUCCESS, f"{name}: {error!r}"
    return values[0] if len(values) == 1 else values


def error_of(name, *arguments):
    return getattr(driver, name)(*arguments)[0].name.removeprefix("CUDA_ERROR_")


@contextmanager
def faults(error, message):
    """The block must fault with this error, and a message that contains `message`."""
    with pytest.raises(CudaAPIError, match=error) as raised:
        yield
        cuda.synchronize()
    fault = standin.take_fault()
    del raised  # its traceback holds arrays, which can be freed only now
    assert fault.error == f"CUDA_ERROR_{error}"
    assert message in fault.message


def load(body, **options):
    loaded = call("cuModuleLoadData", module(body, **options).encode() + b"\0")
    return call("cuModuleGetFunction", loaded, b"snippet")


def launch(function, grid=(1, 1, 1), block=(1, 1, 1), shared=0, stream=0, pointer=0):
    arguments = np.array([pointer], "u8")
    addresses = np.array([arguments.ctypes.data], "u8")
    return error_of(
        "cuLaunchKernel", function, *grid, *block, shared, stream, addresses.ctypes.data, 0
    )


def in_child(function, *arguments, env=None):
    """Call a test module's function in a new process. It must succeed."""
    code = f"import {function.__module__} as tests; tests.{function.__name__}(*{arguments!r})"
    command, root = [sys.executable, "-c", code], Path(__file__).parents[2]
    done = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def leaving(nbytes):
    """For a block, only so many bytes are free. Nothing that earlier tests left can add to them."""
    gc.collect()
    kernels.release_memory()
    cuda.synchronize()
    cuda.current_context().memory_manager.deallocations.clear()
    total = call("cuMemGetInfo")[1]
    assert error_of("cuMemAlloc", total + 1) == "OUT_OF_MEMORY"  # The driver's pools give way.
    return standin.options(memory_bytes=total - call("cuMemGetInfo")[0] + nbytes)
