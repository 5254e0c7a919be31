"""The sizes that tiles are cut to. The memory estimate reads them too."""

import torch

TILE_ROWS = 128
SCORES_PER_THREAD = 2**19  # in a tile: enough to hide the cost of its Python
MASK_MOD_SCORES = 2**17  # scores for each call of a mask function, or one head's if that is more

CHUNK_PER_THREAD = 2**18  # elements of K or V: a chunk is still in cache when it is multiplied
_LEAST_CHUNK = 2**15
_CHUNKS_IN_CACHE = 32  # at least, so that decoding one adds little to the memory of a small cache


def _workers(device_kind: str) -> int:
    """An accelerator counts as this many threads, which makes a tile worth its launches."""
    return torch.get_num_threads() if device_kind == "cpu" else 32


def scores(device_kind: str) -> int:
    return SCORES_PER_THREAD * _workers(device_kind)


def mask_mod_scores(device_kind: str) -> int:
    return MASK_MOD_SCORES * _workers(device_kind)


def chunk(device_kind: str, codes: int | None) -> int:
    """The elements of K or V to convert at a time. `codes` counts those of the whole, if it is quantised."""
    most = CHUNK_PER_THREAD * _workers(device_kind)
    return most if codes is None else min(most, max(codes // _CHUNKS_IN_CACHE, _LEAST_CHUNK))
