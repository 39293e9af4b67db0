"""The strategy that learns a cost model from its measurements."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence

import numpy as np

from .._config import Config
from .history import lessons
from .limits import Limits
from .pool import Codes, pool_of
from .process import Process, scores_of
from .strategy import History, Strategy, shuffled
from .traits import Traits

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
# A fit takes cubic time, so a long search keeps the fastest results and the latest.
MOST_RESULTS, MOST_PENDING = 128, 32
RESULTS_PER_CLIMB, STEPS_PER_CLIMB, MOST_CLIMBS = 4, 6, 3

Result = tuple[Config, float | None]


class Model(Strategy):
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
    """Orders the next trial's shortlist: by hearsay, then by novelty, and then by the model."""

    def __init__(
        self, configs: Sequence[Config], history: History, rng: np.random.Generator
    ) -> None:
        self.pool = pool_of(configs, rng)
        self._traits = traits = Traits(self.pool.values)
        self._varying = int(np.count_nonzero(self.pool.sizes > 1))
        self._opening = min(OPENING, 2 + self._varying)
        self._codes: list[list[int]] = []
        self._times: list[float | None] = []
        self._limits: Limits | None = None
        self._read = self._climbed = self._fitted = 0

        winners: list[list[int]] = []
        guides: list[Process] = []
        for codes, scores in itertools.islice(lessons(history, self.pool, rng), RECORDS):
            if codes[0].tolist() not in winners:
                winners.append(codes[0].tolist())
            if len(guides) < GUIDES and self._varying and np.ptp(scores):
                guides.append(Process(traits))
                guides[-1].fit(codes, scores, STEPS_PER_CLIMB)
        self._process = Process(traits, guides)
        # The first trials are other records' winners, then the config that the user put first.
        self._hearsay = [*winners[:PAST_WINNERS], [0] * len(self.pool.names)]

    def rank(self, results: Sequence[Result], pending: Sequence[Config]) -> Codes:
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

        if opening and (wanted := self._next_hearsay(tried)) is not None:
            rows = pool.shortlist(SHORTLIST, [wanted])
            merit = (pool.codes[rows] == wanted).sum(axis=1)
        elif opening or not self._varying or len(set(self._times)) < 2:
            rows = pool.shortlist(SHORTLIST // 10)
            codes = pool.codes[rows]
            merit = -sum(((codes == code).sum(axis=1) for code in tried), np.zeros(len(rows)))
        else:
            return self._by_promise(waiting)
        return rows[np.argsort(-merit, kind="stable")]

    def _by_promise(self, waiting: list[list[int]]) -> Codes:
        leaders = self._refit()
        if not len(rows := self.pool.shortlist(SHORTLIST, leaders)):
            return rows
        codes, count = self.pool.codes[rows], len(self._times)
        turn = TURNS[(count + len(waiting)) % len(TURNS)] if count >= 2 * self._opening else "plain"
        margin = BOLD_MARGIN if turn == "bold" else MARGIN
        merit = self._process.promise(codes, np.array(waiting[-MOST_PENDING:]), margin)
        if self._limits:
            merit += CAUTION * self._limits.log_chance(codes)
        too_far = ((codes != leaders[0]).sum(axis=1) > 1) & (turn == "local")
        return rows[np.lexsort([-merit, too_far])]

    def _next_hearsay(self, tried: list[list[int]]) -> Codes | None:
        while self._hearsay:
            if (code := self._hearsay.pop(0)) not in tried:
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
                self._limits = Limits(self._traits, codes, worked)
                within = worked | (np.exp(self._limits.log_chance(codes)) > BEYOND_LIMIT)
                kept, codes = kept[within], codes[within]
            climbs = min((count - self._climbed) // RESULTS_PER_CLIMB, MOST_CLIMBS)
            self._process.fit(codes, scores[kept], climbs * STEPS_PER_CLIMB)
            self._leaders, self._fitted = codes[:LEADERS], count
            if climbs:
                self._climbed = count
        return self._leaders
