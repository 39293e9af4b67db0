"""The two models fitted to measurements: how a config will rank, and whether it will work.

Their linear algebra is done in pieces so small that BLAS keeps each on the calling thread. Its own
threads spin after a call, which disturbs the timing of CPU kernels, and they wait for each other,
which is slow while other cores compile. Limiting them would limit the whole process.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from .encoding import Codes, Features, Floats

# Poor but not the worst: a failure says less about its neighbours than a slow time does.
FAILURE_SCORE = -1.0
# The deviation that the log weights of a family of features share, beside each one's own of 1.
FAMILY_DEVIATION = 0.7
FIRST_STRIDE = 0.2
EXPECTED_NOISE = 0.02
# Keeps the covariance positive definite in spite of rounding, however alike two configs are.
LEAST_NOISE = 1e-3
# The share of another record's scores that is expected to carry over, and that share's variance.
EXPECTED_CARRY, CARRY_VARIANCE = 0.5, 0.25
# The prior deviation of a coefficient: large, because limits are sharp.
STEEPNESS = 20.0
NEWTON_STEPS = 10
# OpenBLAS uses one thread up to this many multiply-adds, and for factors up to this order.
SERIAL_PRODUCT = 1 << 18
SERIAL_ORDER = 48

_NORMAL = NormalDist()
_SHARES = np.linspace(0.0005, 0.9995, 1000)
_QUANTILES = np.array([_NORMAL.inv_cdf(share) for share in _SHARES])
_LEADS = np.linspace(-20, 20, 801)
_CHANCES = np.array([math.erfc(-lead / math.sqrt(2)) / 2 for lead in _LEADS])
_LOG_GAINS = np.log(_LEADS * _CHANCES + [_NORMAL.pdf(lead) for lead in _LEADS])


def scores_of(times: Sequence[float | None]) -> Floats:
    """Ranks spread like a standard normal variable, the fastest highest.

    Ranks have no unit and no outliers: a config a thousand times slower than the rest is just last.
    """
    worked = np.array([ms is not None for ms in times])
    scores = np.full(len(times), FAILURE_SCORE)
    if timed := [ms for ms in times if ms is not None]:
        ordered = np.sort(timed)
        ranks = ordered.searchsorted(timed, "left") + ordered.searchsorted(timed, "right")
        normal = -np.interp(ranks / (2 * len(timed)), _SHARES, _QUANTILES)
        scores[worked] = (normal - normal.mean()) / (normal.std() if np.ptp(ranks) else 1)
    return scores


def _matern(distances: Floats) -> Floats:
    root = np.sqrt(5 * distances)
    return (1 + root + root * root / 3) * np.exp(-root)


def _matern_slope(distances: Floats) -> Floats:
    root = np.sqrt(5 * distances)
    return -5 / 6 * (1 + root) * np.exp(-root)


class GaussianProcess:
    """Predicts a score as a constant, plus a multiple of each guide's, plus a smooth remainder.

    A guide is the model of another key or device. Its multiple is learned like the rest, so a
    guide that misleads comes to be ignored or reversed.
    """

    def __init__(self, features: Features, guides: Sequence[GaussianProcess] = ()) -> None:
        self._features, self._guides = features, guides
        # The logarithms of each feature's weight, the noise, and the remainder's variance.
        self._expected = np.log([*features.expected_weights, EXPECTED_NOISE, 1.0])
        self._settings = self._expected.copy()
        # They stray from that by a mix of standard normal variables: one each, and one a family.
        families = np.pad(FAMILY_DEVIATION * features.families, [(0, 2), (0, 0)])
        self._mix = np.concatenate([np.eye(len(families)), families], axis=1)
        self._strays = np.zeros(self._mix.shape[1])

    def fit(self, codes: Codes, scores: Floats, steps: int = 0) -> None:
        """Take these measurements, after `steps` steps of learning which features matter."""
        self._codes, self._best = codes, scores.max()
        self._hints = self._hints_for(codes)
        surprise = scores - self._guess(self._hints)
        if steps:
            self._learn(surprise, steps)
        white = whitener(self._noisy(self._covariance(codes, self._hints, codes, self._hints)))
        self._pull = np.einsum("ji,j->i", white, np.einsum("ij,j->i", white, surprise))

    def predict(self, codes: Codes) -> Floats:
        """The expected score of each config."""
        hints = self._hints_for(codes)
        return self._mean(hints, self._covariance(codes, hints, self._codes, self._hints))

    def log_expected_gain(self, codes: Codes, pending: Codes, margin: float) -> Floats:
        """The logarithm of each config's expected gain beyond the best score plus `margin`.

        Pending configs are taken to turn out as predicted, which spreads a batch out.
        """
        best = max(self._best, self.predict(pending).max()) if len(pending) else self._best
        mean, spread = self._forecast(codes, pending)
        return np.log(spread) + np.interp((mean - best - margin) / spread, _LEADS, _LOG_GAINS)

    def _forecast(self, codes: Codes, pending: Codes) -> tuple[Floats, Floats]:
        """The mean and the deviation of each config's score, once the pending ones are known."""
        known, known_hints = self._codes, self._hints
        if len(pending):
            known = np.concatenate([known, pending])
            known_hints = np.concatenate([known_hints, self._hints_for(pending)])
        white = whitener(self._noisy(self._covariance(known, known_hints, known, known_hints)))
        hints = self._hints_for(codes)
        covariance = self._covariance(codes, hints, known, known_hints)
        explained = product(covariance, white.T.astype(np.float32))
        variance = np.exp(self._settings[-1]) + np.square(hints).sum(axis=1)
        variance -= np.einsum("ij,ij->i", explained, explained)
        spread = np.sqrt(np.maximum(variance, 1e-6))
        return self._mean(hints, covariance[:, : len(self._codes)]), spread

    def _hints_for(self, codes: Codes) -> Floats:
        """The terms that the score is linear in, each scaled by its multiple's deviation."""
        columns: list[Floats] = [np.ones(len(codes))]
        for guide in self._guides:
            columns.append(guide.predict(codes) * math.sqrt(CARRY_VARIANCE))
        return np.stack(columns, axis=1).astype(np.float32)

    def _guess(self, hints: Floats) -> Floats:
        share = EXPECTED_CARRY / math.sqrt(CARRY_VARIANCE) / max(len(self._guides), 1)
        return hints[:, 1:].sum(axis=1) * share

    def _mean(self, hints: Floats, covariance: Floats) -> Floats:
        return self._guess(hints) + np.einsum("ij,j->i", covariance, self._pull.astype(np.float32))

    def _covariance(self, these: Codes, hints: Floats, those: Codes, theirs: Floats) -> Floats:
        distances = self._features.distances(these, those, np.exp(self._settings[:-2]))
        return math.exp(self._settings[-1]) * _matern(distances) + product(hints, theirs.T)

    def _noisy(self, covariance: Floats) -> Floats:
        noise = math.exp(self._settings[-2]) + LEAST_NOISE
        return covariance + noise * np.eye(len(covariance))

    def _learn(self, surprise: Floats, steps: int) -> None:
        """Climb the posterior density of the settings by Rprop, from where the last climb ended."""
        differences = self._features.differences(self._codes)
        stride, last = np.full_like(self._strays, FIRST_STRIDE), np.zeros_like(self._strays)
        for _ in range(steps):
            slope = self._slope(differences, surprise) @ self._mix - self._strays
            stride *= np.where(slope * last < 0, 0.5, 1.1)
            self._strays += stride * np.sign(slope)
            self._settings = self._expected + self._mix @ self._strays
            last = slope

    def _slope(self, differences: Floats, surprise: Floats) -> Floats:
        """The gradient of the measurements' log likelihood with respect to the settings."""
        settings = np.exp(self._settings)
        weights, noise, variance = settings[:-2], settings[-2], settings[-1]
        distances = np.einsum("t,tij->ij", weights.astype(np.float32), differences)
        smooth = variance * _matern(distances)
        white = whitener(self._noisy(smooth + product(self._hints, self._hints.T)))
        inverse = product(white.T, white)
        pull = np.einsum("ij,j->i", inverse, surprise)
        misfit = (np.outer(pull, pull) - inverse) / 2
        by_distance = (misfit * variance * _matern_slope(distances)).astype(np.float32)
        by_weight = np.einsum("tij,ij->t", differences, by_distance) * weights
        return np.array([*by_weight, misfit.trace() * noise, (misfit * smooth).sum()])


