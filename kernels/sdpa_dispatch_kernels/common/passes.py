"""Buffers and grids of the forward and backward passes. The caller names the kernels that fill them."""

from typing import Any

import torch
from torch import Tensor

from ..request import Gradients, Request, Result, Wanted, empty_output
from ..tiles import (
    FEW_ROWS,
    MAX_SPLITS,
    Gpu,
    Table,
    Tile,
    Tiles,
    for_codes,
    for_few_rows,
    for_pages,
    holds_both_key_grads,
    key_splits,
    lookup,
)
from .arguments import Coding, Format, Outputs, Upstream
from .backward import gather_row_terms
from .forward import merge_splits
from .launcher import Launcher, ceil_div

_NARROWEST_DOT = 16
# A narrower head block has been reported to fault in backward on Hopper (triton-lang/triton#10573).
_NARROWEST_BACKWARD_DOT = 64
_MERGED_DIMS = 64
_SMALL_KERNEL = Tile(rows=32, keys=16, warps=4, stages=1)


def _tiles(request: Request, gpu: Gpu, table: Table) -> Tiles:
    return gpu.tiles or lookup(table, gpu.family, max(request.query.shape[3], request.value_dim))


def _finely_scaled(coding: Coding | None, code_format: Format, dim: int) -> bool:
    """Whether a tile's scales or zero points could outweigh its codes."""
    groups = (code_format.scale_group, code_format.zero_point_group)
    return coding is not None and any(
        factors is not None and factors.row_stride is not None and group < dim and group % 16
        for factors, group in zip(coding, groups, strict=True)
    )


def _output(request: Request, like: Tensor, dim: int) -> Tensor:
    buffer = empty_output(like, dim)
    # No program writes a token that belongs to no sequence.
    return buffer if request.packing is None else buffer.zero_()


class ForwardPass(Launcher):
    def __init__(self, request: Request, gpu: Gpu, table: Table, keep_stats: bool) -> None:
        out = _output(request, request.query, request.value_dim)
        super().__init__(request, gpu, [out], _NARROWEST_DOT)
        self.result = Result(out, None, None)
        if keep_stats:
            lse = self._for_each_row()
            self.result = Result(out, lse.fill_(-torch.inf) if self.packed else lse, self._for_each_row(2))

        self.tile = _tiles(request, gpu, table).forward
        inputs, config = self.inputs, self.config
        if inputs.k_coding or inputs.v_coding:
            fine_keys = _finely_scaled(inputs.k_coding, config.k_format, config.dim)
            fine_values = _finely_scaled(inputs.v_coding, config.v_format, config.value_dim)
            self.tile = for_codes(self.tile, fine_keys or fine_values)
        # A tile chosen by the longest packed sequence would make one's rounding depend on the others.
        if self.queries <= FEW_ROWS and not (self.packed and request.num_splits == 1):
            self._pack_heads()
        else:
            self.programs = self.batches * self.heads * ceil_div(self.queries, self.tile.rows)

        if request.num_splits is not None:
            self.splits = min(request.num_splits, MAX_SPLITS, ceil_div(self.keys, self.tile.keys))
        else:
            self.splits = key_splits(self.programs, self.keys, gpu) if self.config.packs_heads else 1
        if self.splits > 1:
            self.config = self.config._replace(splits_keys=True)

    def _pack_heads(self) -> None:
        rows = self.queries * self.group
        self.tile = for_few_rows(self.tile, rows)
        if self.config.page_size:
            self.tile = for_pages(self.tile)
        self.programs = self.batches * self.kv_heads * ceil_div(rows, self.tile.rows)
        self.config = self.config._replace(
            packs_heads=True, mask_per_key=self.config.mask_per_key and self.inputs.mask.head_stride == 0
        )

    def run(self, kernel: Any, *extra: Any) -> Result:
        out, lse, stats = self.result
        value_dim = out.shape[3]
        partial_out = partial_stats = None
        if self.splits > 1:
            partial_out = self._for_each_row(self.splits, value_dim)
            partial_stats = self._for_each_row(self.splits, 2)
        outputs = Outputs(self.operand(out), lse, stats, partial_out, partial_stats)
        arguments = (self.inputs, self.sizes(self.splits), outputs)
        self.launch(kernel, (self.programs, self.splits), self.tile, *arguments, *extra)
        if self.splits > 1:
            grid = (self.batches * self.heads * self.queries, ceil_div(value_dim, _MERGED_DIMS))
            self.launch(merge_splits, grid, _SMALL_KERNEL, *arguments, SPLITS=MAX_SPLITS, DIMS=_MERGED_DIMS)
        return self.result

    def _for_each_row(self, *trailing: int) -> Tensor:
        shape = (*self.request.query.shape[:3], *trailing)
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
            _output(request, tensor, tensor.shape[3]) if is_wanted else None
            for tensor, is_wanted in zip(request[:3], wanted[:3], strict=True)
        )
        self.gradients = Gradients(grad_q, grad_k, grad_v, None)
        written = [gradient for gradient in self.gradients if gradient is not None]
        super().__init__(request, gpu, [result.out, grad_out, *written], _NARROWEST_BACKWARD_DOT)
        self.tiles = _tiles(request, gpu, table)

        self.row_terms = grad_out.new_empty((*grad_out.shape[:3], 4), dtype=torch.float32)
        upstream = Upstream(self.operand(grad_out), self.row_terms)
        self.arguments = (self.inputs, self.sizes(), upstream)
        self.launch(
            gather_row_terms,
            self._row_grid(_SMALL_KERNEL),
            _SMALL_KERNEL,
            *self.arguments,
            self.operand(result.out),
            result.stats,
            None if grad_lse is None else grad_lse.contiguous(),
        )

    def run_query_grad(self, kernel: Any, *extra: Any) -> None:
        tile = self.tiles.query_grad
        self.launch(
            kernel, self._row_grid(tile), tile, *self.arguments, self.operand(self.gradients.query), *extra
        )

    def run_key_grad(self, kernel: Any, *extra: Any) -> None:
        tile, grad_k, grad_v = self.tiles.key_grad, self.gradients.key, self.gradients.value
        grid = (self.batches * self.kv_heads * ceil_div(self.keys, tile.keys),)
        launches = [(grad_k, grad_v)]
        padded_dims = self.config.padded_dim + self.config.padded_value_dim
        if grad_k is not None and grad_v is not None and not holds_both_key_grads(tile, padded_dims):
            launches = [(grad_k, None), (None, grad_v)]
        for key, value in launches:
            self.config = self.config._replace(
                wants_key_grad=key is not None, wants_value_grad=value is not None
            )
            self.launch(kernel, grid, tile, *self.arguments, self.operand(key), self.operand(value), *extra)

    def _row_grid(self, tile: Tile) -> tuple[int]:
        return (self.batches * self.heads * ceil_div(self.queries, tile.rows),)
