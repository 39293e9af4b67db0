"""A tuned kernel as its user holds it: the ways to launch it and to ask about it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from . import _pickling
from ._backends import binding
from ._blocks import BlockChoice
from ._call import NOWHERE, Call, Geometry, dim3
from ._candidates import Candidate, Entry
from ._config import Config, Space, constant_key
from ._dispatch import entry_for
from ._dynamo import hide_from_dynamo
from ._errors import Refused, TuningError, is_declining
from ._explanation import Explanation, explain
from ._fallback import spec_for
from ._gpu import common_device, current_device, has_several_devices, on_device
from ._inspection import Inspectable, Specialization
from ._lookup import check_block, first_valid, only_plan, raced_plan, stored_plan
from ._options import Options
from ._plans import UNABLE, LaunchPlan, Memory
from ._race import ahead
from ._race.vetting import vet
from ._settings import current_settings, token
from ._source.checksum import KernelChecksum, Versions
from ._spec import KernelSpec, check_names
from ._store.records import Result
from ._store.store import Store, forget_unsaved, matches
from ._tuning_state import TuningState, log

_geometry, _OPEN = tuple.__new__, tuple(NOWHERE)  # 0.15 us less than calling `Geometry`.
_MOST_PLANS = 1 << 16  # Past this many keys in memory, all are read from the cache again.


@dataclasses.dataclass(frozen=True)
class Choice:
    """One config that is legal for some arguments. `launch()` runs it on them."""

    candidate: str
    config: Config
    launch: Callable[[], Any] = dataclasses.field(repr=False)


class Tuned(Inspectable):
    """What `autotune` returns. Call it, or launch it with `[grid]` or `forall`."""

    # As a slot, each kernel has its own `__call__`, which saves 0.2 us over forwarding to one.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]
    __name__: str
    __qualname__: str
    __signature__: inspect.Signature

    _races = True  # Else it has one config, and needs neither a checksum nor the cache.

    def __init__(self, name: str, options: Options) -> None:
        self.__name__ = self.__qualname__ = name
        self._options, self._memory = options, Memory()
        self._homes = _pickling.calling_modules()
        self._candidates: tuple[Candidate, ...] = ()
        self.__call__ = self._first_call
        _kernels.add(self)

    def _launch(self, key: Hashable, call: Call) -> Any:
        """One call's whole way. `entry_for` has made its key, and takes a short cut if it can."""
        memory = self._memory
        if (device := self._other_device(call)) is not None:
            with on_device(device):
                return self._launch((key, device), call)
        plan = memory.plans.get(key)  # Memory,
        if plan is None and ahead.is_rehearsing():
            state = self._tuning_state(call) if self._races else None
            return ahead.rehearse_call(self._spec, call, state, stored_plan)
        while plan is None or (result := plan.launch(call, memory)) is UNABLE:
            with binding.suspended(), self._hinting(call):
                spec = self._spec_for(call, key)
                if not (state := self._tuning_state(call, spec) if self._races else None):
                    plan = self._only_plan(spec, call)
                elif recorder := state.settings._recorder:
                    plan = recorder.plan_for(self, state, first_valid(state), memory)
                else:
                    check_block(state, memory)
                    plan = stored_plan(state) or raced_plan(state, memory)  # disk, and the race.
            self._remember(key, call, plan, state)
        return result

    def _spec_for(self, call: Call, key: Any = None) -> KernelSpec:
        """Its spec, without the folded forms if the call's sizes are one set too many."""
        if not self._spec.folds:
            return self._spec
        state_of = functools.partial(self._tuning_state, call) if self._races else None
        return spec_for(self._spec, call, key, self._memory, state_of)

    def _only_plan(self, spec: KernelSpec, call: Call) -> LaunchPlan:
        return only_plan(spec)

    def _remember(
        self, key: Hashable, call: Call, plan: LaunchPlan, state: TuningState | None
    ) -> None:
        memory, plan.vet = self._memory, self._vet
        if (prepared := plan.prepare(call)) is None:
            raise TuningError(f"no config of {self.__name__} can run this call:\n{self._why(call)}")
        if len(memory.plans) >= _MOST_PLANS:
            memory.forget()
        if state:
            label, about = (
                plan.first.result.label,
                {"address": state.address, "source": plan.source},
            )
            log.debug("%s: %s, from %s", state.title, label, plan.source, extra=about)
        if plan.lasting:
            plan.launched, plan.code = prepared[0], prepared[0].build(call)
            plan.shorten(self._spec, call)
            if self._spec.chooses_block:
                at = call.geometry
                memory.geometry = Geometry(1, at.block, tasks=(1,) * at.rank or None)
            memory.plans[key] = plan
            if state and not state.settings._recorder:
                memory.sources[state.settings.cache_dir, state.address.text] = plan.source

    def _vet(self, entry: Entry, call: Call) -> list[Result]:
        """The failure that keeps an unproven entry from running in this process, if any."""
        return vet(self._tuning_state(call), [entry])

    def _other_device(self, call: Call) -> int | None:
        """The GPU that the arguments are on, unless that is the current one."""
        if not call.on_gpu or not has_several_devices():
            return None
        devices = list(call.devices())
        if not self._spec.is_kernel and len({device for _, device in devices}) > 1:
            return None  # A launcher may well use several.
        device = common_device(devices)
        return None if device == current_device() else device

    def _on_device(self, call: Call) -> contextlib.AbstractContextManager[object]:
        device = self._other_device(call)
        return contextlib.nullcontext() if device is None else on_device(device)

    @contextlib.contextmanager
    def _hinting(self, call: Call) -> Iterator[None]:
        """Add a hint to the usual slips in a function of `meta`."""
        try:
            yield
        except KeyError as error:
            names = dict.fromkeys([*call.arguments, *self._spec.model.tuned_names])
            error.add_note(f"In {self.__name__}, meta has: {', '.join(names)}")
            raise
        except AttributeError as error:
            if isinstance(error.obj, dict) and error.name in error.obj:
                error.add_note(f'meta is a dict: write meta["{error.name}"]')
            raise

    def _why(self, call: Call) -> str:
        lines = []
        for entry, _ in zip(self._spec.entries(), range(50), strict=False):
            try:
                entry.prepare(call)
            except Refused as error:
                lines.append(f"  {entry.result.label}: {error}")
        return "\n".join(lines)

    def _admit(self, candidates: Sequence[Candidate]) -> None:
        """Take these candidates in place of those so far."""
        self._spec = KernelSpec.of(self.__name__, self.__module__ or "", self._options, candidates)
        self._candidates, self.__signature__ = self._spec.candidates, self._spec.signature
        self.__dict__.pop("_checksum", None)
        self._pinned: dict[Hashable, Tuned] = {}
        self._memory.forget()
        self.__call__ = self._first_call

    def _ready_spec(self) -> KernelSpec:
        if not self._candidates:
            raise TuningError(
                f"{self.__name__} has no candidates; add one with .candidate(function)"
            )
        check_names(self._options, self._spec.model, self.__name__)
        return self._spec

    @hide_from_dynamo
    def _first_call(self, *args: Any, **kwargs: Any) -> Any:
        self.__call__ = entry = entry_for(self._ready_spec(), self._memory, self._launch)
        return entry(*args, **kwargs)

    def _checksummed(self) -> tuple[Any, ...]:
        """What decides the result, apart from the configs."""
        return tuple(
            (
                c.name,
                c.target.function,
                Versions(c.target.versions()),
                tuple(sorted(c.heuristics.items())),
            )
            for c in sorted(self._candidates, key=lambda candidate: candidate.name or "")
        )

    @functools.cached_property
    def _checksum(self) -> str:
        return KernelChecksum.of(self)

    def _tuning_state(self, call: Call, spec: KernelSpec | None = None) -> TuningState:
        spec = spec or self._spec_for(call)
        return TuningState(spec, self._checksum, spec.with_arrays_for_pointers(call))

    def _describe(self) -> tuple[KernelSpec, str]:
        """Its spec and checksum, which are all that a workload needs of it."""
        return self._ready_spec(), self._checksum

    @hide_from_dynamo
    def __getitem__(self, launch: Any) -> Placed:
        """`kernel[grid]` or `kernel[grid, block, stream, sharedmem]`. None leaves a part open."""
        parts = launch if type(launch) is tuple else (launch,)
        if not 1 <= len(parts) <= 4:
            raise ValueError(
                f"launch {self.__name__} with [grid] or [grid, block, stream, sharedmem], "
                f"not with {len(parts)} values"
            )
        return Placed(self, _geometry(Geometry, parts + _OPEN[len(parts) :]))

    @hide_from_dynamo
    def forall(self, ntasks: Any, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Placed:
        """Launch one thread for each of `ntasks`, in blocks of the config's size.

        `ntasks` is a count, or up to three in the order of `cuda.grid`: `(width, height)`.
        """
        if isinstance(ntasks, tuple | list):
            ntasks = dim3("forall's count", ntasks)[: len(ntasks)]
            ntasks = ntasks if len(ntasks) > 1 else ntasks[0]
        elif not callable(ntasks) and ntasks < 0:
            raise ValueError(f"forall needs a count of 0 or more, not {ntasks}")
        parts = None, tpb or None, stream, sharedmem or None, ntasks
        return Placed(self, _geometry(Geometry, parts))

    __iter__ = None  # `__getitem__` would make it an endless sequence.

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return (
            self
            if instance is None or self._spec.model.target.is_compiled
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
        return last.config if (last := self._memory.last) else None

    @property
    def best_candidate(self) -> str | None:
        """The name of the function that the last call launched, or None before the first."""
        return (last.candidate.name or self.__name__) if (last := self._memory.last) else None

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Say, without launching, what a call with these arguments would run, and why."""
        return Placed(self, NOWHERE).explain(*args, **kwargs)

    def choices(self, /, *args: Any, **kwargs: Any) -> list[Choice]:
        """The configs that `when` allows for these arguments, each ready to launch. For tests."""
        return Placed(self, NOWHERE).choices(*args, **kwargs)

    @hide_from_dynamo
    def with_config(self, config: Mapping[str, Any]) -> Tuned:
        """This kernel with one config, which need not be among its own, and no race."""
        spec, config = self._ready_spec(), Config(config)
        key = constant_key(tuple(sorted(config.items())))
        if key not in self._pinned:
            pinned = _Pinned(self.__name__, self._options, spec.pinned(config))
            for name in vars(self).keys() & {"__doc__", "__wrapped__"}:
                setattr(pinned, name, vars(self)[name])
            self._pinned[key] = pinned
        return self._pinned[key]

    def specialize(self, /, *args: Any) -> Specialization:
        """As in Numba. It tells of the winner for these arguments, or else of the first config."""
        call = Placed(self, NOWHERE)._asked_about(args, {})
        with self._on_device(call):
            state = self._tuning_state(call)
            plan = stored_plan(state) if self._races else None
            prepared = plan.prepare(call) if plan else None
            entry = prepared[0] if prepared else first_valid(state)[-1]
            return Specialization(self, entry.candidate, entry.build(call))

    def shortcut(self) -> Callable[..., Any]:
        """A faster way to make one kind of call, for a library that keeps a plan for each kind.

        The result takes the kernel's arguments by position. After its first call it no longer
        looks at them: you promise that their types, key and constants stay the same, and that
        `when` and `heuristics` would answer the same. It still follows settings and `clear`.
        """
        memory = self._memory
        known: tuple[Any, ...] = (None,) * 4

        def launch(*args: Any) -> Any:
            nonlocal known
            state, epoch, plan, pick = known
            if epoch != memory.epoch or state != token():
                result = self(*args)
                known = token(), memory.epoch, *self._direct_plan(args)
                return result
            if plan and not binding.under_way:
                memory.last = plan.first
                try:
                    return plan.direct(*pick(args))
                except TuningError as error:
                    if not is_declining(error):
                        raise
            return self(*args)

        return hide_from_dynamo(launch)

    def _direct_plan(self, args: tuple[Any, ...]) -> tuple[LaunchPlan | None, Any]:
        """The plan whose `direct` makes a call that was just made, and what picks its arguments."""
        spec, call = self._spec, self._spec.call_of(args, {})
        settings, names = current_settings(), list(spec.signature.parameters)
        is_watched = settings._recorder or settings.mode == "online"
        if call.converted or call.on_gpu or is_watched or len(args) != len(names):
            return None, None
        if spec.folds:  # The caller has made no promise about sizes and overlap.
            return None, None
        known = stored_plan(self._tuning_state(call)) if self._races else None
        entries = known.entries if known else () if self._races else list(spec.entries())
        kept = [i for i, name in enumerate(names) if name not in spec.constexprs]
        pick = operator.itemgetter(*kept) if len(kept) > 1 else lambda a: [a[i] for i in kept]
        for plan in (LaunchPlan([entry], "a shortcut") for entry in entries):
            if plan.prepare(call):
                plan.shorten(spec, call)
                return plan if plan.direct else None, pick
        return None, None

    def __reduce__(self) -> Any:
        return _pickling.reduce(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__}{getattr(self, '__signature__', '')}>"


class _Pinned(Tuned):
    """What `with_config` returns."""

    _races = False

    def __init__(self, name: str, options: Options, candidates: Sequence[Candidate]) -> None:
        super().__init__(name, options)
        self._admit(candidates)

    def _only_plan(self, spec: KernelSpec, call: Call) -> LaunchPlan:
        if BlockChoice(spec.name, spec.candidates, call).warning:
            raise ValueError(
                f"{spec.name} was launched with a grid or a block that is not that of "
                f"{self.configs[0]}; give each in the launch or in the config, and not in both"
            )
        return super()._only_plan(spec, call)

    def _recipe(self) -> tuple[Any, ...]:
        return type(self), (self.__name__, self._options, self._candidates)


class Placed:
    """A tuned kernel with its launch geometry: `kernel[grid]`."""

    __slots__ = ("_at", "_tuned")

    def __init__(self, tuned: Tuned, at: Geometry) -> None:
        if at is not NOWHERE and tuned._candidates and not tuned._spec.is_kernel:
            raise TypeError(
                f"{tuned.__name__} is not a @cuda.jit kernel and takes no grid; "
                f"put @cuda.jit below @autotune, or call it as {tuned.__name__}(...)"
            )
        self._tuned, self._at = tuned, at

    @hide_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._tuned.__call__(*args, nb_at_=self._at, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """As `kernel.explain`, for this geometry."""
        tuned, call = self._tuned, self._asked_about(args, kwargs)
        with tuned._on_device(call):
            state = tuned._tuning_state(call)
            only = None if tuned._races else tuned._only_plan(state.spec, call)
            return explain(state, tuned._memory, only)

    def _asked_about(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        """A call that will not be launched, and so need not have a geometry."""
        tuned = self._tuned
        spec = tuned._ready_spec()
        call = spec.call_of(
            args, kwargs, tuned._memory.geometry if self._at is NOWHERE else self._at
        )
        has_grid = any(c.options.grid or c.names.has_grid for c in spec.candidates)
        if spec.is_kernel and not has_grid and call.geometry.grid is call.geometry.tasks is None:
            call.geometry = call.geometry._replace(tasks=1)  # No key holds the grid.
        return call

    def choices(self, /, *args: Any, **kwargs: Any) -> list[Choice]:
        """As `kernel.choices`, for this geometry."""
        tuned = self._tuned
        call = tuned._ready_spec().call_of(args, kwargs, self._at)

        def force(entry: Entry) -> Any:
            with tuned._on_device(call):
                if entry.candidate.is_unproven and (failures := tuned._vet(entry, call)):
                    raise Refused(failures[0].error)
                return entry.prepare(call)()

        with tuned._on_device(call):
            suits = BlockChoice(tuned.__name__, tuned._candidates, call).suits
            legal = [e for e in tuned._spec.entries() if suits(e) and e.is_legal(call)]
        return [
            Choice(e.candidate.name or tuned.__name__, e.config, functools.partial(force, e))
            for e in legal
        ]


_kernels: weakref.WeakSet[Tuned] = weakref.WeakSet()


def forget_plans() -> None:
    """Make every kernel look its winners up again, after they have changed."""
    for kernel in list(_kernels):
        kernel._memory.forget()


def clear(pattern: str | None = None) -> int:
    """Remove stored results, so that their kernels tune again, and return how many there were.

    `pattern` is a kernel's name, with `*`, `?` and `[]` as in a shell. Without one, every result
    goes, and compiled code too. A damaged cache is repaired either way.
    """
    if not isinstance(pattern, str | None):
        raise TypeError(f'pattern must be a kernel\'s name, as in clear("saxpy"), not {pattern!r}')
    try:
        return len(Store(current_settings().cache_dir).clear(pattern))
    finally:
        forget_unsaved(pattern)
        for kernel in list(_kernels):
            if pattern is None or matches(kernel.__name__, pattern):
                kernel._memory.forget()
