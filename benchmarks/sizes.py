"""What sharing races between sizes costs, in matmul and the reductions.

Lengths are met from the shortest up, in an empty cache, so each class is raced at its short end.
At each length, the winner in use is timed against every choice that a race there would have.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import nbtune
from benchmarks._choices import BoundCall
from benchmarks._harness import Report, device_of, geometric_mean, interleave, parser, place
from nbtune.kernels import gemm, reduction

LENGTHS = (17, 32, 33, 64, 65, 100, 128, 129, 256, 257, 400, 512, 513, 1024, 1025, 2048, 4096)
PRODUCT = gemm.bind, (None, "ieee", None)

# Each has an operation's `bind`, its options, and its inputs' shapes for a length.
SERIES: dict[str, tuple[Any, tuple[Any, ...], Callable[[int], list[Any]]]] = {
    "linear layer": (*PRODUCT, lambda n: [(n, 384), (384, 1536), None]),
    "attention's scores": (*PRODUCT, lambda n: [(2, n, 64), (2, 64, n), None]),
    "attention's values": (*PRODUCT, lambda n: [(2, n, n), (2, n, 64), None]),
    "softmax of the scores": (partial(reduction.bind, "softmax"), (-1,), lambda n: [(2, n, n)]),
    "column sums": (partial(reduction.bind, "sum"), (0, False), lambda n: [(n, n)]),
    "mean over the tokens": (partial(reduction.bind, "mean"), (1, False), lambda n: [(4, n, 384)]),
}


def _loss(call: BoundCall, options: argparse.Namespace) -> float | None:
    """The winner's time over the best choice's. None if a race here would not offer the winner."""
    call.tuned(*call.arguments.values())
    winner = f"{call.tuned.best_candidate} {call.tuned.best_config}"
    choices = {f"{each.candidate} {each.config}": each.launch for each in call.choices()}
    if winner not in choices:
        return None
    timings = interleave(choices, options)
    return max(timings[winner] / timing for timing in timings.values())


def main() -> None:
    options = parser(__doc__, samples=3).parse_args()
    report, device = Report("New sizes", options), device_of(options)
    lengths = LENGTHS[:2] if options.tiny else LENGTHS
    for name in report.mine(list(SERIES)[: 1 if options.tiny else None]):
        bind, settings, shapes = SERIES[name]
        with (
            report.attempt(name),
            tempfile.TemporaryDirectory() as cache,
            nbtune.settings(cache_dir=cache),
        ):
            found = {}
            for length in lengths:
                arrays = [shape and place(np.ones(shape, "f4"), device) for shape in shapes(length)]
                found[length] = _loss(BoundCall(bind, settings, arrays), options)
            losses = {length: loss for length, loss in found.items() if loss}
            mean, worst = geometric_mean(losses.values()), max(losses, key=losses.__getitem__)
            row = {"mean": mean, "worst": losses[worst], "at length": worst}
            report.add("over the best choice", series=name, lengths=len(losses), **row)
            report.target(f"{name}, over the best choice", mean, at_most=1.05)
    report.finish()


if __name__ == "__main__":
    main()
