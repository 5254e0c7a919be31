"""Host side of the efficient kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Gradients, Passes, Result, Wanted
from ..common.arguments import Inputs, encode_unspecialized
from ..common.backward import RowStats
from ..common.launcher import Settings
from ..common.passes import BackwardPass, ForwardPass
from ..common.prepared import PreparedPasses
from ..tiles import Gpu, ceil_div, efficient_table
from .block_mask import MaskSummary
from .kernels import (
    MaskGrad,
    efficient_forward,
    efficient_key_grad,
    efficient_mask_grad,
    efficient_query_grad,
)
from .mask_scan import MaskScan
from .row_launch import RowBackward, RowForward, goes_by_row


def prepare(gpu: Gpu) -> Passes:
    return PreparedPasses(gpu, _forward, _backward)


def _forward(settings: Settings, call: Call, keep_stats: bool) -> ForwardPass:
    return (RowForward if goes_by_row(call) else _MaskedForward)(settings, call, keep_stats)


def _backward(settings: Settings, call: Call, *others: Any) -> BackwardPass:
    return (RowBackward if goes_by_row(call) else _MaskedBackward)(settings, call, *others)


class _MaskedForward(ForwardPass):
    def __init__(self, settings: Settings, call: Call, keep_stats: bool) -> None:
        super().__init__(
            efficient_table(call.query.element_size()), efficient_forward, settings, call, keep_stats
        )
        self.scan = MaskScan(self, call, self.plan.tiles.forward) if self.has_block_mask else None

    def further_arguments(self, device: int, inputs: Inputs) -> tuple[Any, ...]:
        return (None, None) if self.scan is None else self.scan.for_forward(device, inputs)


class _MaskedBackward(BackwardPass):
    def __init__(
        self,
        settings: Settings,
        call: Call,
        result: Result,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        wanted: Wanted,
    ) -> None:
        kernels = efficient_table(call.query.element_size()), efficient_query_grad, efficient_key_grad
        super().__init__(*kernels, settings, call, result, grad_out, grad_lse, wanted)
        self.scan = MaskScan(self, call, *self.plan.tiles[1:]) if self.has_block_mask else None
        self.wants_mask_grad = wanted.attn_mask

    def run(self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        mask, arguments = call.attn_mask, self.start(call, result, grad_out, grad_lse)
        summary = by_rows = by_keys = None
        if self.scan is not None:
            summary, by_rows, by_keys = self.scan.for_backward(grad_out.get_device(), arguments[0])
        gradients = self.input_grads(call, arguments, (summary, by_rows), (summary, by_keys))
        if mask is None or not self.wants_mask_grad:
            return gradients
        if mask.shape[3] == 1:
            grad = _row_bias_grad(call, result, RowStats(*arguments[2].row_stats.unbind(3)), grad_lse)
        else:
            grad = self._mask_grad(mask, arguments, summary)
        return gradients._replace(attn_mask=grad.sum_to_size(mask.shape).to(mask.dtype))

    def _mask_grad(self, mask: Tensor, arguments: tuple[Any, ...], summary: MaskSummary | None) -> Tensor:
        rows, keys = mask.shape[2:]
        if rows == 1:
            # So small a gradient would give the kernel few programs. One row per head is still linear memory.
            grad = mask.new_empty((self.batches, self.heads, rows, keys), dtype=torch.float32)
        else:
            grad = mask.new_empty(mask.shape)
        tile = self.plan.tiles.query_grad._replace(stages=1)
        cell = tile if self.scan is None else self.scan.cell
        kernel = self.kernel(
            efficient_mask_grad, tile, CELL_ROWS=cell.rows, CELL_KEYS=cell.keys, SUMS_ROWS=rows == 1
        )
        grid = grad.shape[0] * grad.shape[1] * ceil_div(rows, tile.rows) * ceil_div(keys, tile.keys), 1, 1
        kernel(
            mask.get_device(),
            grid,
            *arguments,
            MaskGrad(grad, *encode_unspecialized(*grad.shape[:2])),
            summary,
        )
        return grad


def _row_bias_grad(call: Call, result: Result, row_stats: RowStats, grad_lse: Tensor | None) -> Tensor:
    """A bias on a whole row changes only its lse and its sink's probability. Summing the row's dS would give
    the same, plus rounding errors that do not cancel."""
    assert result.lse is not None
    grad = torch.zeros_like(result.lse) if grad_lse is None else grad_lse
    if call.sinks is not None:
        # Not from the lse, which loses the sum beside a maximum such as finfo.min.
        sink_prob = torch.exp(call.sinks[:, None] - row_stats.row_max + row_stats.minus_log_sum * math.log(2))
        sink_prob = sink_prob.masked_fill(call.sinks[:, None] == math.inf, 1)
        lone_key_grad = row_stats.minus_delta * (1 - sink_prob)
        grad = torch.where(
            row_stats.dropout_scale == 0, lone_key_grad, grad - row_stats.minus_delta * sink_prob
        )
    return grad.masked_fill(result.lse == -torch.inf, 0).unsqueeze(3)
