"""The record of a race, and its form as versioned JSON."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._config import canonical, spelled

FORMAT_VERSION = 1
PER_CALL = ("when", "refused")  # Another call with the same key may fare better.
_LONGEST_ERROR = 2000


class FormatError(ValueError):
    """Stored data is not what its format says. The message names the place."""


class NewerFormat(FormatError):
    """Stored data was written by a later release."""


class Address(NamedTuple):
    """What a record answers: one kernel, on one device model, for one key."""

    kernel: str
    checksum: str
    device: str
    types: dict[str, Any]
    key: dict[str, Any]

    @property
    def text(self) -> str:
        return canonical(self)


@dataclasses.dataclass(frozen=True)
class Result:
    """One config's time, or why it has none.

    `stage` says where it dropped out: "when", "pruned", "refused", "build", "run", "check" or
    "crash". `relative` is its time over the winner's from samples taken side by side; it decides
    the ranking, since times from different races are not comparable.
    """

    config: dict[str, Any]
    candidate: str | None = None
    time_ms: float | None = None
    spread_ms: float | None = None
    samples: int = 0
    relative: float | None = None
    resources: dict[str, int] = dataclasses.field(default_factory=dict)
    stage: str | None = None
    error: str | None = None
    crashes: int = 0
    removed: bool = False  # The config is no longer in the kernel's list.

    @functools.cached_property
    def id(self) -> str:
        return canonical([self.candidate, self.config])

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.candidate, spelled(self.config)))) or "(no parameters)"

    def failed(self, stage: str, error: str, crashes: int = 0) -> Result:
        """This config, with a failure in place of all else that is known of it."""
        error = error[:_LONGEST_ERROR] or stage
        return Result(self.config, self.candidate, stage=stage, error=error, crashes=crashes)

    @property
    def is_trial(self) -> bool:
        """Whether the config was built or run, rather than ruled out beforehand."""
        return self.stage not in ("when", "pruned")


@dataclasses.dataclass(frozen=True)
class Record:
    """Every config's result for one address, the fastest first."""

    address: Address
    results: tuple[Result, ...] = ()
    module: str = ""
    tuned_at: float = 0.0
    check: str = "off"  # How outputs were checked: "off", "configs" or "reference".
    options: str = ""  # A digest of the options that can make a config fail.
    budgeted: bool = False  # Tuned under a workload's budget: untried configs start no race.
    flops: float | None = None
    nbytes: float | None = None

    @property
    def timed(self) -> list[Result]:
        return [r for r in self.results if r.time_ms is not None and not r.removed]

    @property
    def winner(self) -> Result | None:
        return next(iter(self.timed), None)

    @property
    def gain(self) -> float:
        """The median config's time over the winner's."""
        ratios = [result.relative or 1.0 for result in self.timed] or [1.0]
        return (ratios[len(ratios) // 2] + ratios[(len(ratios) - 1) // 2]) / 2 / ratios[0]

    def with_results(self, results: Iterable[Result]) -> Record:
        """This record with `results` in place of its own for the same configs."""
        merged = {result.id: result for result in (*self.results, *results)}
        best = min((r.relative for r in merged.values() if r.relative), default=1.0)
        scaled = [
            dataclasses.replace(r, relative=r.relative / best) if r.relative else r
            for r in merged.values()
        ]
        scaled.sort(key=lambda result: result.relative or math.inf)
        return dataclasses.replace(self, results=tuple(scaled))

    def with_heat(self, results: Sequence[Result]) -> Record:
        """This record with the results of one more heat, put on its scale by a config in both."""
        old = {result.id: result for result in self.results if result.relative}
        for wrong in (r for r in results if r.id in old and r.stage == "check"):
            alike = (r.failed("check", f"it agrees with {wrong.label}") for r in old.values())
            return self.with_results(alike).with_results(results)
        timed = sorted((r for r in results if r.relative), key=lambda r: r.relative or 0)
        scale = 1.0
        if shared := [result for result in timed if result.id in old]:
            scale = (old[shared[0].id].relative or 1) / (shared[0].relative or 1)
        elif timed and old:  # Never side by side: keep the winner, for the calls that it suits.
            best = min(old.values(), key=lambda result: result.relative or 1)
            slower = max((timed[0].time_ms or 0) / (best.time_ms or math.inf), 1.001)
            scale = slower / (timed[0].relative or 1)
        # What `when` or the device says of one call does not undo a time from another.
        return self.with_results(
            dataclasses.replace(result, relative=result.relative and result.relative * scale)
            for result in results
            if not (result.id in old and result.stage in PER_CALL)
        )

    def to_json(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _RECORD}
        results = [
            {k: v for k in _RESULT if (v := getattr(r, k)) or k in _ALWAYS} for r in self.results
        ]
        return {"version": FORMAT_VERSION, **self.address._asdict(), **fields, "results": results}

    @classmethod
    def from_json(cls, data: Any, place: str = "record") -> Record:
        check_version(data, FORMAT_VERSION, place)
        address = Address(**fields_of(data, _ADDRESS, place, required=_ADDRESS))
        results = []
        for index, item in enumerate(
            fields_of(data, {"results": list}, place, ["results"])["results"]
        ):
            where = f"{place}.results[{index}]"
            result = Result(**fields_of(item, _RESULT, where, required=["config"]))
            timed = result.time_ms is not None
            if timed == (result.error is not None) or timed != bool(result.relative):
                raise FormatError(f"{where} needs either time_ms and relative, or an error")
            fields_of(result.resources, dict.fromkeys(result.resources, int), f"{where}.resources")
            results.append(result)
        return cls(address, tuple(results), **fields_of(data, _RECORD, place))


_ADDRESS = {"kernel": str, "checksum": str, "device": str, "types": dict, "key": dict}
_RECORD = {"module": str, "tuned_at": float, "check": str, "options": str, "budgeted": bool}
_RECORD |= {"flops": float, "nbytes": float}
_RESULT = {"config": dict, "candidate": str, "time_ms": float, "spread_ms": float, "samples": int}
_RESULT |= {"relative": float, "resources": dict, "stage": str, "error": str, "crashes": int}
_RESULT |= {"removed": bool}
_ALWAYS = ("config", "time_ms", "error")
_NAMES = {str: "text", dict: "an object", list: "a list", bool: "true or false"}
_NAMES |= {int: "a whole number of 0 or more", float: "a number of 0 or more"}


def check_version(data: Any, newest: int, place: str) -> None:
    """Refuse data that has no version, or one from a later release."""
    version = fields_of(data, {"version": int}, place, required=["version"])["version"]
    if version > newest:
        raise NewerFormat(
            f"{place} has format version {version}, and this nbtune reads up to {newest}; "
            f"upgrade nbtune"
        )


def fields_of(
    data: Any, kinds: Mapping[str, type], place: str, required: Iterable[str] = ()
) -> dict[str, Any]:
    """Those fields of a JSON object that `kinds` names and that are not null, checked by type."""
    if not isinstance(data, dict):
        raise FormatError(f"{place} must be an object, not {str(data)[:40]!r}")
    found = {name: data[name] for name in kinds if data.get(name) is not None}
    for name in required:
        if name not in found:
            raise FormatError(f"{place} lacks {name!r}")
    for name, value in found.items():
        kind = kinds[name]
        fits = type(value) is kind or (kind is float and type(value) is int)
        if not fits or (kind in (int, float) and not 0 <= value < 1e300):
            raise FormatError(f"{place}.{name} must be {_NAMES[kind]}, not {str(value)[:40]!r}")
    return found
