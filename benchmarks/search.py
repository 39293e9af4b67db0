"""The search strategies and the schedulers, replayed on recorded tuning spaces. Needs no GPU.

python -m benchmarks.search DIR
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import math
import random
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median

from nbtune import Gradient, RoundRobin
from nbtune._search import strategy_class

from . import _kernel_tuner, _recorded
from ._harness import Report
from ._recorded import Recorded
from ._replay import total_latencies

Times = list[float | None]

TRIALS = (50, 100)
# The four that did best in 100 trials, of the eight of Kernel Tuner 1.5's that were tried.
PEERS = ("pso", "hybrid_vndx", "adaptive_tabu_greywolf", "bayes_opt")
MOST_CALLS = 64


def run(space: Recorded, strategy: str, seed: int, batch: int) -> tuple[Times, list[float]]:
    """The times that one search finds, and the milliseconds it takes to choose each trial."""
    times: Times = []
    choosing: list[float] = []
    make = partial(strategy_class(strategy), space.configs)
    start = time.perf_counter()
    chooser = make(seed=seed)
    while configs := chooser.ask(min(batch, max(TRIALS) - len(times))):
        for config in configs:
            times.append(space.time_of(config))
            chooser.tell(config, times[-1])
        start, before = time.perf_counter(), start
        choosing += [(start - before) * 1e3 / len(configs)] * len(configs)
    return times, choosing


def compare_strategies(spaces: list[Recorded], options: argparse.Namespace, report: Report) -> None:
    runs: dict[str, list[list[Times]]] = {}
    choosing: dict[str, list[float]] = {}
    for name, strategy, batch in (
        ("model", "model", 1),
        ("model, by 8", "model", 8),
        ("random", "random", 1),
    ):
        found = [[run(s, strategy, seed, batch) for seed in options.seeds] for s in spaces]
        runs[name] = [[times for times, _ in each] for each in found]
        choosing[name] = sorted(ms for each in found for _, spent in each for ms in spent)
    if options.peers and importlib.util.find_spec("kernel_tuner") is None:
        print("Kernel Tuner is left out: pip install kernel_tuner")
    else:
        seeds = options.seeds[: options.peer_seeds]
        for peer in options.peers:
            runs[f"KT {peer}"] = [
                _kernel_tuner.times_tried(space, peer, max(TRIALS), seeds) for space in spaces
            ]

    for trials, target in zip(TRIALS, (0.89, 0.95), strict=True):
        table = f"Share of the best speed found in {trials} trials"
        scores = {
            name: [
                fmean(space.score(times[:trials]) for times in each)
                for space, each in zip(spaces, found, strict=True)
            ]
            for name, found in runs.items()
        }
        for i, space in enumerate(spaces):
            report.add(table, space=space.name, **{name: s[i] for name, s in scores.items()})
        report.add(table, space="mean", **{name: fmean(s) for name, s in scores.items()})
        report.target(f"model's share in {trials} trials", fmean(scores["model"]), at_least=target)
    for name, ms in choosing.items():
        row = {"mean": fmean(ms), "99th percentile": ms[len(ms) * 99 // 100], "most": ms[-1]}
        report.add("Milliseconds to choose a trial", strategy=name, **row)
    report.target("model's mean ms to choose a trial", fmean(choosing["model"]), at_most=20)


def weights_of(spaces: list[Recorded], seed: int, levelled: bool) -> list[int]:
    """Log-uniform call counts. Levelled, a kernel is also called more the shorter it is."""
    rng = random.Random(seed)
    longest = max(space.best_ms for space in spaces)
    return [
        round(MOST_CALLS ** rng.random() * (longest / space.best_ms if levelled else 1))
        for space in spaces
    ]


def share_of_trials(curve: Sequence[float], goal: float, budget: int) -> float:
    """The share of `budget` after which `curve` reaches `goal`; infinite if it never does."""
    reached = (trials for trials, total in enumerate(curve, 1) if total <= goal * (1 + 1e-12))
    return next(reached, math.inf) / budget


def compare_schedulers(spaces: list[Recorded], options: argparse.Namespace, report: Report) -> None:
    budgets = [trials * len(spaces) for trials in options.trials_per_task]
    for strategy, levelled in itertools.product(("model", "random"), (False, True)):
        fair, ours = [], []
        for seed in options.seeds:
            replay = partial(total_latencies, spaces, weights_of(spaces, seed, levelled))
            # Neither scheduler knows the budget, so a shorter run is the start of the longest.
            fair.append(replay(RoundRobin(), strategy, max(budgets), seed))
            ours.append(replay(Gradient(seed=seed), strategy, max(budgets), seed))
        for budget in budgets:
            curves = [
                [total / goal[:budget][-1] for total in totals[:budget]]
                for goal, totals in zip(fair, ours, strict=True)
            ]
            mean = [fmean(totals) for totals in zip(*curves, strict=True)]
            weights = "levelled" if levelled else "plain"
            row = {
                "mean curve": share_of_trials(mean, 1, budget),
                "median seed": median(share_of_trials(c, 1, budget) for c in curves),
                "median seed, to within 1%": median(
                    share_of_trials(c, 1.01, budget) for c in curves
                ),
                "final total over round_robin's": f"{mean[-1]:.3f}",
            }
            table = "Share of the trials that gradient needs to reach round_robin's final total"
            report.add(table, strategy=strategy, weights=weights, trials=budget, **row)
            name = f"gradient's share of {budget} trials ({strategy}, {weights})"
            report.target(name, share_of_trials(mean, 1, budget), at_most=0.7)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path, metavar="DIR", help="CSV files: parameters, time_ms")
    flags.add_argument("--only", choices=["strategies", "schedulers"])
    flags.add_argument("--seeds", type=int, default=12, metavar="N")
    flags.add_argument("--first-seed", type=int, default=0, metavar="N")
    flags.add_argument("--peers", nargs="*", default=PEERS, help="Kernel Tuner's strategies")
    flags.add_argument("--peer-seeds", type=int, default=4, metavar="N")
    flags.add_argument("--trials-per-task", type=int, nargs="+", default=[32, 56], metavar="N")
    flags.add_argument("--json", type=Path, metavar="FILE", help="also write the tables here")
    flags.set_defaults(device="cpu", plot=None)
    options = flags.parse_args()
    if min(options.seeds, options.peer_seeds, *options.trials_per_task) < 1:
        flags.error("--seeds, --peer-seeds and --trials-per-task must be at least 1")
    options.seeds = range(options.first_seed, options.first_seed + options.seeds)

    spaces = _recorded.load(options.folder)
    report = Report("Search", options)
    if options.only != "schedulers":
        compare_strategies(spaces, options, report)
    if options.only != "strategies":
        compare_schedulers(spaces, options, report)
    report.finish()


if __name__ == "__main__":
    main()
