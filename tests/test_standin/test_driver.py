"""Launch limits, memory, the clock, graphs and threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import Device
from numba import cuda

from tests import standin

from .helpers import call, error_of, launch, leaving, load, module, run

pytestmark = pytest.mark.standin
GLOBAL, THREAD_LOCAL, RELAXED = map(driver.CUstreamCaptureMode, range(3))
Attribute = driver.CUfunction_attribute


@pytest.fixture(autouse=True)
def context():
    cuda.current_context()
    with cuda.defer_cleanup():
        yield


def test_grid_and_block_limits():
    empty = load("")
    assert launch(empty, (1, 65535, 1)) == launch(empty, block=(4, 4, 64)) == "CUDA_SUCCESS"
    for grid in (0, 1, 1), (1, 65536, 1), (1, 1, 65536), (2**31, 1, 1):
        assert launch(empty, grid) == "INVALID_VALUE"
    for block in (1025, 1, 1), (1, 1, 65), (33, 32, 1):
        assert launch(empty, block=block) == "INVALID_VALUE"
    assert standin.last_refusal() == "1056 threads in a block; the limit is 1024"

    bounded = load("", directives=".maxntid 64")
    assert launch(bounded, block=(8, 8, 1)) == "CUDA_SUCCESS"
    assert launch(bounded, block=(65, 1, 1)) == "INVALID_VALUE"


def test_shared_memory_past_48_kib_needs_the_opt_in():
    kernel = load(".shared .b8 fixed[4096]; st.volatile.shared.u32 [fixed], %t;")
    assert call("cuFuncGetAttribute", Attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel) == 4096
    assert launch(kernel, shared=45056) == "CUDA_SUCCESS"
    assert launch(kernel, shared=45057) == "INVALID_VALUE"

    room = cuda.get_current_device().MAX_SHARED_MEMORY_PER_BLOCK_OPTIN - 4096
    limit = Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert error_of("cuFuncSetAttribute", kernel, limit, room + 1) == "INVALID_VALUE"
    call("cuFuncSetAttribute", kernel, limit, room)
    assert launch(kernel, shared=room) == "CUDA_SUCCESS"


def test_the_cubins_registers_limit_the_block():
    loads = "".join(f"ld.volatile.global.u32 v{i}, [%a0];" for i in range(110))
    stores = "".join(f"st.volatile.global.u32 [%a0], v{i};" for i in range(110))
    kernel = load(f".reg .b32 v<110>; {loads} {stores}", pointers=1)
    assert 110 < call("cuFuncGetAttribute", Attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, kernel) <= 128
    word = cuda.device_array(1, "u4")
    pointer = word.__cuda_array_interface__["data"][0]
    assert launch(kernel, block=(512, 1, 1), pointer=pointer) == "CUDA_SUCCESS"
    assert launch(kernel, block=(513, 1, 1), pointer=pointer) == "LAUNCH_OUT_OF_RESOURCES"


def test_code_for_another_architecture_is_refused():
    from cuda.core import Linker, LinkerOptions, ObjectCode

    source = ObjectCode.from_ptx(module("").encode())
    cubin = Linker(source, options=LinkerOptions(arch="sm_120")).link("cubin")
    kernel = call("cuKernelGetFunction", cubin.get_kernel("snippet").handle)
    assert launch(kernel) == "NO_BINARY_FOR_GPU"


def test_memory_runs_out():
    with leaving(4096):
        first = call("cuMemAlloc", 3072)
        assert call("cuMemGetInfo")[0] == 1024
        assert error_of("cuMemAlloc", 1025) == "OUT_OF_MEMORY"
        call("cuMemFree", first)
        call("cuMemFree", call("cuMemAlloc", 4096))


def test_ranges_are_known_and_copies_stay_inside_them():
    base, host = int(call("cuMemAlloc", 100)), np.zeros(128, "u1")
    start, size = call("cuMemGetAddressRange", base + 99)
    assert (int(start), size) == (base, 100)
    assert error_of("cuMemGetAddressRange", base + 100) == "NOT_FOUND"
    call("cuMemsetD16Async", base + 2, 0x0102, 2, 0)
    call("cuMemcpyDtoH", host, base, 100)
    assert host[:7].tolist() == [255, 255, 2, 1, 2, 1, 255]
    assert error_of("cuMemcpyDtoH", host, base + 1, 100) == "INVALID_VALUE"
    assert error_of("cuMemsetD8", base, 0, 101) == "INVALID_VALUE"
    assert error_of("cuMemcpyHtoD", host.ctypes.data, host, 1) == "INVALID_VALUE"
    call("cuMemFree", base)


@cuda.jit
def increment(x):
    x[cuda.grid(1)] += 1


@pytest.mark.parametrize(
    ("allocate", "memory_type"), [(cuda.mapped_array, 1), (cuda.managed_array, 2)]
)
def test_host_and_device_share_mapped_and_managed_memory(allocate, memory_type):
    x = allocate(32, "i4")
    x[:] = 4
    increment[1, 32](x)
    cuda.synchronize()
    assert (x == 5).all()
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    assert call("cuPointerGetAttribute", attribute, x.ctypes.data) == memory_type


def microseconds(work, before=lambda: None):
    start, end = cuda.event(), cuda.event()
    cuda.synchronize()
    before()
    start.record()
    work()
    end.record()
    end.synchronize()
    return pytest.approx(1000 * start.elapsed_time(end), abs=0.005)


def test_the_clock_counts_the_launch_each_warp_instruction_and_the_longest_sleep():
    kernel = load("nanosleep.u32 50000;")  # three instructions, with the frame's two
    assert microseconds(lambda: None) == 0
    assert microseconds(lambda: launch(kernel)) == 2 + 50 + 0.003
    assert microseconds(lambda: launch(kernel, (500, 1, 1), (64, 1, 1))) == 2 + 50 + 3


def test_the_hosts_launch_cost_is_hidden_behind_a_sleeping_kernel():
    short, long = load("nanosleep.u32 4000;"), load("nanosleep.u32 100000;")
    with standin.options(host_launch_us=30):
        assert microseconds(lambda: launch(short)) == 30 + 6.003
        assert microseconds(lambda: launch(short), before=lambda: launch(long)) == 6.003
        outruns = microseconds(lambda: launch(short), before=lambda: launch(short))
        assert outruns == 30  # the queue ran dry while the host prepared the launch


def test_a_kernel_can_wait_on_the_timer():
    body = """
        mov.u64 %d0, %globaltimer; add.u64 %d0, %d0, 9000;
        WAIT: mov.u64 %d1, %globaltimer; setp.lt.u64 %p0, %d1, %d0; @%p0 bra WAIT;
    """
    kernel = load(body)
    assert microseconds(lambda: launch(kernel)).expected == pytest.approx(11, abs=0.02)


def test_events_are_not_ready_until_the_host_has_waited():
    start, end = (call("cuEventCreate", 0) for _ in range(2))
    call("cuEventRecord", start, 0)
    launch(load("nanosleep.u32 1000000;"))
    call("cuEventRecord", end, 0)
    assert error_of("cuEventElapsedTime", start, end) == "NOT_READY"
    assert "CUDA_SUCCESS" in (error_of("cuEventQuery", end) for _ in range(1000))
    assert call("cuEventElapsedTime", start, end) > 1


def test_a_graph_runs_when_launched_and_not_when_captured():
    x, y = (cuda.to_device(np.zeros(32, "i4")) for _ in range(2))
    stream, side, fork, join = cuda.stream(), cuda.stream(), cuda.event(), cuda.event()
    increment[1, 32, stream](x)
    call("cuStreamBeginCapture", stream.handle, GLOBAL)
    increment[1, 32, stream](x)
    fork.record(stream)
    fork.wait(side)
    assert call("cuStreamIsCapturing", side.handle).name.endswith("ACTIVE")
    y.copy_to_device(x, stream=side)
    join.record(side)
    join.wait(stream)
    graph = call("cuStreamEndCapture", stream.handle)
    assert (x[0], y[0]) == (1, 0)

    executable = call("cuGraphInstantiate", graph, 0)
    call("cuGraphDestroy", graph)
    for _ in range(2):
        call("cuGraphLaunch", executable, stream.handle)
    assert (x[0], y[0]) == (3, 3)


def test_cuda_cores_graph_builder():
    x = cuda.to_device(np.zeros(32, "i4"))
    increment[1, 32](x)
    builder = Device().create_graph_builder().begin_building()
    increment[1, 32, builder.stream](x)
    builder.end_building().complete().launch(Device().default_stream)
    assert x[0] == 2


@pytest.mark.parametrize(
    ("illegal", "error"),
    [
        (lambda stream: error_of("cuStreamSynchronize", stream), "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda stream: error_of("cuCtxSynchronize"), "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda stream: error_of("cuMemAlloc", 8), "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda stream: launch(load("")), "STREAM_CAPTURE_IMPLICIT"),
    ],
    ids=["stream sync", "device sync", "allocation", "default stream"],
)
def test_an_illegal_call_invalidates_the_capture(illegal, error):
    stream = call("cuStreamCreate", 0)
    call("cuStreamBeginCapture", stream, GLOBAL)
    outcome = illegal(stream), call("cuStreamIsCapturing", stream).name
    assert error_of("cuStreamEndCapture", stream) == "STREAM_CAPTURE_INVALIDATED"
    assert outcome == (error, "CU_STREAM_CAPTURE_STATUS_INVALIDATED")
    call("cuStreamSynchronize", stream)


@pytest.mark.parametrize(
    ("mode", "ending"),
    [
        (GLOBAL, "STREAM_CAPTURE_INVALIDATED"),
        (THREAD_LOCAL, "CUDA_SUCCESS"),
        (RELAXED, "CUDA_SUCCESS"),
    ],
)
def test_whether_another_thread_may_allocate_depends_on_the_mode(mode, ending):
    stream, current = call("cuStreamCreate", 0), call("cuCtxGetCurrent")
    call("cuStreamBeginCapture", stream, mode)
    with ThreadPoolExecutor(initializer=call, initargs=("cuCtxSetCurrent", current)) as pool:
        pool.submit(error_of, "cuMemAlloc", 8).result()
    assert error_of("cuStreamEndCapture", stream) == ending


def test_threads_load_and_launch_at_once():
    def work(n):
        x, stream = cuda.to_device(np.full(4096, n, "i4")), cuda.stream()
        out = np.zeros(1, "u4")
        run(f"red.global.add.u32 [%a0], {n};", out)
        for _ in range(50):
            increment[32, 128, stream](x)
        return int(out[0]), set(x.copy_to_host().tolist())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [(32 * n, {n + 50}) for n in range(8)]
