"""Buffers and grids of the forward and backward passes. The caller names the kernels that fill them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call import Call, Gradients, Result, Wanted, outer_axes
from ..tiles import (
    FEW_ROWS,
    Table,
    Tile,
    ceil_div,
    fits_dk_and_dv,
    for_few_rows,
    for_pages,
    for_quantized,
    key_splits,
)
from .arguments import BackwardInputs, Inputs, Operand, Outputs, make
from .backward import backward_preprocess
from .forward import MERGED_DIMS, merge_splits
from .launcher import Launcher, Plan, Settings, Storage, Strides
from .layout import layout

_SMALL_KERNEL = Tile(rows=32, keys=16, warps=4, stages=1)


class _Buffer(NamedTuple):
    """An output or a gradient, laid out as `empty_output` does."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    operand_strides: Strides
    packed: bool

    def allocate(self, like: Tensor) -> Operand:
        tensor = like.new_empty_strided(self.shape, self.strides)
        # No program writes a token that belongs to no sequence.
        return make(Operand, (tensor.zero_() if self.packed else tensor, *self.operand_strides))


def _buffer(launcher: Launcher, like: Tensor, dim: int) -> _Buffer:
    shape, steps, step = (*like.shape[:3], dim), [1, 1, 1, 1], dim
    for axis in reversed(outer_axes(like)):
        steps[axis], step = step, step * shape[axis]
    strides = tuple(steps)
    found = layout(shape, strides, launcher.packed)
    launcher.operands.append(found)
    launcher.kind.append(found.specialization)
    return _Buffer(shape, strides, found.strides[:3], launcher.packed)


def _has_fine_scales(storage: Storage, dim: int) -> bool:
    """Whether a tile's scales or zero points could outweigh its codes."""
    _, scale_group, zero_point_group = storage.code_format
    return any(
        strides and strides[2] is not None and group < dim and group % 16
        for strides, group in ((storage.scales, scale_group), (storage.zero_points, zero_point_group))
    )


class ForwardPass(Launcher):
    def __init__(self, table: Table, function: Any, settings: Settings, call: Call, keep_stats: bool) -> None:
        super().__init__(settings, call)
        self.out, self.keep_stats = _buffer(self, call.query, self.value_dim), keep_stats
        num_splits, heads, self.rows = call.options.num_splits, self.heads, self.queries
        # A tile chosen by the longest packed sequence would make one's rounding depend on the others.
        self.pack_gqa = self.queries <= FEW_ROWS and not (self.packed and num_splits == 1)
        if self.by_row:
            self.pack_gqa, heads, self.rows = (
                True,
                self.kv_heads * self.queries,
                self.heads // self.kv_heads,
            )
        elif self.pack_gqa:
            heads, self.rows = self.kv_heads, self.queries * self.heads // self.kv_heads
        few_rows = (self.rows - 1).bit_length() if self.pack_gqa else None
        tile = self.find_plan(table, "forward", keep_stats, few_rows).tiles.forward

        programs = self.batches * heads * ceil_div(self.rows, tile.rows)
        self.splits = key_splits(
            programs if self.pack_gqa else None, self.topk, tile, num_splits, settings.gpu
        )
        self.sizes, self.grid = self.make_sizes(self.splits), (programs, self.splits, 1)
        self.attend = self.kernel(function, tile, split_kv=self.splits > 1)
        if self.splits > 1:
            self.merge = self.kernel(merge_splits, _SMALL_KERNEL)
            self.merge_grid = (
                self.batches * self.heads * self.queries,
                ceil_div(self.value_dim, MERGED_DIMS.value),
                1,
            )

    def make_plan(self, table: Table) -> Plan:
        config, tiles, kernels = super().make_plan(table)
        tile, keys, values = tiles.forward, self.k_storage, self.v_storage
        if keys.scales or values.scales:
            tile = for_quantized(
                tile, _has_fine_scales(keys, self.dim) or _has_fine_scales(values, self.value_dim)
            )
        if self.pack_gqa:
            tile = for_few_rows(tile, self.rows)
            if self.page_size:
                tile = for_pages(tile)
            mask_per_key = self.mask is not None and self.mask.strides[1:3] == (0, 0)
            config = config._replace(pack_gqa=True, mask_per_key=mask_per_key)
        return Plan(config, tiles._replace(forward=tile), kernels)

    def further_arguments(self, device: int, inputs: Inputs) -> tuple[Any, ...]:
        return ()

    def run(self, call: Call) -> Result:
        query, splits = call.query, self.splits
        device, inputs, out = query.get_device(), self.inputs(call), self.out.allocate(query)
        lse = stats = partial_out = partial_stats = None
        if self.keep_stats:
            lse = query.new_empty(*self.each_row, dtype=torch.float32)
            stats = lse.new_empty(*self.each_row, 2)
            if self.packed:
                lse.fill_(-torch.inf)
                stats.zero_()
        if splits > 1:
            partial_out = query.new_empty(*self.each_row, splits, self.value_dim, dtype=torch.float32)
            partial_stats = partial_out.new_empty(*self.each_row, splits, 2)
        outputs = make(Outputs, (out, lse, stats, partial_out, partial_stats))
        self.attend(device, self.grid, inputs, self.sizes, outputs, *self.further_arguments(device, inputs))
        if splits > 1:
            self.merge(device, self.merge_grid, inputs, self.sizes, outputs)
        return Result(out=out.ptr, lse=lse, stats=stats)


