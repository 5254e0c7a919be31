"""Cuts a call into stripes of rows, each with only the keys that its band and its mask functions leave.

A mask tensor is never read for this: on an accelerator that would wait for the device.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from sdpa_dispatch_kernels.call import Call

from ...core.band import Band
from ...core.functions import TiledMask, allowed_by_functions, mask_functions, visible_on
from . import budgets
from .tile import ALL, Tile, cut, joined, length, steps

_CELL = 32  # keys. A narrower gap costs more to leave out than to compute.


def stripes(call: Call, band: Band) -> Iterator[Tile]:
    """No two share a row, and a row that is in none has no key.

    The last rows come first. Under causality they are the widest, so no buffer has to grow.
    """
    batches, heads = (slice(0, size) for size in call.query.shape[:2])
    is_listed = None
    if call.block_mask is not None and not call.query.is_meta:
        block_mask, is_listed = _without_repeats(call.block_mask)
        call = call._replace(block_mask=block_mask)
    for rows in reversed(steps(slice(0, band.rows), budgets.TILE_ROWS)):
        stripe = Tile(batches, heads, rows, (band.reach(rows),))
        if not length(stripe.spans[0]):
            continue
        if not mask_functions(call):
            yield stripe
            continue
        for piece in _by_what_functions_read(call, stripe):
            if is_listed is not None:
                piece.spans = _listed_spans(piece, is_listed, call.block_mask.block_size)
            if not piece.spans:
                continue
            grid = piece.grid(call.query.device)
            piece.allowed = allowed_by_functions(call, grid, partial(visible_on, grid, band, call.attn_mask))
            piece = _narrowed(piece) if piece.allowed.is_cpu else piece
            if piece.spans:
                yield piece


def _without_repeats(block_mask: TiledMask) -> tuple[TiledMask, np.ndarray]:
    """Collapses the batches and heads of a BlockMask where they are equal. Also returns which blocks it lists."""
    states, on_host = block_mask.states, block_mask.states.cpu()
    for axis in (0, 1):
        if (on_host == on_host.narrow(axis, 0, 1)).all():
            states, on_host = states.narrow(axis, 0, 1), on_host.narrow(axis, 0, 1)
    return replace(block_mask, states=states), on_host.numpy() > 0


def _by_what_functions_read(call: Call, stripe: Tile) -> Iterator[Tile]:
    """Splits the batches or heads that the mask functions depend on, which bounds the size of their result."""
    batches, heads, rows, keys = stripe.shape
    fitting = max(budgets.mask_mod_scores(call.query.device.type) // (rows * keys), 1)
    by_batch, by_head = (any(each.reads[axis] for each in mask_functions(call)) for axis in (0, 1))
    if by_batch:
        batches = max(fitting // heads, 1) if by_head else fitting
    return cut(stripe, heads // call.key.shape[1], batches, fitting if by_head else heads)


def _listed_spans(stripe: Tile, is_listed: np.ndarray, block_size: tuple[int, int]) -> tuple[slice, ...]:
    (height, width), (reach,) = block_size, stripe.spans
    own = is_listed[
        stripe.batches if is_listed.shape[0] > 1 else ALL,
        stripe.heads if is_listed.shape[1] > 1 else ALL,
        stripe.rows.start // height : -(-stripe.rows.stop // height),
    ]
    return tuple(_runs(own.sum((0, 1, 2)), width, reach))


def _narrowed(stripe: Tile) -> Tile:
    """Without the cells of keys that the functions hide from all of its rows."""
    assert stripe.allowed is not None
    allowed = stripe.allowed.expand(-1, -1, -1, stripe.shape[3])
    is_seen = allowed.view(torch.uint8).amax((0, 1, 2)).numpy()
    spans, parts = [], []
    for span, columns in stripe.columns():
        cells = np.maximum.reduceat(is_seen[columns], np.arange(0, length(span), _CELL))
        for run in _runs(cells, _CELL, slice(0, length(span))):
            spans.append(slice(span.start + run.start, span.start + run.stop))
            parts.append(allowed[..., columns][..., run])
    return replace(stripe, spans=tuple(spans), allowed=joined(parts, 3) if parts else None)


def _runs(is_live: np.ndarray, width: int, within: slice) -> Iterator[slice]:
    """The keys of each run of live flags, where a flag stands for `width` keys."""
    edges = np.flatnonzero(np.diff(is_live > 0, prepend=False, append=False)) * width
    for start, stop in edges.reshape(-1, 2).tolist():
        run = slice(max(start, within.start), min(stop, within.stop))
        if length(run) > 0:
            yield run
