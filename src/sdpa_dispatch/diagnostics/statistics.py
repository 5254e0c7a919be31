"""`attention_stats`: what the weights of a call look like, without holding them."""

import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .. import _compat
from ..adapters.autocast import autocast_inputs
from ..adapters.causal_bias import without_causal_bias
from ..adapters.functions import has_mods_or_indices, with_block_mask, with_recorded_mods
from ..adapters.nested import is_nested
from ..adapters.sharded import is_sharded
from ..api import Mask, Operand, Window
from ..core.arguments import as_call, check_types
from ..core.device_metadata import has_unchecked_metadata, nan_on_bad_metadata
from ..core.metadata import check_metadata, has_checked_metadata
from ..core.validate import validate
from ..errors import InvalidArgumentError
from . import reference
from .blocks import Block, Blocks

# On a CPU a block should stay in the cache. A GPU needs large ones to repay its launches.
_CPU_SCORES, _DEVICE_SCORES = 2**19, 2**24
_LOWEST_EXPONENT = -80.0  # a weight below it counts as 0


class AttentionStats(NamedTuple):
    """In float32, with no gradient. `max_logit` and `entropy`, in nats, are (..., H, L). `key_weight` is each
    key's weight summed over the rows, (..., H, S). A row with no key has -inf and 0."""

    max_logit: Tensor
    entropy: Tensor
    key_weight: Tensor


def attention_stats(
    query: Tensor,
    key: Operand,
    attn_mask: Mask | None = None,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    align: Literal["top_left", "bottom_right"] = "top_left",
    window_size: Window | None = None,
    seqused_k: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    key_indices: Tensor | None = None,
) -> AttentionStats:
    """The largest logit and the entropy of each row, and the weight that each key gets, in linear memory.

    The arguments are those of `scaled_dot_product_attention`. A logit is what softmax takes: after the scale, the
    soft cap and every bias. A sink is one more outcome in the entropy, and no part of `max_logit`.
    """
    call = as_call(
        query,
        key,
        key,
        attn_mask,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        align=align,
        window_size=window_size,
        seqused_k=seqused_k,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        score_mod=score_mod,
        mask_mod=mask_mod,
        key_indices=key_indices,
    )
    return (_outside_the_graph if torch.compiler.is_compiling() else _of_arguments)(call)


def _of_arguments(call: Call) -> AttentionStats:
    with torch.no_grad():
        call, keys = _checked(call)
        with _compat.without_autocast():
            found = _statistics(call, keys)
    added_dims = found.max_logit.dim() + 1 - max(call.query.dim(), call.key.dim())
    return AttentionStats(*(each[(0,) * added_dims] for each in found))


_outside_the_graph = _compat.never_compiled(_of_arguments)


def _checked(call: Call) -> tuple[Call, int]:
    """With the number of keys, from which autocast may cut the unused ones."""
    check_types(call := with_block_mask(call))
    if is_nested(call) or is_sharded(call):
        kind, remedy = (
            ("nested tensors", "each sequence") if is_nested(call) else ("DTensors", "the local shards")
        )
        raise InvalidArgumentError(f"attention_stats takes no {kind}; call it on {remedy}")
    given, call = call.key, autocast_inputs(call if call.attn_mask is None else without_causal_bias(call))
    call = with_recorded_mods(call) if has_mods_or_indices(call) else call
    validate(call)
    if has_checked_metadata(call):
        check_metadata(call)
    return call, given.shape[-2]


def _statistics(call: Call, keys: int) -> AttentionStats:
    blocks = Blocks(call, reads_lengths=call.query.is_cpu)
    max_logit = call.query.new_full(blocks.row_shape, -math.inf, dtype=torch.float32)
    entropy = torch.zeros_like(max_logit)
    key_weight = max_logit.new_zeros((*blocks.row_shape[:-1], keys))
    by_batch = key_weight.flatten(0, -3)
    for block, found in by_block(call, blocks):
        index, (batches, heads, _) = blocks.index(block), (slice(each[0], each[-1] + 1) for each in block)
        max_logit[index], entropy[index] = found.max_logit, found.entropy
        by_batch[batches, heads, blocks.keys(block)] += found.key_weight
    if has_unchecked_metadata(call):
        for each in (max_logit, entropy, key_weight):
            nan_on_bad_metadata(lambda _, result=each: (result, None), call)  # type: ignore[misc]
    return AttentionStats(max_logit, entropy, key_weight)


def by_block(call: Call, blocks: Blocks) -> Iterator[tuple[Block, AttentionStats]]:
    """Blocks that see no key are left out."""
    wide = torch.promote_types(call.query.dtype, torch.float32)
    most = torch.finfo(wide).max
    for block in blocks.cover(_CPU_SCORES if call.query.is_cpu else _DEVICE_SCORES):
        if (keys := blocks.keys(block)).start == keys.stop:
            continue
        arguments = blocks.for_logits(block)
        logits = reference.logits(**arguments | {name: arguments[name].to(wide) for name in ("query", "key")})
        max_logit = logits.amax(3)
        sinks = blocks.sinks(block)
        sinks = torch.full_like(max_logit, -math.inf) if sinks is None else sinks.to(wide).clamp_max(most)
        row_max = torch.maximum(max_logit, sinks).clamp_min(-most)
        shifted, weights = _with_exp(logits.sub_(row_max[..., None]))
        shifted_sinks, sink_weight = _with_exp(sinks - row_max)
        row_sum = (weights.sum(3) + sink_weight).clamp_min(1)  # It is less only in a row with no key.
        entropy = row_sum.log() - (shifted.mul_(weights).sum(3) + shifted_sinks * sink_weight) / row_sum
        key_weight = weights.div_(row_sum[..., None]).sum(2)
        yield block, AttentionStats(max_logit.float(), entropy.float(), key_weight.float())


def _with_exp(shifted: Tensor) -> tuple[Tensor, Tensor]:
    """-inf would make the product with its weight of 0 a NaN, and is several times slower to exponentiate."""
    weights = shifted.clamp_min_(_LOWEST_EXPONENT).exp()
    return shifted, torch.threshold_(weights, 2 * math.exp(_LOWEST_EXPONENT), 0)


def extremes(call: Call) -> Tensor:
    """The largest logit, and minus the least of the heads' mean entropies, so that `maximum` merges two calls'.

    The least entropy of any row would say nothing, since a causal call's first row always has 0.
    """
    blocks = Blocks(call, reads_lengths=call.query.is_cpu)
    largest = call.query.new_full((), -math.inf, dtype=torch.float32)
    total, rows = largest.new_zeros(2, blocks.heads)
    for block, found in by_block(call, blocks):
        heads, has_keys = slice(block.heads[0], block.heads[-1] + 1), found.max_logit != -math.inf
        largest = torch.maximum(largest, found.max_logit.amax())
        total[heads] += found.entropy.sum((0, 2))
        rows[heads] += has_keys.sum((0, 2))
    return torch.stack([largest, torch.where(rows > 0, -total / rows, -math.inf).amax()])
