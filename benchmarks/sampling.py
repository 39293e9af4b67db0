"""How often a race finds a config that is 3% faster, and at what cost, on simulated timings.

Every run has noise, one in twenty is an outlier, and the device's clock drifts. Beside nbtune's
sampler runs Triton's method: for each config in turn, 25 ms of warm-up and the median of 100 ms.
"""

from __future__ import annotations

import argparse
import math
import random
import statistics
from collections.abc import Callable, Sequence

from benchmarks._harness import Report
from nbtune._race.sampler import WARM_UP_MS, WARM_UP_RUNS, Sampler

NOISE = 0.02  # The standard deviation of one run.
OUTLIER_SHARE, OUTLIER_RANGE = 0.05, (1.2, 4.0)
COLD, COLD_MS = 0.15, 30.0  # A cold device is this much slower, and warms up over about this long.
WANDER, WANDER_MS = 0.03, 400.0
KERNEL_MS = (0.02, 0.1, 0.5, 1.0)


class Device:
    """Gives the time of one run, and counts how long it has been busy."""

    def __init__(self, times: Sequence[float], rng: random.Random) -> None:
        self.times, self.rng, self.busy_ms = times, rng, 0.0
        self.phase = rng.uniform(0, math.tau)

    def run(self, index: int) -> float:
        drift = COLD * math.exp(-self.busy_ms / COLD_MS)
        drift += WANDER * math.sin(self.phase + math.tau * self.busy_ms / WANDER_MS)
        ms = self.times[index] * (1 + drift) * self.rng.lognormvariate(0, NOISE)
        if self.rng.random() < OUTLIER_SHARE:
            ms *= self.rng.uniform(*OUTLIER_RANGE)
        self.busy_ms += ms
        return ms


def ours(device: Device) -> int:
    count = len(device.times)
    for index in range(count):  # The run whose output is checked.
        device.run(index)
    began = device.busy_ms
    for _ in range(WARM_UP_RUNS):
        if device.busy_ms - began <= WARM_UP_MS:
            device.run(0)
    sampler = Sampler(count)
    for index in sampler:
        sampler.add(index, device.run(index))
    return next(iter(sampler.standings()))


def tritons(device: Device) -> int:
    def median(index: int) -> float:
        device.run(index)
        estimate = statistics.fmean(device.run(index) for _ in range(5))
        for _ in range(max(1, int(25 / estimate))):
            device.run(index)
        return statistics.median(device.run(index) for _ in range(max(1, int(100 / estimate))))

    return min(range(len(device.times)), key=median)


def trial(method: Callable[[Device], int], field: Sequence[float], seed: int) -> tuple[bool, float]:
    rng = random.Random(seed)
    device = Device(rng.sample(list(field), len(field)), rng)
    return device.times[method(device)] == min(field), device.busy_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", type=int, default=400, help="for each row")
    parser.set_defaults(device="cpu", json=None, plot=None)
    options = parser.parse_args()
    report = Report("Simulated races", options)
    fields = {
        "2 configs": [0.97, 1],
        "12, all 3% behind": [0.97] + [1] * 11,
        "20, up to 4x slower": [0.97] + [4 ** (step / 18) ** 2 for step in range(19)],
    }
    worst_wins, worst_share = 1.0, 0.0
    for name, ratios in fields.items():
        for ms in KERNEL_MS:
            field = [ms * ratio for ratio in ratios]
            wins, costs = zip(*(trial(ours, field, s) for s in range(options.races)), strict=True)
            fewer = range(max(int(options.races * min(ms, 0.25)), 1))  # It takes far more runs.
            peer_wins, peer_costs = zip(*(trial(tritons, field, s) for s in fewer), strict=True)
            share = statistics.fmean(costs) / (125 * len(field))
            worst_wins = min(worst_wins, statistics.fmean(wins))
            worst_share = max(worst_share, share)
            row = {
                "field": name,
                "kernel ms": ms,
                "found": f"{statistics.fmean(wins):.1%}",
                "found by Triton's method": f"{statistics.fmean(peer_wins):.0%}",
                "device ms": statistics.fmean(costs),
                "Triton's ms": statistics.fmean(peer_costs),
                "share of 125 ms a config": share,
            }
            report.add("The fastest config", **row)
    report.target("found in 100, worst row", 100 * worst_wins, at_least=95)
    report.target("share of Triton's device time, worst row", worst_share, at_most=0.2)
    report.finish()


if __name__ == "__main__":
    main()
