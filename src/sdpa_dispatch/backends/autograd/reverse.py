"""Reverse mode. The first order runs the kernel's own backward; higher orders differentiate the definition."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Result

from ... import _compat
from ...core.shapes import compact
from ..math import attend
from .batching import over_batch
from .flat import DIFFERENTIABLE, Frame, join, split
from .kernel import FiveGradients, Kernel, OpaqueKernel


def safe_to_save(call: Call) -> Call:
    """torch saves a bool mask's float form, so its callers may refill the mask or make it under `inference_mode`."""
    mask = call.attn_mask
    if mask is None or mask.dtype != torch.bool:
        return call
    return call._replace(attn_mask=compact(mask).clone().expand(mask.shape))


def save(ctx: Any, kernel: Kernel | OpaqueKernel, frame: Frame, *tensors: Any) -> None:
    ctx.kernel, ctx.frame = kernel, frame
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


def differentiate(
    ctx: Any, saved: Sequence[Any], grad_out: Tensor | None, grad_lse: Tensor | None, wanted: Sequence[bool]
) -> FiveGradients:
    """`saved` is the flat call, then its output, log-sum-exp and statistics."""
    *tensors, out, lse, stats = saved
    result, kernel, wanted = Result(out=out, lse=lse, stats=stats), ctx.kernel, wanted[: len(DIFFERENTIABLE)]
    if grad_out is None:
        grad_out = torch.zeros_like(result.out)
    # `is_grads_batched` has a vmap of its own, which can loop over an operator.
    if _compat.is_legacy_batched(grad_out) or (grad_lse is not None and _compat.is_legacy_batched(grad_lse)):
        kernel = OpaqueKernel(kernel.name, kernel.tiles)
    if torch.is_grad_enabled() or _compat.is_transformed():
        return Backward.apply(kernel, ctx.frame, wanted, *saved, grad_out, grad_lse)
    return kernel.backward(join(tensors, ctx.frame), result, grad_out, grad_lse, wanted)


class Attention(torch.autograd.Function):
    """The eager form. With `setup_context`, which torch.func needs, each call would cost several times more.

    Every kernel saves tensors of the same shapes, so a checkpoint may recompute the call on another.
    """

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, call: Call, *differentiable: Any) -> Any:
        result = kernel.forward(call, True)
        tensors, frame = split(call)
        save(ctx, kernel, frame, *tensors, result.out, result.lse, result.stats, kernel.marker)
        return (result.out, result.lse) if call.options.return_lse else result.out

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        *tensors, out, lse, stats, marker = ctx.saved_tensors
        if marker is not ctx.kernel.marker and marker.item() != ctx.kernel.number:
            with torch.no_grad():  # Another kernel's statistics need not suit this one's rounding.
                result = ctx.kernel.forward(join(tensors, ctx.frame), True)
            out, lse, stats = result.out, result.lse, result.stats
        saved = *tensors, out, lse, stats
        grad_out, grad_lse = (*grads, None)[:2]
        return None, None, *differentiate(ctx, saved, grad_out, grad_lse, ctx.needs_input_grad[2:])


class Backward(torch.autograd.Function):
    """The kernel's backward as a function of the inputs and the upstream gradients. It takes linear memory
    unless it is differentiated in turn."""

    @staticmethod
    def forward(kernel: Kernel, frame: Frame, wanted: Sequence[bool], *tensors: Any) -> tuple[Any, ...]:
        *inputs, out, lse, stats, grad_out, grad_lse = tensors
        return kernel.backward(
            join(inputs, frame), Result(out=out, lse=lse, stats=stats), grad_out, grad_lse, wanted
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, ctx.frame, ctx.wanted, *tensors, _out, _lse, _stats, grad_out, grad_lse = inputs
        ctx.save_for_backward(*tensors, grad_out, grad_lse)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        *inputs, grad_out, grad_lse = ctx.saved_tensors
        variables = [index for index in range(len(DIFFERENTIABLE)) if _is_float(inputs[index])]

        def definition(*values: Tensor) -> Any:
            changed = dict(zip(variables, values, strict=True))
            tensors = [changed.get(index, tensor) for index, tensor in enumerate(inputs)]
            out, lse = attend(join(tensors, ctx.frame))
            return (out,) if grad_lse is None else (out, lse)

        def first_order(values: tuple[Tensor, ...], upstream: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            gradients = torch.func.vjp(definition, *values)[1](upstream)
            return tuple(each for index, each in zip(variables, gradients, strict=True) if ctx.wanted[index])

        upstream = (grad_out,) if grad_lse is None else (grad_out, grad_lse)
        pull_back = torch.func.vjp(first_order, tuple(inputs[index] for index in variables), upstream)[1]
        of_values, of_upstream = pull_back(
            tuple(cotangents[index] for index in variables if ctx.wanted[index])
        )
        of_inputs = dict(zip(variables, of_values, strict=True))
        # The definition recomputes the result, so nothing flows through the saved one.
        return *[None] * 3, *map(of_inputs.get, range(len(inputs) + 3)), *(*of_upstream, None)[:2]

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[Any], kernel: Kernel, frame: Frame, wanted: Sequence[bool], *tensors: Any
    ) -> tuple[Any, ...]:
        def run(*folded: Any) -> Any:
            return Backward.apply(kernel, frame, wanted, *folded)

        # These two gradients are sums over the batch, which must not take in the mapped dimension.
        wants = dict(zip(DIFFERENTIABLE, wanted, strict=True))
        return over_batch(
            run, tensors, in_dims[3:], info.batch_size, may_fold=not (wants["attn_mask"] or wants["sinks"])
        )


def _is_float(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point()
