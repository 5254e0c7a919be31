"""A tile's softmax weights, from the products of its queries and keys. Forward and backward share this."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, dropout_terms

from ...core import dropout
from .band import Band
from .blocks import Block
from .masks import additive, compact, exclude_outside_band_

_LOG2_E = math.log2(math.e)
_FLUSH_BELOW = -80.0  # log2 of a weight that no sum can notice


class Scratch:
    """Named buffers that every tile reuses. Fresh ones would each be paged in again."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape)
        buffer = self._buffers.get(name)
        if buffer is None or buffer.numel() < size:
            # Causal tiles grow steadily, so leave room for the next few.
            room = size if buffer is None else size * 3 // 2
            buffer = self._buffers[name] = torch.empty(room, dtype=dtype, device="cpu")
        return buffer[:size].view(shape)


class Softmax(NamedTuple):
    """The weights are `exponentials / total`. Top and total stay apart: a huge top would swallow a log."""

    exponentials: Tensor
    top: Tensor
    total: Tensor  # 0 in a row with no key and no sink
    tanh: Tensor | None  # of the soft cap

    def lse(self) -> Tensor:
        return (self.top + self.total.log()).squeeze(3)

    def divisor(self) -> Tensor:
        """The total, which is at least 1 wherever there is something to divide."""
        return self.total.clamp(min=1)


class Weights:
    """What a call does to its scores, tile by tile. `first_batch` places it in the dropout pattern."""

    def __init__(self, call: Call, band: Band, first_batch: int) -> None:
        self.dtype = torch.promote_types(call.query.dtype, torch.float32)
        self.scratch = Scratch()
        self.mask = None if call.attn_mask is None else compact(call.attn_mask)
        # What queries and keys are multiplied by. The soft cap's division rides along.
        self.product_scale = call.scale / (call.options.softcap or 1)
        self._keep_from, self.kept_factor = dropout_terms(call.options.dropout_p)
        self._band, self._softcap = band, call.options.softcap
        self._slopes = self._per_head(call.alibi_slopes)
        self._sinks = self._per_head(call.sinks)
        self._words = _dropout_words(call, band, first_batch) if call.options.dropout_p else None

    def softmax_(self, products: Tensor, tile: Block, keep_tanh: bool = False) -> Softmax:
        scores, tanh = products, None
        if self._softcap:
            tanh = products.tanh_()
            scores = self.scratch.take("capped", tile.shape, self.dtype) if keep_tanh else tanh
            torch.mul(tanh, self._softcap, out=scores)
        self._add_biases_(scores, tile)

        sinks = None if self._sinks is None else tile.scores_of(self._sinks)
        top = scores.amax(3, keepdim=True)
        if sinks is not None:
            top = torch.maximum(top, sinks)
        top.clamp_(min=torch.finfo(self.dtype).min)  # or an empty row would be -inf minus -inf
        # torch's exp is up to 50 times slower than its exp2 on arguments that underflow.
        scores.sub_(top).mul_(_LOG2_E)
        if self._slopes is not None:
            # ALiBi gives distant keys subnormal weights, which many processors multiply very slowly.
            torch.threshold_(scores, _FLUSH_BELOW, -math.inf)
        total = scores.exp2_().sum(3, keepdim=True)
        if sinks is not None:
            total += (sinks - top).exp_()
        return Softmax(scores, top, total, tanh if keep_tanh else None)

    def after_dropout(self, exponentials: Tensor, tile: Block) -> Tensor:
        """Zeroes the dropped weights in a copy. The rest are still to be multiplied by `kept_factor`."""
        if self._words is None:
            return exponentials
        row_words, key_words = map(tile.scores_of, self._words)
        words, spare = (self.scratch.take(name, tile.shape, torch.int32) for name in ("words", "spare"))
        torch.bitwise_xor(row_words, key_words, out=words)
        kept = dropout.mix_(words, spare).ge_(self._keep_from)  # as int32: bool results are not vectorised
        if self.dtype is torch.float32:
            return kept.mul_(exponentials.view(torch.int32)).view(torch.float32)
        return self.scratch.take("kept", tile.shape, self.dtype).copy_(kept).mul_(exponentials)

    def _add_biases_(self, scores: Tensor, tile: Block) -> None:
        if self._slopes is not None:
            scores.addcmul_(tile.scores_of(self._slopes), self._distances(tile), value=-1)
        if self.mask is not None:
            scores.add_(additive(tile.scores_of(self.mask), self.dtype))
        if not self._band.is_open:
            exclude_outside_band_(scores, self._band, tile)

    def _distances(self, tile: Block) -> Tensor:
        first_position = tile.rows.start + self._band.offset  # counted from here, float32 holds them exactly
        spans = ((span.start - first_position, span.stop - first_position) for span in tile.spans)
        keys = torch.cat([torch.arange(*span, dtype=self.dtype, device="cpu") for span in spans])
        rows = torch.arange(tile.shape[2], dtype=self.dtype, device="cpu")
        distances = self.scratch.take("distances", tile.shape[2:], self.dtype)
        return torch.sub(keys, rows[:, None], out=distances).abs_()

    def _per_head(self, values: Tensor | None) -> Tensor | None:
        return None if values is None else values.to(self.dtype).reshape(-1, values.shape[-1], 1, 1)


def _dropout_words(call: Call, band: Band, first_batch: int) -> tuple[Tensor, Tensor]:
    """The hashes of all rows, (B, H, L, 1), and of all keys, (B, H, 1, S)."""
    assert call.seed is not None
    batches, heads = call.query.shape[:2]
    flat_heads, rows, keys = (
        torch.arange(count, dtype=torch.int32, device="cpu")
        for count in (batches * heads, band.rows, band.keys)
    )
    flat_heads = flat_heads.view(batches, heads, 1, 1) + first_batch * heads
    return dropout.line_words(call.seed, flat_heads, rows[:, None], keys)
