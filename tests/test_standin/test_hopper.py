"""wgmma, TMA and mbarrier: Triton's kernels, and a small one that is broken in each way."""

import numpy as np
import pytest
from numba.cuda.cudadrv.driver import CudaAPIError

from tests import standin

from .helpers import module, needs_hopper
from .test_tensor_cores import compiled_by_triton, stored

rng = np.random.default_rng(0)

# dtype, tile, depth, transposed (1 for B, 2 for A), warps, stages, architecture.
# Rows of 128 bytes and more get the widest swizzle, and shorter ones their own length.
TRITON_CASES = [
    *(("fp16", 128, 64, transposed, 8, 3, 90) for transposed in range(4)),
    ("bf16", 128, 64, 2, 4, 3, 90),
    ("fp32", 128, 32, 1, 8, 3, 90),
    ("fp16", 64, 32, 1, 4, 3, 90),
    ("bf16", 64, 16, 1, 4, 2, 90),
]
# The same, and the dtype of a result that TMA stores.
STORING_CASES = [
    ("fp16", 128, 64, 0, 8, 3, 90, "fp16"),
    ("bf16", 64, 64, 0, 4, 3, 90, "fp32"),
]


@pytest.fixture(scope="module")
def triton_kernels(tmp_path_factory):
    needs_hopper()
    return compiled_by_triton(TRITON_CASES + STORING_CASES, tmp_path_factory)


