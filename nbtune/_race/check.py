"""The output check: which configs agree, and whom to believe when they do not."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from .._arrays import is_inexact

Array = np.ndarray[Any, Any]
Outputs = Mapping[str, Array]  # By argument name. One that a config left alone may be absent.
T = TypeVar("T")

_CHUNK = 1 << 16  # Elements compared at a time, to stay in the cache.
_EPSILON = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "complex64": 2.0**-23}
_RTOL = {2.0**-7: 4e-2, 2.0**-10: 1e-2}
_LOOSEST_RTOL = 0.1
MOST_TERMS = 1 << 24
UNFINISHED = 0.25  # A config that leaves this share of an output untouched has not done the job.


def _epsilon(dtype: np.dtype[Any]) -> float:
    if dtype.kind == "V" and dtype.names and not is_inexact(dtype):
        return max(_epsilon(dtype[name].base) for name in dtype.names)
    return _EPSILON.get(dtype.name, 2.0**-52)


def _fields(array: Array) -> list[Array]:
    """An array, or the fields of a record array."""
    if array.dtype.kind == "V" and array.dtype.names and not is_inexact(array.dtype):
        return [part for name in array.dtype.names for part in _fields(array[name])]
    return [array.view(array.dtype.name) if array.dtype.names else array]


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.itemsize == 2 else array


def sample(array: Array) -> Array:
    """Up to a few thousand of the elements, spread over the array."""
    return array.flat[:: array.size // 4093 | 1]


def magnitude(array: Array, quantile: float = 0.5) -> float:
    """The typical size of the elements that are finite and not zero."""
    sizes = np.abs(_widened(sample(array)))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, quantile)) if sizes.size else 0.0


def _summing_error(values: Array, terms: int) -> tuple[float, float]:
    """The relative and the absolute error to allow in a sum of so many of `values`."""
    values = _widened(np.resize(values.flat[: min(terms, MOST_TERMS)], min(terms, MOST_TERMS)))
    values, epsilon = values[np.isfinite(values)], _epsilon(values.dtype)
    relative = 4 * epsilon * math.sqrt(terms)
    sizes = np.abs(values)
    if not (total := sizes.sum(dtype=np.float64)):
        return relative, 0.0
    with np.errstate(all="ignore"):
        # Equal terms all round the same way: one by one, a million times 0.1 is off by 1%.
        for added in (sizes, sizes * sizes):
            error = abs(np.cumsum(added)[-1] / added.sum(dtype=np.float64) - 1)
            relative = max(relative, 3 * float(np.nan_to_num(error, posinf=0)))
        cancels = abs(values.sum()) < total / 2
    return relative, epsilon * float(total) * cancels


class Tolerance:
    """How far two right answers may lie apart.

    Without `rtol` and `atol` it follows from the rounding of the coarsest of `dtypes`. Where an
    output is much smaller than the input it is taken for a sum, and gets room for what the order
    of adding does to that input's values.
    """

    def __init__(
        self,
        rtol: float | None,
        atol: float | None,
        dtypes: Iterable[np.dtype[Any]],
        input_size: int,
        read_input: Callable[[], Array],
    ) -> None:
        self.rtol, self.atol, self._input_size = rtol, atol, input_size
        self._epsilon = max(map(_epsilon, dtypes), default=2.0**-52)
        self._summing = functools.cache(lambda terms: _summing_error(read_input(), terms))

    def bounds(self, expected: Array) -> tuple[float, float]:
        epsilon = max(self._epsilon, _epsilon(expected.dtype))
        terms = self._input_size // max(expected.size, 1)
        rtol, atol, cancelling = self.rtol, self.atol, 0.0
        if rtol is None:
            relative, cancelling = self._summing(terms) if terms > 4 else (0.0, 0.0)
            rtol = max(_RTOL.get(epsilon, math.sqrt(epsilon)), min(relative, _LOOSEST_RTOL))
        if atol is None:  # Values near zero come from cancelling, and keep the larger ones' error.
            rounding = min(rtol, 512 * epsilon) * magnitude(expected, 0.9)
            atol = max(rtol * magnitude(expected, 0.25), rounding, cancelling)
        return rtol, atol

    def differing(self, got: Array, expected: Array) -> Iterable[tuple[int, Array, Array, Array]]:
        """Each chunk that has a difference: its start, where it differs, and both its values."""
        for ours, theirs in zip(_fields(got), _fields(expected), strict=True):
            inexact = is_inexact(ours.dtype) or is_inexact(theirs.dtype)
            explicit = self.rtol is not None or self.atol is not None
            bounds = None
            ours, theirs = ours.reshape(-1), theirs.reshape(-1)
            for start in range(0, ours.size, _CHUNK):
                a, b = ours[start : start + _CHUNK], theirs[start : start + _CHUNK]
                if a.dtype == b.dtype and a.tobytes() == b.tobytes():
                    continue
                with np.errstate(all="ignore"):
                    if inexact:
                        bounds = bounds or self.bounds(theirs)
                        a, b = _widened(a), _widened(b)
                        wrong = ~np.isclose(a, b, *bounds, equal_nan=True)
                    elif explicit and a.dtype.kind in "iu":
                        wrong = ~np.isclose(a, b, self.rtol or 0, self.atol or 0)
                    else:
                        wrong = (a != b) & ((a == a) | (b == b))  # NaT equals nothing.
                if wrong.any():
                    yield start, wrong, a, b

    def difference(self, got: Array, expected: Array) -> str | None:
        """Where `got` is not `expected`, in words."""
        if got.shape != expected.shape or len(_fields(got)) != len(_fields(expected)):
            return f"is {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}"
        count, example = 0, ""
        for start, wrong, a, b in self.differing(got, expected):
            first = int(wrong.argmax())
            where = np.unravel_index((start + first) % max(got.size, 1), got.shape)
            example = example or f"{a[first]} for {b[first]} at {[*map(int, where)]}"
            count += int(wrong.sum())
        return f"differs in {count} of {got.size} values, such as {example}" if count else None


def same_bytes(a: Array, b: Array) -> bool:
    a, b = a.reshape(-1), b.reshape(-1)
    chunks = (slice(start, start + _CHUNK) for start in range(0, a.size, _CHUNK))
    return all(a[chunk].tobytes() == b[chunk].tobytes() for chunk in chunks)


def untouched_share(after: Array, before: Array) -> float:
    """About what share of the elements are as they were."""
    pairs = zip(_fields(sample(after)), _fields(sample(before)), strict=True)
    with np.errstate(all="ignore"):
        same = [(a == b) | ((a != a) & (b != b)) for a, b in pairs]
    return (
        float(np.mean(np.concatenate([part.reshape(-1) for part in same]))) if after.size else 0.0
    )


@dataclasses.dataclass
class Group(Generic[T]):
    """Configs whose outputs agree with the first one's."""

    outputs: Outputs
    members: list[T]
    votes: int


