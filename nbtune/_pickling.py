"""How a tuned kernel or a function is named to another process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import pickle
import sys
from types import FrameType
from typing import Any

from ._errors import is_tuner
from ._replayable import is_replayable

SCRIPT = "__nbtune_main__"  # The name under which a workload's script is imported.


def calling_modules() -> tuple[str, ...]:
    """The nearest module on the stack outside nbtune, and the one that is being imported."""
    names: list[str] = []
    frame: FrameType | None = sys._getframe()
    while frame and len(names) < 2:
        name = frame.f_globals.get("__name__") or "__main__"
        if not is_tuner(name):
            names += [name] * (not names) + [name] * (frame.f_code.co_name == "<module>")
        frame = frame.f_back
    return tuple(names) or ("__main__",)


def import_path(value: Any) -> str | None:
    """The `module:name` that imports `value`, from the most public module that has it."""
    homes = filter(None, (getattr(value, "__module__", None), *getattr(value, "_homes", ())))
    for home in homes:
        parts = home.split(".")
        for name in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
            if (module := sys.modules.get(name)) is None:
                continue
            qualified = getattr(value, "__qualname__", "")
            try:
                found = attribute(module, qualified)
                if found is value or (
                    is_replayable(value) and getattr(found, "__wrapped__", None) is value
                ):
                    return f"{name}:{qualified}"
            except ImportError:
                pass
            if name == home:
                for variable, item in list(vars(module).items()):
                    if item is value:
                        return f"{name}:{variable}"
    return None


def imported(path: str) -> Any:
    """What `import_path` named."""
    module, _, name = path.partition(":")
    try:
        return attribute(importlib.import_module(module), name)
    except ImportError:
        if module.partition(".")[0] == "kernels":  # Another package may have that name here.
            with contextlib.suppress(ImportError):
                return imported(f"nbtune.{path}")
        raise


def attribute(module: Any, dotted: str) -> Any:
    try:
        return functools.reduce(getattr, dotted.split("."), module)
    except AttributeError:
        where = getattr(module, "__file__", module.__name__)
        raise ImportError(f"{where} defines no {dotted} when it is imported") from None


def dumps(value: Any) -> bytes:
    """A pickle that holds the functions which cannot be imported, lambdas included."""
    from numba import cloudpickle

    return cloudpickle.dumps(value)


def _is_importable(module: str) -> bool:
    return bool(getattr(sys.modules.get(module), "__spec__", None)) and not module.startswith("__m")


@dataclasses.dataclass
class _Import:
    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        return imported, (self.path,)


def by_name(function: object) -> object:
    """What to pickle for a function, which may lie under a decorator, to have it imported.

    Its globals then need not be pickled, and what its module teaches Numba is known.
    """
    module, name = (
        getattr(function, "__module__", None) or "",
        getattr(function, "__qualname__", ""),
    )
    for dotted in (name, f"{name}.__wrapped__") if _is_importable(module) else ():
        with contextlib.suppress(ImportError):
            if attribute(sys.modules[module], dotted) is function:
                return _Import(f"{module}:{dotted}")
    return function


def reduce(tuned: Any) -> tuple[Any, ...]:
    """Pickle by name where the receiver can import the kernel, and otherwise by value."""
    path = import_path(tuned)
    if path and _is_importable(path.partition(":")[0]):
        return imported, (path,)
    return _rebuilt, (dumps(tuned._recipe()),)


@functools.lru_cache(maxsize=256)  # A worker that is sent one kernel many times compiles it once.
def _rebuilt(recipe: bytes) -> Any:
    make, arguments = pickle.loads(recipe)
    return make(*arguments)
