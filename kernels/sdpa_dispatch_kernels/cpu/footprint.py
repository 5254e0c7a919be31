"""An estimate of forward's scratch memory, for `explain`, which compiles nothing."""

import torch

from .variant import DECODE_ROWS, MAX_DECODE_Q_LEN, MIN_SPLIT_KEYS, TILE_KEYS, Tiling
from .vector.target import Target


def forward_bytes(
    dtype: torch.dtype,
    channels: int,
    value_dim: int,
    target: Target,
    *,
    units: int,
    group: int,
    rows: int,
    keys: int,
    is_listed: bool,
) -> int:
    """`units` are the KV heads of all batches, and `channels` the sum of the head dims."""
    tiling, threads = Tiling.of(dtype, channels, target), torch.get_num_threads()
    if rows > MAX_DECODE_Q_LEN and not is_listed:
        block = tiling.forward_rows * (channels + 9)
        elements = threads * (block + TILE_KEYS * (channels + 32 + tiling.panel_rows))
    else:
        splits = min(-(-keys // MIN_SPLIT_KEYS), 100)
        slot = splits * min(group * (1 if is_listed else rows), DECODE_ROWS) * (value_dim + 2 * tiling.lanes)
        tiles = DECODE_ROWS * (channels - value_dim + 3 * TILE_KEYS)
        elements = threads * (tiles + slot) + min(units, threads - 1) * slot
    return elements * max(dtype.itemsize, 4)
