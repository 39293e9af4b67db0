"""Keeps `torch.compile` out of the tuner, at no cost to a call and without importing PyTorch.

Its tracer, Dynamo, would follow a call into the race and run that on tensors that have no memory.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ._errors import warn

F = TypeVar("F", bound=Callable[..., Any])

_DYNAMO = "torch._dynamo"

# The functions to tell Dynamo about once it is imported, each with its substitute or None.
_waiting: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def hide_from_dynamo(function: F, substitute: Callable[..., Any] | None = None) -> F:
    """Make `torch.compile` run `function`, and all that it calls, as plain Python. Returns it.

    A call is then a graph break, unless there is a `substitute` to be traced in its place.
    """
    if substitute is None:
        vars(function)["_torchdynamo_disable"] = True
    _waiting[function] = substitute
    if _DYNAMO in sys.modules:
        _tell_dynamo()
    elif _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    return function


def _tell_dynamo() -> None:
    # `torch.compiler.disable` does the same with a wrapper, which would add 1 us to each call.
    try:
        from torch._dynamo import substitute_in_graph
        from torch._dynamo.eval_frame import set_code_exec_strategy
        from torch._dynamo.types import FrameAction, FrameExecStrategy
    except ImportError:
        _waiting.clear()
        warn("with this PyTorch, torch.compile needs torch.compiler.disable around tuned kernels")
        return
    skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    while True:
        try:
            function, substitute = _waiting.popitem()
        except KeyError:
            return
        set_code_exec_strategy(function.__code__, skip)
        if substitute:
            substitute_in_graph(function, skip_signature_check=True)(substitute)


def _execute_and_tell(execute: Callable[[Any], None], module: Any) -> None:
    execute(module)
    _tell_dynamo()


class _DynamoWatcher:
    """An import hook that finds nothing itself, and calls `_tell_dynamo` after Dynamo's import."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _DYNAMO:
            return None
        others = (finder for finder in list(sys.meta_path) if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(_execute_and_tell, loader.exec_module)
        return spec


_watcher = _DynamoWatcher()
