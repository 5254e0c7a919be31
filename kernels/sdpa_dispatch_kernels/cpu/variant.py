"""What a kernel is compiled for, and the sizes of its tiles."""

from typing import NamedTuple

import torch

from .vector.target import Target

TILE_KEYS = 128
MAX_DECODE_Q_LEN = 8  # a sequence with more rows goes to the forward kernel
DECODE_ROWS = 32  # in one job, of one or several KV heads
MIN_SPLIT_KEYS = 128
OCTAVE_BITS = 3  # Splits double in length after each 2**3 of them, so even a huge cache has few.
PANEL_VECTORS = 3
WORTH_A_THREAD = 2**19  # multiply-adds. Fewer take about as long as waking a core that shares no cache.
READING_A_KEY = 6  # costs as much as multiplying it with so many rows
_BLOCK_BYTES = 192 * 1024  # of a block's rows, which should stay in L2


class Coding(NamedTuple):
    """How quantised keys or values are stored."""

    kind: str
    groups: int  # of channels that share a scale
    scale_dtype: torch.dtype
    zero_point_groups: int = 0
    zero_point_dtype: torch.dtype | None = None


class Variant(NamedTuple):
    """All else is an argument: sizes, strides, the scale, windows, sinks, lengths, packing and pages."""

    dtype: torch.dtype
    dim: int
    value_dim: int
    mask_dtype: torch.dtype | None = None
    has_dropout: bool = False
    has_softcap: bool = False
    has_alibi: bool = False
    is_listed: bool = False
    key_coding: Coding | None = None
    value_coding: Coding | None = None
    has_mask_grad: bool = False


class Tiling(NamedTuple):
    """Forward and backward give each query row a lane. A panel is a few vectors of rows, and a block a few panels."""

    lanes: int
    panel_rows: int
    forward_rows: int  # in a block, at most
    backward_rows: int

    @classmethod
    def of(cls, dtype: torch.dtype, channels: int, target: Target) -> "Tiling":
        """`channels` is the sum of the two head dims."""
        itemsize = max(dtype.itemsize, 4)
        lanes = target.vector_bytes // itemsize
        panel = PANEL_VECTORS * lanes

        def fitting(copies: float, most: int) -> int:
            return max(int(min(_BLOCK_BYTES / (copies * channels * itemsize), most)) // panel, 1) * panel

        return cls(lanes, panel, fitting(1, 192), fitting(1.25, 96))
