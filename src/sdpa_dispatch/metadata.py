"""Checks on the values of lengths, offsets and page numbers.

They run where reading is free, which is on the CPU. On other devices the kernels clamp what they read.
"""

import itertools

import torch
from torch import Tensor

from .call import Call
from .errors import InvalidArgumentError


def check_metadata(call: Call) -> None:
    if not call.query.is_cpu or not _has_values(call.query):
        return
    used = None if call.seqused_k is None else call.seqused_k.flatten().tolist()
    packing, table = call.packing, call.block_table
    if packing is None:
        _check_used(used, [call.key.shape[-2]] * len(used or ()), "the key length")
        return
    _check_longest("max_q", packing.max_q, _lengths("cu_seq_q", packing.cu_seq_q, call.query.shape[2]))
    if table is not None and call.seqused_k is not None:
        pages, _, page_size, _ = call.key.shape
        _check_used(used, [table.shape[1] * page_size] * len(table), "what its row of block_table can hold")
        _check_pages(table, call.seqused_k, pages, page_size)
    elif packing.cu_seq_k is not None:
        stored = _lengths("cu_seq_k", packing.cu_seq_k, call.key.shape[2])
        _check_used(used, stored, "the sequence's length in cu_seq_k")
        used = stored if used is None else used
    _check_longest("max_k", packing.max_k, used or [])


def _has_values(tensor: Tensor) -> bool:
    """Under a tracer or vmap there are none to read."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return (
        is_plain
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
    )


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


def _check_pages(table: Tensor, used: Tensor, pages: int, page_size: int) -> None:
    in_use = torch.arange(table.shape[1]) * page_size < used[:, None]
    outside = in_use & ((table < 0) | (table >= pages))
    if outside.any():
        row, column = outside.nonzero()[0].tolist()
        raise InvalidArgumentError(
            f"block_table[{row}, {column}] is page {int(table[row, column])}, outside the pool of {pages} pages"
        )
