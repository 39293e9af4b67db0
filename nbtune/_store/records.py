"""The record of a race, its form as versioned JSON, and the ways to order many of them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._config import canonical, spelled

FORMAT_VERSION = 1
PER_CALL = ("when", "refused")  # Another call with the same key may fare better.
_LONGEST_ERROR = 2000
_UNLIKE = 100.0  # More doublings than any two sizes differ by.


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
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # A winner's, for advice.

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
    source: str = ""  # The checksum less the versions of the tools, which are in `tools`.
    tools: dict[str, str] = dataclasses.field(default_factory=dict)
    # For the library's kernels: the user's arguments in words, and under "" the function's name.
    caller: dict[str, str] = dataclasses.field(default_factory=dict)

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

    def with_batch(self, results: Sequence[Result]) -> Record:
        """This record with the results of one more batch, scaled by a config that is in both."""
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
        fields |= {name: value for name in _IF_KNOWN if (value := getattr(self, name))}
        results = [
            {k: v for k in _RESULT if (v := getattr(r, k)) or k in _ALWAYS} for r in self.results
        ]
        return {"version": FORMAT_VERSION, **self.address._asdict(), **fields, "results": results}

    @classmethod
    def from_json(cls, data: object, place: str = "record") -> Record:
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
        fields = fields_of(data, _RECORD | _IF_KNOWN, place)
        for name in fields.keys() & {"tools", "caller"}:
            fields[name] = fields_of(
                fields[name], dict.fromkeys(fields[name], str), f"{place}.{name}"
            )
        return cls(address, tuple(results), **fields)


_ADDRESS = {"kernel": str, "checksum": str, "device": str, "types": dict, "key": dict}
_RECORD = {"module": str, "tuned_at": float, "check": str, "options": str, "budgeted": bool}
_RECORD |= {"flops": float, "nbytes": float}
_IF_KNOWN = {"source": str, "tools": dict, "caller": dict}
_RESULT = {"config": dict, "candidate": str, "time_ms": float, "spread_ms": float, "samples": int}
_RESULT |= {"relative": float, "resources": dict, "stage": str, "error": str, "crashes": int}
_RESULT |= {"removed": bool, "facts": dict}
_ALWAYS = ("config", "time_ms", "error")
_NAMES = {str: "text", dict: "an object", list: "a list", bool: "true or false"}
_NAMES |= {int: "a whole number of 0 or more", float: "a number of 0 or more"}


def check_version(data: object, newest: int, place: str) -> None:
    """Refuse data that has no version, or one from a later release."""
    version = fields_of(data, {"version": int}, place, required=["version"])["version"]
    if version > newest:
        raise NewerFormat(
            f"{place} has format version {version}, and this nbtune reads up to {newest}; "
            f"upgrade nbtune"
        )


def fields_of(
    data: object, kinds: Mapping[str, type], place: str, required: Iterable[str] = ()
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


class ChecksumHistory:
    """When each checksum of each kernel was last tuned on each device.

    This tells which records a later version of their kernel has left behind. It is a judgement:
    kernels that one factory makes share a name, and look like versions of each other.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self._by_checksum: dict[tuple[str, ...], float] = collections.defaultdict(float)
        self._by_kernel: dict[tuple[str, ...], float] = collections.defaultdict(float)
        for record in records:
            kernel, checksum = _identities(record)
            self._by_kernel[kernel] = max(self._by_kernel[kernel], record.tuned_at)
            self._by_checksum[checksum] = max(self._by_checksum[checksum], record.tuned_at)

    def is_superseded(self, record: Record) -> bool:
        """Whether another checksum of its kernel was tuned after the last tuning of its own."""
        kernel, checksum = _identities(record)
        return self._by_kernel[kernel] > max(self._by_checksum[checksum], record.tuned_at)

    def is_stale(self, newcomer: Record) -> bool:
        """Whether the kernel was tuned here after `newcomer`, but only under other checksums."""
        kernel, checksum = _identities(newcomer)
        return self._by_kernel[kernel] > newcomer.tuned_at >= self._by_checksum[checksum]


def latest(records: Iterable[Record]) -> dict[str, Record]:
    """The most recently tuned record for each address."""
    return {r.address.text: r for r in sorted(records, key=lambda record: record.tuned_at)}


def in_reading_order(records: Iterable[Record]) -> list[Record]:
    """By kernel and device, and then by key, with `n=64` before `n=128`."""

    def order(record: Record) -> tuple[Any, ...]:
        kernel, checksum, device, types, key = record.address
        return kernel, record.module, device, checksum, _order(key), _order(types)

    return sorted(records, key=order)


def _order(value: object) -> tuple[int, object]:
    if isinstance(value, dict | list):
        return 2, [_order(item) for item in (value.values() if isinstance(value, dict) else value)]
    return (0, value) if isinstance(value, int | float) else (1, str(value))


def _identities(record: Record) -> tuple[tuple[str, ...], tuple[str, ...]]:
    kernel = record.module, record.address.kernel, record.address.device
    return kernel, (*kernel, record.address.checksum)


def nearest_first(records: Iterable[Record], address: Address) -> list[Record]:
    """By likeness to `address`: the same source and device first, then the closest sizes."""

    def distance(record: Record) -> tuple[Any, ...]:
        other = record.address
        apart = _distance(other.key, address.key) + _UNLIKE * (other.types != address.types)
        return other.checksum != address.checksum, other.device != address.device, apart, other.text

    return sorted(records, key=distance)


def _distance(a: Any, b: Any) -> float:
    if isinstance(a, dict) and isinstance(b, dict):
        return sum(_distance(a.get(name), b.get(name)) for name in a.keys() | b.keys())
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return sum(map(_distance, a, b))
    if type(a) in (int, float) and type(b) in (int, float):
        return min(abs(_doublings(a) - _doublings(b)), _UNLIKE)
    return 0.0 if a == b else _UNLIKE


def _doublings(number: float) -> float:
    return math.log2(1 + abs(number)) * (1 if number >= 0 else -1)
