"""A plan as JSON. It holds the graph, from which loading works out the steps again.

Nothing in a state is ever run or imported: each name is looked up in a closed table, and each node
passes the same rule as when it is traced.
"""

from __future__ import annotations

import base64
import enum
import hashlib
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from .._expr import DTYPES, Program, dtype_of, is_float
from .._operands import take, to_host
from ._arguments import CONTAINERS, Arguments, Form, ObjectName, is_array, leaves, portable
from ._graph import RULES, Graph, Node, is_number, make

T = TypeVar("T")

FORMAT = "kernels.Plan"
VERSION = 1

_KINDS = {
    name: getattr(inspect.Parameter, name.upper())
    for name in (
        *("positional_only", "positional_or_keyword", "keyword_only"),
        *("var_positional", "var_keyword"),
    )
}
_FIELDS = ("format", "version", "name", "parameters", "nodes", "result", "checksum")


def _encode(value: Any, numbers: dict[Node, int], apart: list[Any] | None) -> Any:
    """Tuples become lists. What JSON lacks becomes an object whose one key says what it is."""
    if isinstance(value, Node):
        return {"node": numbers[value]}
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, tuple | list):
        items = [_encode(item, numbers, apart) for item in value]
        return items if isinstance(value, tuple) else {"list": items}
    if isinstance(value, dict):
        return {"dict": _encode(tuple(value.items()), numbers, apart)}
    if isinstance(value, Program):
        return {"program": value.to_state()}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, np.generic) and is_number(value):
        return {"scalar": [value.dtype.name, repr(value.item())]}
    if is_number(value):  # as text, since JSON has no NaN, and its readers respell numbers
        return {"float": repr(float(value))} if isinstance(value, float) else int(value)
    if is_array(value) and apart is not None:
        apart.append(value)
        return {"apart": len(apart) - 1}
    if apart is not None and not hasattr(value, "__name__") and not isinstance(value, enum.Enum):
        value = type(value)  # Its text, as that of a `partial`, may spell out an array.
    if is_array(value):
        array = to_host(take("a captured array", value))
        data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        return {"array": [array.dtype.name, list(array.shape), base64.b64encode(data).decode()]}
    return {"label": ObjectName.of(value).text}


def _dtype(name: Any) -> np.dtype:
    if name not in DTYPES:
        raise ValueError(f"unknown dtype {name!r}")
    return dtype_of(name)


def _scalar(name: Any, text: Any) -> np.generic:
    dtype = _dtype(name)
    if name == "bool":
        return np.bool_({"True": True, "False": False}[text])
    return dtype.type(float(text) if is_float(name) else int(text))


def _array(name: Any, shape: Any, text: Any) -> np.ndarray:
    data = base64.b64decode(text, validate=True)
    return np.frombuffer(data, _dtype(name).newbyteorder("<")).astype(_dtype(name)).reshape(shape)


def _decode(data: Any, nodes: list[Node], apart: Sequence[Any]) -> Any:
    if data is None or type(data) in (bool, int, str):
        return data
    if type(data) is list:
        return tuple(_decode(item, nodes, apart) for item in data)
    readers: dict[str, Callable[[Any], Any]] = {
        "node": lambda number: _earlier(nodes, number),
        "list": lambda items: list(_decode(list(items), nodes, apart)),
        "dict": lambda items: dict(_decode(items, nodes, apart)),
        "program": Program.from_state,
        "dtype": _dtype,
        "scalar": lambda parts: _scalar(*parts),
        "float": float,
        "array": lambda parts: _array(*parts),
        "apart": lambda number: apart[number],
        "label": lambda text: ObjectName(_text(text)),
    }
    if type(data) is not dict or len(data) != 1 or not data.keys() <= readers.keys():
        raise ValueError(f"unexpected value {str(data)[:60]}")
    [(tag, content)] = data.items()
    return readers[tag](content)


def _earlier(nodes: list[Node], number: Any) -> Node:
    if type(number) is not int or not 0 <= number < len(nodes):
        raise ValueError(f"node {number!r} is used before it is defined")
    return nodes[number]


def _text(value: Any) -> str:
    if type(value) is not str:
        raise ValueError(f"expected a string, not {value!r}")
    return value


