"""Plain Python launchers, which get config values as keywords, and the host as a device."""

from __future__ import annotations

import contextlib
import functools
import inspect
import platform
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._call import Meta, Placement
from .._driver import driver_library
from .._gpu import call_driver
from .base import Compiled, Device, Launch, Target

_NO_CONTEXT = (3, 4, 201)  # CUDA_ERROR_NOT_INITIALIZED, DEINITIALIZED and INVALID_CONTEXT
_P = inspect.Parameter


class Launcher(Target):
    def __init__(self, function: Any) -> None:
        super().__init__(function, function)

    def signature(self) -> inspect.Signature:
        try:
            return super().signature()
        except ValueError:  # A built-in function that does not tell.
            return inspect.Signature([_P("args", _P.VAR_POSITIONAL)])

    def compile(self, constants: Mapping[str, Any], operands: Meta) -> Compiled:
        return _Configured(self.function, self.signature(), constants)


class _Configured(Compiled):
    def __init__(
        self, function: Any, signature: inspect.Signature, constants: Mapping[str, Any]
    ) -> None:
        self._function, self._constants = function, dict(constants)
        self._parameters = signature.parameters
        self._kinds = [(p.name, p.kind) for p in signature.parameters.values()]
        self._extra = {k: v for k, v in constants.items() if k not in signature.parameters}

    def prepare(self, operands: Meta, placement: Placement) -> Launch:
        args, kwargs = [], dict(self._extra)
        for name, kind in self._kinds:
            if kind <= _P.POSITIONAL_OR_KEYWORD:
                args.append(operands[name])
            elif kind == _P.VAR_POSITIONAL:
                args += operands[name]
            else:
                kwargs.update(operands[name] if kind == _P.VAR_KEYWORD else {name: operands[name]})
        return functools.partial(self._function, *args, **kwargs)

    def direct(self, names: tuple[str, ...]) -> Callable[..., Any] | None:
        leading, rest = self._kinds[: len(names)], self._kinds[len(names) :]
        if tuple(name for name, kind in leading if kind <= _P.POSITIONAL_OR_KEYWORD) != names:
            return None
        if any(name not in self._constants or kind == _P.POSITIONAL_ONLY for name, kind in rest):
            return None
        return functools.partial(self._function, **self._constants)


class HostDevice(Device):
    def __init__(self, simulated: bool, may_use_gpu: bool) -> None:
        self._may_use_gpu = may_use_gpu
        self.name = "CUDA simulator" if simulated else _processor()
        self.identity = f"{platform.node()} cpu"

    @contextlib.contextmanager
    def timer(self, data_bytes: int | None) -> Iterator[Callable[[Launch], float]]:
        yield functools.partial(wall_time, gpu=self._may_use_gpu)

    def synchronize(self) -> None:
        """A host function has finished when it returns."""


@functools.cache
def _synchronize() -> Callable[[], int]:
    try:
        return driver_library().cuCtxSynchronize
    except OSError:  # There is no driver.
        return int


def _finish_gpu_work() -> None:
    """Wait for kernels that a launcher started on arrays of its own. Starts no CUDA context."""
    if _synchronize()() not in (0, *_NO_CONTEXT):
        call_driver("cuCtxSynchronize")  # The error lasts, and this names it.


def wall_time(launch: Launch, gpu: bool = True) -> float:
    finish = _finish_gpu_work if gpu else bool
    finish()
    start = time.perf_counter()
    result = launch()  # noqa: F841  Freeing the result is not the function's time.
    finish()
    return (time.perf_counter() - start) * 1e3


@functools.cache
def _processor() -> str:
    """The processor's name, with its model number: virtual machines give many the same name."""
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        for line in iter(file.readline, ""):
            if not line.strip():
                break
            name, _, value = line.partition(":")
            fields[name.strip()] = " ".join(value.split())
    title = fields.get("model name") or platform.processor() or platform.machine()
    numbers = [fields[name] for name in ("cpu family", "model", "CPU part") if name in fields]
    return f"{title} (model {'/'.join(numbers)})" if numbers else title
