"""Cuts a cache down to the keys that a call uses, so that converting it costs in proportion to them."""

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Packing

from ..core.metadata import check_metadata, seen_pages, visible_keys, with_tight_bounds
from ..core.readable import is_readable
from ..core.validate import validate

_SMALL_CACHE = 2**16  # elements. Converting so many takes less time than finding those in use.


def with_used_keys(call: Call) -> Call:
    """The same call on a smaller cache. Off the CPU the lengths are not read, so only a pool can be cut."""
    key, value, table = call.key, call.value, call.block_table
    # A graph would be tied to the sizes that are compared here.
    if (call.seqused_k is None and call.packing is None) or torch.compiler.is_compiling():
        return call
    if any(type(each) is not Tensor or each.is_nested for each in call.qkv):
        return call
    if not is_readable(key):
        return call if table is None or key.is_cpu else _listed_pages(call, table)
    if key.numel() <= _SMALL_CACHE or call.key_indices is not None or call.block_mask is not None:
        return call
    # Bad input must be refused in the caller's own sizes and page numbers.
    blank = call.query.new_empty(())
    validate(call._replace(key=blank.expand(key.shape), value=blank.expand(value.shape)))
    check_metadata(call)
    if call.packing is None:
        return _leading_keys(call)
    return with_tight_bounds(
        _packed_keys(call, call.packing) if table is None else _seen_pages(call, call.packing, table)
    )


def _longest(lengths: Tensor | None) -> int:
    assert lengths is not None
    return max([1, *lengths.flatten().tolist()])


def _leading_keys(call: Call) -> Call:
    keys, mask = _longest(call.seqused_k), call.attn_mask
    return call._replace(
        key=call.key[..., :keys, :],
        value=call.value[..., :keys, :],
        attn_mask=mask[..., :keys] if mask is not None and mask.dim() else mask,
    )


def _packed_keys(call: Call, packing: Packing) -> Call:
    starts = packing.cu_seq_k
    assert starts is not None
    used = starts.diff() if call.seqused_k is None else call.seqused_k
    offsets = torch.nn.functional.pad(used.cumsum(0), (1, 0))
    total = int(offsets[-1])
    if 2 * total > call.key.shape[2]:  # Gathering is a second copy.
        return call
    tokens = (starts - offsets)[:-1].repeat_interleave(used) + torch.arange(total, device=starts.device)
    key, value = (
        # One token stays even if none is used, since no fused backend takes an empty cache.
        each.transpose(1, 2)[:, tokens if total else slice(1)].transpose(1, 2)
        for each in (call.key, call.value)
    )
    return call._replace(key=key, value=value, packing=packing._replace(cu_seq_k=offsets.to(starts.dtype)))


def _seen_pages(call: Call, packing: Packing, table: Tensor) -> Call:
    assert call.seqused_k is not None
    page_size, longest = call.key.shape[2], _longest(call.seqused_k)
    table = table[:, : -(-longest // page_size)]
    start, stop = visible_keys(call.options, packing.cu_seq_q, call.seqused_k)
    is_seen = seen_pages(table, start, stop, page_size)
    pages, renumbered = torch.where(is_seen, table, 0).unique(return_inverse=True)
    # A page may be a whole row of a cache, and longer than any sequence.
    key, value = (_pages(each[:, :, :longest], pages) for each in (call.key, call.value))
    return call._replace(key=key, value=value, block_table=renumbered.to(table.dtype))


def _listed_pages(call: Call, table: Tensor) -> Call:
    assert call.packing is not None
    pool, _, page_size, _ = call.key.shape
    table = table[:, : max(-(-call.packing.max_k // page_size), 1)]
    if 2 * table.numel() > pool:
        return call
    pages = table.clamp(0, pool - 1)
    places = torch.arange(table.numel(), dtype=table.dtype, device=table.device).view(table.shape)
    key, value = (_pages(each, pages.flatten()) for each in (call.key, call.value))
    # A page outside the pool stays outside it.
    return call._replace(key=key, value=value, block_table=torch.where(pages == table, places, -1))


def _pages(pool: Tensor, pages: Tensor) -> Tensor:
    return pool.transpose(1, 2)[pages].transpose(1, 2)
