"""The keys that causality, a window and `seqused_k` leave to each row.

Everything that builds a mask or skips keys in Python asks this module. The kernels have their own form of it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Options

from .views import add_into


def is_visible(
    position: Tensor, key: Tensor, used: Tensor | None, left: int | None, right: int | None
) -> Tensor:
    """Whether a row at `position` sees `key`. A function, so that TorchScript and FlexAttention can take it too."""
    visible = key >= 0 if used is None else key < used
    if left is not None:
        visible = visible & (key >= position - left)
    if right is not None:
        visible = visible & (key <= position + right)
    return visible


class Band(NamedTuple):
    """Row `i` sits at position `i + offset`, and sees `left` keys before that and `right` after it.

    `rows`, `keys` and `offset` are numbers, or tensors with an entry for each sequence.
    """

    rows: Any
    keys: Any  # those in use
    offset: Any
    left: int | None  # None is all of them
    right: int | None  # 0 is causal

    @classmethod
    def of(cls, options: Options, rows: Any, keys: Any) -> "Band":
        return cls(rows, keys, keys - rows if options.bottom_right else 0, options.left, options.right)

    def positions(self, device: torch.device) -> Tensor:
        """A column."""
        return torch.arange(self.rows, device=device)[:, None] + self.offset

    def as_mask(self, stored_keys: int, device: torch.device) -> Tensor:
        """True where a row sees a key. It broadcasts to (..., rows, stored_keys)."""
        used = self.keys if isinstance(self.keys, Tensor) else None
        keys = torch.arange(stored_keys, device=device)
        return is_visible(self.positions(device), keys, used, self.left, self.right)

    def key_range(self) -> tuple[Tensor, Tensor]:
        """For each sequence: the first key that any row sees, and the one after the last."""
        start, stop = torch.zeros_like(self.keys), self.keys
        if self.left is not None:
            start = start.clamp_min(self.offset - self.left)
        if self.right is not None:
            stop = torch.minimum(self.offset + self.rows + self.right, stop)
        return start, stop * (self.rows > 0)

    # The rest is for one sequence, whose sizes are numbers.

    @property
    def low(self) -> int:
        """The least that key minus row can be."""
        return -self.rows if self.left is None else max(self.offset - self.left, -self.rows)

    @property
    def high(self) -> int:
        return self.keys if self.right is None else min(self.offset + self.right, self.keys)

    @property
    def is_open(self) -> bool:
        """Whether every row sees every key."""
        return self.low <= 1 - self.rows and self.high >= self.keys - 1

    @property
    def is_triangle(self) -> bool:
        """Whether this is what torch calls causal."""
        return self.low <= 1 - self.rows and self.high == 0

    def reach(self, rows: slice) -> slice:
        """The keys that any of these rows sees."""
        start = min(max(rows.start + self.low, 0), self.keys)
        return slice(start, max(min(rows.stop + self.high, self.keys), start))

    def covers(self, rows: slice, keys: slice) -> bool:
        """Whether each of these rows sees each of these keys."""
        return keys.start >= rows.stop - 1 + self.low and keys.stop - 1 <= rows.start + self.high

    def reversed_bias(self, call: Call, rows: slice, first_key: int, keys: int) -> Tensor:
        """What the band and ALiBi add to these scores, with the last row first.

        That depends only on key minus row. So in this order each row is the one before, moved on by one key,
        and the whole is a view of a single line.
        """
        query, slopes = call.query, call.alibi_slopes
        ahead = torch.arange(first_key - rows.stop + 1, first_key + keys - rows.start, device=query.device)
        line = query.new_zeros((1, 1, 1))
        if slopes is not None:
            slopes = slopes.to(torch.promote_types(query.dtype, torch.float32))
            line = slopes.reshape(-1, slopes.shape[-1], 1) * -(ahead - self.offset).abs()
        return torch.where((ahead >= self.low) & (ahead <= self.high), line, -math.inf).unfold(2, keys, 1)

    def exclude_(self, scores: Tensor, first_row: int, first_key: int) -> None:
        """Sets a tile to -inf outside the band, whatever it held. Much faster than `masked_fill_`."""
        height, width = scores.shape[-2:]
        high, low = self.high + first_row - first_key, self.low + first_row - first_key
        if high < width - 1:
            edge = max(high + 1, 0)
            corner = torch.full((height, width - edge), -math.inf, dtype=scores.dtype, device=scores.device)
            add_into(scores.tril_(high)[..., edge:], corner.triu_(high + 1 - edge))
        if low > 1 - height:
            edge = min(low + height - 1, width)
            corner = torch.full((height, edge), -math.inf, dtype=scores.dtype, device=scores.device)
            add_into(scores.triu_(low)[..., :edge], corner.tril_(low - 1))
