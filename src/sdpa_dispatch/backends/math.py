"""The math backend: the definition of attention, in plain differentiable tensor operations."""

import functools
import math
import operator

import torch
from torch import Tensor

from ..call import Call, Output, batch_shape_of, heads_of, in_query_layout
from ..dropout import draw_seed, is_kept
from ..quantization import QuantizedTensor
from ..selection.checks import Backend, Memory
from ..selection.names import SDPBackend
from ..selection.spec import FEATURES, Spec
from ..validate import FLOATS
from .padding import run_padded


def attend(call: Call, seed: Tensor | None = None) -> Output:
    """`seed` repeats an earlier call's dropout."""
    if call.packing is not None:
        return run_padded(attend, call)
    wide = torch.promote_types(call.query.dtype, torch.float32)
    query = call.query.to(wide)
    key, value = (_for_each_head(operand, call).to(wide) for operand in (call.key, call.value))
    keys = torch.arange(key.shape[-2], device=query.device)
    positions = torch.arange(query.shape[-2], device=query.device)[:, None]
    used: Tensor | int = key.shape[-2]
    conditions = []
    if call.seqused_k is not None:
        used = call.seqused_k.clamp(0, key.shape[-2]).view(*call.seqused_k.shape, *[1] * min(_rank(call), 3))
        conditions.append(keys < used)
        # A weight of 0 would not hide the NaN of an unwritten cache.
        key, value = (torch.where(keys[:, None] < used, operand, 0) for operand in (key, value))
    if call.bottom_right:
        positions = positions + (used - query.shape[-2])

    scores = query @ key.mT * call.effective_scale()
    if call.softcap is not None:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    if call.alibi_slopes is not None:
        scores = scores - _by_head(call.alibi_slopes, call).to(wide) * (positions - keys).abs()
    if call.attn_mask is not None and call.attn_mask.dtype == torch.bool:
        conditions.append(call.attn_mask)
    elif call.attn_mask is not None:
        scores = scores + call.attn_mask
        conditions.append(call.attn_mask != -math.inf)
    if call.is_causal:
        conditions.append(keys <= positions)
    if call.left is not None:
        conditions.append(keys >= positions - min(call.left, 2**62))
    if call.right is not None:
        conditions.append(keys <= positions + min(call.right, 2**62))
    if conditions:
        scores = torch.where(functools.reduce(operator.and_, conditions), scores, -math.inf)

    sinks = scores.new_full((), -math.inf) if call.sinks is None else _by_head(call.sinks, call).to(wide)
    weights, total, lse = _softmax_terms(scores, sinks)
    if call.dropout_p:
        weights = _dropped(weights, call, draw_seed(query.device) if seed is None else seed)
    out = (weights @ value / total).to(call.query.dtype)
    return in_query_layout(out, call.query), lse.expand(out.shape[:-1]) if call.return_lse else None


def _softmax_terms(scores: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, their divisor and the log-sum-exp. A row with no key has weights of 0 and a divisor of 1."""
    top = sinks.detach().expand(*scores.shape[:-1], 1) if sinks.dim() == 0 else sinks.detach()
    if scores.shape[-1]:
        top = torch.maximum(top, scores.detach().amax(-1, keepdim=True))
    is_empty = top == -math.inf
    origin = top.masked_fill(is_empty, 0)
    weights = torch.exp(scores - origin)
    total = (weights.sum(-1, keepdim=True) + torch.exp(sinks - origin)).masked_fill(is_empty, 1)
    return weights, total, (top + total.log()).squeeze(-1)


def _rank(call: Call) -> int:
    return max(operand.dim() for operand in call[:3])


def _by_head(terms: Tensor, call: Call) -> Tensor:
    return terms[..., None, None] if _rank(call) > 2 else terms[..., None]


def _for_each_head(operand: Tensor | QuantizedTensor, call: Call) -> Tensor:
    if isinstance(operand, QuantizedTensor):
        operand = operand.dequantize(call.query.dtype)
    heads, kv_heads = heads_of(call.query.shape), heads_of(operand.shape)
    if not call.enable_gqa or kv_heads == 1 or kv_heads == heads:
        return operand
    return operand.repeat_interleave(heads // kv_heads, -3)


def _dropped(weights: Tensor, call: Call, seed: Tensor) -> Tensor:
    if call.dropout_p == 1:
        return weights * 0
    shapes = [(*operand.shape[:-2], 1, 1, 1) for operand in call[:3]]
    front = batch_shape_of(*shapes)
    flat_heads, rows, keys = (
        torch.arange(size, dtype=torch.int32, device=weights.device)
        for size in (math.prod(front), *weights.shape[-2:])
    )
    kept = is_kept(seed, flat_heads.view(*front, 1, 1), rows[:, None], keys, call.dropout_p)
    return torch.where(kept, weights, 0) / (1 - call.dropout_p)


def _memory(spec: Spec) -> Memory:
    # Q, K and V for each head, widened.
    rows = spec.queries * (spec.dim + spec.value_dim) + spec.keys * (spec.dim + spec.value_dim)
    operands = spec.batches * spec.heads * rows * spec.wide_itemsize
    kept_matrices = 1 + ("softcap" in spec.features) + 1.25 * (spec.dropout_p > 0)
    saved = int(operands + spec.score_bytes * kept_matrices) if spec.gradients else 0
    return Memory(spec.score_bytes * (4 if spec.dropout_p else 3), saved)


MATH = Backend(
    SDPBackend.MATH,
    "The definition, in float32 or wider, on any device. Its memory is quadratic in the length.",
    FLOATS,
    checks=(),
    features=frozenset(FEATURES),
    runner=lambda spec, tiles: attend,
    memory=_memory,
)
