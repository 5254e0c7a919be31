"""Attention from matrix products, one tile at a time, for all that torch's fused operator cannot do.

A tile holds all the keys of its rows. So there is no running softmax, and backward works its weights out
afresh: they add up to 1 even where a saved log-sum-exp would be too large to say so.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from sdpa_dispatch.backends.cpu.band import Band
from sdpa_dispatch.backends.cpu.blocks import Block, cut
from sdpa_dispatch.backends.cpu.plan import plan
from sdpa_dispatch.backends.cpu.results import blank_result, zero_gradients
from sdpa_dispatch.backends.cpu.weights import Weights
from sdpa_dispatch_kernels.request import Gradients, Request, Result, Wanted

_SCORES_PER_THREAD = 2**18  # in a tile: about a core's L2 cache
_ROWS = 128


def forward(request: Request, keep_stats: bool, first_batch: int) -> Result:
    band = Band.of(request, request.key.shape[2])
    weights = Weights(request, band, first_batch)
    group = request.query.shape[1] // request.key.shape[1]
    key, value = request.key.to(weights.dtype), request.value.to(weights.dtype)
    result = blank_result(request, keep_stats)
    for tile in _tiles(plan(request, weights.mask, band), band, group):
        keys, values = (tile.keys_of(x, group).flatten(0, 1) for x in (key, value))
        queries = _by_kv_head(tile.rows_of(request.query).to(weights.dtype), len(keys))
        softmax = weights.softmax_(_products(queries, keys, tile, weights), tile)
        kept = weights.after_dropout(softmax.exponentials, tile)
        out = torch.bmm(_by_kv_head(kept, len(keys)), values).view(*tile.shape[:3], -1)
        torch.mul(out, weights.kept_factor / softmax.divisor(), out=tile.rows_of(result.out))
        if result.lse is not None:
            tile.rows_of(result.lse).copy_(softmax.lse())
    return result


def backward(
    request: Request, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted, first_batch: int
) -> Gradients:
    band = Band.of(request, request.key.shape[2])
    weights = Weights(request, band, first_batch)
    totals = zero_gradients(request, wanted)
    add_gradients(request, weights, band, plan(request, weights.mask, band), grad_out, grad_lse, totals)
    return totals


def add_gradients(
    request: Request,
    weights: Weights,
    band: Band,
    blocks: Iterable[Block],
    grad_out: Tensor,
    grad_lse: Tensor | None,
    totals: Gradients,
) -> None:
    group = request.query.shape[1] // request.key.shape[1]
    key, value = request.key.to(weights.dtype), request.value.to(weights.dtype)
    for tile in _tiles(blocks, band, group):
        keys, values = (tile.keys_of(x, group).flatten(0, 1) for x in (key, value))
        kv_heads = len(keys)
        queries = _by_kv_head(tile.rows_of(request.query).to(weights.dtype), kv_heads)
        softmax = weights.softmax_(_products(queries, keys, tile, weights), tile, keep_tanh=True)
        kept = weights.after_dropout(softmax.exponentials, tile)
        divisor = softmax.divisor()
        grad_rows = _by_kv_head(tile.rows_of(grad_out) * (weights.kept_factor / divisor), kv_heads)
        if totals.value is not None:
            _add_product(totals.value, tile, group, _by_kv_head(kept, kv_heads), grad_rows, 1.0)
        grad_scores = weights.scratch.take("grad", tile.shape, weights.dtype)
        flat = _by_kv_head(grad_scores, kv_heads)
        torch.bmm(grad_rows, values.mT, out=flat)
        delta = grad_scores.mul_(kept).sum(3, keepdim=True)
        if grad_lse is not None:
            delta -= tile.rows_of(grad_lse).unsqueeze(3)
        grad_scores.addcmul_(softmax.exponentials, delta.div_(divisor), value=-1)
        if totals.mask is not None:
            tile.add_to_scores(totals.mask, grad_scores)
        if softmax.tanh is not None:
            grad_scores.addcmul_(grad_scores, softmax.tanh.square_(), value=-1)
        if totals.query is not None:
            grad_query = torch.bmm(flat, keys).view(*tile.shape[:3], -1)
            torch.mul(grad_query, request.scale, out=tile.rows_of(totals.query))
        if totals.key is not None:
            _add_product(totals.key, tile, group, flat, queries, request.scale)


def _tiles(blocks: Iterable[Block], band: Band, group: int) -> Iterator[Block]:
    budget = _SCORES_PER_THREAD * torch.get_num_threads()
    for block in blocks:
        _, heads, rows, keys = block.shape
        rows = min(rows, _ROWS)
        fitting = max(budget // (rows * keys), 1)
        yield from cut(block, band, group, (max(fitting // heads, 1), fitting, rows))


def _by_kv_head(rows: Tensor, kv_heads: int) -> Tensor:
    """(batches, heads, rows, n) as (KV heads of all batches, rows of a whole group, n)."""
    return rows.reshape(kv_heads, -1, rows.shape[3])


def _products(queries: Tensor, keys: Tensor, tile: Block, weights: Weights) -> Tensor:
    products = weights.scratch.take("products", tile.shape, weights.dtype)
    torch.bmm(queries * weights.product_scale, keys.mT, out=_by_kv_head(products, len(keys)))
    return products


def _add_product(total: Tensor, tile: Block, group: int, scores: Tensor, rows: Tensor, factor: float) -> None:
    """Adds `factor * scores.T @ rows` to the tile's keys in `total`."""
    batches, heads, _, _ = tile.shape
    if len(tile.spans) == 1 and (batches == 1 or heads == total.shape[1] * group):
        tile.keys_of(total, group).flatten(0, 1).baddbmm_(scores.mT, rows, alpha=factor)
    else:
        tile.add_to_keys(total, torch.bmm(scores.mT, rows * factor).unflatten(0, (batches, -1)), group)
