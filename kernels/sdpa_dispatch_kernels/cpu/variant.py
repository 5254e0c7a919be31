"""What a kernel is compiled for, and the sizes of its tiles."""

from typing import NamedTuple

import torch

from .graph import Graph
from .vector.target import Target

TILE_KEYS = 128
CPU_MAX_DECODE_Q_LEN = 8  # a sequence with more rows goes to the forward kernel
DECODE_BLOCK_ROWS = 32  # in one task, of one or several KV heads
MIN_SPLIT_KEYS = 128
OCTAVE_BITS = 3  # Splits double in length after each 2**3 of them, so even a huge cache has few.
PANEL_VECTORS = 3
MIN_COST_PER_THREAD = 2**19  # multiply-adds. Fewer take about as long as waking a core that shares no cache.
KEY_LOAD_COST = 6  # loading a key costs as much as multiplying it with this many rows
_BLOCK_BYTES = 192 * 1024  # of a block's rows, which should stay in L2


class QuantFormat(NamedTuple):
    """How quantised keys or values are stored."""

    kind: str
    groups: int  # of channels that share a scale
    scale_dtype: torch.dtype
    zero_point_groups: int = 0
    zero_point_dtype: torch.dtype | None = None


class Variant(NamedTuple):
    """What selects a compiled kernel. Sizes, strides, the scale, windows, sinks, packing and pages are arguments."""

    dtype: torch.dtype
    dim: int
    value_dim: int
    mask_dtype: torch.dtype | None = None
    has_dropout: bool = False
    has_softcap: bool = False
    has_alibi: bool = False
    has_key_indices: bool = False
    key_format: QuantFormat | None = None
    value_format: QuantFormat | None = None
    has_mask_grad: bool = False
    score_mod: Graph | None = None
    mask_mod: Graph | None = None
    block_mask: Graph | None = None  # its function
    has_large_tensor: bool = False  # a function reads one whose offsets do not fit in an int32

    @property
    def has_mask_functions(self) -> bool:
        return self.mask_mod is not None or self.block_mask is not None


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

        def fitting(copies: float, max_rows: int) -> int:
            return max(int(min(_BLOCK_BYTES / (copies * channels * itemsize), max_rows)) // panel, 1) * panel

        return cls(lanes, panel, fitting(1, 192), fitting(1.25, 96))
