"""Describes the public interface as JSON, in the same way for the release and for today's code."""

import contextlib
import importlib
import inspect
import io
import re
import runpy
from unittest import mock

_MADE_FOR_THE_USER = ("Batch", "Explanation", "Plan", "Report", "Tuned")  # No public constructor.
_PROTOCOLS = ("__getitem__", "__iter__", "__len__")


def names():
    """Each public name, with its parameters if it is callable and None if it is not."""
    found = {}
    for module in map(importlib.import_module, ("nbtune", "kernels", "kernels.primitives")):
        for name in module.__all__:
            path, value = f"{module.__name__.removeprefix('nbtune.')}.{name}", getattr(module, name)
            found[path] = None if name in _MADE_FOR_THE_USER else _parameters(value)
            if isinstance(value, type):
                found |= {f"{path}.{member}": each for member, each in _members(value)}
    settings = type(importlib.import_module("nbtune").current_settings())
    return found | {f"current_settings().{member}": each for member, each in _members(settings)}


def _members(kind):
    if issubclass(kind, Exception):
        bases = (base.__name__ for base in kind.__mro__[1:-3])
        return [(f"is a {base}", None) for base in bases]
    members = sorted({*dir(kind), *getattr(kind, "__dataclass_fields__", ())})
    public = (name for name in members if not name.startswith("_") or name in _PROTOCOLS)
    return [(name, _parameters(getattr(kind, name, None))) for name in public]


def _parameters(value):
    """`name kind default` for each. A parameter that must be given has no default."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return None
    return [
        " ".join([p.name, p.kind.name, *([] if p.default is p.empty else [repr(p.default)])])
        for p in inspect.signature(value).parameters.values()
    ]


def flags():
    """Each command, with its options."""
    commands = re.findall(r"^    (\w+) ", _help(), re.MULTILINE)
    options = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
    usages = {
        command: _help(*command.split()).partition("options:")[2] for command in ("", *commands)
    }
    return {f"nbtune {name}": sorted({*options.findall(text)}) for name, text in usages.items()}


def _help(*command):
    with (
        mock.patch("sys.argv", ["nbtune", *command, "--help"]),
        mock.patch.dict("os.environ", COLUMNS="500"),
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("nbtune", run_name="__main__")
    return text.getvalue()
