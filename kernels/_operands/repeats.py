"""A CPU call on NumPy arrays that are laid out like an earlier call's needs none of its checks.

They take 10 us of Python, and a 64 x 64 x 64 product is 7 us of work.

    signature = repeats.signature(operation, options, stream, device, out, *inputs)
    if (result := repeats.run(signature, out, *inputs)) is not None:
        return result
    ...                                     # the long way
    repeats.remember(signature, (out, *inputs), (y, *call.inputs), launch)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import may_share_memory, ndarray

from nbtune import current_settings

from .memory import empty
from .views import Array, Shape

Signature = tuple[Any, ...] | None

MOST = 4096

_known: dict[Signature, tuple[Callable[..., None], Shape, np.dtype, Shape | None]] = {}


def signature(
    operation: Any, options: tuple[Any, ...], stream: Any, device: Any, *arrays: Array
) -> Signature:
    """All that the checks and the plan depend on, but for overlap. None for other kinds of call."""
    if stream is not None:
        return None
    parts = [options, operation, current_settings().device if device is None else device]
    parts += map(type, options)
    if type(options[0]) is tuple:  # axes, of which (1,) is right and (1.0,) is not
        parts += map(type, options[0])
    for array in arrays:
        if type(array) is ndarray:
            parts += array.shape, array.strides, array.dtype, array.flags.num
        elif array is None:
            parts.append(None)
        else:
            return None
    return tuple(parts)


def run(signature: Signature, out: Array, *inputs: Array) -> Any:
    """The result, or None if the call has to go the long way."""
    try:
        launch, shape, dtype, order = _known[signature]
    except (KeyError, TypeError):  # an option that cannot be hashed is a mistake to explain
        return None
    if out is None:
        launch(out := empty(shape, dtype, order), *inputs)
        return out if shape else out[()]
    for array in inputs:
        if array is not None and may_share_memory(array, out):
            return None
    launch(out, *inputs)
    return out


def _is_literal(option: Any) -> bool:
    if type(option) is tuple:
        return all(map(_is_literal, option))
    return option is None or type(option) in (bool, int, float, str)


def remember(
    signature: Signature,
    given: Sequence[Array],
    used: Sequence[Array],
    launch: Callable[..., None],
    order: Shape | None = None,
) -> None:
    """Note that `launch(out, *inputs)` does a call, if its kernel `used` the arrays as `given`.

    Both lists start with the output. A new one is dense in `order`.
    """
    result = used[0]
    if signature is None or type(result) is not ndarray or not _is_literal(signature[0]):
        return
    if all(ours is theirs or theirs is None for ours, theirs in zip(used, given, strict=False)):
        if len(_known) >= MOST:
            _known.clear()
        _known[signature] = launch, result.shape, result.dtype, order
