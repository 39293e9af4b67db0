"""Finds the slow spots of a CUDA kernel as it is compiled, and the lines that they come from.

The PTX says whether there is one, and Numba's typed IR says where. The compiler makes both in any
case, so nothing is compiled twice or with line information, which could change the code. Stored
code has no typed IR, so the remarks are stored with it, as plain data:

    float64      What brings float64 into a float32 kernel: its `name`, and the `type` it needs.
    arrays       The local arrays, each with its `bytes`, the largest first.
    array_bytes  What a thread keeps in local memory for those arrays.
    frame_bytes  All local memory that is no spill, or None if there is no telling.

Each item of the first two also has the fields of `TypedFunction.place`.
"""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterator
from typing import Any

from .._gpu import numba_cuda
from .promotion import is_float32_kernel, promotions
from .typed_ir import Line, TypedFunction, is_a, line_of

_FLOAT64 = re.compile(
    r"\t(?:add|sub|mul|fma|div|rcp|r?sqrt|min|max|setp|atom|cvt\.r[nzmp]i\.f64)[\w.]*\.f64\s.*"
)
_FRAME = re.compile(r"__local_depot\d+\[(\d+)\]")
_FUNCTION = re.compile(r"\n(?=\.(?:visible|weak|func|entry))")
_FOREIGN_CALL = re.compile(r"\.extern \.func(?![^;]*vprintf)")
# For huge angles, sinf, cosf and tanf multiply once in float64 and keep 7 words in local memory.
_TRIG_FACTOR, _TRIG_TABLE, _TRIG_BYTES = "0d3BF921FB54442D19", "__cudart_i2opi_f", 28
_FRAME_ALIGNMENT = 16


def remarks_on(kernel: Any) -> dict[str, Any] | None:
    """The remarks on a kernel that numba-cuda has just compiled. None if it is not understood."""
    try:
        return _remarks(kernel)
    except Exception:  # A kernel that runs must not be lost for want of advice.
        logging.getLogger("nbtune").debug("no advice on %s", kernel.entry_name, exc_info=True)
        return None


def _remarks(kernel: Any) -> dict[str, Any]:
    ptx, code = kernel.library.get_asm_str(), TypedFunction(kernel.type_annotation, {})
    has_float64 = ".f64" in ptx and any(_TRIG_FACTOR not in op for op in _FLOAT64.findall(ptx))
    is_promoted = has_float64 and is_float32_kernel(kernel.argument_types)
    frames = [-(-int(size) // _FRAME_ALIGNMENT) * _FRAME_ALIGNMENT for size in _FRAME.findall(ptx)]
    arrays = sorted(dict(_local_arrays(code)).items(), key=lambda array: -array[1])
    return {
        "float64": [
            code.place(source.line) | {"name": source.name, "type": source.narrow_type}
            for source in (promotions(code) if is_promoted else ())
        ],
        "arrays": [code.place(line) | {"bytes": size} for line, size in arrays],
        "array_bytes": _array_bytes(ptx) if frames and arrays else 0,
        "frame_bytes": None if kernel.debug or _FOREIGN_CALL.search(ptx) else sum(frames),
    }


def _array_bytes(ptx: str) -> int:
    """The local memory in the PTX, less that of CUDA's mathematical functions."""
    own = (text for text in _FUNCTION.split(ptx) if "__internal_" not in text.partition("\n")[0])
    return sum(
        max(int(frame[1]) - _TRIG_BYTES * (f", {_TRIG_TABLE};" in text), 0)
        for text in own
        if (frame := _FRAME.search(text))
    )


def _local_arrays(kernel: TypedFunction) -> Iterator[tuple[Line, int]]:
    for function in kernel.reached():
        for statement, call in function.calls():
            if function.callee(call) is numba_cuda().local.array and (line := line_of(statement)):
                shape = function.type(dict(call.kws).get("shape") or call.args[0])
                sizes = shape if is_a(shape, "BaseTuple") else [shape]
                bits = getattr(function.type(statement.target).dtype, "bitwidth", 8)
                yield line, math.prod(size.literal_value for size in sizes) * bits // 8
