"""Kernel Tuner's strategies on a recorded space, through its own simulation mode."""

from __future__ import annotations

import json
import random
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ._recorded import Recorded


def times_tried(space: Recorded, strategy: str, trials: int, seeds: range) -> list[list[Any]]:
    """For each seed, the times of the different configs that a strategy tried, in order."""
    from kernel_tuner import tune_kernel

    # Kernel Tuner gives some names a meaning, such as a limit on the threads of a block.
    names = [f"p{axis}" for axis in range(len(space.parameters))]
    columns = zip(names, zip(*space.times, strict=True), strict=True)
    axes = {name: sorted(set(column), key=_numbers_first) for name, column in columns}
    cache = {
        ",".join(map(str, row)): {
            **dict(zip(names, row, strict=True)),
            "time": "RuntimeFailedConfig" if ms is None else ms,
        }
        for row, ms in space.times.items()
    }
    header = {"device_name": "recorded", "kernel_name": "recorded", "tune_params_keys": names}

    def is_recorded(*values: Any, **named: Any) -> bool:
        """Kernel Tuner passes a config as values, by keyword, or as one dict."""
        if values and isinstance(values[0], dict):
            named = values[0]
        return (tuple(named[name] for name in names) if named else values) in space.times

    runs = []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, "cache.json")
        path.write_text(json.dumps({**header, "cache": cache}))
        for seed in seeds:
            random.seed(seed)
            np.random.seed(seed)
            results, _ = tune_kernel(
                "recorded",
                "__global__ void recorded() {}",
                1,
                [],
                axes,
                restrictions=is_recorded,
                strategy=strategy,
                strategy_options={"max_fevals": trials},
                cache=path,
                simulation_mode=True,
                quiet=True,
            )
            rows = dict.fromkeys(tuple(result[name] for name in names) for result in results)
            runs.append([space.times[row] for row in rows if row in space.times][:trials])
    return runs


def _numbers_first(value: Any) -> tuple[bool, Any]:
    return isinstance(value, str), value
