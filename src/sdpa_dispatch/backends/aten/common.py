"""What the backends that run torch's own kernels, cudnn and native, have in common."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Options

from ..._compat import size_hint, statically_known
from ...core.backend import Memory, Output, Runner, fused_saved_bytes
from ...core.band import Band
from ...core.devices import TORCH_VERSION, read_device
from ...core.readable import is_readable
from ...core.spec import Spec, TensorSpec
from ..autograd.function import recompute_and_differentiate, with_saveable_mask
from ..autograd.passes import load_passes
from ..hidden_keys import guard_masked_keys
from ..portable import rows_seeing
from . import layouts

# Rows see up to three future keys in half precision (pytorch/pytorch#195910). A mask tensor is not affected.
MPS_MENDED = (2, 13)
_LEAKS_ON_MPS = TORCH_VERSION < MPS_MENDED
_GRID_LIMIT = 65_535


def additive_mask(call: Call) -> Tensor | None:
    """The mask as numbers, with causality folded in unless the kernel's own flag can express it."""
    mask, query = call.attn_mask, call.query
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
    if call.options.is_causal and not has_plain_causality(call):
        rows, keys = query.shape[2], call.key.shape[2]
        visible = Band.of(call.options, rows, keys).as_mask(keys, query.device)[None, None]
        mask = torch.where(visible, query.new_zeros(()) if mask is None else mask, -math.inf)
    return mask


def has_plain_causality(call: Call) -> bool:
    options, query = call.options, call.query
    is_shifted = options.bottom_right and not statically_known(query.shape[2] == call.key.shape[2])
    # The checks turn these two away, but they see only one piece of a lowered call.
    is_faulty = (options.scale is not None and not options.scale > 0) or (query.is_mps and _LEAKS_ON_MPS)
    return options.is_causal and call.attn_mask is None and not (is_shifted or is_faulty)


def needs_bias(spec: Spec) -> bool:
    """Whether `additive_mask` gives a tensor."""
    return spec.mask is not None or "align" in spec.features


def guarding_masked_keys(run: Runner, spec: Spec) -> Runner:
    """Folded into a mask, causality no longer hides a NaN key, so this does. The caller's own mask acts as in torch,
    except on the CPU, where looking is free."""
    if not (needs_bias(spec) or spec.lowered):
        return run

    def guarded(call: Call) -> Output:
        options = call.options
        sees_every_key = options.bottom_right and statically_known(call.query.shape[2] == 1)
        is_folded = options.is_causal and not (has_plain_causality(call) or sees_every_key)
        if is_folded or (call.attn_mask is not None and is_readable(call.key)):
            return guard_masked_keys(run, call, partial(_rows_that_see, call))
        return run(call)

    return guarded


def _rows_that_see(call: Call, flags: Tensor) -> Tensor:
    mask = additive_mask(call)
    assert mask is not None
    return rows_seeing(mask, flags)


def memory(spec: Spec) -> Memory:
    batches, heads, rows, _ = spec.mask.shape if spec.mask else (1, 1, 1, 1)
    entries = batches * heads * (spec.queries if spec.is_causal else rows) * spec.keys
    bias = entries * spec.dtype.itemsize * needs_bias(spec)
    # A lowering builds its masks as the kernel needs them, and they are counted as its copies.
    return Memory(2 * bias * (not spec.lowered), fused_saved_bytes(spec, 1) + (bias if spec.gradients else 0))


def example_inputs(spec: Spec, kv_heads: int | None = None) -> tuple[Any, ...]:
    """Tensors of one row each that look to torch like the call's Q, K, V and mask."""

    def stand_in(name: str, tensor: TensorSpec, dtype: torch.dtype) -> Tensor:
        shape = [size_hint(size) for size in tensor.shape]
        offset = 0 if tensor.is_aligned else 1
        row = torch.empty(offset + shape[-1], dtype=dtype, device=spec.device.label)[offset:]
        return row.expand(shape).requires_grad_(
            spec.may_backward if name == "query" else name in spec.gradients
        )

    query, key, value = (stand_in(name, operand, spec.dtype) for name, operand in spec.operands.items())
    if kv_heads is not None:
        key, value = (operand[:, :1].expand(-1, size_hint(kv_heads), -1, -1) for operand in (key, value))
    mask = None
    if needs_bias(spec):
        front = spec.mask.shape[:2] if spec.mask else (1, 1)
        mask = stand_in("attn_mask", TensorSpec((*front, spec.queries, spec.keys), spec.dtype), spec.dtype)
    return query, key, value, mask


def grid_size(spec: Spec) -> str | None:
    """cuDNN and torch's flash kernel give batches and heads an axis of the grid each."""
    if max(spec.batches, spec.heads) > _GRID_LIMIT:
        return f"got batch {spec.batches} and {spec.heads} heads, needs at most {_GRID_LIMIT} of each"
    return None


def scale(spec: Spec) -> str | None:
    """A positive scale under `is_causal`, since torch's kernels mask before they scale."""
    return (
        f"got {spec.scale:g} with is_causal, needs a positive one"
        if spec.is_causal and not spec.scale > 0 and not spec.lowered
        else None
    )


def with_higher_orders(out: Tensor, call: Call) -> Tensor:
    # Compiled graphs cannot be differentiated twice, and fix their gradients' layout themselves.
    if not out.requires_grad or type(out) is not Tensor:
        return out
    call = with_saveable_mask(call)
    return _HigherOrders.apply(out, call.options, *call.qkv, call.attn_mask)


def _call_of(options: Options, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None) -> Call:
    return Call(query=query, key=key, value=value, attn_mask=attn_mask, options=options)


class _HigherOrders(torch.autograd.Function):
    """Passes a gradient on to torch's backward, which has no derivative. Under `create_graph` the gradients
    come from `tiled` instead, which can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, options: Options, *inputs: Any) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*inputs)
        is_cudnns = not out.is_cpu and out.grad_fn is not None and "Cudnn" in out.grad_fn.name()
        ctx.cudnn_cache_key = layouts.cudnn_cache_key(_call_of(options, *inputs)) if is_cudnns else None
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        (grad_out,) = grads
        if not torch.is_grad_enabled() or ctx.options.dropout_p:
            grad_out = (
                layouts.with_cached_grad_layout(grad_out, ctx.cudnn_cache_key)
                if ctx.cudnn_cache_key
                else grad_out
            )
            return grad_out, *[None] * 5
        call = _call_of(ctx.options, *ctx.saved_tensors)
        passes = load_passes("tiled", read_device(grad_out.device), ())
        *gradients, _of_sinks = recompute_and_differentiate(
            passes, call, grad_out, None, (*ctx.needs_input_grad[2:], False)
        )
        return None, None, *gradients
