"""Mathematical functions of float32 and float64 values.

CUDA has them in libdevice. On the CPU, exp, log, tanh, erf and their kin are written out here,
without branches, so that they cost the same for a vector as for a scalar; the rest call the C
library for each lane. The coefficients are weighted minimax fits. The results are within 2 ulp, and
within 4 for expm1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from .._codegen import Value, bitcast, cast, each_lane, fma, lanes_from, lanewise, on_cuda, where
from .._codegen.internals import CPU_FEATURES
from .._codegen.values import I32, call, permute

# fmt: off
# By itemsize, lowest power first. (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2:
_EXP = {
    4: (0.499999933, 0.166665202, 0.0416684042, 0.00836877348, 0.0013814261),
    8: (0.5000000000000011, 0.16666666666666424, 0.04166666666652719, 0.008333333333487146,
        0.0013888888944372897, 0.00019841269522783968, 2.4801492347704234e-05,
        2.7557571462380918e-06, 2.763051339237169e-07, 2.500494479771726e-08),
}
# (tanh(x) - x) / x**3 in x**2, for |x| <= 0.625:
_TANH = {
    4: (-0.333332838, 0.133314878, -0.0537432477, 0.0206498565, -0.00571629496),
    8: (-0.33333333333332876, 0.13333333333264744, -0.053968253932413585, 0.021869487600571218,
        -0.008863221302806177, 0.0035919914495259543, -0.0014549699025618466,
        0.0005863507388441854, -0.00022862993974419505, 7.721564649214207e-05,
        -1.6105912139735175e-05),
}
# erf(x) / x - 1 in x**2, for |x| <= 1:
_ERF_NEAR = {
    4: (0.128379166, -0.376126271, 0.112836001, -0.0268544407, 0.00518952785, -0.000802077424,
        7.88889488e-05),
    8: (0.12837916709551256, -0.3761263890318355, 0.11283791670945248, -0.026866170643275396,
        0.005223977607417151, -0.0008548325989412662, 0.00012055295312501329,
        -1.4924744518484713e-05, 1.644751598723832e-06, -1.6209163631534033e-07,
        1.3722925758031054e-08, -7.801099010234331e-10),
}
# log(erfc(1 + t)) in t, up to where erf rounds to 1:
_ERF_FAR = {
    4: (-1.84960562, -2.63895847, -0.84322769, -0.0410244089, 0.00902557751, -0.00115073345),
    8: (-1.8496055099332482, -2.6389675142347744, -0.8431072563594747, -0.04156109802395097,
        0.010033825168661087, -0.001977901158788217, 0.00023731623553730017,
        2.6296798566423553e-05, -2.719975698288408e-05, 9.672314780084524e-06,
        -2.1327569764456676e-06, 2.053332422193501e-07, 5.7769067236577094e-08,
        -3.3310159832834206e-08, 8.499843994930744e-09, -1.3161840685252704e-09,
        1.1905936160576774e-10, -4.854138129246867e-12),
}
# fmt: on
_ERF_SATURATES = {4: 4.0, 8: 6.0}
# log(2) as a short head, whose product with an exponent is exact, and the rest.
_LOG2 = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}

_LLVM_HAS = ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign")


def function(name: str, *operands: Value) -> Value:
    """The C library's function of that name."""
    if not on_cuda():
        if name in _LLVM_HAS:
            return lanewise(name, *operands)
        if name in _VECTORISED:
            return _VECTORISED[name](*operands)
    symbol = "__nv_" * on_cuda() + name + "f" * (operands[0].dtype == np.float32)

    def scalar(*values: Value) -> list[Value]:
        result = call(symbol, values[0].ir.type, *(value.ir for value in values))
        return [values[0].like(result)]

    return each_lane(scalar, *operands)[0]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = fma(x, result, coefficient)
    return result


def _limits(x: Value) -> np.finfo[Any]:
    return np.finfo(f"f{x.dtype.itemsize}")


def _integers(x: Value) -> np.dtype:
    return np.dtype(f"i{x.dtype.itemsize}")


def _scale_avx512(x: Value, exponent: Value) -> Value:
    width, lanes = 64 // x.dtype.itemsize, x.lanes or 1
    if lanes > width:
        half = lanes // 2
        low, high = (
            _scale_avx512(lanes_from(x, at, half), lanes_from(exponent, at, half))
            for at in (0, half)
        )
        return x.like(permute(low.ir, high.ir, range(lanes)))
    name = f"llvm.x86.avx512.mask.scalef.p{'s' if width == 16 else 'd'}.512"
    every_lane, current_rounding = ir.IntType(width)(-1), I32(4)
    return x.like(call(name, x.ir.type, x.ir, exponent.ir, x.ir, every_lane, current_rounding))


