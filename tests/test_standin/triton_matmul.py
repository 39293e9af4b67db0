"""Prints, as JSON, the PTX that Triton compiles for a matmul. Needs Triton but no GPU."""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(a, b, c, M, N, K, TILE: tl.constexpr, DEPTH: tl.constexpr, TRANSPOSED: tl.constexpr):
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)
        across, down = k[None, :], k[:, None]
        left = tl.load(a + rows * K + across, (rows < M) & (across < K), other=0)
        at = columns * K + down if TRANSPOSED else down * N + columns
        total = tl.dot(left, tl.load(b + at, (columns < N) & (down < K), other=0), total)
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


@triton.jit
def by_tma(a, b, c, M, N, K, TILE: tl.constexpr, DEPTH: tl.constexpr, TRANSPOSED: tl.constexpr):
    """Bit 0 of TRANSPOSED is for B, and bit 1 for A."""
    if TRANSPOSED & 2:
        x = tl.make_tensor_descriptor(a, [K, M], [M, 1], [DEPTH, TILE])
    else:
        x = tl.make_tensor_descriptor(a, [M, K], [K, 1], [TILE, DEPTH])
    if TRANSPOSED & 1:
        y = tl.make_tensor_descriptor(b, [N, K], [K, 1], [TILE, DEPTH])
    else:
        y = tl.make_tensor_descriptor(b, [K, N], [N, 1], [DEPTH, TILE])
    top, first = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, K, DEPTH):
        left = x.load([k, top]).T if TRANSPOSED & 2 else x.load([top, k])
        right = y.load([first, k]).T if TRANSPOSED & 1 else y.load([k, first])
        total = tl.dot(left, right, total)
    rows, columns = (top + tl.arange(0, TILE))[:, None], (first + tl.arange(0, TILE))[None, :]
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


@triton.jit
def storing(a, b, c, M, N, K, TILE: tl.constexpr, DEPTH: tl.constexpr, TRANSPOSED: tl.constexpr):
    """A block takes a row of tiles, and each is stored by TMA while the next is multiplied."""
    x = tl.make_tensor_descriptor(a, [M, K], [K, 1], [TILE, DEPTH])
    y = tl.make_tensor_descriptor(b, [K, N], [N, 1], [DEPTH, TILE])
    z = tl.make_tensor_descriptor(c, [1, M, N], [M * N, N, 1], [1, TILE, TILE])
    top = tl.program_id(0) * TILE
    for first in tl.range(0, N, TILE, flatten=True):
        total = tl.zeros((TILE, TILE), tl.float32)
        for k in range(0, K, DEPTH):
            total = tl.dot(x.load([top, k]), y.load([k, first]), total)
        z.store([0, top, first], total.to(c.dtype.element_ty).reshape(1, TILE, TILE))


def compiled(dtype, tile, depth, transposed, warps, stages, arch=80, stored=None):
    constants = {"TILE": tile, "DEPTH": depth, "TRANSPOSED": transposed}
    signature = {
        "a": f"*{dtype}",
        "b": f"*{dtype}",
        "c": f"*{stored or 'fp32'}",
        "M": "i32",
        "N": "i32",
        "K": "i32",
    }
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(signature))}
    source = ASTSource(
        storing if stored else by_tma if arch == 90 else matmul,
        signature | dict.fromkeys(constants, "constexpr"),
        constants,
        aligned,
    )
    options = {"num_warps": warps, "num_stages": stages}
    kernel = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    return {"ptx": kernel.asm["ptx"], "shared": kernel.metadata.shared}


if __name__ == "__main__":
    json.dump([compiled(*case) for case in json.loads(sys.argv[1])], sys.stdout)
