"""Decodes quantised elements to the same bits as `dequantize`, with operators that torch vectorises."""

import sys

import torch
from torch import Tensor

from sdpa_dispatch_kernels.request import Quantization

from ...quantization import decode


def decoded(codes: Tensor, quantization: Quantization, dtype: torch.dtype) -> Tensor:
    kind = quantization.kind
    if kind == "fp8_e4m3" and not _has_nan(codes):
        codes = _from_fp8(codes)
    elif kind in ("int4", "uint4") and sys.byteorder == "little":
        codes, quantization = _unpacked(codes, is_signed=kind == "int4"), quantization._replace(kind="int8")
    return decode(codes, quantization, dtype)


def _has_nan(fp8: Tensor) -> bool:
    return int(fp8.view(torch.uint8).bitwise_or(0x80).amax()) == 0xFF


def _from_fp8(fp8: Tensor) -> Tensor:
    """Moved into a float16's fields, the bits of a number mean 1/256 of it, subnormal or not."""
    bits = fp8.view(torch.int8).to(torch.int16, memory_format=torch.contiguous_format)
    # Widening has copied the sign into what becomes the top bit of the exponent.
    return bits.mul_(2**7).bitwise_and_(~0x4000).view(torch.float16).float().mul_(256)


def _unpacked(pairs: Tensor, is_signed: bool) -> Tensor:
    """Each byte is widened to two, with a code in each."""
    wide = pairs.view(torch.uint8).to(torch.int16, memory_format=torch.contiguous_format)
    codes = wide.bitwise_or_(wide * 2**4).bitwise_and_(0x0F0F).view(torch.int8)
    return codes.bitwise_xor_(8).sub_(8) if is_signed else codes
