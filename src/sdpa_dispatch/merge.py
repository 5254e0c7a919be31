"""Joins attention results over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .backends.sinks import exp_from, infinite_part
from .core.arguments import as_flag
from .errors import InvalidArgumentError


def merge_attention(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, packed: bool | None = None
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp over all the keys, from those over each part. Exact and differentiable.

    Each output is (..., L, Ev) and each log-sum-exp (..., L). Give sinks to one part only. A log-sum-exp cannot
    weigh a row whose every key is masked by `finfo.min`: its parts then count equally, whatever their sizes.

    Args:
        packed: True takes and returns `varlen_attn`'s layouts, (T, H, Ev) and (H, T). None means False, but refuses
            shapes that fit the packed reading.
    """
    outputs, lses = list(outputs), list(lses)
    _check(outputs, lses, None if packed is None else as_flag("packed", packed))
    stacked = torch.stack(lses).to(torch.promote_types(lses[0].dtype, torch.float32))
    row_max = stacked.detach().amax(0)
    is_empty = row_max == -math.inf
    weights = exp_from(stacked, row_max.masked_fill(is_empty, 0))
    row_sum = weights.sum(0).masked_fill(is_empty, 1)
    shares = ((weights / row_sum).mT if packed else weights / row_sum).unsqueeze(-1)
    merged = outputs[0] * shares[0]
    for output, share in zip(outputs[1:], shares[1:], strict=True):
        merged = torch.addcmul(merged, output, share)
    return merged.to(outputs[0].dtype), row_max + row_sum.log() + infinite_part(stacked).sum(
        0
    ) / row_sum.detach()


def _check(outputs: list[Tensor], lses: list[Tensor], packed: bool | None) -> None:
    if not outputs or len(outputs) != len(lses):
        raise InvalidArgumentError(
            f"outputs and lses need the same number of parts, at least 1; got {len(outputs)} and {len(lses)}"
        )
    for name, parts in (("outputs", outputs), ("lses", lses)):
        for index, part in enumerate(parts):
            if not isinstance(part, Tensor) or not part.is_floating_point():
                got = part.dtype if isinstance(part, Tensor) else type(part).__name__
                raise InvalidArgumentError(f"{name}[{index}] must be a floating-point tensor, got {got}")
    by_row = _lse_shape(outputs[0].shape, lses[0].shape, packed)
    for name, parts, shape in (("outputs", outputs, outputs[0].shape), ("lses", lses, by_row)):
        for index, part in enumerate(parts):
            if (part.shape, part.dtype, part.device) != (shape, parts[0].dtype, outputs[0].device):
                raise InvalidArgumentError(
                    f"{name}[{index}] is {tuple(part.shape)} {part.dtype} on {part.device}, "
                    f"and must be {tuple(shape)} {parts[0].dtype} on {outputs[0].device}"
                )


def _lse_shape(output: torch.Size, lse: torch.Size, packed: bool | None) -> tuple[int, ...]:
    if packed and len(output) != 3:
        raise InvalidArgumentError(f"with packed=True each output is (T, H, Ev), got {tuple(output)}")
    if packed is None and len(output) == 3 and lse == (output[1], output[0]):
        raise InvalidArgumentError(
            f"outputs of {tuple(output)} with lses of {tuple(lse)} may be varlen_attn's: "
            "pass packed=True if they are, and packed=False if they are (H, L, Ev) and (H, L)"
        )
    return (output[1], output[0]) if packed else output[:-1]
