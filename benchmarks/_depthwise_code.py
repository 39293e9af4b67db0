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

from benchmarks._depthwise_layers import CATALOGUE, Layer, Tiling, tilings
from benchmarks._harness import Report, place

Row = dict[str, Any]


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


def add_to(report: Report) -> None:
    environment = importlib.import_module("tests.standin").environment(devices="H100")
    command = [sys.executable, "-m", __name__]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    rows: list[Row] = json.loads(printed)
    for row in rows:
        report.add(
            "CUDA, for each output: counted on the stand-in and in sm_90 SASS, not timed", **row
        )
    for name in "PTX run", "SASS listed":
        share = max(row[name] / row["allowed"] for row in rows)
        report.target(f"{name} over the instructions allowed, most", share, at_most=1)
    report.target("sectors used, least", min(row["sectors used"] for row in rows), at_least=0.85)
    for name, most in ("values loaded", 10), ("local bytes", 0), ("float64", 0):
        report.target(f"{name}, most", max(row[name] for row in rows), at_most=most)


if __name__ == "__main__":
    layouts = "NHWC", "NCHW"
    print(
        json.dumps([r for layout in layouts for layer in CATALOGUE for r in count(layer, layout)])
    )
