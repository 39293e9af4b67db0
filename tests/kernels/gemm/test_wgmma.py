"""The kernel for sm_90: results, machine code, warm calls, and its guard."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from cuda.bindings import driver, nvjitlink
from cuda.bindings.driver import CUstreamCaptureMode
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda, float32
from numba.core.errors import TypingError

import kernels
from benchmarks._choices import BoundCall
from kernels import _expr
from kernels import primitives as p
from kernels.gemm import bind
from kernels.gemm._cuda_wgmma import WGMMA, wgmma
from nbtune.library import PER_THREAD_STREAM
from tests import standin
from tests.kernels.gemm.cases import BF16, bound, bound_with, expected, pair, random
from tests.kernels.helpers import (
    assert_close,
    compile_for,
    device_view,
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


def picked(call, which):
    """The choices with these places in `WGMMA`.

    The stand-in names a hang as a fault, so there they skip the worker, which takes seconds.
    """
    found = [choice for choice in choices(call) if WGMMA.index(choice.config) in which]
    assert len(found) == len(which)
    if not standin.is_active():
        return found
    launch = partial(wgmma.__wrapped__, **call.arguments)
    return [dataclasses.replace(each, launch=partial(launch, **each.config)) for each in found]


def check(a, b, bias=None, precision="ieee", *, which):
    """Returns the kernels that ran."""
    call = bound("cuda", a, b, bias, precision)
    reference, _, tolerance = expected(a, b, bias, precision == "tf32")
    with launched_kernels() as launched:
        for choice in forced(call, picked(call, which)):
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
    assert bool(sass.count("UTMASTG")) != bool(sass.count("STG")) and not loop.count("UTMASTG")
    assert (sass.stack_bytes, sass.float64_instructions) == (0, 0)
    log = ptxas_log(kernel.library.get_asm_str(cc=HOPPER))
    assert "0 bytes spill stores" in log and "(C75" not in log, log


def test_ragged_edges_with_nan_and_infinity():
    a, b = pair(*SHAPE, "f2")
    a[263, 279], a[3, 0], b[11, 271] = np.nan, np.inf, -np.inf
    [kernel] = check(a, b, which=[5])
    assert "global.shared::cta.bulk_group" in kernel.library.get_asm_str(cc=HOPPER)


def test_it_competes_only_where_it_can_and_may_gain():
    a, b = pair(*SHAPE, "f2")
    assert not choices(bound("cuda", a[:256], b))
    assert not choices(bound("cuda", *pair(*SHAPE, "f2", ("shifted", "rows"))))
    assert not choices(bound("cuda", np.broadcast_to(a[:1], a.shape), b))
    assert not choices(bound("cuda", *pair(*SHAPE), precision="tf32"))
    assert not choices(bound("cuda", *pair(*SHAPE, "f4", ("rows", "columns"))))


def product_into(out, a, b):
    inputs = [place(a, "cuda"), place(b, "cuda"), None]
    return BoundCall(bind, (None, "ieee", None), inputs, [out])


@pytest.mark.parametrize(
    ("n", "pitch", "skip", "by_tma"),
    [(264, 272, 8, True), (260, 272, 0, False), (264, 268, 0, False), (264, 272, 4, False)],
)
def test_tma_stores_only_rows_of_whole_chunks(n, pitch, skip, by_tma):
    memory = poisoned(264 * 272 + 8, "f2", "cuda")
    out = device_view(memory, (264, n), (2 * pitch, 2), "f2", 2 * skip)
    call = product_into(out, *pair(264, n, 264, "f2", ("rows", "columns")))
    configs = [config for config in WGMMA if by_tma or not config["BUFFERS"]]
    assert [choice.config for choice in choices(call)] == configs


@pytest.mark.parametrize(
    ("module", "name", "old", "new"),
    [
        (driver, "cuDriverGetVersion", (0, 12040), (0, 12050)),
        (nvjitlink, "version", (12, 4), (12, 5)),
        (cuda.runtime, "get_version", (12, 4), (12, 5)),
    ],
    ids=["driver", "linker", "toolkit"],
)
def test_it_needs_cuda_12_5(module, name, old, new, monkeypatch):
    call = bound("cuda", *pair(*SHAPE, "f2"))
    monkeypatch.setattr(module, name, lambda: new)
    assert choices(call)
    monkeypatch.setattr(module, name, lambda: old)
    assert not choices(call) and call.choices()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "layouts", "shape", "which"),
    [
        ("f2", ("rows", "rows"), (259, 272, 456), range(len(WGMMA))),
        (BF16, ("rows", "columns"), (259, 261, 280), [1]),
        ("f2", ("columns", "rows"), (264, 272, 261), [5]),
        (BF16, ("columns", "columns"), (264, 264, 280), [4]),
        ("f4", ("rows", "columns"), (259, 260, 260), [3]),
    ],
)
def test_layouts_and_their_machine_code(dtype, layouts, shape, which):
    a, b = pair(*shape, dtype, layouts)
    precision = "tf32" if dtype == "f4" else "ieee"
    for kernel in check(a, b, random(shape[1:2], dtype), precision, which=which):
        check_machine_code(kernel)
    ptx = kernel.library.get_asm_str(cc=HOPPER)
    if dtype == "f4":  # ptxas does report a kernel that makes it serialise.
        assert "(C75" in ptxas_log(ptx.replace("wgmma.wait_group.sync.aligned 0;", ""))


@pytest.mark.sweep
def test_persistent_blocks_take_several_tiles_of_batches_that_broadcast():
    a, b = random((3, 1, 257, 264), "f2"), random((5, 264, 264), "f2")
    check(a, b, random((264,), "f2"), which=[5])  # 135 tiles, for 132 multiprocessors


@pytest.mark.sweep
def test_tma_stores_leave_the_gaps_of_an_output_alone():
    a, b = pair(*SHAPE, "f2")
    memory, (reference, _, tolerance) = poisoned((266, 288), "f2", "cuda"), expected(a, b)
    call = product_into(device_view(memory, SHAPE[:2], memory.strides, "f2", 2 * 296), a, b)
    [choice] = [each for each in choices(call) if each.config == WGMMA[5]]
    choice.launch()  # After a run in a worker, as a user's would be.
    whole = fetch(memory)
    assert_close(whole[1:265, 8:280], reference, **tolerance)
    assert np.isnan(whole).sum() == whole.size - reference.size


@pytest.mark.sweep
@pytest.mark.standin
def test_warps_may_run_in_any_order():
    with standin.options(order="reverse"):
        test_ragged_edges_with_nan_and_infinity()


@pytest.mark.sweep
def test_a_fused_epilogue():
    (a, b), column, full = pair(*SHAPE, "f2"), random((264, 1), "f2"), random(SHAPE[:2], "f4")
    full = np.asfortranarray(full)  # Its step along a row is not compiled in.
    x, y, z, scale = inputs = [_expr.variable(f"float{bits}") for bits in (32, 16, 32, 32)]
    program = _expr.Program.of(inputs, [(x * y + z) * scale])
    arrays = [place(array, "cuda") for array in (a, b, column, full)]
    call = bound_with(program, [*arrays, np.float32(3)], poisoned(SHAPE[:2], "f4", "cuda"))
    with launched_kernels() as launched:
        for _ in forced(call, picked(call, [0, 2])):
            reference = (expected(a, b)[0] * column + full) * 3
            assert_close(call.outputs[0], reference, rtol=1e-5, atol=1e-3)
    check_machine_code(launched[1])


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

    check_threads_and_streams()


def check_threads_and_streams():
    """Warm calls that are all queued at once. The stand-in faults if two share their maps."""
    streams = [*[cuda.stream()] * 2, cuda.stream(), *[PER_THREAD_STREAM] * 2]
    inputs = [[random((264, 264), "f2", seed=10 * i + j) for j in (0, 1)] for i in range(5)]
    arrays = [[*(place(x, "cuda") for x in each)] for each in inputs]
    outs, together = [poisoned((264, 264), "f2", "cuda") for _ in streams], threading.Barrier(5)

    def multiply(operands, out, stream):
        cuda.current_context()
        together.wait(60)
        with repeats_only():
            kernels.matmul(*operands, out=out, stream=stream)
        together.wait(60)

    cuda.synchronize()
    with standin.counters() as counters, ThreadPoolExecutor(5) as pool:
        list(pool.map(multiply, arrays, outs, streams))
    assert ["pipelined" in launch.kernel for launch in counters.launch_log] == [True] * 5
    for (a, b), out in zip(inputs, outs, strict=True):
        reference, _, tolerance = expected(a, b)
        assert_close(out, reference, **tolerance)


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_a_users_kernel_stores_a_tile_bit_for_bit(dtype):
    width = 128 // np.dtype(dtype).itemsize

    @cuda.jit
    def kernel(x, out, maps):
        lane, tile = p.index(cuda.threadIdx.x), p.align_tiles(p.shared(0, x))
        p.store_map(p.pointer(maps), p.pointer(out), out.shape, (2 * width,), 32)
        for column in range(width):
            p.tile_element(tile, lane, column)[0] = x[lane, column]
        p.fence_tiles()
        cuda.syncwarp()
        if lane == 0:
            p.store_tile(p.pointer(maps), (3, width + width // 2), tile)
            p.wait_stores(0)

    x, wanted = random((32, width), dtype), np.zeros((20, 2 * width), dtype)
    out = cuda.to_device(wanted)
    kernel[1, 32, 0, 32 * 128 + 1024](cuda.to_device(x), out, cuda.device_array(128, "u1"))
    wanted[3:, -width // 2 :] = x[:17, : width // 2]
    assert fetch(out).tobytes() == wanted.tobytes()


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
