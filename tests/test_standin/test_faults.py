"""Each kind of broken kernel faults, and its repaired twin does not."""

import numpy as np
import pytest
from numba import cuda, float32

from tests import standin

from .helpers import each, error_of, faults, run

pytestmark = pytest.mark.standin


@cuda.jit
def copy(x, out, n, shift):
    i = cuda.grid(1)
    if i < n:
        out[i] = x[i + shift]


@pytest.mark.parametrize(
    ("n", "shift", "message"),
    [
        (33, 1, "global load of 1 bytes at offset 33 of an allocation of 33 bytes"),
        (33, 0, "global store of 1 bytes at offset 32 of an allocation of 32 bytes"),
        (32, -34, "global load of 1 bytes at offset -1 of an allocation of 33 bytes"),
    ],
)
def test_global_bounds_are_exact_to_the_byte(n, shift, message):
    x, out = cuda.to_device(np.arange(33, dtype="u1")), cuda.device_array(32, "u1")
    copy[1, 64](x, out, 32, 1)
    assert out.copy_to_host().tolist() == list(range(1, 33))
    with faults("ILLEGAL_ADDRESS", message):
        copy[1, 64](x, out, n, shift)


def test_a_faulting_launch_succeeds_and_every_later_call_fails():
    x = cuda.to_device(np.zeros(8, "u1"))
    copy[1, 32](x, x, 9, 0)
    assert error_of("cuCtxSynchronize") == "ILLEGAL_ADDRESS"
    assert error_of("cuCtxSynchronize") == "ILLEGAL_ADDRESS"
    assert error_of("cuMemAlloc", 8) == "ILLEGAL_ADDRESS"
    assert "thread (8, 0, 0) of block (0, 0, 0)" in standin.take_fault().message


def test_freed_memory_and_host_memory_are_out_of_bounds():
    host = np.zeros(4)
    freed = cuda.cudadrv.driver.driver.cuMemAlloc(64)
    load = "ld.global.u32 %r0, [%a0];"
    run(load, np.uint64(int(freed)))
    cuda.cudadrv.driver.driver.cuMemFree(freed)
    for address in int(freed), host.ctypes.data, 0:
        with faults("ILLEGAL_ADDRESS", "out-of-bounds global load"):
            run(load, np.uint64(address))


ARRAYS = """
    .shared .align 16 .b8 first[64];
    .shared .align 16 .b8 second[64];
    .local .align 16 .b8 own[64];
    cvta.shared.u64 %d0, first;
    cvta.local.u64 %d1, own;
"""
PLACES = {
    "global": ("global", ".global", "%a0"),
    "shared": ("shared", ".shared", "first"),
    "dynamic shared": ("shared", ".shared", "dynamic"),
    "local": ("local", ".local", "own"),
    "generic shared": ("shared", "", "%d0"),
    "generic local": ("local", "", "%d1"),
}


@pytest.mark.parametrize("place", PLACES)
def test_bounds_and_alignment_in_each_space(place):
    name, space, base = PLACES[place]

    def store(offset):
        body = f"{ARRAYS} st{space}.v2.u32 [{base}+{offset}], {{%t, %t}};"
        run(body, np.zeros(64, "u1"), threads=1, shared=64)

    store(56)
    for offset in 64, -8:
        with faults(
            "ILLEGAL_ADDRESS", f"out-of-bounds {name} store of 8 bytes at offset {offset} "
        ):
            store(offset)
    with faults("MISALIGNED_ADDRESS", f"misaligned {name} store of 8 bytes at offset 4 "):
        store(4)


def test_lanes_of_one_access_may_go_to_different_spaces():
    body = f"""{ARRAYS}
        setp.eq.u32 %p0, %t, 0; selp.b64 %d2, %d0, %a1, %p0;
        setp.eq.u32 %p0, %t, 1; selp.b64 %d2, %d1, %d2, %p0;
        st.u32 [%d2], %t; ld.u32 out, [%d2];
    """
    x = np.full(4, 9, "u4")
    assert (each(body, "u4", x).tolist(), x.tolist()) == ([0, 1, 2, 3], [9, 9, 2, 3])


def test_one_lane_that_strays_into_the_next_shared_array_faults():
    body = ARRAYS + "mov.u32 %r0, first; mad.lo.u32 %r0, %t, 4, %r0; ld.shared.u32 %r1, [%r0];"
    run(body, threads=16)
    with faults("ILLEGAL_ADDRESS", "offset 64 of an array of 64 bytes\n  by thread (16, 0, 0)"):
        run(body, threads=17)


