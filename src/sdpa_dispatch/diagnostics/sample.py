"""Some rows of a call, held against float64 at a fraction of the call's cost."""

import random
from typing import Any

import torch
from torch import Tensor

from .accuracy import Results
from .blocks import Block, Blocks
from .yardstick import Upstream, Yardstick, precision_of

_ROWS = 16
_MOST_HEADS = 8
_MOST_SEQUENCES = 4
_SCORES_FOR_A_SEQUENCE = 2**23  # a call with fewer would be outlasted by the check of another one
_LARGEST_LOGIT = 2.0**14  # beyond it a row is masked by very low entries

_random = random.Random(0)  # not the program's own


def sampled_blocks(blocks: Blocks) -> list[Block]:
    """Each call draws others. The first and the last row are always in, since kernels fail at edges."""
    filled = [batch for batch in range(blocks.batches) if blocks.rows_of(batch)]
    scores = blocks.heads * sum(blocks.rows_of(batch) * blocks.keys_of(batch) for batch in filled)
    count = min(max(scores // _SCORES_FOR_A_SEQUENCE, 1), _MOST_SEQUENCES, len(filled))
    heads = min(-(-blocks.heads // 4), _MOST_HEADS)

    def of(batch: int) -> Block:
        rows = blocks.rows_of(batch)
        drawn = {0, rows - 1, *_random.sample(range(rows), min(rows, _ROWS))}
        return Block([batch], sorted(_random.sample(range(blocks.heads), heads)), sorted(drawn))

    return [of(batch) for batch in _random.sample(filled, count)]


class Sample:
    """It holds copies, so the call's masks and lengths may change before its backward pass."""

    def __init__(self, blocks: Blocks, block: Block) -> None:
        self.block, self._row_shape, self._index = block, blocks.row_shape, blocks.index(block)
        self._arguments = blocks.for_attention(block)
        query = self._arguments["query"]
        self._dtype, self._device = precision_of(query.dtype, query.device), query.device

    def rows_of(self, result: Tensor, has_channels: bool = True) -> Tensor:
        whole = result.detach().to(self._device).view(*self._row_shape, *result.shape[-1:] * has_channels)
        return whole[self._index]

    def misses(self, got: Results, upstream: Upstream | None = None) -> dict[str, float]:
        """`got` and `upstream` hold the sampled rows. With `upstream`, there is the query's gradient."""
        yardstick = self._yardstick(self._arguments, upstream)
        if not yardstick.misses(got):
            return {}
        cleaned = self._arguments | {
            name: self._arguments[name].nan_to_num(0, 0, 0) for name in ("key", "value")
        }
        yardstick = yardstick.past_hidden_nan(lambda: self._yardstick(cleaned, upstream))
        worst_case = _worst_roundings(cleaned, yardstick.exact["lse"], upstream)
        besides = {name: each + yardstick.besides.get(name, 0) for name, each in worst_case.items()}
        return yardstick._replace(besides=besides).misses(got)

    def _yardstick(self, arguments: dict[str, Any], upstream: Upstream | None) -> Yardstick:
        if upstream is None:
            return Yardstick.of_block(arguments, self._dtype)
        with torch.enable_grad():
            leaves = {"query": arguments["query"].double().requires_grad_()}
            return Yardstick.of_block(arguments | leaves, self._dtype, leaves, upstream)


def _worst_roundings(arguments: dict[str, Any], lse: Tensor, upstream: Upstream | None) -> Results:
    """What rounding the scores and sums in float32 can do to each row at worst.

    The bound learns that from plain attention's error in the worst of many rows. In a few, it can be lucky.
    """
    query, key, value = (arguments[name].double() for name in ("query", "key", "value"))
    if not key.shape[2]:
        return {}
    longest_key, longest_value = (each.norm(dim=3).amax(2, keepdim=True) for each in (key, value))
    longest_value = longest_value / max(1 - arguments.get("dropout_p", 0), 1e-3)
    scale, wide = abs(arguments["scale"]), torch.promote_types(arguments["query"].dtype, torch.float32)
    logit = scale * query.norm(dim=3) * longest_key + lse.abs().nan_to_num(0, 0).clamp_max(_LARGEST_LOGIT)
    of_a_weight = torch.finfo(wide).eps * (1 + logit)
    found = {"lse": of_a_weight, "out": (of_a_weight * longest_value)[..., None] / value.shape[3] ** 0.5}
    if upstream is not None:
        of_a_score = upstream.out.double().norm(dim=3) * longest_value
        of_a_score = of_a_score if upstream.lse is None else of_a_score + upstream.lse.abs()
        found["dquery"] = (of_a_weight * of_a_score * scale * longest_key)[..., None] / key.shape[3] ** 0.5
    widths = {"out": value.shape[3], "dquery": key.shape[3]}
    return {name: x.expand(*lse.shape, widths[name]) if name in widths else x for name, x in found.items()}
