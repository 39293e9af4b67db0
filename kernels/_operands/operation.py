"""`Operation`: the one cache between every public function and its `bind`."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Sequence
from operator import is_not
from typing import Any, NamedTuple

import numpy as np

from nbtune.library import (
    Binding,
    DeviceView,
    Layout,
    call_driver,
    choose_stream,
    common_device,
    current_device,
    on_device,
    ordered,
    signature,
    warn,
)

from .._tracing import as_operator
from . import allocators, devices
from .allocators import take
from .bound import Bound, Input, Layouts, Operand, host_workspace, release_host_workspace, temporary
from .copies import copy
from .tensors import needs_pytorch, refuse_tracing
from .views import Array, View, dense, is_readable, order_of, overlaps, overlaps_itself

Bind = Callable[[Layouts, Any], Bound]

_MOST_ENTRIES = 4096
_new = tuple.__new__  # 0.15 us less than calling a named tuple's class.


class _BoundCall:
    """What was bound for one signature. On a GPU, that includes the first input's type."""

    def __init__(self, bound: Bound, first: Array) -> None:
        self.bound, self.device = bound, bound.device or 0
        self.quick: Binding | None = None  # The latest, if it is all that a call on the CPU needs.
        self.is_scalar = not bound.outputs[0].shape
        self.makers: list[Any]
        if bound.device is None:
            self.makers = [*map(allocators.host_maker, bound.outputs)]
        else:
            self.kind = type(first)  # The signature has its address.
            self.allocator = allocators.allocator_of(first)
            self.makers = [*map(self.allocator, bound.outputs)]
            self.export = allocators.exporter_for(first)
            self.pool = allocators.pool().pool_of(bound.device)


class _Request(NamedTuple):
    """One call. `views` are its outs and then its inputs, as arrays that kernels can be given."""

    options: tuple[Any, ...]
    stream: Any
    device: Any
    outs: Sequence[Array]
    first: Array
    views: list[Any]


