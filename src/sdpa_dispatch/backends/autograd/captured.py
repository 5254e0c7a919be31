"""Reverse mode for a call with functions, whose captured tensors get gradients too."""

from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Result

from ...core.backend import Output
from ..math import attend
from .flat import DIFFERENTIABLE, PLACES, Frame, join, named, split
from .kernel import Kernel
from .reverse import save


def with_captured(kernel: Kernel, call: Call) -> Output:
    tensors, frame = split(call)
    out, lse = _WithCaptured.apply(kernel, frame, *tensors)
    return out, lse if call.options.return_lse else None


class _WithCaptured(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, frame: Frame, *tensors: Any) -> Any:
        result = kernel.forward(join(tensors, frame), True)
        save(ctx, kernel, frame, *tensors, result.out, result.lse, result.stats)
        return result.out, result.lse

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        *tensors, out, lse, stats = ctx.saved_tensors
        (grad_out, grad_lse), wanted = grads, ctx.needs_input_grad[2:]
        if grad_out is None:
            grad_out = torch.zeros_like(out)
        if torch.is_grad_enabled():
            # Fresh views, so that a tensor that is passed twice gets each gradient once.
            tensors = [
                each.view_as(each) if is_wanted else each
                for each, is_wanted in zip(tensors, wanted, strict=True)
            ]
            return None, None, *by_definition(join(tensors, ctx.frame), tensors, wanted, grad_out, grad_lse)

        learned = {
            index: tensors[index].detach().requires_grad_()
            for index in range(PLACES, len(tensors))
            if wanted[index]
        }
        call = join([learned.get(index, each) for index, each in enumerate(tensors)], ctx.frame)
        # Tiles add to the `.grad` of what is learned on their way to the query's gradient, so that is always wanted.
        needed = [name == "query" or getattr(named(wanted), name) for name in DIFFERENTIABLE]
        found = dict(
            enumerate(
                ctx.kernel.backward(call, Result(out=out, lse=lse, stats=stats), grad_out, grad_lse, needed)
            )
        )
        found |= {
            index: torch.zeros_like(each) if each.grad is None else each.grad
            for index, each in learned.items()
        }
        return (
            None,
            None,
            *(found.get(index) if is_wanted else None for index, is_wanted in enumerate(wanted)),
        )


def by_definition(call: Call, inputs: list[Any], wanted: Any, *grads: Tensor | None) -> list[Tensor | None]:
    """Gradients that can be differentiated again."""
    outputs, upstream = zip(
        *(pair for pair in zip(attend(call), grads, strict=False) if pair[1] is not None), strict=True
    )
    variables = [each for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    gradients = iter(
        torch.autograd.grad(outputs, variables, upstream, create_graph=True, materialize_grads=True)
    )
    return [next(gradients) if is_wanted else None for is_wanted in wanted]
