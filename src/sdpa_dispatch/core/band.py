"""The diagonal band of keys that causality and a window leave to each row."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .views import add_into


class Band(NamedTuple):
    """Row `i` sits at position `i + offset`, and sees the keys from `i + low` to `i + high` that exist."""

    rows: int
    keys: int
    offset: int
    low: int
    high: int

    @classmethod
    def of(cls, call: Call, keys: int) -> "Band":
        rows = call.query.shape[2]
        offset = keys - rows if call.options.bottom_right else 0
        low = -rows if call.options.left is None else max(offset - call.options.left, -rows)
        high = keys if call.options.right is None else min(offset + call.options.right, keys)
        return cls(rows, keys, offset, low, high)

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

    def holds(self, rows: slice, keys: slice) -> bool:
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
