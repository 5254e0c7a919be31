"""Host side of the Hopper kernels."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Gradients, Passes, Result, Wanted
from ..common.arguments import encode_unspecialized, make
from ..common.kernel_cache import CompiledKernel, KernelCache
from ..common.launcher import Buffer, Launcher
from ..common.launcher_cache import LauncherCache
from ..tiles import MAX_LENGTH, Gpu, Tile, ceil_div
from .arguments import Config, Inputs, Steps
from .descriptors import TmaOperand, row_stats_descriptor, tma_input, tma_output
from .forward import hopper_forward
from .key_grad import hopper_key_grad
from .preprocess import hopper_preprocess
from .query_grad import hopper_query_grad
from .variants import (
    MAX_ROW_TILES,
    NUM_STATS,
    STATS_ROWS,
    WARPGROUP_ROWS,
    WIDEST_BACKWARD,
    Overlap,
    has_room_for_output,
    tiles_for,
    width_for,
)

_LOG2_E = math.log2(math.e)
_WARPGROUP_WARPS = 4
_PREPROCESS_WARPS = 8
_SUPPORTED_FIELDS = {"seqused_k", "sinks", "packing"}


def make_passes(gpu: Gpu, overlap: Overlap | None = None) -> Passes:
    """`gpu.tiles` and `overlap` choose among the `variants`."""
    overlap = overlap or Overlap()
    return LauncherCache(gpu, partial(_Forward, overlap), partial(_Backward, overlap))


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _bare_pointers(call: Call) -> list[Tensor | None]:
    """The tensors that lead `Inputs`."""
    packing = call.packing
    cu_seq_q = None if packing is None else packing.cu_seq_q
    cu_seq_k = None if packing is None else packing.cu_seq_k
    return [_contiguous(each) for each in (cu_seq_q, cu_seq_k, call.seqused_k, call.sinks)]


class _HopperLauncher(Launcher):
    """What forward and backward have in common."""

    def __init__(self, gpu: Gpu, kernels: KernelCache, call: Call) -> None:
        given = call.extras if call.attn_mask is None else ["attn_mask", *call.extras]
        if refused := [name for name in given if name not in _SUPPORTED_FIELDS]:
            raise ValueError(f"hopper takes no {' or '.join(refused)}")
        super().__init__(gpu, kernels, call)
        if (all_heads := self.batches * self.heads) > MAX_LENGTH:
            raise ValueError(f"hopper takes at most {MAX_LENGTH} heads over all batches, got {all_heads}")
        self.dtype, self.width = call.query.dtype, width_for(self.dim, self.value_dim)
        self.tiles, self.sizes = tiles_for(self.width, gpu.tiles), self.make_sizes()
        has_ragged_keys = self.packed or call.seqused_k is not None
        self.q = tma_input(call.query, self.width, self.packed)
        self.k = tma_input(call.key, self.width, has_ragged_keys, may_broadcast=True)
        self.v = tma_input(call.value, self.width, has_ragged_keys, may_broadcast=True)

        scale, softcap = float(call.scale), self.options.softcap or 1.0
        self.defers_scale = self.options.softcap is None and scale > 1e-30
        logit_scale = (scale if self.defers_scale else softcap) * _LOG2_E
        steps, mask = (self._steps(self.k), self._steps(self.v)), None
        self._other_inputs = *steps, scale, scale / softcap, logit_scale, mask
        self.specialization += (self.dtype, self.width)
        self.specialize_on(*_bare_pointers(call))

    def _steps(self, operand: TmaOperand) -> Steps:
        batches, heads, _, _ = operand.shape
        slot_step = 1 if self.packed else operand.view.batch_step * (batches > 1)
        return make(Steps, encode_unspecialized(slot_step, heads > 1))

    def count_tile_ids(self, tokens: int, tile: int) -> int:
        """The host's copy of `tile_scheduler.count_tile_ids`."""
        return tokens // tile + self.batches if self.packed else self.batches * ceil_div(tokens, tile)

    def output_like(self, like: Tensor, dim: int) -> tuple[Buffer, TmaOperand]:
        buffer = self.buffer_like(like, dim)
        return buffer, tma_output(buffer.shape, buffer.strides, self.width, self.packed)

    def make_config(self, tile: Tile, pingpong: bool, **forward_only: bool) -> Config:
        return Config(
            tile_rows=tile.rows,
            tile_keys=tile.keys,
            warpgroups=tile.warps // _WARPGROUP_WARPS,
            stages=tile.stages,
            width=self.width,
            is_bfloat16=self.dtype == torch.bfloat16,
            has_left=self.options.left is not None,
            has_right=self.options.right is not None,
            has_softcap=self.options.softcap is not None,
            defers_scale=self.defers_scale,
            pingpong=pingpong,
            **forward_only,
        )

    def kernel(self, function: Any, warps: int, **constants: Any) -> CompiledKernel:
        """`warps` are those of the first partition. A warp-specialised kernel adds the others itself."""
        key = (function.__name__, *constants.values(), *self.specialization)
        if key not in self.kernels:
            self.kernels[key] = CompiledKernel(function, self.device, constants, num_warps=warps)
        return self.kernels[key]

    def bind(self, call: Call) -> tuple[Tensor, Tensor, Tensor, Inputs]:
        """Q, K and V where TMA can address them, and the kernels' other inputs."""
        if call.query.is_cuda:
            # A new thread has no CUDA context before its first runtime call, and Triton has the driver encode
            # descriptors before it looks for one. This call is cheap, and legal while a graph is captured.
            torch.cuda.is_current_stream_capturing()
        inputs = make(Inputs, (*_bare_pointers(call), *self._other_inputs))
        return (
            self.q.addressable(call.query),
            self.k.addressable(call.key),
            self.v.addressable(call.value),
            inputs,
        )


