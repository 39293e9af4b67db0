"""The CUDA operation set: which kernels compete, with which tiles, and when."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from nbtune import Config, OperationSet, autotune, bucket, cdiv, constexpr, specialize

from .._expr import conversion
from .._operands import flat, workspace
from ._cuda_common import RUN, WARP, Array, Ints
from ._cuda_narrow import VECTOR_THREADS, add_parts, matrix_vector
from ._cuda_tensor import tensor
from ._cuda_tiled import tiled
from ._plan import GemmProblem, by_value
from ._spec import GemmSpec, spec_of, tolerance

Meta = Mapping[str, Any]

LARGEST_SIZE = 2**31 - 2**20  # kernels count rows, columns, depth and blocks in 32 bits
VECTOR_ROWS = 8  # up to here, reading B is the whole cost
SPLIT_BLOCKS = 4096  # more blocks than this fill any GPU without splitting k further
SPLIT_DEPTH = 128  # the least that is worth a block of its own
ADD_THREADS = 128


def _tiled(BM: int, BN: int, BK: int, TM: int, TN: int, **options: int) -> Config:
    return Config(BM=BM, BN=BN, BK=BK, TM=TM, TN=TN, block=BM * BN // (TM * TN), **options)


def _tensor(BM: int, BN: int, KB: int, WM: int, WN: int, STAGES: int) -> Config:
    threads, nbytes = BM // WM * (BN // WN) * WARP, STAGES * (BM + BN) * KB
    return Config(BM=BM, BN=BN, KB=KB, WM=WM, WN=WN, STAGES=STAGES, block=threads, sharedmem=nbytes)


# The first of each list fits every problem, and is the one that split-K launches.
TILED = [
    _tiled(32, 64, 16, 4, 4),
    _tiled(128, 32, 16, 8, 4),
    _tiled(64, 128, 8, 8, 8),
    _tiled(128, 128, 8, 8, 8, max_registers=128),  # two blocks to a multiprocessor
    _tiled(128, 256, 8, 8, 16),
]
TENSOR = [
    _tensor(32, 64, 128, 16, 32, 4),
    _tensor(64, 128, 64, 32, 64, 4),
    _tensor(128, 128, 64, 64, 64, 4),
    _tensor(128, 256, 64, 64, 64, 3),
    _tensor(128, 256, 128, 64, 64, 3),
]
VECTOR = [
    Config(BM=rows, BN=columns, block=VECTOR_THREADS) for rows in (1, 4) for columns in (4, 32)
]
SPLIT = [Config(PARTS=parts) for parts in (4, 16, 64, 512)]


@cache
def _limits_of(ordinal: int) -> tuple[bool, int]:
    device = cuda.gpus[ordinal]
    return device.compute_capability >= (8, 0), device.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN


def _limits() -> tuple[bool, int]:
    """Whether the current GPU is sm_80 or later, and the shared memory that a block may have."""
    return _limits_of(cuda.current_context().device.id)


def _blocks(sizes: Ints, tile: Meta) -> int:
    return math.prod(sizes[:-3]) * cdiv(sizes[-3], tile["BM"]) * cdiv(sizes[-2], tile["BN"])


def _grid(meta: Meta) -> int:
    return _blocks(meta["sizes"], meta)


def _family(meta: Meta) -> str:
    """The kernel that suits a problem's dtypes and height."""
    spec = meta["SPEC"]
    if meta["sizes"][-3] <= VECTOR_ROWS:
        return "matrix_vector"
    if spec.tensor_cores and (spec.a.dtype == "f2" or _limits()[0]):
        return "tensor"
    return "tiled"


def _is_filled(meta: Meta, smallest: Config) -> bool:
    """Whether the result covers more than half a tile's height and width, or none is smaller."""
    m, n = meta["sizes"][-3:-1]
    return meta["BM"] <= max(2 * m - 1, smallest["BM"]) and meta["BN"] <= max(
        2 * n - 1, smallest["BN"]
    )


def _tiled_fits(meta: Meta) -> bool:
    spec, results = meta["SPEC"], meta["TM"] * meta["TN"]
    room = 32 if spec.accumulator.itemsize == 8 else 128  # what the registers hold
    if not (spec.a.aligned and spec.b.aligned) and meta["BM"] * meta["BN"] > 64 * 128:
        return False  # an address for each element would spill
    return results <= room and _is_filled(meta, TILED[0])


