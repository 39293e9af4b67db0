"""A GPU as a race uses it: its timer, and the kernels that delay, copy and compare."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from .._arrays import Shape
from .._call import Meta, Placement, adopt
from .._gpu import bindings, call_driver, current_device, numba_cuda
from .base import Device, Launch, Target
from .kernel import CompiledKernel
from .python import wall_time
from .regions import Array, DeviceBuffer

cuda = numba_cuda()
TargetFor = Callable[[Any], Target]

_ONE = 1, 1, 1
_NAP_US = 10
_LEAST_DELAY_US, _MOST_DELAY_US = 100, 2000


def _delay(naps: int) -> None:
    for _ in range(naps):
        cuda.nanosleep(_NAP_US * 1000)


# The next two kernels take arrays as 1-D arrays of signed words, and `shape` from the fastest axis
# to the slowest. An array's `steps` are its strides in words, and then the place of its first.
@cuda.jit(device=True)
def _place(number: int, shape: Shape, steps: Shape) -> int:
    place, last = steps[len(shape)], len(shape) - 1
    for axis in range(last):
        place += number % shape[axis] * steps[axis]
        number //= shape[axis]
    return place + number * steps[last]


def copy_words(a: Array, a_steps: Shape, b: Array, b_steps: Shape, shape: Shape, size: int) -> None:
    for number in range(cuda.grid(1), size, cuda.gridsize(1)):
        a[_place(number, shape, a_steps)] = b[_place(number, shape, b_steps)]


@cuda.jit(device=True)
def _value(word: int, format: tuple[int, int], wrap: float) -> float:
    """The number in a word: a float with so many bits of fraction and exponent, or an integer."""
    fraction_bits, exponent_bits = format
    if exponent_bits == 0:
        return word + (wrap if word < 0 else 0.0)
    top, one = (1 << exponent_bits) - 1, 1 << fraction_bits
    exponent, fraction = word >> fraction_bits & top, word & one - 1
    if exponent == top:
        size = math.nan if fraction else math.inf
    else:
        scale = np.int32(max(exponent, 1) - top // 2 - fraction_bits)
        size = math.ldexp(float(fraction + one if exponent else fraction), scale)  # type: ignore[arg-type]
    return -size if word < 0 else size


def tally_words(
    a: Array,
    a_steps: Shape,
    b: Array,
    b_steps: Shape,
    c: Array,
    c_steps: Shape,
    shape: Shape,
    size: int,
    format: tuple[int, int],
    wrap: float,
    bounds: tuple[float, float],
    marked: bool,
    out: Array,
) -> None:
    """Count as the race's `tally(a, b, c)` does. A negative `atol` compares bit for bit."""
    rtol, atol = bounds
    wrong = untouched = zero = nan = infinite = 0
    first = size
    for number in range(cuda.grid(1), size, cuda.gridsize(1)):
        got, expected = a[_place(number, shape, a_steps)], b[_place(number, shape, b_steps)]
        if got == expected:
            continue
        old = c[_place(number, shape, c_steps)]
        x, y = _value(got, format, wrap), _value(expected, format, wrap)
        is_number, is_finite = y == y, abs(y) < math.inf
        if is_finite:
            is_close = abs(x) < math.inf and abs(x - y) <= atol + rtol * abs(y)
        else:
            is_close = x != x and y != y and atol >= 0
        if is_close and not (marked and format[1] > 0 and (got == old or expected == old)):
            continue
        wrong, first = wrong + 1, min(first, number)
        untouched += got == old and (marked or is_number)
        zero += is_number and x == 0
        nan += is_finite and x != x and not (marked and got == old)
        infinite += is_finite and abs(x) == math.inf
    if wrong:
        cuda.atomic.add(out, 0, wrong)
        cuda.atomic.add(out, 1, untouched)
        cuda.atomic.add(out, 2, zero)
        cuda.atomic.add(out, 3, nan)
        cuda.atomic.add(out, 4, infinite)
        cuda.atomic.min(out, 5, first)


