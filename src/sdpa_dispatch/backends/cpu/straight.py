"""Ordinary calls that are too short to gain from a plan, such as a decode step or a short prompt."""

import torch
from torch import Tensor

from sdpa_dispatch_kernels.request import Gradients, Request, Result, Wanted

from . import aten
from .budgets import runs_whole
from .masks import operator_bias
from .precision import forward_dtype
from .results import laid_out


def forward(request: Request, keep_stats: bool) -> Result | None:
    """One call of the fused operator on the request's own tensors, or None if that will not do."""
    query, key, value, scale, mask = request[:5]
    _, heads, rows, _ = query_shape = query.shape
    _, kv_heads, keys, _ = value_shape = value.shape
    causal = _causal_flag(request, query_shape, value_shape)
    if causal is None:
        return None

    operands, dtype = (query, key, value), query.dtype
    if dtype.itemsize == 2 and forward_dtype(dtype, rows * heads // kv_heads) is not dtype:
        operands, dtype = (query.float(), key.float(), value.float()), torch.float32
    bias = None if mask is None else operator_bias(mask, dtype)
    if heads == kv_heads:
        out, lse = aten.attend_by_head(*operands, bias, causal, scale, keys)
    else:
        out, lse = aten.attend(*operands, bias, causal, scale)
    if not (rows == 1 and operands[0] is query and out.is_contiguous()):
        out = laid_out(out, query)
    return Result(out, aten.true_lse(lse, bias, query).contiguous() if keep_stats else None, None)


def backward(request: Request, result: Result, grad_out: Tensor, wanted: Wanted) -> Gradients | None:
    """Likewise. Half precision, empty rows and steep scores all need the planned pass."""
    assert result.lse is not None
    query, key, value, scale, mask = request[:5]
    causal = _causal_flag(request, query.shape, value.shape)
    if causal is None or query.dtype.itemsize == 2 or not aten.restores_weights(result.lse):
        return None
    bias = None if mask is None else operator_bias(mask, query.dtype)
    of_query, of_key, of_value = aten.gradients(
        grad_out, (query, key, value), result.out, result.lse, bias, causal, scale
    )
    return Gradients(
        of_query if wanted.query else None,
        of_key if wanted.key else None,
        of_value if wanted.value else None,
        None,
    )


def _causal_flag(request: Request, query_shape: torch.Size, value_shape: torch.Size) -> bool | None:
    """What to tell the operator, or None if the call is large or the operator cannot express it."""
    scale, mask, left, right, bottom_right = request[3:8]
    batches, heads, rows, dim = query_shape
    _, _, keys, value_dim = value_shape
    if dim != value_dim or request.sinks is not None or not runs_whole(batches, heads, rows, keys, dim):
        return None
    offset = keys - rows if bottom_right else 0
    if left is not None and left < offset + rows - 1:
        return None
    if right is None or offset + right >= keys - 1:
        return False
    return True if right == -offset and mask is None and scale > 0 else None
