"""Along a narrow window all blocks are alike, so many go to the operator as one batch of overlapping views.

Blocks then cost no call each, and can be so short that few of their scores lie outside the window.
"""

from typing import NamedTuple

from torch import Tensor

from ...core.band import Band
from .aten import VECTOR
from .blocks import Block, length, steps
from .budgets import STACK_ROWS, STACKED_WINDOW

HEIGHT = 32  # rows: the operator's smallest tile


class Stack(NamedTuple):
    """Blocks of one batch, each `HEIGHT` rows and keys on from the one before."""

    first: Block
    blocks: int

    def rows_of(self, tensor: Tensor) -> Tensor:
        """A view, with the blocks in the place of the batch."""
        return self._windows(tensor, self.first.rows)

    def keys_of(self, tensor: Tensor) -> Tensor:
        return self._windows(tensor, self.first.spans[0])

    def _windows(self, tensor: Tensor, first: slice) -> Tensor:
        tokens = tensor[self.first.batches.start, :, first.start : first.stop + (self.blocks - 1) * HEIGHT]
        return tokens.unfold(1, length(first), HEIGHT).movedim((1, -1), (0, 2))


def stacked(blocks: list[Block], band: Band) -> tuple[list[Stack], list[Block]]:
    """For a call that hides nothing but what its band does: the stacks, and the blocks that are left."""
    if band.high - band.low >= STACKED_WINDOW:
        return [], blocks
    seen = band.high - band.low + HEIGHT
    width = seen + -seen % VECTOR  # The operator takes a last, partial vector one key at a time.
    last_key = band.reach(slice(0, band.rows)).stop

    def is_inner(block: Block) -> bool:
        rows = block.rows
        is_inside = rows.start + band.low >= 0 and rows.stop - HEIGHT + band.low + width <= last_key
        return is_inside and rows.start % HEIGHT == rows.stop % HEIGHT == 0

    inner = list(filter(is_inner, blocks))
    if len(inner) < 2:
        return [], blocks
    stacks = []
    for batch in steps(inner[0].batches, 1):
        for rows in steps(slice(inner[0].rows.start, inner[-1].rows.stop), STACK_ROWS):
            keys = slice(rows.start + band.low, rows.start + band.low + width)
            first = Block(batch, inner[0].heads, slice(rows.start, rows.start + HEIGHT), (keys,))
            stacks.append(Stack(first, length(rows) // HEIGHT))
    return stacks, [block for block in blocks if not is_inner(block)]
