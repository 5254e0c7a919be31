"""The autograd function of every kernel. The first order runs the kernel's own backward pass, and higher orders
differentiate the definition."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Result

from ... import _compat
from ...core.shapes import unexpand
from ..math import attend
from .batching import vmap_over_batch
from .flat import DIFFERENTIABLE, FIXED_TENSORS, StaticArgs, differentiable_indices, flatten, unflatten
from .passes import BackendPasses, InputGradients, OperatorPasses


def with_saveable_mask(call: Call) -> Call:
    """Clones a bool mask. As with torch, callers may then overwrite it before backward, or make it under
    `inference_mode`."""
    mask = call.attn_mask
    if mask is None or mask.dtype != torch.bool:
        return call
    return call._replace(attn_mask=unexpand(mask).clone().expand(mask.shape))


def save(ctx: Any, passes: BackendPasses | OperatorPasses, static: StaticArgs, *tensors: Any) -> None:
    ctx.passes, ctx.static = passes, static
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


def differentiate(
    passes: BackendPasses | OperatorPasses,
    static: StaticArgs,
    saved: Sequence[Any],
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
) -> InputGradients:
    """`saved` is the flat call, then its output, log-sum-exp and statistics."""
    *tensors, out, lse, stats = saved
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    # `is_grads_batched` uses torch's legacy vmap. That hides storage from a kernel, but runs a custom operator once
    # for each sample. It also drops the graph of an autograd function.
    if _compat.is_legacy_batched(grad_out) or (grad_lse is not None and _compat.is_legacy_batched(grad_lse)):
        if torch.is_grad_enabled() or static.functions:
            gradient_at = _definition_backward(static, tensors, grad_out, grad_lse)
            pairs = zip(differentiable_indices(static), wanted, strict=True)
            return tuple(gradient_at[index] if is_wanted else None for index, is_wanted in pairs)
        passes = OperatorPasses(passes.name, passes.tiles)
    if torch.is_grad_enabled() or _compat.is_transformed():
        return AttentionBackward.apply(passes, static, wanted, *saved, grad_out, grad_lse)
    result = Result(out=out, lse=lse, stats=stats)
    return passes.backward(unflatten(tensors, static), result, grad_out, grad_lse, wanted)


def recompute_and_differentiate(
    passes: BackendPasses,
    call: Call,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
) -> InputGradients:
    """For a forward pass that another kernel ran, whose statistics need not suit this one's rounding."""
    with torch.no_grad():
        result = passes.forward(call, True)
    tensors, static = flatten(call)
    return differentiate(passes, static, (*tensors, *result), grad_out, grad_lse, wanted)


class Attention(torch.autograd.Function):
    """After the call come the tensors of it that may get a gradient: `DIFFERENTIABLE`, then what its `score_mod`
    has captured.

    Every kernel saves tensors of the same shapes, so a checkpoint may recompute the call on another.
    """

    @staticmethod
    def forward(ctx: Any, passes: BackendPasses, call: Call, *differentiable: Any) -> Any:
        result = passes.forward(call, True)
        tensors, static = flatten(call)
        save(ctx, passes, static, *tensors, *result, passes.saved_backend_id)
        return (result.out, result.lse) if call.options.return_lse else result.out

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any = None) -> tuple[Any, ...]:
        *saved, backend_id = ctx.saved_tensors
        passes, wanted = ctx.passes, ctx.needs_input_grad[2:]
        if backend_id is passes.saved_backend_id or backend_id.item() == passes.backend_id:
            gradients = differentiate(passes, ctx.static, saved, grad_out, grad_lse, wanted)
        else:
            # A checkpoint has recomputed forward on another backend.
            call = unflatten(saved[: -len(Result._fields)], ctx.static)
            gradients = recompute_and_differentiate(passes, call, grad_out, grad_lse, wanted)
        return None, None, *gradients


