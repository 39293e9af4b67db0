"""Who runs in a race: a candidate is one function, and an entry is one of its configs."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ._backends import Compiled, Launch, target_for
from ._backends.base import MAX_REGISTERS
from ._call import (
    NO_PLACEMENT,
    Call,
    Geometry,
    Meta,
    Placement,
    adopt,
    dim3,
    ordered_launch,
    streams_of,
)
from ._config import LAUNCH_OPTIONS, Config, Space, constant_key, frozen, is_constexpr
from ._errors import Illegal, Refused
from ._options import Function, Options, advice
from ._pickling import by_name
from ._source.naming import find_stored, stored_form
from ._store.records import Result

FORALL_BLOCK = 256
_DEFAULT_STREAMS = streams_of(None, {})
_P = inspect.Parameter
STARRED = (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)


class Candidate:
    """A user's function with its configs. `signature` is what its caller passes."""

    def __init__(
        self,
        function: Any,
        options: Options,
        name: str | None = None,
        conditions: Sequence[Function] = (),
    ) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(
                f"expected a @cuda.jit kernel, an @njit function or a Python function, "
                f"not {function!r}"
            )
        self.target, self.options, self.name = target_for(function), options, name
        self.title = name_of(function)
        self.configs = options.configs or (Config(),)
        self.conditions = (*conditions, *filter(None, [options.when]))
        self.heuristics = options.heuristics or {}
        whole = self.target.signature()
        self._parameters = whole.parameters
        self._open = any(p.kind == _P.VAR_KEYWORD for p in whole.parameters.values())
        self._open &= not _is_numbas(function)  # Its keywords would reach no code of the user's.
        self.tuned_names = self._checked_names()
        passed = [p for p in whole.parameters.values() if p.name not in self.tuned_names]
        self.signature = whole.replace(parameters=passed)
        self.constexprs = tuple(p.name for p in passed if is_constexpr(p.annotation))
        self.takes_stream = not self.target.is_compiled and "stream" in self.signature.parameters
        self.takes_block = "block" in self.signature.parameters  # As an argument of the caller's.
        self.caller: inspect.Signature | None = None  # A set's signature, where it differs.
        self._builds: dict[Any, Compiled] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        options = dataclasses.replace(self.options, when=None)  # It is among the conditions.
        return Candidate, (by_name(self.target.function), options, self.name, self.conditions)

    def _checked_names(self) -> frozenset[str]:
        """The parameters that configs and heuristics fill."""
        is_space = isinstance(self.configs, Space)
        groups: Any = [self.configs.axes] if isinstance(self.configs, Space) else self.configs
        names = dict.fromkeys(name for group in groups for name in group)
        valid = [name for name, p in self._parameters.items() if p.kind not in STARRED]
        for name in (*names, *self.heuristics):
            source = "heuristics" if name in self.heuristics else "a config"
            if name in self.heuristics and name in names:
                raise ValueError(f"{name!r} is set by both a config and heuristics; keep one")
            if name in valid or self._open or (name in LAUNCH_OPTIONS and self.target.is_kernel):
                continue
            if name in LAUNCH_OPTIONS:
                raise ValueError(
                    f"{source} has {name!r}, a launch option, but {self.title} is not a @cuda.jit "
                    f"kernel. Put @cuda.jit below @autotune, or give it a parameter {name!r}"
                )
            problem = f"{source} has {name!r}, which is not a parameter of {self.title}"
            hint = advice(name, valid + list(LAUNCH_OPTIONS) * self.target.is_kernel)
            if name in getattr(getattr(self.target.function, "__code__", None), "co_names", ()):
                hint += f". It reads {name} as a global; add {name} to its parameters"
            raise ValueError(problem + hint)
        required = [n for n in names if n in valid and self._parameters[n].default is _P.empty]
        for config in () if is_space else self.configs:
            for name in required:
                if name not in config:
                    raise ValueError(
                        f"{config!r} lacks {name!r}, which other configs of {self.title} have; "
                        f"add it, or give the parameter a default"
                    )
        return frozenset((*names, *self.heuristics))

    def entries(self) -> Iterator[Entry]:
        if isinstance(self.configs, Space):
            return (Entry(self, config) for config in self.configs)
        return iter(self._listed.values())

    def entries_for(self, call: Call) -> Iterator[Entry]:
        """The entries that are meant for a call that is launched in this way."""
        return self.entries()

    @functools.cached_property
    def _listed(self) -> dict[str, Entry]:
        entries = (Entry(self, config) for config in self.configs)
        return {entry.result.id: entry for entry in entries}

    def find(self, result: Result) -> Entry | None:
        """The entry that a stored result is about, if it still exists."""
        if result.candidate != self.name:
            return None
        if not isinstance(self.configs, Space):
            return self._listed.get(result.id)
        config = find_stored(self.configs, result.config)
        return None if config is None else Entry(self, config)

    def own_call(self, call: Call) -> Call:
        """A set's call, with this candidate's names for the arguments as well as the set's."""
        assert self.caller is not None
        own = self.signature.parameters
        given = {k: v for k, v in call.arguments.items() if k != "stream" or k in own}
        if self.takes_stream and call.geometry.stream is not None:
            given["stream"] = call.geometry.stream
        if given.keys() <= own.keys():
            added = {k: given.get(k, p.default) for k, p in own.items() if k not in call.arguments}
        else:
            theirs = inspect.BoundArguments(self.caller, given)
            bound = self.signature.bind(*theirs.args, **theirs.kwargs)
            bound.apply_defaults()
            added = bound.arguments
        return call.aliased(added)

    def pruned(self, entries: list[Entry], call: Call) -> list[Entry]:
        """Those of `entries` that `prune_configs_by` keeps."""
        rules = self.options.prune_configs_by or {}
        if not rules or not entries:
            return entries
        arguments = (call if self.caller is None else self.own_call(call)).arguments
        if early := rules.get("early_config_prune"):
            kept = early([entry.config for entry in entries], dict(arguments))
            if not isinstance(kept, Iterable):
                raise TypeError(f"early_config_prune must return a list of configs, not {kept!r}")
            ids = {Entry(self, Config(config)).result.id for config in kept}
            entries = [entry for entry in entries if entry.result.id in ids]
        if (model := rules.get("perf_model")) and (top_k := rules.get("top_k")):
            count = max(int(len(self.configs) * top_k), 1) if isinstance(top_k, float) else top_k
            if len(entries) > count:
                best = sorted(entries, key=lambda entry: model(**arguments | entry.values))[:count]
                entries = [entry for entry in entries if entry in best]
        return entries

    def defaults(self, config: Config) -> dict[str, Any]:
        """What `meta` holds where `config` is silent."""
        left_out = self.tuned_names - config.keys() - self.heuristics.keys()
        values = {n: self._parameters[n].default for n in left_out if n in self._parameters}
        block = self.options.block
        if (
            self.target.is_kernel
            and block
            and not callable(block)
            and "block" not in self._parameters
        ):
            values["block"] = block
        return values

    def build(self, meta: Meta, call: Call) -> Compiled:
        """The compiled code for the values in `meta`. Like Numba, it compiles each kind once."""
        names = [n for n in (*sorted(self.tuned_names), *self.constexprs) if n in meta]
        constants = {n: frozen(meta[n], n) for n in names if n in self._parameters or self._open}
        operands = meta | call.converted
        if "max_registers" in self.tuned_names:
            operands[MAX_REGISTERS] = meta.get("max_registers")
        passed = [n for n in self.signature.parameters if n not in constants]
        kinds = tuple(adopt(name, operands[name], {})[0] for name in passed)
        key = constant_key(tuple(constants.items())), kinds, self.target.machine(operands)
        if key not in self._builds:
            self._builds.setdefault(key, self.target.compile(constants, operands))
        return self._builds[key]


