"""Host side of the efficient kernels."""

import torch
from torch import Tensor

from ..common.arguments import disguised
from ..common.backward import RowTerms
from ..common.launcher import ceil_div
from ..common.passes import BackwardPass, ForwardPass
from ..request import Gradients, Request, Result, Wanted
from ..tiles import Gpu, efficient_table
from .kernels import (
    MaskGrad,
    efficient_forward,
    efficient_key_grad,
    efficient_mask_grad,
    efficient_query_grad,
)
from .prepass import Prepass


def forward(request: Request, gpu: Gpu, keep_stats: bool) -> Result:
    launcher = ForwardPass(request, gpu, efficient_table(request.query.element_size()), keep_stats)
    prepass = Prepass(launcher, launcher.tile)
    return launcher.run(efficient_forward, prepass.survey, prepass.lists(launcher.tile))


def backward(
    request: Request, gpu: Gpu, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    table = efficient_table(request.query.element_size())
    passes = BackwardPass(request, gpu, table, result, grad_out, grad_lse, wanted)
    query_tile, key_tile = passes.tiles.query_grad, passes.tiles.key_grad
    prepass = Prepass(passes, query_tile, key_tile)
    if wanted.query:
        passes.run_query_grad(efficient_query_grad, prepass.survey, prepass.lists(query_tile))
    if wanted.key or wanted.value:
        passes.run_key_grad(efficient_key_grad, prepass.survey, prepass.lists(key_tile, by_keys=True))
    mask = request.mask
    if mask is None or not wanted.mask:
        return passes.gradients
    if mask.shape[3] == 1:
        grad = _row_bias_grad(request, result, -RowTerms(*passes.row_terms.unbind(3)).minus_delta, grad_lse)
    else:
        grad = _mask_grad(passes, prepass, mask)
    return passes.gradients._replace(mask=grad.sum_to_size(mask.shape).to(mask.dtype))


def _row_bias_grad(request: Request, result: Result, delta: Tensor, grad_lse: Tensor | None) -> Tensor:
    """What is added to a whole row moves only its lse and its sink's share. Summing the gradients of the
    row's scores would give the same, plus rounding errors that do not cancel."""
    assert result.lse is not None
    grad = torch.zeros_like(delta) if grad_lse is None else grad_lse
    if request.sinks is not None:
        grad = grad + delta * torch.exp(request.sinks[:, None] - result.lse)
    return grad.masked_fill(result.lse == -torch.inf, 0).unsqueeze(3)


def _mask_grad(passes: BackwardPass, prepass: Prepass, mask: Tensor) -> Tensor:
    rows, keys = mask.shape[2:]
    if rows == 1:
        # So small a gradient would give the kernel few programs. One for each head is still linear.
        grad = mask.new_empty((passes.batches, passes.heads, rows, keys), dtype=torch.float32)
    else:
        grad = mask.new_empty(mask.shape)
    tile = passes.tiles.query_grad._replace(stages=1)
    passes.launch(
        efficient_mask_grad,
        (grad.shape[0] * grad.shape[1] * ceil_div(rows, tile.rows) * ceil_div(keys, tile.keys),),
        tile,
        *passes.arguments,
        MaskGrad(grad, *disguised(*grad.shape[:2])),
        prepass.survey,
        CELL_ROWS=prepass.cell.rows,
        CELL_KEYS=prepass.cell.keys,
        SUMS_ROWS=rows == 1,
    )
    return grad
