"""Small, ordinary calls, such as a small model's decode step. Microseconds count, so this is one function."""

import torch

from sdpa_dispatch_kernels.request import Request, Result

from . import aten
from .masks import operator_bias
from .plan import is_small
from .results import laid_out


def forward(request: Request, keep_stats: bool) -> Result | None:
    """One call of the fused operator on the request's own tensors, or None if that will not do."""
    query, key, value, scale, mask, left, right, bottom_right = request[:8]
    batches, heads, rows, dim = query.shape
    _, kv_heads, keys, value_dim = value.shape
    if dim != value_dim or request.sinks is not None or not is_small(batches, heads, rows, keys, dim):
        return None
    offset = keys - rows if bottom_right else 0
    if left is not None and left < offset + rows - 1:
        return None
    causal = right is not None and offset + right < keys - 1
    if causal and (right != -offset or mask is not None or scale <= 0):
        return None

    operands, dtype = (query, key, value), query.dtype
    if dtype.itemsize == 2 and aten.forward_dtype(dtype, rows * heads // kv_heads) is not dtype:
        operands, dtype = (query.float(), key.float(), value.float()), torch.float32
    bias = None if mask is None else operator_bias(mask, dtype)
    if heads == kv_heads:
        out, lse = aten.attend_by_head(*operands, bias, causal, scale, keys)
    else:
        out, lse = aten.attend(*operands, bias, causal, scale)
    if not (rows == 1 and operands[0] is query and out.is_contiguous()):
        out = laid_out(out, query)
    return Result(out, aten.true_lse(lse, bias, query).contiguous() if keep_stats else None, None)
