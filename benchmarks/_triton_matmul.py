"""The peer for float16 on a GPU: the algorithm of Triton's matmul tutorial, with such configs."""

from typing import Any

import triton
import triton.language as tl

# (BM, BN, BK, stages, warps)
_TILES = [
    (128, 256, 64, 3, 8),
    (64, 256, 32, 4, 4),
    (128, 128, 32, 4, 4),
    (128, 64, 32, 4, 4),
    (64, 128, 32, 4, 4),
    (128, 32, 32, 4, 4),
    (64, 32, 32, 5, 2),
    (32, 64, 32, 5, 2),
]
_CONFIGS = [
    triton.Config({"BM": m, "BN": n, "BK": k, "GROUP": 8}, num_stages=stages, num_warps=warps)
    for m, n, k, stages, warps in _TILES
]


@triton.jit
def _product(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    a, b, out, m, n, k, a_down, a_across, b_down, b_across, out_down,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    per_group = GROUP * tl.cdiv(n, BN)
    first, inside = tl.program_id(0) // per_group * GROUP, tl.program_id(0) % per_group
    height = tl.minimum(tl.cdiv(m, BM) - first, GROUP)
    rows = (first + inside % height) * BM + tl.arange(0, BM)
    columns = inside // height * BN + tl.arange(0, BN)
    depths = tl.arange(0, BK)
    left = a + (rows % m)[:, None] * a_down + depths[None, :] * a_across
    right = b + depths[:, None] * b_down + (columns % n)[None, :] * b_across
    sums = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(k, BK)):
        x = tl.load(left, depths[None, :] < k - step * BK, 0.0)
        y = tl.load(right, depths[:, None] < k - step * BK, 0.0)
        sums = tl.dot(x, y, sums)
        left += BK * a_across
        right += BK * b_down
    valid = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + rows[:, None] * out_down + columns[None, :], sums.to(tl.float16), valid)


_tuned = triton.autotune(_CONFIGS, key=["m", "n", "k"])(_product)


def matmul(a: Any, b: Any, out: Any) -> None:
    """Writes `a @ b` for float16 PyTorch matrices."""
    (m, k), n = a.shape, b.shape[1]
    launch = _tuned[lambda tile: (triton.cdiv(m, tile["BM"]) * triton.cdiv(n, tile["BN"]),)]
    launch(a, b, out, m, n, k, *a.stride(), *b.stride(), out.stride(0))