def _exp_in_range(x: Value, is_normal: bool = True) -> Value:
    """exp(x) = exp(r) * 2**n. Unless the result `is_normal`, x may be a little past either end."""
    size, info = x.dtype.itemsize, _limits(x)
    # Two factors make a 2**n that is out of range, when its product with exp(r) is not.
    bias = (info.maxexp - 1) * (1 if is_normal else 2)
    # Adding this pushes the fraction out of the mantissa, and leaves n + bias in its low bits.
    shift = info.dtype.type(1.5 * 2.0**info.nmant + bias)
    shifted = fma(x, 1 / math.log(2), shift)
    n = shifted - shift
    r = fma(n, -_LOG2[size][1], fma(n, -_LOG2[size][0], x))
    mantissa = _polynomial(r, (1.0, 1.0, *_EXP[size]))
    if "avx512f" in CPU_FEATURES and (x.lanes or 1) * size in (64, 128, 256, 512, 1024):
        return _scale_avx512(mantissa, n)
    biased = bitcast(shifted, f"u{size}")
    for exponent in [biased] if is_normal else [biased >> 1, biased - (biased >> 1)]:
        mantissa = mantissa * bitcast(exponent << info.nmant, x.dtype)
    return mantissa


def _at_most(x: Value, limit: float) -> Value:
    return where(x > limit, limit, x)  # keeps NaN


def _exp(x: Value) -> Value:
    info = _limits(x)
    # Lanes that vanish compute exp(0): underflow is slow on many processors, and masks are common.
    vanishes = x < (info.minexp - info.nmant - 1) * math.log(2)
    bounded = where(vanishes, 0.0, _at_most(x, (info.maxexp + 1) * math.log(2)))
    return where(vanishes, 0.0, _exp_in_range(bounded, is_normal=False))


def _log(x: Value) -> Value:
    """log(2**n * (1 + f)) = n log(2) + 2 atanh(f / (2 + f)), with 1 + f within sqrt(2) of 1."""
    size, info, integers = x.dtype.itemsize, _limits(x), _integers(x)
    subnormal = x < float(info.tiny)
    bits = bitcast(where(subnormal, x * 2.0**info.nmant, x), integers)
    exponent = (bits - int(info.dtype.type(math.sqrt(0.5)).view(integers))) >> info.nmant
    f = bitcast(bits - (exponent << info.nmant), x.dtype) - 1.0
    n = cast(cast(exponent, np.int32), x.dtype)
    n = where(subnormal, n - float(info.nmant), n)
    s = f / (f + 2.0)
    series = [2 / (2 * k + 3) for k in range({4: 4, 8: 10}[size])]
    half_square = f * f * 0.5
    tail = s * fma(s * s, _polynomial(s * s, series), half_square)
    result = fma(n, _LOG2[size][0], f - (half_square - fma(n, _LOG2[size][1], tail)))
    result = where(x < math.inf, result, x)
    return where(x <= 0.0, where(x == 0.0, -math.inf, x * 0.0 + math.nan), result)


def _tanh(x: Value) -> Value:
    size = _at_most(abs(x), 20.0)
    near = fma(size * size * size, _polynomial(size * size, _TANH[x.dtype.itemsize]), size)
    far = 1.0 - 2.0 / (_exp_in_range(size + size) + 1.0)
    return lanewise("copysign", where(size < 0.625, near, far), x)


def _erf(x: Value) -> Value:
    itemsize = x.dtype.itemsize
    size = _at_most(abs(x), _ERF_SATURATES[itemsize])
    near = fma(size, _polynomial(size * size, _ERF_NEAR[itemsize]), size)
    far = 1.0 - _exp_in_range(_polynomial(size - 1.0, _ERF_FAR[itemsize]))
    return lanewise("copysign", where(size < 1.0, near, far), x)


def _expm1(x: Value) -> Value:
    near = fma(x * x, _polynomial(x, _EXP[x.dtype.itemsize]), x)
    return where(abs(x) < math.log(2) / 2, where(x == 0.0, x, near), _exp(x) - 1.0)


def _log1p(x: Value) -> Value:
    """log(1 + x), and the first-order effect of what that sum rounds away."""
    rounded = x + 1.0
    lost = (x - (rounded - 1.0)) / rounded
    return where(rounded == 1.0, x, _log(rounded) + where(abs(lost) < 1.0, lost, 0.0))


_VECTORISED: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log2": lambda x: _log(x) / math.log(2),
    "log10": lambda x: _log(x) / math.log(10),
    "tanh": _tanh,
    "erf": _erf,
}