class Operation:
    """Takes a public function's calls to `bind`, once for each signature.

    A signature is the options' values and the arrays' layouts. For one that is known, a call only
    allocates its result and repeats the launches.

    Args:
        bind: Checks and plans, from the `Layouts` and the options.
        names: Those of the arrays among the inputs, for errors. NumPy scalars may follow them,
            which reach the kernels by value.
        results: How many arrays it gives, or their names. If not one, `out` is a tuple and so is
            the result.
        in_place: Whether an out may overlap an input.
    """

    def __init__(
        self,
        bind: Bind,
        names: Sequence[str],
        results: int | Sequence[str] = 1,
        in_place: bool = True,
    ) -> None:
        if isinstance(results, int):
            results = ["out"] if results == 1 else [f"out[{number}]" for number in range(results)]
        self.bind, self._results, self._in_place = bind, len(results), in_place
        self._names = [*results, *names]
        self._entries: dict[bytes | None, _BoundCall] = {}

    def call(
        self,
        options: tuple[Any, ...],
        out: Array,
        stream: Any,
        device: Any,
        inputs: tuple[Array, ...],
    ) -> Array:
        """The result: `out`, or a new array of the first input's kind."""
        entry = self._entries.get(signature(options, out, stream, device, inputs))
        if entry is not None and (binding := entry.quick):  # NumPy's arrays on the CPU, in 1 us.
            result = entry.makers[0]() if out is None else out
            workspace = host_workspace(nbytes) if (nbytes := binding.workspace_bytes) else None
            if binding.launch(0, workspace, (result,) + inputs):  # noqa: RUF005  It is quicker.
                return result[()] if entry.is_scalar and out is None else result

        is_needed = (out is None or self._results > 1) and needs_pytorch[type(inputs[0])]
        if is_needed and is_needed(inputs):
            if out is None and (result := as_operator()) is not NotImplemented:
                return result
            refuse_tracing()

        outs = (out,) if self._results == 1 else out
        views: list[Any] = [*outs, *inputs]
        on_gpu = on_host = False
        for number, name in enumerate(self._names):
            if (value := views[number]) is not None:
                view = views[number] = take(name, value)
                if number < self._results:
                    allocators.note_writing(name, value)
                if type(view) is DeviceView:
                    on_gpu = True
                else:
                    on_host = True
        if (first := inputs[0]) is None:
            raise TypeError(f"{self._names[self._results]} must be an array, not None")
        request = _new(_Request, (options, stream, device, outs, first, views))
        if not on_host:
            results = self._on_gpu(request)
        elif on_gpu:
            results = self._with_transfers(request)
        elif self._results == 1 and any(map(is_not, views, (out, *inputs))):
            result = self.call(options, views[0], stream, device, tuple(views[1:]))
            return allocators.host_result(first, np.asarray(result)) if out is None else out
        else:
            results = self._from_host(request)
        return results[0] if self._results == 1 else tuple(results)

    def _from_host(self, request: _Request) -> list[Array]:
        if devices.runs_on_cuda(request.device, request.stream):
            try:
                return self._with_transfers(request)
            except Exception:
                if not devices.is_broken():
                    raise
            return self._from_host(request)  # It now warns and takes the CPU, or says why not.
        options, stream, device, outs, first, views = request
        count = self._results
        out = views[0] if count == 1 else tuple(views[:count])
        key = signature(_literal(options), out, *_literal((stream, device)), tuple(views[count:]))
        entry = self._entries.get(key) or self._enter(key, request, None)
        if entry.bound.warning:
            warn(entry.bound.warning, RuntimeWarning)
        for number, make in enumerate(entry.makers):
            if outs[number] is None:
                views[number] = make()
        if not entry.bound.repeat(0, views):
            self._check_apart(views)
            entry.bound.bind(0, views)
            if count == 1 and not entry.bound.warning:
                entry.quick = next(iter(entry.bound.bindings), None)
        pairs = zip(outs, views, strict=False)
        return [allocators.host_result(first, view) if out is None else out for out, view in pairs]

    def _on_gpu(self, request: _Request) -> list[Array]:
        options, stream, device, outs, first, views = request
        layouts, places, producers = views.copy(), views.copy(), []
        for number, view in enumerate(views):
            if type(view) is DeviceView:
                layouts[number], places[number] = view.layout.number, view.ptr
                if view.stream is not None:
                    producers.append(view.stream)
        entry = self._entries.get(signature((options, device), id(type(first)), *layouts))
        if entry is None:
            key = signature(_literal((options, device)), id(type(first)), *layouts)
            entry = self._entries.get(key) or self._enter(key, request, self._device_of(request))
        handle, others = choose_stream(stream, producers)
        bound, results = entry.bound, list(outs)
        if bound.warning:
            warn(bound.warning, RuntimeWarning)
        for number, out in enumerate(outs):
            if out is None:
                results[number], places[number] = entry.makers[number](handle, stream)
        if others or not bound.repeat(handle, places, entry.allocator):
            # A library's allocator reuses memory in the order of its own stream alone.
            allocator = allocators.pool_maker if others else entry.allocator
            with ordered(entry.device, handle, others):
                if not (others and bound.repeat(handle, places)):
                    for number, layout in enumerate(bound.outputs):
                        views[number] = views[number] or DeviceView.at(
                            places[number], layout, results[number]
                        )
                    self._check_apart(views)
                    bound.bind(handle, views, allocator)
        if len(streams := entry.pool.streams) > (handle in streams):
            entry.pool.note_uses(views, handle)
        if entry.export:  # Its library can neither wait for our stream nor keep its inputs for it.
            with on_device(entry.device):
                call_driver("cuStreamSynchronize", handle)
            pairs = zip(outs, results, strict=True)
            return [entry.export(result) if out is None else out for out, result in pairs]
        return results

    def _with_transfers(self, request: _Request) -> list[Array]:
        """On a GPU, with the host's inputs copied there and its results back."""
        options, stream, device, outs, first, views = request
        count, ordinal = self._results, self._device_of(request)
        handle, _ = choose_stream(stream, [v.stream for v in views if type(v) is DeviceView])
        moved, is_from_host = views.copy(), isinstance(views[count], np.ndarray)
        for number, view in enumerate(views):
            if isinstance(view, np.ndarray):
                check_numeric(self._names[number], view.dtype)
                moved[number] = None if number < count else devices.upload(view, ordinal, handle)
        there = [None if view is None else out for out, view in zip(outs, moved, strict=False)]
        stream, kind = handle if stream is None else stream, None if is_from_host else first
        results = self._on_gpu(_Request(options, stream, device, there, kind, moved))
        hosts = [view if isinstance(view, np.ndarray) else None for view in views[:count]]
        if not is_from_host and all(host is None for host in hosts):
            return results
        made = [take("the result", result) for result in results]
        self._check_outs([None if host is None else Layout.of(host) for host in hosts], made)
        self._check_apart(views)
        for number, (out, host) in enumerate(zip(outs, hosts, strict=True)):
            if host is not None:
                np.copyto(host, devices.download(made[number], handle))
                results[number] = out
            elif out is None and is_from_host:
                result = devices.download(made[number], handle)
                results[number] = allocators.host_result(first, result)
        return results

    def _device_of(self, request: _Request) -> int:
        """The GPU that a call runs on."""
        named = [*zip(self._names, request.views, strict=False)]
        named = named[self._results :] + named[: self._results]
        pairs = [(name, view) for name, view in named if type(view) is DeviceView]
        devices.check_device(request.device, pairs[0][0] if pairs else None)
        found = common_device((name, view.layout.device or 0) for name, view in pairs if view.size)
        return current_device() if found is None else found

    def _enter(self, key: bytes | None, request: _Request, device: int | None) -> _BoundCall:
        """Check and bind a signature that is new."""
        for name, view in zip(self._names, request.views, strict=False):
            if view is not None:
                check_numeric(name, view.dtype)
        given: list[Any] = [*map(_described, request.views)]
        outs, inputs = given[: self._results], [*map(_readable, given[self._results :])]
        with contextlib.nullcontext() if device is None else on_device(device):
            bound = self.bind(Layouts(inputs, outs, device), request.options)
            self._check_outs(outs, bound.outputs)
            entry = _BoundCall(bound, request.first)
        if len(self._entries) >= _MOST_ENTRIES:
            self._entries.clear()
        return entry if key is None else self._entries.setdefault(key, entry)

    def _check_outs(self, outs: Sequence[Any], results: Sequence[Layout | View]) -> None:
        for name, out, result in zip(self._names, outs, results, strict=False):
            if out is None:
                continue
            if out.shape != result.shape:
                raise ValueError(
                    f"{name} must have the result's shape {result.shape}, not {out.shape}"
                )
            if result.dtype not in (out.dtype, out.dtype.newbyteorder("=")):
                raise TypeError(
                    f"{name} must have the result's dtype {result.dtype}, not {out.dtype}"
                )
            if out.readonly:
                raise ValueError(f"{name} is read-only; pass a writable array")
            if overlaps_itself(out.shape, out.strides, out.dtype.itemsize):
                raise ValueError(
                    f"{name}'s elements overlap each other, at strides {out.strides}; "
                    "pass an array that is not broadcast or windowed"
                )

    def _check_apart(self, views: Sequence[Operand]) -> None:
        arrays = [(i, view) for i, view in enumerate(views) if isinstance(view, View)]
        outs = [pair for pair in arrays if pair[0] < self._results]
        for (i, out), (j, other) in itertools.product(outs, outs if self._in_place else arrays):
            if i < j and overlaps(out, other):
                advice = "pass separate memory" + ", or leave out= out" * (j >= self._results)
                raise ValueError(f"{self._names[i]} overlaps {self._names[j]}; {advice}")


