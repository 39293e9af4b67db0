"""The reader of machine code that the benchmarks use."""

import re

import pytest
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda, float32, int32

from benchmarks._sass import compile_kernel, from_cubin

from .helpers import module


def nested(x, n):
    tile = cuda.shared.array(100, float32)
    t = cuda.threadIdx.x
    total = float32(0)
    for _ in range(n):
        tile[t] = total
        cuda.syncthreads()
        while total < x[t]:
            total = total * tile[1] + tile[2]
    x[t] = total * 0.1


@pytest.mark.parametrize("cc", [(7, 5), (9, 0), (12, 0)])
def test_resources_and_loops(cc):
    sass = compile_kernel(nested, (float32[::1], int32), cc)
    assert sass.arch == f"sm_{cc[0]}{cc[1]}" and f".target {sass.arch}" in sass.ptx
    assert (sass.shared_bytes, sass.stack_bytes, sass.spill_bytes) == (400, 0, 0)
    assert (sass.count("DMUL"), sass.float64_instructions) == (1, 3)  # with its two conversions
    assert sass.instructions[-1].name == "EXIT"

    inner, outer = sass.main_loop("FFMA"), sass.main_loop("BAR")
    assert (inner.depth, outer.depth) == (1, 0)
    assert inner.count("BAR", "STG") == 0 and inner.share("FFMA") > outer.share("FFMA")
    with pytest.raises(LookupError, match="HMMA"):
        sass.main_loop("HMMA")


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_registers_and_spills_agree_with_the_assemblers_log(arch):
    loads = "".join(f"ld.volatile.global.u64 v{i}, [%a0];" for i in range(30))
    stores = "".join(f"st.volatile.global.u64 [%a0], v{i};" for i in range(30))
    source = ObjectCode.from_ptx(module(f".reg .b64 v<30>; {loads} {stores}", 1).encode())
    options = LinkerOptions(arch=arch, max_register_count=32, ptxas_options=["-v"], no_cache=True)
    linker = Linker(source, options=options)
    sass = from_cubin(bytes(linker.link("cubin").code))

    def logged(what):
        return int(re.search(rf"(\d+) {what}", linker.get_info_log())[1])

    assert (sass.registers, sass.stack_bytes) == (logged("registers"), logged("bytes stack frame"))
    assert sass.spill_bytes == logged("bytes spill stores") + logged("bytes spill loads") > 0
    assert (sass.count("LDG.64"), sass.count("LDG.128"), sass.loops) == (30, 0, ())
