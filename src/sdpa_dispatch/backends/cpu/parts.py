"""Splits a request whose sequences differ in length into parts whose sequences do not."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.request import Gradients, Packing, Quantization, Request

from .masks import compact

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
        if totals.mask is not None and own.mask is not None:
            self.scores_of(totals.mask).add_(own.mask)

    def request(self, whole: Request) -> Request:
        """Has neither packing nor `seqused_k`. With no keys, it is good only for a blank result."""
        mask, slopes, table = whole.mask, whole.alibi_slopes, whole.block_table
        if slopes is not None and slopes.ndim == 2 and len(slopes) > 1:
            slopes = slopes[self.members]
        take = self.keys.take if table is None and self.keys.length else _untouched
        return whole._replace(
            query=self.rows.take(whole.query),
            key=take(whole.key),
            value=take(whole.value),
            mask=None if mask is None else self.scores_of(mask),
            seqused_k=None,
            alibi_slopes=slopes,
            packing=None,
            block_table=None if table is None else table[self.members],
            key_quantization=take_terms(whole.key_quantization, whole.key, take),
            value_quantization=take_terms(whole.value_quantization, whole.value, take),
        )


def split(request: Request) -> Iterator[Part]:
    return _by_used_keys(request) if request.packing is None else _by_lengths(request, request.packing)


def take_terms(
    quantization: Quantization | None, codes: Tensor, take: Callable[[Tensor], Tensor]
) -> Quantization | None:
    """The scales and zero points that go with `take(codes)`."""
    if quantization is None:
        return None

    def taken(terms: Tensor) -> Tensor:
        return compact(take(terms.expand(*codes.shape[:3], -1)), dims=3)

    zero_points = None if quantization.zero_points is None else taken(quantization.zero_points)
    return quantization._replace(scales=taken(quantization.scales), zero_points=zero_points)


def _by_used_keys(request: Request) -> Iterator[Part]:
    start = 0
    for used, equals in groupby(_used_keys(request)):
        batches = slice(start, start + len(list(equals)))
        yield Part(batches, Batches(batches, request.query.shape[2]), Batches(batches, used))
        start = batches.stop


def _used_keys(request: Request) -> list[int]:
    assert request.seqused_k is not None
    room = request.key.shape[2] * (1 if request.block_table is None else request.block_table.shape[1])
    return [min(max(used, 0), room) for used in request.seqused_k.tolist()]


def _by_lengths(request: Request, packing: Packing) -> Iterator[Part]:
    """Short sequences have few distinct lengths, so however many there are, they make few parts."""
    row_starts = packing.cu_seq_q.tolist()
    if packing.cu_seq_k is None:
        key_starts, key_counts = [0] * len(row_starts), _used_keys(request)
    else:
        key_starts = packing.cu_seq_k.tolist()
        key_counts = _lengths(key_starts)
        if request.seqused_k is not None:
            key_counts = list(map(min, key_counts, _used_keys(request)))

    alike = defaultdict(list)
    for member, (rows, keys) in enumerate(zip(_lengths(row_starts), key_counts, strict=True)):
        if rows:
            alike[rows, keys].append(member)
    for (rows, keys), everyone in alike.items():
        most = _most_members(request, max(rows, keys))
        for first in range(0, len(everyone), most):
            members = everyone[first : first + most]
            yield Part(
                members,
                Sequences.at([row_starts[member] for member in members], rows),
                Sequences.at([key_starts[member] for member in members], keys),
            )


def _most_members(request: Request, tokens: int) -> int:
    is_quantized = request.key_quantization is not None or request.value_quantization is not None
    if is_quantized and request.block_table is None:
        return 1  # a copy of the codes would undo the saving
    _, heads, _, dim = request.query.shape
    return max(_GATHERED_ELEMENTS // (heads * tokens * dim), 1)


def _untouched(tensor: Tensor) -> Tensor:
    return tensor


def _lengths(starts: list[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(starts)]
