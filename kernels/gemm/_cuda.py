"""The CUDA operation set: which kernels compete for a problem, and split-K."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

from nbtune import Config, OperationSet, Tuned, autotune, cdiv, constexpr, specialize

from .._expr import conversion
from .._operands import dense, temporary
from .._sizes import powers_of_four, size_class
from ._cuda_common import RUN, Array, Ints, Meta, blocks, device_limits
from ._cuda_float64 import tensor_float64
from ._cuda_fma import TILED, add_parts, matrix_vector, tiled, vector_tile
from ._cuda_tensor import TENSOR, tensor
from ._cuda_wgmma import wgmma
from ._plan import GemmProblem
from ._spec import GemmSpec, spec_of, tolerance

LARGEST_SIZE = 2**31 - 2**20  # kernels count rows, columns, depth and blocks in 32 bits
VECTOR_ROWS = 8  # up to here, reading B is the whole cost
SPLIT_BLOCKS = 4096  # more blocks than this fill any GPU without splitting k further
SPLIT_DEPTH = 128  # the least that is worth a block of its own
ADD_THREADS = 128


SPLIT = [Config(PARTS=parts) for parts in (4, 16, 64, 512)]


# The upper ends of the classes of sizes. They go on for ever, since a winner that splits k needs
# memory in proportion to m and n. Unaligned problems have fewer tiles to choose among.
_LARGE = powers_of_four(4096, 2**32)
_ALIGNED = (1, VECTOR_ROWS, 32, 128, 256, 512, 1024, *_LARGE)
_UNALIGNED = (1, VECTOR_ROWS, 64, 512, *_LARGE)
_BATCHES = powers_of_four(1, 2**32)


def size_classes(meta: Meta) -> str:
    (*batch, m, n, k), spec = meta["sizes"], meta["SPEC"]
    ends = _ALIGNED if spec.a.aligned and spec.b.aligned else _UNALIGNED
    sides = (
        f"{name}={size_class(size, ends)}" for name, size in zip("mnk", (m, n, k), strict=True)
    )
    return " ".join([f"batch={size_class(math.prod(batch), _BATCHES)}", *sides])


def _family(meta: Meta) -> str:
    """The kernel that suits a problem's dtypes and height."""
    spec = meta["SPEC"]
    if meta["sizes"][-3] <= VECTOR_ROWS:
        return "matrix_vector"
    if spec.tensor_cores and (spec.a.dtype == "f2" or device_limits()[0]):
        return "tensor"
    return "tiled"


def _split_tile(meta: Meta) -> tuple[str, Config]:
    family = _family(meta)
    if family == "matrix_vector":
        return family, vector_tile(meta)
    return family, (TENSOR if family == "tensor" else TILED)[0]


def _split_fits(meta: Meta) -> bool:
    sizes, parts = meta["sizes"], meta["PARTS"]
    count = blocks(sizes, _split_tile(meta)[1])
    return sizes[-1] >= parts * SPLIT_DEPTH and count * parts <= SPLIT_BLOCKS


products = OperationSet(
    "matmul_cuda",
    key=[size_classes],
    outputs=["out"],
    atol=tolerance,
    flops=lambda meta: 2 * math.prod(meta["sizes"]),
)
products.candidate(tiled, when=lambda meta: _family(meta) == "tiled")
products.candidate(tensor, when=lambda meta: _family(meta) == "tensor")
products.candidate(matrix_vector, when=lambda meta: _family(meta) == "matrix_vector")
products.candidate(tensor_float64)

# Split-K launches the same kernels under a config of its own choice, with no race.
_KERNELS: tuple[Any, ...] = tiled, tensor, matrix_vector
_PARTIAL = {kernel.__name__: specialize(kernel.__wrapped__) for kernel in _KERNELS}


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
    steps, size = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), math.prod(shape)
    parts = temporary(dense((PARTS * size,), SPEC.accumulator, out.layout.device), stream)
    launch = _PARTIAL[family][
        (blocks(sizes, tile), PARTS), tile["block"], stream, tile.get("sharedmem", 0)
    ]
    launch(a, b, parts, (), sizes, (*strides[:2], steps), _without_epilogue(SPEC), **tile.kwargs)
    launch = add_parts[cdiv(size, RUN * ADD_THREADS), ADD_THREADS, stream]
    launch(parts, out, operands, sizes, strides, PARTS, SPEC)


products.candidate(wgmma)  # Last, so that no call runs it without a race.


def prepare(problem: GemmProblem) -> tuple[Tuned, Callable[..., tuple[Any, ...]]]:
    """The operation set, and what gives its arguments from flat A, B, output and operands."""
    if max(*problem.sizes, blocks(problem.sizes, {"BM": 32, "BN": 32})) > LARGEST_SIZE:
        raise ValueError(
            f"(*batch, m, n, k) = {problem.sizes} is too large for CUDA; multiply in parts"
        )
    constants = problem.sizes, problem.strides, problem.spec
    return products, lambda a, b, out, *operands: (a, b, out, operands, *constants)
