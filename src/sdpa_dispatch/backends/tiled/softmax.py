"""A tile's softmax weights, from the products of its queries and keys. Forward and backward share this."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, dropout_terms

from ...core import dropout
from ...core.band import Band
from ...core.shapes import unexpand
from ..sinks import exp_from
from .conversions import additive, wide_dtype
from .tile import Tile

_LOG2_E = math.log2(math.e)
_FLUSH_BELOW = -80.0  # log2 of a weight that no sum can notice


class Scratch:
    """Named buffers that every tile reuses. Fresh ones would each be paged in again."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[str, Tensor] = {}

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        buffer = self._buffers.get(name)
        if buffer is not None and buffer.shape == shape:
            return buffer
        size = math.prod(shape)
        if buffer is None or buffer.numel() < size:
            buffer = self._buffers[name] = torch.empty(shape, dtype=dtype, device=self._device)
        return buffer.view(-1)[:size].view(shape)


class Softmax(NamedTuple):
    """The weights are `exponentials / row_sum`. Added to a huge `row_max`, the log of that sum would be lost."""

    exponentials: Tensor
    row_max: Tensor
    row_sum: Tensor  # 0 in a row with no key and no sink
    tanh: Tensor | None  # of the soft cap
    modified: tuple[Tensor, Tensor] | None  # the scores before `score_mod`, and which end up visible

    def lse(self) -> Tensor:
        return (self.row_max + self.row_sum.log()).squeeze(3)

    def divisor(self) -> Tensor:
        """`row_sum`, which is at least 1 wherever there is something to divide."""
        return self.row_sum.clamp(min=1)


class TileSoftmax:
    """What a call does to its scores, tile by tile."""

    def __init__(self, call: Call, band: Band) -> None:
        self.dtype = wide_dtype(call.query.dtype)
        self.scratch = Scratch(call.query.device)
        self.mask = None if call.attn_mask is None else unexpand(call.attn_mask)
        # What queries and keys are multiplied by. It includes the soft cap's division.
        self.product_scale = call.scale / (call.options.softcap or 1)
        self._keep_from, self.kept_factor = dropout_terms(call.options.dropout_p)
        self._call, self._band, self._softcap = call, band, call.options.softcap
        self._slopes = self._per_head(call.alibi_slopes)
        self._sinks = self._per_head(call.sinks)
        self._words = _dropout_words(call, band) if call.options.dropout_p else None

    def softmax_(self, products: Tensor, tile: Tile, for_backward: bool = False) -> Softmax:
        scores, tanh = products, None
        if self._softcap:
            tanh = products.tanh_()
            scores = self.scratch.take("capped", tile.shape, self.dtype) if for_backward else tanh
            torch.mul(tanh, self._softcap, out=scores)
        if self._slopes is not None:
            scores.addcmul_(tile.scores_of(self._slopes), self._distances(tile), value=-1)
        score_mod, before, modified = self._call.score_mod, scores, None
        if score_mod is not None:
            with torch.no_grad():
                after, faults = score_mod(tile.grid(scores.device), before)
            scores = self.scratch.take("modified", tile.shape, self.dtype).copy_(after)
        row_max = self._hide_(scores, tile)
        if score_mod is not None:
            score_mod.check(faults, lambda: scores != -math.inf)
            modified = (before, scores != -math.inf) if for_backward else None

        sinks = None if self._sinks is None else tile.scores_of(self._sinks)
        if sinks is not None:
            row_max = torch.maximum(row_max, sinks)
        row_max.clamp_(min=torch.finfo(self.dtype).min)  # or an empty row would be -inf minus -inf
        # torch's exp is up to 50 times slower than its exp2 on arguments that underflow.
        scores.sub_(row_max).mul_(_LOG2_E)
        if self._slopes is not None or score_mod is not None:
            # A bias gives distant keys subnormal weights, which many processors multiply very slowly.
            torch.threshold_(scores, _FLUSH_BELOW, -math.inf)
        row_sum = scores.exp2_().sum(3, keepdim=True)
        if sinks is not None:
            row_sum += exp_from(sinks, row_max)
        return Softmax(scores, row_max, row_sum, *((tanh, modified) if for_backward else (None, None)))

    def after_dropout(self, exponentials: Tensor, tile: Tile) -> Tensor:
        """Zeroes the dropped weights in a copy. The rest are still to be multiplied by `kept_factor`."""
        if self._words is None:
            return exponentials
        row_words, key_words = map(tile.scores_of, self._words)
        words, spare = (self.scratch.take(name, tile.shape, torch.int32) for name in ("words", "spare"))
        torch.bitwise_xor(row_words.expand(tile.shape), key_words, out=words)
        kept = dropout.mix_(words, spare).ge_(self._keep_from)  # as int32: bool results are not vectorised
        if self.dtype is torch.float32 and kept.is_cpu:
            return kept.mul_(exponentials.view(torch.int32)).view(torch.float32)
        return self.scratch.take("kept", tile.shape, self.dtype).copy_(kept).mul_(exponentials)

    def _hide_(self, scores: Tensor, tile: Tile) -> Tensor:
        """Sets hidden scores to -inf, whatever they were, and returns each row's largest."""
        masks = [] if self.mask is None else [tile.scores_of(self.mask)]
        if tile.allowed is not None:
            masks.append(tile.allowed)
        for mask in masks:
            scores.add_(additive(mask, self.dtype))
        tile.exclude_(scores, self._band)
        # Adding -inf does not hide a NaN. `masked_fill` does, but is slow on the CPU, so look for NaN first.
        if scores.is_cpu:
            row_max = scores.amax(3, keepdim=True)
            if not (masks and row_max.isnan().any()):
                return row_max
        for mask in masks:
            scores.masked_fill_(~mask if mask.dtype is torch.bool else mask == -math.inf, -math.inf)
        return scores.amax(3, keepdim=True)

    def _distances(self, tile: Tile) -> Tensor:
        _, _, rows, keys = tile.grid(self._call.query.device)
        first = tile.rows.start  # counted from here, float32 holds them exactly
        return ((keys - (first + self._band.offset)).to(self.dtype) - (rows - first).to(self.dtype)).abs_()

    def _per_head(self, values: Tensor | None) -> Tensor | None:
        return None if values is None else values.to(self.dtype).reshape(-1, values.shape[-1], 1, 1)


def _dropout_words(call: Call, band: Band) -> tuple[Tensor, Tensor]:
    """The hashes of all rows, (B, H, L, 1), and of all keys, (B, H, 1, S)."""
    assert call.seed is not None
    batches, heads = call.query.shape[:2]
    flat_heads, rows, keys = (
        torch.arange(count, dtype=torch.int32, device=call.seed.device)
        for count in (batches * heads, band.rows, band.keys)
    )
    flat_heads = flat_heads.view(batches, heads, 1, 1)
    return dropout.row_and_key_words(call.seed, flat_heads, rows[:, None], keys)