class _Forward(_HopperLauncher):
    def __init__(
        self, overlap: Overlap, gpu: Gpu, kernels: KernelCache, call: Call, keep_stats: bool
    ) -> None:
        super().__init__(gpu, kernels, call)
        self.keep_stats = keep_stats
        self.specialization.append(keep_stats)
        self.out_buffer, self.out = self.output_like(call.query, self.value_dim)
        tile = self.tiles.forward
        config = self.make_config(
            tile,
            overlap.forward_pingpong,
            late_rescale=overlap.late_rescale,
            # Pairing evens out the work where it grows steadily from row to row.
            pairs_tiles=self.options.left is None and self.options.right is not None,
            out_reuses_q=not has_room_for_output(tile, self.width),
        )
        item_rows = tile.rows * (1 + config.pairs_tiles)
        work_items = self.heads * self.count_tile_ids(call.query.shape[2], item_rows)
        self.grid = min(work_items, gpu.multiprocessors), 1, 1
        self.forward_kernel = self.kernel(hopper_forward, _WARPGROUP_WARPS, config=config)

    def run(self, call: Call) -> Result:
        q, k, v, inputs = self.bind(call)
        out, tile_keys = self.out_buffer.allocate(q), self.tiles.forward.keys
        lse = stats = None
        if self.keep_stats:
            lse, stats = self.allocate_lse_and_stats(q)
        self.forward_kernel(
            self.grid,
            self.q.descriptor(q, WARPGROUP_ROWS),
            self.k.descriptor(k, tile_keys),
            self.v.descriptor(v, tile_keys),
            self.out.descriptor(out, WARPGROUP_ROWS),
            lse,
            stats,
            inputs,
            self.sizes,
        )
        return Result(out=out, lse=lse, stats=stats)


