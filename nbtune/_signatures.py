"""Fits the candidates of one tuned kernel to one signature, and checks the names in its options."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from ._candidates import STARRED, Candidate
from ._options import Options, advice


def is_starred(signature: inspect.Signature) -> bool:
    return any(p.kind in STARRED for p in signature.parameters.values())


def model_of(candidates: Sequence[Candidate]) -> Candidate:
    """The candidate whose signature callers see: the first whose parameters all have names."""
    return next((c for c in candidates if not is_starred(c.signature)), candidates[0])


def check_names(options: Options, model: Candidate, name: str) -> None:
    """Refuse options that name an argument which the caller does not pass."""
    valid = list(model.signature.parameters)
    for option, argument in options.argument_names():
        if argument in model.tuned_names:
            raise ValueError(
                f"{option} has {argument!r}, which the configs of {name} choose; "
                f"it takes arguments that the caller passes: {', '.join(valid)}"
            )
        if argument not in valid:
            raise ValueError(
                f"{option} has {argument!r}, which is not a parameter of {name}"
                f"{advice(argument, valid)}"
            )


def fit(candidate: Candidate, signature: inspect.Signature, name: str) -> set[str]:
    """Let `candidate` be called with `signature`. Returns the arguments that it compiles in."""
    own, names = list(candidate.signature.parameters), list(signature.parameters)
    given = [n for n in names if n != "stream" or n in own]
    by_name = {*given} <= {*own}
    if not is_starred(signature):
        try:
            _bind(candidate.signature, signature, given, by_name)
        except TypeError as error:
            raise TypeError(
                f"candidate {candidate.name}({', '.join(own)}) cannot take the arguments of "
                f"{name}({', '.join(names)}): {error}"
            ) from None
    candidate.caller = None if {*given} == {*own} else signature
    theirs = dict(zip(own, own if by_name else given, strict=False))
    return {theirs[n] for n in candidate.constexprs if theirs.get(n) in names}


def _bind(
    own: inspect.Signature, signature: inspect.Signature, given: list[str], by_name: bool
) -> None:
    if by_name:
        named = [p for p in own.parameters.values() if p.kind not in STARRED]
        keywords = own.replace(parameters=[p.replace(kind=p.KEYWORD_ONLY) for p in named])
        keywords.bind(**dict.fromkeys(given))
    else:
        theirs = inspect.BoundArguments(signature, dict.fromkeys(given))
        own.bind(*theirs.args, **theirs.kwargs)
