"""Reverse mode. The first order runs the kernel's own backward; higher orders differentiate the definition."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from sdpa_dispatch_kernels.request import Result

from ...flat import TENSORS, unflatten
from ..math import attend
from .batching import over_batch
from .kernel import DIFFERENTIABLE, Inputs, Passes
from .opaque import OpaqueKernel

_KERNELS = ("flash", "efficient", "cpu")
_INPUTS = len(TENSORS) + 1
# Its shape names the kernel. Saved with the tensors, it is recomputed with them under a checkpoint.
_MARKERS = {name: torch.empty((0, number), device="cpu") for number, name in enumerate(_KERNELS)}


def save(ctx: Any, kernel: Passes, options: Sequence[Any], inputs: Inputs, result: Sequence[Any]) -> None:
    ctx.kernel, ctx.options = kernel, options
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *result)


def differentiate(
    ctx: Any, saved: Sequence[Any], grad_out: Tensor | None, grad_lse: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """One gradient for each of the inputs."""
    inputs, result = saved[:_INPUTS], Result(*saved[_INPUTS : _INPUTS + 3])
    wanted = tuple(wanted[:DIFFERENTIABLE])
    if grad_out is None:
        grad_out = torch.zeros_like(result.out)
    kernel = ctx.kernel
    # `is_grads_batched` has a vmap of its own, which can loop over an operator.
    if any(grad is not None and is_legacy_batchedtensor(grad) for grad in (grad_out, grad_lse)):
        kernel = OpaqueKernel(kernel.name, kernel.tiles)
    if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        gradients = Backward.apply(kernel, ctx.options, wanted, *inputs, *result, grad_out, grad_lse)
    else:
        gradients = kernel.run_backward(ctx.options, inputs, result, grad_out, grad_lse, wanted)
    return *gradients, *[None] * (_INPUTS - DIFFERENTIABLE)


class Attention(torch.autograd.Function):
    """The eager form. With `setup_context`, which torch.func needs, each call would cost several times more."""

    @staticmethod
    def forward(ctx: Any, kernel: Passes, options: Sequence[Any], *inputs: Any) -> tuple[Any, ...]:
        result = kernel.run_forward(options, inputs)
        save(ctx, kernel, options, inputs, (*result, _MARKERS[kernel.name]))
        return result.out, result.lse

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        if (recomputed_by := _KERNELS[saved[-1].shape[1]]) != ctx.kernel.name:
            raise RuntimeError(
                f"attention ran on {ctx.kernel.name} but was recomputed on {recomputed_by}: "
                "call backward() inside the same sdpa_kernel block as the forward pass"
            )
        return None, None, *differentiate(ctx, saved, grads[0], grads[1], ctx.needs_input_grad[2:])


class Backward(torch.autograd.Function):
    """The kernel's backward as a function of the inputs and the upstream gradients. It takes linear memory
    unless it is differentiated in turn."""

    @staticmethod
    def forward(
        kernel: Passes, options: Sequence[Any], wanted: Sequence[bool], *tensors: Any
    ) -> tuple[Any, ...]:
        inputs, result = tensors[:_INPUTS], Result(*tensors[_INPUTS:-2])
        return kernel.run_backward(options, inputs, result, tensors[-2], tensors[-1], wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, ctx.options, ctx.wanted, *tensors = inputs
        ctx.save_for_backward(*tensors[:_INPUTS], *tensors[-2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        *inputs, grad_out, grad_lse = ctx.saved_tensors
        variables = [index for index in range(DIFFERENTIABLE) if _is_float(inputs[index])]

        def definition(*values: Tensor) -> Any:
            changed = dict(zip(variables, values, strict=True))
            tensors = [changed.get(index, tensor) for index, tensor in enumerate(inputs)]
            out, lse = attend(unflatten(tensors, ctx.options)._replace(return_lse=True), inputs[-1])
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
        return *[None] * 3, *map(of_inputs.get, range(_INPUTS + 3)), *(*of_upstream, None)[:2]

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[Any], kernel: Passes, options: Any, wanted: Sequence[bool], *tensors: Any
    ) -> tuple[Any, ...]:
        def run(*folded: Any) -> Any:
            return Backward.apply(kernel, options, wanted, *folded)

        # These two gradients are sums over the batch, which must not take in the mapped dimension.
        return over_batch(run, tensors, in_dims[3:], info.batch_size, may_fold=not (wanted[3] or wanted[4]))


def _is_float(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point()
