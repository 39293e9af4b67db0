"""Predicts which configs will fail.

Most failures exceed a limit on a product of sizes: threads, registers, shared memory. That is a
plane in the sizes' logarithms, which logistic regression finds from a few examples. The fastest
config often lies right beside it, so the cost model must not learn that the area is slow.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .algebra import product, whitener
from .pool import Codes
from .traits import Floats, Traits

# The prior deviation of a coefficient: large, because limits are sharp.
STEEPNESS = 20.0
NEWTON_STEPS = 10


class Limits:
    """A model of which configs work, fitted to those in `codes`."""

    def __init__(self, traits: Traits, codes: Codes, worked: NDArray[np.bool_]) -> None:
        self._traits = traits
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
        scales = np.column_stack([np.ones(len(codes)), self._traits.scales(codes)])
        return STEEPNESS * (scales - 0.5)

    def _log_chance(self, terms: Floats) -> Floats:
        return -np.logaddexp(0, -np.einsum("ij,j->i", terms, self._slopes))
