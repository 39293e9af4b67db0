"""The kernel for sm_90: results, machine code, warm calls, and its guard."""

import numpy as np
import pytest
from cuda.bindings.driver import CUstreamCaptureMode
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda, float32
from numba.core.errors import TypingError

import kernels
from kernels import _expr
from kernels import primitives as p
from kernels.gemm._cuda_wgmma import WGMMA
from tests import standin
from tests.kernels.gemm.cases import BF16, bound, bound_with, expected, pair, random
from tests.kernels.helpers import (
    assert_close,
    compile_for,
    fetch,
    forced,
    launched_kernels,
    place,
    poison,
    poisoned,
    repeats_only,
)
from tests.test_standin.helpers import call as driver_call
from tests.test_standin.helpers import needs_hopper

SHAPE = 264, 272, 280  # ragged on every side, and deeper than the stages
HOPPER = 9, 0, "a"


@pytest.fixture(autouse=True)
def _on_hopper():
    needs_hopper()


def choices(call):
    return [choice for choice in call.choices() if choice.candidate == "wgmma"]


def check(a, b, bias=None, precision="ieee", which=slice(None)):
    """Returns the kernels that ran."""
    call = bound("cuda", a, b, bias, precision)
    reference, _, tolerance = expected(a, b, bias, precision == "tf32")
    assert [choice.config for choice in choices(call)] == WGMMA
    with launched_kernels() as launched:
        for choice in forced(call, choices(call)[which]):
            assert_close(call.outputs[0], reference, **tolerance, label=str(choice.config))
    return launched


def ptxas_log(ptx):
    options = LinkerOptions(arch="sm_90a", verbose=True, no_cache=True)
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    linker.link("cubin")
    return linker.get_info_log() + linker.get_error_log()


def check_machine_code(kernel):
    sass = compile_for(kernel, [HOPPER])[HOPPER]
    loop = sass.main_loop("HGMMA")
    products = [each for each in loop.instructions if each.name == "HGMMA"]
    assert ["gsb0" in each.operands for each in products] == [False, False, False, True]
    assert loop.count("UTMALDG") and not loop.count("LDG", "LDS", "STS")
    assert (sass.stack_bytes, sass.float64_instructions) == (0, 0)
    log = ptxas_log(kernel.library.get_asm_str(cc=HOPPER))
    assert "0 bytes spill stores" in log and "(C75" not in log, log


def test_ragged_edges_with_nan_and_infinity():
    a, b = pair(*SHAPE, "f2")
    a[263, 279], a[3, 0], b[11, 271] = np.nan, np.inf, -np.inf
    check(a, b, which=slice(3, 4))


def test_it_competes_only_where_it_can_and_may_gain():
    a, b = pair(*SHAPE, "f2")
    assert not choices(bound("cuda", a[:256], b))
    assert not choices(bound("cuda", *pair(*SHAPE, "f2", ("shifted", "rows"))))
    assert not choices(bound("cuda", np.broadcast_to(a[:1], a.shape), b))
    assert not choices(bound("cuda", *pair(*SHAPE), precision="tf32"))
    assert not choices(bound("cuda", *pair(*SHAPE, "f4", ("rows", "columns"))))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "layouts", "shape", "which"),
    [
        ("f2", ("rows", "rows"), (259, 272, 456), slice(None)),
        (BF16, ("rows", "columns"), (259, 261, 280), slice(3, 4)),
        ("f2", ("columns", "rows"), (264, 272, 261), slice(3, 4)),
        (BF16, ("columns", "columns"), (264, 259, 280), slice(0, 1)),
        ("f4", ("rows", "columns"), (259, 262, 260), slice(2, 3)),
    ],
)
def test_layouts_and_their_machine_code(dtype, layouts, shape, which):
    a, b = pair(*shape, dtype, layouts)
    precision = "tf32" if dtype == "f4" else "ieee"
    for kernel in check(a, b, random(shape[1:2], dtype), precision, which):
        check_machine_code(kernel)
    ptx = kernel.library.get_asm_str(cc=HOPPER)
    if dtype == "f4":  # ptxas does report a kernel that makes it serialise.
        assert "(C75" in ptxas_log(ptx.replace("wgmma.wait_group.sync.aligned 0;", ""))


@pytest.mark.sweep
def test_persistent_blocks_take_several_tiles_of_batches_that_broadcast():
    a, b = random((3, 1, 257, 264), "f2"), random((5, 264, 264), "f2")
    check(a, b, random((264,), "f2"), which=slice(3, 4))  # 135 tiles, for 132 multiprocessors


@pytest.mark.sweep
@pytest.mark.standin
def test_warps_may_run_in_any_order():
    with standin.options(order="reverse"):
        test_ragged_edges_with_nan_and_infinity()


@pytest.mark.sweep
def test_a_fused_epilogue():
    (a, b), column, full = pair(*SHAPE, "f2"), random((264, 1), "f2"), random(SHAPE[:2], "f4")
    x, y, z, scale = inputs = [_expr.variable(f"float{bits}") for bits in (32, 16, 32, 32)]
    program = _expr.Program.of(inputs, [(x * y + z) * scale])
    arrays = [place(array, "cuda") for array in (a, b, column, full)]
    call = bound_with(program, [*arrays, np.float32(3)], poisoned(SHAPE[:2], "f4", "cuda"))
    for _ in forced(call, choices(call)[:1]):
        reference = (expected(a, b)[0] * column + full) * 3
        assert_close(call.outputs[0], reference, rtol=1e-5, atol=1e-3)


@pytest.mark.sweep
@pytest.mark.standin
def test_a_race_times_them_and_warm_calls_and_graphs_follow_their_addresses():
    def call(seed):
        a, b = random((264, 264), "f2", seed=seed), random((264, 264), "f2", seed=seed + 1)
        reference, _, tolerance = expected(a, b)
        arrays = place(a, "cuda"), place(b, "cuda"), poisoned((264, 264), "f2", "cuda")
        with standin.counters() as counters:
            kernels.matmul(*arrays[:2], out=arrays[2])
        assert_close(arrays[2], reference, **tolerance)
        return counters, arrays

    kept = [call(0), call(2)]
    with repeats_only():
        counters, _ = call(4)
    # The stand-in's clock counts instructions, so wgmma wins.
    [launch] = counters.launch_log
    assert "pipelined" in launch.kernel and counters.driver_calls.count("cuLaunchKernel") == 1

    (a, b, out), stream = kept[0][1], cuda.stream()
    first = fetch(out)
    driver_call("cuStreamBeginCapture", stream.handle, CUstreamCaptureMode(0))
    kernels.matmul(a, b, out=out, stream=stream)
    graph = driver_call("cuGraphInstantiate", driver_call("cuStreamEndCapture", stream.handle), 0)
    for _ in range(2):
        poison(out)
        driver_call("cuGraphLaunch", graph, stream.handle)
        stream.synchronize()
        assert fetch(out).tobytes() == first.tobytes()


@pytest.mark.parametrize(
    ("dtype", "n", "flip", "message"),
    [
        ("f8", 8, False, "not float64"),
        ("f2", 12, False, "multiple of 8"),
        ("f4", 8, True, "along k"),
    ],
)
def test_mistakes_with_the_primitives_are_explained(dtype, n, flip, message):
    @cuda.jit
    def kernel(x):
        tile = p.shared(0, x)
        p.multiply_tiles(p.registers(8, float32), n, tile, tile, False, flip)

    with pytest.raises(TypingError, match=message):
        kernel[1, 128](cuda.device_array(1, dtype))
