"""The unchanging description of a tuned kernel, which is all that the layers below it see."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from ._backends.pointers import as_array
from ._call import NOWHERE, Call, Geometry
from ._candidates import Candidate, Entry
from ._config import Config
from ._names import STARRED
from ._options import Options, advice
from ._premises import Premises
from ._source.checksum import checksum
from ._store.records import Result


@dataclasses.dataclass(frozen=True, eq=False)
class KernelSpec:
    """A tuned kernel's options and candidates, fitted to one signature."""

    name: str
    module: str
    options: Options
    candidates: tuple[Candidate, ...]
    model: Candidate  # The one whose signature callers see.
    constexprs: tuple[str, ...]  # The arguments that are compiled in.
    typed: tuple[str, ...]  # Those whose types count towards the key.

    @classmethod
    def of(
        cls, name: str, module: str, options: Options, candidates: Sequence[Candidate]
    ) -> KernelSpec:
        model = next((c for c in candidates if not _is_starred(c.signature)), candidates[0])
        signature, names = model.signature, model.signature.parameters
        if not _is_starred(signature):  # Else a later candidate may yet give the names.
            check_names(options, model, name)
        compiled_in = set().union(*(_fit(c, signature, name) for c in candidates))
        untyped = compiled_in | ({"stream"} if model.takes_stream else set())
        constexprs = tuple(each for each in names if each in compiled_in)
        typed = tuple(each for each in names if each not in untyped)
        return cls(name, module, options, tuple(candidates), model, constexprs, typed)

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelSpec.of, (self.name, self.module, self.options, self.candidates)

    @property
    def signature(self) -> inspect.Signature:
        return self.model.signature

    @property
    def takes_stream(self) -> bool:
        """Whether it is a launcher with a parameter `stream`."""
        return self.model.takes_stream

    @functools.cached_property
    def is_kernel(self) -> bool:
        return any(candidate.target.is_kernel for candidate in self.candidates)

    @functools.cached_property
    def needs_gpu(self) -> bool:
        return any(candidate.target.needs_gpu for candidate in self.candidates)

    @functools.cached_property
    def options_digest(self) -> str:
        """Of the options that can make a config fail."""
        options = self.options
        parts: list[Any] = [options.reference, options.rtol, options.atol, options.inputs]
        parts += [options.outputs, options.check is False]
        for candidate in self.candidates:
            own = candidate.options
            parts += [own.grid, own.block, own.sharedmem, *candidate.conditions]
            parts += (own.prune_configs_by or {}).values()
        return checksum(tuple(parts), compiled=False)[:16]

    def implied_key(self, call: Call) -> dict[str, object]:
        """What a call's key holds besides `key=` and the constexprs."""
        at, key = call.geometry, dict[str, object]()
        for premises in filter(None, self.premises(call)):
            key |= {f"fold({name})": value for name, value in premises.key()}
        if at.fixed_block:
            key["[block]"] = at.fixed_block
        if self.chooses_block and at.rank:
            key["forall"] = f"{at.rank}d"
        return key

    @functools.cached_property
    def chooses_block(self) -> bool:
        return any(candidate.chooses_block for candidate in self.candidates)

    @functools.cached_property
    def folds(self) -> bool:
        return any(candidate.folding for candidate in self.candidates)

    @functools.cached_property
    def unfolded(self) -> KernelSpec:
        """The same kernel with only its plain forms."""
        candidates = [candidate.unfolded() for candidate in self.candidates]
        return KernelSpec.of(self.name, self.module, self.options, candidates)

    def pinned(self, config: Config) -> list[Candidate]:
        """The candidates with only this config. Of several, those count that list it."""
        candidates = list(self.candidates)
        if len(candidates) > 1:
            candidates = [c for c in candidates if c.find(Entry(c, config).result)]
        if not candidates:
            raise ValueError(f"no candidate of {self.name} has {config!r}; see its .configs")
        return [candidate.pinned(config) for candidate in candidates]

    def premises(self, call: Call) -> tuple[Premises | None, ...]:
        """For each candidate, what its folded forms take for granted about a call."""
        return tuple([c.premises(call) for c in self.candidates]) if self.folds else ()

    def with_arrays_for_pointers(self, call: Call) -> Call:
        """The call as a race needs it, which must know what memory to protect."""
        pointers = (pair for c in self.candidates for pair in c.pointers.items())
        arrays = {n: as_array(call.arguments[n], t) for n, t in pointers if n in call.arguments}
        return call.replacing(arrays) if arrays else call

    def entries(self) -> Iterator[Entry]:
        return (entry for candidate in self.candidates for entry in candidate.entries())

    def find(self, result: Result) -> Entry | None:
        """The entry that a stored result is about, if it still exists."""
        return next(filter(None, (c.find(result) for c in self.candidates)), None)

    def call_of(self, args: Sequence[Any], kwargs: dict[str, Any], at: Geometry = NOWHERE) -> Call:
        if "stream" not in self.signature.parameters and "stream" in kwargs:
            kwargs = dict(kwargs)
            at = at._replace(stream=kwargs.pop("stream"))
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}{self.signature}: {error}") from None
        bound.apply_defaults()
        if self.takes_stream:
            at = at._replace(stream=bound.arguments["stream"])
        return Call.of(bound.arguments, at, self.needs_gpu)


def _is_starred(signature: inspect.Signature) -> bool:
    return any(p.kind in STARRED for p in signature.parameters.values())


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


def _fit(candidate: Candidate, signature: inspect.Signature, name: str) -> set[str]:
    """Let `candidate` be called with `signature`. Returns the arguments that it compiles in."""
    own, names = list(candidate.signature.parameters), list(signature.parameters)
    given = [n for n in names if n != "stream" or n in own]
    by_name = {*given} <= {*own}
    if not _is_starred(signature):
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
