"""`kernels.Plan`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import nbtune
from nbtune.library import hide_from_dynamo

from .._operands import Operation
from . import _state
from ._arguments import Form, Parameters, leaves, mapped, serves, spelled
from ._graph import ON_HOST, Calculator, Graph, Node, ancestors
from ._schedule import Schedule
from ._steps import FusedStep, steps_of

# A launch cannot take these scalars as they are: Numba has no such floats, and a binding could not
# tell one `True` from another.
_PASSED_AS = {"float16": np.float32, "bfloat16": np.float32, "bool": np.uint8}


class Plan:
    """A fused function's kernels, for arguments of certain shapes and dtypes.

    Get one from `function.plan(*args)` or `Plan.from_state`, and call it like the function.
    `print(plan)` shows its steps and the memory traffic that they save.

    Attributes:
        steps: The kernels in the order in which they run. Each has `kind`, `num_ops_fused`,
            `operations`, `source`, `nbytes` and `nbytes_unfused`.
    """

    # Set by the fused function: whether what it read has changed, and why that is not known.
    _has_changed: Callable[[], bool]
    _doubt: str | None = None

    def __init__(self, name: str, signature: inspect.Signature, form: Form, graph: Graph) -> None:
        self._name, self._form, self._graph = name, form, graph
        self._parameters, self._calculate = Parameters(signature), Calculator(graph.nodes)
        returned = [leaf for leaf in leaves(graph.result) if isinstance(leaf, Node)]
        self._results = [node for node in returned if node.kind not in ON_HOST]
        self.steps: tuple[FusedStep, ...] = steps_of(graph.nodes, self._results)
        self._arguments = {n.options["index"]: n for n in graph.nodes if n.kind == "argument"}
        self._scalars = [node for node in graph.nodes if node.kind == "scalar"]
        self._constants = [node for node in graph.nodes if node.kind == "constant"]
        self._captured = tuple(node.options["array"] for node in self._constants)
        self._casts = [_PASSED_AS.get(node.dtype.name) for node in self._scalars]
        self._needs_casts = any(self._casts)
        self._no_outs = (None,) * len(self._results)
        self._is_one_array = type(graph.result) is Node and len(self._results) == 1
        self._call: Callable[..., Any] | None = None

    @hide_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the steps. Takes the function's arguments, and `out=`, `stream=` and `device=`."""
        options, given = self._parameters.options(kwargs), self._parameters.bind(args, kwargs)
        if given.form != self._form:
            self._check_form(given.form)
        scalars = self._calculate(given.numbers)
        if isinstance(scalars, Node):
            names = [node.name for node in ancestors([scalars]) if node.kind == "number"]
            raise ValueError(
                f"the plan of {self._name} depends on the value of {' and '.join(names)}, which "
                f"was different when it was traced; make a plan for these arguments"
            )
        return self._run(tuple(given.arrays), tuple(given.arrays.values()), scalars, *options)

    def _check_form(self, form: Form) -> None:
        for name, ours, theirs in zip(self._parameters.names, self._form, form, strict=True):
            if not serves(ours, theirs):
                raise ValueError(
                    f"the plan of {self._name} is for {name}: {spelled(ours)}, not "
                    f"{spelled(theirs)}; make a plan for these arguments"
                )

    def _run(
        self,
        names: tuple[str, ...],
        given: tuple[Any, ...],
        scalars: dict[Node, Any],
        out: Any,
        stream: Any,
        device: Any,
    ) -> Any:
        values = tuple(map(scalars.__getitem__, self._scalars)) if self._scalars else ()
        outs = self._no_outs if out is None else self._outs(out)
        arrays = self._launch(names, given, values, outs, stream=stream, device=device)
        if self._is_one_array:
            return arrays[0]
        remaining = iter(arrays)

        def value(leaf: Any) -> Any:
            if not isinstance(leaf, Node):
                return leaf
            return scalars[leaf] if leaf.kind in ON_HOST else next(remaining)

        return mapped(self._graph.result, value)

    @nbtune.replayable
    def _launch(
        self,
        names: tuple[str, ...],
        arrays: tuple[Any, ...],
        scalars: tuple[Any, ...],
        outs: tuple[Any, ...],
        stream: Any = None,
        device: Any = None,
    ) -> Sequence[Any]:
        """Saved workloads name this method, and call it with these arguments."""
        if not outs:
            return ()
        call = self._call or self._operation(names)
        if self._needs_casts:
            pairs = zip(self._casts, scalars, strict=True)
            scalars = tuple([cast(scalar) if cast else scalar for cast, scalar in pairs])
        if len(outs) > 1:
            return call((), outs, stream, device, arrays + self._captured + scalars)
        return (call((), outs[0], stream, device, arrays + self._captured + scalars),)

    def _operation(self, names: tuple[str, ...]) -> Callable[..., Any]:
        given = [*map(self._arguments.get, range(len(names))), *self._constants, *self._scalars]
        bind = partial(Schedule, [step._kernel for step in self.steps], given, self._results)
        captured = [f"captured array {number}" for number in range(len(self._captured))]
        self._call = Operation(bind, [*names, *captured], len(self._results)).call
        return self._call

    def _outs(self, out: Any) -> tuple[Any, ...]:
        outs, count = out if isinstance(out, tuple) else (out,), len(self._results)
        if len(outs) != count:
            raise ValueError(
                f"{self._name} returns {_counted(count, 'array')}, so out must hold as many, "
                f"not {len(outs)}"
            )
        return outs

    @property
    def source(self) -> str:
        """The generated code of every step."""
        return "\n\n".join(step.source for step in self.steps)

    def __repr__(self) -> str:
        pairs = zip(self._parameters.names, self._form, strict=True)
        return f"<Plan {self._name}({', '.join(f'{n}: {spelled(form)}' for n, form in pairs)})>"

    def __str__(self) -> str:
        lines = [repr(self)[1:-1]]
        for number, step in enumerate(self.steps, 1):
            operations = ", ".join(step.operations)
            lines.append(f"  {number}. {step.kind} -> {step._outputs}: {operations}")
        fused = sum(step.nbytes for step in self.steps)
        unfused = sum(step.nbytes_unfused for step in self.steps)
        count = sum(step.num_ops_fused for step in self.steps)
        lines.append(
            f"{_counted(count, 'operation')} in {_counted(len(self.steps), 'kernel')}. "
            f"Memory traffic: {_size(fused)}, against {_size(unfused)} unfused "
            f"({1 - fused / unfused if unfused else 0:.0%} saved)"
        )
        if self._doubt:
            lines.append(f"Traced again at every call, because the function {self._doubt}.")
        return "\n".join(lines)

    def to_state(self) -> dict[str, Any]:
        """The plan as data for `json.dump`, with a copy of any array that the function captured."""
        return _state.dump(self._name, self._parameters.signature, self._form, self._graph)

    @classmethod
    def from_state(cls, state: Any) -> Plan:
        """The plan that `to_state` described. It needs neither the function nor its process.

        Raises:
            ValueError: The state is damaged, or of another version.
        """
        return _state.load(state, cls)

    def __nbtune_split__(self) -> tuple[dict[str, Any], list[Any]]:
        """For a workload: the state without any array's values, and those arrays."""
        arrays: list[Any] = []
        signature = self._parameters.signature
        return _state.dump(self._name, signature, self._form, self._graph, arrays), arrays

    @classmethod
    def __nbtune_join__(cls, state: Any, arrays: Sequence[Any]) -> Plan:
        return _state.load(state, cls, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan.from_state, (self.to_state(),)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} GB"
