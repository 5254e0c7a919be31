"""Splits a call whose sequences differ in length into parts whose sequences do not."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Packing

from ...core.shapes import rearranged
from ...quantization import QuantizedTensor

_GATHERED_ELEMENTS = 2**19  # of query or key in one part. Longer sequences are worth a call each.


class Batches(NamedTuple):
    """The first `length` tokens of neighbouring batches."""

    batches: slice
    length: int

    def take(self, tensor: Tensor) -> Tensor:
        batches, _, tokens = tensor.shape[:3]
        if self.batches.stop - self.batches.start < batches:
            tensor = tensor[self.batches]
        return tensor if self.length == tokens else tensor.narrow(2, 0, self.length)

    def put(self, tensor: Tensor, part: Tensor) -> None:
        self.take(tensor).copy_(part)


class Sequences(NamedTuple):
    """Packed sequences of one length, taken as a batch: a view if they are neighbours, or else a copy."""

    tokens: slice | Tensor
    length: int

    @classmethod
    def at(cls, starts: list[int], length: int) -> "Sequences":
        if all(second - first == length for first, second in pairwise(starts)):
            return cls(slice(starts[0], starts[-1] + length), length)
        offsets = torch.arange(length, device="cpu")
        return cls((torch.tensor(starts, device="cpu")[:, None] + offsets).flatten(), length)

    def take(self, tensor: Tensor) -> Tensor:
        packed = tensor[0].transpose(0, 1)
        taken = packed[self.tokens] if isinstance(self.tokens, slice) else packed.index_select(0, self.tokens)
        return taken.unflatten(0, (-1, self.length)).transpose(1, 2)

    def put(self, tensor: Tensor, part: Tensor) -> None:
        if isinstance(self.tokens, slice):
            self.take(tensor).copy_(part)
        else:
            tokens = part.transpose(1, 2).flatten(0, 1).to(tensor.dtype)
            tensor[0].transpose(0, 1).index_copy_(0, self.tokens, tokens)


class Part(NamedTuple):
    """Sequences with the same numbers of rows and of keys."""

    members: slice | list[int]  # their places among the batches or the packed sequences
    rows: Batches | Sequences
    keys: Batches | Sequences

    @property
    def first_batch(self) -> int:
        """Its place in the dropout pattern, which packed sequences do not have."""
        return self.members.start if isinstance(self.members, slice) else 0

    def scores_of(self, mask: Tensor) -> Tensor:
        return (mask if len(mask) == 1 else mask[self.members])[..., : self.keys.length]

    def put_gradients(self, totals: Gradients, own: Gradients) -> None:
        for place, total, gradient in zip((self.rows, self.keys, self.keys), totals, own, strict=False):
            if total is not None and gradient is not None:
                place.put(total, gradient)
        if totals.attn_mask is not None and own.attn_mask is not None:
            self.scores_of(totals.attn_mask).add_(own.attn_mask)

    def call(self, whole: Call) -> Call:
        """Has neither packing nor `seqused_k`. With no keys, it is good only for a blank result."""
        mask, slopes, table = whole.attn_mask, whole.alibi_slopes, whole.block_table
        if slopes is not None and slopes.ndim == 2 and len(slopes) > 1:
            slopes = slopes[self.members]
        take = self.keys.take if table is None and self.keys.length else _untouched
        return whole._replace(
            query=self.rows.take(whole.query),
            key=rearranged(whole.key, take),
            value=rearranged(whole.value, take),
            attn_mask=None if mask is None else self.scores_of(mask),
            seqused_k=None,
            alibi_slopes=slopes,
            packing=None,
            block_table=None if table is None else table[self.members],
        )


def split(call: Call) -> Iterator[Part]:
    return _by_used_keys(call) if call.packing is None else _by_lengths(call, call.packing)


def _by_used_keys(call: Call) -> Iterator[Part]:
    start = 0
    for used, equals in groupby(_used_keys(call)):
        batches = slice(start, start + len(list(equals)))
        yield Part(batches, Batches(batches, call.query.shape[2]), Batches(batches, used))
        start = batches.stop


def _used_keys(call: Call) -> list[int]:
    assert call.seqused_k is not None
    room = call.key.shape[2] * (1 if call.block_table is None else call.block_table.shape[1])
    return [min(max(used, 0), room) for used in call.seqused_k.tolist()]


def _by_lengths(call: Call, packing: Packing) -> Iterator[Part]:
    """Short sequences have few distinct lengths, so however many there are, they make few parts."""
    row_starts = packing.cu_seq_q.tolist()
    if packing.cu_seq_k is None:
        key_starts, key_counts = [0] * len(row_starts), _used_keys(call)
    else:
        key_starts = packing.cu_seq_k.tolist()
        key_counts = _lengths(key_starts)
        if call.seqused_k is not None:
            key_counts = list(map(min, key_counts, _used_keys(call)))

    alike = defaultdict(list)
    for member, (rows, keys) in enumerate(zip(_lengths(row_starts), key_counts, strict=True)):
        if rows:
            alike[rows, keys].append(member)
    for (rows, keys), everyone in alike.items():
        most = _most_members(call, max(rows, keys))
        for first in range(0, len(everyone), most):
            members = everyone[first : first + most]
            yield Part(
                members,
                Sequences.at([row_starts[member] for member in members], rows),
                Sequences.at([key_starts[member] for member in members], keys),
            )


def _most_members(call: Call, tokens: int) -> int:
    is_quantized = QuantizedTensor in (type(call.key), type(call.value))
    if is_quantized and call.block_table is None:
        return 1  # a copy of the codes would undo the saving
    _, heads, _, dim = call.query.shape
    return max(_GATHERED_ELEMENTS // (heads * tokens * dim), 1)


def _untouched(tensor: Tensor) -> Tensor:
    return tensor


def _lengths(starts: list[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(starts)]
