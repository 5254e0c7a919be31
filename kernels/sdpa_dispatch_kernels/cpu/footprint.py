"""An estimate of forward's scratch memory, for `explain`, which compiles nothing."""

import torch

from .variant import DECODE_ROWS, MAX_DECODE_Q_LEN, MIN_SPLIT_KEYS, TILE_KEYS, Tiling
from .vector.target import Target

_WORTH_A_THREAD = 2**18  # multiply-adds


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
    """`units` are the KV heads of all batches, and `channels` the sum of the head dims.

    It counts the buffer that the calling thread keeps, as far as the call uses it.
    """
    tiling = Tiling.of(dtype, channels, target)
    products = units * (group * rows + 6) * keys * channels  # Reading a key costs as much as 6 rows.
    threads = max(min(products // _WORTH_A_THREAD, torch.get_num_threads()), 1)
    if rows > MAX_DECODE_Q_LEN and not is_listed:
        block = tiling.forward_rows * (channels + 9)
        elements = threads * (block + TILE_KEYS * (channels + 32 + tiling.panel_rows))
    else:
        job_rows = min(group * (1 if is_listed else rows), DECODE_ROWS)
        slot = _count_splits(keys) * job_rows * (value_dim + 2 * tiling.lanes)
        tiles = DECODE_ROWS * (channels - value_dim + TILE_KEYS + 48)
        elements = threads * (tiles + slot) + min(units, threads - 1) * slot
    return elements * max(dtype.itemsize, 4)


def _count_splits(keys: int) -> int:
    """After the first 16, splits double in length every 8."""
    last = max(keys - 1, 0) // MIN_SPLIT_KEYS
    doublings = max(last.bit_length() - 4, 0)
    return 8 * doublings + (last >> doublings) + 1
