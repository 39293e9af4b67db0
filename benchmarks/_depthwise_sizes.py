"""How many races a range of sizes takes, and what sharing them loses against tuning each size."""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from nbtune.kernels._operands import Layouts, dense
from nbtune.kernels.conv import ConvOptions, bind
from nbtune.kernels.conv._forward import back_end

from benchmarks._depthwise_layers import Layer, name_of, tilings
from benchmarks._harness import Report, device_of, geometric_mean, interleave, place

IMAGE_SIZES = [int(size) for size in np.linspace(70, 330, 120)]
CHANNELS, TIMED = 32, 12


def races(
    layout: str, sizes: Iterable[int], channels: int, stride: int, dtype: str, device: str
) -> set[Any]:
    """The keys of a batch of one, with a filter of three a side. Nothing is run or allocated."""
    ordinal, rank, keys = 0 if device == "cuda" else None, len(layout) - 2, set()
    taps = (channels, *[3] * rank) if layout[1] == "C" else (*[3] * rank, channels)
    options = ConvOptions(stride, "causal" if rank == 1 else 1, layout=layout)
    for size in sizes:
        shape = tuple({"N": 1, "C": channels}.get(axis, int(size)) for axis in layout)
        x, w = (dense(each, np.dtype(dtype), ordinal) for each in (shape, taps))
        bound: Any = bind(Layouts([x, w, None], [None], ordinal), options)
        any_array = np.empty(1, dtype)
        given = bound.arguments([any_array], [any_array, any_array, None])
        meta = dict(zip(bound.tuned.__signature__.parameters, given, strict=False))
        keys.add((meta["SPEC"], back_end(ordinal).alike(meta)))
    return keys


def add_to(report: Report, layouts: Sequence[str]) -> None:
    """Sizes come in a random order, so a winner is timed on sizes that it was not chosen for."""
    device, sizes = (
        device_of(report.options),
        random.Random(0).sample(IMAGE_SIZES, len(IMAGE_SIZES)),
    )
    for layout in layouts:
        keys, losses, chosen = set(), [], [8, 9] if report.options.tiny else sizes
        for size in chosen:
            layer = Layer(CHANNELS, size, 3, batch=1)
            x, w = layer.operands(layout)
            call = layer.bound(place(x, device), place(w, device), layout)
            call.tuned(*call.arguments.values())
            found = call.tuned.explain(*call.arguments.values())
            keys.add(repr(found.key))
            if size not in chosen[-TIMED:]:
                continue
            shared = name_of(found.candidate, found.config)
            own = {
                t.name: t.launch for t in tilings(call) if t.rank is not None or t.name == shared
            }
            timings = interleave(own, report.options)
            best = min(timings, key=lambda name: timings[name].median)
            # Timed again, since the least of several noisy times flatters its owner.
            timings = interleave({"shared": own[shared], "own": own[best]}, report.options)
            losses.append(timings["shared"] / timings["own"] if best != shared else 1.0)
            report.add(f"Shared races, {layout}", layer=str(layer), **timings, ratio=losses[-1])
        report.target(f"{layout}: races for {len(chosen)} sizes", len(keys), at_most=12)
        report.target(f"{layout}: time over tuning each size", geometric_mean(losses), at_most=1.05)
