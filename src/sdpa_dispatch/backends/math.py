"""The math backend: the definition of attention, in plain differentiable tensor operations."""

import functools
import math
import operator

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .._compat import statically_known
from ..core.backend import Backend, Memory, Output
from ..core.band import Band
from ..core.dropout import draw_seed, is_kept
from ..core.functions import FUNCTION_FEATURES, Function, Grid, allowed_by_functions, grid_of, mask_functions
from ..core.shapes import batch_shape_of, broadcast_size, has_row_sinks, heads_of, in_query_layout
from ..core.spec import Spec
from ..core.validate import FLOATS
from ..quantization import QuantizedTensor
from .padding import run_padded
from .sinks import exp_from, infinite_part


def attend(call: Call, first_row: Tensor | int = 0) -> Output:
    """`first_row` is row 0's index to dropout and to functions."""
    if call.packing is not None:
        return run_padded(attend, call)
    weights, row_sum, lse = softmax_terms(call, first_row)
    out = (weights @ kv_for_each_head(call.value, call) / row_sum).to(call.query.dtype)
    return in_query_layout(out, call.query), lse.expand(out.shape[:-1]) if call.options.return_lse else None


def softmax_terms(call: Call, first_row: Tensor | int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Weights after dropout, their divisor, and the log-sum-exp. A row with no key has 0, 1 and -inf."""
    scores = _scores(call, first_row)
    sinks = None
    if call.sinks is not None:
        sinks = call.sinks[..., None].to(scores.dtype) if has_row_sinks(call) else _by_head(call.sinks, call)
    has_no_keys = statically_known(scores.shape[-1] == 0)
    row_max = (
        scores.sum(-1, keepdim=True) - math.inf if has_no_keys else scores.detach().amax(-1, keepdim=True)
    )
    row_max = (row_max if sinks is None else torch.maximum(row_max, sinks)).detach()
    is_empty = row_max == -math.inf
    safe_max = row_max.masked_fill(is_empty, 0)
    weights = torch.exp(scores - safe_max)
    row_sum = weights.sum(-1, keepdim=True)
    if sinks is not None:
        row_sum, row_max = row_sum + exp_from(sinks, safe_max), row_max + infinite_part(sinks)
    row_sum = row_sum.masked_fill(is_empty, 1)
    if call.options.dropout_p:
        weights = _dropped(
            weights, call, draw_seed(scores.device) if call.seed is None else call.seed, first_row
        )
    return weights, row_sum, (row_max + row_sum.log()).squeeze(-1)


def _scores(call: Call, first_row: Tensor | int) -> Tensor:
    """-inf where a key is masked."""
    query, key = call.query.to(_wide(call)), kv_for_each_head(call.key, call)
    band = Band.of(call.options, query.shape[-2], _keys_in_use(call))

    scores = query @ key.transpose(-2, -1) * call.scale
    if call.options.softcap is not None:
        scores = call.options.softcap * torch.tanh(scores / call.options.softcap)
    if call.alibi_slopes is not None:
        distances = (band.positions(query.device) - torch.arange(key.shape[-2], device=query.device)).abs()
        scores = scores - _by_head(call.alibi_slopes, call) * distances

    mask, conditions = call.attn_mask, []
    if mask is not None:
        # A new tensor either way: the caller may refill a bool mask before backward.
        conditions.append(mask.clone() if mask.dtype == torch.bool else mask != -math.inf)
    if call.seqused_k is not None or band.left is not None or band.right is not None:
        conditions.append(band.as_mask(key.shape[-2], query.device))
    if call.key_indices is not None:
        counts = repeat_kv(key_counts(call), call)
        conditions.append(counts > 0)
    visible = functools.reduce(operator.and_, conditions) if conditions else None
    if mask_functions(call):
        allowed = allowed_by_functions(call, _whole_grid(call, first_row), lambda: visible)
        visible = allowed if visible is None else visible & allowed

    if call.score_mod is not None:
        scores, visible = _modified(call.score_mod, _whole_grid(call, first_row), scores, visible)
    if mask is not None and mask.dtype != torch.bool:
        scores = scores + mask
    if call.key_indices is not None:
        scores = scores + counts.to(query.dtype).log()
    return scores if visible is None else torch.where(visible, scores, -math.inf)


def _modified(
    score_mod: Function, grid: Grid, scores: Tensor, visible: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Also returns what is still visible. What the function makes of the rest, NaN perhaps, must not flow back."""
    scores = scores.expand(*(index.shape[axis] for axis, index in enumerate(grid)))
    with torch.no_grad():
        modified, faults = score_mod(grid, scores)
    score_mod.check(faults, lambda: visible)
    if torch.is_grad_enabled():
        visible = modified != -math.inf if visible is None else visible & (modified != -math.inf)
        modified, _ = score_mod(grid, torch.where(visible, scores, 0), visible=visible)
    return modified.to(scores.dtype).expand(scores.shape), visible


def _whole_grid(call: Call, first_row: Tensor | int) -> Grid:
    batches, heads = (broadcast_size(*(operand.shape[axis] for operand in call.qkv)) for axis in (0, 1))
    sizes = batches, heads, call.query.shape[2], call.key.shape[2]
    batch, head, row, key = grid_of(call.query.device, *(slice(0, size) for size in sizes))
    return batch, head, row if isinstance(first_row, int) else (row + first_row).clamp_min(0), key


def key_counts(call: Call) -> Tensor:
    assert call.key_indices is not None
    indices, keys = call.key_indices.long(), call.key.shape[2]
    columns = torch.where((indices >= 0) & (indices < keys), indices, keys)
    counts = indices.new_zeros(*indices.shape[:3], keys + 1, dtype=torch.float32)
    return counts.scatter_add(3, columns, counts.new_ones(()).expand(columns.shape))[..., :keys]


def _wide(call: Call) -> torch.dtype:
    return torch.promote_types(call.query.dtype, torch.float32)


def _rank(call: Call) -> int:
    return max(operand.dim() for operand in call.qkv)


def _keys_in_use(call: Call) -> Tensor | int:
    if call.seqused_k is None:
        return call.key.shape[-2]
    return call.seqused_k.clamp(0, call.key.shape[-2])[(..., *[None] * min(_rank(call), 3))]


def _by_head(terms: Tensor, call: Call) -> Tensor:
    return (terms[..., None, None] if _rank(call) > 2 else terms[..., None]).to(_wide(call))


def kv_for_each_head(operand: Tensor | QuantizedTensor, call: Call) -> Tensor:
    """K or V as the definition sees it."""
    if isinstance(operand, QuantizedTensor):
        operand = operand.dequantize(call.query.dtype)
    operand = operand.to(_wide(call))
    if call.seqused_k is not None:
        # A weight of 0 would not hide the NaN of an unwritten cache.
        keys = torch.arange(operand.shape[-2], device=operand.device)
        operand = torch.where(keys[:, None] < _keys_in_use(call), operand, 0)
    operand = repeat_kv(operand, call)
    if call.key_indices is None:
        return operand
    return torch.where(repeat_kv(key_counts(call).any(2), call, -2)[..., None], operand, 0)


def repeat_kv(tensor: Tensor, call: Call, axis: int = -3) -> Tensor:
    heads, kv_heads = heads_of(call.query.shape), tensor.shape[axis] if tensor.dim() > 2 else 1
    if not call.options.enable_gqa or kv_heads == 1 or kv_heads == heads:
        return tensor
    return tensor.repeat_interleave(heads // kv_heads, axis)


def _dropped(weights: Tensor, call: Call, seed: Tensor, first_row: Tensor | int) -> Tensor:
    if call.options.dropout_p == 1:
        return weights * 0
    shapes = [(*operand.shape[:-2], 1, 1, 1) for operand in call.qkv]
    front = batch_shape_of(*shapes)
    flat_heads, rows, keys = (
        torch.arange(size, dtype=torch.int32, device=weights.device)
        for size in (math.prod(front), *weights.shape[-2:])
    )
    kept = is_kept(
        seed, flat_heads.view(*front, 1, 1), rows[:, None] + first_row, keys, call.options.dropout_p
    )
    return torch.where(kept, weights, 0) / (1 - call.options.dropout_p)


def _memory(spec: Spec) -> Memory:
    # Q, K and V for each head, widened.
    rows = spec.queries * (spec.dim + spec.value_dim) + spec.keys * (spec.dim + spec.value_dim)
    operands = spec.batches * spec.heads * rows * spec.wide_itemsize
    kept_matrices = 1 + ("softcap" in spec.features) + 1.25 * (spec.dropout_p > 0)
    saved = int(operands + spec.score_bytes * kept_matrices) if spec.gradients else 0
    copies_keys = (
        spec.dtype.itemsize == 2
        or heads_of(spec.key.shape) != spec.heads
        or {"seqused_k", "quantized", "packed"} & set(spec.features)
    )
    # K and V are not needed at once.
    copy = spec.batches * spec.heads * spec.keys * max(spec.dim, spec.value_dim) * spec.wide_itemsize
    return Memory(spec.score_bytes * (4 if spec.dropout_p else 3) + (copy if copies_keys else 0), saved)


BACKEND = Backend(
    "The definition, in float32 or wider, on any device. Its memory is quadratic in the length.",
    FLOATS,
    checks=(),
    prepare=lambda spec: attend,
    memory=_memory,
    features=(
        "align",
        "window_size",
        "seqused_k",
        "softcap",
        "alibi_slopes",
        "sinks",
        "return_lse",
        "packed",
        "block_table",
        "quantized",
        "row_sinks",
        "key_indices",
        "score_mod",
        "mask_mod",
        "block_mask",
        *FUNCTION_FEATURES,
    ),
    lowered=("packed",),
    torch_members=("MATH",),
)
