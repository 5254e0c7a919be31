"""The sizes that the paths work to. The memory estimate reads them too."""

import torch

DECODE_ROWS = 16  # so few read their keys for longer than they compute

# Costs are in multiply-adds of one thread. Only their rough sizes matter.
CALL = 2_000_000  # slicing a block, building its bias and calling an operator
READ_ROWS = 8  # reading a key costs as much as multiplying it with so many rows
PLANNING = 16 * CALL  # a call that is cheaper than this could not win back reading its mask
SPLITTING = 128 * CALL  # below this, the fused operator takes longer on the blocks than on the whole

BIAS_ENTRIES = 2**22  # built at a time
TALL = 768  # from so many rows, the operator works on its largest and fastest tiles
STACKED_WINDOW = 768  # keys. By 1,024, stacks gain next to nothing over tall blocks.
STACK_ROWS = 1024  # in one call, whose output is then copied

SCORES_PER_THREAD = 2**19  # in a tile: enough to hide the cost of its Python
TILE_ROWS = 128

CHUNK_PER_THREAD = 2**18  # elements of K or V: a chunk is still in cache when it is multiplied
KEYS_PER_LINE = 8  # in a chunk, at least, for each query row of its KV head: or merging outputs would show
_LEAST_CHUNK = 2**15
_CHUNKS_IN_CACHE = 32  # at least, so that decoding one adds little to the memory of a small cache


def workers(device_kind: str) -> int:
    """An accelerator counts as this many threads, which makes a tile worth its launches."""
    return torch.get_num_threads() if device_kind == "cpu" else 32


def scores(device_kind: str) -> int:
    return SCORES_PER_THREAD * workers(device_kind)


def is_small(batches: int, heads: int, rows: int, keys: int, dim: int) -> bool:
    """Whether planning would cost more than it could save."""
    work = batches * heads * (rows + READ_ROWS) * keys * 2 * dim
    return work < PLANNING or work < PLANNING * torch.get_num_threads()


def runs_whole(batches: int, heads: int, rows: int, keys: int, dim: int) -> bool:
    """Whether one call of the fused operator beats a plan. Its bias is built at once, so that must fit."""
    if is_small(batches, heads, rows, keys, dim):
        return True
    scores = batches * heads * rows * keys
    return (
        rows > DECODE_ROWS
        and scores <= BIAS_ENTRIES
        and scores * 2 * dim < SPLITTING * torch.get_num_threads()
    )


def chunk(device_kind: str, codes: int | None) -> int:
    """The elements of K or V to convert at a time. `codes` counts those of the whole, if it is quantised."""
    most = CHUNK_PER_THREAD * workers(device_kind)
    return most if codes is None else min(most, max(codes // _CHUNKS_IN_CACHE, _LEAST_CHUNK))
