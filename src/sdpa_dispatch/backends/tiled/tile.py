"""A tile: some batches, heads and rows, with all the keys that any of them needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ...core.band import Band
from ...core.functions import Grid, grid_of
from ...core.views import add_into, write_into

ALL = slice(None)


@dataclass(slots=True)
class Tile:
    """Its heads are whole groups of a KV head, or lie within one. Slices have both of their bounds."""

    batches: slice
    heads: slice
    rows: slice
    spans: tuple[slice, ...]  # of keys: in order, apart, and none empty
    allowed: Tensor | None = None  # what the mask functions say of its scores; it broadcasts to them

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """That of its scores."""
        return length(self.batches), length(self.heads), length(self.rows), sum(map(length, self.spans))

    def kv_heads(self, group: int) -> slice:
        return slice(self.heads.start // group, -(-self.heads.stop // group))

    def columns(self) -> Iterator[tuple[slice, slice]]:
        """Each span, and where it lies among the tile's scores."""
        start = 0
        for span in self.spans:
            yield span, slice(start, start + length(span))
            start += length(span)

    def rows_of(self, tensor: Tensor) -> Tensor:
        """A view of a tensor that is laid out by query rows."""
        return tensor[self.batches, self.heads, self.rows]

    def keys_of(self, tensor: Tensor, group: int) -> Tensor:
        """Its part of a tensor that is laid out by keys: a view, unless there are several spans."""
        heads = self.kv_heads(group)
        return joined([tensor[self.batches, heads, span] for span in self.spans], 2)

    def add_to_keys(self, total: Tensor, part: Tensor, group: int) -> None:
        for span, columns in self.columns():
            add_into(total[self.batches, self.kv_heads(group), span], part[:, :, columns])

    def scores_of(self, tensor: Tensor) -> Tensor:
        """Its part of a tensor that broadcasts to the scores. Sizes of 1 stay so."""
        lines = self._lines_of(tensor)
        return lines if tensor.shape[3] == 1 else joined([lines[..., span] for span in self.spans], 3)

    def add_to_scores(self, total: Tensor, part: Tensor) -> None:
        """Sums over the dimensions in which `total` broadcasts."""
        lines = self._lines_of(total)
        for span, columns in self.columns():
            target = lines if total.shape[3] == 1 else lines[..., span]
            add_into(target, part[..., columns].sum_to_size(target.shape))

    def grid(self, device: torch.device) -> Grid:
        keys = joined([torch.arange(span.start, span.stop, device=device) for span in self.spans], 0)
        return grid_of(device, self.batches, self.heads, self.rows, keys)

    def exclude_(self, scores: Tensor, band: Band) -> None:
        """Sets its scores to -inf outside the band."""
        for span, columns in self.columns():
            write_into(
                scores[..., columns], partial(band.exclude_, first_row=self.rows.start, first_key=span.start)
            )

    def _lines_of(self, tensor: Tensor) -> Tensor:
        batches, heads, rows, _ = tensor.shape
        return tensor[
            self.batches if batches > 1 else ALL,
            self.heads if heads > 1 else ALL,
            self.rows if rows > 1 else ALL,
        ]


def cut(tile: Tile, group: int, batches: int, heads: int) -> Iterator[Tile]:
    """Pieces of at most so many batches and heads."""
    if heads >= group:
        head_slices = steps(tile.heads, heads - heads % group)
    else:
        head_slices = [part for whole in steps(tile.heads, group) for part in steps(whole, heads)]
    for own_batches, own_heads in product(steps(tile.batches, batches), head_slices):
        allowed = tile.allowed
        if allowed is not None:
            for axis, (own, whole) in enumerate(((own_batches, tile.batches), (own_heads, tile.heads))):
                if allowed.shape[axis] > 1:
                    allowed = allowed.narrow(axis, own.start - whole.start, length(own))
        yield Tile(own_batches, own_heads, tile.rows, tile.spans, allowed)


def steps(whole: slice, step: int) -> list[slice]:
    return [slice(start, min(start + step, whole.stop)) for start in range(whole.start, whole.stop, step)]


def length(part: slice) -> int:
    return part.stop - part.start


def joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
