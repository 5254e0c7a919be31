"""Cuts any call, dense, packed or paged, into blocks of rows that the reference takes one at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from ..core.band import Band
from ..core.dropout import is_kept
from ..core.functions import allowed_by_functions, mask_functions
from ..core.shapes import batch_shape_of, broadcast_size, has_row_sinks, heads_of, rearranged
from ..quantization import QuantizedTensor
from . import reference

# Fewer rows would not repay the copy of a block's keys. More would skip less of a causal mask or a window.
_FEWEST_ROWS, _MOST_ROWS = 16, 256


class Block(NamedTuple):
    """Every combination of these indices, each in rising order."""

    batches: Sequence[int]  # counted over all batch dimensions; one sequence of a packed call
    heads: Sequence[int]
    rows: Sequence[int]  # from the start of the sequence


class _Place(NamedTuple):
    block: Block
    coordinates: tuple[Tensor, Tensor, Tensor]  # its fields, shaped to broadcast together
    in_results: tuple[Tensor, ...]


class Blocks:
    def __init__(self, call: Call, dtype: torch.dtype | None = None, reads_lengths: bool = True) -> None:
        """`dtype` is what a quantised cache stands for. Reading `seqused_k` waits for the device, and lets
        blocks leave out unused keys. A packed call's lengths are always read."""
        self._call, self._dtype, self._device = call, dtype or call.query.dtype, call.query.device
        shapes, packing = [operand.shape for operand in call.qkv], call.packing
        self._batch_shape = (1,) if packing else batch_shape_of(*shapes) or (1,)
        self.heads = broadcast_size(*map(heads_of, shapes))
        self.batches = packing.cu_seq_q.shape[0] - 1 if packing else math.prod(self._batch_shape)
        self.row_shape = (*self._batch_shape, self.heads, call.query.shape[-2])

        self._latest: _Place | None = None
        self._used: list[int] | None = None
        if call.seqused_k is not None and (reads_lengths or packing):
            self._used = call.seqused_k.flatten().tolist()
        if packing:
            self._row_starts = packing.cu_seq_q.tolist()
        if packing and packing.cu_seq_k is not None:
            self._key_starts = packing.cu_seq_k.tolist()
            if self._used is None:
                self._used = [stop - start for start, stop in itertools.pairwise(self._key_starts)]

    def rows_of(self, batch: int) -> int:
        if self._call.packing is None:
            return self.row_shape[-1]
        return self._row_starts[batch + 1] - self._row_starts[batch]

    def keys_of(self, batch: int) -> int:
        return self._call.key.shape[-2] if self._used is None else self._used[batch]

    def cover(self, most_scores: int) -> Iterator[Block]:
        """Each row is in one block."""
        call, first = self._call, 0
        while first < self.batches:
            rows, keys = (
                self.rows_of(first),
                max(self.keys_of(first) if call.packing else call.key.shape[-2], 1),
            )
            row_step = max(min(max(most_scores // keys, _FEWEST_ROWS), _MOST_ROWS, rows), 1)
            head_step = max(most_scores // (keys * max(row_step, call.query.shape[-1])), 1)
            batch_step = 1 if call.packing else max(head_step // max(self.heads, 1), 1)
            batches = range(self.batches)[first : first + batch_step]
            for heads, own_rows in itertools.product(_cut(self.heads, head_step), _cut(rows, row_step)):
                yield Block(batches, heads, own_rows)
            first += batch_step

    def containing(self, index: Sequence[int]) -> Block | None:
        """The row at an index into `row_shape`. None for a packed token outside every sequence."""
        *front, head, row = index
        if self._call.packing is None:
            batch = sum(at * math.prod(self._batch_shape[axis + 1 :]) for axis, at in enumerate(front))
            return Block([batch], [head], [row])
        for sequence, (start, stop) in enumerate(itertools.pairwise(self._row_starts)):
            if start <= row < stop:
                return Block([sequence], [head], [row - start])
        return None

    def index(self, block: Block) -> tuple[Tensor, ...]:
        """Takes the block's (batches, heads, rows) from a tensor of `row_shape`."""
        return self._place(block).in_results

    def keys(self, block: Block) -> slice:
        """Those that its rows can see, by the band alone."""
        if self._call.seqused_k is not None and self._used is None:
            return slice(0, self._call.key.shape[-2])
        rows = slice(block.rows[0], block.rows[-1] + 1)
        lengths = {(self.rows_of(batch), self.keys_of(batch)) for batch in block.batches}
        reaches = [Band.of(self._call.options, *each).reach(rows) for each in lengths]
        return slice(min(each.start for each in reaches), max(each.stop for each in reaches))

    def for_logits(self, block: Block) -> dict[str, Any]:
        """The arguments of `reference.logits`. They are copies, with a KV head for each query head."""
        call, options, keys = self._call, self._call.options, self.keys(block)
        _, (batches, heads, rows), index = self._place(block)
        length, used = self.rows_of(block.batches[0]), self.keys_of(block.batches[0])
        found: dict[str, Any] = {
            "query": _pick(call.query, index).expand(*map(len, block), -1),
            "key": self._cached(call.key, block, index),
            "scale": call.scale,
            "window_size": (options.left, options.right),
            "softcap": options.softcap,
        }
        stop: Any = used
        if call.seqused_k is not None and call.packing is None:
            stop = call.seqused_k.flatten()[batches[..., None]].long()
            found["seqused_k"] = stop.flatten() - keys.start
        found["positions"] = rows[..., None] + (Band.of(options, length, stop).offset - keys.start)
        if (mask := call.attn_mask) is not None:
            found["attn_mask"] = _pick(mask if mask.shape[-1:] in ((), (1,)) else mask[..., keys], index)
        if (slopes := call.alibi_slopes) is not None:
            slopes = slopes.reshape(-1, self.heads)
            found["alibi_slopes"] = slopes[batches % len(slopes), heads].squeeze(2)
        if call.key_indices is not None:
            listed = _pick(call.key_indices, (batches, self._kv_heads(call.key_indices, heads), rows))
            found["key_indices"] = listed - keys.start
        if call.score_mod is not None or mask_functions(call):
            columns = torch.arange(keys.start, keys.stop, device=self._device)
            grid = (*(each[..., None] for each in (batches, heads, rows)), columns.view(1, 1, 1, -1))
            found["modify"] = partial(_through_functions, call, grid, dict(found))
        return found

    def sinks(self, block: Block) -> Tensor | None:
        """They broadcast to the block's (batches, heads, rows)."""
        if (sinks := self._call.sinks) is None:
            return None
        by_row = sinks if has_row_sinks(self._call) else sinks[:, None]
        return _pick(by_row[..., None], self.index(block)).squeeze(3)

    def for_attention(self, block: Block) -> dict[str, Any]:
        """The arguments of `reference.attention`."""
        call, found = self._call, self.for_logits(block)
        found |= {"value": self._cached(call.value, block, self.index(block)), "sinks": self.sinks(block)}
        if dropout_p := call.options.dropout_p:
            assert call.seed is not None
            batches, heads, rows = (each[..., None].int() for each in self._place(block).coordinates)
            keys = self.keys(block)
            columns = torch.arange(keys.start, keys.stop, dtype=torch.int32, device=self._device)
            kept = is_kept(call.seed, batches * self.heads + heads, rows, columns, dropout_p)
            found |= {"dropout_p": dropout_p, "kept": kept}
        return found

    def _place(self, block: Block) -> _Place:
        if self._latest is not None and self._latest.block is block:
            return self._latest
        batches, heads, rows = (
            # A list is copied from the host, which waits for the device.
            torch.arange(each.start, each.stop, device=self._device)
            if isinstance(each, range)
            else torch.tensor(each, device=self._device)
            for each in block
        )
        batches, heads, rows = batches.view(-1, 1, 1), heads.view(1, -1, 1), rows.view(1, 1, -1)
        front, tokens = [batches], rows
        if self._call.packing is not None:
            front, tokens = [torch.zeros_like(batches)], rows + self._row_starts[block.batches[0]]
        for size in reversed(self._batch_shape[1:]):
            front[:1] = front[0] // size, front[0] % size
        self._latest = _Place(block, (batches, heads, rows), (*front, heads, tokens))
        return self._latest

    def _kv_heads(self, operand: Any, heads: Tensor) -> Tensor:
        return heads * heads_of(operand.shape) // self.heads

    def _cached(self, operand: Any, block: Block, index: tuple[Tensor, ...]) -> Tensor:
        """The block's keys or values, dequantised."""
        call, keys, sequence = self._call, self.keys(block), block.batches[0]
        *batches, heads, _ = (each.squeeze(2) for each in index)
        heads = self._kv_heads(operand, heads)
        if call.block_table is not None:
            at, page_size = torch.arange(keys.start, keys.stop, device=self._device), operand.shape[2]
            slots = call.block_table[sequence, at // page_size].long(), heads[..., None], at % page_size
            taken = rearranged(operand, lambda pool: pool[slots])
        else:
            first = self._key_starts[sequence] if call.packing else 0
            own = slice(first + keys.start, first + keys.stop)
            taken = rearranged(operand, lambda each: _pick(each[..., own, :], (*batches, heads), 2))
        return taken.dequantize(self._dtype) if isinstance(taken, QuantizedTensor) else taken


def _cut(size: int, step: int) -> list[range]:
    return [range(size)[start : start + step] for start in range(0, size, step)]


def _pick(tensor: Tensor, index: tuple[Tensor, ...], inner_dims: int = 1) -> Tensor:
    """`tensor[index]`, for a tensor that broadcasts. It goes on broadcasting where it did."""
    tensor = tensor[(None,) * (len(index) + inner_dims - tensor.dim())]
    zero = index[0].new_zeros((1,) * index[0].dim())
    return tensor[tuple(zero if size == 1 else at for size, at in zip(tensor.shape, index, strict=False))]


def _through_functions(call: Call, grid: Any, without_functions: dict[str, Any], scores: Tensor) -> Tensor:
    def find_visible() -> Tensor:
        return reference.logits(**without_functions) != -math.inf

    if not scores.numel():
        return scores
    allowed = allowed_by_functions(call, grid, find_visible) if mask_functions(call) else None
    if (score_mod := call.score_mod) is not None:
        # Steps on scalars follow the scores into float64. Those on vectors, such as a matmul, cannot.
        given = scores.to(score_mod.program.score_dtype) if score_mod.program.has_vector_steps else scores
        with torch.no_grad():
            modified, faults = score_mod(grid, given)
        score_mod.check(faults if faults is None or allowed is None else faults & allowed, find_visible)
        if (
            scores.requires_grad
        ):  # What the function makes of a hidden score, NaN perhaps, must not flow back.
            is_finite = modified.isfinite()
            modified = torch.where(is_finite, score_mod(grid, torch.where(is_finite, given, 0))[0], modified)
        scores = modified.to(scores.dtype).expand(scores.shape)
    return scores if allowed is None else torch.where(allowed, scores, -math.inf)
