"""vmap's dimension, folded into the batch where that needs no quadratic copy, and looped over elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import with_unit_stride

from .flat import FIXED_TENSORS, by_field

# A call folds only if it has no other tensor: no quantisation terms, packing, listed keys or dropout seed.
_FOLDABLE = ("query", "key", "value", "attn_mask", "sinks", "seqused_k", "alibi_slopes")


def vmap_over_batch(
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
    own = by_field(mapped)
    operands = {name: with_unit_stride(getattr(own, name)) for name in ("query", "key", "value")}
    mapped[:FIXED_TENSORS] = own._replace(**operands)
    folded = _folded(mapped, tensors, dims) if may_fold else None
    if folded is not None:
        outputs = tuple(None if each is None else each.unflatten(0, (size, -1)) for each in run(*folded))
    else:
        turns = [run(*(None if each is None else each[turn] for each in mapped)) for turn in range(size)]
        outputs = tuple(
            None if parts[0] is None else torch.stack(parts) for parts in zip(*turns, strict=True)
        )
    return outputs, tuple(None if each is None else 0 for each in outputs)


def _folded(mapped: list[Any], tensors: Sequence[Any], dims: Sequence[int | None]) -> list[Any] | None:
    own = by_field(mapped)
    others = (tensor for name, tensor in own._asdict().items() if name not in _FOLDABLE)
    if by_field(dims).sinks is not None or any(tensor is not None for tensor in others):
        return None
    size, batches = own.query.shape[:2]
    mask, slopes = own.attn_mask, own.alibi_slopes
    if mask is not None:
        mask = mask.expand(-1, batches, -1, -1, -1)
        if min(size, batches) > 1 and mask.stride(0) != batches * mask.stride(1) and mask.shape[3] > 1:
            return None
    if slopes is not None and slopes.dim() == 2:
        slopes = slopes[:, None].expand(-1, batches, -1)
    own = own._replace(attn_mask=mask, alibi_slopes=slopes, sinks=None)
    folded = [None if tensor is None else tensor.flatten(0, 1) for tensor in (*own, *mapped[FIXED_TENSORS:])]
    return [*by_field(folded)._replace(sinks=by_field(tensors).sinks), *folded[FIXED_TENSORS:]]
