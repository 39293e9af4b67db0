"""`kernels.depthwise` against a copy, PyTorch and ONNX Runtime, or on a GPU cuDNN and PyTorch.

Every contender has the same threads, and its result is checked before it is timed.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import _depthwise_peers as peers
from benchmarks import _depthwise_sizes as sizes
from benchmarks import _depthwise_training as training
from benchmarks._depthwise_layers import CATALOGUE, SUITES, Layer, Tiling, name_of, tilings
from benchmarks._harness import Report, Timing, Wrong, device_of, interleave, on_host, parser, place
from nbtune import kernels

__all__ = ["CATALOGUE", "Layer", "main"]

PARTS = (*SUITES, *training.SUITES, "sizes", "start", "code")
DEFAULT_PARTS = ("catalogue", "start", "code")
LAYOUTS = ("NHWC", "NCHW")
TINY = Layer(8, 8, 3, batch=1)


@dataclass
class Measured:
    layer: Layer
    nbytes: int  # read and written
    contenders: dict[str, Timing]  # "copy", "kernels" and the peers
    copies: dict[str, Timing]  # of which "copy" is the fastest
    winner: str
    tilings: dict[str, Timing | str]  # or why one cannot run


def _is_wanted(tiling: Tiling, options: argparse.Namespace) -> bool:
    strategy, *values = tiling.name.split()
    return options.strategy in (None, strategy) and set(options.tiling or ()) <= set(values)


def _chosen_tilings(layers: Sequence[Layer], layout: str, options: argparse.Namespace) -> set[str]:
    """The tilings that the flags ask for, or else those that race for any of the layers."""
    found: list[Tiling] = []
    device = device_of(options)
    for layer in layers:
        w = layer._replace(batch=0).operands(layout, options.dtype)[1]
        x = np.empty(layer.shape(layout), options.dtype)
        found += tilings(layer.bound(place(x, device), place(w, device), layout))
    if not (options.strategy or options.tiling or options.all_tilings):
        return {tiling.name for tiling in found if tiling.rank is not None}
    if wanted := {tiling.name for tiling in found if _is_wanted(tiling, options)}:
        return wanted
    names = "\n  ".join(dict.fromkeys(tiling.name for tiling in found))
    raise SystemExit(f"--strategy and --tiling match none of:\n  {names}")


def _measure(report: Report, layer: Layer, layout: str, chosen: set[str]) -> Measured:
    options = report.options
    device, torch = device_of(options), report.torch(device_of(options))
    x, w = layer.operands(layout, options.dtype)
    poison = np.full(layer.bound(x, w, layout).outputs[0].shape, np.nan, x.dtype)
    images, weights, out = (place(array, device) for array in (x, w, poison.copy()))
    keywords = {"layout": layout, "out": out, "device": device, **layer.options}
    bound = layer.bound(images, weights, layout, out)
    forced = [tiling for tiling in tilings(bound) if tiling.name in chosen]
    ours = {"kernels": lambda: kernels.depthwise(images, weights, **keywords)}
    ours |= {tiling.name: tiling.launch for tiling in forced if tiling.launch}
    theirs = peers.allocating(torch, layer, x, w, layout, device) if torch else {}
    if device == "cpu":
        with report.attempt("ONNX Runtime", optional=True):
            theirs |= peers.onnx_runtime(layer, x, w, layout, out)

    is_right, axes = layer.checker(x, w, layout), ["NCHW".index(axis) for axis in layout]

    def gives_right(name: str, call: Any) -> bool:
        if name in theirs:
            return is_right(on_host(call()).transpose(axes))
        if device == "cuda":
            out.copy_to_device(poison)
        else:
            np.copyto(out, poison)
        call()
        return is_right(on_host(out))

    for name, call in (ours | theirs).items():
        if (name in ours or name == "allocating") and not gives_right(name, call):
            raise Wrong(f"the result of {name} is wrong")
    theirs = report.checked(f"{layer} {layout}", theirs, gives_right)

    copies = peers.copies(torch, x, (x.size + out.size) // 2, device)
    timings = interleave(copies | ours | theirs, options)
    copy = min((timings[name] for name in copies), key=lambda timing: timing.median)
    explanation = bound.tuned.explain(*bound.arguments.values())
    return Measured(
        layer,
        x.nbytes + poison.nbytes,
        {"copy": copy, **{name: timings[name] for name in ("kernels", *theirs)}},
        {name: timings[name] for name in copies},
        name_of(explanation.candidate, explanation.config),
        {tiling.name: tiling.obstacle or timings[tiling.name] for tiling in forced},
    )


def _rates(timing: Timing, measured: Measured) -> dict[str, float]:
    share = measured.contenders["copy"] / timing
    return {"GB/s": timing.giga_per_second(measured.nbytes), "share of copy": share}


def _total(results: list[Measured], timings: Sequence[Any]) -> float:
    return sum(r.layer.calls * timing.median for r, timing in zip(results, timings, strict=True))


def _add_rows(report: Report, title: str, r: Measured, in_full: bool) -> None:
    rates = _rates(r.contenders["kernels"], r)
    gains = {
        f"vs {peer}": r.contenders[peer] / r.contenders["allocating"]
        for peer in ("cuDNN", "PyTorch")
        if {peer, "allocating"} <= r.contenders.keys()
    }
    row = {"layer": str(r.layer), "calls": r.layer.calls, **r.contenders, **rates, **gains}
    report.add(title, **row, winner=r.winner)
    for name, timing in r.tilings.items() if in_full else ():
        cells: dict[str, Any] = {"cannot run": timing}
        if isinstance(timing, Timing):
            cells = {"time": timing, "samples": len(timing.samples), **_rates(timing, r)}
        report.add(f"{title}, by tiling", tiling=f"{r.layer} {name}", **cells)


def _add_totals(report: Report, title: str, results: list[Measured]) -> dict[str, float]:
    """Returns each contender's milliseconds, weighted by calls."""
    names = [name for name in results[0].contenders if all(name in r.contenders for r in results)]
    totals = {name: _total(results, [r.contenders[name] for r in results]) for name in names}
    share = {"share of copy": totals["copy"] / totals["kernels"]}
    report.add(title, layer="weighted by calls, ms", **totals, **share)
    copies = {
        name: _total(results, [r.copies[name] for r in results]) for name in results[0].copies
    }
    report.add("Each way to copy, weighted ms", suite=title, **copies)

    by_tiling = {name: [r.tilings[name] for r in results] for name in results[0].tilings}
    everywhere = {
        name: _total(results, timings)
        for name, timings in by_tiling.items()
        if all(isinstance(timing, Timing) for timing in timings)
    }
    if everywhere:
        # A forced launch has an overhead of its own, so the winners are timed the same way.
        tuned = _total(results, [r.tilings.get(r.winner, r.contenders["kernels"]) for r in results])
        best = min(everywhere, key=everywhere.__getitem__)
        figures = {"its ms": everywhere[best], "tuned ms": tuned, "gain": everywhere[best] / tuned}
        report.add("What tuning buys", suite=title, **{"best single tiling": best}, **figures)
    return totals


