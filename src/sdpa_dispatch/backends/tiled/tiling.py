"""Attention from matrix products, one tile at a time.

A tile holds all the keys of its rows. So there is no running softmax, and backward works its weights out
afresh: they add up to 1 even where a saved log-sum-exp would be too large to say so.
"""

from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Result, Wanted

from ...core.band import Band
from ...core.views import write_into
from . import budgets
from .conversions import converted
from .results import empty_result, zero_gradients
from .score_mod import through_score_mod
from .softmax import Softmax, TileSoftmax
from .store import KVReader
from .stripes import stripes
from .tile import ALL, Tile, cut


class Tiling:
    """One pass over a call. Products are batched by KV head, with a group's query heads as rows."""

    def __init__(self, call: Call, band: Band, converts_once: bool = True) -> None:
        self.weights = TileSoftmax(call, band)
        self._call, self._band = call, band
        self._group = call.query.shape[1] // call.key.shape[1]
        is_read_again = converts_once and band.rows > budgets.TILE_ROWS and call.block_table is None
        self._keys, self._values = (
            KVReader(
                call,
                converted(each, self.weights.dtype) if is_read_again and isinstance(each, Tensor) else each,
            )
            for each in (call.key, call.value)
        )

    def forward(self, keep_stats: bool) -> Result:
        result = empty_result(self._call, keep_stats)
        for tile in self.all_tiles():
            self.attend(tile, result)
        return result

    def backward(self, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted) -> Gradients:
        totals = zero_gradients(self._call, wanted)
        for tile in self.all_tiles():
            self.add_gradients(tile, grad_out, grad_lse, totals)
        return totals

    def all_tiles(self) -> Iterator[Tile]:
        budget = budgets.scores(self._call.query.device.type)
        for stripe in stripes(self._call, self._band):
            _, heads, rows, keys = stripe.shape
            limits = (self._keys.most_heads(keys), self._values.most_heads(keys))
            fitting = min([max(budget // (rows * keys), 1), *filter(None, limits)])
            yield from cut(stripe, self._group, max(fitting // heads, 1), fitting)

    def attend(self, tile: Tile, result: Result) -> None:
        softmax = self._softmax(tile, self._queries(tile), for_backward=False)
        kept = self.weights.after_dropout(softmax.exponentials, tile)
        out = self._weighted_sum(kept, self._values, tile)
        factor = self.weights.kept_factor / softmax.divisor()
        write_into(tile.rows_of(result.out), lambda rows: torch.mul(out, factor, out=rows))
        if result.lse is not None:
            tile.rows_of(result.lse).copy_(softmax.lse())
        if result.stats is not None:
            row_max = softmax.row_max.masked_fill(softmax.row_sum == 0, 0)
            tile.rows_of(result.stats).copy_(torch.cat([row_max, softmax.divisor().log2_()], 3))

    def add_gradients(self, tile: Tile, grad_out: Tensor, grad_lse: Tensor | None, totals: Gradients) -> None:
        queries = self._queries(tile)
        softmax = self._softmax(tile, queries, for_backward=True)
        kept = self.weights.after_dropout(softmax.exponentials, tile)
        # Dividing the output's gradient stands in for dividing the much larger tile of weights.
        divisor = softmax.divisor()
        grad_rows = self._folded(tile.rows_of(grad_out) * (self.weights.kept_factor / divisor))
        if totals.value is not None:
            self._add_to_keys(totals.value, kept, grad_rows, tile)
        if totals.query is None and totals.key is None and totals.attn_mask is None and not totals.captured:
            return

        grad_scores = self._products("gradient", grad_rows, self._values, tile).mul_(kept)
        delta = grad_scores.sum(3, keepdim=True)
        if grad_lse is not None:
            delta -= tile.rows_of(grad_lse).unsqueeze(3)
        grad_scores.addcmul_(softmax.exponentials, delta.div_(divisor), value=-1)
        if totals.attn_mask is not None:
            tile.add_to_scores(totals.attn_mask, grad_scores)
        if softmax.modified is not None:
            grid = tile.grid(queries.device)
            grad_scores = through_score_mod(
                self._call.score_mod, grid, *softmax.modified, grad_scores, totals.captured
            )
        if softmax.tanh is not None:
            grad_scores.addcmul_(grad_scores, softmax.tanh.square_(), value=-1)

        scale = self._call.scale
        if totals.query is not None:
            grad_query = self._weighted_sum(grad_scores, self._keys, tile)
            write_into(tile.rows_of(totals.query), lambda rows: torch.mul(grad_query, scale, out=rows))
        if totals.key is not None:
            self._add_to_keys(totals.key, grad_scores, queries * scale, tile)

    def _queries(self, tile: Tile) -> Tensor:
        return self._folded(tile.rows_of(self._call.query).to(self.weights.dtype))

    def _softmax(self, tile: Tile, queries: Tensor, for_backward: bool) -> Softmax:
        products = self._products("scores", queries * self.weights.product_scale, self._keys, tile)
        return self.weights.softmax_(products, tile, for_backward)

    def _folded(self, lines: Tensor) -> Tensor:
        """(batches, heads, rows, n) as (KV heads of all batches, rows of a whole group, n)."""
        return lines.reshape(-1, min(lines.shape[1], self._group) * lines.shape[2], lines.shape[3])

    def _products(self, buffer: str, rows: Tensor, store: KVReader, tile: Tile) -> Tensor:
        """Each of the folded rows times each of the tile's keys or values, in the tile's shape."""
        products = self.weights.scratch.take(buffer, tile.shape, self.weights.dtype)
        folded = self._folded(products)
        for columns, elements in store.chunks(tile):
            if columns is ALL:
                torch.bmm(rows, elements.mT, out=folded)
            else:
                folded[..., columns] = torch.bmm(rows, elements.mT)
        return products

    def _weighted_sum(self, weights: Tensor, store: KVReader, tile: Tile) -> Tensor:
        folded = self._folded(weights)
        terms = (torch.bmm(folded[..., columns], elements) for columns, elements in store.chunks(tile))
        return reduce(Tensor.add_, terms).view(*weights.shape[:3], -1)

    def _add_to_keys(self, total: Tensor, weights: Tensor, rows: Tensor, tile: Tile) -> None:
        """Adds `weights.mT @ rows` to the tile's keys in a contiguous total."""
        batches, heads = weights.shape[:2]
        by_key = self._folded(weights).mT
        is_view = len(tile.spans) == 1 and (batches == 1 or heads == self._call.query.shape[1])
        if is_view:
            write_into(
                tile.keys_of(total, self._group).flatten(0, 1), lambda keys: keys.baddbmm_(by_key, rows)
            )
        else:
            tile.add_to_keys(total, torch.bmm(by_key, rows).unflatten(0, (batches, -1)), self._group)