@cuda.jit
def reverse_twice(x, after_write, after_read):
    tile = cuda.shared.array(64, float32)
    t = cuda.threadIdx.x
    for _ in range(2):
        tile[t] = x[t] + 1
        if after_write:
            cuda.syncthreads()
        x[t] = tile[63 - t]
        if after_read:
            cuda.syncthreads()


@pytest.mark.parametrize("order", ["forward", "reverse"])
@pytest.mark.parametrize("barriers", [(False, True), (True, False)])
def test_a_missing_barrier_is_a_race(order, barriers):
    x = cuda.to_device(np.arange(64, dtype="f4"))
    with standin.options(order=order):
        reverse_twice[1, 64](x, True, True)
        assert x.copy_to_host().tolist() == list(range(2, 66))
        with faults("LAUNCH_FAILED", "shared-memory race"):
            reverse_twice[1, 64](x, *barriers)


def test_without_the_race_check_a_missing_barrier_reads_poison_where_the_order_says():
    for order, poisoned in ("forward", 0), ("reverse", 63):
        out = np.zeros(64, "u4")
        with standin.options(order=order, races=False):
            run(SWAP.format(barrier="", distance=32), out, threads=64, shared=256)
        assert (out[poisoned], out[63 - poisoned]) == (0xFFFFFFFF, (63 - poisoned) ^ 32)


SWAP = """
    mov.u32 %r0, dynamic;
    mad.lo.u32 %r1, %t, 4, %r0;
    st.shared.u32 [%r1], %t;
    {barrier}
    xor.b32 %r2, %t, {distance};
    mad.lo.u32 %r1, %r2, 4, %r0;
    ld.shared.u32 %r3, [%r1];
    mad.wide.u32 %a0, %t, 4, %a0;
    st.global.u32 [%a0], %r3;
"""
HALF_WARPS = "and.b32 %r4, %t, 16; shl.b32 %r4, 0xffff, %r4; bar.warp.sync %r4;"


@pytest.mark.parametrize(
    ("barrier", "reaches", "misses"),
    [("", 0, 1), (HALF_WARPS, 8, 16), ("bar.warp.sync -1;", 16, 32)],
    ids=["none", "half a warp", "a warp"],
)
def test_a_warp_barrier_orders_only_its_members(barrier, reaches, misses):
    out = np.zeros(64, "u4")
    run(SWAP.format(barrier=barrier, distance=reaches), out, threads=64, shared=256)
    assert (out == np.arange(64) ^ reaches).all()
    with faults("LAUNCH_FAILED", "shared-memory race"):
        run(SWAP.format(barrier=barrier, distance=misses), out, threads=64, shared=256)


def test_a_warp_barrier_lets_a_member_overwrite_what_the_others_read():
    def update(barrier):
        read = "shr.u32 %r0, %t, 4; mov.u32 %r1, dynamic; mad.lo.u32 %r1, %r0, 4, %r1;"
        read += "ld.shared.u32 %r2, [%r1];"
        leader = "and.b32 %r3, %t, 15; setp.eq.u32 %p0, %r3, 0;"
        again = "@%p0 ld.shared.u32 %r2, [%r1]; @%p0 st.shared.u32 [%r1], %t;"
        run(read + barrier + leader + again, shared=8)

    update(HALF_WARPS)
    update("bar.warp.sync -1;")
    with faults("LAUNCH_FAILED", "overwrites what thread (1, 0, 0) read"):
        update("")


def test_stores_to_one_word_race_unless_they_agree_or_are_atomic():
    run("st.shared.u32 [dynamic], 1;", threads=64, shared=4)
    run("red.shared.add.u32 [dynamic], %t;", threads=64, shared=4)
    run("mov.u32 %r0, dynamic; add.u32 %r0, %r0, %t; st.shared.u8 [%r0], %t;", shared=32)
    with faults("LAUNCH_FAILED", "overwrites what thread (0, 0, 0) wrote"):
        run("st.shared.u32 [dynamic], %t;", shared=4)
    with faults("LAUNCH_FAILED", "shared-memory race"):
        run("red.shared.add.u32 [dynamic], %t; ld.shared.u32 %r0, [dynamic];", shared=4)


