"""Building blocks for fast ``@cuda.jit`` kernels, the library's and yours.

Each name is callable only inside a kernel or a device function, and compiles to a few
instructions. Counts, widths and dtypes must be compile-time constants: literals or config values.

    @cuda.jit
    def double(x, n):
        i = (index(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x) * 4
        tile = registers(4, float32)
        store(tile, load(pointer(x) + i, 4, i < n))    # one 128-bit load
        for j in unroll(4):
            tile[j] = fma(tile[j], 2.0, tile[j])       # float32, despite the Python float
        store(pointer(x) + i, load(tile, 4), i < n)

See docs/primitives.md.
"""

from ._arithmetic import (
    convert,
    fma,
    load_matrices,
    mma,
    mma_float64,
    round_to_tf32,
    shuffle,
    shuffle_down,
    shuffle_up,
    shuffle_xor,
)
from ._hopper import (
    align_tiles,
    expect_bytes,
    init_barrier,
    load_tile,
    multiply_tiles,
    tensor_map,
    wait_barrier,
    wait_products,
)
from ._index import index, index_range, unroll
from ._memory import (
    commit_copies,
    copy_async,
    is_aligned,
    load,
    pointer,
    registers,
    shared,
    store,
    wait_copies,
)
from ._tile_stores import fence_tiles, store_map, store_tile, tile_element, wait_stores

__all__ = [
    "align_tiles",
    "commit_copies",
    "convert",
    "copy_async",
    "expect_bytes",
    "fence_tiles",
    "fma",
    "index",
    "index_range",
    "init_barrier",
    "is_aligned",
    "load",
    "load_matrices",
    "load_tile",
    "mma",
    "mma_float64",
    "multiply_tiles",
    "pointer",
    "registers",
    "round_to_tf32",
    "shared",
    "shuffle",
    "shuffle_down",
    "shuffle_up",
    "shuffle_xor",
    "store",
    "store_map",
    "store_tile",
    "tensor_map",
    "tile_element",
    "unroll",
    "wait_barrier",
    "wait_copies",
    "wait_products",
    "wait_stores",
]
