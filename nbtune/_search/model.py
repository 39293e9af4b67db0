"""The strategy that learns a cost model from its measurements."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator

import numpy as np

from .._config import Config
from .history import lessons
from .pool import Codes, pool_of
from .process import Process, scores_of
from .strategy import Strategy, shuffled
from .traits import Floats, Traits

OPENING = 8
SHORTLIST = 750
LEADERS = 3
RECORDS = 8
GUIDES = 3
PAST_WINNERS = 4
# A fit takes cubic time, so a long search keeps the fastest results and the latest.
MOST_RESULTS, MOST_PENDING = 128, 32
RESULTS_PER_CLIMB, STEPS_PER_CLIMB, MOST_CLIMBS = 4, 6, 2


class Model(Strategy):
    """Tries next the config that a model of the results so far expects to gain most."""

    def candidates(self) -> Iterator[Config]:
        self._prepare()
        anything = shuffled(self.configs, self.seed)
        while True:
            chosen = self._chosen()
            rows = self._ranked()
            # A pool is a sample: it can be used up while its space still has configs.
            for config in map(self._pool.take, rows) if len(rows) else anything:
                yield config
                if self._chosen() != chosen:  # It was neither illegal nor a repeat.
                    break
            if not len(rows) and self._chosen() == chosen:
                return

    def _chosen(self) -> int:
        return len(self.results) + len(self._pending)

    def _prepare(self) -> None:
        rng = np.random.default_rng(random.Random(self.seed).getrandbits(64))
        self._pool = pool_of(self.configs, rng)
        traits = Traits(self._pool.values)
        self._opening = min(OPENING, 2 + np.count_nonzero(self._pool.sizes > 1))
        self._codes: list[list[int]] = []
        self._times: list[float | None] = []
        self._read = self._climbed = self._fitted = 0

        # The first trials are other records' winners, then the config that the user put first.
        self._suggested: list[Codes] = []
        guides: list[Process] = []
        for codes, scores in itertools.islice(lessons(self.history, self._pool, rng), RECORDS):
            if not any((codes[0] == winner).all() for winner in self._suggested):
                self._suggested.append(codes[0])
            if len(guides) < GUIDES and len(traits.expected_weights) and scores.any():
                guides.append(Process(traits))
                guides[-1].fit(codes, scores, STEPS_PER_CLIMB)
        self._suggested[PAST_WINNERS:] = []
        self._suggested.append(np.zeros(len(self._pool.names), np.intp))
        self._process = Process(traits, guides)
        self._can_learn = len(traits.expected_weights) > 0

    def _ranked(self) -> Codes:
        """Unused rows of the pool, the most promising first."""
        pool = self._pool
        for config, ms in self.results[self._read :]:
            if (code := pool.encode(config)) is not None:
                self._codes.append(code)
                self._times.append(ms)
        self._read = len(self.results)
        pending = [code for code in map(pool.encode, self.pending) if code is not None]

        if self._suggested:
            wanted = self._suggested.pop(0)
            rows = pool.shortlist(SHORTLIST, [wanted])
            merit = np.count_nonzero(pool.codes[rows] == wanted, axis=1)
        elif self._has_learned(len(pending)):
            rows = pool.shortlist(SHORTLIST, self._refit())
            if not len(rows):
                return rows
            merit = self._process.promise(pool.codes[rows], np.array(pending[-MOST_PENDING:]))
        else:
            rows = pool.shortlist(SHORTLIST // 10)
            merit = self._novelty(pool.codes[rows], [*self._codes[-MOST_RESULTS:], *pending])
        return rows[np.argsort(-merit, kind="stable")]

    def _has_learned(self, pending: int) -> bool:
        """Whether the opening is over and some results differ."""
        enough = len(self._times) + pending >= self._opening
        return enough and self._can_learn and any(ms != self._times[0] for ms in self._times)

    def _novelty(self, codes: Codes, tried: list[list[int]]) -> Floats:
        """Higher for configs that share fewer values with those tried."""
        novelty = np.zeros(len(codes))
        for code in tried:
            novelty -= (codes == code).sum(axis=1)
        return novelty

    def _refit(self) -> Codes:
        """Bring the model up to date, and return the codes of the fastest configs."""
        if (count := len(self._times)) != self._fitted:
            scores = scores_of(self._times)
            ranking = np.argsort(-scores, kind="stable")
            fastest, others = np.split(ranking, [MOST_RESULTS // 2])
            kept = np.concatenate([fastest, np.sort(others)[-MOST_RESULTS // 2 :]])
            codes = np.array([self._codes[i] for i in kept])
            climbs = min((count - self._climbed) // RESULTS_PER_CLIMB, MOST_CLIMBS)
            self._process.fit(codes, scores[kept], climbs * STEPS_PER_CLIMB)
            self._leaders, self._fitted = codes[:LEADERS], count
            if climbs:
                self._climbed = count
        return self._leaders
