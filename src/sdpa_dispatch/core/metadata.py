"""Checks on the values of lengths, offsets, page numbers and key indices.

They run where reading is free, which is on the CPU. For other devices see `device_metadata.py`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Options

from ..errors import InvalidArgumentError
from .band import Band


def has_metadata(call: Call) -> bool:
    return call.seqused_k is not None or call.packing is not None or call.key_indices is not None


def has_checked_metadata(call: Call) -> bool:
    return call.query.is_cpu and has_metadata(call)


def check_metadata(call: Call) -> None:
    _check(*_metadata(call))


def with_deferred_check(call: Call) -> Call:
    """Under a tracer or a transform there are no values yet. The call then waits on an operator that checks them."""
    zero = torch.ops.sdpa_dispatch.check_metadata(*_metadata(call))
    if call.key_indices is not None:
        return call._replace(key_indices=call.key_indices + zero)
    if call.packing is None:
        return call._replace(seqused_k=call.seqused_k + zero)
    return call._replace(packing=call.packing._replace(cu_seq_q=call.packing.cu_seq_q + zero))


def with_tight_bounds(call: Call) -> Call:
    """A generous `max_q` or `max_k` must cost nothing."""
    if call.packing is None:
        return call
    room = call.key.shape[2] * (1 if call.block_table is None else call.block_table.shape[1])
    max_q, max_k = min(call.packing.max_q, call.query.shape[2]), min(call.packing.max_k, room)
    return call._replace(packing=call.packing._replace(max_q=max_q, max_k=max_k))


def visible_keys(options: Options, cu_seq_q: Tensor, seqused_k: Tensor) -> tuple[Tensor, Tensor]:
    return Band.of(options, cu_seq_q.diff().long(), seqused_k.long()).key_range()


def seen_pages(table: Tensor, start: Tensor, stop: Tensor, page_size: int) -> Tensor:
    """Whether each entry of a block table holds any of its sequence's visible keys."""
    firsts = torch.arange(table.shape[1], device=table.device) * page_size
    return torch.maximum(firsts, start[:, None]) < torch.minimum(firsts + page_size, stop[:, None])


def _encode_band(options: Options) -> list[int]:
    """As the operator takes it, and so as exported programs hold it."""
    left, right = (-1 if side is None else side for side in (options.left, options.right))
    return [left, right, int(options.bottom_right)]


def _decode_band(left: int, right: int, bottom_right: int) -> Options:
    return Options(
        left=None if left < 0 else left, right=None if right < 0 else right, bottom_right=bool(bottom_right)
    )


def _metadata(call: Call) -> tuple[Any, ...]:
    packing = call.packing
    cu_seq_q, cu_seq_k = (None, None) if packing is None else (packing.cu_seq_q, packing.cu_seq_k)
    max_q, max_k = (0, 0) if packing is None else (packing.max_q, packing.max_k)
    sizes = [call.query.shape[-2], call.key.shape[-2], call.key.shape[0], max_q, max_k]
    table = call.key_indices if call.packing is None else call.block_table
    return call.seqused_k, cu_seq_q, cu_seq_k, table, sizes, _encode_band(call.options)


def _check(
    seqused_k: Any, cu_seq_q: Any, cu_seq_k: Any, table: Any, sizes: list[int], band: list[int]
) -> None:
    tokens, keys, pages, max_q, max_k = sizes
    used = None if seqused_k is None else seqused_k.flatten().tolist()
    if cu_seq_q is None:
        _check_used(used, [keys] * len(used or ()), "the key length")
        if table is not None:
            _check_indices(table, keys)
        return
    _check_longest("max_q", max_q, _lengths("cu_seq_q", cu_seq_q, tokens))
    if table is not None:
        _check_used(used, [table.shape[1] * keys] * len(table), "what its row of block_table can hold")
        if not _lies_within(table, 0, pages):  # Entries that no row reaches may hold anything.
            _check_pages(table, *visible_keys(_decode_band(*band), cu_seq_q, seqused_k), pages, keys)
    else:
        stored = _lengths("cu_seq_k", cu_seq_k, keys)
        _check_used(used, stored, "the sequence's length in cu_seq_k")
        used = stored if used is None else used
    _check_longest("max_k", max_k, used or [])