def check_numeric(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "fiubc" and dtype.name != "bfloat16":
        raise TypeError(f"{name} must be an array of numbers, not of dtype {dtype}")


def _described(operand: Operand) -> Input:
    if isinstance(operand, np.generic):
        return operand.dtype
    return None if operand is None else Layout.of(operand)


def _readable(given: Input) -> Input:
    """An input's layout, or that of a copy if kernels cannot read it."""
    if not isinstance(given, Layout) or is_readable(given):
        return given
    order = order_of(given.shape, given.strides)
    return dense(given.shape, given.dtype.newbyteorder("="), given.device, order)


def _literal(option: Any) -> Any:
    """An option in a form whose whole value `signature` takes in, or else one that it refuses."""
    if type(option) is tuple:
        return tuple(map(_literal, option))
    if type(option) is list:
        return "a list", *map(_literal, option), None
    if isinstance(option, np.generic | np.ndarray):
        is_small = option.size <= 16 and option.dtype.kind in "biuf"
        return ("NumPy's", option.dtype.str, _literal(option.tolist()), None) if is_small else ...
    return option


def to_host(view: View) -> np.ndarray:
    """An array's values on the host, once its library's work on it is done."""
    if isinstance(view, np.ndarray):
        return view
    stream, _ = choose_stream(None, [view.stream])
    packed = temporary(dense(view.shape, view.dtype.newbyteorder("="), view.layout.device), stream)
    copy(view, packed, stream)
    return devices.download(packed, stream)


def release_memory(*, graphs: bool = False) -> None:
    """Give back the memory that the library holds for reuse, and that no array is using.

    That is the pool behind Numba's device arrays, and this thread's workspace on the host.

    Args:
        graphs: Whether to free the pool's blocks that CUDA graphs were captured with, too. No such
            graph may be replayed afterwards.
    """
    release_host_workspace()
    pool = sys.modules.get(f"{__package__}.pool")
    for each in list(pool.pools.values()) if pool else ():
        if graphs:
            each.forget_graphs()
        each.trim(0)
