"""Tunes a kernel of your own and three of the library's, checks them, and shows each race."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import njit

import nbtune
from benchmarks.depthwise import CATALOGUE
from nbtune import autotune, cdiv, kernels, space
from nbtune._store.records import Record
from nbtune._store.store import load_record
from nbtune._tables import as_text, race_rows


@autotune(configs=space(TILE=[4, 16, 64, 256, 2048]), key=["x"], nbytes=lambda m: 2 * m["x"].nbytes)
@njit
def transpose(x: Any, out: Any, TILE: int) -> None:
    for top in range(0, x.shape[0], TILE):
        for left in range(0, x.shape[1], TILE):
            for i in range(top, min(top + TILE, x.shape[0])):
                for j in range(left, min(left + TILE, x.shape[1])):
                    out[j, i] = x[i, j]


def gpu_transpose() -> nbtune.Tuned:
    from numba import cuda

    @autotune(
        configs=[{"TILE": t, "block": (t, rows)} for t in (16, 32) for rows in (2, 8, 16)],
        key=["x"],
        grid=lambda meta: tuple(cdiv(size, meta["TILE"]) for size in meta["x"].shape[::-1]),
        nbytes=lambda meta: 2 * meta["x"].nbytes,
    )
    @cuda.jit
    def transpose(x: Any, out: Any, TILE: int) -> None:
        tile = cuda.shared.array((TILE, TILE + 1), np.float32)
        top, left, lane = cuda.blockIdx.y * TILE, cuda.blockIdx.x * TILE, cuda.threadIdx.x
        for row in range(cuda.threadIdx.y, TILE, cuda.blockDim.y):
            if top + row < x.shape[0] and left + lane < x.shape[1]:
                tile[row, lane] = x[top + row, left + lane]
        cuda.syncthreads()
        for row in range(cuda.threadIdx.y, TILE, cuda.blockDim.y):
            if left + row < x.shape[1] and top + lane < x.shape[0]:
                out[left + row, top + lane] = tile[lane, row]

    return transpose


class Case(NamedTuple):
    title: str
    run: Callable[[], Any]
    is_right: Callable[[Any], bool]


def cases(on_gpu: bool) -> Iterator[Case]:
    random = np.random.default_rng(0)
    x = random.standard_normal((2048, 2048), np.float32)

    def transposed() -> Any:
        (gpu_transpose() if on_gpu else transpose)(x, out := np.empty_like(x))
        return out

    yield Case("Your own kernel: transpose 2048 x 2048", transposed, lambda y: (y == x.T).all())

    for layer, layout in ((CATALOGUE[0], "NHWC"), (CATALOGUE[-1], "NCHW")):
        yield _depthwise(layer, layout)

    a, b = x[:128, :768].copy(), random.standard_normal((768, 3072), np.float32)
    yield Case(
        "kernels.matmul: 128 x 768 @ 768 x 3072",
        lambda: kernels.matmul(a, b),
        lambda y: np.allclose(y, a.astype(float) @ b, rtol=0, atol=1e-3),
    )
    yield Case(
        "kernels.sum: the columns of 2048 x 2048",
        lambda: kernels.sum(x, axis=0),
        lambda y: np.allclose(y, x.sum(0, dtype=float), rtol=0, atol=1e-3),
    )


def _depthwise(layer: Any, layout: str) -> Case:
    x, w = layer.operands(layout)
    return Case(
        f"kernels.depthwise: {layer}, {layout}",
        lambda: kernels.depthwise(x, w, layout=layout, **layer.options),
        layer.checker(x, w, layout),
    )


class Lookups(logging.Handler):
    """Learns from nbtune's log which records a call used, and whether it raced for them."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[str, tuple[Record, bool]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        address = getattr(record, "address", None)
        if address and (stored := load_record(nbtune.current_settings(), address)):
            self.found.setdefault(address.text, (stored, "race" in getattr(record, "source", "")))


def main() -> None:
    began, races = time.perf_counter(), 0
    logger = logging.getLogger("nbtune")
    logger.addHandler(lookups := Lookups())
    logger.setLevel(logging.DEBUG)
    on_gpu = nbtune.current_settings().device != "cpu" and nbtune.cuda_extra() is not None
    for case in cases(on_gpu):
        lookups.found.clear()
        if not case.is_right(case.run()):
            raise SystemExit(f"{case.title}: the result is WRONG")
        print(case.title)
        for record, raced in lookups.found.values():
            races += raced
            source = "raced now" if raced else "from the cache, not benchmarked"
            heading = f"On {record.address.device}: {source}. The result is right."
            print(as_text([heading], race_rows(record)), end="\n\n", flush=True)
    seconds, folder = time.perf_counter() - began, nbtune.current_settings().cache_dir
    if races:
        print(f"{races} races in {seconds:.0f} s. The winners are in {folder}: run this again.")
    else:
        print(f"Nothing was benchmarked, and it took {seconds:.1f} s. To race again: nbtune clear")


if __name__ == "__main__":
    main()
