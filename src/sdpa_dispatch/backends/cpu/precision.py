"""The dtype that a pass computes in."""

from functools import cache

import torch

HALVES = (torch.float16, torch.bfloat16)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of softmax and of sums."""
    return dtype if dtype is torch.float64 else torch.float32


def forward_dtype(dtype: torch.dtype, rows_per_kv_head: int) -> torch.dtype:
    """The dtype to attend in. A single row is a matrix-vector product, which is slow in half precision."""
    if dtype not in HALVES or (rows_per_kv_head > 1 and has_fast_products(dtype)):
        return dtype
    return torch.float32


@cache
def has_fast_products(dtype: torch.dtype) -> bool:
    """Whether the processor multiplies matrices of this half-precision dtype without converting them."""
    features = ("amx_fp16",) if dtype is torch.float16 else ("amx_bf16", "avx512_bf16")
    return any(map(torch.cpu.get_capabilities().get, features))
