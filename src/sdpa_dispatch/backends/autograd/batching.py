"""vmap's dimension, folded into the batch where that needs no quadratic copy, and looped over elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .flat import TENSORS

_MASK, _SINKS, _SLOPES = (TENSORS.index(name) for name in ("attn_mask", "sinks", "alibi_slopes"))
# Quantisation terms, packing and the dropout seed.
_UNFOLDABLE = slice(TENSORS.index("key_scales"), len(TENSORS) + 1)


def over_batch(
    run: Callable[..., Sequence[Tensor | None]],
    tensors: Sequence[Any],
    dims: Sequence[int | None],
    size: int,
    may_fold: bool = True,
) -> tuple[tuple[Tensor | None, ...], tuple[int | None, ...]]:
    """`tensors` are a kernel's inputs, then any others that lead with the batch."""
    mapped = [
        None
        if tensor is None
        else tensor.expand(size, *tensor.shape)
        if dim is None
        else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]
    # The mapped dimension may have been the innermost.
    mapped[:3] = [_with_unit_stride(tensor) for tensor in mapped[:3]]
    folded = _folded(mapped, tensors, dims) if may_fold else None
    if folded is not None:
        outputs = tuple(None if each is None else each.unflatten(0, (size, -1)) for each in run(*folded))
    else:
        turns = [run(*(None if each is None else each[turn] for each in mapped)) for turn in range(size)]
        outputs = tuple(
            None if parts[0] is None else torch.stack(parts) for parts in zip(*turns, strict=True)
        )
    return outputs, tuple(None if each is None else 0 for each in outputs)


def _with_unit_stride(tensor: Any) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _folded(mapped: list[Any], tensors: Sequence[Any], dims: Sequence[int | None]) -> list[Any] | None:
    if dims[_SINKS] is not None or any(tensor is not None for tensor in mapped[_UNFOLDABLE]):
        return None
    size, batches = mapped[0].shape[:2]
    mapped = list(mapped)
    if mapped[_MASK] is not None:
        mask = mapped[_MASK] = mapped[_MASK].expand(-1, batches, -1, -1, -1)
        if min(size, batches) > 1 and mask.stride(0) != batches * mask.stride(1) and mask.shape[3] > 1:
            return None
    if mapped[_SLOPES] is not None and mapped[_SLOPES].dim() == 2:
        mapped[_SLOPES] = mapped[_SLOPES][:, None].expand(-1, batches, -1)
    folded = [None if tensor is None else tensor.flatten(0, 1) for tensor in mapped]
    folded[_SINKS] = tensors[_SINKS]
    return folded
