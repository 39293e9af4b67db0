"""What the catalogue's layers cost on CUDA, in instructions and memory traffic. Needs no GPU.

Runs on the stand-in GPU, in a child process: `python -m benchmarks._depthwise_code` prints rows.
"""

from __future__ import annotations

import importlib
import json
import math
import subprocess
import sys
from functools import cache
from typing import Any

import numpy as np
from nbtune.kernels.conv import _reference as reference
from nbtune.kernels.conv._spec import LAYOUTS

from benchmarks._depthwise_layers import CATALOGUE, Layer, Tiling, tilings
from benchmarks._depthwise_training import Convolution
from benchmarks._harness import Report, place
from nbtune import kernels, settings

Row = dict[str, Any]

# Each filter of the catalogue, of the sequences and of the volumes, with few channels.
TRAINED = (
    *(Convolution((4, 32, 48, 48), *form) for form in ((3,), (5,), (3, 1, 2), (5, 1, 2))),
    *(Convolution((4, 32, 96, 96), kernel, stride=2) for kernel in (3, 5)),
    *(Convolution((8, 32, 1024), kernel) for kernel in (4, 31)),
    Convolution((1, 32, 8, 32, 32), 3),
)


@cache
def _sass(kernel: Any) -> Any:
    return importlib.import_module("tests.kernels.helpers").compile_for(kernel, [(9, 0)])[9, 0]


def count(layer: Layer, layout: str, choose: Any = None) -> list[Row]:
    """Figures for each output of one image, under the tilings that `choose` accepts.

    The default is the register tile that is ranked first for the layer's whole batch.
    """
    standin, helpers = map(importlib.import_module, ("tests.standin", "tests.kernels.helpers"))
    x, w = layer._replace(batch=1).operands(layout)
    call = layer.bound(place(x, "cuda"), place(w, "cuda"), layout)
    legal: list[Tiling] = [tiling for tiling in tilings(call, layer.batch) if tiling.launch]
    chosen = filter(choose, legal) if choose else [next(t for t in legal if t.rank == 0)]
    rows, is_right = [], layer.checker(x, w, layout)
    for tiling in chosen:
        with helpers.launched_kernels() as launched, standin.counters() as counters:
            tiling.launch()
        if not is_right(result := helpers.fetch(*call.outputs)):
            raise SystemExit(f"{tiling.name} is wrong for {layer} in {layout}")
        sass, (launch,) = _sass(launched[0]), counters.launch_log
        rows.append(
            {
                "layer": str(layer),
                "layout": layout,
                "tiling": tiling.name,
                "allowed": layer.kernel**2 + (15 if layer.stride == 1 else 45),
                "PTX run": counters.instructions / result.size,
                "SASS listed": len(sass) * math.prod(launch.grid + launch.block) / result.size,
                "values loaded": counters.global_loads.values / result.size,
                "sectors used": min(
                    counters.global_loads.sector_efficiency,
                    counters.global_stores.sector_efficiency,
                ),
                "128-bit share": counters.global_loads.by_width.get(16, 0)
                * 16
                / counters.global_loads.bytes,
                "registers": sass.registers,
                "local bytes": sass.stack_bytes + sass.spill_bytes,
                "float64": sass.float64_instructions + counters.float64_instructions,
            }
        )
    return rows


def count_call(layer: Convolution, channels_last: bool, dtype: str = "float32") -> list[Row]:
    """Figures for the forward pass, dx and dw of a whole public call, under the first tiling.

    They are for each element of the result, of dx and of dy.
    """
    standin, helpers = map(importlib.import_module, ("tests.standin", "tests.kernels.helpers"))
    (batch, channels, *image), taps = layer.shape, [layer.kernel] * layer.rank
    shapes = (batch, channels, *image), (channels, *taps)
    if channels_last:
        shapes = (batch, *image, channels), (*taps, channels)
    options = layer.options | {"layout": LAYOUTS[layer.rank][channels_last]}
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape).astype(dtype) for shape in shapes)
    y = reference.depthwise(x, w, **options)
    dy = random.standard_normal(y.shape).astype(dtype)
    dx, dw, _ = reference.depthwise_backward(dy, x, w, **options)
    arrays = [place(each, "cuda") for each in (dy, x, w)]
    convolve: Any = (kernels.depthwise1d, kernels.depthwise, kernels.depthwise3d)[layer.rank - 1]

    def gradient(number: int) -> Any:
        needs = number == 0, number == 1, False
        return kernels.depthwise_backward(*arrays, needs=needs, **options)[number]

    rows = []
    for name, call, expected, count in (
        ("forward", lambda: convolve(*arrays[1:], **options), y, y.size),
        ("dx", lambda: gradient(0), dx, dx.size),
        ("dw", lambda: gradient(1), dw, y.size),
    ):
        with (
            settings(mode="off"),
            helpers.launched_kernels() as launched,
            standin.counters() as counters,
        ):
            result = call()
        if (
            not abs(helpers.fetch(result) - expected).max()
            <= 64 * np.finfo(dtype).eps * abs(expected).max()
        ):
            raise SystemExit(f"{name} is wrong for {layer} in {options['layout']}")
        loads, stores, code = counters.global_loads, counters.global_stores, [*map(_sass, launched)]
        wide = sum(16 * each.by_width.get(16, 0) for each in (loads, stores))
        rows.append(
            {
                "layer": f"{layer} {name}",
                "layout": options["layout"],
                "PTX run": counters.instructions / count,
                "values loaded": loads.values / count,
                "128-bit share": wide / (loads.bytes + stores.bytes),
                "atomics": counters.global_atomics.requests + counters.shared_atomics.requests,
                "registers": max(sass.registers for sass in code),
                "local bytes": sum(sass.stack_bytes + sass.spill_bytes for sass in code),
                "float64": counters.float64_instructions,
            }
        )
    return rows


def add_to(report: Report) -> None:
    environment = importlib.import_module("tests.standin").environment(devices="H100")
    command = [sys.executable, "-m", __name__]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    rows, calls = json.loads(printed)
    for row in calls:
        report.add("CUDA, for each element, in training: counted on the stand-in, not timed", **row)
    for row in rows:
        report.add(
            "CUDA, for each output: counted on the stand-in and in sm_90 SASS, not timed", **row
        )
    for name in "PTX run", "SASS listed":
        share = max(row[name] / row["allowed"] for row in rows)
        report.target(f"{name} over the instructions allowed, most", share, at_most=1)
    report.target("sectors used, least", min(row["sectors used"] for row in rows), at_least=0.85)
    for name, most in ("values loaded", 10), ("local bytes", 0), ("float64", 0):
        report.target(f"{name}, most", max(row[name] for row in rows + calls), at_most=most)
    report.target("atomics, most", max(row["atomics"] for row in calls), at_most=0)
    report.target("128-bit share, least", min(row["128-bit share"] for row in calls), at_least=0.5)


if __name__ == "__main__":
    tiles = [r for layout in LAYOUTS[2] for layer in CATALOGUE for r in count(layer, layout)]
    calls = [r for last in (False, True) for layer in TRAINED for r in count_call(layer, last)]
    print(json.dumps([tiles, calls]))
