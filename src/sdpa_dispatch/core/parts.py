"""Splits a call whose sequences differ in length into parts whose sequences do not."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Packing

from ..quantization import QuantizedTensor
from .dropout import with_head_offset
from .functions import functions_of
from .metadata import check_metadata
from .shapes import rearranged
from .views import add_into, write_into

_GATHERED_ELEMENTS = 2**19  # of query or key in one part. Longer sequences are worth a call each.


class BatchRange(NamedTuple):
    """The same `length` tokens of neighbouring batches."""

    batches: slice
    length: int
    start: int = 0

    def take(self, tensor: Tensor) -> Tensor:
        batches, _, tokens = tensor.shape[:3]
        if self.batches.stop - self.batches.start < batches:
            tensor = tensor[self.batches]
        return tensor if self.length == tokens else tensor.narrow(2, self.start, self.length)

    def put(self, tensor: Tensor, part: Tensor) -> None:
        self.take(tensor).copy_(part)

    def add(self, tensor: Tensor, part: Tensor) -> None:
        add_into(self.take(tensor), part)


class PackedRange(NamedTuple):
    """Packed sequences of one length, taken as a batch: a view if they are neighbours, or else a copy."""

    members: int
    length: int
    tokens: int | Tensor  # the first, or all of them

    @classmethod
    def at(cls, starts: list[int], length: int, device: torch.device) -> "PackedRange":
        if not length or all(second - first == length for first, second in pairwise(starts)):
            return cls(len(starts), length, starts[0] if length else 0)
        tokens = torch.tensor(starts, device=device)[:, None] + torch.arange(length, device=device)
        return cls(len(starts), length, tokens.flatten())

    def take(self, tensor: Tensor) -> Tensor:
        if isinstance(self.tokens, Tensor):
            taken = tensor[0].transpose(0, 1).index_select(0, self.tokens)
            return taken.unflatten(0, (self.members, self.length)).transpose(1, 2)
        taken = tensor.narrow(2, self.tokens, self.members * self.length)
        return (
            taken if self.members == 1 else taken[0].unflatten(1, (self.members, self.length)).transpose(0, 1)
        )

    def put(self, tensor: Tensor, part: Tensor) -> None:
        if isinstance(tokens := self.tokens, Tensor):
            by_token = part.transpose(1, 2).flatten(0, 1).to(tensor.dtype)
            write_into(tensor[0].transpose(0, 1), lambda whole: whole.index_copy_(0, tokens, by_token))
        else:
            self.take(tensor).copy_(part)

    def add(self, tensor: Tensor, part: Tensor) -> None:
        self.put(tensor, part)  # no two sequences share a token


TokenRange = BatchRange | PackedRange


class Part(NamedTuple):
    """Sequences with the same numbers of rows and of keys."""

    members: slice | list[int]  # their places among the batches or the packed sequences
    rows: TokenRange
    keys: TokenRange

    def scores_of(self, mask: Tensor) -> Tensor:
        return (mask if len(mask) == 1 else mask[self.members])[..., : self.keys.length]

    def put_gradients(self, totals: Gradients, own: Gradients) -> None:
        for span, name in ((self.rows, "query"), (self.keys, "key"), (self.keys, "value")):
            total, gradient = getattr(totals, name), getattr(own, name)
            if total is not None and gradient is not None:
                span.put(total, gradient)
        if totals.attn_mask is not None and own.attn_mask is not None:
            add_into(self.scores_of(totals.attn_mask), own.attn_mask)
        for total, gradient in zip(totals.captured or (), own.captured or (), strict=True):
            if total is not None and gradient is not None:
                total += gradient

    def call(self, whole: Call) -> Call:
        """Has neither packing nor `seqused_k`. With no keys, it is good only for a blank result."""
        query, key, value = self.rows.take(whole.query), whole.key, whole.value
        if whole.block_table is None and self.keys.length:
            key, value = rearranged(key, self.keys.take), rearranged(value, self.keys.take)
        return self.rest_of(whole, query=query, key=key, value=value)

    def rest_of(self, whole: Call, **operands: Any) -> Call:
        """All but query, key and value."""
        members, own = self.members, dict[str, Any]()
        first = members.start if isinstance(members, slice) else members[0]
        if whole.attn_mask is not None:
            own["attn_mask"] = self.scores_of(whole.attn_mask)
        for name in ("alibi_slopes", "block_table", "key_indices"):
            if (tensor := getattr(whole, name)) is not None and tensor.dim() > 1 and len(tensor) > 1:
                own[name] = tensor[members]
        if whole.seed is not None:
            own["seed"] = with_head_offset(whole.seed, first * whole.query.shape[1])
        if functions := functions_of(whole):
            numbers = range(first, members.stop) if isinstance(members, slice) else members
            batches = torch.tensor(numbers, device=whole.query.device)
            own |= {name: each.of_batches(batches) for name, each in functions.items()}
        return whole._replace(seqused_k=None, packing=None, **own, **operands)


def split(call: Call) -> Iterator[Part]:
    if call.query.is_meta:
        return iter([_longest(call)])
    if not call.query.is_cpu:
        check_metadata(call)  # The lengths are about to be read anyway.
    return _by_used_keys(call) if call.packing is None else _by_lengths(call, call.packing)


def cover_all(parts: list[Part], tensor: Tensor, side: str) -> bool:
    """Whether the "rows" or the "keys" of these parts leave out no token."""
    counts = (
        x.members.stop - x.members.start if isinstance(x.members, slice) else len(x.members) for x in parts
    )
    tokens = sum(count * getattr(part, side).length for count, part in zip(counts, parts, strict=True))
    return tokens == tensor.shape[0] * tensor.shape[2]


def _longest(call: Call) -> Part:
    """On the meta device the lengths are unknown, so one longest sequence stands for all parts."""
    if call.packing is None:
        batches = slice(0, len(call.query))
        return Part(batches, BatchRange(batches, call.query.shape[2]), BatchRange(batches, call.key.shape[2]))
    return Part(slice(0, 1), PackedRange(1, call.packing.max_q, 0), PackedRange(1, call.packing.max_k, 0))


def _by_used_keys(call: Call) -> Iterator[Part]:
    start = 0
    for used, equals in groupby(_used_keys(call)):
        batches = slice(start, start + len(list(equals)))
        yield Part(batches, BatchRange(batches, call.query.shape[2]), BatchRange(batches, used))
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
                PackedRange.at([row_starts[member] for member in members], rows, call.query.device),
                PackedRange.at([key_starts[member] for member in members], keys, call.query.device),
            )


def _most_members(call: Call, tokens: int) -> int:
    if call.seed is not None:
        return 1  # each has its own place in the dropout pattern
    is_quantized = QuantizedTensor in (type(call.key), type(call.value))
    if is_quantized and call.block_table is None:
        return 1  # a copy of the codes would undo the saving
    _, heads, _, dim = call.query.shape
    return max(_GATHERED_ELEMENTS * (1 if call.query.is_cpu else 32) // max(heads * tokens * dim, 1), 1)


def _lengths(starts: list[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(starts)]
