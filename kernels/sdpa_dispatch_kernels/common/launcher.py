"""What every GPU launcher derives from a call: its sizes, windows and output buffers."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..call import Call, outer_axes
from ..tiles import MAX_LENGTH, Gpu
from .arguments import Sizes, encode_unspecialized, make
from .kernel_cache import KernelCache, pointer_specialization


class Buffer(NamedTuple):
    """The shape and strides of an output or a gradient."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    packed: bool

    def allocate(self, like: Tensor) -> Tensor:
        tensor = like.new_empty_strided(self.shape, self.strides)
        # No program writes a token that belongs to no sequence.
        return tensor.zero_() if self.packed else tensor


class Launcher:
    """The kernels, grids and scalar arguments of one pass, for one signature of a call. It holds no tensor.

    A subclass does all that it can in `__init__`, so that its `run` only allocates buffers and launches. Meanwhile
    `specialization` collects whatever selects a compiled kernel. Sizes are encoded so that they do not.
    """

    def __init__(self, gpu: Gpu, kernels: KernelCache, call: Call) -> None:
        self.gpu, self.kernels, self.options = gpu, kernels, call.options
        query, packing = call.query, call.packing
        self.device, self.packed = query.get_device(), packing is not None
        self.batches, self.heads, self.q_len, self.dim = query.shape
        self.key_slots, self.kv_heads, self.kv_len, self.value_dim = call.value.shape
        self.group_size = self.heads // self.kv_heads
        self.lse_shape = self.batches, self.heads, self.q_len
        self.page_size = 0
        if call.block_table is not None:
            self.page_size, self.kv_len = self.kv_len, self.kv_len * call.block_table.shape[1]
        elif packing is not None:
            self.key_slots, self.kv_len = self.kv_len, max(1, min(packing.max_k, self.kv_len))
        if packing is not None:
            self.batches = packing.cu_seq_q.shape[0] - 1
            self.q_len = max(1, min(packing.max_q, self.q_len))
        if (longest := max(*self.lse_shape, self.batches, self.kv_len, self.key_slots)) > MAX_LENGTH:
            raise ValueError(
                f"the Triton kernels take at most {MAX_LENGTH} rows, keys or pages, got {longest}"
            )
        self.specialization: list[Hashable] = [self.device]

    def specialize_on(self, *tensors: Tensor | None) -> None:
        """For optional tensors that `run` makes contiguous and passes as bare pointers."""
        self.specialization += [
            None if tensor is None else pointer_specialization(tensor.contiguous()) for tensor in tensors
        ]

    def make_sizes(self, splits: int = 1) -> Sizes:
        options = self.options
        # A wider window changes nothing, and could overflow 32 bits.
        max_window = self.q_len + self.kv_len
        left, right = min(options.left or 0, max_window), min(options.right or 0, max_window)
        lengths = self.batches, self.heads, self.group_size, self.q_len, self.kv_len
        stored = self.lse_shape[2], self.key_slots
        return make(Sizes, encode_unspecialized(*lengths, *stored, left, right, options.bottom_right, splits))

    def buffer_like(self, like: Tensor, dim: int) -> Buffer:
        """Laid out as `empty_output` does."""
        batches, heads, rows, _ = like.shape
        shape, strides, stride = (batches, heads, rows, dim), [1, 1, 1, 1], dim
        for axis in reversed(outer_axes(like)):
            strides[axis], stride = stride, stride * shape[axis]
        return make(Buffer, (shape, tuple(strides), self.packed))

    def allocate_lse_and_stats(self, query: Tensor) -> tuple[Tensor, Tensor]:
        lse = query.new_empty(*self.lse_shape, dtype=torch.float32)
        stats = lse.new_empty(*self.lse_shape, 2)
        if self.packed:
            lse.fill_(-torch.inf)
            stats.zero_()
        return lse, stats
