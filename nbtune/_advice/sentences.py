"""The advice itself. It needs only a record, so no GPU and none of the user's code."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from .._config import cdiv, spelled
from .._store.records import FormatError, Record, Result, fields_of
from .._tables import copy_share, percent, printable, rate
from .edges import edges_of
from .occupancy import MOST_REGISTERS, WARP, Gpu, shared_bytes

_MOST_NAMED = 4  # Lines in one sentence.
_LONGEST_QUOTE = 70
_FEW_SPILLED_BYTES = 32  # The compiler spills less than this of its own accord, where it pays.
_MATHEMATICS_BYTES = 64  # CUDA's sine and its like keep up to this much in local memory.
_FITS_IN_REGISTERS = 512  # Bytes.
_LOW_OCCUPANCY, _ENOUGH_OCCUPANCY = 0.4, 0.5
_FILLED = 0.75  # The share of the multiprocessors that a grid should reach.
_NEAR_A_COPY = 0.6
_BOUND_BY_ARITHMETIC = 10.0  # Operations for each byte, past which memory is seldom the limit.
_LAUNCH_MS = 0.002  # So much slower than a copy, a call may be all overhead.
_PLACE = {"file": str, "line": int, "text": str}
_CODE = {"float64": list, "arrays": list, "array_bytes": int, "frame_bytes": int}


def advice_on(record: Record, winner: Result | None = None) -> list[str]:
    """What holds back `winner`, or else the record's own, with the likeliest cause first."""
    winner = winner or record.winner
    if winner is None or (record.module.startswith("kernels.") and not winner.facts):
        return []  # The library's callers cannot change its kernels.
    found: list[str] = []
    for rule in (_float64, _local_memory, _grid, _occupancy, _edges, _bandwidth):
        with contextlib.suppress(
            FormatError
        ):  # Edited by hand, or from a release with other facts.
            found += rule(record, winner)
    return [*map(printable, found)]


def _all_of(data: object, kinds: dict[str, type]) -> dict[str, Any]:
    return fields_of(data, kinds, "facts", required=kinds)


def _gpu(winner: Result) -> Gpu:
    gpu = Gpu(**_all_of(winner.facts.get("gpu"), dict.fromkeys(Gpu._fields, int)))
    _all_of(winner.resources, dict.fromkeys(("registers", "shared_bytes", "blocks"), int))
    if not (all(gpu._replace(reserved_bytes=1)) and winner.resources.get("threads")):
        raise FormatError("a count is 0")
    return gpu


def _code(winner: Result) -> dict[str, Any]:
    return fields_of(winner.facts.get("code") or {}, _CODE, "facts")


def _at(place: dict[str, Any]) -> str:
    text = place["text"]
    text = text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 3]}..."
    return f"{place['file']}:{place['line']}" + f" (`{text}`)" * bool(text)


def _listed(parts: Sequence[str]) -> str:
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else parts[0]


def _float64(record: Record, winner: Result) -> Iterator[str]:
    kinds = _PLACE | {"name": str, "type": str}
    if not (places := [_all_of(each, kinds) for each in _code(winner).get("float64", ())]):
        return
    lines: dict[str, list[str]] = {}
    for place in places:
        lines.setdefault(_at(place), []).append(place["name"])
    named = [f"{_listed(names)} at {line}" for line, names in lines.items()]
    named[_MOST_NAMED:] = ["the like on later lines"] * (len(named) > _MOST_NAMED)
    casts = " or ".join(sorted({f"np.{place['type']}()" for place in places}, reverse=True))
    yield (
        f"It does float64 arithmetic on float32 data, at 1/{_gpu(winner).float64_slowdown} of this "
        f"device's float32 rate. Put {casts} around {'; '.join(named)}."
    )


def _spilled_bytes(winner: Result) -> int:
    frame = _code(winner).get("frame_bytes", math.inf)
    spilled = winner.resources.get("local_bytes", 0) - frame
    return spilled if spilled >= _FEW_SPILLED_BYTES else 0


def _local_memory(record: Record, winner: Result) -> Iterator[str]:
    code, local = _code(winner), winner.resources.get("local_bytes", 0)
    if not code:
        if local > _MATHEMATICS_BYTES:
            yield (
                f"Each thread keeps {local:,} bytes in slow local memory, for spills or local "
                f"arrays. Make those arrays smaller and index them with constants, or raise "
                f"max_registers."
            )
        return
    arrays = [_all_of(each, _PLACE | {"bytes": int}) for each in code.get("arrays", ())]
    kept = min(code.get("array_bytes", 0), local)
    if suspects := _in_memory(arrays, kept):
        yield _array_advice(suspects, kept)
    if (spilled := _spilled_bytes(winner)) and not _spills_on_purpose(record, winner):
        fix = _spill_fix(winner, [array for array in arrays if array not in suspects])
        yield (
            f"Each thread spills {spilled:,} bytes to slow local memory, beyond its "
            f"{winner.resources['registers']} registers. {fix}."
        )


def _in_memory(arrays: list[dict[str, Any]], kept: int) -> list[dict[str, Any]]:
    """The arrays whose sizes, the largest first, make up `kept` bytes, and any of those sizes."""
    sizes = set()
    for array in arrays:
        if array["bytes"] <= kept:
            sizes.add(array["bytes"])
            kept -= array["bytes"]
    return [array for array in arrays if array["bytes"] in sizes]


