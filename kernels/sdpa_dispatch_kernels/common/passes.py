"""Buffers and grids of the forward and backward passes. The caller names the kernels that fill them."""

from typing import Any

import torch
from torch import Tensor

from ..request import Gradients, Request, Result, Wanted, empty_output
from ..tiles import FEW_ROWS, MAX_SPLITS, Gpu, Table, Tile, Tiles, for_few_rows, key_splits, lookup
from .arguments import Outputs, Upstream
from .backward import row_deltas
from .forward import merge_splits
from .launcher import Launcher, as_operand, ceil_div

_NARROWEST_DOT = 16
# A narrower head block has been reported to fault in backward on Hopper (triton-lang/triton#10573).
_NARROWEST_BACKWARD_DOT = 64
_MERGED_DIMS = 64
_SMALL_KERNEL = Tile(rows=32, keys=16, warps=4, stages=1)


def _tiles(request: Request, gpu: Gpu, table: Table) -> Tiles:
    return lookup(table, gpu.family, max(request.query.shape[3], request.value.shape[3]))


class ForwardPass(Launcher):
    def __init__(self, request: Request, gpu: Gpu, table: Table, keep_stats: bool) -> None:
        out = empty_output(request.query, request.value.shape[3])
        super().__init__(request, gpu, [out], _NARROWEST_DOT)
        self.result = (
            Result(out, self._for_each_row(), self._for_each_row(2))
            if keep_stats
            else Result(out, None, None)
        )
        self.tile = _tiles(request, gpu, table).forward
        self.splits = 1
        if self.queries > FEW_ROWS:
            self.programs = self.batches * self.heads * ceil_div(self.queries, self.tile.rows)
            return
        rows = self.queries * self.group
        self.tile = for_few_rows(self.tile, rows)
        self.programs = self.batches * self.kv_heads * ceil_div(rows, self.tile.rows)
        self.splits = key_splits(self.programs, self.keys, gpu)
        self.config = self.config._replace(
            packs_heads=True,
            splits_keys=self.splits > 1,
            mask_per_key=self.config.mask_per_key and self.inputs.mask.head_stride == 0,
        )

    def run(self, kernel: Any, *extra: Any) -> Result:
        out, lse, stats = self.result
        value_dim = out.shape[3]
        partial_out = partial_stats = None
        if self.splits > 1:
            partial_out = self._for_each_row(self.splits, value_dim)
            partial_stats = self._for_each_row(self.splits, 2)
        outputs = Outputs(as_operand(out), lse, stats, partial_out, partial_stats)
        arguments = (self.inputs, self.sizes(self.splits), outputs)
        self.launch(kernel, (self.programs, self.splits), self.tile, *arguments, *extra)
        if self.splits > 1:
            grid = (self.batches * self.heads * self.queries, ceil_div(value_dim, _MERGED_DIMS))
            self.launch(merge_splits, grid, _SMALL_KERNEL, *arguments, SPLITS=MAX_SPLITS, DIMS=_MERGED_DIMS)
        return self.result

    def _for_each_row(self, *trailing: int) -> Tensor:
        shape = (self.batches, self.heads, self.queries, *trailing)
        return self.request.query.new_empty(shape, dtype=torch.float32)


class BackwardPass(Launcher):
    def __init__(
        self,
        request: Request,
        gpu: Gpu,
        table: Table,
        result: Result,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        wanted: Wanted,
    ) -> None:
        if grad_out.stride(3) != 1:
            grad_out = grad_out.contiguous()
        grad_q, grad_k, grad_v = (
            empty_output(tensor, tensor.shape[3]) if is_wanted else None
            for tensor, is_wanted in zip(request[:3], wanted[:3], strict=True)
        )
        self.gradients = Gradients(grad_q, grad_k, grad_v, None)
        written = [gradient for gradient in self.gradients if gradient is not None]
        super().__init__(request, gpu, [result.out, grad_out, *written], _NARROWEST_BACKWARD_DOT)
        self.tiles = _tiles(request, gpu, table)

        self.delta = grad_out.new_empty(grad_out.shape[:3], dtype=torch.float32)
        upstream = Upstream(as_operand(grad_out), result.stats, self.delta)
        self.arguments = (self.inputs, self.sizes(), upstream)
        self.launch(
            row_deltas,
            self._row_grid(_SMALL_KERNEL),
            _SMALL_KERNEL,
            *self.arguments,
            as_operand(result.out),
            None if grad_lse is None else grad_lse.contiguous(),
        )

    def run_query_grad(self, kernel: Any, *extra: Any) -> None:
        tile = self.tiles.query_grad
        self.launch(
            kernel, self._row_grid(tile), tile, *self.arguments, as_operand(self.gradients.query), *extra
        )

    def run_key_grad(self, kernel: Any, *extra: Any) -> None:
        tile, grad_k, grad_v = self.tiles.key_grad, self.gradients.key, self.gradients.value
        self.config = self.config._replace(
            wants_key_grad=grad_k is not None, wants_value_grad=grad_v is not None
        )
        grid = (self.batches * self.kv_heads * ceil_div(self.keys, tile.keys),)
        self.launch(kernel, grid, tile, *self.arguments, as_operand(grad_k), as_operand(grad_v), *extra)

    def _row_grid(self, tile: Tile) -> tuple[int]:
        return (self.batches * self.heads * ceil_div(self.queries, tile.rows),)
