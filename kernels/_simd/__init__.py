"""What the CPU kernels are made of: SIMD vectors, unrolled register tiles and threads.

Everything here but `team`, `as_storage` and `lanes_of` is called from `@njit` code
or from `@staged` functions. Vectors have the usual operators in both. The parts that CUDA shares
are defined in `_codegen`.

    @staged                                    # runs at compile time: its loops unroll
    def step(tile, a, b, LANES):               # tile[row][column] is a vector in a register
        columns = [load(b, j * LANES, LANES) for j in range(len(tile[0]))]
        return [[fma(a[i], v, t) for v, t in zip(columns, row)] for i, row in enumerate(tile)]

    @autotune(configs=..., key=["team", "x"], outputs=["out"])
    @njit(nogil=True)
    def double(team, x, out, LANES, CHUNK):
        def task(index, thread, x, out, n):    # config values fold into an inner function
            for i in range(index * CHUNK, min(n, (index + 1) * CHUNK), LANES):
                store(out, i, load(x, i, LANES, n - i) * 2, n - i)

        parallel_for(team, (x.size + CHUNK - 1) // CHUNK, task, (pointer(x), pointer(out), x.size))

    double(team(), as_storage(x), as_storage(out))
"""

# ruff: noqa: F401
from .._codegen.staging import compile_time, loop, staged, when
from .._codegen.values import Integer, PointerValue, Value, as_storage, lanewise
from .._codegen.vectors import (
    bitcast,
    broadcast,
    cast,
    constant,
    fma,
    full_tile,
    iota,
    maximum,
    minimum,
    pick,
    shuffle,
    sqrt,
    transpose,
    where,
)
from .memory import (
    CACHE_LINE,
    REGISTERS,
    VECTOR_BYTES,
    address,
    at_address,
    fence,
    first_lanes,
    gather,
    lanes_of,
    load,
    pinned,
    pointer,
    prefetch,
    reload,
    scratch,
    store,
    store_first,
    store_streaming,
    walk,
)
from .pool import parallel_for, team
