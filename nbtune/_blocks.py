"""Which configs may run where a call gives the block itself, as in `kernel[grid, 32]`."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
from collections.abc import Sequence
from typing import Any

from ._call import Call, Geometry, dim3
from ._candidates import Candidate, Entry
from ._config import Config, Space

_MOST_SEEN = 5000  # Configs of one candidate.
_NOT_STREAMS = range(3, 1 << 16)  # A stream's handle is 0, 1, 2 or an address.


class BlockChoice:
    """A config's other values may be right for its own block alone, such as a tile's size.

    So those that have the caller's block are the ones to run. If none has, those whose other values
    do not move with the block run with the caller's. Raises `ValueError` if that leaves none.

    Attributes:
        warning: What to tell the caller, if some configs have another block, or a grid.
    """

    def __init__(self, name: str, candidates: Sequence[Candidate], call: Call) -> None:
        self._at = at = call.geometry
        self.warning, self._free = "", set(candidates)
        has_grid = at.tasks is not None or not (at.grid is None or callable(at.grid))
        if has_grid and any(candidate.names.has_grid for candidate in candidates):
            self.warning = (
                f"Every config of {name} runs with the caller's grid instead of its own. "
                f"To use theirs, launch it as {name}(...)."
            )
        if not at.fixed_block:
            return
        if all(type(part) is int for part in at[:3]) and at.stream in _NOT_STREAMS:
            sizes = f"{at.grid}, {at.block}, {at.stream}"
            raise ValueError(
                f"{name}[{sizes}] means [grid, block, stream]. "
                f"For a grid of three dimensions, write {name}[({sizes}),]"
            )
        self._unlaunched = dataclasses.replace(call, geometry=Geometry())
        seen = {c: {e: self._own_block(e) for e in _some_entries(c, call)} for c in candidates}
        blocks = [block for each in seen.values() for block in each.values() if block is not None]
        self._free = set()
        if all(map(self._is_callers, blocks)):
            return
        advice = f"To tune the block, launch it as {name}[lambda meta: grid] or {name}.forall(n)"
        # It may also be half of `kernel[(x, y)]`, which is a grid of two dimensions to Triton.
        if all(isinstance(part, numbers.Integral) for part in at[:2]) and at.block not in blocks:
            is_three = type(at.stream) is int and at.stream > 0 and at.sharedmem is None
            sizes = ", ".join(map(str, at[: 2 + is_three]))
            count, parts = ("three", "grid, block, stream") if is_three else ("two", "grid, block")
            comma = f"For a grid of {count} dimensions, write {name}[({sizes}),]"
            if all(isinstance(block, tuple) and len(block) > 1 for block in blocks):
                raise ValueError(f"{name}[{sizes}] means [{parts}]. {comma}")
            advice += f". {comma}"
        if any(map(self._is_callers, blocks)):
            self.warning = f"Only the configs of {name} with a block of {at.block} run. {advice}."
            return
        self._free = {candidate for candidate in candidates if _is_free(seen[candidate])}
        if not any(self.suits(entry) for each in seen.values() for entry in each):
            raise ValueError(
                f"no config of {name} has a block of {at.block}, and their other values depend "
                f"on their own blocks: {', '.join(dict.fromkeys(map(str, blocks)))}. {advice}."
            )
        self.warning = (
            f"Every config of {name} runs with a block of {at.block} instead of its own. {advice}."
        )

    def suits(self, entry: Entry) -> bool:
        if entry.candidate in self._free:
            return True
        return (block := self._own_block(entry)) is None or self._is_callers(block)

    def _is_callers(self, block: object) -> bool:
        return dim3("block", block) == dim3("block", self._at.block)

    def _own_block(self, entry: Entry) -> Any:
        """The block that an entry would have without the caller's, if any."""
        candidate = entry.candidate
        block = entry.config.get("block", candidate.options.block)
        if "block" not in candidate.heuristics and not callable(block):
            return block
        if not entry.is_legal(self._unlaunched):
            return None
        block = entry.option("block", meta := entry.bind(self._unlaunched)[0])
        return block(meta) if callable(block) else block


def _some_entries(candidate: Candidate, call: Call) -> list[Entry]:
    """All the entries, or of a huge space some with each block."""
    configs = candidate.configs
    entries = list(itertools.islice(candidate.entries_for(call), _MOST_SEEN))
    if isinstance(configs, Space) and len(entries) == _MOST_SEEN:
        for block in configs.axes.get("block", ()):
            part = configs.with_axis("block", [block])
            entries += (Entry(candidate, config) for config in itertools.islice(part, 10))
    return entries


def _with_block(entry: Entry, block: object) -> Entry | None:
    """The entry that differs from this one in its block alone, if there is one."""
    candidate = entry.candidate
    return candidate.find(Entry(candidate, Config({**entry.config, "block": block})).result)


def _is_free(blocks: dict[Entry, Any]) -> bool:
    """Whether a candidate's other values all occur with every one of its blocks."""
    distinct = {dim3("block", block): block for block in blocks.values() if block is not None}
    return len(distinct) < 2 or all(
        "block" in entry.config and _with_block(entry, other)
        for entry in blocks
        for other in distinct.values()
    )
