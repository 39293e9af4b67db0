"""What `benchmarks.start` runs in new processes: `python -P this.py PROGRAM OPTIONS_AS_JSON`.

It runs on any version of nbtune, and imports nothing heavy before its clock has started.
"""

from __future__ import annotations

import functools
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Figures = dict[str, Any]


def mobilenet_inputs(tiny: bool) -> tuple[Any, Any]:
    """The weights and an image."""
    import numpy as np

    from benchmarks import _mobilenet

    random, size = np.random.default_rng(0), 8 if tiny else 224
    model = _mobilenet.seeded(random)
    if tiny:  # One block, of 16 channels.
        model = model._replace(blocks=model.blocks[:1], head=(model.head[0][:16], model.head[1]))
    return model, random.standard_normal((1, size, size, 3), np.float32)


def _placer(device: str) -> Callable[[Any], Any]:
    if device == "cpu":
        return lambda array: array
    from numba import cuda

    return cuda.to_device


def first_call(tiny: bool, device: str, tune: bool = False) -> Figures:
    """MobileNetV2's first call, with the imports of nbtune and the library that it takes.

    With `tune`, the time is that of `nbtune.tune` for the recorded call.
    """
    began = time.perf_counter()
    import numba.core.event

    with numba.core.event.install_recorder("numba:compile") as compiles:
        imported = time.perf_counter()
        import nbtune
        from benchmarks import _mobilenet

        seconds = time.perf_counter() - imported
        model, image = mobilenet_inputs(tiny)
        seconds -= time.perf_counter()
        classify = _mobilenet.on_kernels(model, _placer(device))
        if tune:
            with nbtune.record() as workload:
                classify(image)
            seconds = nbtune.tune(workload).seconds
            with nbtune.settings(mode="strict"):
                scores = classify(image)
        else:
            scores = classify(image)
            seconds += time.perf_counter()
    figures = {"seconds": seconds, "numba": imported - began, "compiles": len(compiles.buffer) // 2}
    return figures | {"scores": getattr(scores, "copy_to_host", scores.copy)().tolist()}


class Family(NamedTuple):
    """A call of `function` on arrays of `shapes(size)`, for each of `sizes`."""

    function: str
    shapes: Callable[[int], list[tuple[int, ...]]]
    options: dict[str, Any]
    sizes: list[int]

    def call(self, size: int, device: str) -> Callable[..., Any]:
        import numpy as np

        import kernels

        values, place = np.random.default_rng(size).random(1009, np.float32), _placer(device)
        arrays = [place(np.resize(values, shape)) for shape in self.shapes(size)]
        return functools.partial(getattr(kernels, self.function), *arrays, **self.options)


_IMAGES = [70 + 260 * step // 119 for step in range(120)]
# Every length up to 64, each side of each power of two, and steps of 3% between them.
_LENGTHS = sorted(
    {*range(1, 65), *(2**n + side for n in range(7, 13) for side in (-1, 0, 1))} - {4097}
    | {round(64 * 64 ** (step / 140)) for step in range(140)}
)
FAMILIES = {
    "depthwise NHWC, images": Family(
        "depthwise", lambda n: [(1, n, n, 32), (3, 3, 32)], {"layout": "NHWC"}, _IMAGES
    ),
    "depthwise NCHW, images": Family(
        "depthwise", lambda n: [(1, 32, n, n), (32, 3, 3)], {}, _IMAGES
    ),
    "depthwise1d, sequences": Family(
        "depthwise1d", lambda n: [(1, 256, n), (256, 1, 4)], {"padding": "causal"}, _LENGTHS
    ),
    "matmul, sequences": Family("matmul", lambda n: [(n, 384), (384, 384)], {}, _LENGTHS),
    "softmax, sequences": Family("softmax", lambda n: [(96, n)], {}, _LENGTHS),
    "layer_norm, sequences": Family("layer_norm", lambda n: [(n, 384)], {}, _LENGTHS),
    "mean, sequences": Family("mean", lambda n: [(n, 384)], {"axis": 0}, _LENGTHS),
}


def count_races(tiny: bool, device: str, family: str) -> Figures:
    """How many races all of a family's sizes start. None if this version lacks the function."""
    import kernels

    races: list[logging.LogRecord] = []
    log, chosen = logging.getLogger("nbtune"), FAMILIES[family]
    if not hasattr(kernels, chosen.function):
        return {"races": None}
    log.setLevel(logging.INFO)
    log.addFilter(races.append)  # type: ignore[arg-type]  # None keeps them from printing.
    for size in chosen.sizes[: 3 if tiny else None]:
        chosen.call(size, device)()
    return {"races": sum(" won of " in race.getMessage() for race in races)}


if __name__ == "__main__":
    options = json.loads(sys.argv[2])
    if cores := options.pop("cores", None):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    print(json.dumps(globals()[sys.argv[1]](**options)))