BRANCHES = """
    setp.lt.u32 %p0, %t, {split};
    @%p0 bra OTHER;
    {one}
    bra END;
OTHER:
    {other}
END:
"""


def test_threads_at_different_barriers_fault():
    run(BRANCHES.format(split=64, one="bar.sync 0;", other="bar.sync 0;"), threads=64)
    run(BRANCHES.format(split=40, one="exit;", other="bar.sync 0;"), threads=64)
    with faults("LAUNCH_FAILED", "divergent barrier"):
        run(BRANCHES.format(split=40, one="bar.sync 0;", other="bar.sync 0;"), threads=64)


def test_a_shuffle_that_some_members_never_reach_is_a_deadlock():
    def shuffle(members):
        other = f"shfl.sync.bfly.b32 %r0, %t, 1, 31, {members};"
        run(BRANCHES.format(split=16, one="", other=other) + "bar.sync 0;")

    shuffle("0xffff")
    with faults("LAUNCH_FAILED", "deadlock"):
        shuffle("0xffffffff")
    with faults("ILLEGAL_INSTRUCTION", "lane 8 is not in its own member mask"):
        shuffle("0xff")


def test_ldmatrix_needs_a_whole_warp():
    body = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [dynamic];"
    run(body, shared=16)
    with faults("ILLEGAL_INSTRUCTION", "a whole warp is needed"):
        run(body, threads=16, shared=16)


def test_fresh_memory_is_poisoned():
    assert (cuda.device_array(100, "u1").copy_to_host() == 0xFF).all()
    out = np.zeros(2, "u4")
    body = """
        .local .u32 own;
        ld.shared.u32 %r0, [dynamic]; ld.local.u32 %r1, [own];
        st.global.v2.u32 [%a0], {%r0, %r1};
        st.shared.u32 [dynamic], 1; st.local.u32 [own], 1;
    """
    run(body, out, threads=1, blocks=2, shared=4)
    assert (out == 0xFFFFFFFF).all()


def test_an_asynchronous_copy_lands_only_at_its_wait():
    def first_of_two_groups(wait):
        body = f"""
            cp.async.ca.shared.global [dynamic], [%a1], 4; cp.async.commit_group;
            cp.async.ca.shared.global [dynamic+4], [%a1], 4; cp.async.commit_group;
            {wait} ld.shared.u32 out, [dynamic];
        """
        return each(body, "u4", np.array([7], "u4"), shared=8, arch=80)[0]

    assert first_of_two_groups("cp.async.wait_group 1;") == 7
    assert first_of_two_groups("cp.async.wait_group 2;") == 0xFFFFFFFF


def test_another_threads_copy_needs_a_barrier_after_the_wait():
    def share(steps):
        copy = "setp.eq.u32 %p0, %t, 0; @%p0 cp.async.ca.shared.global [dynamic], [%a1], 4;"
        body = f"{copy} {steps} ld.shared.u32 out, [dynamic];"
        return each(body, "u4", np.full(64, 7, "u4"), shared=4, arch=80)

    assert (share("cp.async.wait_all; bar.sync 0;") == 7).all()
    with faults("LAUNCH_FAILED", "shared-memory race"):
        share("bar.sync 0; cp.async.wait_all;")


def test_a_trap_faults():
    run("setp.eq.u32 %p0, %t, 32; @%p0 trap;")
    with faults("LAUNCH_FAILED", "trap\n  by thread (5, 0, 0)"):
        run("setp.eq.u32 %p0, %t, 5; @%p0 trap;")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("fns.b32 %r0, %t, %t, %t;", "the instruction fns"),
        ("prmt.b32.f4e %r0, %t, %t, %t;", "the modifier .f4e"),
        ("mov.u32 %r0, %smid;", "%smid"),
        ("bar.sync 1, 32;", "a barrier for part of a block"),
    ],
)
def test_unimplemented_ptx_is_named(body, named, capfd):
    with pytest.raises(Exception, match="CUDA_ERROR_NOT_SUPPORTED"):
        run(body)
    assert named in standin.take_unimplemented()
    assert body.rstrip(";") in capfd.readouterr().err


def test_an_unimplemented_entry_point_is_named():
    assert error_of("cuProfilerStart") == "NOT_SUPPORTED"
    assert standin.take_unimplemented() == "driver entry point cuProfilerStart\n"
