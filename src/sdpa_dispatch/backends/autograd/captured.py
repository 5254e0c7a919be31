"""Reverse mode for a call with functions, whose captured tensors get gradients too."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Result

from ...core.backend import Output
from ...core.functions import functions_of
from ..math import attend
from .flat import DIFFERENTIABLE, FLAT_COUNT, join, split
from .kernel import Kernel


def with_captured(kernel: Kernel, call: Call) -> Output:
    learned = () if call.score_mod is None else call.score_mod.captured
    out, lse = _WithCaptured.apply(kernel, call, *call[:4], call.sinks, *learned)
    return out, lse if call.options.return_lse else None


class _WithCaptured(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, call: Call, *differentiable: Any) -> Any:
        result = kernel.forward(call, True)
        tensors, ctx.frame = split(call)
        ctx.kernel, ctx.functions = kernel, functions_of(call)
        ctx.set_materialize_grads(False)
        # Saved so that autograd refuses a backward pass after one of them has been changed in place.
        ctx.save_for_backward(
            *tensors, *result, *(x for each in ctx.functions.values() for x in each.captured)
        )
        return result[:2]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved, wanted, is_twice = list(ctx.saved_tensors), ctx.needs_input_grad[2:], torch.is_grad_enabled()
        result = Result(*saved[FLAT_COUNT : FLAT_COUNT + 3])
        grad_out, grad_lse = torch.zeros_like(result.out) if grads[0] is None else grads[0], grads[1]

        def variable(tensor: Any, is_wanted: bool) -> Any:
            """A fresh one, so that a tensor that is passed twice gets each gradient once."""
            return (
                tensor
                if not is_wanted
                else tensor.view_as(tensor)
                if is_twice
                else tensor.detach().requires_grad_()
            )

        learned = tuple(map(variable, saved[FLAT_COUNT + 3 :], wanted[DIFFERENTIABLE:]))
        if is_twice:
            saved[:DIFFERENTIABLE] = map(variable, saved[:DIFFERENTIABLE], wanted)
        call = join(saved[:FLAT_COUNT], ctx.frame)._replace(**ctx.functions)
        if learned:
            call = call._replace(score_mod=replace(call.score_mod, captured=learned))
        if is_twice:
            return (
                None,
                None,
                *by_definition(call, [*saved[:DIFFERENTIABLE], *learned], wanted, grad_out, grad_lse),
            )
        # Tiles add to `.grad` on their way to the query's gradient.
        of_query, *others = ctx.kernel.backward(
            call, result, grad_out, grad_lse, (True, *wanted[1:DIFFERENTIABLE])
        )
        of_learned = (
            None if not is_wanted else torch.zeros_like(each) if each.grad is None else each.grad
            for each, is_wanted in zip(learned, wanted[DIFFERENTIABLE:], strict=True)
        )
        return None, None, of_query if wanted[0] else None, *others, *of_learned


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
