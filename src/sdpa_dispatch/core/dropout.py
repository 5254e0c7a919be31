"""The dropout pattern: a hash of a seed and of each weight's head, row and key.

It is the function that the Triton kernels compute, so math, cpu, flash and efficient drop the same weights,
and a backward pass can draw any part of the pattern again.
"""

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import dropout_terms

_FIRST_MULTIPLIER = 0x7FEB352D
_SECOND_MULTIPLIER = 0x846CA68B - 2**32


def draw_seed(device: torch.device) -> Tensor:
    """Two words from torch's generator. They stay on the device, so each CUDA graph replay draws anew."""
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device)


def is_kept(seed: Tensor, flat_heads: Tensor, rows: Tensor, keys: Tensor, dropout_p: float) -> Tensor:
    """Takes int32 indices that broadcast together. A flat head is `batch * H + head`."""
    row_words, key_words = row_and_key_words(seed, flat_heads, rows, keys)
    return mix_(row_words ^ key_words) >= dropout_terms(dropout_p)[0]


def with_head_offset(seed: Tensor, heads: int) -> Tensor:
    """The seed for a slice of a call, which starts so many flat heads into it."""
    return torch.cat([seed[:2], seed[2:].sum(0, keepdim=True, dtype=torch.int32) + heads])


def row_and_key_words(seed: Tensor, flat_heads: Tensor, rows: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """The expensive part of the hash, computed once for each row and each key."""
    if len(seed) > 2:
        flat_heads = flat_heads + seed[2]
    return _scramble(_scramble(seed[0] ^ flat_heads) ^ rows), _scramble(
        _scramble(seed[1] ^ flat_heads) ^ keys
    )


def mix_(words: Tensor, spare: Tensor | None = None) -> Tensor:
    """Turns `row word ^ key word` into the hash of that weight, in place. `spare` saves an allocation."""
    words.mul_(_FIRST_MULTIPLIER)
    words ^= torch.bitwise_right_shift(words, 15, out=spare)
    return words.mul_(_SECOND_MULTIPLIER)


def _scramble(words: Tensor) -> Tensor:
    words = (words ^ ((words >> 16) & 0xFFFF)) * _FIRST_MULTIPLIER
    words = (words ^ ((words >> 15) & 0x1FFFF)) * _SECOND_MULTIPLIER
    return words ^ ((words >> 16) & 0xFFFF)
