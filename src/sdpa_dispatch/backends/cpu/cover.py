"""Covers the live scores with blocks, weighing wasted scores against the cost of one more call."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from ...core.band import Band
from ...core.functions import mask_functions
from . import block_mask
from .block_mask import CELL, STRIPE
from .blocks import Block, length, steps
from .budgets import CALL, READ_ROWS, is_small, workers

# Costs are in the units of `CALL`.
_SPAN = 300_000  # slicing one more span of keys
_GATHER_ROWS = 12  # copying a key costs as much as multiplying it with so many rows
_ROWS_PER_TASK = 32  # torch's operator shares out no smaller piece of a head


def cover(call: Call, mask: Tensor | None, band: Band) -> list[Block]:
    """No two blocks share a row, and a row that is in none has no key."""
    batches, heads, rows, dim = call.query.shape
    whole = Block.whole(call.query, band.keys)
    blocks = [whole]
    if not is_small(batches, heads, rows, band.keys, dim):
        # On an accelerator, reading a mask would wait for the device.
        cells = None if mask is None or not mask.is_cpu else block_mask.live_cells(call, mask, band)
        if mask_functions(call):
            cells = block_mask.cells_of_functions(call, band) & (True if cells is None else cells)
        if cells is not None or not band.is_open:
            blocks = _cheapest_cover(whole, band, cells, _Pricing(0, dim, workers(call.query.device.type)))
    return [clipped for block in blocks if (clipped := block.within(band)).spans]


class _Run(NamedTuple):
    """Neighbouring stripes that will be one block."""

    rows: slice
    cells: int
    cost: float


class _Pricing(NamedTuple):
    heads: int  # in a block, over all of its batches
    dim: int
    threads: int

    def run(self, rows: slice, cells: int) -> _Run:
        """Prices these rows on the range that holds their cells, or on a copy of those cells alone."""
        filled = (1 << cells.bit_length()) - (cells & -cells)
        height = length(rows)
        busy = min(self.threads, self.heads * -(-height // _ROWS_PER_TASK))
        per_row_and_cell = self.heads * CELL * 2 * self.dim / busy
        in_place = CALL + filled.bit_count() * (height + READ_ROWS) * per_row_and_cell
        if cells == filled:
            return _Run(rows, filled, in_place)
        spans = (cells & ~(cells << 1)).bit_count()
        per_gathered_cell = (height + READ_ROWS + _GATHER_ROWS) * per_row_and_cell
        gathered = CALL + spans * _SPAN + cells.bit_count() * per_gathered_cell
        return _Run(rows, cells, gathered) if gathered < in_place else _Run(rows, filled, in_place)


def _cheapest_cover(whole: Block, band: Band, cells: np.ndarray | None, pricing: _Pricing) -> list[Block]:
    """Tries one cover for all batches and heads, and then, where the mask tells them apart, one for each."""
    if cells is None:
        cells = np.ones((1, 1, 1, -(-band.keys // CELL)), dtype=bool)
    candidates = [cells]
    for axis in (1, 0):
        if cells.shape[axis] > 1:
            candidates.append(candidates[-1].max(axis, keepdims=True))
    covers = (_cover(whole, band, candidate, pricing) for candidate in reversed(candidates))
    return min(covers, key=lambda cover: cover[0])[1]


def _cover(whole: Block, band: Band, cells: np.ndarray, pricing: _Pricing) -> tuple[float, list[Block]]:
    batch_slices = steps(whole.batches, 1) if cells.shape[0] > 1 else [whole.batches]
    head_slices = steps(whole.heads, 1) if cells.shape[1] > 1 else [whole.heads]
    pricing = pricing._replace(heads=length(batch_slices[0]) * length(head_slices[0]))
    stripes = steps(whole.rows, STRIPE)
    in_band = [_cells_of(band.reach(rows)) for rows in stripes]
    cost, blocks = 0.0, []
    for batches, heads in product(batch_slices, head_slices):
        in_mask = block_mask.as_bits(cells[batches.start, heads.start])
        live = [bits & in_mask[index % len(in_mask)] for index, bits in enumerate(in_band)]
        for run in _merged(stripes, live, pricing):
            cost += run.cost
            blocks.append(Block(batches, heads, run.rows, tuple(_spans_of(run.cells))))
    return cost, blocks


def _merged(stripes: list[slice], live: list[int], pricing: _Pricing) -> list[_Run]:
    """Joins each stripe to the run before it, where the two cost less together."""
    runs: list[_Run] = []
    for rows, cells in zip(stripes, live, strict=True):
        if not cells:
            continue
        alone = pricing.run(rows, cells)
        if runs and runs[-1].rows.stop == rows.start:
            last = runs[-1]
            joined = pricing.run(slice(last.rows.start, rows.stop), last.cells | cells)
            if joined.cost <= last.cost + alone.cost:
                runs[-1] = joined
                continue
        runs.append(alone)
    return runs


def _cells_of(keys: slice) -> int:
    return (1 << -(-keys.stop // CELL)) - (1 << keys.start // CELL) if length(keys) else 0


def _spans_of(cells: int) -> Iterator[slice]:
    while cells:
        first = cells & -cells
        carried = cells + first  # the carry runs through the lowest span and stops just past it
        past = carried & -carried
        yield slice((first.bit_length() - 1) * CELL, (past.bit_length() - 1) * CELL)
        cells = carried - past
