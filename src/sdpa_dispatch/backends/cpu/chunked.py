"""Decode over a cache that must be gathered or converted first.

Each chunk is made in one buffer, and the fused operator reads it while it is still in the processor's cache.
"""

import math
from collections.abc import Iterator
from itertools import pairwise, repeat
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Result, is_prefix_of

from ...core.band import Band
from ...quantization import QuantizedTensor, apply_terms_
from ..sinks import with_sinks
from ..tiled.results import blank_result
from ..tiled.softmax import Scratch
from . import aten, budgets
from .dequantize import unpacked
from .precision import wide_dtype

_MERGED_AT_ONCE = 12


def takes(call: Call) -> bool:
    has_one_dim = call.query.shape[3] == call.value.shape[3] or is_prefix_of(call.value, call.key)
    return (
        call.query.shape[2] <= budgets.DECODE_ROWS
        and has_one_dim
        and call.attn_mask is call.alibi_slopes is None
    )


def forward(call: Call, band: Band, keep_stats: bool) -> Result:
    result, rows = blank_result(call, keep_stats)._replace(stats=None), slice(0, band.rows)
    edges, values_are_keys = _edges(call, band.reach(rows)), is_prefix_of(call.value, call.key)
    if edges[0] == edges[-1]:
        return result
    queries, scratch = call.query.to(wide_dtype(call.query.dtype)), Scratch(call.query.device)
    _, heads, _, dim = queries.shape
    fold = aten.heads_to_fold(1, heads, heads // call.key.shape[1], torch.get_num_threads())
    biases = [_bias(call, band, slice(*keys), fold) for keys in pairwise(edges)]
    for batch, query in enumerate(queries.reshape(len(queries), 1, -1, fold * band.rows, dim)):
        keys = _chunks(call, "key", batch, edges, scratch)
        values = repeat(None) if values_are_keys else _chunks(call, "value", batch, edges, scratch)
        outs: list[Tensor] = []
        lses: list[Tensor] = []
        for key, value, bias in zip(keys, values, biases, strict=False):
            out, lse = aten.attend_by_head(
                query, key, key if value is None else value, bias, False, call.options.scale
            )
            if len(outs) == _MERGED_AT_ONCE:
                outs, lses = ([each] for each in _merged(outs, lses))
            outs.append(out)
            lses.append(lse if bias is None else aten.true_lse(lse, bias, query))
        out, lse = _merged(outs, lses)
        out, lse = out.reshape(1, heads, -1, dim), lse.reshape(1, heads, -1)
        if call.sinks is not None:
            out, lse = with_sinks(out, lse, call.sinks[:, None])
        result.out[batch] = out[0, ..., : call.value.shape[3]]
        if result.lse is not None:
            result.lse[batch] = lse[0]
    return result


def _bias(call: Call, band: Band, keys: slice, fold: int) -> Tensor | None:
    rows = slice(0, band.rows)
    if band.holds(rows, keys):
        return None
    bias = band.reversed_bias(call, rows, keys.start, keys.stop - keys.start).flip(2)
    return bias.to(wide_dtype(call.query.dtype)).repeat(1, 1, fold, 1)


def _merged(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    if len(outs) == 1:
        return outs[0], lses[0]
    stacked = torch.stack(lses)
    lse = stacked.logsumexp(0)
    shares = stacked.softmax(0).masked_fill_(lse == -math.inf, 0)
    return torch.stack(outs).mul_(shares.unsqueeze(4)).sum(0), lse


def _edges(call: Call, seen: slice) -> list[int]:
    """Where the chunks meet. None has a page that no row sees, and no page is in two."""
    _, kv_heads, page_size, dim = call.key.shape
    stored = call.key.data.untyped_storage().nbytes() if isinstance(call.key, QuantizedTensor) else None
    # What is only copied is read once, and gains more from fewer calls than from staying in the nearest cache.
    passes = 1 if stored is None and call.query.dtype.itemsize > 2 else 2
    lines = call.query.shape[1:3].numel() // kv_heads
    step = max(budgets.chunk("cpu", stored) // (passes * kv_heads * dim), budgets.KEYS_PER_LINE * lines, 1)
    if call.block_table is not None:
        step = max(step - step % page_size, page_size)
    return [seen.start, *range(seen.start - seen.start % step + step, seen.stop, step), seen.stop]


def _chunks(call: Call, name: str, batch: int, edges: list[int], scratch: Scratch) -> Iterator[Tensor]:
    """Each is (1, KV heads, keys, dim) in the wide dtype, and lasts until the next is asked for."""
    stored, dtype = getattr(call, name), call.query.dtype
    is_quantized = isinstance(stored, QuantizedTensor)
    parts = [
        x.expand(*stored.shape[:3], -1)
        for x in (stored.parts() if is_quantized else [stored])
        if x is not None
    ]
    pieces: list[Any]
    if call.block_table is None:
        sizes = [stop - start for start, stop in pairwise(edges)]
        pieces = [part[batch : batch + 1, :, edges[0] : edges[-1]].split(sizes, 2) for part in parts]
    else:
        pieces = [
            _pages(part, call.block_table[batch], edges, scratch, f"{name} {n}")
            for n, part in enumerate(parts)
        ]
    for data, *terms in zip(*pieces, strict=True):
        if not is_quantized and dtype.itemsize > 2:
            yield data
            continue
        data = unpacked(stored.kind, data) if is_quantized else data
        elements = scratch.take(name, data.shape, torch.float32).copy_(data)
        if is_quantized:
            apply_terms_(elements, *terms)
            elements = elements.copy_(elements.to(dtype)) if dtype.itemsize == 2 else elements.to(dtype)
        yield elements


def _pages(pool: Tensor, table: Tensor, edges: list[int], scratch: Scratch, name: str) -> Iterator[Tensor]:
    by_slot = pool.transpose(1, 2)
    _, size, heads, dim = by_slot.shape
    counts = [-(-stop // size) - start // size for start, stop in pairwise(edges)]
    buffer = chunk = by_slot[:0]
    for (start, stop), count, pages in zip(
        pairwise(edges), counts, table[edges[0] // size :][: sum(counts)].split(counts), strict=True
    ):
        if count == 1:
            yield pool[int(pages)][None].narrow(2, start % size, stop - start)
            continue
        if count != buffer.shape[0]:
            buffer = scratch.take(name, (count, size, heads, dim), pool.dtype)
            chunk = buffer.view(1, -1, heads, dim).transpose(1, 2)
        torch.index_select(by_slot, 0, pages, out=buffer)
        yield chunk if stop - start == count * size else chunk.narrow(2, start % size, stop - start)