class AttentionUnderTransforms(torch.autograd.Function):
    """The form that torch.func needs. Its `setup_context` would make each eager call cost several times more."""

    @staticmethod
    def forward(passes: BackendPasses, static: StaticArgs, *inputs: Any) -> tuple[Any, ...]:
        return tuple(passes.forward(unflatten(inputs, static), True))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save(ctx, *inputs, *output)
        ctx.mark_non_differentiable(Result(*output).stats)

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any, _: Any) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[2 : 2 + len(DIFFERENTIABLE)]
        gradients = differentiate(ctx.passes, ctx.static, ctx.saved_tensors, grad_out, grad_lse, wanted)
        return None, None, *gradients, *[None] * (FIXED_TENSORS - len(DIFFERENTIABLE))

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[Any], passes: BackendPasses, static: StaticArgs, *inputs: Any
    ) -> tuple[Any, ...]:
        def run(*folded: Any) -> Any:
            return AttentionUnderTransforms.apply(passes, static, *folded)

        return vmap_over_batch(run, inputs, in_dims[2:], info.batch_size)


class AttentionBackward(torch.autograd.Function):
    """The kernel's backward pass as a function of the inputs and the upstream gradients. It takes linear memory
    unless it is differentiated in turn."""

    @staticmethod
    def forward(
        passes: BackendPasses, static: StaticArgs, wanted: Sequence[bool], *tensors: Any
    ) -> tuple[Any, ...]:
        *inputs, out, lse, stats, grad_out, grad_lse = tensors
        result = Result(out=out, lse=lse, stats=stats)
        return passes.backward(unflatten(inputs, static), result, grad_out, grad_lse, wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, ctx.static, ctx.wanted, *tensors, _out, _lse, _stats, grad_out, grad_lse = inputs
        ctx.save_for_backward(*tensors, grad_out, grad_lse)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        *inputs, grad_out, grad_lse = ctx.saved_tensors
        wanted = zip(differentiable_indices(ctx.static), cotangents, ctx.wanted, strict=True)
        cotangent_at = {index: cotangent for index, cotangent, is_wanted in wanted if is_wanted}

        def first_order(variables: dict[int, Tensor], *upstream: Tensor) -> dict[int, Tensor]:
            gradient_at = _definition_backward(ctx.static, _replaced(inputs, variables), *upstream)
            return {index: gradient_at[index] for index in cotangent_at}

        upstream = (grad_out,) if grad_lse is None else (grad_out, grad_lse)
        pull_back = torch.func.vjp(first_order, _variables(ctx.static, inputs), *upstream)[1]
        gradient_at, grad_grad_out, *grad_grad_lse = pull_back(cotangent_at)
        grad_inputs = map(gradient_at.get, range(len(inputs)))
        # The definition recomputes the result, so nothing flows through the saved one.
        grad_result = [None] * len(Result._fields)
        return None, None, None, *grad_inputs, *grad_result, grad_grad_out, *(grad_grad_lse or [None])

    @staticmethod
    def vmap(
        info: Any,
        in_dims: Sequence[Any],
        passes: BackendPasses,
        static: StaticArgs,
        wanted: Sequence[bool],
        *tensors: Any,
    ) -> tuple[Any, ...]:
        def run(*folded: Any) -> Any:
            return AttentionBackward.apply(passes, static, wanted, *folded)

        # All other gradients are sums over the batch, which must not take in the mapped dimension.
        _query, _key, _value, *wants_sums = wanted
        may_fold = not (any(wants_sums) or static.functions)
        return vmap_over_batch(run, tensors, in_dims[3:], info.batch_size, may_fold)


def _definition_backward(
    static: StaticArgs, tensors: Sequence[Any], grad_out: Tensor, grad_lse: Tensor | None = None
) -> dict[int, Tensor]:
    """The gradients of `_variables` by `math`, in quadratic memory. They can be differentiated again."""

    def definition(variables: dict[int, Tensor]) -> Any:
        out, lse = attend(unflatten(_replaced(tensors, variables), static))
        return out if grad_lse is None else (out, lse)

    pull_back = torch.func.vjp(definition, _variables(static, tensors))[1]
    return pull_back(grad_out if grad_lse is None else (grad_out, grad_lse))[0]


def _variables(static: StaticArgs, tensors: Sequence[Any]) -> dict[int, Tensor]:
    """The flat tensors that can have a gradient, by index."""
    found = {index: tensors[index] for index in differentiable_indices(static)}
    return {index: each for index, each in found.items() if each is not None and each.is_floating_point()}


def _replaced(tensors: Sequence[Any], variables: dict[int, Tensor]) -> list[Any]:
    return [variables.get(index, each) for index, each in enumerate(tensors)]