def _judge(report: Report, layout: str, results: list[Measured], totals: dict[str, float]) -> None:
    """The catalogue's targets."""
    ours, last = totals["kernels"], layout == "NHWC"
    if device_of(report.options) == "cuda":
        report.target(f"{layout}: share of a copy's bandwidth", totals["copy"] / ours, at_least=0.9)
        if {"cuDNN", "PyTorch"} <= totals.keys():
            pairs = [(r.contenders["cuDNN"], r.contenders["PyTorch"]) for r in results]
            better = _total(results, [min(pair, key=lambda t: t.median) for pair in pairs])
            gain = better / totals["allocating"]
            report.target(f"{layout}: against the better of cuDNN and PyTorch", gain, at_least=1.5)
        return
    report.target(
        f"{layout}: time over a copy's", ours / totals["copy"], at_most=1.3 if last else 1.6
    )
    if "ONNX Runtime" in totals:
        report.target(f"{layout}: against ONNX Runtime", totals["ONNX Runtime"] / ours, at_least=1)
    if "PyTorch" in totals:
        gain = totals["PyTorch"] / totals["allocating"]
        report.target(f"{layout}: allocating, against PyTorch", gain, at_least=1.5 if last else 3)
        worst = max(r.contenders["allocating"] / r.contenders["PyTorch"] for r in results)
        report.target(f"{layout}: time over PyTorch's, worst layer", worst, at_most=1.05)