class _LazyMeta(dict[str, Any]):
    """Computes a heuristic when it is read, so that `when` may guard it or use it."""

    heuristics: Mapping[str, Function]

    def __missing__(self, name: str) -> Any:
        self[name] = self.heuristics[name](self)
        return self[name]


class Entry:
    """One config of one candidate."""

    def __init__(self, candidate: Candidate, config: Config) -> None:
        self.candidate, self.config = candidate, config
        self.values = candidate.defaults(config) | dict(config)
        # The launch options that are in `meta`, and so come before the decorator's.
        self._chosen = {*LAUNCH_OPTIONS} & {*self.values, *candidate.heuristics}

    @functools.cached_property
    def result(self) -> Result:
        """This entry in a record, before anything is known about it."""
        return Result(stored_form(self.config), self.candidate.name)

    def meta(self, call: Call) -> Meta | None:
        """The arguments and this entry's values by name, or None if `when` rules it out."""
        candidate = self.candidate
        meta = call.arguments | self.values
        if call.geometry.block is not None and not callable(call.geometry.block):
            meta = meta | {"block": call.geometry.block} | call.arguments
        if candidate.heuristics:
            meta = _LazyMeta(meta)
            meta.heuristics = candidate.heuristics
        for condition in candidate.conditions:
            if not condition(meta):
                return None
        for name in candidate.heuristics:
            meta[name]
        return meta

    def is_legal(self, call: Call) -> bool:
        return self.meta(self._own(call)) is not None

    def _own(self, call: Call) -> Call:
        return call if self.candidate.caller is None else self.candidate.own_call(call)

    def bind(self, call: Call) -> tuple[Meta, Call]:
        """This entry's `meta` and its view of the call. Raises `Illegal` if `when` says no."""
        if call.declined and self.result.id in call.declined:
            raise Refused(call.declined[self.result.id])
        call = self._own(call)
        if (meta := self.meta(call)) is None:
            raise Illegal("`when` rules it out for these arguments")
        return meta, call

    def build(self, call: Call) -> Compiled:
        return self.candidate.build(*self.bind(call))

    def resolve(
        self, call: Call, builds: dict[Any, Compiled]
    ) -> tuple[Compiled, Meta, Placement, tuple[int, ...]]:
        """The code for `call`, its operands, its placement, and the streams to order it with.

        `builds` remembers compiled code between calls that have the same types and constants.
        """
        meta, call = self.bind(call)
        candidate, target = self.candidate, self.candidate.target
        key: Any = self
        if candidate.heuristics:
            key = self, *[constant_key(meta[name]) for name in candidate.heuristics]
        compiled = builds.get(key)
        if compiled is None:
            compiled = builds[key] = candidate.build(meta, call)
        operands = meta | call.converted if call.converted and target.is_compiled else meta
        if not target.is_kernel:
            return compiled, operands, NO_PLACEMENT, ()
        return compiled, operands, *self.placement(meta, call.converted, call.geometry)

    def prepare(self, call: Call, builds: dict[Any, Compiled] | None = None) -> Launch:
        """The launch for `call`. Raises `Refused` if there is none."""
        compiled, operands, placement, others = self.resolve(call, {} if builds is None else builds)
        launch = compiled.prepare(operands, placement)
        return ordered_launch(launch, placement, others) if others else launch

    def option(self, name: str, meta: Meta) -> Any:
        """The grid, block or shared memory that the config or else the decorator asks for."""
        return meta[name] if name in self._chosen else getattr(self.candidate.options, name)

    def placement(
        self, meta: Meta, converted: Meta, asked: Geometry
    ) -> tuple[Placement, tuple[int, ...]]:
        """Where a kernel is launched, and the streams to order it with. Puts the block in `meta`.

        What the caller wrote comes first, then the config, then the decorator.
        """
        grid, block, stream, sharedmem, tasks = asked
        name, options = self.candidate.title, self.candidate.options
        if block is None:
            block = meta["block"] if "block" in self._chosen else options.block
        if callable(block):
            block = block(meta)
        if block is None:
            if tasks is None:
                raise TypeError(
                    f"{name} has no block size: put block= in its configs or on @autotune, "
                    f"or launch it as {name}[grid, block](...)"
                )
            block = FORALL_BLOCK
        if not self.candidate.takes_block:
            meta["block"] = block
        threads = (block, 1, 1) if type(block) is int and block >= 0 else dim3("block", block)
        if tasks is not None:
            count = tasks(meta) if callable(tasks) else tasks
            grid = -(-count // (threads[0] * threads[1] * threads[2]))
        elif grid is None:
            grid = options.grid
        if callable(grid):
            grid = grid(meta)
        if grid is None:
            raise TypeError(
                f"{name} has no grid: pass grid= to @autotune, or launch it as {name}[grid](...) "
                f"or {name}.forall(n)(...)"
            )
        if sharedmem is None:
            sharedmem = meta["sharedmem"] if "sharedmem" in self._chosen else options.sharedmem
        if callable(sharedmem):
            sharedmem = sharedmem(meta)
        size = operator.index(sharedmem) if sharedmem else 0
        stream, others = streams_of(stream, converted) if stream or converted else _DEFAULT_STREAMS
        return (dim3("grid", grid), threads, size, stream), others


def _is_numbas(function: Any) -> bool:
    """Whether `function` is an object of Numba's own, such as a ufunc or a stencil."""
    while isinstance(function, functools.partial):
        function = function.func
    kind = type(getattr(function, "__self__", function))
    return any(base.__module__.startswith(("numba.", "numba_cuda")) for base in kind.__mro__)


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "py_func", function)
    return getattr(function, "__name__", type(function).__name__)