def _checksum(state: dict[str, Any]) -> str:
    content = {name: value for name, value in state.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def dump(
    name: str,
    signature: inspect.Signature,
    form: Form,
    graph: Graph,
    apart: list[Any] | None = None,
) -> dict[str, Any]:
    """Given a list as `apart`, arrays are added to it, and the state holds none of their values."""
    if any(node.options.get("operator") for node in graph.nodes):
        raise TypeError(
            f"the plan of {name} has kernels.reduce with a Python function, and a state holds no "
            f"code; reduce with one of NumPy's ufuncs, such as np.maximum"
        )
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    parameters = []
    for parameter, own in zip(signature.parameters.values(), form, strict=True):
        entry = {"name": parameter.name, "kind": parameter.kind.name.lower()}
        parameters.append(entry | {"form": _encode(portable(own), numbers, apart)})
        if parameter.default is not parameter.empty:
            parameters[-1]["default"] = _encode(parameter.default, numbers, apart)
    nodes = [
        {
            "kind": node.kind,
            "name": node.name,
            "args": [numbers[arg] for arg in node.args],
            "options": {key: _encode(value, numbers, apart) for key, value in node.options.items()},
        }
        for node in graph.nodes
    ]
    state = {"format": FORMAT, "version": VERSION, "name": name, "parameters": parameters}
    state |= {"nodes": nodes, "result": _encode(graph.result, numbers, apart)}
    return state | {"checksum": _checksum(state)}


def _check_header(state: Any) -> None:
    if not isinstance(state, dict):
        hint = "; parse it with json.loads first" if isinstance(state, str | bytes) else ""
        raise ValueError(f"a plan's state is a dict, not a {type(state).__name__}{hint}")
    if state.get("format") != FORMAT:
        raise ValueError(f"this is not a plan's state: its format is not {FORMAT!r}")
    if (version := state.get("version")) != VERSION:
        raise ValueError(
            f"the plan's state has version {version!r}, but this release reads version {VERSION}; "
            f"save it again with to_state()"
        )


def _whole(text: str) -> float:
    """A state has no floats, but a store that keeps every number as a double writes 3 as 3.0."""
    return int(number) if (number := float(text)).is_integer() else number


def _parameter(entry: dict[str, Any], apart: Sequence[Any]) -> inspect.Parameter:
    default = (
        _decode(entry["default"], [], apart) if "default" in entry else inspect.Parameter.empty
    )
    return inspect.Parameter(entry["name"], _KINDS[entry["kind"]], default=default)


def _example(form: Form) -> Any:
    """An argument of a portable form. Arrays get no memory."""
    tag, first, *rest = form
    if tag == "array":
        return np.broadcast_to(np.zeros((), _dtype(*rest)), first)
    if tag == "number":
        return {"int": 1, "float": 1.0}.get(first) or _dtype(first).type(1)
    if tag == "dict":
        return dict(zip(first, map(_example, rest), strict=True))
    return list(map(_example, rest)) if tag in ("tuple", "list") else first


def _native(form: Form) -> Form:
    """A portable form as calls give it, so that they match at the first comparison."""
    tag, first, *rest = form
    if tag in CONTAINERS:
        return tag, first, *map(_native, rest)
    return (tag, first, _dtype(*rest)) if tag == "array" else form


def _nodes(
    entries: list[Any], given: Arguments, where: list[str], apart: Sequence[Any]
) -> Iterator[Node]:
    nodes: list[Node] = []
    arrays = list(given.arrays.values())
    for number, entry in enumerate(entries):
        where[0] = f"node {number}"
        if entry["kind"] not in RULES:
            raise ValueError(f"unknown kind {entry['kind']!r}")
        options = {key: _decode(value, [], apart) for key, value in entry["options"].items()}
        args = [_earlier(nodes, arg) for arg in entry["args"]]
        node = make(entry["kind"], *args, name=_text(entry["name"]), **options)
        if node.kind == "argument":
            array, arrays[options["index"]] = arrays[options["index"]], None
            if array is None or (array.shape, array.dtype) != (node.shape, node.dtype):
                raise ValueError("it does not match its parameter")
        if node.kind == "number" and node.name not in given.numbers:
            raise ValueError(f"no parameter is the number {node.name!r}")
        nodes.append(node)
        yield node


def load(
    state: Any, build: Callable[[str, inspect.Signature, Form, Graph], T], apart: Sequence[Any] = ()
) -> T:
    _check_header(state)
    where = ["its fields"]
    try:
        state = json.loads(json.dumps(state), parse_float=_whole)
        if set(state) != set(_FIELDS):
            raise ValueError(f"missing or unknown: {sorted(set(state) ^ set(_FIELDS))}")
        where[0] = "its parameters"
        signature = inspect.Signature([_parameter(entry, apart) for entry in state["parameters"]])
        form = tuple(_native(_decode(entry["form"], [], apart)) for entry in state["parameters"])
        given = Arguments(signature.parameters, [_example(portable(each)) for each in form])
        nodes = list(_nodes(state["nodes"], given, where, apart))
        where[0] = "its result"
        result = _decode(state["result"], nodes, apart)
        if any(isinstance(leaf, Node) and leaf.kind == "guard" for leaf in leaves(result)):
            raise ValueError("a guard has no value")
        where[0] = "its checksum"
        if state["checksum"] != _checksum(state):
            raise ValueError("the contents have changed since they were saved")
        where[0] = "its steps"
        return build(_text(state["name"]), signature, form, Graph(nodes, result))
    except (
        *(ValueError, TypeError, LookupError, AttributeError),
        *(ArithmeticError, RecursionError, MemoryError),
    ) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(
            f"the plan's state is damaged in {where[0]}: {cause}; save it again with to_state()"
        ) from error
