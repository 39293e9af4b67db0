"""How fast a device copies, timed as a race times its configs."""

from __future__ import annotations

import functools
import statistics

import numpy as np

from .._backends import Launch
from .._backends.regions import DeviceBuffer
from .._candidates import Entry
from .._gpu import call_driver
from .._store import locks
from .._tuning_state import TuningState

_MOST_ON_A_GPU, _MOST_ON_THE_HOST = 1 << 28, 1 << 26  # Larger copies are hardly faster or slower.
_SAMPLES = 3
_PATIENCE_S = 1.0
_rates: dict[tuple[str, int], float] = {}


def copy_rate(state: TuningState, winner: Entry, nbytes: float) -> float | None:
    """The GB/s, read and written, of a copy that moves about `nbytes` where `winner` runs.

    A small copy is far from the device's peak, as a small kernel must be, so the size matters. It
    is measured once for each process and size. None if there is no room for it.
    """
    target, on_gpu = winner.candidate.target, state.call.on_gpu
    if target.is_simulated or (on_gpu and target.is_compiled and not target.needs_gpu):
        return None
    half = max(int(min(nbytes, _MOST_ON_A_GPU if on_gpu else _MOST_ON_THE_HOST)) // 2, 1)
    coarse = max(half.bit_length() - 4, 0)
    half = half >> coarse << coarse  # Sizes within an eighth share a measurement.
    if (key := (state.device.identity, half)) not in _rates:
        try:
            ms = _copy_ms(state, half)
        except MemoryError:
            return None
        _rates[key] = float(f"{2 * half / max(ms, 1e-6) / 1e6:.4g}")
    return _rates[key]


def _copy_ms(state: TuningState, size: int) -> float:
    copy: Launch
    if state.call.on_gpu:
        buffer = DeviceBuffer(2 * (apart := -(-size // 256) * 256), share=0.25)
        places = buffer.address + apart, buffer.address
        copy = functools.partial(
            call_driver, "cuMemcpyDtoDAsync", *places, size, state.call.streams()[0]
        )
    else:
        copy = functools.partial(np.copyto, *np.ones((2, size), np.uint8))
    with (
        locks.hold(state.settings.cache_dir, state.device.identity, _PATIENCE_S),
        state.device.timer(2 * size) as timer,
    ):
        return statistics.median(timer(copy) for _ in range(_SAMPLES))
