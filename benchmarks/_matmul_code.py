"""What matmul's large CUDA tiles compile to, and their bank conflicts. Needs no GPU.

Runs on the stand-in GPU, in a child process: `python -m benchmarks._matmul_code` prints its rows.
"""

from __future__ import annotations

import importlib
import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from nbtune.kernels.gemm import bind

from benchmarks._choices import BoundCall
from benchmarks._harness import Report, place

Row = dict[str, Any]

LARGE = 128 * 128
KINDS = [("float32", "ieee"), ("float16", "ieee"), ("float32", "tf32")]


def _rows(dtype: str, precision: str) -> Iterator[Row]:
    standin, helpers = map(importlib.import_module, ("tests.standin", "tests.kernels.helpers"))

    def choices(depth: int) -> list[Any]:
        a, b = (place(np.ones(shape, dtype), "cuda") for shape in [(128, depth), (depth, 256)])
        found = BoundCall(bind, (None, precision, None), [a, b, None]).choices()
        return [c for c in found if c.config.get("BM", 0) * c.config.get("BN", 0) >= LARGE]

    for shallow, deep in zip(choices(64), choices(192), strict=True):
        # The difference between two depths is the main loop alone.
        with helpers.launched_kernels() as launched, standin.counters() as before:
            shallow.launch()
        with standin.counters() as after:
            deep.launch()
        conflicts = after.bank_conflicts - before.bank_conflicts
        requests = after.shared_requests - before.shared_requests
        architectures = helpers.ARCHITECTURES[precision == "tf32" :]
        for cc, sass in helpers.compile_for(launched[0], architectures).items():
            loop = sass.main_loop("FFMA", "HMMA")
            yield {
                "kernel": f"{deep.candidate} {'TF32' if precision == 'tf32' else dtype}",
                "tile": " ".join(f"{name}={value}" for name, value in deep.config.kwargs.items()),
                "arch": f"sm_{cc[0]}{cc[1]}",
                "registers": sass.registers,
                "local bytes": sass.stack_bytes,
                "float64": sass.float64_instructions,
                "main loop": len(loop),
                **{name: loop.count(name) for name in ("FFMA", "HMMA", "LDSM", "LDGSTS")},
                "conflicts per access": conflicts / requests,
            }


def add_to(report: Report) -> None:
    environment = importlib.import_module("tests.standin").environment(devices="H100")
    command = [sys.executable, "-m", __name__]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    rows: list[Row] = json.loads(printed)
    for row in rows:
        report.add("CUDA code: static counts from SASS, conflicts from the stand-in", **row)
    shares = [row["FFMA"] / row["main loop"] for row in rows if not row["HMMA"]]
    report.target("FFMA share of the FP32 main loop, lowest", min(shares), at_least=0.8)
    fed = [min(r["LDSM"], r["LDGSTS"]) for r in rows if r["HMMA"] and r["arch"] != "sm_75"]
    report.target("LDSM and LDGSTS in the HMMA loop from sm_80, fewest", min(fed), at_least=1)
    for name, most in ("conflicts per access", 0.05), ("local bytes", 0), ("float64", 0):
        report.target(f"{name}, most", max(row[name] for row in rows), at_most=most)


if __name__ == "__main__":
    print(json.dumps([row for kind in KINDS for row in _rows(*kind)]))
