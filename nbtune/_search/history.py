"""What other keys and devices measured, translated to the configs being searched."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._source.naming import plain
from .pool import ABSENT, Codes, Pool
from .process import scores_of
from .strategy import History
from .traits import Floats

MOST_PER_RECORD = 96


def lessons(
    history: History, pool: Pool, rng: np.random.Generator
) -> Iterator[tuple[Codes, Floats]]:
    """The codes and scores, fastest first, of each record that has a time for a config here.

    A config with a value that no longer exists is left out. A name that no longer exists is
    ignored, and a name that is new takes a random value.
    """
    if not history:
        return
    indices = [
        {repr(value if value is ABSENT else plain(value)): i for i, value in enumerate(values)}
        for values in pool.values
    ]

    def encode(stored: Mapping[str, Any]) -> list[int] | None:
        code = []
        for name, index in zip(pool.names, indices, strict=True):
            at = index.get(repr(stored.get(name, ABSENT)))
            if at is None and name in stored:
                return None
            code.append(int(rng.integers(len(index))) if at is None else at)
        return None if stored.keys().isdisjoint(pool.names) else code

    for record in history:
        timed = [(c, ms if ms is not None and math.isfinite(ms) else None) for c, ms in record]
        timed.sort(key=lambda pair: math.inf if pair[1] is None else pair[1])
        if len(timed) > MOST_PER_RECORD:
            # Ever wider steps down the ranking: all of the fastest, and a sample of the rest.
            places = np.geomspace(1, len(timed) - MOST_PER_RECORD + 1, MOST_PER_RECORD)
            timed = [timed[int(place) - 1 + i] for i, place in enumerate(places)]
        kept = [(code, ms) for stored, ms in timed if (code := encode(stored)) is not None]
        if kept and kept[0][1] is not None:
            yield np.array([code for code, _ in kept]), scores_of([ms for _, ms in kept])
