"""An estimate of forward's scratch memory, for `explain`, which compiles nothing."""

import torch

from .variant import (
    CPU_MAX_DECODE_Q_LEN,
    DECODE_BLOCK_ROWS,
    KEY_LOAD_COST,
    MIN_COST_PER_THREAD,
    MIN_SPLIT_KEYS,
    OCTAVE_BITS,
    TILE_KEYS,
    Tiling,
)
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
    has_key_indices: bool,
) -> int:
    """`units` are the KV heads of all batches, and `channels` the sum of the head dims.

    It counts the buffer that the calling thread keeps, as far as the call uses it.
    """
    tiling = Tiling.of(dtype, channels, target)
    products = units * (group * rows + KEY_LOAD_COST) * keys * channels
    threads = max(min(products // MIN_COST_PER_THREAD, torch.get_num_threads()), 1)
    if rows > CPU_MAX_DECODE_Q_LEN and not has_key_indices:
        block = tiling.forward_rows * (channels + 9)
        elements = threads * (block + TILE_KEYS * (channels + 32 + tiling.panel_rows))
    else:
        task_rows = min(group * (1 if has_key_indices else rows), DECODE_BLOCK_ROWS)
        slot = _count_splits(keys) * task_rows * (value_dim + 2 * tiling.lanes)
        tiles = DECODE_BLOCK_ROWS * (channels - value_dim + TILE_KEYS + 48)
        # The last units are split among threads and have a slot each. For the others, each thread has one.
        slots = units if units < threads else 2 * threads - 1
        elements = threads * tiles + slots * slot
    return elements * max(dtype.itemsize, 4)


def _count_splits(keys: int) -> int:
    """As `splits.count_splits`, in plain numbers."""
    last = max(keys - 1, 0) // MIN_SPLIT_KEYS
    doublings = max(last.bit_length() - 1 - OCTAVE_BITS, 0)
    return (doublings << OCTAVE_BITS) + (last >> doublings) + 1
