"""Tensor descriptors, which tell TMA where a tensor lies."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .addressing import View, plain_view, ragged_view

_TILE_LAYOUTS = {rank: gl.NVMMASharedLayout(128, 16, rank=rank) for rank in (4, 5)}
_TERMS_LAYOUT = gl.NVMMASharedLayout(0, 32, rank=1)


class Addressed(NamedTuple):
    tensor: Tensor
    view: View

    def in_tiles(self, rows: int, width: int) -> Any:
        shape, strides, _ = self.view
        block = [1] * (len(shape) - 2) + [rows, width]
        return TensorDescriptor(self.tensor, shape, strides, block, _TILE_LAYOUTS[len(shape)])


def _view(tensor: Tensor, ragged: bool) -> View | None:
    return (ragged_view if ragged else plain_view)(tensor.shape, tensor.stride())


def to_write(tensor: Tensor, ragged: bool) -> Addressed:
    """`tensor` is freshly allocated."""
    view = _view(tensor, ragged)
    if view is None:
        raise ValueError(f"TMA cannot address a tensor of shape {tuple(tensor.shape)}")
    return Addressed(tensor, view)


def to_read(tensor: Tensor, ragged: bool) -> Addressed:
    """Copies what TMA cannot address. No check can rule that out for a gradient, or for a tensor's address."""
    view = _view(tensor, ragged) if tensor.data_ptr() % 16 == 0 else None
    if view is not None:
        return Addressed(tensor, view)
    batches, heads, rows, dim = tensor.shape
    return to_write(tensor.new_empty((batches, rows, heads, dim)).transpose(1, 2).copy_(tensor), ragged)


def without_repeats(tensor: Tensor) -> Tensor:
    """One batch or head of those that `expand` made."""
    for axis in (0, 1):
        if tensor.stride(axis) == 0:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def terms_in_tiles(row_stats: Tensor, rows: int) -> Any:
    return TensorDescriptor(row_stats, [row_stats.numel()], [1], [rows], _TERMS_LAYOUT)
