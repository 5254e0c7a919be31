"""Backward through a `score_mod`, on one tile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ...core.functions import Function, Grid


def through_score_mod(
    score_mod: Function,
    grid: Grid,
    scores: Tensor,
    visible: Tensor,
    grad: Tensor,
    totals: Sequence[Tensor | None] | None,
) -> Tensor:
    """Returns the gradient of the scores before it, and adds those of its captured tensors to `totals`.

    Only the entries that the tile reads are differentiated, so a large table costs no more than a small one.
    """
    sums = list(totals or [None] * len(score_mod.captured))
    is_wanted = iter(total is not None for total in sums)
    score_mod = score_mod.with_tensors(lambda each: each.detach().requires_grad_(next(is_wanted)))
    cuts: list[tuple[int, list[Any], Tensor]] = []
    with _compat.autograd_inside_operator():
        scores = scores.detach().requires_grad_()
        modified, _ = score_mod(grid, scores, visible=visible, cuts=cuts)
        if not modified.requires_grad:
            return grad.zero_()
        leaves = [scores, *(entries for _, _, entries in cuts)]
        grad_scores, *grad_entries = torch.autograd.grad(
            modified.to(grad.dtype).expand(grad.shape),
            leaves,
            grad.masked_fill_(~visible, 0),
            materialize_grads=True,
        )
    for (number, indices, _), gradient in zip(cuts, grad_entries, strict=True):
        total = sums[number]
        assert total is not None
        if any(isinstance(each, Tensor) for each in indices):
            places = tuple(
                x if isinstance(x, Tensor) else torch.full((), x, device=total.device) for x in indices
            )
            total.index_put_(places, gradient.to(total.dtype), accumulate=True)
        else:
            total[tuple(indices)] += gradient
    return grad_scores.masked_fill(~visible, 0)
