"""Joins attention results over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .errors import InvalidArgumentError


def merge_attention(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp over all the keys, from those over each part. Exact and differentiable.

    Each output is (..., L, Ev) and each log-sum-exp (..., L). Give sinks to one part only. A log-sum-exp cannot
    weigh a row whose every key is masked by `finfo.min`: its parts then count equally, whatever their sizes.
    """
    outputs, lses = list(outputs), list(lses)
    _check(outputs, lses)
    stacked = torch.stack(lses).to(torch.promote_types(lses[0].dtype, torch.float32))
    top = stacked.detach().amax(0)
    is_empty = top == -math.inf
    weights = torch.exp(stacked - top.masked_fill(is_empty, 0))
    total = weights.sum(0).masked_fill(is_empty, 1)
    shares = (weights / total).unsqueeze(-1)
    merged = outputs[0] * shares[0]
    for output, share in zip(outputs[1:], shares[1:], strict=True):
        merged = torch.addcmul(merged, output, share)
    return merged.to(outputs[0].dtype), top + total.log()


def _check(outputs: list[Tensor], lses: list[Tensor]) -> None:
    if not outputs or len(outputs) != len(lses):
        raise InvalidArgumentError(
            f"outputs and lses need the same number of parts, at least 1; got {len(outputs)} and {len(lses)}"
        )
    for name, parts in (("outputs", outputs), ("lses", lses)):
        for index, part in enumerate(parts):
            if not isinstance(part, Tensor) or not part.is_floating_point():
                got = part.dtype if isinstance(part, Tensor) else type(part).__name__
                raise InvalidArgumentError(f"{name}[{index}] must be a floating-point tensor, got {got}")
            shape = outputs[0].shape if name == "outputs" else outputs[0].shape[:-1]
            if (part.shape, part.dtype, part.device) != (shape, parts[0].dtype, outputs[0].device):
                raise InvalidArgumentError(
                    f"{name}[{index}] is {tuple(part.shape)} {part.dtype} on {part.device}, "
                    f"and must be {tuple(shape)} {parts[0].dtype} on {outputs[0].device}"
                )
