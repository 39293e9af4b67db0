"""Counters against values worked out by hand."""

import numpy as np
import pytest
from numba import cuda, float32

from tests import standin

from .helpers import run

pytestmark = pytest.mark.standin


def counted(body, *arrays, **options):
    with standin.counters() as c:
        run(body, *arrays, **options)
    return c


def test_instructions_are_counted_for_each_thread_that_reaches_them():
    body = """
        mov.u32 %r0, 0;
    LOOP:
        add.u32 %r0, %r0, 1;
        setp.le.u32 %p0, %r0, %t;
        @%p0 bra LOOP;
        cvt.rn.f64.u32 %d0, %r0;
        mov.f64 %d1, %d0;
    """
    c = counted(body, threads=40, blocks=2)
    threads, turns = 2 * 40, 2 * sum(range(1, 41))  # thread t goes round t + 1 times
    once = {"mov": 3 * threads, "cvt": threads, "ret": threads}
    assert c.classes == {"add": turns, "setp": turns, "bra": turns, **once}
    assert c.instructions == 3 * turns + 5 * threads
    assert c.opcodes["mov.u32"] == 2 * threads
    assert c.float64_instructions == threads


@pytest.mark.parametrize(
    ("stride", "offset", "sectors", "used"),
    [(4, 0, 4, 1), (4, 4, 5, 0.8), (8, 0, 8, 0.5), (128, 0, 32, 1 / 8), (0, 0, 1, 1 / 8)],
)
def test_sectors(stride, offset, sectors, used):
    body = f"mad.wide.u32 %a0, %t, {stride}, %a0; ld.global.f32 %r0, [%a0+{offset}];"
    loads = counted(body, np.zeros(1024, "f4")).global_loads
    assert (loads.requests, loads.values, loads.bytes) == (1, 32, 128)
    assert (loads.sectors, loads.sector_efficiency) == (sectors, used)


def test_widths_and_directions():
    body = """
        mad.wide.u32 %a0, %t, 16, %a0;
        ld.global.nc.v4.f32 {%r0, %r1, %r2, %r3}, [%a0];
        setp.lt.u32 %p0, %t, 3;
        @%p0 ld.u16 %h0, [%a0];
        st.global.v2.f32 [%a0], {%r0, %r1};
        red.global.add.u32 [%a0], 1;
        .local .u32 own;
        st.local.u32 [own], 1;
    """
    c = counted(body, np.zeros(256, "f4"), threads=64)
    assert c.global_loads.by_width == {16: 64, 2: 3}
    assert (c.global_loads.values, c.global_loads.bytes, c.global_loads.requests) == (259, 1030, 3)
    assert (c.global_stores.by_width, c.global_stores.sector_efficiency) == ({8: 64}, 0.5)
    assert (c.global_atomics.values, c.local_accesses) == (64, 64)


def test_lanes_that_diverged_make_one_request_where_they_meet():
    body = """
        mad.wide.u32 %a0, %t, 4, %a0;
        setp.lt.u32 %p0, %t, 7;
        @%p0 bra OUT_OF_LINE;
    JOIN:
        ld.global.u32 %r0, [%a0];
        ret;
    OUT_OF_LINE:
        bra JOIN;
    """
    loads = counted(body, np.zeros(32, "f4")).global_loads
    assert (loads.requests, loads.sectors) == (1, 4)


LOADS = {
    4: "ld.shared.u32 %r2, [%r0];",
    8: "ld.shared.u64 %d0, [%r0];",
    16: "ld.shared.v2.u64 {%d0, %d1}, [%r0];",
    "ldmatrix": "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r2, %r3, %r4, %r5}, [%r0];",
    "cp.async": "cp.async.cg.shared.global [%r0], [%a0], 16;",
}


@pytest.mark.parametrize(
    ("access", "lanes_per_address", "stride", "wavefronts", "conflicts"),
    [
        (4, 1, 4, 1, 0),
        (4, 1, 0, 1, 0),  # broadcast
        (4, 1, 8, 2, 1),
        (4, 1, 128, 32, 31),  # a column of a 32 x 32 tile
        (4, 1, 132, 1, 0),  # the same, padded
        (8, 1, 8, 2, 0),
        (8, 1, 16, 4, 2),
        (8, 2, 8, 1, 0),  # pairs share, so both halves go together
        (16, 1, 16, 4, 0),
        (16, 1, 32, 8, 4),
        (16, 2, 16, 2, 0),
        ("ldmatrix", 1, 128, 32, 28),
        ("ldmatrix", 1, 144, 4, 0),
        ("cp.async", 1, 16, 4, 0),
        ("cp.async", 1, 64, 16, 12),
    ],
)
def test_bank_conflicts(access, lanes_per_address, stride, wavefronts, conflicts):
    body = f"""
        div.u32 %r1, %t, {lanes_per_address};
        mov.u32 %r0, dynamic;
        mad.lo.u32 %r0, %r1, {stride}, %r0;
        {LOADS[access]}
    """
    c = counted(body, np.zeros(4, "f4"), shared=8192, arch=80)
    traffic = c.shared_stores if access == "cp.async" else c.shared_loads
    assert (c.shared_requests, traffic.wavefronts, c.bank_conflicts) == (1, wavefronts, conflicts)


def test_a_zero_filled_copy_counts_only_the_bytes_it_reads():
    body = """
        mov.u32 %r0, dynamic; mad.lo.u32 %r0, %t, 16, %r0;
        mad.wide.u32 %a0, %t, 16, %a0;
        mad.lo.s32 %r1, %t, -16, 40; max.s32 %r1, %r1, 0; min.s32 %r1, %r1, 16;
        cp.async.cg.shared.global [%r0], [%a0], 16, %r1;
    """
    loads = counted(body, np.zeros(40, "u1"), shared=512, arch=80).global_loads
    assert (loads.bytes, loads.values, loads.by_width) == (40, 10, {16: 3})
    assert (loads.sectors, loads.sector_bytes_used) == (2, 40)


@cuda.jit
def smooth(x, w, out):
    i = cuda.grid(1)
    out[i] = (x[i] + x[i + 1]) * w[0] * float32(0.5)


def test_traffic_by_allocation_and_the_launch_log():
    x, w, out = (cuda.to_device(np.ones(n, "f4")) for n in (129, 1, 128))
    stream, before = cuda.stream(), standin.launch_count()
    with standin.counters() as c:
        smooth[2, 64, stream](x, w, out)
        smooth[4, 32](x, w, out)
        out.copy_to_host(stream=stream)
    assert [c.bytes_read(each) for each in (x, w, out)] == [2048, 1024, 0]
    assert [c.bytes_written(each) for each in (x, out[5:])] == [0, 1024]
    assert c.float64_instructions == 0
    assert c.launches == standin.launch_count() - before == 2
    assert [(e.stream, e.grid, e.block) for e in c.launch_log] == [
        (int(stream.handle), (2, 1, 1), (64, 1, 1)),
        (0, (4, 1, 1), (32, 1, 1)),
    ]
    assert "smooth" in c.launch_log[0].kernel
    assert [(e.kind, e.stream, e.bytes) for e in c.transfers] == [
        ("memcpy", int(stream.handle), 512)
    ]
