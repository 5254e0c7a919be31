"""The forward and backward launchers of flash and efficient: tiles, grids and buffers. The caller names the kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call import Call, Gradients, Result, Wanted
from ..tiles import (
    MAX_DECODE_Q_LEN,
    Gpu,
    Table,
    Tile,
    Tiles,
    ceil_div,
    fits_dk_and_dv,
    for_decode,
    for_pages,
    for_quantized,
    key_splits,
)
from .arguments import BackwardInputs, Inputs, Operand, Outputs, Sizes, make
from .backward import backward_preprocess
from .forward import MERGED_DIMS, merge_splits
from .kernel_cache import CompiledKernel, KernelCache
from .launcher import Buffer
from .strided import Storage, StridedLauncher, Strides

_SMALL_KERNEL = Tile(rows=32, keys=16, warps=4, stages=1)


class BackwardArguments(NamedTuple):
    """The first arguments of every backward kernel."""

    inputs: Inputs
    sizes: Sizes
    backward: BackwardInputs


def _has_fine_scales(storage: Storage, dim: int) -> bool:
    """Whether a tile's scales or zero points could outweigh its codes."""
    _, scale_group, zero_point_group = storage.code_format
    return any(
        strides and strides[2] is not None and group < dim and group % 16
        for strides, group in ((storage.scales, scale_group), (storage.zero_points, zero_point_group))
    )


class ForwardLauncher(StridedLauncher):
    def __init__(
        self, table: Table, function: Any, gpu: Gpu, kernels: KernelCache, call: Call, keep_stats: bool
    ) -> None:
        super().__init__(gpu, kernels, call)
        self.out, self.keep_stats = self.buffer_like(call.query, self.value_dim), keep_stats
        self.out_strides = self.add_output(self.out)
        num_splits = call.options.num_splits
        # A tile chosen by the longest packed sequence would make one's rounding depend on the others.
        is_decode = self.q_len <= MAX_DECODE_Q_LEN and not (self.packed and num_splits == 1)
        self.pack_gqa = self.by_row or is_decode
        self.specialization += (keep_stats, self.pack_gqa)
        if self.by_row:
            heads, rows = self.kv_heads * self.q_len, self.group_size
        elif is_decode:
            heads, rows = self.kv_heads, self.q_len * self.group_size
        else:
            heads, rows = self.heads, self.q_len
        self.tile = tile = self.fit_tile(self.table_tiles(table).forward, rows)

        programs = self.batches * heads * ceil_div(rows, tile.rows)
        self.splits = key_splits(
            programs if self.pack_gqa else None, self.keys_per_row, tile, num_splits, gpu
        )
        self.sizes, self.grid = self.make_sizes(self.splits), (programs, self.splits, 1)
        self.forward_kernel = self.kernel(function, tile, split_kv=self.splits > 1)
        if self.splits > 1:
            self.merge = self.kernel(merge_splits, _SMALL_KERNEL)
            channel_blocks = ceil_div(self.value_dim, MERGED_DIMS.value)
            self.merge_grid = self.batches * self.heads * self.q_len, channel_blocks, 1

    def fit_tile(self, tile: Tile, rows: int) -> Tile:
        """Adapts the table's tile to quantised KV, to the `rows` of a decode step, and to pages."""
        keys, values = self.k_storage, self.v_storage
        if keys.scales or values.scales:
            tile = for_quantized(
                tile, _has_fine_scales(keys, self.dim) or _has_fine_scales(values, self.value_dim)
            )
        if self.pack_gqa:
            tile = for_decode(tile, rows)
            if self.page_size:
                tile = for_pages(tile)
        return tile

    def scan_mask(self, inputs: Inputs) -> tuple[Any, ...]:
        """The kernel's last arguments. `efficient` launches its mask scan here, and flash has none."""
        return ()

    def run(self, call: Call) -> Result:
        query, splits = call.query, self.splits
        inputs, out = self.inputs(call), self.out.allocate(query)
        lse = stats = partial_out = partial_stats = None
        if self.keep_stats:
            lse, stats = self.allocate_lse_and_stats(query)
        if splits > 1:
            partial_out = query.new_empty(*self.lse_shape, splits, self.value_dim, dtype=torch.float32)
            partial_stats = partial_out.new_empty(*self.lse_shape, splits, 2)
        outputs = make(
            Outputs, (make(Operand, (out, *self.out_strides)), lse, stats, partial_out, partial_stats)
        )
        self.forward_kernel(self.grid, inputs, self.sizes, outputs, *self.scan_mask(inputs))
        if splits > 1:
            self.merge(self.merge_grid, inputs, self.sizes, outputs)
        return make(Result, (out, lse, stats))


