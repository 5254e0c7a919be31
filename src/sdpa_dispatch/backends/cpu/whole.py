"""Ordinary calls that are too short to gain from a plan, such as a decode step or a short prompt."""

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Result, Wanted, empty_output

from ..._compat import cpu_forward, has_saved_tensor_hooks
from ...core.backend import Output, Runner
from ...core.spec import Spec
from ..aten.common import with_higher_orders
from . import aten
from .budgets import DECODE_ROWS, runs_whole
from .masks import converted, operator_bias
from .precision import forward_dtype


def shortcut(spec: Spec, engine: Runner) -> Runner:
    """For calls that need no conversion and no blocks. The plan knows that, so no call has to find out."""
    if "attn_mask" in spec.gradients or (spec.gradients and spec.dtype.itemsize == 2):
        return engine
    if spec.traced or spec.transformed or spec.features or spec.dropout_p:
        return engine
    (batches, heads, rows, dim), kv_heads = spec.query.shape, spec.key.shape[1]
    dtype, causal, scale = spec.dtype, spec.is_causal, spec.options.scale
    # A decode step's plan serves up to twice its length.
    is_short = runs_whole(batches, heads, rows, spec.keys * (2 if rows <= DECODE_ROWS else 1), dim)
    if (
        dim != spec.value_dim
        or forward_dtype(dtype, rows * heads // kv_heads) is not dtype
        or (causal and (spec.mask or spec.scale <= 0))
        or not (is_short or (spec.mask is None and (rows == 1 or dtype.itemsize > 2)))
    ):
        return engine
    attend = (
        aten.attend
        if aten.may_fold(spec.query.shape, kv_heads, 2 * spec.keys, dtype)
        else aten.attend_by_head
    )

    def run(call: Call) -> Output:
        query, key, value, mask = call.query, call.key, call.value, call.attn_mask
        out, _ = attend(
            query, key, value, None if mask is None else operator_bias(mask, dtype), causal, scale
        )
        return out if rows == 1 and out.is_contiguous() else laid_out(out, query), None

    def run_one_row(call: Call) -> Output:
        out = cpu_forward(call.query, call.key, call.value)[0]
        return out if out.is_contiguous() else laid_out(out, call.query), None

    def train(call: Call) -> Output:
        """On the operator's own autograd node. Hooks, such as a checkpoint's, get what every backend saves."""
        if has_saved_tensor_hooks():
            return engine(call)
        bias = None if call.attn_mask is None else operator_bias(call.attn_mask, dtype)
        out, lse = aten.attend_by_head(*call.qkv, bias, causal, scale)
        if not aten.restores_weights(lse):
            return engine(call)
        return laid_out(with_higher_orders(out, call), call.query), None

    if spec.gradients:
        return train if is_short else engine
    is_bare = rows == 1 and attend is aten.attend_by_head and spec.keys >= aten.VECTOR and spec.mask is None
    return run_one_row if is_bare and not causal and scale is None else run


def forward(call: Call, keep_stats: bool) -> Result | None:
    """One call of the fused operator on the call's own tensors, or None if that will not do."""
    query, mask, scale = call.query, call.attn_mask, call.scale
    _, heads, rows, _ = query_shape = query.shape
    _, kv_heads, _, _ = value_shape = call.value.shape
    causal = _causal_flag(call, query_shape, value_shape)
    if causal is None:
        return None

    operands, dtype = call.qkv, query.dtype
    if dtype.itemsize == 2 and forward_dtype(dtype, rows * heads // kv_heads) is not dtype:
        operands, dtype = (
            (query.float(), converted(call.key, torch.float32), converted(call.value, torch.float32)),
            torch.float32,
        )
    bias = None if mask is None else operator_bias(mask, dtype)
    out, lse = (aten.attend if heads != kv_heads else aten.attend_by_head)(*operands, bias, causal, scale)
    if not (rows == 1 and operands[0] is query and out.is_contiguous()):
        out = laid_out(out, query)
    return Result(out, aten.true_lse(lse, bias, query).contiguous() if keep_stats else None, None)


def backward(call: Call, result: Result, grad_out: Tensor, wanted: Wanted) -> Gradients | None:
    """Likewise. Half precision, empty rows and steep scores all need the planned pass."""
    assert result.lse is not None
    (query, key, value, mask), scale = call[:4], call.scale
    causal = _causal_flag(call, query.shape, value.shape)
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


def laid_out(out: Tensor, query: Tensor) -> Tensor:
    """The output in the query's dtype and in `empty_output`'s layout, copied only if it is not."""
    if out.dtype is query.dtype:
        _, head_stride, row_stride, _ = query.stride()
        has_heads_inside = 0 < head_stride < row_stride and out.shape[2] > 1
        if (out.transpose(1, 2) if has_heads_inside else out).is_contiguous():
            return out
    return empty_output(query, out.shape[3]).copy_(out)


def _causal_flag(call: Call, query_shape: torch.Size, value_shape: torch.Size) -> bool | None:
    """What to tell the operator, or None if the call is large or the operator cannot express it."""
    left, right = call.options.left, call.options.right
    batches, heads, rows, dim = query_shape
    _, _, keys, value_dim = value_shape
    is_plain = (
        dim == value_dim and call.sinks is call.alibi_slopes is call.mask_mod is call.block_mask is None
    )
    if not is_plain or not runs_whole(batches, heads, rows, keys, dim):
        return None
    offset = keys - rows if call.options.bottom_right else 0
    if left is not None and left < offset + rows - 1:
        return None
    if right is None or offset + right >= keys - 1:
        return False
    return True if right == -offset and call.attn_mask is None and call.scale > 0 else None
