"""Host side of the efficient kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Gradients, Passes, Result, Wanted
from ..common.arguments import Inputs, encode_unspecialized
from ..common.backward import RowStats
from ..common.kernel_cache import KernelCache
from ..common.launcher_cache import LauncherCache
from ..common.passes import BackwardArguments, BackwardLauncher, ForwardLauncher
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


def make_passes(gpu: Gpu) -> Passes:
    return LauncherCache(gpu, _forward, _backward)


def _forward(gpu: Gpu, kernels: KernelCache, call: Call, keep_stats: bool) -> ForwardLauncher:
    return (RowForward if goes_by_row(call) else _MaskedForward)(gpu, kernels, call, keep_stats)


def _backward(gpu: Gpu, kernels: KernelCache, call: Call, *others: Any) -> BackwardLauncher:
    return (RowBackward if goes_by_row(call) else _MaskedBackward)(gpu, kernels, call, *others)


class _MaskedForward(ForwardLauncher):
    def __init__(self, gpu: Gpu, kernels: KernelCache, call: Call, keep_stats: bool) -> None:
        super().__init__(
            efficient_table(call.query.element_size()), efficient_forward, gpu, kernels, call, keep_stats
        )
        self.scan = MaskScan(self, call, self.tile) if self.has_tile_lists else None

    def scan_mask(self, inputs: Inputs) -> tuple[Any, ...]:
        summary = lists = None
        if self.scan is not None:
            summary, lists = self.scan.for_forward(inputs)
        return summary, lists


class _MaskedBackward(BackwardLauncher):
    def __init__(
        self,
        gpu: Gpu,
        kernels: KernelCache,
        call: Call,
        result: Result,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        wanted: Wanted,
    ) -> None:
        functions = efficient_table(call.query.element_size()), efficient_query_grad, efficient_key_grad
        super().__init__(*functions, gpu, kernels, call, result, grad_out, grad_lse, wanted)
        self.scan = None
        if self.has_tile_lists:
            self.scan = MaskScan(self, call, self.tiles.query_grad, self.tiles.key_grad)
        mask = call.attn_mask
        if wanted.attn_mask and mask is not None and mask.shape[3] > 1:
            self.mask_grad_tile = tile = self.tiles.query_grad._replace(stages=1)
            cell = tile if self.scan is None else self.scan.cell
            self.mask_grad_kernel = self.kernel(
                efficient_mask_grad,
                tile,
                CELL_ROWS=cell.rows,
                CELL_KEYS=cell.keys,
                SUMS_ROWS=mask.shape[2] == 1,
            )

    def run(self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        mask, arguments = call.attn_mask, self.preprocess(call, result, grad_out, grad_lse)
        summary = dq_lists = dk_lists = None
        if self.scan is not None:
            summary, dq_lists, dk_lists = self.scan.for_backward(arguments.inputs)
        dq = self.compute_dq(call, arguments, summary, dq_lists)
        dk, dv = self.compute_dk_dv(call, arguments, summary, dk_lists)
        gradients = Gradients(query=dq, key=dk, value=dv, attn_mask=None)
        if mask is None or not self.wanted.attn_mask:
            return gradients
        if mask.shape[3] == 1:
            grad = _row_bias_grad(call, result, RowStats(*arguments.backward.row_stats.unbind(3)), grad_lse)
        else:
            grad = self._mask_grad(mask, arguments, summary)
        return gradients._replace(attn_mask=grad.sum_to_size(mask.shape).to(mask.dtype))

    def _mask_grad(self, mask: Tensor, arguments: BackwardArguments, summary: MaskSummary | None) -> Tensor:
        rows, keys = mask.shape[2:]
        if rows == 1:
            # So small a gradient would give the kernel few programs. One row per head is still linear memory.
            grad = mask.new_empty((self.batches, self.heads, rows, keys), dtype=torch.float32)
        else:
            grad = mask.new_empty(mask.shape)
        tile = self.mask_grad_tile
        grid = grad.shape[0] * grad.shape[1] * ceil_div(rows, tile.rows) * ceil_div(keys, tile.keys), 1, 1
        self.mask_grad_kernel(
            grid, *arguments, MaskGrad(grad, *encode_unspecialized(*grad.shape[:2])), summary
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
