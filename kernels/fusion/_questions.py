"""Tells when traced code asks whether an array is PyTorch's, which no method of the array hears.

`isinstance` and a dtype's `==` do not say what they compare with, so the asking code is read.
"""

from __future__ import annotations

import dis
from types import FrameType


def _is_pytorchs(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] == "torch"


def _span(op: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    first, last, start, end = (each or 0 for each in op.positions or dis.Positions())
    return (first, start), (last, end)


def asks_for_tensor(frame: FrameType) -> bool:
    """Whether a frame is now calling `isinstance` with `Tensor`, or is `torch.is_tensor`."""
    if _is_pytorchs(frame):
        return frame.f_code.co_name == "is_tensor"
    if "Tensor" not in frame.f_code.co_names:
        return False
    done = [op for op in dis.get_instructions(frame.f_code) if op.offset <= frame.f_lasti]
    start, end = _span(done[-1])
    within = (op for op in done if start <= _span(op)[0] and _span(op)[1] <= end)
    names = [op.argval for op in within if op.opcode in dis.hasname]
    is_call = "CALL" in done[-1].opname and names[:1] == ["isinstance"]
    return is_call and "Tensor" in names and "ndarray" not in names


def names_pytorch(frame: FrameType) -> bool:
    """Whether the line that a frame is running has the name `torch`."""
    if "torch" not in frame.f_code.co_names + frame.f_code.co_freevars:
        return False
    ops = dis.get_instructions(frame.f_code)
    return any(op.argval == "torch" and _span(op)[0][0] == frame.f_lineno for op in ops)