class FailureModel:
    """Predicts which configs will work, from the configs in `codes` and whether each did.

    Most failures exceed a limit on a product of sizes: threads, registers, shared memory. That is a
    plane in the sizes' logarithms, which logistic regression finds from a few examples. The fastest
    config often lies right beside it, so the cost model must not learn that the area is slow.
    """

    def __init__(self, features: Features, codes: Codes, worked: NDArray[np.bool_]) -> None:
        self._features = features
        terms = self._terms(codes)
        self._slopes = np.zeros(terms.shape[1])
        for _ in range(NEWTON_STEPS):
            chance = np.exp(self._log_chance(terms))
            curvature = product(terms.T * (chance * (1 - chance)), terms)
            white = whitener(curvature + np.eye(len(curvature)))
            self._slopes += white.T @ (white @ ((worked - chance) @ terms - self._slopes))

    def log_chance(self, codes: Codes) -> Floats:
        """The logarithm of the probability that each config works."""
        return self._log_chance(self._terms(codes))

    def _terms(self, codes: Codes) -> Floats:
        scales = np.column_stack([np.ones(len(codes)), self._features.scales(codes)])
        return STEEPNESS * (scales - 0.5)

    def _log_chance(self, terms: Floats) -> Floats:
        return -np.logaddexp(0, -np.einsum("ij,j->i", terms, self._slopes))


def product(a: Floats, b: Floats) -> Floats:
    """The matrix product `a @ b`."""
    b = np.ascontiguousarray(b)
    rows = max(SERIAL_PRODUCT // b.size, 1)
    return np.concatenate([a[first : first + rows] @ b for first in range(0, len(a), rows)])


def whitener(matrix: Floats) -> Floats:
    """The inverse of the lower Cholesky factor: `w @ matrix @ w.T` is the identity."""
    if len(matrix) <= SERIAL_ORDER:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    half = len(matrix) // 2
    result = np.zeros_like(matrix)
    result[:half, :half] = upper = whitener(matrix[:half, :half])
    link = product(matrix[half:, :half], upper.T)
    result[half:, half:] = lower = whitener(matrix[half:, half:] - product(link, link.T))
    result[half:, :half] = -product(lower, product(link, upper))
    return result
