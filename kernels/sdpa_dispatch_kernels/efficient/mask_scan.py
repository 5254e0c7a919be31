"""Host side of the mask scan, which builds the block mask anew in each pass, without synchronising."""

import torch
from torch import Tensor

from ..call import Call
from ..common.arguments import Inputs, encode_unspecialized, make
from ..common.passes import BackwardLauncher, ForwardLauncher
from ..tiles import Tile, bounding_programs, ceil_div
from .block_mask import LIST_HEADER, MaskSummary, list_tiles, summarize_mask


class MaskScan:
    """Reads the mask once, in cells that divide `q_tile` (of forward or dQ) and `kv_tile` (of dK and dV)."""

    def __init__(
        self,
        launcher: ForwardLauncher | BackwardLauncher,
        call: Call,
        q_tile: Tile,
        kv_tile: Tile | None = None,
    ) -> None:
        assert launcher.mask is not None and call.attn_mask is not None
        batch_stride, head_stride, row_stride, _ = launcher.mask.strides
        options, queries, keys = launcher.options, launcher.q_len, launcher.kv_len
        batches = launcher.batches if batch_stride or call.seqused_k is not None else 1
        heads = launcher.heads if head_stride else 1
        rows = queries if row_stride or options.left is not None or options.right is not None else 1
        self._bounding_programs = 0
        if call.attn_mask.is_floating_point():
            norm_rows = launcher.batches * max(launcher.heads * queries, launcher.kv_heads * keys)
            self._bounding_programs = bounding_programs(norm_rows)
        self._sizes = launcher.sizes
        self._counts = encode_unspecialized(batches, heads, rows, self._bounding_programs)

        cell = Tile(*map(min, q_tile, kv_tile or q_tile))
        self.cell, slices, header = cell._replace(warps=4, stages=1), batches * heads, LIST_HEADER.value
        self._cells = slices * ceil_div(rows, cell.rows), ceil_div(keys, cell.keys) + 1, 2
        self._row_lists = slices * ceil_div(rows, q_tile.rows), header + ceil_div(keys, q_tile.keys)
        self._summarize = launcher.kernel(summarize_mask, self.cell, STAGES=cell.stages)
        if kv_tile is not None:
            self._key_lists = slices * ceil_div(keys, kv_tile.keys), header + ceil_div(queries, kv_tile.rows)
            tiles = {
                "DQ_ROWS": q_tile.rows,
                "DQ_KEYS": q_tile.keys,
                "DK_ROWS": kv_tile.rows,
                "DK_KEYS": kv_tile.keys,
            }
            self._list = launcher.kernel(list_tiles, self.cell, **tiles)

    def for_forward(self, inputs: Inputs) -> tuple[MaskSummary, Tensor]:
        lists = inputs.q.ptr.new_empty(*self._row_lists, dtype=torch.int32)
        return self._summary(inputs, lists), lists

    def for_backward(self, inputs: Inputs) -> tuple[MaskSummary, Tensor, Tensor]:
        summary = self._summary(inputs, None)
        dq_lists = inputs.q.ptr.new_empty(*self._row_lists, dtype=torch.int32)
        dk_lists = dq_lists.new_empty(*self._key_lists)
        grid = self._row_lists[0] + self._key_lists[0], 1, 1
        self._list(grid, inputs, self._sizes, summary, dq_lists, dk_lists)
        return summary, dq_lists, dk_lists

    def _summary(self, inputs: Inputs, lists: Tensor | None) -> MaskSummary:
        cells = inputs.q.ptr.new_empty(*self._cells, dtype=torch.float32)
        maxima = cells.new_empty(3, self._bounding_programs) if self._bounding_programs else None
        summary = make(MaskSummary, (cells, maxima, *self._counts))
        self._summarize((self._cells[0] + self._bounding_programs, 1, 1), inputs, self._sizes, summary, lists)
        return summary
