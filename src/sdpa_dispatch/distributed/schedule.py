"""The blocks of the score matrix that a rank computes at each step round the ring."""

import functools
from typing import NamedTuple

from ..core.band import Band
from .shards import Chunk, chunks_of


class Pattern(NamedTuple):
    ranks: int
    layout: str
    queries: int  # in one shard
    keys: int
    left: int | None
    right: int | None


class Block(NamedTuple):
    rows: slice
    keys: slice
    window: tuple[int | None, int | None]  # top-left aligned, within the block


@functools.lru_cache(maxsize=64)
def schedule(pattern: Pattern, rank: int) -> list[list[Block]]:
    """At step s a rank holds the keys of the rank s places before it. All ranks take the same number of steps,
    and stop when no rank needs keys from further away."""

    def blocks(holder: int, step: int) -> list[Block]:
        source = (holder - step) % pattern.ranks
        if pattern.left is None and pattern.right is None:
            return [Block(slice(0, pattern.queries), slice(0, pattern.keys), (None, None))]
        pairs = (
            _block(rows, keys, pattern)
            for rows in chunks_of(holder, pattern.ranks, pattern.queries, pattern.layout)
            for keys in chunks_of(source, pattern.ranks, pattern.keys, pattern.layout)
        )
        return [block for block in pairs if block is not None]

    steps = range(pattern.ranks)
    last = max((step for step in steps if any(blocks(holder, step) for holder in steps)), default=0)
    return [blocks(rank, step) for step in range(last + 1)]


def _block(rows: Chunk, keys: Chunk, pattern: Pattern) -> Block | None:
    """The part of two chunks' product that the band crosses."""
    # A key is live where lowest <= key - row <= highest, both counted within their chunks.
    band = Band(rows.length, keys.length, rows.position - keys.position, pattern.left, pattern.right)
    lowest, highest = band.low, band.high
    first_row, first_key = max(0, -highest), max(0, lowest)
    end_row, end_key = min(rows.length, keys.length - lowest), min(keys.length, rows.length + highest)
    if first_row >= end_row or first_key >= end_key:
        return None
    left, right = first_key - first_row - lowest, highest - first_key + first_row
    return Block(
        slice(rows.local + first_row, rows.local + end_row),
        slice(keys.local + first_key, keys.local + end_key),
        (
            None if left >= end_row - first_row - 1 else left,
            None if right >= end_key - first_key - 1 else right,
        ),
    )
