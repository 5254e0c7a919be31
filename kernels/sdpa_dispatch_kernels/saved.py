"""Checks what backward gets back from autograd, before a kernel follows its shapes."""

import torch
from torch import Tensor

from .call import Call, Result


def check_saved(call: Call, result: Result, grad_out: Tensor) -> None:
    """A saved-tensor hook, or an assignment to `.data`, can put any tensor in the place of forward's."""
    assert result.stats is not None
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    (batches, heads, rows, dim), (value_batches, kv_heads, keys, value_dim) = query.shape, value.shape
    scores = (batches, heads, rows, keys)
    fits = (
        query.dtype == key.dtype == value.dtype == result.out.dtype == grad_out.dtype
        and result.stats.dtype == torch.promote_types(query.dtype, torch.float32)
        and key.shape == (batches, kv_heads, keys, dim)
        and value_batches == batches
        and heads % kv_heads == 0
        and result.out.shape == grad_out.shape == (batches, heads, rows, value_dim)
        and result.stats.shape == (batches, heads, rows, 2)
        and (mask is None or all(size in (1, full) for size, full in zip(mask.shape, scores, strict=True)))
        and _is_metadata_intact(call)
    )
    if not fits:
        raise RuntimeError(
            "a tensor that attention saved for backward has come back with another shape or dtype"
        )


def _is_metadata_intact(call: Call) -> bool:
    """Whether lengths, offsets, key indices, slopes and sinks still have an entry wherever a kernel reads one."""
    (batches, heads, rows, _), packing, indices = call.query.shape, call.packing, call.key_indices
    starts = (None, None) if packing is None else (packing.cu_seq_q, packing.cu_seq_k)
    sequences = batches if packing is None else packing.cu_seq_q.numel() - 1
    integers: list[tuple[Tensor | None, tuple[int, ...]]] = [(call.seqused_k, (sequences,))]
    integers += [(each, (sequences + 1,)) for each in starts]
    if indices is not None:
        integers.append((indices, (batches, call.key.shape[1], rows, indices.shape[-1])))
    floats = [(call.alibi_slopes, (sequences, heads)), (call.sinks, (heads,))]
    return all(each is None or each.dtype in (torch.int32, torch.int64) for each, _ in integers) and all(
        each is None or _broadcasts(each, shape) for each, shape in integers + floats
    )


def _broadcasts(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(size in (1, full) for size, full in pairs)
