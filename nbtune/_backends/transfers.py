"""Host arrays given to a CUDA kernel.

Numba moves them at each launch, but refuses views and streams, and gives an array that is passed
twice two separate copies. Those launches go through here, as do races, to leave transfers untimed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._call import leaves, mapped
from .._regions import Twin, View, regions

_NUMBERS = frozenset({int, float})


class Staging:
    """Device copies of some host arrays."""

    def __init__(self, twins: list[Twin]) -> None:
        self.twins = twins
        self._moved = {id(view): twin.view(view) for twin in twins for view in twin.region.views}

    def moved(self, value: Any) -> Any:
        """`value`, with the device copies in place of the host arrays in it."""
        return mapped(value, lambda leaf: self._moved.get(id(leaf), leaf))


@contextlib.contextmanager
def staged(views: list[View], share: float) -> Iterator[Staging]:
    with contextlib.ExitStack() as stack:
        twins = []
        for region in regions(view for view in views if isinstance(view, np.ndarray)):
            twins.append(Twin(region, on_gpu=True, share=share))
            stack.callback(twins[-1].free)
        yield Staging([twin.load() for twin in twins])


def is_awkward(args: tuple[Any, ...], on_stream: bool) -> bool:
    """Whether Numba's own transfers would refuse these arguments or get them wrong."""
    if not (arrays := _host_arrays(args)):
        return False
    if on_stream or not all(array.flags.forc for array in arrays):
        return True
    return any(len(region.views) > 1 for region in regions(arrays))


def _host_arrays(args: tuple[Any, ...]) -> list[Any]:
    found = []
    for arg in args:
        if isinstance(arg, np.ndarray) and not hasattr(arg, "__cuda_memory__"):
            found.append(arg)
        elif isinstance(arg, tuple) and not _NUMBERS.issuperset(map(type, arg)):
            found += _host_arrays(arg)
    return found


def run_staged(launch: Callable[[Any], None], args: tuple[Any, ...]) -> None:
    with staged(leaves(args), share=1) as staging:
        launch(staging.moved(args))
        for twin in staging.twins:
            twin.store()
