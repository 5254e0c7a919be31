"""Host side of the Hopper kernels."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl

from ..call import Call, Gradients, Options, Passes, Result, Wanted, empty_output
from ..common.arguments import Sizes, encode_unspecialized
from ..common.compiled import CompiledLaunch, pointer_kind
from ..tiles import LONGEST, Gpu, Tile
from .arguments import Config, Inputs, Steps
from .descriptors import Addressed, terms_in_tiles, to_read, to_write, without_repeats
from .forward import hopper_forward
from .key_grad import hopper_key_grad
from .preprocess import hopper_preprocess
from .query_grad import hopper_query_grad
from .variants import (
    MOST_ROW_TILES,
    NUM_STATS,
    TERM_ROWS,
    WARPGROUP_ROWS,
    WIDEST_BACKWARD,
    Overlap,
    has_room_for_output,
    tiles_for,
    width_for,
)

_LOG2_E = math.log2(math.e)
_ROW_TERMS_WARPS = 8
_TAKEN = {"seqused_k", "sinks", "packing"}


def prepare(gpu: Gpu, overlap: Overlap | None = None) -> Passes:
    """`gpu.tiles` and `overlap` choose among the `variants`."""
    return _HopperPasses(gpu, overlap or Overlap())


def _defers_scale(options: Options) -> bool:
    return options.softcap is None and (options.scale is None or options.scale > 1e-30)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _kind(tensor: Tensor | None) -> Hashable:
    return None if tensor is None else pointer_kind(tensor)


class _Arguments:
    """What all kernels of one pass have in common."""

    def __init__(self, call: Call) -> None:
        options = self.options = call.options
        given = call.extras if call.attn_mask is None else ["attn_mask", *call.extras]
        if refused := [name for name in given if name not in _TAKEN]:
            raise ValueError(f"hopper takes no {' or '.join(refused)}")
        if call.query.is_cuda:
            # A new thread has no CUDA context before its first runtime call, and Triton has the driver encode
            # descriptors before it looks for one. This call is cheap, and legal while a graph is captured.
            torch.cuda.is_current_stream_capturing()
        self.device, self.packed = call.query.get_device(), call.packing is not None
        self.dtype, self.width = call.query.dtype, width_for(call.query.shape[3], call.value.shape[3])
        self.q = to_read(call.query, self.packed)
        has_ragged_keys = self.packed or call.seqused_k is not None
        self.k, self.v = (to_read(without_repeats(each), has_ragged_keys) for each in (call.key, call.value))

        self.batches, self.heads, self.rows, _ = call.query.shape
        key_slots, self.kv_heads, self.keys, _ = call.key.shape
        queries, keys, cu_seq_q, cu_seq_k = self.rows, self.keys, None, None
        if call.packing is not None:
            cu_seq_q, cu_seq_k = call.packing.cu_seq_q, call.packing.cu_seq_k
            self.batches, key_slots = len(cu_seq_q) - 1, self.keys
            queries, keys = max(1, min(call.packing.max_q, queries)), max(1, min(call.packing.max_k, keys))
        if (longest := max(self.rows, self.keys, self.batches * self.heads)) > LONGEST:
            raise ValueError(f"hopper takes at most {LONGEST} rows, keys or heads in all, got {longest}")
        # A wider window changes nothing, and could overflow 32 bits.
        left, right = (min(side or 0, queries + keys) for side in (options.left, options.right))
        lengths = (self.batches, self.heads, self.heads // self.kv_heads, queries, keys, self.rows, key_slots)
        self.sizes = Sizes(*encode_unspecialized(*lengths, left, right, options.bottom_right, 1))

        scale, cap = float(call.scale), options.softcap or 1.0
        tensors = [_contiguous(each) for each in (cu_seq_q, cu_seq_k, call.seqused_k, call.sinks)]
        units = scale, scale / cap, (scale if _defers_scale(options) else cap) * _LOG2_E
        self.inputs = Inputs._make((*tensors, self._steps(self.k), self._steps(self.v), *units, None))
        self.kind = (self.dtype, self.width, *map(_kind, tensors))

    def _steps(self, operand: Addressed) -> Steps:
        batches, heads, _, _ = operand.tensor.shape
        slot_step = 1 if self.packed else operand.view.batch_step * (batches > 1)
        return Steps(*encode_unspecialized(slot_step, heads > 1))

    def tile_ids(self, tokens: int, tile: int) -> int:
        """As `jobs.count_tile_ids`."""
        return tokens // tile + self.batches if self.packed else self.batches * -(-tokens // tile)

    def output(self, like: Tensor, dim: int) -> Tensor:
        buffer = empty_output(like, dim)
        # No program writes a token that belongs to no sequence.
        return buffer.zero_() if self.packed else buffer


class _HopperPasses:
    def __init__(self, gpu: Gpu, overlap: Overlap) -> None:
        self._gpu, self._overlap = gpu, overlap
        self._launches: dict[Hashable, CompiledLaunch] = {}

    def forward(self, call: Call, keep_stats: bool) -> Result:
        shared = _Arguments(call)
        width = shared.width
        tile = tiles_for(width, self._gpu.tiles).forward
        out = shared.output(call.query, call.value.shape[3])
        lse = stats = None
        if keep_stats:
            lse = call.query.new_empty(call.query.shape[:3], dtype=torch.float32)
            stats = lse.new_empty(*lse.shape, 2)
            if shared.packed:
                lse.fill_(-torch.inf)
                stats.zero_()

        config = self._config(tile, shared, self._overlap.forward_pingpong)._replace(
            late_rescale=self._overlap.late_rescale,
            # Where the work grows steadily from row to row.
            pairs_tiles=call.options.left is None and call.options.right is not None,
            out_reuses_q=not has_room_for_output(tile, width),
        )
        shares = shared.heads * shared.tile_ids(shared.rows, tile.rows * (1 + config.pairs_tiles))
        self._launch(
            hopper_forward,
            config,
            min(shares, self._gpu.multiprocessors),
            shared,
            shared.q.in_tiles(WARPGROUP_ROWS, width),
            shared.k.in_tiles(tile.keys, width),
            shared.v.in_tiles(tile.keys, width),
            to_write(out, shared.packed).in_tiles(WARPGROUP_ROWS, width),
            lse,
            stats,
        )
        return Result(out=out, lse=lse, stats=stats)

    def backward(
        self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
    ) -> Gradients:
        shared = _Arguments(call)
        width, packed, turns = shared.width, shared.packed, self._overlap.backward_pingpong
        if width > WIDEST_BACKWARD:
            raise ValueError(f"hopper's backward pass takes head dims up to {WIDEST_BACKWARD}")
        tiles = tiles_for(width, self._gpu.tiles)
        backward = to_read(grad_out, packed)

        row_tiles = shared.heads * shared.tile_ids(shared.rows, TERM_ROWS)
        if row_tiles >= MOST_ROW_TILES:
            raise ValueError(f"hopper's backward pass takes under {MOST_ROW_TILES} tiles, got {row_tiles}")
        row_stats = grad_out.new_empty(row_tiles * NUM_STATS * TERM_ROWS, dtype=torch.float32)
        self._launch(
            hopper_preprocess,
            None,
            row_tiles,
            shared,
            to_read(result.out, packed).in_tiles(TERM_ROWS, width),
            backward.in_tiles(TERM_ROWS, width),
            _contiguous(result.lse),
            _contiguous(result.stats),
            _contiguous(grad_lse),
            row_stats,
        )

        dq = dk = dv = None
        if wanted.query:
            tile, dq = tiles.query_grad, shared.output(call.query, call.query.shape[3])
            self._launch(
                hopper_query_grad,
                self._config(tile, shared, turns),
                row_tiles,
                shared,
                shared.q.in_tiles(WARPGROUP_ROWS, width),
                shared.k.in_tiles(tile.keys, width),
                shared.v.in_tiles(tile.keys, width),
                backward.in_tiles(WARPGROUP_ROWS, width),
                row_stats,
                to_write(dq, packed).in_tiles(WARPGROUP_ROWS, width),
            )
        if wanted.key or wanted.value:
            tile = tiles.key_grad
            dk, dv = (shared.output(each, each.shape[3]) for each in (call.key, call.value))
            self._launch(
                hopper_key_grad,
                self._config(tile, shared, turns),
                shared.kv_heads * shared.tile_ids(shared.keys, tile.keys),
                shared,
                shared.q.in_tiles(tile.rows, width),
                shared.k.in_tiles(WARPGROUP_ROWS, width),
                shared.v.in_tiles(WARPGROUP_ROWS, width),
                backward.in_tiles(tile.rows, width),
                terms_in_tiles(row_stats, tile.rows),
                to_write(dk, packed).in_tiles(WARPGROUP_ROWS, width),
                to_write(dv, packed).in_tiles(WARPGROUP_ROWS, width),
            )
        return Gradients(
            query=dq,
            key=dk if wanted.key else None,
            value=dv if wanted.value else None,
            attn_mask=None,
        )

    def _config(self, tile: Tile, shared: _Arguments, pingpong: bool) -> Config:
        options = shared.options
        return Config(
            tile_rows=tile.rows,
            tile_keys=tile.keys,
            warpgroups=tile.warps // 4,
            stages=tile.stages,
            width=shared.width,
            is_bfloat16=shared.dtype == torch.bfloat16,
            has_left=options.left is not None,
            has_right=options.right is not None,
            has_softcap=options.softcap is not None,
            defers_scale=_defers_scale(options),
            pingpong=pingpong,
        )

    def _launch(
        self, kernel: Any, config: Config | None, programs: int, shared: _Arguments, *operands: Any
    ) -> None:
        """`config` is None for the kernel that multiplies no tiles."""
        pointers = (_kind(each) for each in operands if each is None or isinstance(each, Tensor))
        key = (kernel.__name__, config, shared.kind, *pointers)
        launch = self._launches.get(key)
        if launch is None:
            # Triton 3.6 compiles a constant tuple only if each field is wrapped.
            constants = {} if config is None else {"config": Config._make(map(gl.constexpr, config))}
            # The first partition has these warps. Backward must round each score as forward did, so only
            # `gl.fma` may fuse.
            warps = _ROW_TERMS_WARPS if config is None else 4
            launch = CompiledLaunch(kernel, constants, num_warps=warps, enable_fp_fusion=False)
            self._launches[key] = launch
        launch(shared.device, (programs, 1, 1), *operands, shared.inputs, shared.sizes)
