"""torch's scalar functions over their whole domain, for a `score_mod`. None needs a helper from the C library."""

import functools
import math
from collections.abc import Callable

from . import elementary, ir
from .ir import F64, I32, I64, Value, Variable, where


def any_lane(flags: Value) -> Value:
    return flags if flags.type.lanes == 1 else lane_bits(flags) != 0


def lane_bits(flags: Value) -> Value:
    return flags.view(ir.Type(f"i{flags.type.lanes}"))


def _in_float64(function: Callable[..., Value]) -> Callable[..., Value]:
    """Rounded once at the end, a result is torch's to the bit, nearly always. T5 truncates a logarithm to a bucket."""

    @functools.wraps(function)
    def widened(*values: Value) -> Value:
        return function(*(each.to(F64) for each in values)).to(values[0].type)

    return widened


def _exponential(x: Value, of_negative: Callable[[Value], Value], base: float) -> Value:
    """The reciprocal of the largest results would be denormal, so those are scaled."""
    is_large = x > 64
    below_one = of_negative(-abs(where(is_large, x - 64, x)))
    return where(x > 0, where(is_large, ir.constant(math.pow(base, 64), x.type), 1) / below_one, below_one)


def exp(x: Value) -> Value:
    return _exponential(x, elementary.exp, math.e)


def exp2(x: Value) -> Value:
    return _exponential(x, elementary.exp2, 2.0)


def expm1(x: Value) -> Value:
    above_minus_one = elementary.expm1(-abs(x))
    return where(x > 0, -above_minus_one * exp(x), above_minus_one)


def sigmoid(x: Value) -> Value:
    below_one = elementary.exp(-abs(x))
    return where(x > 0, 1, below_one) / (1 + below_one)


def _log2(x: Value) -> Value:
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), elementary.log2(x), special)


log2 = _in_float64(_log2)
log = _in_float64(lambda x: _log2(x) * math.log(2))
log10 = _in_float64(lambda x: _log2(x) * math.log10(2))


@_in_float64
def log1p(x: Value) -> Value:
    """The last factor undoes the rounding of `1 + x`."""
    rounded = 1 + x
    return where((rounded == 1) | (x == math.inf), x, _log2(rounded) * math.log(2) * (x / (rounded - 1)))


@_in_float64
def power(base: Value, exponent: Value) -> Value:
    size = where((abs(base) == 1) | (exponent == 0), 1, exp2(exponent * _log2(abs(base))))
    is_whole, half = nearest(exponent) == exponent, exponent * 0.5
    signed = where(
        is_whole & (nearest(half) != half), ir.intrinsic("copysign", *ir.promote(size, base)), size
    )
    return where(~is_whole & (base < 0) & (base > -math.inf), math.nan, signed)


def nearest(x: Value) -> Value:
    """Ties go to even. From `whole` on, every float is an integer."""
    whole = 2.0 ** (23 if x.type.bits == 32 else 52)
    return where(abs(x) < whole, ir.intrinsic("copysign", abs(x) + whole - whole, x), x)


def floor(x: Value) -> Value:
    return where(nearest(x) > x, nearest(x) - 1, nearest(x))


def ceil(x: Value) -> Value:
    return -floor(-x)


def trunc(x: Value) -> Value:
    return ir.intrinsic("copysign", floor(abs(x)), x)


def maximum(x: Value, y: Value) -> Value:
    """NaN if either is."""
    return where(x != x, x, ir.maximum(x, y))


def minimum(x: Value, y: Value) -> Value:
    return where(x != x, x, ir.minimum(x, y))


def sign(x: Value) -> Value:
    return (x > 0).to(x.type) - (x < 0).to(x.type)


def to_integer(x: Value) -> Value:
    """Truncates. What does not fit gives the least int64, as on x86; LLVM would leave it undefined."""
    return _fptosi(where(abs(x) < 2.0**63, x, -(2.0**63)), I64)


def _fptosi(x: Value, element: ir.Type) -> Value:
    integer = element.times(x.type.lanes)
    return ir.instruction(integer, f"fptosi {x} to {integer}")


def divide(dividend: Value, divisor: Value, rounds_down: bool) -> tuple[Value, Value]:
    """The quotient and the remainder of integers. The divisor is not 0, and an int32 quotient fits."""
    dividend, divisor = ir.promote(dividend, divisor)
    if dividend.type.bits == 32:  # Exact, and unlike an integer division it has vectors.
        quotient = _fptosi(dividend.to(F64) / divisor.to(F64), I32)
    else:  # The least int64 over -1 would trap.
        safe = where(divisor == -1, 1, divisor)
        quotient = ir.instruction(dividend.type, f"sdiv {dividend}, {safe.name}")
        quotient = where(divisor == -1, -quotient, quotient)
    remainder = dividend - quotient * divisor
    if not rounds_down:
        return quotient, remainder
    is_above = (remainder != 0) & ((remainder ^ divisor) < 0)
    return where(is_above, quotient - 1, quotient), where(is_above, remainder + divisor, remainder)


def integer_power(base: Value, exponent: Value) -> Value:
    """As in torch, a negative power is 0 unless the base is 1 or -1."""
    base, exponent = ir.promote(base, exponent)
    result, factor = Variable(ir.constant(1, base.type)), Variable(base)
    bits = Variable(where(exponent < 0, exponent & 1, exponent))
    with ir.while_loop(lambda: any_lane(bits.value != 0)):
        result.value = where(bits.value & 1 != 0, result.value * factor.value, result.value)
        factor.value *= factor.value
        bits.value >>= 1
    return where((exponent < 0) & (abs(base) != 1), 0, result.value)
