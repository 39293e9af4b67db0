"""The strategy that learns a cost model from its measurements, and from those of other keys."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._config import Config
from .._source.naming import plain
from .encoding import ABSENT, Codes, ConfigPool, Features, Floats, pool_of
from .regression import FailureModel, GaussianProcess, scores_of
from .strategy import History, Strategy, shuffled

OPENING = 8
SHORTLIST = 750
LEADERS = 3
# Only a gain beyond a margin counts, or the search would keep changing what does not matter.
MARGIN, BOLD_MARGIN = 0.3, 1.5
# In case the model is wrong, later trials take turns: one changes a single value of the fastest
# config, one goes for a bold gain, and one is as the model likes.
TURNS = ("local", "bold", "plain")
# A failure that had less chance than this to work is put down to a limit, and not to slowness.
BEYOND_LIMIT = 0.3
# A trial that fails teaches little, so the chance to work counts more than once.
CAUTION = 2
RECORDS, GUIDES, PAST_WINNERS = 8, 3, 4
MOST_PER_RECORD = 96
# A fit takes cubic time, so a long search keeps the fastest results and the latest.
MOST_RESULTS, MOST_PENDING = 128, 32
RESULTS_PER_CLIMB, STEPS_PER_CLIMB, MOST_CLIMBS = 4, 6, 3


class ModelGuided(Strategy):
    """Tries next the config that a model of the results so far expects to gain most."""

    def candidates(self) -> Iterator[Config]:
        # A search that is resumed again and again must not look at the same sample each time.
        entropy = [random.Random(self.seed).getrandbits(64), self._chosen()]
        ranker = _Ranker(self.configs, self.history, np.random.default_rng(entropy))
        anything = shuffled(self.configs, self.seed)
        while True:
            chosen = self._chosen()
            rows = ranker.rank(self.results, self.pending)
            # A pool is a sample: it can be used up while its space still has configs.
            for config in map(ranker.pool.take, rows) if len(rows) else anything:
                yield config
                if self._chosen() != chosen:  # It was neither illegal nor a repeat.
                    break
            if not len(rows) and self._chosen() == chosen:
                return

    def _chosen(self) -> int:
        return len(self.results) + len(self._pending)


class _Ranker:
    """Orders the configs to try: other keys' winners, then unlike ones, then the model's picks."""

    def __init__(
        self, configs: Sequence[Config], history: History, rng: np.random.Generator
    ) -> None:
        self.pool = pool_of(configs, rng)
        self._features = features = Features(self.pool.values)
        self._varying = int(np.count_nonzero(self.pool.sizes > 1))
        self._opening = min(OPENING, 2 + self._varying)
        self._codes: list[list[int]] = []
        self._times: list[float | None] = []
        self._failures: FailureModel | None = None
        self._read = self._climbed = self._fitted = 0

        winners: list[list[int]] = []
        guides: list[GaussianProcess] = []
        for codes, scores in itertools.islice(past_scores(history, self.pool, rng), RECORDS):
            if codes[0].tolist() not in winners:
                winners.append(codes[0].tolist())
            if len(guides) < GUIDES and self._varying and np.ptp(scores):
                guides.append(GaussianProcess(features))
                guides[-1].fit(codes, scores, STEPS_PER_CLIMB)
        self._process = GaussianProcess(features, guides)
        # The first trials are other records' winners, then the config that the user put first.
        self._guesses = [*winners[:PAST_WINNERS], [0] * len(self.pool.names)]

    def rank(
        self, results: Sequence[tuple[Config, float | None]], pending: Sequence[Config]
    ) -> Codes:
        """Unused rows of the pool, the most promising first."""
        pool = self.pool
        for config, ms in results[self._read :]:
            if (code := pool.encode(config)) is not None:
                self._codes.append(code)
                self._times.append(ms)
        self._read = len(results)
        waiting = [code for code in map(pool.encode, pending) if code is not None]
        tried = [*self._codes[-MOST_RESULTS:], *waiting]
        opening = len(tried) < self._opening

        if opening and (wanted := self._next_guess(tried)) is not None:
            rows = pool.shortlist(SHORTLIST, [wanted])
            merit = (pool.codes[rows] == wanted).sum(axis=1)
        elif opening or not self._varying or len(set(self._times)) < 2:
            rows = pool.shortlist(SHORTLIST // 10)
            codes = pool.codes[rows]
            merit = -sum(((codes == code).sum(axis=1) for code in tried), np.zeros(len(rows)))
        else:
            return self._by_expected_gain(waiting)
        return rows[np.argsort(-merit, kind="stable")]

    def _by_expected_gain(self, waiting: list[list[int]]) -> Codes:
        leaders = self._refit()
        if not len(rows := self.pool.shortlist(SHORTLIST, leaders)):
            return rows
        codes, count = self.pool.codes[rows], len(self._times)
        turn = TURNS[(count + len(waiting)) % len(TURNS)] if count >= 2 * self._opening else "plain"
        margin = BOLD_MARGIN if turn == "bold" else MARGIN
        merit = self._process.log_expected_gain(codes, np.array(waiting[-MOST_PENDING:]), margin)
        if self._failures:
            merit += CAUTION * self._failures.log_chance(codes)
        too_far = ((codes != leaders[0]).sum(axis=1) > 1) & (turn == "local")
        return rows[np.lexsort([-merit, too_far])]

    def _next_guess(self, tried: list[list[int]]) -> Codes | None:
        while self._guesses:
            if (code := self._guesses.pop(0)) not in tried:
                return np.array(code, np.intp)
        return None

    def _refit(self) -> Codes:
        """Bring the model up to date, and return the codes of the fastest configs."""
        if (count := len(self._times)) != self._fitted:
            scores = scores_of(self._times)
            fastest, others = np.split(np.argsort(-scores, kind="stable"), [MOST_RESULTS // 2])
            kept = np.concatenate([fastest, np.sort(others)[-MOST_RESULTS // 2 :]])
            codes = np.array([self._codes[i] for i in kept])
            if not (worked := np.array([self._times[i] is not None for i in kept])).all():
                self._failures = FailureModel(self._features, codes, worked)
                within = worked | (np.exp(self._failures.log_chance(codes)) > BEYOND_LIMIT)
                kept, codes = kept[within], codes[within]
            climbs = min((count - self._climbed) // RESULTS_PER_CLIMB, MOST_CLIMBS)
            self._process.fit(codes, scores[kept], climbs * STEPS_PER_CLIMB)
            self._leaders, self._fitted = codes[:LEADERS], count
            if climbs:
                self._climbed = count
        return self._leaders


def past_scores(
    history: History, pool: ConfigPool, rng: np.random.Generator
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
