"""The form of the autograd function that torch.func can transform."""

from collections.abc import Sequence
from typing import Any

import torch

from .batching import over_batch
from .flat import DIFFERENTIABLE, PLACES, Frame, join
from .kernel import Kernel
from .reverse import differentiate, save


class TransformedAttention(torch.autograd.Function):
    @staticmethod
    def forward(kernel: Kernel, frame: Frame, *inputs: Any) -> tuple[Any, ...]:
        result = kernel.forward(join(inputs, frame), True)
        return result.out, result.lse, result.stats

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save(ctx, *inputs, *output)
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        gradients = differentiate(ctx, ctx.saved_tensors, grads[0], grads[1], ctx.needs_input_grad[2:])
        return None, None, *gradients, *[None] * (PLACES - len(DIFFERENTIABLE))

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[Any], kernel: Kernel, frame: Frame, *inputs: Any
    ) -> tuple[Any, ...]:
        def run(*folded: Any) -> Any:
            return TransformedAttention.apply(kernel, frame, *folded)

        return over_batch(run, inputs, in_dims[2:], info.batch_size)
