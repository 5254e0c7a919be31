"""Copies that a kernel cannot tell from the original: the same strides and alignment."""

from collections.abc import Sequence

import torch
from torch import Tensor


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last, gaps included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def copy_with_layout(tensor: Tensor, device: torch.device | str) -> Tensor:
    shape, strides = tensor.shape, tensor.stride()
    offset, span = tensor.storage_offset() % (16 // tensor.itemsize), span_of(shape, strides)
    storage = torch.zeros(offset + span, dtype=tensor.dtype, device=device)
    storage[offset:] = tensor.detach().as_strided((span,), (1,))
    return storage.as_strided(shape, strides, offset)
