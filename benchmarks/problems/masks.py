"""Mask patterns, as FlexAttention's functions of indices. Tensors are made from the same functions."""

import math
from typing import NamedTuple

import torch


class Mask(NamedTuple):
    pattern: str
    span: int = 0  # in tokens: of a window, a document, a prefix or a block
    as_lowest: bool = False  # 0 and finfo.min, as transformers' eager masks are, instead of bools

    def function(self, batches, keys, device):
        """Of batch, head, row and key. It leaves every row at least one key."""
        generator = torch.Generator().manual_seed(keys)

        def draw(*shape):
            return torch.rand(shape, generator=generator).to(device)

        span, tokens = self.span, torch.arange(keys, device=device)
        match self.pattern:
            case "causal":
                return lambda b, h, q, k: k <= q
            case "window":
                return lambda b, h, q, k: (k <= q) & (k > q - span)
            case "window and first keys":
                return lambda b, h, q, k: (k <= q) & ((k > q - span) | (k < 4))
            case "prefix":
                return lambda b, h, q, k: (k <= q) | (k < span)
            case "documents" | "uneven documents":
                document = (
                    tokens // span if self.pattern == "documents" else (draw(keys) < 1 / span).cumsum(0)
                )
                return lambda b, h, q, k: (k <= q) & (document[q] == document[k])
            case "padding":
                lengths = torch.tensor(uneven_lengths(batches, keys), device=device)
                return lambda b, h, q, k: k < lengths[b]
            case "left padding":
                starts = keys - torch.tensor(uneven_lengths(batches, keys), device=device)
                return lambda b, h, q, k: k >= starts[b]
            case "neighbours":  # in a square image, `span` by `span`
                side, reach = math.isqrt(keys), span // 2
                return lambda b, h, q, k: (
                    ((q // side - k // side).abs() <= reach) & ((q % side - k % side).abs() <= reach)
                )
            case "listed":  # `span` keys in each row, spread over all
                places, shifts = draw(keys).argsort(), (draw(keys) * keys).long()
                return lambda b, h, q, k: (places[k] + shifts[q]) % keys < span
            case "blocks" | "random":
                share, block = (0.2, tokens // span) if self.pattern == "blocks" else (0.5, tokens)
                count = int(block[-1]) + 1
                is_live = (draw(count, count) < share).fill_diagonal_(True)
                return lambda b, h, q, k: is_live[block[q], block[k]]
        raise ValueError(f"no mask pattern is called {self.pattern!r}")


def uneven_lengths(count, longest):
    """Evenly spread from `longest` down to 1, so that half of a padded batch is padding."""
    return [max(round(longest * (1 - index / max(count - 1, 1))), 1) for index in range(count)]
