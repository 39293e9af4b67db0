"""What compiled kernels of both CUDA packages share: the way from a call to a launch."""

from __future__ import annotations

import abc
import functools
from typing import TYPE_CHECKING, Any

from . import geometry, streams, transfers
from .base import Compiled, Launch, watch
from .geometry import Dim3
from .jitted import getter
from .limits import Limits

if TYPE_CHECKING:
    from .._call import Call, Meta
    from .._candidates import Entry


class CompiledKernel(Compiled):
    def __init__(self, name: str, names: tuple[str, ...]) -> None:
        self._name, self._pick = name, getter(names)
        self._limits: dict[int, Limits] = {}

    @abc.abstractmethod
    def load(self) -> Limits:
        """Put the code on the current device."""

    @abc.abstractmethod
    def launch(self, grid: Dim3, block: Dim3, stream: Any, sharedmem: int, args: Any) -> None:
        """Launch the loaded code."""

    def limits(self, device: int) -> Limits:
        if device not in self._limits:
            self._limits[device] = self.load()
        return self._limits[device]

    def prepare(self, meta: Meta, operands: Meta, call: Call, entry: Entry) -> Launch:
        device = streams.current_device()
        limits = self._limits.get(device) or self.limits(device)
        grid, block, sharedmem = geometry.resolve(self._name, meta, call.geometry, entry)
        limits.check(grid, block, sharedmem)
        if 0 in grid:
            return geometry.nothing
        if watch.kernels is not None:
            watch.kernels.append(self)
        handle, args = streams.handle_for(call), self._pick(operands)
        stream = streams.core_stream(handle, device)
        if transfers.is_awkward(args, on_stream=bool(handle)):
            launch = functools.partial(self.launch, grid, block, stream, sharedmem)
            return functools.partial(transfers.run_staged, launch, args)
        return functools.partial(self.launch, grid, block, stream, sharedmem, args)

    def resources(self) -> dict[str, int]:
        return dict(self.limits(streams.current_device()).resources)


def refuse_device_function(dispatcher: Any) -> None:
    if dispatcher.targetoptions.get("device"):
        raise TypeError(
            f"{dispatcher.__name__} is a device function; put @autotune on the kernel that calls it"
        )