class BackwardLauncher(StridedLauncher):
    # A narrower head block has been reported to fault in backward on Hopper (triton-lang/triton#10573).
    min_padded_dim = 64

    def __init__(
        self,
        table: Table,
        dq_function: Any,
        dk_dv_function: Any,
        gpu: Gpu,
        kernels: KernelCache,
        call: Call,
        result: Result,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        wanted: Wanted,
    ) -> None:
        super().__init__(gpu, kernels, call)
        self.wanted = wanted
        self.dq, self.dq_strides = self._gradient(call.query, wanted.query)
        self.dk, self.dk_strides = self._gradient(call.key, wanted.key)
        self.dv, self.dv_strides = self._gradient(call.value, wanted.value)
        self.out_strides = self.add_operand(result.out, self.packed)
        self.grad_out_strides = self.add_operand(grad_out, self.packed)
        self.specialize_on(result.stats, grad_lse)
        self.specialization += (wanted.query, wanted.key, wanted.value)
        self.tiles, self.sizes = self.fit_tiles(self.table_tiles(table)), self.make_sizes()

        dq_tile = self.tiles.query_grad
        preprocess_tile = _SMALL_KERNEL._replace(rows=min(_SMALL_KERNEL.rows, dq_tile.rows))
        self.preprocess_kernel = self.kernel(backward_preprocess, preprocess_tile)
        self.preprocess_grid = self._query_grid(preprocess_tile)
        self.dq_kernel, self.dq_grid = self.kernel(dq_function, dq_tile), self._query_grid(dq_tile)
        self.dk_dv_kernels = self.find_dk_dv_kernels(dk_dv_function)
        self.dk_dv_grid = self.batches * self.kv_heads * ceil_div(self.kv_len, self.tiles.key_grad.keys), 1, 1

    def _gradient(self, like: Tensor, is_wanted: bool) -> tuple[Buffer | None, Strides]:
        if not is_wanted:
            return None, ()
        buffer = self.buffer_like(like, like.shape[3])
        return buffer, self.add_output(buffer)

    def _query_grid(self, tile: Tile) -> tuple[int, int, int]:
        return self.batches * self.heads * ceil_div(self.q_len, tile.rows), 1, 1

    def fit_tiles(self, tiles: Tiles) -> Tiles:
        return tiles

    def find_dk_dv_kernels(self, function: Any) -> list[tuple[CompiledKernel, bool, bool]]:
        """Each with whether it computes dK and dV. Wide heads take one launch for each."""
        tile, wanted = self.tiles.key_grad, self.wanted
        launches = [(wanted.key, wanted.value)]
        if not fits_dk_and_dv(tile, self.padded(self.dim) + self.padded(self.value_dim)):
            launches = [(wanted.key, False), (False, wanted.value)]
        return [
            (self.kernel(function, tile, needs_dk=needs_dk, needs_dv=needs_dv), needs_dk, needs_dv)
            for needs_dk, needs_dv in launches
            if needs_dk or needs_dv
        ]

    def run(self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        arguments = self.preprocess(call, result, grad_out, grad_lse)
        dq = self.compute_dq(call, arguments)
        dk, dv = self.compute_dk_dv(call, arguments)
        return Gradients(query=dq, key=dk, value=dv, attn_mask=None)

    def preprocess(
        self, call: Call, result: Any, grad_out: Tensor, grad_lse: Tensor | None
    ) -> BackwardArguments:
        """Launches the kernel that computes each row's `RowStats`."""
        row_stats = grad_out.new_empty(*self.lse_shape, 4, dtype=torch.float32)
        backward = make(BackwardInputs, (make(Operand, (grad_out, *self.grad_out_strides)), row_stats))
        arguments = make(BackwardArguments, (self.inputs(call), self.sizes, backward))
        out = make(Operand, (result.out, *self.out_strides))
        grad_lse = None if grad_lse is None else grad_lse.contiguous()
        self.preprocess_kernel(self.preprocess_grid, *arguments, out, result.stats.contiguous(), grad_lse)
        return arguments

    def compute_dq(self, call: Call, arguments: BackwardArguments, *extra: Any) -> Tensor | None:
        if self.dq is None:
            return None
        dq = self.dq.allocate(call.query)
        self.dq_kernel(self.dq_grid, *arguments, make(Operand, (dq, *self.dq_strides)), *extra)
        return dq

    def compute_dk_dv(
        self, call: Call, arguments: BackwardArguments, *extra: Any
    ) -> tuple[Tensor | None, Tensor | None]:
        dk = None if self.dk is None else self.dk.allocate(call.query)
        dv = None if self.dv is None else self.dv.allocate(call.query)
        for kernel, needs_dk, needs_dv in self.dk_dv_kernels:
            dk_operand = make(Operand, (dk, *self.dk_strides)) if needs_dk else None
            dv_operand = make(Operand, (dv, *self.dv_strides)) if needs_dv else None
            kernel(self.dk_dv_grid, *arguments, dk_operand, dv_operand, *extra)
        return dk, dv