_own_kernels: dict[Hashable, CompiledKernel] = {}


def own_launch(
    target_for: TargetFor, function: Callable[..., None], operands: Meta, placement: Placement
) -> Launch:
    """The launch of one of the kernels above, which is compiled and stored as a user's is."""
    types = [adopt(name, value, {})[0] for name, value in operands.items()]
    if (key := (function, current_device(), *types)) not in _own_kernels:
        kernel = target_for(cuda.jit(function)).compile({}, operands)
        assert isinstance(kernel, CompiledKernel)
        kernel.limits()
        _own_kernels[key] = kernel
    return _own_kernels[key].launcher()(operands, placement)


class CudaDevice(Device):
    """The current GPU, with a call's stream.

    With `mixed`, some configs run on the host, so all are timed by the wall clock.
    """

    def __init__(self, stream: int, target_for: TargetFor, mixed: bool) -> None:
        self._stream, self._target_for, self._mixed = stream, target_for, mixed
        self._gpu = gpu = cuda.get_current_device()
        major, minor = gpu.compute_capability
        name = gpu.name.decode() if isinstance(gpu.name, bytes) else gpu.name
        self.name, self.identity = f"{name} (sm_{major}{minor})", gpu.uuid

    def synchronize(self) -> None:
        cuda.synchronize()

    def is_capturing(self) -> bool:
        error, status = bindings().cuStreamIsCapturing(self._stream)
        if error:
            return bool(error == bindings().CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
        return bool(status != bindings().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)

    def is_faulted(self) -> bool:
        return bool(bindings().cuCtxSynchronize()[0])

    @contextlib.contextmanager
    def timer(self, data_bytes: int | None) -> Iterator[Callable[[Launch], float]]:
        if self._mixed:
            yield wall_time
            return
        timer = _EventTimer(self._stream)
        try:
            if data_bytes is not None:
                if self._gpu.compute_capability >= (7, 0):  # Older GPUs cannot sleep.
                    timer.delay = functools.partial(own_launch, self._target_for, _delay)
                # Data much larger than L2 evicts itself. Smaller data would be found there by
                # every run but the first, which is not how the caller's one launch finds it.
                if data_bytes < 4 * (size := self._gpu.L2_CACHE_SIZE):
                    with contextlib.suppress(MemoryError):
                        timer.flush = DeviceBuffer(size)
            yield timer
        finally:
            timer.close()


class _EventTimer:
    """Times a launch between two events.

    An idle GPU would pass the first event at once and then wait for the host to send the launch,
    which takes longer than a small kernel runs. So a sleeping kernel goes first, and both events
    and the launch queue up behind it.
    """

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._start, self._stop = (call_driver("cuEventCreate", 0) for _ in range(2))
        self._delay_us: float = _MOST_DELAY_US
        self.delay: Callable[[Meta, Placement], Launch] | None = None
        self.flush: DeviceBuffer | None = None

    def __call__(self, launch: Launch) -> float:
        if self.flush:
            call_driver("cuMemsetD8Async", self.flush.address, 0, self.flush.size, self._stream)
        if self.delay:
            naps = {"naps": int(self._delay_us) // _NAP_US}
            self.delay(naps, (_ONE, _ONE, 0, self._stream))()
        began = time.perf_counter()
        call_driver("cuEventRecord", self._start, self._stream)
        result = launch()  # noqa: F841  Freeing the result could wait for the device.
        call_driver("cuEventRecord", self._stop, self._stream)
        host_us = (time.perf_counter() - began) * 1e6
        call_driver("cuEventSynchronize", self._stop)
        needed = max(3 * host_us, 0.8 * self._delay_us, _LEAST_DELAY_US)
        self._delay_us = min(needed, _MOST_DELAY_US)
        return call_driver("cuEventElapsedTime", self._start, self._stop)

    def close(self) -> None:
        for event in (self._start, self._stop):
            bindings().cuEventDestroy(event)  # It fails only on a faulted device.
        self.flush = None