class Agreement(Generic[T]):
    """Sorts configs into groups that agree. `before` holds the outputs' contents before a run."""

    def __init__(self, before: Outputs, tolerance: Tolerance) -> None:
        self.before, self.tolerance = before, tolerance
        self.groups: list[Group[T]] = []

    def difference(self, got: Outputs, expected: Outputs) -> str | None:
        for name in {**expected, **got}:
            ours, theirs = (side.get(name, self.before.get(name)) for side in (got, expected))
            if ours is None or theirs is None:
                return f"{name} is {'missing' if ours is None else 'extra'}"
            if found := self.tolerance.difference(ours, theirs):
                return f"{name} {found}"
        return None

    def hear(self, member: T, outputs: Outputs, votes: int = 1) -> None:
        for group in self.groups:
            if self.difference(outputs, group.outputs) is None:
                group.members.append(member)
                group.votes += votes
                return
        self.groups.append(Group(outputs, [member], votes))

    def trusted(self) -> Group[T]:
        """The largest group. A tie goes to the earliest, unless that one is plainly broken."""
        most = max(group.votes for group in self.groups)
        tied = [group for group in self.groups if group.votes == most]
        return min(tied, key=lambda a: sum(self._is_broken(a, b) for b in tied if b is not a))

    def _is_broken(self, group: Group[T], other: Group[T]) -> bool:
        """Whether `group` has NaN where `other` has numbers, or left much undone that it did."""
        for name, theirs in {**self.before, **other.outputs}.items():
            stale = self.before.get(name)
            stale = np.zeros_like(theirs) if stale is None else stale
            ours = group.outputs.get(name, stale)
            if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
                continue
            if untouched_share(ours, stale) - untouched_share(theirs, stale) >= UNFINISHED:
                return True
            if untouched_share(theirs, stale) - untouched_share(ours, stale) >= UNFINISHED:
                continue
            for _, wrong, a, b in self.tolerance.differing(ours, theirs):
                if is_inexact(a.dtype) and (wrong & ~np.isfinite(a) & np.isfinite(b)).any():
                    return True
        return False

    def losers(self) -> dict[T, str]:
        """The configs outside the trusted group, each with what it got wrong."""
        if len(self.groups) < 2:
            return {}
        trusted = self.trusted()
        return {
            member: self.difference(group.outputs, trusted.outputs) or ""
            for group in self.groups
            if group is not trusted
            for member in group.members
        }
