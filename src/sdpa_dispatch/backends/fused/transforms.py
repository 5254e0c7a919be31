"""The form of the autograd function that torch.func can transform."""

from collections.abc import Sequence
from typing import Any

import torch

from .autograd import differentiate, save
from .batching import over_batch
from .kernel import Passes


class TransformedAttention(torch.autograd.Function):
    @staticmethod
    def forward(kernel: Passes, options: Sequence[Any], *inputs: Any) -> tuple[Any, ...]:
        return tuple(kernel.run_forward(options, inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save(ctx, inputs[0], inputs[1], inputs[2:], output)
        if output[2] is not None:
            ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return (
            None,
            None,
            *differentiate(ctx, ctx.saved_tensors, grads[0], grads[1], ctx.needs_input_grad[2:]),
        )

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[Any], kernel: Passes, options: Any, *inputs: Any
    ) -> tuple[Any, ...]:
        def run(*folded: Any) -> Any:
            return TransformedAttention.apply(kernel, options, *folded)

        return over_batch(run, inputs, in_dims[2:], info.batch_size)