@pytest.mark.sweep
@pytest.mark.parametrize("case", TRITON_CASES, ids=str)
def test_tritons_matmul_gives_numpys_result(case, triton_kernels):
    dtype, tile, _, transposed, warps, *_ = case
    ptx, shared = triton_kernels[case]["ptx"], triton_kernels[case]["shared"]
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx
    assert "ldmatrix" not in ptx  # so the hardware does the transposing

    m, n, k = 144, 208, 272
    a, b, c = rng.integers(-8, 8, (m, k)), rng.integers(-8, 8, (k, n)), np.zeros((m, n), "f4")
    inputs = (
        stored(a.T if transposed & 2 else a, dtype),
        stored(b.T if transposed & 1 else b, dtype),
    )
    grid = -(-m // tile), -(-n // tile)
    maps = np.zeros((*grid, 256), "u1")
    arguments = [*inputs, c, *np.int32([m, n, k]), maps, np.uint64(0)]
    standin.run_ptx(ptx, "by_tma", grid, 32 * warps, *arguments, shared=shared)
    np.testing.assert_array_equal(c, a @ b)


@pytest.mark.sweep
@pytest.mark.parametrize("case", STORING_CASES, ids=str)
def test_tritons_tma_stores_give_numpys_result(case, triton_kernels):
    dtype, tile, _, _, warps, *_, result = case
    ptx, shared = triton_kernels[case]["ptx"], triton_kernels[case]["shared"]
    assert "global.shared::cta.bulk_group" in ptx and "st.global" not in ptx

    m, n, k = 144, 208, 144
    a, b = rng.integers(-3, 4, (m, k)), rng.integers(-3, 4, (k, n))  # float16 holds the sums
    c, grid = stored(np.full((m, n), np.nan), result), -(-m // tile)
    arguments = [stored(a, dtype), stored(b, dtype), c, *np.int32([m, n, k])]
    arguments += [np.zeros((grid, 384), "u1"), np.uint64(0)]
    standin.run_ptx(ptx, "storing", grid, 32 * warps, *arguments, shared=shared)
    np.testing.assert_array_equal(c, a @ b)


REPLACE = "@%p0 tensormap.replace.tile.{}.shared::cta.b1024.b{} [%r0+8192], {};".format
COPY = (
    "@%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    " [%r0], [%a2, {%r1, %r1}], [%r0+8320];"
)
EXPECT = "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%r0+8320], 8192;"
WAIT = "again: mbarrier.try_wait.parity.shared.b64 %p2, [%r0+8320], 0; @!%p2 bra again;"
RELEASE = (
    "@%p1 tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
    " [%a2], [%r0+8192], 128;"
)
ACQUIRE = "@%p1 fence.proxy.tensormap::generic.acquire.gpu [%a2], 128;"
FINISH = "wgmma.wait_group.sync.aligned 0;"
OVERWRITE = "@%p0 st.shared.b32 [%r0], %t;"

# x[:, :16] @ x[:8, :16].T, for a 64 x 64 x.
PRODUCT = f"""
    mov.u32 %r0, dynamic; mov.u32 %r1, 0;
    setp.eq.u32 %p0, %t, 0; setp.lt.u32 %p1, %t, 32;
    mad.lo.u32 %r2, %t, 4, %r0; @%p1 st.shared.b32 [%r2+8192], 0; bar.warp.sync -1;
    {REPLACE("global_address", 64, "%a0")} {REPLACE("rank", 32, 1)}
    {"".join(REPLACE(field, 32, f"{i}, 64") for field in ("box_dim", "global_dim") for i in (0, 1))}
    {REPLACE("element_stride", 32, "0, 1")} {REPLACE("element_stride", 32, "1, 1")}
    {REPLACE("global_stride", 64, "0, 128")}
    {REPLACE("elemtype", 32, 6)} {REPLACE("swizzle_mode", 32, 3)}
    bar.warp.sync -1; {RELEASE} {ACQUIRE}
    @%p0 mbarrier.init.shared.b64 [%r0+8320], 1; fence.proxy.async; bar.sync 0;
    {EXPECT} {COPY} {WAIT}
    shr.u32 %r3, %r0, 4; cvt.u64.u32 %d0, %r3; or.b64 %d0, %d0, 0x4000004000000000;
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
        {{%r4, %r5, %r6, %r7}}, %d0, %d0, 0, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned; {FINISH}
    mad.wide.u32 %a1, %t, 16, %a1; st.global.v4.b32 [%a1], {{%r4, %r5, %r6, %r7}};
"""


def multiply(body, threads=128):
    needs_hopper()
    x, out = rng.integers(-8, 8, (64, 64)).astype("f2"), np.zeros((4, 8, 4, 2, 2), "f4")
    ptx = module(body, 3, arch="90a").replace(".align 16", ".align 1024")
    standin.run_ptx(ptx, "snippet", 1, threads, x, out, np.zeros(128, "u1"), shared=8328)
    return out.transpose(0, 3, 1, 2, 4).reshape(64, 8), x[:, :16].astype("f4") @ x[:8, :16].T


def test_a_small_product():
    np.testing.assert_array_equal(
        *multiply(PRODUCT.replace(FINISH, f"{FINISH} bar.sync 0; {OVERWRITE}"))
    )


@pytest.mark.standin
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (RELEASE, "", "missing tensormap.cp_fenceproxy"),
        (ACQUIRE, "", "missing fence.proxy.tensormap"),
        ("fence.proxy.async;", "", "missing fence.proxy.async"),
        (WAIT, f"{WAIT} bar.sync 0; {OVERWRITE} bar.sync 0;", "missing fence.proxy.async"),
        ("wgmma.fence.sync.aligned;", "", "missing wgmma.fence"),
        ("wgmma.mma", "mov.u32 %r4, 0; wgmma.mma", "missing wgmma.fence"),
        (WAIT, "", "missing mbarrier wait"),
        (WAIT, WAIT.replace("0;", "1;"), "missing mbarrier wait"),
        (FINISH, FINISH.replace("0", "1"), "missing wgmma.wait_group"),
        ("wgmma.commit_group.sync.aligned;", "", "missing wgmma.wait_group"),
        (EXPECT, EXPECT.replace("8192", "4096"), "wrong byte count"),
        (EXPECT, EXPECT.replace("8192", "8208"), "never end: the mbarrier lacks 0 arrivals"),
        (EXPECT, "", "never end: the mbarrier lacks 1 arrivals"),
        (FINISH, f"bar.sync 0; {OVERWRITE} {FINISH}", "operand overwritten too early"),
        (FINISH, f"bar.sync 0; {EXPECT} {COPY} {FINISH}", "operand overwritten too early"),
        (FINISH, f"{FINISH} @%p1 bra on; setp.eq.u32 %p0, %t, 96; {OVERWRITE} on:", "race"),
        (FINISH, f"{FINISH} bar.sync 0; {EXPECT} {COPY}", "TMA copy in flight"),
        ("@%p0 mbarrier.init.shared.b64 [%r0+8320], 1;", "", "not initialised"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_a_named_fault(old, new, message):
    assert PRODUCT.count(old) == 1
    assert message in fault_of(PRODUCT.replace(old, new))


@pytest.mark.standin
def test_part_of_a_warpgroup_and_a_bad_map():
    assert "all four warps" in fault_of(PRODUCT, threads=96)
    assert "a stride that is no multiple" in fault_of(PRODUCT.replace("0, 128", "0, 120"))


FILL = "st.shared.b32 [%r2], %r1;"
FENCE = "fence.proxy.async.shared::cta;"
SEND = (
    "@%p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%a2, {%r1, %r1}], [%r0];"
    " cp.async.bulk.commit_group;"
)
SENT = "cp.async.bulk.wait_group.read 0;"

# Loads x, clears its first four rows, and stores it.
ROUND_TRIP = (
    f"{PRODUCT.partition(WAIT)[0]} {WAIT} {FILL} {FENCE} bar.sync 0; {SEND} {SENT} bar.sync 0;"
)


def round_trip(body, threads=128):
    needs_hopper()
    x = np.arange(1, 4097, dtype="u2").reshape(64, 64)
    ptx = module(body, 3, arch="90a").replace(".align 16", ".align 1024")
    standin.run_ptx(ptx, "snippet", 1, threads, x, np.uint64(0), np.zeros(128, "u1"), shared=8328)
    return x


def test_a_store_is_cut_off_at_the_tensors_edge_in_whole_chunks():
    expected = np.arange(1, 4097).reshape(64, 64)
    expected[:4] = 0
    np.testing.assert_array_equal(round_trip(f"{ROUND_TRIP} {FILL}"), expected)

    width = REPLACE("global_dim", 32, "0, 64")
    expected = np.arange(1, 4097).reshape(64, 64)
    expected[:4, :24] = expected[:, 20:24] = 0  # The load gave zeros from column 20 on.
    narrow = ROUND_TRIP.replace(width, width.replace("0, 64", "0, 20"))
    np.testing.assert_array_equal(round_trip(narrow), expected)


@pytest.mark.standin
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (FENCE, "", "missing fence.proxy.async"),
        (f"{FILL} {FENCE}", f"{FENCE} {FILL}", "missing fence.proxy.async"),
        (FENCE, f"and.b32 %r3, %t, 31; setp.eq.u32 %p3, %r3, 0; @%p3 {FENCE}", "missing fence"),
        (f"{FENCE} bar.sync 0;", FENCE, "race"),
        (f"{WAIT} {FILL}", "", "missing mbarrier wait"),
        (SENT, f"bar.sync 0; {FILL} {SENT}", "tile overwritten too early"),
        (SENT, f"{EXPECT} {COPY}", "tile overwritten too early"),
        (SENT, f"@!%p0 {SENT} bar.sync 0; {FILL}", "tile overwritten too early"),
        (SENT, f"{SENT} {FILL}", "race"),
        (SENT, "", "ends before this TMA store has read"),
        (SENT, SENT.replace("0", "1"), "ends before this TMA store has read"),
        ("cp.async.bulk.commit_group;", "", "ends before this TMA store has read"),
        (SEND, f"mov.u32 %r1, -8; {SEND}", "negative index"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_with_a_store_is_a_named_fault(old, new, message):
    assert ROUND_TRIP.count(old) == 1
    assert message in fault_of(ROUND_TRIP.replace(old, new), round_trip)


def fault_of(body, launch=multiply, **options):
    with pytest.raises(CudaAPIError) as raised:
        launch(body, **options)
    fault = standin.take_fault()
    del raised  # its traceback holds arrays, which can be freed only now
    return fault.message
