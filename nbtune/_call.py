"""One call's arguments, and the descriptions of them that make its key."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ._arrays import DeviceView, is_numba_array, order_name, view_of
from ._config import key_value
from ._gpu import choose_stream, current_device, ordered
from ._numba_cuda import type_code

Meta = dict[str, Any]
Dim3 = tuple[int, int, int]
Placement = tuple[Dim3, Dim3, int, int]  # A launch's grid, block, shared memory and stream.
NO_PLACEMENT: Placement = (1, 1, 1), (1, 1, 1), 0, 0  # Of what is not a kernel.
SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, *np.sctypeDict.values()}) - {
    np.void,
    np.datetime64,
    np.timedelta64,
}


class Geometry(NamedTuple):
    """What the caller wrote in `kernel[...]` or `kernel.forall(...)`. None leaves a part open."""

    grid: Any = None
    block: Any = None
    stream: Any = None
    sharedmem: Any = None
    tasks: Any = None

    @property
    def fixed_block(self) -> Any:
        """The block, if the caller gave it outright. It is then part of the key."""
        return self.block is not None and not callable(self.block) and key_value(self.block)

    @property
    def rank(self) -> int:
        """The number of dimensions over which `forall` is to choose a block, or 0."""
        if self.tasks is None or self.block is not None:
            return 0
        return len(self.tasks) if isinstance(self.tasks, tuple | list) else 1


NOWHERE = Geometry()


def dim3(label: str, value: Any) -> Dim3:
    """A grid or a block, with all three sizes."""
    if type(value) is int and value >= 0:
        return value, 1, 1
    try:
        sizes = [*map(operator.index, value if isinstance(value, tuple | list) else [value])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(
            f"{label} must be an integer of 0 or more, or up to three, not {value!r}; "
            f"to divide and round up, use nbtune.cdiv"
        )
    x, y, z, *_ = *sizes, 1, 1
    return x, y, z


def streams_of(given: Any, converted: Meta) -> tuple[int, tuple[int, ...]]:
    """The stream to launch on, and the others that the converted arguments' libraries work on."""
    producers: list[int | None] = []
    for value in converted.values():
        if type(value) is DeviceView:
            producers.append(value.stream)
        else:
            producers += [view.stream for view in leaves(value) if type(view) is DeviceView]
    return choose_stream(given or None, producers)


def ordered_launch(
    launch: Callable[[], Any], placement: Placement, others: tuple[int, ...]
) -> Callable[[], Any]:
    """`launch`, in its turn among the work on the `others` streams."""

    def run() -> None:
        with ordered(current_device(), placement[3], others):
            launch()

    return run


@dataclasses.dataclass(slots=True)
class Call:
    """The arguments by name, and those of them that a compiled kernel takes in another form."""

    arguments: Meta
    converted: Meta
    geometry: Geometry
    on_gpu: bool
    declined: dict[str, str] | None = None  # Launchers that refused it, by id, with their reasons.

    @classmethod
    def of(cls, arguments: Meta, geometry: Geometry, on_gpu: bool = False) -> Call:
        call = cls(arguments, {}, geometry, on_gpu)
        for name, value in arguments.items():
            call.on_gpu |= adopt(name, value, call.converted)[1]
        return call

    @property
    def operands(self) -> Meta:
        return self.arguments | self.converted

    def streams(self) -> tuple[int, tuple[int, ...]]:
        return streams_of(self.geometry.stream, self.converted)

    def devices(self) -> Iterator[tuple[str, int]]:
        """The GPU of each array that is on one, after the name of its argument."""
        for name, value in self.operands.items():
            for leaf in leaves(value):
                view = view_of(leaf) if is_numba_array(leaf) else leaf
                if isinstance(view, DeviceView) and view.size:
                    yield name, view.layout.device or 0

    def replacing(self, arguments: Meta) -> Call:
        """This call with some arguments changed."""
        kept = {k: v for k, v in self.converted.items() if k not in arguments}
        changed = Call.of(arguments, self.geometry, self.on_gpu)
        return Call(
            self.arguments | arguments, kept | changed.converted, self.geometry, changed.on_gpu
        )

    def aliased(self, arguments: Meta) -> Call:
        """As `replacing`, but an argument that is here under another name is not read again."""
        converted = dict(self.converted)
        known = {
            id(value): self.converted.get(name, value) for name, value in self.arguments.items()
        }
        for name, value in arguments.items():
            converted.pop(name, None)
            if id(value) not in known:
                adopt(name, value, converted)
            elif known[id(value)] is not value:
                converted[name] = known[id(value)]
        return Call(self.arguments | arguments, converted, self.geometry, self.on_gpu)