def _suite(report: Report, name: str, layers: Sequence[Layer]) -> None:
    options = report.options
    in_full = bool(options.strategy or options.tiling or options.all_tilings or len(layers) == 1)
    for layout in [options.layout] if options.layout else LAYOUTS:
        title, results = f"{name}, {layout}, {options.dtype}", []
        chosen = set() if options.share else _chosen_tilings(layers, layout, options)
        for layer in report.mine(layers):
            with report.attempt(f"{layer} {layout}"):
                results.append(_measure(report, layer, layout, chosen))
                _add_rows(report, title, results[-1], in_full)
        if len(results) == len(layers):
            totals = _add_totals(report, title, results)
            if layers is CATALOGUE and options.dtype == "float32":
                _judge(report, layout, results, totals)


_FIRST_CALL = """
import numpy as np
from nbtune import kernels
x, w = np.ones({x}, "f4"), np.ones({w}, "f4")
assert kernels.depthwise(x, w, **{options}).max() == w.size // {channels}
"""


def _start(report: Report) -> None:
    """Whole processes, from before `import` to after the first result."""
    seconds: dict[str, list[float]] = {"empty cache": [], "second process": []}
    layer = CATALOGUE[0]
    for layout in LAYOUTS:
        options = {**layer.options, "layout": layout, "device": device_of(report.options)}
        w = layer._replace(batch=0).operands(layout)[1].shape
        script = _FIRST_CALL.format(
            x=layer.shape(layout), w=w, options=options, channels=layer.channels
        )
        with tempfile.TemporaryDirectory() as cache:
            for times in seconds.values():
                start = time.perf_counter()
                environment = {**os.environ, "NBTUNE_CACHE_DIR": cache}
                subprocess.run([sys.executable, "-c", script], env=environment, check=True)
                times.append(time.perf_counter() - start)
        latest = {name: times[-1] for name, times in seconds.items()}
        report.add("Seconds to the first result", layer=f"{layer} {layout}", **latest)
    report.target("first call, seconds", max(seconds["empty cache"]), at_most=15)
    report.target("second process, seconds", max(seconds["second process"]), at_most=2)


def _layer(text: str) -> Layer:
    try:
        values = {name: int(value) for name, value in (i.split("=") for i in text.split(","))}
        if min(values.values()) > 0:
            return Layer(**values)
    except (TypeError, ValueError):
        pass
    raise argparse.ArgumentTypeError(
        f"write positive numbers as in channels=96,size=56,kernel=7; the names are "
        f"{', '.join(Layer._fields)}, and the first three are required"
    )


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    flags = parser(__doc__, samples=5)
    flags.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"any of {', '.join(PARTS)} (default: {', '.join(DEFAULT_PARTS)}); code needs no GPU",
    )
    flags.add_argument(
        "--problem",
        type=_layer,
        action="append",
        help="your own layer, as channels=96,size=56,kernel=7,stride=2,batch=1; may be repeated",
    )
    flags.add_argument("--layout", choices=LAYOUTS, help="default: both")
    flags.add_argument("--dtype", choices=["float16", "float32", "float64"], default="float32")
    flags.add_argument("--strategy", help="time this strategy's tilings, such as row_vectors")
    flags.add_argument(
        "--tiling",
        type=lambda text: text.split(","),
        help="time the tilings with these values, as ROWS=8,VECTORS=1",
    )
    flags.add_argument("--all-tilings", action="store_true", help="also those that are pruned")
    options = flags.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        flags.error(f"unknown parts {sorted(unknown)}; choose from {PARTS}")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = _options(arguments)
    parts = options.parts or (() if options.problem else DEFAULT_PARTS)
    report = Report("Depthwise convolution", options)
    if options.problem:
        _suite(report, "problems", options.problem)
    for name, layers in SUITES.items():
        if name in parts:
            _suite(report, name, [TINY] if options.tiny else layers)
    for name in training.SUITES:
        if name in parts:
            training.add_to(report, name, [options.layout] if options.layout else LAYOUTS)
    if "sizes" in parts:
        sizes.add_to(report, [options.layout] if options.layout else LAYOUTS)
    if "start" in parts:
        with report.attempt("start"):
            _start(report)
    if "code" in parts:
        with report.attempt("code", optional=True):  # It needs the tests' packages.
            from benchmarks._depthwise_code import add_to

            add_to(report)
    report.finish()


if __name__ == "__main__":
    main()
