"""A packed or paged call as a padded one, for the math backend. No value is read on the host."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .._compat import statically_known
from ..core.backend import Output
from ..core.band import Band
from ..core.functions import functions_of
from ..core.shapes import rearranged
from ..quantization import QuantizedTensor


def run_padded(run: Callable[[Call, Tensor], Output], call: Call) -> Output:
    assert call.packing is not None
    cu_seq_q, cu_seq_k = call.packing.cu_seq_q, call.packing.cu_seq_k
    max_q, max_k = call.packing.max_q, call.packing.max_k
    tokens, device = call.query.shape[2], call.query.device
    rows, keys = (torch.arange(size, device=device) for size in (max_q, max_k))

    # Padding goes on the side that leaves each row at its position.
    starts, ends = cu_seq_q[:-1, None].long(), cu_seq_q[1:, None].long()
    firsts = ends - max_q if call.options.bottom_right else starts
    row_tokens = firsts + rows
    is_token = (row_tokens >= starts.clamp_min(0)) & (row_tokens < ends.clamp_max(tokens))
    row_tokens = torch.where(is_token, row_tokens, tokens)

    used = call.seqused_k
    if cu_seq_k is not None:
        stored = cu_seq_k[1:] - cu_seq_k[:-1]
        used = stored if used is None else torch.minimum(used, stored)
        pages, slots = torch.zeros_like(keys), cu_seq_k[:-1, None] + keys
    else:
        assert call.block_table is not None
        page_size = call.key.shape[2]
        columns = (keys // page_size).clamp_max(call.block_table.shape[1] - 1)
        pages, slots = call.block_table[:, columns], keys % page_size

    def gathered(pool: Tensor) -> Tensor:
        if statically_known(pool.shape[0] == 0) or statically_known(pool.shape[2] == 0):
            return pool.sum((0, 2), keepdim=True).to(pool.dtype).expand(len(starts), -1, len(keys), -1)
        return pool[pages.clamp(0, pool.shape[0] - 1), :, slots.clamp(0, pool.shape[2] - 1)].transpose(1, 2)

    # One more token takes the rows that are padding.
    query = torch.nn.functional.pad(call.query[0].transpose(0, 1), (0, 0, 0, 0, 0, 1))[row_tokens]
    key, value = (rearranged(operand, gathered) for operand in (call.key, call.value))
    if call.block_table is not None and used is not None:
        # A page that no row sees may hold NaN, which a weight of 0 would not hide.
        start, stop = Band.of(call.options, ends - starts, used[:, None].long()).key_range()
        is_seen = ((start <= keys) & (keys < stop))[:, None, :, None]
        key, value = (
            torch.where(
                is_seen, each.dequantize(query.dtype) if isinstance(each, QuantizedTensor) else each, 0
            )
            for each in (key, value)
        )
    padded = call._replace(
        query=query.transpose(1, 2), key=key, value=value, seqused_k=used, packing=None, block_table=None
    )
    if functions_of(call):  # They must not fail on padding, or pass it a gradient.
        padded = padded._replace(attn_mask=is_token[:, None, :, None])
    out, lse = run(padded, (firsts - starts).int()[..., None, None])

    def repacked(result: Tensor, fill: Any) -> Tensor:
        by_row = result.transpose(1, 2)
        blank = by_row.new_full((tokens + 1, *by_row.shape[2:]), fill)
        return blank.index_put((row_tokens,), by_row)[:tokens].transpose(0, 1)[None]

    return repacked(out, 0), None if lse is None else repacked(lse, -math.inf)