def _tensor_fits(meta: Meta) -> bool:
    spec = meta["SPEC"]
    if not (spec.a.aligned and spec.b.aligned) and meta["WM"] > 32:
        return False  # an address for each element would spill
    room = _limits()[1]
    return meta["STAGES"] * (meta["BM"] + meta["BN"]) * meta["KB"] <= room and _is_filled(
        meta, TENSOR[0]
    )


def _vector_tile(meta: Meta) -> Config:
    """As many rows as A has, and as few columns as reading B in whole cache lines allows."""
    return VECTOR[2 * (meta["sizes"][-3] > 1) + (meta["SPEC"].b.unit != "k")]


def _vector_fits(meta: Meta) -> bool:
    tile = _vector_tile(meta)
    return meta["BM"] == tile["BM"] and meta["BN"] >= tile["BN"]


def _split_tile(meta: Meta) -> tuple[str, Config]:
    family = _family(meta)
    if family == "matrix_vector":
        return family, _vector_tile(meta)
    return family, (TENSOR if family == "tensor" else TILED)[0]


def _split_fits(meta: Meta) -> bool:
    sizes, parts = meta["sizes"], meta["PARTS"]
    blocks = _blocks(sizes, _split_tile(meta)[1])
    return sizes[-1] >= parts * SPLIT_DEPTH and blocks * parts <= SPLIT_BLOCKS


products = OperationSet(
    "matmul_cuda",
    key=[bucket("sizes")],
    outputs=["out"],
    atol=tolerance,
    flops=lambda meta: 2 * math.prod(meta["sizes"]),
)
_PARTIAL = {}
for _kernel, _configs, _fits in (
    (tiled, TILED, _tiled_fits),
    (tensor, TENSOR, _tensor_fits),
    (matrix_vector, VECTOR, _vector_fits),
):
    products.candidate(
        autotune(configs=_configs, key=[], grid=_grid, when=_fits)(cuda.jit(lto=False)(_kernel)),
        when=lambda meta, name=_kernel.__name__: _family(meta) == name,
    )
    _PARTIAL[_kernel.__name__] = specialize(cuda.jit(lto=False)(_kernel))
_add_parts = specialize(cuda.jit(lto=False)(add_parts))


@cache
def _without_epilogue(spec: GemmSpec) -> GemmSpec:
    identity = conversion(spec.accumulator, spec.accumulator)
    return spec_of(spec.a, spec.b, spec.accumulator, identity, (), spec.tensor_cores, True)


@products.candidate
@autotune(configs=SPLIT, key=[], when=_split_fits)
def split_k(
    a: Array,
    b: Array,
    out: Array,
    operands: tuple[Any, ...],
    sizes: Ints,
    strides: tuple[Ints, ...],
    SPEC: constexpr,
    PARTS: int,
    stream: Any = 0,
) -> None:
    """Gives each of PARTS shares of k its own blocks, then adds the parts in a fixed order."""
    family, tile = _split_tile({"sizes": sizes, "SPEC": SPEC})
    shape = (*sizes[:-2], cdiv(sizes[-2], RUN) * RUN)
    dense, size = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), math.prod(shape)
    [parts] = workspace(stream, (PARTS * size, SPEC.accumulator))
    launch = _PARTIAL[family][
        (_blocks(sizes, tile), PARTS), tile["block"], stream, tile.get("sharedmem", 0)
    ]
    launch(a, b, parts, (), sizes, (*strides[:2], dense), _without_epilogue(SPEC), **tile.kwargs)
    launch = _add_parts[cdiv(size, RUN * ADD_THREADS), ADD_THREADS, stream]
    launch(parts, out, operands, sizes, strides, PARTS, SPEC)


class Product:
    """Launches a problem on device arrays."""

    def __init__(self, problem: GemmProblem) -> None:
        if max(*problem.sizes, _blocks(problem.sizes, {"BM": 32, "BN": 32})) > LARGEST_SIZE:
            raise ValueError(
                f"(*batch, m, n, k) = {problem.sizes} is too large for CUDA; multiply in parts"
            )
        self._problem, self.tuned, self.launch = problem, products, products

    def arguments(self, *arrays: Any) -> tuple[Any, ...]:
        """For A, B, the output and the operands."""
        problem = self._problem
        a, b, out, *rest = [
            by_value(x) if isinstance(x, np.generic) else flat(x)[0] for x in arrays
        ]
        if problem.swapped:
            a, b = b, a
        return a, b, out, tuple(rest), problem.sizes, problem.strides, problem.spec
