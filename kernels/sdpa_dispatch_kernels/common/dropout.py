"""Dropout as a hash of the seed and of an element's head, row and key.

No counter runs over the elements, so none can wrap, and any tiling in either orientation draws the same
pattern. `sdpa_dispatch.core.dropout` computes the same function with tensor operations.
"""

import triton
import triton.language as tl

FIRST_MULTIPLIER = tl.constexpr(0x7FEB352D)
SECOND_MULTIPLIER = tl.constexpr(0x846CA68B - 2**32)


@triton.jit
def hash32(word: tl.tensor) -> tl.tensor:
    """A bijection of int32 in which each input bit reaches every output bit."""
    word = tl.mul(word ^ ((word >> 16) & 0xFFFF), FIRST_MULTIPLIER, sanitize_overflow=False)
    word = tl.mul(word ^ ((word >> 15) & 0x1FFFF), SECOND_MULTIPLIER, sanitize_overflow=False)
    return word ^ ((word >> 16) & 0xFFFF)


@triton.jit
def head_seeds(seed: tl.tensor, flat_head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return hash32(tl.load(seed) ^ flat_head), hash32(tl.load(seed + 1) ^ flat_head)


@triton.jit
def is_kept(row_seeds: tl.tensor, key_seeds: tl.tensor, dropout_threshold: tl.tensor) -> tl.tensor:
    # The full hash runs once per row and once per key, which leaves six operations per element.
    word = tl.mul(hash32(row_seeds) ^ hash32(key_seeds), FIRST_MULTIPLIER, sanitize_overflow=False)
    return tl.mul(word ^ (word >> 15), SECOND_MULTIPLIER, sanitize_overflow=False) >= dropout_threshold
