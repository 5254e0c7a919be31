"""Tiles for `key_indices`. Each row's keys are gathered once, for all the query heads of their KV head."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, is_prefix_of

from ...core.band import Band
from ...core.functions import Grid, allowed_by_functions, grid_of, mask_functions, visible_on
from ...core.views import write_into
from . import budgets
from .store import KVReader
from .tile import ALL, Tile, length, steps
from .tiling import Tiling


@dataclass(slots=True, kw_only=True)
class Listed(Tile):
    """Its one span ranges over positions in a row's list of indices."""

    indices: Tensor  # (batches, 1 or KV heads, rows, places). Invalid indices are replaced by a valid one.
    counts: Tensor  # which of those are valid

    def by_head(self, tensor: Tensor) -> Tensor:
        kv_heads = tensor.shape[1]
        return tensor if kv_heads == 1 else tensor.repeat_interleave(length(self.heads) // kv_heads, 1)

    def grid(self, device: torch.device) -> Grid:
        return grid_of(device, self.batches, self.heads, self.rows, self.by_head(self.indices))

    def scores_of(self, tensor: Tensor) -> Tensor:
        lines = self._lines_of(tensor)
        if tensor.shape[3] == 1:
            return lines
        return lines.expand(*self.shape[:3], -1).gather(3, self.by_head(self.indices).expand(self.shape))

    def add_to_scores(self, total: Tensor, part: Tensor) -> None:
        lines = self._lines_of(total)
        batches, heads, rows = (slice(0, size) for size in lines.shape[:3])
        *firsts, keys = grid_of(total.device, batches, heads, rows, self.by_head(self.indices))
        places = (*firsts, keys.clamp_max(total.shape[3] - 1).expand(self.shape))
        write_into(lines, lambda own: own.index_put_(places, part, accumulate=True))

    def exclude_(self, scores: Tensor, band: Band) -> None:
        scores.masked_fill_(self.by_head(~self.counts), -math.inf)


class ListedTiling(Tiling):
    """Products are batched by KV head and row, with a group's query heads as rows."""

    def __init__(self, call: Call, band: Band) -> None:
        super().__init__(call, band, converts_once=False)
        self._values_are_keys = is_prefix_of(call.value, call.key)
        self._gathered: dict[KVReader, Tensor] = {}

    def all_tiles(self) -> Iterator[Tile]:
        call, band, group = self._call, self._band, self._group
        assert call.key_indices is not None
        batches, heads, rows, dim = call.query.shape
        indices, places = call.key_indices.expand(batches, -1, -1, -1), call.key_indices.shape[3]
        lists = max(
            budgets.scores(call.query.device.type) // (places * max(dim, call.value.shape[3], group)), 1
        )
        most_heads = max(lists // rows, 1) * group
        for own_batches in steps(slice(0, batches), max(most_heads // heads, 1)):
            for own_heads in steps(slice(0, heads), most_heads):
                kv_heads = (
                    slice(own_heads.start // group, own_heads.stop // group) if indices.shape[1] > 1 else ALL
                )
                for own_rows in steps(slice(0, rows), lists):
                    own = indices[own_batches, kv_heads, own_rows].long()
                    ahead = own - torch.arange(own_rows.start, own_rows.stop, device=own.device)[:, None]
                    counts = (own >= 0) & (own < band.keys) & (ahead >= band.low) & (ahead <= band.high)
                    own = own * counts
                    self._gathered.clear()
                    own = torch.where(counts, own, own.amax(3, keepdim=True))
                    tile = Listed(
                        own_batches, own_heads, own_rows, (slice(0, places),), indices=own, counts=counts
                    )
                    if mask_functions(call):
                        tile.allowed = allowed_by_functions(
                            call, tile.grid(own.device), partial(self._visible, tile)
                        )
                    yield tile

    def _visible(self, tile: Listed) -> Tensor:
        return visible_on(tile.grid(tile.indices.device), self._band, self._call.attn_mask) & tile.by_head(
            tile.counts
        )

    def _elements(self, store: KVReader, tile: Tile) -> Tensor:
        """(lists, places, dim)"""
        assert isinstance(tile, Listed)
        if store is self._values and self._values_are_keys:
            return self._elements(self._keys, tile)[..., : self._call.value.shape[3]]
        if store not in self._gathered:
            elements = store.listed(self._places(tile))
            is_empty = ~tile.counts.any(3, keepdim=True)[..., None]
            if not elements.is_cpu or is_empty.any():  # such a row has read key 0, which may hold NaN
                elements.masked_fill_(is_empty, 0)
            self._gathered[store] = elements.flatten(0, 2)
        return self._gathered[store]

    def _places(self, tile: Listed) -> tuple[Tensor, ...]:
        batch, head, _, key = grid_of(
            tile.indices.device, tile.batches, tile.kv_heads(self._group), tile.rows, tile.indices
        )
        return batch, head, key

    def _folded(self, lines: Tensor) -> Tensor:
        return lines.unflatten(1, (-1, self._group)).transpose(2, 3).flatten(0, 2)

    def _unfolded(self, folded: Tensor, tile: Tile) -> Tensor:
        batches, _, rows, _ = tile.shape
        return folded.unflatten(0, (batches, -1, rows)).transpose(2, 3).flatten(1, 2)

    def _products(self, buffer: str, rows: Tensor, store: KVReader, tile: Tile) -> Tensor:
        products = self._unfolded(torch.bmm(rows, self._elements(store, tile).mT), tile)
        return products.contiguous()  # they are changed in place, which not every device does right in a view

    def _weighted_sum(self, weights: Tensor, store: KVReader, tile: Tile) -> Tensor:
        return self._unfolded(torch.bmm(self._folded(weights), self._elements(store, tile)), tile)

    def _add_to_keys(self, total: Tensor, weights: Tensor, rows: Tensor, tile: Tile) -> None:
        assert isinstance(tile, Listed)
        batch, head, key = self._places(tile)
        _, heads, keys, dim = total.shape
        terms = torch.bmm(self._folded(weights).mT, rows).flatten(0, 1)
        total.view(-1, dim).index_add_(0, ((batch * heads + head) * keys + key).flatten(), terms)
