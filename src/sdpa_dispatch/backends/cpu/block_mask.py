"""Which keys a mask leaves alive, for each stripe of rows.

A stripe's keys are a set of cells, held as the bits of an int, so the planner unites and counts them without
a tensor operation.
"""

import math

import numpy as np
import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from ...core.band import Band
from ...core.functions import grid_of
from .blocks import steps
from .masks import compact

STRIPE = 64  # rows
CELL = 16  # keys: one vector register

_ASKED_AT_ONCE = 2**20  # scores
_DEEP = -1000.0  # a finite entry below this probably means "masked"
_UNDERFLOW = 750.0  # exp(-750) is 0, even in float64
_WORTH_SKIPPING = 0.04  # the share of a sample's cells that must be dead
_ROWS_TO_PAY_FOR_BOUND = 16  # bounding the scores reads every key once more


def live_cells(call: Call, mask: Tensor, band: Band) -> np.ndarray | None:
    """Bools, (batches, heads, stripes, cells), that broadcast as the mask does. None if few are dead."""
    if mask.dtype is torch.bool:
        mask, shallow = mask.view(torch.uint8), 0.0
    else:
        shallow = _DEEP
    if mask.shape[2] >= STRIPE and not _has_gaps(_cell_peaks(_sampled_peaks(mask)), shallow):
        return None
    peaks = _cell_peaks(_stripe_peaks(mask))
    if not _has_gaps(peaks, shallow):
        return None
    dead = peaks <= (_negligible(call, mask, band, peaks) if mask.is_floating_point() else 0)
    return np.broadcast_to(~dead.numpy(), (*dead.shape[:3], -(-band.keys // CELL)))


def cells_of_functions(call: Call, band: Band) -> np.ndarray:
    """Likewise, for a `BlockMask` from its tiles, and for a `mask_mod` by asking it about every score."""
    batches, heads = call.query.shape[:2]
    if call.block_mask is not None:
        (height, width), live = call.block_mask.source.BLOCK_SIZE, call.block_mask.states.cpu().numpy() > 0
        return _any_in_runs(_any_in_runs(live, 2, height, STRIPE, band.rows), 3, width, CELL, band.keys)
    by_batch, by_head, by_row, _ = call.mask_mod.reads
    entries = band.keys * (batches if by_batch else 1) * (heads if by_head else 1)
    step = max(_ASKED_AT_ONCE // (entries * STRIPE), 1) * STRIPE if by_row else band.rows
    found = []
    for rows in steps(slice(0, band.rows), step):
        grid = grid_of(call.query.device, slice(0, batches), slice(0, heads), rows, slice(0, band.keys))
        allowed = call.mask_mod(grid).view(torch.uint8).expand(-1, -1, -1, band.keys)
        found.append(_cell_peaks(_stripe_peaks(allowed)))
    return torch.cat(found, 2).cpu().numpy() > 0


def _any_in_runs(tiles: np.ndarray, axis: int, size: int, run: int, total: int) -> np.ndarray:
    """From flags for tiles of `size`, flags for runs of another size."""
    firsts = np.arange(0, total, run)
    sums = np.insert(tiles.cumsum(axis, dtype=np.int32), 0, 0, axis)
    return sums.take(-(-np.minimum(firsts + run, total) // size), axis) > sums.take(firsts // size, axis)


def as_bits(cells: np.ndarray) -> list[int]:
    """One int for each row of a (stripes, cells) array."""
    return [int.from_bytes(row.tobytes(), "little") for row in np.packbits(cells, -1, bitorder="little")]


def _has_gaps(peaks: Tensor, shallow: float) -> bool:
    return int(torch.count_nonzero(peaks <= shallow)) > _WORTH_SKIPPING * peaks.numel()


def _sampled_peaks(mask: Tensor) -> Tensor:
    """From a few rows of a few stripes, so that a mask with nothing to skip is hardly read."""
    stripes = mask.unfold(2, STRIPE, STRIPE).mT
    return stripes[:, :, :: max((stripes.shape[2] - 1) // 4, 1), ::9].amax(3)


def _stripe_peaks(mask: Tensor) -> Tensor:
    return _run_peaks(mask, 2, STRIPE)


def _cell_peaks(peaks: Tensor) -> Tensor:
    return _run_peaks(peaks, 3, CELL)


def _run_peaks(tensor: Tensor, dim: int, run: int) -> Tensor:
    """The maximum of each run of entries along a dimension. The last run may be short."""
    size = tensor.shape[dim]
    if size <= run:
        return tensor if size == 1 else tensor.amax(dim, keepdim=True)
    whole = size - size % run
    peaks = tensor.narrow(dim, 0, whole).unflatten(dim, (-1, run)).amax(dim + 1)
    if whole == size:
        return peaks
    return torch.cat([peaks, tensor.narrow(dim, whole, size - whole).amax(dim, keepdim=True)], dim)


def _negligible(call: Call, mask: Tensor, band: Band, peaks: Tensor) -> Tensor | float:
    """For each stripe, the mask value at or below which a key's weight is exactly 0.

    finfo.min is not -inf: in a row that holds nothing else its keys share the weight. So a finite entry
    counts only if it is so far below its row's best that no difference of two scores can close the gap.
    """
    keys_are_stored = call.block_table is not None or not isinstance(call.key, Tensor)
    if keys_are_stored or band.rows < _ROWS_TO_PAY_FOR_BOUND:
        return -math.inf
    if not ((peaks <= _DEEP) & (peaks > -math.inf)).any():
        return -math.inf
    worst_best = -_run_peaks(-_row_peaks(mask, band).double(), 2, STRIPE)
    # Doubling leaves room for the rounding of a score that is added to a huge entry.
    limit = 2 * (worst_best.clamp(max=0) - 2 * _score_bound(call, band) - _UNDERFLOW)
    return limit.nan_to_num(nan=-math.inf, neginf=-math.inf)


def _row_peaks(mask: Tensor, band: Band) -> Tensor:
    """A lower bound of the largest entry that each row sees."""
    if band.is_open:
        return mask.amax(3, keepdim=True)
    # A row that sees any key sees the one nearest to its position.
    nearest = torch.arange(band.offset, band.offset + band.rows, device="cpu").clamp_(0, band.keys - 1)
    full = mask.expand(-1, -1, band.rows, band.keys)
    return full.gather(3, nearest[:, None].expand(*full.shape[:3], 1))


def _score_bound(call: Call, band: Band) -> float:
    """By Cauchy-Schwarz, no score is larger in size. A soft cap only shrinks scores."""
    query, key = (
        float(torch.linalg.vector_norm(compact(x, 3), dim=3).amax()) for x in (call.query, call.key)
    )
    bound = abs(call.scale) * query * key
    if call.alibi_slopes is not None:
        bound += float(call.alibi_slopes.abs().amax()) * (band.rows + band.keys)
    return bound
