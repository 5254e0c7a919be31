"""Decodes quantised elements to the same bits as `dequantize`, with operators that torch vectorises."""

import sys

import torch
from torch import Tensor

from ...quantization import QuantizedTensor, one_code_each


def dequantized(stored: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    return stored.scaled(unpacked(stored.kind, stored.data), dtype)


def unpacked(kind: str, data: Tensor) -> Tensor:
    """One number for each code."""
    if data.is_cpu and kind == "fp8_e4m3" and not _has_nan(data):
        return _from_fp8(data)
    if data.is_cpu and kind in ("int4", "uint4") and sys.byteorder == "little":
        return _from_pairs(data, is_signed=kind == "int4")
    return one_code_each(kind, data)


def _has_nan(fp8: Tensor) -> bool:
    return int(fp8.view(torch.uint8).bitwise_or(0x80).amax()) == 0xFF


def _from_fp8(fp8: Tensor) -> Tensor:
    """Moved into a float16's fields, the bits of a number mean 1/256 of it, subnormal or not."""
    bits = fp8.view(torch.int8).to(torch.int16, memory_format=torch.contiguous_format)
    # Widening has copied the sign into what becomes the top bit of the exponent.
    return bits.mul_(2**7).bitwise_and_(~0x4000).view(torch.float16).float().mul_(256)


def _from_pairs(pairs: Tensor, is_signed: bool) -> Tensor:
    """Each byte is widened to two, with a code in each."""
    wide = pairs.view(torch.uint8).to(torch.int16, memory_format=torch.contiguous_format)
    codes = wide.bitwise_or_(wide * 2**4).bitwise_and_(0x0F0F).view(torch.int8)
    return codes.bitwise_xor_(8).sub_(8) if is_signed else codes
