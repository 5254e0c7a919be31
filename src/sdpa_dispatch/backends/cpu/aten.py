"""torch's fused CPU operator, with its faults on special values mended and its slow cases avoided.

Query, key and value share one head dim. A bias has the operands' dtype or float32, and a last stride of 1.
"""

import math
from functools import cache

import torch
from torch import Tensor

from ..._compat import cpu_backward, cpu_forward
from .budgets import DECODE_ROWS
from .precision import HALVES

VECTOR = 16  # keys
STEEP = 64.0  # beyond this, the rounding of a log-sum-exp would show in the weights that it restores
# The elements in a KV head from which folding pays. Two or three heads gain only once it outgrows the cache.
_FOLD_FROM = 2**11
_FOLD_FEW_FROM = 2**16
_ZERO_BIAS = {
    dtype: torch.zeros((1, 1, 1, 1), dtype=dtype, device="cpu")
    for dtype in (*HALVES, torch.float32, torch.float64)
}


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, in any layout. A row with no key has a log-sum-exp of 0."""
    batches, heads, rows, dim = shape = query.shape
    _, kv_heads, keys, _ = key.shape
    if not causal and may_fold(shape, kv_heads, keys, query.dtype):
        fold = heads_to_fold(batches, heads, heads // kv_heads, torch.get_num_threads())
        if fold > 1:
            query = query.reshape(batches, -1, fold * rows, dim)
            bias = None if bias is None else _folded_bias(bias, fold, rows)
            out, lse = attend_by_head(query, key, value, bias, False, scale)
            return out.reshape(batches, heads, rows, dim), lse
    return attend_by_head(query, key, value, bias, causal, scale)


def may_fold(query_shape: tuple[int, ...], kv_heads: int, keys: int, dtype: torch.dtype) -> bool:
    _, heads, rows, dim = query_shape
    group = heads // kv_heads
    is_long = keys * dim >= (_FOLD_FROM if group >= 4 else _FOLD_FEW_FROM)
    return group > 1 and rows <= DECODE_ROWS and (is_long or dtype in HALVES)


def attend_by_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """`attend` without folding the heads of a group into rows."""
    if bias is None:
        if key.shape[2] >= VECTOR:
            return cpu_forward(query, key, value, 0.0, causal, scale=scale)
        # The operator's scalar loop turns a NaN query into zeros, unless there is a bias.
        return cpu_forward(query, key, value, 0.0, causal, attn_mask=_ZERO_BIAS[query.dtype], scale=scale)
    out, lse = cpu_forward(query, key, value, 0.0, causal, attn_mask=bias, scale=scale)
    if out.dtype in HALVES and not float(lse.max()) < math.inf:
        # Its half-precision exp makes a number of inf minus inf.
        out.masked_fill_(lse.isposinf().unsqueeze(3), math.nan)
    return out, lse


def true_lse(lse: Tensor, bias: Tensor | None, query: Tensor) -> Tensor:
    """What `attend` returned, shaped by the query's rows, and -inf in the rows that the bias empties."""
    lse = lse.reshape(query.shape[:3])
    if bias is None or lse.all():
        return lse
    return lse.masked_fill(bias.amax(3) == -math.inf, -math.inf)


def restores_weights(lse: Tensor) -> bool:
    """Whether `gradients` can trust this log-sum-exp."""
    return float(torch.linalg.vector_norm(lse, math.inf)) <= STEEP


def gradients(
    grad_out: Tensor,
    operands: tuple[Tensor, ...],
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Not for half precision, in which the operator would also add the gradients up."""
    if out.stride(3) != 1:  # it has come back from a saved-tensor hook, and the operator would not check
        out = out.contiguous()
    return cpu_backward(grad_out, *operands, out, lse, 0.0, causal, attn_mask=bias, scale=scale)


@cache
def heads_to_fold(batches: int, heads: int, group: int, threads: int) -> int:
    """As many heads of a group as leave work for every thread. Folded, they read their keys once."""
    folds = (fold for fold in range(group, 1, -1) if group % fold == 0)
    return next((fold for fold in folds if batches * heads // fold >= threads), 1)


def _folded_bias(bias: Tensor, fold: int, rows: int) -> Tensor:
    batches, heads, own_rows, keys = bias.shape
    if heads == own_rows == 1:
        return bias
    return bias.expand(-1, max(heads, fold), rows, -1).reshape(batches, -1, fold * rows, keys)
