"""Stream-ordered memory, the log of driver calls, and the idle driver."""

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda

from tests import standin

from .helpers import call, error_of, faults, launch, load

pytestmark = pytest.mark.standin
GLOBAL = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
MIB = 1 << 20


@pytest.fixture(autouse=True)
def context():
    cuda.current_context()
    with cuda.defer_cleanup():
        yield


@pytest.fixture
def pool():
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    pool = call("cuMemPoolCreate", properties)
    yield pool
    call("cuMemPoolDestroy", pool)
    assert error_of("cuMemPoolTrimTo", pool, 0) == "INVALID_VALUE"


@pytest.fixture
def stream():
    return call("cuStreamCreate", 1)


@pytest.fixture
def store():
    """A kernel that stores 7 in the byte that it is pointed at."""
    return load("st.global.u8 [%a0], 7;", pointers=1)


def attribute(name):
    return getattr(driver.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")


def held(pool):
    names = "USED_MEM_CURRENT", "RESERVED_MEM_CURRENT"
    return [int(call("cuMemPoolGetAttribute", pool, attribute(name))) // MIB for name in names]


def first_byte(address, stream):
    host = np.zeros(1, "u1")
    call("cuMemcpyDtoHAsync", host, address, 1, stream)
    return host[0]


def test_a_pool_keeps_what_its_threshold_allows(pool, stream):
    free = call("cuMemGetInfo")[0]
    call("cuMemPoolSetAttribute", pool, attribute("RELEASE_THRESHOLD"), driver.cuuint64_t(4 * MIB))
    address = call("cuMemAllocFromPoolAsync", 10 * MIB, pool, stream)
    assert held(pool) == [10, 10] and call("cuMemGetInfo")[0] == free - 10 * MIB
    call("cuMemFreeAsync", address, stream)
    assert held(pool) == [0, 10]
    call("cuStreamSynchronize", stream)
    assert held(pool) == [0, 4]
    call("cuMemPoolTrimTo", pool, 0)
    assert held(pool) == [0, 0] and call("cuMemGetInfo")[0] == free


def test_a_freed_block_is_reused_at_once_with_exact_bounds(pool, stream, store):
    first = int(call("cuMemAllocFromPoolAsync", 100, pool, stream))
    launch(store, stream=stream, pointer=first + 99)
    call("cuMemFreeAsync", first, stream)
    assert error_of("cuMemFreeAsync", first, stream) == "INVALID_VALUE"
    assert int(call("cuMemAllocFromPoolAsync", 99, pool, stream)) == first
    ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    assert call("cuPointerGetAttribute", ordinal, first) == 0
    with faults("ILLEGAL_ADDRESS", "offset 99 of an allocation of 99 bytes"):
        launch(store, stream=stream, pointer=first + 99)
    call("cuMemFreeAsync", first, stream)
    with faults("ILLEGAL_ADDRESS", "freed or not yet allocated"):
        launch(store, stream=stream, pointer=first)


def test_a_graph_allocates_each_time_it_runs(stream, store):
    outside = call("cuMemAllocAsync", 1, stream)
    call("cuStreamBeginCapture", stream, GLOBAL)
    temporary, result = (int(call("cuMemAllocAsync", 1, stream)) for _ in range(2))
    launch(store, stream=stream, pointer=temporary)
    call("cuMemcpyDtoDAsync", result, temporary, 1, stream)
    call("cuMemFreeAsync", temporary, stream)
    assert error_of("cuMemFreeAsync", outside, stream) == "INVALID_VALUE"
    graph = call("cuStreamEndCapture", stream)
    assert error_of("cuMemFreeAsync", result, stream) == "INVALID_VALUE"

    executable = call("cuGraphInstantiate", graph, 0)
    for _ in range(2):
        call("cuGraphLaunch", executable, stream)
        assert first_byte(result, stream) == 7
        assert error_of("cuGraphLaunch", executable, stream) == "INVALID_VALUE"
        call("cuMemFreeAsync", result, stream)
    call("cuGraphExecDestroy", executable)

    freeing = call("cuGraphInstantiate", graph, 1)
    for _ in range(2):
        call("cuGraphLaunch", freeing, stream)
    assert first_byte(result, stream) == 7
    with faults("ILLEGAL_ADDRESS", "freed or not yet allocated"):
        launch(store, stream=stream, pointer=temporary)


def test_the_log_has_each_call_once_and_a_launchs_parameters(stream, store):
    with standin.counters() as c:
        address = int(call("cuMemAllocAsync", 1, stream))
        call("cuStreamIsCapturing", stream)
        launch(store, stream=stream, pointer=address)
        first_byte(address, stream)
        call("cuMemFree", address)
    names = "MemAllocAsync StreamIsCapturing LaunchKernel MemcpyDtoHAsync MemFree"
    assert c.driver_calls == [f"cu{name}" for name in names.split()]
    assert c.launch_log[0].parameters == [address.to_bytes(8, "little")]


def test_an_idle_driver_runs_and_holds_nothing(pool, stream, store):
    real = int(call("cuMemAllocAsync", 1, stream))
    with standin.options(idle=True):
        first, second = (int(call("cuMemAllocFromPoolAsync", MIB, pool, stream)) for _ in range(2))
        assert launch(store, stream=stream, pointer=real) == "CUDA_SUCCESS"
        call("cuMemFreeAsync", first, stream)
    call("cuMemFreeAsync", second, stream)
    assert second - first >= MIB and held(pool) == [0, 0] and first_byte(real, stream) == 255
