"""The dropout pattern: a hash of a seed and of each weight's head, row and key.

It is the function that the Triton kernels compute, so math, cpu, flash and efficient drop the same weights,
and a backward pass can draw any part of the pattern again.
"""

import torch
from torch import Tensor

from sdpa_dispatch_kernels.request import dropout_terms

_FIRST_MULTIPLIER = 0x7FEB352D
_SECOND_MULTIPLIER = 0x846CA68B - 2**32


def draw_seed(device: torch.device) -> Tensor:
    """Two words from torch's generator. They stay on the device, so each replay of a CUDA graph draws anew."""
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device)


def is_kept(seed: Tensor, flat_heads: Tensor, rows: Tensor, keys: Tensor, dropout_p: float) -> Tensor:
    """Takes int32 indices that broadcast together. A flat head is `batch * H + head`."""
    row_words = _scramble(_scramble(seed[0] ^ flat_heads) ^ rows)
    key_words = _scramble(_scramble(seed[1] ^ flat_heads) ^ keys)
    words = (row_words ^ key_words).mul_(_FIRST_MULTIPLIER)
    words ^= words >> 15
    return words.mul_(_SECOND_MULTIPLIER) >= dropout_terms(dropout_p)[0]


def _scramble(words: Tensor) -> Tensor:
    words = (words ^ ((words >> 16) & 0xFFFF)) * _FIRST_MULTIPLIER
    words = (words ^ ((words >> 15) & 0x1FFFF)) * _SECOND_MULTIPLIER
    return words ^ ((words >> 16) & 0xFFFF)
