"""Keeps a kernel whose sizes keep changing from compiling for ever: it gets its plain form."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from ._call import NOWHERE, Call, Meta
from ._lookup import record_for
from ._plans import Memory
from ._premises import Premises
from ._settings import current_settings
from ._spec import KernelSpec
from ._tuning_state import TuningState

MOST_FOLDINGS = 8  # Sets of values that a process folds, besides those that are tuned already.
_MOST_LOOKUPS = 64  # After so many that were not, the others share one key in memory too.


def _values(premises: Iterable[Premises | None]) -> Hashable:
    return tuple([each.values for each in premises if each])


def premises_in_key(spec: KernelSpec, memory: Memory) -> Callable[[Meta, Meta], Hashable]:
    """What gives the last part of a key in memory. None stands for all calls of the plain form."""
    first, *others = spec.candidates
    read = first.folding.premises if first.folding and not others else None

    def in_key(arguments: Meta, converted: Meta) -> Hashable:
        if read:  # 0.5 us sooner.
            premises: Any = (read(arguments | converted if converted else arguments),)
        else:
            premises = spec.premises(Call(arguments, converted, NOWHERE, spec.needs_gpu))
        if memory.unfolded < _MOST_LOOKUPS or _values(premises) in memory.folded:
            return premises
        return None

    return in_key


def spec_for(
    spec: KernelSpec,
    call: Call,
    key: Any,
    memory: Memory,
    state_of: Callable[[KernelSpec], TuningState] | None,
) -> KernelSpec:
    """`spec`, or that of its plain forms. A call that is launched has a `key`, and is counted."""
    settings, values = current_settings(), _values(spec.premises(call))

    def is_stored(form: KernelSpec) -> bool:
        return bool(state_of and record_for(state_of(form)).results)

    if (
        settings._recorder and state_of
    ):  # It compiles no folded form, and a workload has its own budget.
        return spec
    if key and key[-1] is None:
        folds = False
    elif settings.mode == "strict" and state_of:
        folds = is_stored(spec) or not is_stored(spec.unfolded)
    else:
        folds = values in memory.folded or len(memory.folded) < MOST_FOLDINGS or is_stored(spec)
    if key and folds:
        memory.folded.add(values)
    elif key:
        memory.unfolded += 1
    return spec if folds else spec.unfolded
