"""A CPU call on NumPy arrays that are laid out like an earlier call's needs none of its checks.

That takes a warm call from 20 us of Python to 5, and a 64 x 64 x 64 product is 7 us of work.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import may_share_memory, ndarray

from kernels._operands import Call, empty
from kernels.gemm._product import Launch
from nbtune import current_settings

Array = Any

MOST = 4096

_known: dict[Any, tuple[Any, tuple[int, ...], np.dtype]] = {}


def signature(
    a: Any, b: Any, bias: Any, out: Any, activation: Any, precision: Any, stream: Any, device: Any
) -> tuple[Any, ...] | None:
    """All that the checks and the plan depend on, but for overlap. None for other kinds of call."""
    if type(a) is not ndarray or type(b) is not ndarray or stream is not None:
        return None
    if bias is not None:
        if type(bias) is not ndarray:
            return None
        bias = bias.shape, bias.strides, bias.dtype, bias.flags.num
    if out is not None:
        if type(out) is not ndarray:
            return None
        out = out.shape, out.strides, out.dtype, out.flags.num
    device = current_settings().device if device is None else device
    a, b = (a.shape, a.strides, a.dtype, a.flags.num), (b.shape, b.strides, b.dtype, b.flags.num)
    return a, b, bias, out, activation, precision, device


def run(signature: Any, a: Array, b: Array, bias: Array, out: Array) -> Array | None:
    """The result, or None if the call has to go the long way."""
    try:
        product, shape, dtype = _known[signature]
    except (KeyError, TypeError):  # an option that cannot be hashed is a mistake to explain
        return None
    if out is None:
        out = empty(shape, dtype)
    elif (
        may_share_memory(a, out)
        or may_share_memory(b, out)
        or (bias is not None and may_share_memory(bias, out))
    ):
        return None
    if bias is None:
        product.launch(*product.arguments(a, b, out))
    else:
        product.launch(*product.arguments(a, b, out, bias))
    return out


def remember(signature: Any, inputs: tuple[Any, ...], out: Any, call: Call, launch: Launch) -> None:
    """Notes a call whose kernel used the caller's own arrays, and whose result is an array."""
    result = launch.result
    if signature is None or call.cuda or launch.product is None or not result.ndim:
        return
    pairs = zip((result if out is None else out, *inputs), (result, *call.inputs), strict=False)
    if all(given is used for given, used in pairs):
        if len(_known) >= MOST:
            _known.clear()
        _known[signature] = launch.product, result.shape, result.dtype