@torch.library.custom_op(
    "sdpa_dispatch::check_metadata",
    mutates_args=(),
    schema="(Tensor? seqused_k, Tensor? cu_seq_q, Tensor? cu_seq_k, Tensor? table, SymInt[] sizes, "
    "SymInt[] band) -> Tensor",
)
def _operator(*metadata: Any) -> Tensor:
    _check(*metadata)
    return _zero()


@_operator.register_fake
def _zero(*metadata: Any) -> Tensor:
    return torch.zeros((), dtype=torch.int32, device="cpu")


@_operator.register_vmap
def _for_each(info: Any, dims: Sequence[Any], *metadata: Any) -> tuple[Tensor, None]:
    def turn(index: int) -> Tensor:
        pairs = zip(metadata, dims, strict=True)
        return _operator(*(each.select(dim, index) if isinstance(dim, int) else each for each, dim in pairs))

    return sum(map(turn, range(info.batch_size)), _zero()), None


def _lengths(name: str, cumulative: Tensor, tokens: int) -> list[int]:
    offsets = cumulative.tolist()
    if offsets[0] < 0:
        raise InvalidArgumentError(f"{name} starts at {offsets[0]}; offsets cannot be negative")
    lengths = [end - start for start, end in itertools.pairwise(offsets)]
    for index, length in enumerate(lengths):
        if length < 0:
            raise InvalidArgumentError(
                f"{name} decreases from {offsets[index]} to {offsets[index + 1]} at index {index + 1}"
            )
    if offsets[-1] > tokens:
        raise InvalidArgumentError(f"{name} ends at {offsets[-1]}, past the {tokens} tokens there are")
    return lengths


def _check_longest(name: str, promised: int, lengths: list[int]) -> None:
    if max(lengths, default=0) > promised:
        raise InvalidArgumentError(
            f"{name} is {promised}, but the longest sequence has {max(lengths)} tokens"
        )


def _check_used(used: list[int] | None, limits: list[int], limit_name: str) -> None:
    for index, (length, limit) in enumerate(zip(used or (), limits, strict=False)):
        if not 0 <= length <= limit:
            raise InvalidArgumentError(
                f"seqused_k[{index}] is {length}; it must lie between 0 and {limit}, {limit_name}"
            )


def _lies_within(entries: Tensor, start: int, stop: int) -> bool:
    if not entries.numel():
        return True
    least, most = map(int, entries.aminmax())
    return start <= least and most < stop


def pages_outside(table: Tensor, start: Tensor, stop: Tensor, pages: int, page_size: int) -> Tensor:
    """The entries that lie outside the pool, of those that hold keys `start` to `stop` of their sequence."""
    return seen_pages(table, start, stop, page_size) & ((table < 0) | (table >= pages))


def _check_pages(table: Tensor, start: Tensor, stop: Tensor, pages: int, page_size: int) -> None:
    outside = pages_outside(table, start, stop, pages, page_size)
    if outside.any():
        row, column = outside.nonzero()[0].tolist()
        raise InvalidArgumentError(
            f"block_table[{row}, {column}] is page {int(table[row, column])}, outside the pool of {pages} pages"
        )


def _check_indices(indices: Tensor, keys: int) -> None:
    if not _lies_within(indices, -1, keys):
        place = ((indices < -1) | (indices >= keys)).nonzero()[0].tolist()
        raise InvalidArgumentError(
            f"key_indices{place} is {int(indices[tuple(place)])}; it takes a key from 0 to {keys - 1}, or -1 for none"
        )
