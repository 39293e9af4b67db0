"""Running one config on scratch arguments, and telling its failures from the program's bugs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

from .._backends import Compiled, Device, Launch
from .._backends.base import watch
from .._backends.kernel import LINKER_REFUSAL
from .._call import Meta, ordered_launch
from .._candidates import Entry
from .._errors import TuningError
from .._gpu import DriverError, bindings
from .scratch import ScratchCall

Timer = Callable[[Launch], Any]

_OUT_OF_MEMORY = "CUDA_ERROR_OUT_OF_MEMORY"
_REFUSALS = (
    _OUT_OF_MEMORY,
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE",
    "CUDA_ERROR_INVALID_VALUE",
)
_CUDA_PACKAGES = ("numba", "numba_cuda_mlir", "cuda", "cupy_backends")


def is_refusal(error: BaseException) -> bool:
    """Whether `error` says that a config does not fit, rather than that the program is wrong."""
    if isinstance(error, TuningError) or is_out_of_memory(error) or _status(error) in _REFUSALS:
        return True
    return _package(error) in _CUDA_PACKAGES and bool(LINKER_REFUSAL.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    is_torchs = (_package(error), type(error).__name__) == ("torch", "OutOfMemoryError")
    return is_torchs or isinstance(error, MemoryError) or _status(error) == _OUT_OF_MEMORY


def _package(error: BaseException) -> str:
    return type(error).__module__.partition(".")[0]


def _status(error: BaseException) -> str | None:
    """The name of the driver's error code, whichever package made the call that failed."""
    if isinstance(error, DriverError):
        return error.name
    if _package(error) not in _CUDA_PACKAGES:
        return None
    if isinstance(code := getattr(error, "code", getattr(error, "status", None)), int):
        return next((each.name for each in bindings().CUresult if each == code), None)
    return str(error).partition(":")[0]  # cuda.core's errors carry nothing but their text.


class TrialRunner:
    """Runs entries on one scratch call, with Triton's hooks around each run."""

    def __init__(self, scratch: ScratchCall, device: Device) -> None:
        self.scratch, self._device = scratch, device
        self._builds: dict[Any, Compiled] = {}
        self._launched: dict[Entry, list[Compiled]] = {}

    @contextlib.contextmanager
    def _ready(self, entry: Entry, set_outputs: Callable[[], object] = bool) -> Iterator[Launch]:
        scratch, options = self.scratch, entry.candidate.options
        call = scratch.reset()
        set_outputs()
        scratch.zero(options.reset_to_zero or ())
        meta = entry.bind(call)[0]
        if options.pre_hook:
            _hook(options.pre_hook, meta, "reset_only", False)
        try:
            compiled, operands, placement, others = entry.resolve(call, self._builds)
            launch = compiled.prepare(scratch.upload(operands), placement)
            yield ordered_launch(launch, placement, others) if others else launch
        except Exception as error:
            if options.post_hook:
                _hook(options.post_hook, meta, "exception", error)
            raise
        if options.post_hook:
            _hook(options.post_hook, meta, "exception", None)

    @contextlib.contextmanager
    def running(self, entry: Entry, set_outputs: Callable[[], object] = bool) -> Iterator[object]:
        """Run once after `set_outputs`, and give what is returned, while the outputs still hold."""
        with self._ready(entry, set_outputs) as launch:
            returned = launch()
            self._device.synchronize()
            self.scratch.download()
            yield returned

    def run(self, entry: Entry) -> None:
        with self.running(entry):
            pass

    def time(self, entry: Entry, timer: Timer) -> float:
        outer, watch.kernels = watch.kernels, self._launched.setdefault(entry, [])
        watch.kernels.clear()
        try:
            with self._ready(entry) as launch:
                measured = timer(launch)
        finally:
            watch.kernels = outer
        return milliseconds(measured)

    def resources(self, entry: Entry) -> dict[str, int]:
        """The most that any of nbtune's kernels used when `entry` was last timed."""
        used = [kernel.resources() for kernel in self._launched.get(entry, ())]
        return {name: max(each[name] for each in used) for name in next(iter(used), ())}


def users_timer(do_bench: Callable[..., Any]) -> Timer:
    """`do_bench` as a function of the call alone. Triton's kind also needs `quantiles`."""
    with contextlib.suppress(TypeError, ValueError):
        wanted = inspect.signature(do_bench).parameters.get("quantiles")
        if wanted and wanted.default is wanted.empty:
            return functools.partial(do_bench, quantiles=(0.5, 0.2, 0.8))
    return do_bench


def milliseconds(measured: Any) -> float:
    """What a timer returned, which for Triton's is a list of quantiles, the median first."""
    ms = measured[0] if isinstance(measured, list | tuple) and measured else measured
    try:
        ms = float(ms)
    except (TypeError, ValueError):
        raise TypeError(f"do_bench must return milliseconds, not {measured!r}") from None
    if not 0 <= ms < math.inf:
        raise TuningError(f"do_bench gave {ms} ms")
    return ms


def _hook(hook: Callable[..., Any], meta: Meta, name: str, value: object) -> None:
    """Call a hook with Triton's second argument, if it takes one."""
    for args, kwargs in (((meta,), {name: value}), ((meta, value), {})):
        try:
            inspect.signature(hook).bind(*args, **kwargs)
        except (TypeError, ValueError):
            continue
        hook(*args, **kwargs)
        return
    hook(meta)