class BackwardPass(Launcher):
    # A narrower head block has been reported to fault in backward on Hopper (triton-lang/triton#10573).
    least_padding = 64

    def __init__(
        self,
        table: Table,
        query_grad: Any,
        key_grad: Any,
        settings: Settings,
        call: Call,
        result: Result,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        wanted: Wanted,
    ) -> None:
        super().__init__(settings, call)
        wants_qkv = wanted.query, wanted.key, wanted.value
        self.buffers = [
            _buffer(self, tensor, tensor.shape[3]) if is_wanted else None
            for tensor, is_wanted in zip(call.qkv, wants_qkv, strict=True)
        ]
        self.out_strides = self.operand(result.out, self.packed)
        self.grad_out_strides = self.operand(grad_out, self.packed)
        self.pointers(result.stats, grad_lse)
        config, (_, query_tile, key_tile), _ = self.find_plan(table, "backward", wants_qkv)

        self.sizes = self.make_sizes()
        gather_tile = _SMALL_KERNEL._replace(rows=min(_SMALL_KERNEL.rows, query_tile.rows))
        self.gather, self.gather_grid = (
            self.kernel(backward_preprocess, gather_tile),
            self._row_grid(gather_tile),
        )
        self.query_grad, self.query_grid = self.kernel(query_grad, query_tile), self._row_grid(query_tile)
        self.key_grid = self.batches * self.kv_heads * ceil_div(self.keys, key_tile.keys), 1, 1
        launches = [(wanted.key, wanted.value)]
        if not fits_dk_and_dv(key_tile, config.padded_dim + config.padded_value_dim):
            launches = [(wanted.key, False), (False, wanted.value)]
        self.key_grads = [
            (self.kernel(key_grad, key_tile, needs_dk=key, needs_dv=value), key, value)
            for key, value in launches
            if key or value
        ]

    def _row_grid(self, tile: Tile) -> tuple[int, int, int]:
        return self.batches * self.heads * ceil_div(self.queries, tile.rows), 1, 1

    def run(self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        return self.input_grads(call, self.start(call, result, grad_out, grad_lse), (), ())

    def start(self, call: Call, result: Any, grad_out: Tensor, grad_lse: Tensor | None) -> tuple[Any, ...]:
        """Gathers each row's terms, and returns the first three arguments of every kernel."""
        row_stats = grad_out.new_empty(*self.each_row, 4, dtype=torch.float32)
        arguments = (
            self.inputs(call),
            self.sizes,
            make(BackwardInputs, (make(Operand, (grad_out, *self.grad_out_strides)), row_stats)),
        )
        saved = make(Operand, (result.out, *self.out_strides)), result.stats.contiguous()
        grad_lse = None if grad_lse is None else grad_lse.contiguous()
        self.gather(grad_out.get_device(), self.gather_grid, *arguments, *saved, grad_lse)
        return arguments

    def input_grads(
        self, call: Call, arguments: tuple[Any, ...], for_queries: tuple[Any, ...], for_keys: tuple[Any, ...]
    ) -> Gradients:
        device = call.query.get_device()
        q, k, v = [buffer.allocate(call.query) if buffer else None for buffer in self.buffers]
        if q is not None:
            self.query_grad(device, self.query_grid, *arguments, q, *for_queries)
        for kernel, key, value in self.key_grads:
            kernel(device, self.key_grid, *arguments, k if key else None, v if value else None, *for_keys)
        return Gradients(query=q and q.ptr, key=k and k.ptr, value=v and v.ptr, attn_mask=None)
