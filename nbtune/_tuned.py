"""A tuned kernel as its user holds it: the ways to launch it and to ask about it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from . import _pickling
from ._call import Call, Geometry
from ._candidates import Candidate, Entry
from ._config import Config, Space
from ._dispatch import NOWHERE, entry_for, shortcut_for
from ._errors import Refused, TuningError
from ._options import Options
from ._settings import current_settings
from ._signatures import check_names, fit, is_starred, model_of

if TYPE_CHECKING:
    from ._explanation import Explanation
    from ._plans import Plan
    from ._store.records import Result

_MOST_PLANS = 1 << 16  # Past this many keys in memory, all are read from the cache again.


@dataclasses.dataclass(frozen=True)
class Choice:
    """One config that is legal for some arguments. `launch()` runs it on them."""

    candidate: str
    config: Config
    launch: Callable[[], Any] = dataclasses.field(repr=False)


class Tuned:
    """What `autotune` returns. Call it, or launch it with `[grid]` or `forall`."""

    # As a slot, each kernel has its own `__call__`, which saves 0.2 us over forwarding to one.
    __slots__ = ("__call__", "__dict__", "__weakref__", "_last")
    __call__: Callable[..., Any]
    __name__: str
    __qualname__: str
    __signature__: inspect.Signature

    def __init__(self, name: str, options: Options) -> None:
        self.__name__ = self.__qualname__ = name
        self._options = options
        self._homes = _pickling.calling_modules()
        self._candidates: tuple[Candidate, ...] = ()
        self._plans: dict[Any, Plan] = {}
        self._sources: dict[Any, str] = {}  # Where the winners in memory came from, by address.
        self._state: dict[Any, Any] = {}  # What the modes keep about this kernel.
        self._epoch = object()  # Another one, whenever plans are forgotten.
        self._last: Entry | None = None
        self.__call__ = self._without_candidates
        _kernels.add(self)

    def _without_candidates(self, *args: Any, **kwargs: Any) -> None:
        raise TuningError(f"{self.__name__} has no candidates; add one with .candidate(function)")

    def _admit(self, candidates: Sequence[Candidate]) -> None:
        """Take these candidates in place of those so far."""
        model = model_of(candidates)
        signature, names = model.signature, list(model.signature.parameters)
        if not is_starred(signature):  # Else a later candidate may yet give the names.
            check_names(self._options, model, self.__name__)
        constexprs = set().union(*(fit(c, signature, self.__name__) for c in candidates))
        self._candidates, self.__signature__ = tuple(candidates), signature
        self._model, self._takes_stream = model, model.takes_stream
        self._constexprs = tuple(name for name in names if name in constexprs)
        untyped = constexprs | ({"stream"} if model.takes_stream else set())
        self._typed = tuple(name for name in names if name not in untyped)
        self._is_kernel = any(c.target.is_kernel for c in candidates)
        self._needs_gpu = any(c.target.needs_gpu for c in candidates)
        self.__dict__.pop("_checksum", None)
        self._forget()
        self.__call__ = self._first_call

    def _first_call(self, *args: Any, **kwargs: Any) -> Any:
        check_names(self._options, self._model, self.__name__)
        self.__call__ = entry = entry_for(self)
        return entry(*args, **kwargs)

    def _forget(self) -> None:
        self._plans.clear()
        self._sources.clear()
        self._state.clear()
        self._epoch = object()

    def _reject(self, more: tuple[Any, ...], named: dict[str, Any]) -> None:
        given = f"an argument {next(iter(named))!r}" if named else f"{len(more)} too many arguments"
        message = f"{self.__name__}({', '.join(self.__signature__.parameters)}) got {given}"
        chosen = sorted(self._model.tuned_names & {*self._model.target.signature().parameters})
        if chosen and (more or named.keys() & self._model.tuned_names):
            message += f"; leave out {', '.join(chosen)}, which the configs choose"
        raise TypeError(message)

    def _miss(self, key: Any, call: Call) -> Any:
        """A call for which memory has no plan, or none with an entry that can run."""
        try:
            plan = self._plan_for(call)
        except KeyError as error:
            names = dict.fromkeys([*call.arguments, *self._model.tuned_names])
            error.add_note(f"In {self.__name__}, meta has: {', '.join(names)}")
            raise
        except AttributeError as error:
            if isinstance(error.obj, dict) and error.name in error.obj:
                error.add_note(f'meta is a dict: write meta["{error.name}"]')
            raise
        if len(self._plans) >= _MOST_PLANS:
            self._forget()
        if plan.prepare(call) is None:
            raise TuningError(f"no config of {self.__name__} can run this call:\n{self._why(call)}")
        if plan.lasting:
            plan.shorten()
            self._plans[key] = plan
        return plan.launch(key, call)

    def _plan_for(self, call: Call) -> Plan:
        from ._lookup import plan_for

        return plan_for(self, call)

    def _why(self, call: Call) -> str:
        lines = []
        for entry, _ in zip(self._entries(), range(50), strict=False):
            try:
                entry.prepare(call)
            except Refused as error:
                lines.append(f"  {entry.result.label}: {error}")
        return "\n".join(lines)

    def _entries(self) -> Iterator[Entry]:
        return (entry for candidate in self._candidates for entry in candidate.entries())

    def _find(self, result: Result) -> Entry | None:
        return next(filter(None, (c.find(result) for c in self._candidates)), None)

    def _checksummed(self) -> tuple[Any, ...]:
        """What decides the result, apart from the configs."""
        return tuple(
            (c.name, c.target.function, c.target.versions(), tuple(sorted(c.heuristics.items())))
            for c in sorted(self._candidates, key=lambda candidate: candidate.name or "")
        )

    @functools.cached_property
    def _checksum(self) -> str:
        from ._source.checksum import checksum

        return checksum(self, compiled=False)[:32]

    def _call_of(self, args: Any, kwargs: dict[str, Any], at: Geometry = NOWHERE) -> Call:
        if not self._candidates:
            self._without_candidates()
        if "stream" not in self.__signature__.parameters and "stream" in kwargs:
            kwargs = dict(kwargs)
            at = at._replace(stream=kwargs.pop("stream"))
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}{self.__signature__}: {error}") from None
        bound.apply_defaults()
        if self._takes_stream:
            at = at._replace(stream=bound.arguments["stream"])
        return Call.of(bound.arguments, at, self._needs_gpu)

    def __getitem__(self, launch: Any) -> Placed:
        """`kernel[grid]` or `kernel[grid, block, stream, sharedmem]`. None leaves a part open."""
        parts = launch if type(launch) is tuple else (launch,)
        if not 1 <= len(parts) <= 4:
            raise ValueError(
                f"launch {self.__name__} with [grid] or [grid, block, stream, sharedmem], "
                f"not with {len(parts)} values"
            )
        return Placed(self, Geometry(*parts))

    def forall(self, ntasks: Any, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Placed:
        """Launch one thread for each of `ntasks`, in blocks of the config's size."""
        if isinstance(ntasks, tuple | list):
            raise TypeError(
                f"forall needs one count, not {ntasks}; for more dimensions, launch it as "
                f"{self.__name__}[lambda meta: grid](...)"
            )
        if not callable(ntasks) and ntasks < 0:
            raise ValueError(f"forall needs a count of 0 or more, not {ntasks}")
        return Placed(self, Geometry(None, tpb or None, stream, sharedmem or None, ntasks))

    __iter__ = None  # `__getitem__` would make it an endless sequence.

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return (
            self
            if instance is None or self._model.target.is_compiled
            else types.MethodType(self, instance)
        )

    @property
    def configs(self) -> Sequence[Config]:
        """All the configs."""
        if len(self._candidates) == 1 and isinstance(self._candidates[0].configs, Space):
            return self._candidates[0].configs
        return [config for candidate in self._candidates for config in candidate.configs]

    @property
    def best_config(self) -> Config | None:
        """The config that the last call launched, or None before the first."""
        return self._last.config if self._last else None

    @property
    def best_candidate(self) -> str | None:
        """The name of the function that the last call launched, or None before the first."""
        return (self._last.candidate.name or self.__name__) if self._last else None

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Say, without launching, what a call with these arguments would run, and why."""
        return Placed(self, NOWHERE).explain(*args, **kwargs)

    def choices(self, /, *args: Any, **kwargs: Any) -> list[Choice]:
        """The configs that `when` allows for these arguments, each ready to launch. For tests."""
        return Placed(self, NOWHERE).choices(*args, **kwargs)

    def shortcut(self) -> Callable[..., Any]:
        """A faster way to make one kind of call, for a library that keeps a plan for each kind.

        The result takes the kernel's arguments by position. After its first call it no longer
        looks at them: you promise that their types, key and constants stay the same, and that
        `when` and `heuristics` would answer the same. It still follows settings and `clear`.
        """
        return shortcut_for(self)

    def __reduce__(self) -> Any:
        return _pickling.reduce(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__}{getattr(self, '__signature__', '')}>"


class Placed:
    """A tuned kernel with its launch geometry: `kernel[grid]`."""

    __slots__ = ("_at", "_tuned")

    def __init__(self, tuned: Tuned, at: Geometry) -> None:
        if at is not NOWHERE and tuned._candidates and not tuned._is_kernel:
            raise TypeError(
                f"{tuned.__name__} is not a @cuda.jit kernel and takes no grid; "
                f"put @cuda.jit below @autotune, or call it as {tuned.__name__}(...)"
            )
        self._tuned, self._at = tuned, at

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._tuned(*args, nb_at_=self._at, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """As `kernel.explain`, for this geometry."""
        from ._explanation import explain

        return explain(self._tuned, self._tuned._call_of(args, kwargs, self._at))

    def choices(self, /, *args: Any, **kwargs: Any) -> list[Choice]:
        """As `kernel.choices`, for this geometry."""
        tuned = self._tuned
        call = tuned._call_of(args, kwargs, self._at)
        return [
            Choice(e.candidate.name or tuned.__name__, e.config, functools.partial(_force, e, call))
            for e in tuned._entries()
            if e.is_legal(call)
        ]


def _force(entry: Entry, call: Call) -> Any:
    return entry.prepare(call)()


_kernels: weakref.WeakSet[Tuned] = weakref.WeakSet()


def forget_plans() -> None:
    """Make every kernel look its winners up again, after they have changed."""
    for kernel in list(_kernels):
        kernel._forget()


def clear(pattern: str | None = None) -> int:
    """Remove stored results, so that their kernels tune again, and return how many there were.

    `pattern` is a kernel's name, with `*`, `?` and `[]` as in a shell. Without one, every result
    goes, and compiled code too. A damaged cache is repaired either way.
    """
    from ._store.store import Store, forget_unsaved, matches

    if not isinstance(pattern, str | None):
        raise TypeError(f'pattern must be a kernel\'s name, as in clear("saxpy"), not {pattern!r}')
    try:
        return len(Store(current_settings().cache_dir).clear(pattern))
    finally:
        forget_unsaved(pattern)
        for kernel in list(_kernels):
            if pattern is None or matches(kernel.__name__, pattern):
                kernel._forget()
