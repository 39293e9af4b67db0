"""Who runs in a race: a candidate is one function, and an entry is one of its configs."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from . import _numba
from ._automatic import BLOCKS, block_configs, rank_of, with_forms
from ._backends import Compiled, Launch, target_for
from ._backends.base import MAX_REGISTERS, PREMISES
from ._call import (
    NO_PLACEMENT,
    Call,
    Dim3,
    Geometry,
    Meta,
    Placement,
    adopt,
    dim3,
    ordered_launch,
    streams_of,
)
from ._config import Config, Space, constant_key, frozen, is_constexpr
from ._errors import Illegal, Refused
from ._names import KERNEL_OPTIONS, TunedNames
from ._options import Function, Options
from ._pickling import by_name
from ._premises import FOLDED, Folding, Premises
from ._source.naming import find_stored, stored_form
from ._store.records import Result

_DEFAULT_STREAMS = streams_of(None, {})
_P = inspect.Parameter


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
        self.is_unproven = getattr(self.target.python, "_is_unproven", False) is True
        self.conditions = (*conditions, *filter(None, [options.when]))
        self.heuristics = options.heuristics or {}
        whole = self.target.signature()
        self._parameters = whole.parameters
        has_block = options.configs or options.block or "block" in self.heuristics
        is_on_gpu = self.target.is_kernel and not self.target.is_simulated
        self.chooses_block = bool(options.is_bare and is_on_gpu and not has_block)
        self.has_forms = options.fold is not None or bool(options.is_bare)
        folds = self.has_forms and options.fold != () and self.target.can_fold
        self.configs = block_configs() if self.chooses_block else options.configs or (Config(),)
        if self.has_forms:
            self.configs = with_forms(self.configs, [False, True] if folds else [False])
        ours = [FOLDED] * self.has_forms
        ours += ["block"] * bool(options.is_bare and "block" in self._parameters)
        is_open = any(p.kind == _P.VAR_KEYWORD for p in whole.parameters.values())
        is_open &= not _is_numbas(function)  # Its keywords would reach no code of the user's.
        self.names = TunedNames(
            self.title, self.target, self.configs, options, self.conditions, ours, is_open
        )
        self.tuned_names = self.names.all
        passed = [p for p in whole.parameters.values() if p.name not in self.tuned_names]
        self.signature = whole.replace(parameters=passed)
        self.constexprs = tuple(p.name for p in passed if is_constexpr(p.annotation))
        self.takes_stream = not self.target.is_compiled and "stream" in self.signature.parameters
        self.takes_block = "block" in self.signature.parameters  # As an argument of the caller's.
        self.caller: inspect.Signature | None = None  # A set's signature, where it differs.
        self.pointers = self.target.pointers()
        self.folding: Folding | None = None
        if folds:
            left_out = {*self.constexprs, *self.pointers}
            names = [p.name for p in passed if p.name not in left_out]
            self.folding = Folding(options.fold, names, self.target.needs_gpu, bool(self.pointers))
        self._builds: dict[Any, Compiled] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        options = dataclasses.replace(self.options, when=None)  # It is among the conditions.
        return Candidate, (by_name(self.target.function), options, self.name, self.conditions)

    def unfolded(self) -> Candidate:
        """This candidate without its folded forms. The two share their code."""
        if not self.folding:
            return self
        return self._twin(fold=())

    def pinned(self, config: Config) -> Candidate:
        """This candidate with one config. What `fold=` asks for is folded unless it says no."""
        values = self.defaults(config) | dict(config)
        if "block" not in config:
            values.pop("block", None)
        if lacking := [name for name, value in values.items() if value is _P.empty]:
            raise ValueError(f"{config!r} lacks {lacking[0]!r}, which {self.title} needs")
        if self.has_forms:
            values.setdefault(FOLDED, bool(self.options.fold))
        return self._twin(configs=(Config(values),))

    def _twin(self, **changes: Any) -> Candidate:
        options = dataclasses.replace(self.options, when=None, **changes)
        twin = Candidate(self.target.function, options, self.name, self.conditions)
        twin.target = self.target
        return twin

    def entries(self) -> Iterator[Entry]:
        if isinstance(self.configs, Space):
            return (Entry(self, config) for config in self.configs)
        return iter(self._listed.values())

    def entries_for(self, call: Call) -> Iterator[Entry]:
        """The entries that are meant for a call that is launched in this way."""
        return (entry for entry in self.entries() if entry.rank in (None, call.geometry.rank))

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

    def premises(self, call: Call) -> Premises | None:
        """What its folded forms take for granted about a call, which may be a set's."""
        own = call if self.caller is None else self.own_call(call)
        return self.folding.premises(own.operands) if self.folding else None

    def build(self, meta: Meta, call: Call, premises: Premises | None = None) -> Compiled:
        """The compiled code for the values in `meta`. Like Numba, it compiles each kind once."""
        names = (*sorted(self.names.compiled_in), *self.constexprs)
        constants = {name: frozen(meta[name], name) for name in names if name in meta}
        operands = meta | call.converted
        if premises:
            operands[PREMISES] = premises
        if "max_registers" in self.tuned_names:
            operands[MAX_REGISTERS] = meta.get("max_registers")
        passed = [n for n in self.signature.parameters if n not in constants]
        kinds = tuple(adopt(name, operands[name], {})[0] for name in passed)
        key = constant_key(tuple(constants.items())), kinds, self.target.machine(operands)
        if (key, premises) not in self._builds:
            self.names.warn_of_hidden(constants)
            self._builds.setdefault((key, premises), self.target.compile(constants, operands))
        return self._builds[key, premises]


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
        self._chosen = {*KERNEL_OPTIONS} & {*self.values, *candidate.heuristics}
        if not candidate.names.has_grid:
            self._chosen.discard("grid")
        form = self.values.pop(FOLDED, None) if candidate.has_forms else None
        self.folding = candidate.folding if form else None
        # For one of the blocks that nbtune chose: the `forall` that it is for, and the block.
        self.rank = rank_of(config) if candidate.chooses_block else None
        self._block = None
        if candidate.takes_block and "block" in config:
            self._block = self.values.pop("block")
            self._chosen.discard("block")

    @functools.cached_property
    def result(self) -> Result:
        """This entry in a record, before anything is known about it."""
        return Result(stored_form(self.config), self.candidate.name)

    def meta(self, call: Call) -> Meta | None:
        """The arguments and this entry's values by name, or None if `when` rules it out."""
        candidate = self.candidate
        if self.rank is not None and self.rank != call.geometry.rank:
            return None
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
        meta, call = self.bind(call)
        return self.candidate.build(meta, call, self._premises(call))

    def _premises(self, own: Call) -> Premises | None:
        return self.folding.premises(own.operands) if self.folding else None

    def build_key(self, call: Call) -> Hashable:
        """Where `resolve` keeps the code for `call`, if there are no heuristics."""
        return (self, self._premises(self._own(call))) if self.folding else self

    def resolve(
        self, call: Call, builds: dict[Any, Compiled]
    ) -> tuple[Compiled, Meta, Placement, tuple[int, ...]]:
        """The code for `call`, its operands, its placement, and the streams to order it with.

        `builds` remembers compiled code between calls that have the same types and constants.
        """
        meta, call = self.bind(call)
        candidate, target = self.candidate, self.candidate.target
        key: Any = self
        if premises := self._premises(call):
            key = self, premises
        if candidate.heuristics:
            key = self, premises, *[constant_key(meta[name]) for name in candidate.heuristics]
        compiled = builds.get(key)
        if compiled is None:
            compiled = builds[key] = candidate.build(meta, call, premises)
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
            block = meta["block"] if "block" in self._chosen else self._block or options.block
        if callable(block):
            block = block(meta)
        if block is None:
            if tasks is None:
                raise TypeError(
                    f"{name} has no block size: put block= in its configs or on @autotune, "
                    f"or launch it as {name}[grid, block](...)"
                )
            block = BLOCKS[asked.rank or 1][0]
        if not self.candidate.takes_block:
            meta["block"] = block
        threads = (block, 1, 1) if type(block) is int and block >= 0 else dim3("block", block)
        if tasks is not None:
            count = tasks(meta) if callable(tasks) else tasks
            if type(count) is not int and isinstance(count, tuple | list):
                grid = _covering(count, threads)
            else:
                grid = -(-count // (threads[0] * threads[1] * threads[2]))
        elif grid is None:
            grid = meta["grid"] if "grid" in self._chosen else options.grid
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


def _covering(counts: Sequence[int], threads: Dim3) -> tuple[int, ...]:
    """The grid that has a thread for each point."""
    if any(size > 1 for size in threads[len(counts) :]):
        raise Refused(f"a block of {threads} has more dimensions than forall({tuple(counts)})")
    return tuple([-(-count // size) for count, size in zip(counts, threads, strict=False)])


def _is_numbas(function: Any) -> bool:
    """Whether `function` is an object of Numba's own, such as a ufunc or a stencil."""
    while isinstance(function, functools.partial):
        function = function.func
    kind = type(getattr(function, "__self__", function))
    return any(base.__module__.startswith(("numba.", "numba_cuda")) for base in kind.__mro__)


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    function = function.py_func if _numba.is_dispatcher(function) else function
    return getattr(function, "__name__", type(function).__name__)
