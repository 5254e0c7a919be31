"""Tensor descriptors, which tell TMA where a tensor lies."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .addressing import View, plain_view, ragged_view

_TILE_LAYOUTS = {rank: gl.NVMMASharedLayout(128, 16, rank=rank) for rank in (4, 5)}
_ROW_STATS_LAYOUT = gl.NVMMASharedLayout(0, 32, rank=1)


class TmaOperand(NamedTuple):
    """How TMA addresses the tensors of one shape, strides and alignment."""

    shape: tuple[int, ...]  # with a size of 1 where a broadcast is read in place
    view: View
    width: int  # the channels of a tile
    needs_copy: bool = False

    def addressable(self, tensor: Tensor) -> Tensor:
        """The tensor itself, or the copy that `view` describes."""
        if not self.needs_copy:
            return tensor
        batches, heads, rows, dim = self.shape
        return tensor.new_empty((batches, rows, heads, dim)).transpose(1, 2).copy_(tensor[:batches, :heads])

    def descriptor(self, tensor: Tensor, tile_rows: int) -> Any:
        shape, strides, _ = self.view
        block = [1] * (len(shape) - 2) + [tile_rows, self.width]
        return TensorDescriptor(tensor, shape, strides, block, _TILE_LAYOUTS[len(shape)])


def tma_output(shape: tuple[int, ...], strides: tuple[int, ...], width: int, ragged: bool) -> TmaOperand:
    """For a fresh allocation, which is aligned."""
    view = (ragged_view if ragged else plain_view)(shape, strides)
    if view is None:
        raise ValueError(f"TMA cannot address a tensor of shape {tuple(shape)}")
    return TmaOperand(shape, view, width)


def tma_input(tensor: Tensor, width: int, ragged: bool, may_broadcast: bool = False) -> TmaOperand:
    """What TMA cannot address is copied. No backend check can rule that out for a gradient, or for an address.

    With `may_broadcast`, batches or heads that `expand` made count as one.
    """
    batches, heads, rows, dim = tensor.shape
    strides = tensor.stride()
    if may_broadcast:
        batches, heads = batches if strides[0] else 1, heads if strides[1] else 1
    shape = batches, heads, rows, dim
    view = (ragged_view if ragged else plain_view)(shape, strides)
    if view is not None and tensor.data_ptr() % 16 == 0:
        return TmaOperand(shape, view, width)
    copy_strides = rows * heads * dim, dim, heads * dim, 1
    return tma_output(shape, copy_strides, width, ragged)._replace(needs_copy=True)


def row_stats_descriptor(row_stats: Tensor, tile_rows: int) -> Any:
    return TensorDescriptor(row_stats, [row_stats.numel()], [1], [tile_rows], _ROW_STATS_LAYOUT)
