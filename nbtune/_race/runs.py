"""Running one config on scratch arguments, and telling its failures from the program's bugs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._backends import Compiled, Device, Launch
from .._backends.base import watch
from .._backends.regions import assign
from .._candidates import Entry
from .._errors import TuningError
from .scratch import Scratch

# What the driver and the linker say when a launcher's own kernel asks for too much.
_REFUSALS = re.compile(
    r"CUDA_ERROR_(LAUNCH_OUT_OF_RESOURCES|OUT_OF_MEMORY|COOPERATIVE_LAUNCH_TOO_LARGE|INVALID_VALUE)"
    r"|uses too much|Register allocation failed|CUDA out of memory"
)


def is_refusal(error: BaseException) -> bool:
    """Whether `error` says that a config does not fit, rather than that the program is wrong."""
    return isinstance(error, TuningError | MemoryError) or bool(_REFUSALS.search(str(error)))


class TrialRunner:
    """Runs entries on one scratch call, with Triton's hooks around each run."""

    def __init__(self, scratch: Scratch, device: Device) -> None:
        self.scratch, self.device = scratch, device
        self._builds: dict[Any, Compiled] = {}
        self._launched: dict[Entry, list[Compiled]] = {}

    @contextlib.contextmanager
    def _ready(self, entry: Entry, contents: Mapping[str, Any] | None = None) -> Iterator[Launch]:
        scratch, options = self.scratch, entry.candidate.options
        call = scratch.reset()
        for slot in scratch.slots if contents else ():
            if contents and slot.label in contents:
                assign(slot.view, contents[slot.label])
        scratch.zero(options.reset_to_zero or ())
        meta = entry.bind(call)[0]
        if options.pre_hook:
            _hook(options.pre_hook, meta, "reset_only", False)
        try:
            yield entry.prepare(scratch.upload(call), self._builds)
        except Exception as error:
            if options.post_hook:
                _hook(options.post_hook, meta, "exception", error)
            raise
        if options.post_hook:
            _hook(options.post_hook, meta, "exception", None)

    def run(self, entry: Entry, read: Callable[[Any], Any], contents: Any = None) -> Any:
        """Run once, on outputs that first hold `contents`, and give `read` what is returned."""
        with self._ready(entry, contents) as launch:
            returned = launch()
            self.device.synchronize()
            self.scratch.download()
            return read(returned)

    def time(self, entry: Entry, timer: Callable[[Launch], Any]) -> float:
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


def users_timer(do_bench: Any) -> Any:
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


def _hook(hook: Callable[..., Any], meta: Any, name: str, value: Any) -> None:
    """Call a hook with Triton's second argument, if it takes one."""
    for args, kwargs in (((meta,), {name: value}), ((meta, value), {})):
        try:
            inspect.signature(hook).bind(*args, **kwargs)
        except (TypeError, ValueError):
            continue
        hook(*args, **kwargs)
        return
    hook(meta)
