"""Reads keys or values for a tile, whether they are plain, in half precision, quantised or paged."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from ...quantization import QuantizedTensor
from . import budgets
from .conversions import wide_dtype
from .tile import ALL, Tile, length, steps

_KEYS_IN_CHUNK = 256  # fewer would make a poor matrix product


class KVReader:
    """Where the elements must be converted or gathered, only a chunk of them exists at a time."""

    def __init__(self, call: Call, tensor: Any) -> None:
        self._tensor, self._table = tensor, call.block_table
        self._group = call.query.shape[1] // tensor.shape[1]
        self._dtype, self._dim = call.query.dtype, tensor.shape[3]
        codes = tensor.data if type(tensor) is QuantizedTensor else None
        self._is_ready = codes is None and self._table is None and tensor.dtype is wide_dtype(self._dtype)
        # By the storage, since the tensor may be one sequence of a large cache.
        self._chunk = budgets.chunk(
            call.query.device.type,
            None if codes is None else codes.untyped_storage().nbytes() * self._dim // codes.shape[3],
        )

    def most_heads(self, keys: int) -> int | None:
        """The query heads that a tile may have, over all of its batches."""
        if self._is_ready:
            # Batches or heads that share their keys cannot be flattened together without a copy of them.
            batches, heads = self._tensor.shape[:2]
            return heads * self._group if batches > 1 and 0 in self._tensor.stride()[:2] else None
        return max(self._chunk // (min(keys, _KEYS_IN_CHUNK) * self._dim), 1) * self._group

    def chunks(self, tile: Tile) -> Iterator[tuple[slice, Tensor]]:
        """Columns of the tile and their elements, in the wide dtype: (batches * KV heads, keys, dim)."""
        if self._is_ready:
            yield ALL, tile.keys_of(self._tensor, self._group).flatten(0, 1)
            return
        heads = tile.kv_heads(self._group)
        step = max(self._chunk // (length(tile.batches) * length(heads) * self._dim), 1)
        for span, columns in tile.columns():
            for keys, own_columns in zip(steps(span, step), steps(columns, step), strict=True):
                yield own_columns, self._read(tile.batches, heads, keys).flatten(0, 1)

    def _read(self, batches: slice, heads: slice, keys: slice) -> Tensor:
        if self._table is None:
            take = partial(_sliced, (batches, heads, keys))
        else:
            take = partial(_gathered, self._places(self._table[batches], heads, keys))
        return self._decoded(take)

    def listed(self, places: tuple[Tensor, ...]) -> Tensor:
        """The elements at batches, heads and keys that broadcast together."""
        return self._decoded(partial(_gathered, places))

    def _decoded(self, take: Callable[[Tensor], Tensor]) -> Tensor:
        if type(self._tensor) is QuantizedTensor:
            elements = self._tensor.rearranged(take).dequantize(self._dtype)
        else:
            elements = take(self._tensor)
        return elements.to(wide_dtype(self._dtype), memory_format=torch.contiguous_format)

    def _places(self, table: Tensor, heads: slice, keys: slice) -> tuple[Tensor, ...]:
        """Pages, heads and slots that broadcast to (batches, heads, keys)."""
        page_size = self._tensor.shape[2]
        tokens = torch.arange(keys.start, keys.stop, device=table.device)
        pages = table.index_select(1, tokens // page_size).long()
        return (
            pages[:, None],
            torch.arange(heads.start, heads.stop, device=table.device)[:, None],
            tokens % page_size,
        )


def _sliced(places: tuple[slice, ...], tensor: Tensor) -> Tensor:
    return tensor[places]


def _gathered(places: tuple[Tensor, ...], pool: Tensor) -> Tensor:
    """`pool[places]`, copied a token at a time where indexing would go element by element."""
    pages, heads, slots = places
    *strides, channel_stride = pool.stride()
    offsets = (heads * strides[1]).add(slots, alpha=strides[2]).add(pages, alpha=strides[0])
    last = sum((size - 1) * stride for size, stride in zip(pool.shape, strides, strict=False))
    by_offset = pool.as_strided((last + 1, pool.shape[3]), (1, channel_stride))
    return by_offset.index_select(0, offsets.flatten()).view(*offsets.shape, -1)
