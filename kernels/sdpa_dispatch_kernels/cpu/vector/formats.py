"""Reading and writing torch's dtypes. Narrow floats are computed with as float32."""

import torch

from . import ir
from .ir import F16, F32, F64, I8, I16, I32, I64, Value, where
from .memory import Pointer

# LLVM would call helpers that nobody links for narrow floats, so they are held as their bits.
STORED = {
    torch.float64: F64,
    torch.float32: F32,
    torch.float16: I16,
    torch.bfloat16: I16,
    torch.float8_e4m3fn: I8,
    torch.bool: I8,
    torch.uint8: I8,
    torch.int8: I8,
    torch.int16: I16,
    torch.int32: I32,
    torch.int64: I64,
}


def read(source: Pointer, dtype: torch.dtype, count: int, lanes: int) -> Value:
    """Exactly `count` elements, followed by zeros."""
    return decode(ir.resized(source.load(count), lanes), dtype)


def write(target: Pointer, dtype: torch.dtype, count: int, values: Value) -> None:
    """The first `count` lanes, rounded to the nearest."""
    target[0] = ir.resized(encode(values, dtype), count)


def decode(stored: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        return (stored.to(I32, is_signed=False) << 16).view(F32)
    if dtype == torch.float16:
        return stored.view(F16).to(F32) if ir.target().converts_float16 else _from_float16(stored)
    if dtype == torch.float8_e4m3fn:
        # In a float16's fields these bits mean 1/256 of the number. Only the NaN carries into the exponent's top bit.
        bits = (stored.to(I16) << 7) & ~0x4000
        return decode(bits | ((bits + 0x80) & 0x4000), torch.float16) * 256
    if dtype.is_floating_point:
        return stored
    return (stored.to(I32, dtype.is_signed) if stored.type.bits < 32 else stored).to(F32)


def encode(values: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        bits = values.view(I32)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return where(values == values, nearest, 0x7FC0).to(I16)
    if dtype == torch.float16:
        return values.to(F16).view(I16) if ir.target().converts_float16 else _to_float16(values)
    return values.to(STORED[dtype])


_REBIAS = (127 - 15) << 23  # between the exponents of float32 and float16


def _from_float16(stored: Value) -> Value:
    bits = stored.to(I32)
    size = bits & 0x7FFF
    normal = (size << 13) + where(size >= 0x7C00, ir.constant(2 * _REBIAS, I32), _REBIAS)
    subnormal = (size.to(F32) * 2.0**-24).view(I32)
    return (where(size < 0x400, subnormal, normal) | (bits & -(2**31))).view(F32)


def _to_float16(values: Value) -> Value:
    size = abs(values)
    bits = size.view(I32)
    normal = (bits - _REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).view(I32) - 0x3F000000  # the sum rounds to a multiple of 2**-24
    finite = where(size < 2.0**-14, subnormal, ir.minimum(normal, 0x7C00))
    return (where(values == values, finite, 0x7E00) | ((values.view(I32) >> 16) & 0x8000)).to(I16)