def adopt(name: Any, value: Any, converted: Meta) -> tuple[Any, bool]:
    """A hashable stand-in for the argument's type, and whether it lies on the GPU.

    If a compiled kernel needs the argument in another form, that goes into `converted`.
    """
    kind = type(value)
    if kind is tuple and SCALAR_TYPES.issuperset(kinds := tuple(map(type, value))):
        return kinds, False
    description, operand, on_gpu = _adopt(value)
    if operand is not value:
        converted[name] = operand
    return description, on_gpu


# The types that `adopt` has met on a GPU, which a warm call describes by itself, 1 us sooner.
numba_array_types: set[type] = set()
device_array_types: set[type] = set()


def _adopt(value: Any) -> tuple[Any, Any, bool]:
    kind = type(value)
    if kind in SCALAR_TYPES:
        return np.uint64 if kind is int and value >= 2**63 else kind, value, False
    if isinstance(value, np.ndarray | np.generic):
        return (value.dtype, value.ndim, value.flags.num, kind), value, False
    if isinstance(value, tuple):
        descriptions: list[Any] = [kind]
        converted: dict[Any, Any] = {}
        any_on_gpu = False
        for index, item in enumerate(value):
            if type(item) is np.ndarray:  # Half the time of going through `adopt`.
                descriptions.append((item.dtype, item.ndim, item.flags.num))
            else:
                description, on_gpu = adopt(index, item, converted)
                descriptions.append(description)
                any_on_gpu |= on_gpu
        if converted:
            value = rebuilt(value, [converted.get(*pair) for pair in enumerate(value)])
        return tuple(descriptions), value, any_on_gpu
    if isinstance(value, list):  # Its length is data, not type.
        first = _adopt(value[0]) if value else (None, None, False)
        return (kind, first[0]), value, first[2]
    if is_numba_array(value):
        numba_array_types.add(kind)
        return (type_code(value), view_of(value).layout.device), value, True  # type: ignore[union-attr]
    if is_transfer_hint(value):
        return (kind, _adopt(value.value)[0]), value, False
    view = view_of(value)
    if isinstance(view, DeviceView):
        device_array_types.add(kind)
        return view.layout.type_key, view, True
    if view is not None:
        simulated = kind.__module__.startswith("numba")
        return (view.dtype, view.ndim, view.flags.num, kind), value if simulated else view, False
    if isinstance(value, dict):
        description, _, on_gpu = _adopt(tuple(value.values()))
        return (kind, *value, description), value, on_gpu
    return (kind, getattr(value, "_numba_type_", None)), value, False


def is_transfer_hint(value: Any) -> bool:
    """Whether `value` is a host array wrapped in `cuda.In`, `cuda.Out` or `cuda.InOut`."""
    return type(value).__module__ in ("numba.cuda.args", "numba.cuda.simulator.args")


def rebuilt(like: Any, items: Any) -> Any:
    """A tuple, named tuple or list of the same type as `like`."""
    return like._make(items) if hasattr(like, "_make") else type(like)(items)


def is_plain_container(value: Any) -> bool:
    """Whether `value` is a tuple, list or dict that we can make another of."""
    return type(value) in (tuple, list, dict) or (
        isinstance(value, tuple) and hasattr(value, "_make")
    )


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of the plain containers in `value`, with `function` applied to all else."""
    if type(value) is dict:
        return {key: mapped(item, function) for key, item in value.items()}
    if is_plain_container(value):
        return rebuilt(value, [mapped(item, function) for item in value])
    return function(value)


def leaves(value: Any) -> list[Any]:
    """What `mapped` visits, in its order."""
    found: list[Any] = []
    mapped(value, found.append)
    return found


def type_name(operand: Any) -> str:
    """The dtype, rank and layout of an argument, as they stand in a record."""
    if isinstance(operand, tuple):
        return f"({', '.join(map(type_name, operand))})"
    if type(operand) is dict:
        return f"{{{', '.join(f'{k}: {type_name(v)}' for k, v in operand.items())}}}"
    if isinstance(operand, bool | int | float | complex | np.number | np.bool_):
        return str(np.result_type(operand if isinstance(operand, np.generic) else type(operand)))
    view = view_of(operand.value if is_transfer_hint(operand) else operand)
    if view is None:
        return type(operand).__name__
    dtype = view.dtype.name if view.dtype.kind == "f" else str(view.dtype)
    return f"{dtype}[{view.ndim}d {order_name(view.shape, view.strides, view.dtype.itemsize)}]"
