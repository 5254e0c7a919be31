"""Global memory, by pointer and by tensor descriptor. Only the elements of a launch's own tensors exist."""

import math
from types import SimpleNamespace

import numpy as np
import torch

from .values import KernelFaultError, decoded, encoded, integer, tile


class Buffer:
    """A tensor, for the length of one launch."""

    def __init__(self, tensor):
        self.dtype = tensor.dtype
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        flat = tensor.detach().as_strided((span,), (1,))
        self._flat = (flat.view(torch.uint16) if self.dtype == torch.bfloat16 else flat).numpy()
        self._is_element, self._is_written = np.zeros((2, span), bool)
        np.lib.stride_tricks.as_strided(self._is_element, tensor.shape, tensor.stride())[...] = True

    def _checked(self, offsets):
        inside = not offsets.size or (offsets.min() >= 0 and offsets.max() < len(self._flat))
        if not (inside and self._is_element[offsets].all()):
            raise KernelFaultError("an access outside a tensor")
        return offsets

    def read(self, offsets):
        stored = self._flat[self._checked(offsets)]
        return decoded(stored, self.dtype) if self.dtype.is_floating_point else stored

    def write(self, offsets, numbers):
        if self._is_written[self._checked(offsets)].any():
            raise KernelFaultError("a race: one launch writes an element twice")
        self._is_written[offsets] = True
        self._flat[offsets] = encoded(numbers, self.dtype)


class Pointer:
    def __init__(self, buffer, offsets=0):
        self._buffer, self._offsets = buffer, np.asarray(offsets, np.int64)

    def __add__(self, offsets):
        return Pointer(self._buffer, self._offsets + np.asarray(offsets))

    def load(self, mask=True, other=np.nan):
        if not self._buffer.dtype.is_floating_point:
            return integer(self._buffer.read(self._offsets), self._buffer.dtype)
        mask = np.broadcast_to(mask, self._offsets.shape)
        numbers = np.full(mask.shape, other, np.float32)
        numbers[mask] = self._buffer.read(self._offsets[mask])
        return tile(numbers)

    def store(self, numbers, mask=True):
        mask = np.broadcast_to(mask, self._offsets.shape)
        self._buffer.write(self._offsets[mask], numbers[mask])


class TensorDescriptor:
    """It refuses what `cuTensorMapEncodeTiled` would, and its addresses wrap around 64 bits as TMA's do."""

    def __init__(self, base, shape, strides, block_shape, layout):
        width = base.element_size()
        rules = {
            "1 to 5 axes": 1 <= len(shape) == len(strides) == len(block_shape) <= 5,
            "a base on 16 bytes": base.data_ptr() % 16 == 0,
            "sizes from 1 to 2 ** 31 - 1": all(0 < size < 2**31 for size in shape),
            "a last stride of 1": strides[-1] == 1,
            "strides of 16 bytes": all(0 < x * width < 2**40 and x * width % 16 == 0 for x in strides[:-1]),
            "blocks of at most 256": max(block_shape) <= 256,
        }
        for rule, holds in rules.items():
            if not holds:
                raise KernelFaultError(f"a tensor descriptor needs {rule}")
        self._buffer, self._shape, self._strides = Buffer(base), shape, strides
        self.dtype, self.block_shape, self.layout = base.dtype, block_shape, layout
        self.block_type = SimpleNamespace(nbytes=math.prod(block_shape) * width)

    def _clipped(self, corner):
        """The part of a block that lies within the descriptor's shape, and the offsets of its elements."""
        corner, width = [int(each) for each in corner], self.dtype.itemsize
        if min(corner) < 0 or corner[-1] * width % 16:
            raise KernelFaultError(f"a copy starts at {corner}")
        axes = zip(corner, self._shape, self.block_shape, strict=True)
        counts = [max(min(size - start, block), 0) for start, size, block in axes]
        start = sum(index * stride * width for index, stride in zip(corner, self._strides, strict=True))
        offsets = np.int64(((start + 2**63) % 2**64 - 2**63) // width)
        for count, stride in zip(counts, self._strides, strict=True):
            offsets = offsets[..., None] + np.arange(count) * stride
        return tuple(map(slice, counts)), offsets

    def read(self, corner):
        inside, offsets = self._clipped(corner)
        block = np.zeros(self.block_shape, np.float32)
        block[inside] = self._buffer.read(offsets)
        return block

    def write(self, corner, block):
        inside, offsets = self._clipped(corner)
        self._buffer.write(offsets, block[inside])
