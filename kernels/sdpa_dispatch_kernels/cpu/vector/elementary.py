"""exp, log2 and tanh of float32 or float64 vectors. Each keeps a NaN."""

import math
from collections.abc import Sequence

from . import ir
from .ir import I32, I64, Type, Value, fma, where

LOG2_E = math.log2(math.e)
# (2**f - 1) / f for |f| <= 1/2. The least relative error of 2**f at this degree, 9e-8.
_QUICK_SERIES = (0.6931469776, 0.2402224208, 0.05550733744, 0.009671512688, 0.001326472725)


def _layout(type: Type) -> tuple[Type, int, int]:
    """The integer of the same width, the bits of the mantissa and the bias of the exponent."""
    return (I32, 23, 127) if type.bits == 32 else (I64, 52, 1023)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = ir.constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _taylor_series(type: Type) -> list[float]:
    return [math.log(2) ** power / math.factorial(power) for power in range(1, 8 if type.bits == 32 else 14)]


def _split_power(x: Value, factor: float) -> tuple[Value, Value]:
    """2**n and f, for `x * factor = n + f` with a whole n. 2**n is exactly 0 below the normal numbers."""
    integer, mantissa, bias = _layout(x.type)
    x = ir.maximum(-bias / factor, x)
    rounder = 1.5 * 2**mantissa + bias  # adding it leaves n's biased exponent in the low bits
    rounded = fma(x, factor, rounder)
    return (rounded.view(integer) << mantissa).view(x.type), fma(x, factor, rounder - rounded)


def exp(x: Value) -> Value:
    """For x <= 0. It is exactly 1 at 0, and 0 at -inf."""
    power, fraction = _split_power(x, LOG2_E)
    series = _QUICK_SERIES if x.type.bits == 32 else _taylor_series(x.type)
    return fma(power * fraction, _polynomial(fraction, series), power)


def exp2(x: Value) -> Value:
    """For x <= 0."""
    power, fraction = _split_power(x, 1.0)
    return fma(power * fraction, _polynomial(fraction, _taylor_series(x.type)), power)


def expm1(x: Value, factor: float = 1.0) -> Value:
    """exp(factor * x) - 1 for x <= 0. It keeps its relative precision near 0."""
    power, fraction = _split_power(x, factor * LOG2_E)
    return fma(power, fraction * _polynomial(fraction, _taylor_series(x.type)), power - 1)


def tanh(x: Value) -> Value:
    below_zero = expm1(-abs(x), 2)
    return ir.intrinsic("copysign", below_zero / (below_zero + 2), x)


def log2(x: Value) -> Value:
    """For a finite x above 0."""
    integer, mantissa, bias = _layout(x.type)
    exponent = ((x * math.sqrt(2)).view(integer) >> mantissa) - bias
    near_one = (x.view(integer) - (exponent << mantissa)).view(x.type)
    ratio = (near_one - 1) / (near_one + 1)
    atanh_series = [2 * LOG2_E / power for power in range(1, 10 if x.type.bits == 32 else 22, 2)]
    return where(x == x, fma(ratio, _polynomial(ratio * ratio, atanh_series), exponent.to(I32).to(x.type)), x)