def _array_advice(suspects: list[dict[str, Any]], kept: int) -> str:
    are_all = sum(array["bytes"] for array in suspects) <= kept
    places = [*map(_at, suspects[:_MOST_NAMED])]
    which = _listed(places) if are_all else " or ".join(places)
    if suspects[0]["bytes"] > _FITS_IN_REGISTERS:
        fix = "That is too much for registers: work on a smaller piece at a time"
    else:
        fix = (
            "For registers, index only with constants and with loops of a constant length, as "
            "fold= makes them"
        )
    return (
        f"Each thread keeps {kept:,} bytes in slow local memory, for the array at {which}. "
        f"{fix}, or else use cuda.shared.array."
    )


def _spills_on_purpose(record: Record, winner: Result) -> bool:
    """Whether the same config has lost with a limit on registers that spares it the spills."""

    def rest(result: Result) -> tuple[Any, ...]:
        return result.candidate, result.config | {"max_registers": None}

    local = winner.resources["local_bytes"]
    return any(
        rest(rival) == rest(winner) and rival.resources.get("local_bytes", local) < local
        for rival in record.timed
    )


def _spill_fix(winner: Result, arrays: list[dict[str, Any]]) -> str:
    gpu = _gpu(winner)
    registers, threads = winner.resources["registers"], winner.resources["threads"]
    allowed = gpu.registers_for(1, threads)
    if registers >= MOST_REGISTERS - 1:
        largest = f", such as the array at {_at(arrays[0])}" if arrays else ""
        return f"No thread can have more: unroll less, or hold fewer values at once{largest}"
    if registers >= allowed:
        return (
            f"A block of {threads} threads can have no more: race a smaller one, and raise any "
            f"max_registers or launch_bounds to match"
        )
    return f"Race max_registers={allowed}, and loosen any launch_bounds"


def _grid(record: Record, winner: Result) -> Iterator[str]:
    count, blocks = _gpu(winner).multiprocessors, winner.resources["blocks"]
    rivals = (r.resources.get("blocks", 0) for r in record.timed if r.id != winner.id)
    if blocks and max([blocks, *rivals]) < _FILLED * count:  # A rival that filled it has lost.
        yield (
            f"A grid of {blocks} block{'s' * (blocks > 1)} leaves {count - blocks} of the device's "
            f"{count} multiprocessors idle. Launch at least {count} blocks, with less work for "
            f"each, or else batch several calls into one."
        )


def _occupancy(record: Record, winner: Result) -> Iterator[str]:
    gpu, used = _gpu(winner), winner.resources
    needed = {"threads", "registers", "shared_bytes"}
    rivals = [r.resources for r in record.timed if needed <= r.resources.keys()]
    if any(gpu.occupancy(each) >= _LOW_OCCUPANCY for each in [used, *rivals] if each["threads"]):
        return  # If it is a rival's, the race has shown that more threads do not help.
    room, threads = gpu.blocks_by(used), used["threads"]
    fitting, wanted = min(room.values()), cdiv(int(_ENOUGH_OCCUPANCY * gpu.threads), threads)
    causes, fixes = [], []
    if room["block"] < wanted:
        causes.append(f"its block of {threads} threads")
        fixes.append(f"race a block of {4 * WARP} threads")
    else:
        if room["registers"] < wanted:
            if _spilled_bytes(winner):  # It needs more registers, not fewer.
                return
            causes.append(f"its {used['registers']} registers for each thread")
            fixes.append(f"race max_registers={gpu.registers_for(wanted, threads)}")
        if room["shared"] < wanted:
            causes.append(f"its {shared_bytes(used):,} bytes of shared memory for each block")
            fixes.append(
                f"use at most {gpu.shared_bytes_for(wanted):,} bytes of it, or share it among "
                f"more threads"
            )
    at_once = fitting * gpu.multiprocessors
    later = f" That counts once there are over {at_once:,} blocks." * (0 < used["blocks"] < at_once)
    yield (
        f"Its occupancy is {gpu.occupancy(used):.0%}, limited by {_listed(causes)}. To reach "
        f"{_ENOUGH_OCCUPANCY:.0%}, {', and '.join(fixes)}.{later}"
    )


def _edges(record: Record, winner: Result) -> Iterator[str]:
    for edge in edges_of(record, winner) if winner.relative else ():
        values = spelled({name: winner.config[name] for name in edge.beyond})
        yield (
            f"{values} is at the edge of the values tried: the "
            f"{'largest' if edge.is_largest else 'smallest'}, and {edge.gain:.2f}x as fast as the "
            f"next. Race {spelled(edge.beyond)} too."
        )


def _bandwidth(record: Record, winner: Result) -> Iterator[str]:
    nbytes, ms = record.nbytes or 0, winner.time_ms or 0
    share = copy_share(record, ms)
    if not share or share >= _NEAR_A_COPY or ms * (1 - share) <= _LAUNCH_MS:
        return
    if (record.flops or 0) <= _BOUND_BY_ARITHMETIC * nbytes:
        reader = "neighbouring threads" if winner.resources else "the innermost loop"
        yield (
            f"It moves {rate(nbytes, ms)} GB/s, {percent(share)} of the device's measured copy "
            f"bandwidth of {rate(nbytes, ms * share)} GB/s. Have {reader} touch neighbouring "
            f"addresses, and spend fewer instructions on each element."
        )