class _Backward(_HopperLauncher):
    def __init__(
        self,
        overlap: Overlap,
        gpu: Gpu,
        kernels: KernelCache,
        call: Call,
        result: Result,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        wanted: Wanted,
    ) -> None:
        super().__init__(gpu, kernels, call)
        if self.width > WIDEST_BACKWARD:
            raise ValueError(f"hopper's backward pass takes head dims up to {WIDEST_BACKWARD}")
        row_tiles = self.heads * self.count_tile_ids(call.query.shape[2], STATS_ROWS)
        if row_tiles >= MAX_ROW_TILES:
            raise ValueError(f"hopper's backward pass takes under {MAX_ROW_TILES} tiles, got {row_tiles}")
        key_tiles = self.kv_heads * self.count_tile_ids(call.key.shape[2], self.tiles.key_grad.keys)
        self.query_grid, self.key_grid = (row_tiles, 1, 1), (key_tiles, 1, 1)
        self.row_stats_size, self.wanted = row_tiles * NUM_STATS * STATS_ROWS, wanted
        self.out = tma_input(result.out, self.width, self.packed)
        self.grad_out = tma_input(grad_out, self.width, self.packed)
        self.dq_buffer, self.dq = self.output_like(call.query, self.dim)
        self.dk_buffer, self.dk = self.output_like(call.key, self.dim)
        self.dv_buffer, self.dv = self.output_like(call.value, self.value_dim)

        dq_config = self.make_config(self.tiles.query_grad, overlap.backward_pingpong)
        dk_dv_config = self.make_config(self.tiles.key_grad, overlap.backward_pingpong)
        self.dq_kernel = self.kernel(hopper_query_grad, _WARPGROUP_WARPS, config=dq_config)
        self.dk_dv_kernel = self.kernel(hopper_key_grad, _WARPGROUP_WARPS, config=dk_dv_config)
        self.specialize_on(result.stats, grad_lse)  # which only the preprocess kernel reads
        self.preprocess_kernel = self.kernel(hopper_preprocess, _PREPROCESS_WARPS)

    def run(self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        q, k, v, inputs = self.bind(call)
        grad_out, wanted = self.grad_out.addressable(grad_out), self.wanted
        row_stats = grad_out.new_empty(self.row_stats_size, dtype=torch.float32)
        self.preprocess_kernel(
            self.query_grid,
            self.out.descriptor(self.out.addressable(result.out), STATS_ROWS),
            self.grad_out.descriptor(grad_out, STATS_ROWS),
            _as_forward_wrote(result.lse),
            _contiguous(result.stats),
            _contiguous(grad_lse),
            row_stats,
            inputs,
            self.sizes,
        )
        dq = dk = dv = None
        if wanted.query:
            dq, tile_keys = self.dq_buffer.allocate(q), self.tiles.query_grad.keys
            self.dq_kernel(
                self.query_grid,
                self.q.descriptor(q, WARPGROUP_ROWS),
                self.k.descriptor(k, tile_keys),
                self.v.descriptor(v, tile_keys),
                self.grad_out.descriptor(grad_out, WARPGROUP_ROWS),
                row_stats,
                self.dq.descriptor(dq, WARPGROUP_ROWS),
                inputs,
                self.sizes,
            )
        if wanted.key or wanted.value:
            dk, dv, tile_rows = (
                self.dk_buffer.allocate(q),
                self.dv_buffer.allocate(q),
                self.tiles.key_grad.rows,
            )
            self.dk_dv_kernel(
                self.key_grid,
                self.q.descriptor(q, tile_rows),
                self.k.descriptor(k, WARPGROUP_ROWS),
                self.v.descriptor(v, WARPGROUP_ROWS),
                self.grad_out.descriptor(grad_out, tile_rows),
                row_stats_descriptor(row_stats, tile_rows),
                self.dk.descriptor(dk, WARPGROUP_ROWS),
                self.dv.descriptor(dv, WARPGROUP_ROWS),
                inputs,
                self.sizes,
            )
        return Gradients(
            query=dq, key=dk if wanted.key else None, value=dv if wanted.value else None, attn_mask=None
        )


def _as_forward_wrote(lse: Any) -> Tensor:
    """Contiguous, aligned float32. The lse is no part of the signature, and a saved-tensor hook may have moved it."""
    lse = lse.float().contiguous()
    return lse.clone() if lse.data_ptr() % 16 else lse
