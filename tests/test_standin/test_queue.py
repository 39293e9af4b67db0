"""Work runs as late as the rules allow, and a missing wait is a fault."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda

from tests import standin

from .helpers import call, error_of, faults, in_child, launch, load, module

pytestmark = pytest.mark.standin
LEGACY, PER_THREAD = 1, 2
GLOBAL, THREAD_LOCAL, RELAXED = map(driver.CUstreamCaptureMode, range(3))
RACE = "LAUNCH_FAILED", "global-memory race"


@pytest.fixture(autouse=True)
def context():
    cuda.current_context()
    with cuda.defer_cleanup():
        yield


@pytest.fixture(scope="module")
def kernels():
    cuda.current_context()
    bodies = {
        "store": "st.global.u8 [%a0], 7;",
        "load": "ld.volatile.global.u8 %h0, [%a0];",
        "atomic": "red.global.add.u32 [%a0], 1;",
    }
    return {name: load(body, pointers=1) for name, body in bodies.items()}


@pytest.fixture
def watched():
    """Bytes that the host can look at without a call to the driver."""
    array = cuda.mapped_array(8, "u1")
    array[:] = 0
    return array


def stream_of(kind):
    handles = {"legacy": LEGACY, "per-thread": PER_THREAD}
    return handles.get(kind) or int(call("cuStreamCreate", kind == "non-blocking"))


def two_streams():
    return stream_of("non-blocking"), stream_of("non-blocking")


def wait(stream, other):
    event = call("cuEventCreate", 2)
    call("cuEventRecord", event, other)
    call("cuStreamWaitEvent", stream, event, 0)


@pytest.mark.parametrize(
    ("first", "second", "ordered"),
    [
        ("legacy", "blocking", True),
        ("blocking", "legacy", True),
        ("per-thread", "legacy", True),
        ("legacy", "per-thread", True),
        ("per-thread", "per-thread", True),
        ("blocking", "blocking", False),
        ("blocking", "per-thread", False),
        ("legacy", "non-blocking", False),
        ("non-blocking", "legacy", False),
    ],
)
def test_which_streams_wait_for_each_other(kernels, watched, first, second, ordered):
    first, second = stream_of(first), stream_of(second)
    launch(kernels["store"], stream=first, pointer=watched.ctypes.data)
    launch(kernels["store"], stream=second, pointer=watched.ctypes.data + 1)
    assert not watched.any()
    call("cuStreamSynchronize", second)
    assert watched[:2].tolist() == [7 * ordered, 7]
    cuda.synchronize()
    assert watched[0] == 7


def test_each_thread_has_its_own_per_thread_stream(kernels, watched):
    with ThreadPoolExecutor(initializer=cuda.current_context) as pool:
        pool.submit(launch, kernels["store"], stream=PER_THREAD, pointer=watched.ctypes.data)
    call("cuStreamSynchronize", PER_THREAD)
    assert watched[0] == 0


def test_an_event_stands_for_what_came_before_its_last_record(kernels, watched):
    (first, second), event = two_streams(), call("cuEventCreate", 0)
    launch(kernels["store"], stream=first, pointer=watched.ctypes.data)
    call("cuEventRecord", event, first)
    call("cuStreamWaitEvent", second, event, 0)
    launch(kernels["store"], stream=first, pointer=watched.ctypes.data + 1)
    call("cuEventRecord", event, first)
    assert error_of("cuEventQuery", event) == "NOT_READY" and not watched.any()
    call("cuStreamSynchronize", second)
    assert watched[:2].tolist() == [7, 0]
    call("cuEventSynchronize", event)
    assert watched[1] == 7


@pytest.mark.parametrize(
    ("first", "second", "offset", "races"),
    [
        ("store", "load", 0, True),
        ("load", "store", 0, True),
        ("store", "store", 0, True),
        ("atomic", "load", 3, True),
        ("atomic", "load", 4, False),
        ("store", "store", 1, False),
        ("load", "load", 0, False),
        ("atomic", "atomic", 0, False),
    ],
)
def test_unordered_launches_race_to_the_byte(kernels, first, second, offset, races):
    (one, other), address = two_streams(), int(call("cuMemAlloc", 8))

    def run(between):
        launch(kernels[first], stream=one, pointer=address)
        between()
        launch(kernels[second], stream=other, pointer=address + offset)
        call("cuStreamSynchronize", one)  # too late to order them
        return standin.take_fault()

    assert not run(lambda: wait(other, one))
    assert not run(lambda: call("cuStreamSynchronize", one))
    fault = run(lambda: None)
    assert bool(fault) == races
    assert not races or f"race at offset {offset} of an allocation of 8 bytes" in fault.message


def test_a_copy_reads_pageable_memory_at_once_and_pinned_memory_late():
    stream, address = stream_of("blocking"), int(call("cuMemAlloc", 2))
    pageable, pinned = np.ones(1, "u1"), cuda.pinned_array(1, "u1")
    pinned[0] = 1
    call("cuMemcpyHtoDAsync", address, pageable, 1, stream)
    call("cuMemcpyHtoDAsync", address + 1, pinned, 1, stream)
    pageable[0] = pinned[0] = 2
    call("cuMemcpyDtoH", result := np.zeros(2, "u1"), address, 2)
    assert result.tolist() == [1, 2]


def test_a_blocking_copy_from_pageable_memory_may_still_be_under_way(kernels):
    address = int(call("cuMemAlloc", 1))
    with faults(*RACE):
        call("cuMemcpyHtoD", address, np.ones(1, "u1"), 1)
        launch(kernels["load"], stream=stream_of("non-blocking"), pointer=address)


def test_pool_memory_must_outlast_its_use_on_another_stream(kernels):
    owner, user = two_streams()

    def use(then):
        address = int(call("cuMemAllocAsync", 1, owner))
        wait(user, owner)
        launch(kernels["store"], stream=user, pointer=address)
        then()
        call("cuMemFreeAsync", address, owner)
        return address

    freed = use(lambda: wait(owner, user))
    assert int(call("cuMemAllocAsync", 1, stream_of("non-blocking"))) != freed
    wait(user, owner)
    assert int(call("cuMemAllocAsync", 1, user)) == freed
    assert not standin.take_fault()
    with faults("ILLEGAL_ADDRESS", "freed or not yet allocated"):
        use(lambda: None)
    with faults(*RACE):
        use(lambda: None)
        call("cuStreamSynchronize", user)


def test_the_branches_of_a_graph_are_unordered(kernels):
    (origin, side), address = two_streams(), int(call("cuMemAlloc", 1))

    def replay(between):
        call("cuStreamBeginCapture", origin, GLOBAL)
        wait(side, origin)
        launch(kernels["store"], stream=origin, pointer=address)
        between()
        launch(kernels["load"], stream=side, pointer=address)
        wait(origin, side)
        executable = call("cuGraphInstantiate", call("cuStreamEndCapture", origin), 0)
        for stream in two_streams():
            call("cuGraphLaunch", executable, stream)

    replay(lambda: wait(side, origin))
    assert not standin.take_fault()
    with faults(*RACE):
        replay(lambda: None)


def test_a_capture_must_join_its_streams_and_may_not_wait_for_others(kernels, watched):
    (origin, side), outside = two_streams(), call("cuEventCreate", 0)
    call("cuEventRecord", outside, side)
    call("cuStreamBeginCapture", origin, RELAXED)
    wait(side, origin)
    launch(kernels["store"], stream=side, pointer=watched.ctypes.data)
    assert error_of("cuStreamEndCapture", origin) == "STREAM_CAPTURE_UNJOINED"
    call("cuStreamBeginCapture", origin, RELAXED)
    assert error_of("cuStreamWaitEvent", origin, outside, 0) == "STREAM_CAPTURE_ISOLATION"
    assert error_of("cuStreamEndCapture", origin) == "STREAM_CAPTURE_INVALIDATED"


@pytest.mark.parametrize("thread_mode", [GLOBAL, THREAD_LOCAL, RELAXED])
@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
@pytest.mark.parametrize("same_thread", [True, False])
def test_who_may_make_an_unsafe_call_during_a_capture(mode, thread_mode, same_thread):
    stream, other = two_streams()

    def unsafe():
        before = call("cuThreadExchangeStreamCaptureMode", thread_mode)
        outcome = error_of("cuStreamSynchronize", other)
        call("cuThreadExchangeStreamCaptureMode", before)
        return outcome

    call("cuStreamBeginCapture", stream, mode)
    with ThreadPoolExecutor() as pool:
        outcome = unsafe() if same_thread else pool.submit(unsafe).result()
    ending = error_of("cuStreamEndCapture", stream)
    forbidden = RELAXED not in (mode, thread_mode) if same_thread else mode == thread_mode == GLOBAL
    refused = "STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_INVALIDATED"
    assert (outcome, ending) == (refused if forbidden else ("CUDA_SUCCESS",) * 2)


def test_a_long_queue_and_a_forgotten_stream_still_end_right(kernels):
    (forgotten, busy), counter = two_streams(), cuda.mapped_array(2, "u4")
    counter[:] = 0
    launch(kernels["atomic"], stream=forgotten, pointer=counter.ctypes.data + 4)
    for _ in range(2000):
        launch(kernels["atomic"], stream=busy, pointer=counter.ctypes.data)
    assert 0 < counter[0] < 2000
    cuda.synchronize()
    assert counter.tolist() == [2000, 1]


def what_belongs_to_a_context():
    """Runs in a process of its own, with two devices."""
    call("cuInit", 0)
    first, second = (call("cuDevicePrimaryCtxRetain", device) for device in (0, 1))
    call("cuCtxSetCurrent", first)
    ptx = module("st.global.u8 [%a0], 7;", 1).encode() + b"\0"
    library = call("cuLibraryLoadData", ptx, [], [], 0, [], [], 0)
    kernel = call("cuLibraryGetKernel", library, b"snippet")
    function, stream = call("cuKernelGetFunction", kernel), stream_of("blocking")
    event, number = call("cuEventCreate", 0), int(call("cuCtxGetId", first))
    plain, pooled = int(call("cuMemAlloc", 1)), int(call("cuMemAllocAsync", 1, 0))
    kernel = driver.CUfunction(int(kernel))
    stale = "INVALID_HANDLE"

    call("cuCtxSetCurrent", second)
    assert launch(function) == error_of("cuEventRecord", event, 0) == stale
    assert error_of("cuMemsetD8", plain, 0, 1) == "INVALID_VALUE"
    assert launch(kernel, pointer=plain) == "CUDA_SUCCESS"
    assert "on another device" in standin.take_fault().message

    call("cuCtxSetCurrent", first)
    call("cuDevicePrimaryCtxReset", 0)
    assert error_of("cuMemAlloc", 1) == "CONTEXT_IS_DESTROYED"
    call("cuDevicePrimaryCtxRetain", 0)
    assert int(call("cuCtxGetId", first)) != number
    assert launch(function) == launch(kernel, stream=stream) == stale
    assert error_of("cuEventRecord", event, 0) == stale
    assert error_of("cuMemFree", plain) == "INVALID_VALUE"
    assert launch(kernel, pointer=pooled) == "CUDA_SUCCESS" and not standin.take_fault()
    call("cuLibraryUnload", library)
    assert launch(kernel, pointer=pooled) == stale


def test_handles_and_pointers_belong_to_one_context():
    in_child(what_belongs_to_a_context, env=standin.environment(devices="A100,A100"))


def stream_zero_is_not_the_legacy_stream():
    flags = cuda.mapped_array(2, "u1")
    flags[:] = 0
    store = load("st.global.u8 [%a0], 7;", pointers=1)
    launch(store, stream=stream_of("blocking"), pointer=flags.ctypes.data)
    launch(store, stream=0, pointer=flags.ctypes.data + 1)
    call("cuStreamSynchronize", PER_THREAD)
    assert flags.tolist() == [0, 7]


def test_cuda_python_can_make_stream_zero_the_per_thread_one():
    env = standin.environment() | {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    in_child(stream_zero_is_not_the_legacy_stream, env=env)
