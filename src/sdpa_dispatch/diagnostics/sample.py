"""Some rows of a call, held against float64 at a fraction of the call's cost."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Options

from . import reference
from .accuracy import Results
from .blocks import Block, Blocks
from .yardstick import Upstream, Yardstick, gradients_of, precision_of

_ROWS = 14  # besides the first and the last
_MOST_HEADS, _MOST_SEQUENCES = 8, 4
# Checking a head costs about as much as attending to each of its keys from so many rows.
_ROWS_FOR_A_HEAD = 1024
_SCORES_FOR_A_SEQUENCE = 2**23  # and this many scores repay the operations for one more sequence
_LARGEST_LOGIT = 2.0**14  # beyond it a row is masked by very low entries

_random = random.Random(0)  # not the program's own


def sampled_blocks(blocks: Blocks, options: Options) -> list[Block]:
    """Each call draws others. The first and the last row are always in, since kernels fail at edges."""
    window = math.inf if options.left is None or options.right is None else options.left + 1 + options.right
    rows_for_a_key = {x: min(rows, window) for x in range(blocks.batches) if (rows := blocks.rows_of(x))}
    scores = blocks.heads * sum(rows * blocks.keys_of(batch) for batch, rows in rows_for_a_key.items())
    count = min(max(int(scores // _SCORES_FOR_A_SEQUENCE), 1), _MOST_SEQUENCES, len(rows_for_a_key))

    def of(batch: int) -> Block:
        share = min(rows_for_a_key[batch] / _ROWS_FOR_A_HEAD, 1) / 4
        heads = _random.sample(range(blocks.heads), min(math.ceil(blocks.heads * share), _MOST_HEADS))
        length = blocks.rows_of(batch)
        rows = {0, length - 1, *_random.sample(range(length), min(length, _ROWS))}
        return Block([batch], sorted(heads), sorted(rows))

    return [of(batch) for batch in _random.sample(list(rows_for_a_key), count)]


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
        """`got` and `upstream` hold the sampled rows. With `upstream`, `got` is the query's gradient."""
        if self._is_plainly_right(got, upstream):
            return {}
        arguments = self._arguments
        cleaned = arguments | {name: arguments[name].nan_to_num(0, 0, 0) for name in ("key", "value")}
        yardstick = self._yardstick(arguments, upstream).past_hidden_nan(
            lambda: self._yardstick(cleaned, upstream)
        )
        besides = {}
        for name, error in _worst_roundings(cleaned, yardstick.exact["lse"], upstream).items():
            exact = yardstick.exact[name]
            each = error if name == "lse" else (error[..., None] / exact.shape[3] ** 0.5).expand_as(exact)
            besides[name] = each + yardstick.besides.get(name, 0)
        return yardstick._replace(besides=besides).misses(got)

    def _is_plainly_right(self, got: Results, upstream: Upstream | None) -> bool:
        """Within the part of the bound that needs no second reference, as most calls are."""
        arguments, leaves = _with_leaves(self._arguments, upstream)
        with torch.set_grad_enabled(upstream is not None):
            out, lse = reference.attention(**arguments)
            exact = (
                {"out": out, "lse": lse} if upstream is None else gradients_of((out, lse), upstream, leaves)
            )
        worst, epsilon = _worst_roundings(self._arguments, lse, upstream), torch.finfo(self._dtype).eps

        def is_right(name: str) -> Tensor:
            own, expected = (each[..., None] if name == "lse" else each for each in (got[name], exact[name]))
            error = torch.where(own == expected, 0, own - expected).norm(dim=3)
            return (error <= worst[name] + epsilon * expected.norm(dim=3).nan_to_num(0, 0)).all()

        return bool(worst) and all(map(is_right, got))

    def _yardstick(self, arguments: dict[str, Any], upstream: Upstream | None) -> Yardstick:
        arguments, leaves = _with_leaves(arguments, upstream)
        with torch.set_grad_enabled(upstream is not None):
            return Yardstick.of_block(arguments, self._dtype, leaves, upstream)


def _with_leaves(arguments: dict[str, Any], upstream: Upstream | None) -> tuple[dict[str, Any], Results]:
    leaves = {} if upstream is None else {"query": arguments["query"].detach().double().requires_grad_()}
    return arguments | leaves, leaves


def _worst_roundings(arguments: dict[str, Any], lse: Tensor, upstream: Upstream | None) -> Results:
    """The length of the error that rounding the scores and sums in float32 can leave in each row.

    The bound learns that from plain attention's error in the worst of many rows. In a few, it can be lucky.
    """
    if not arguments["key"].shape[2]:
        return {}
    wide = torch.promote_types(arguments["query"].dtype, torch.float32)
    query, key, value = (arguments[name].to(wide).norm(dim=3).double() for name in ("query", "key", "value"))
    # A hidden key or value that is not finite must not excuse every error.
    key, value = (each.nan_to_num(0, 0) for each in (key, value))
    reach = abs(arguments["scale"]) * key.amax(2, keepdim=True)
    value = value.amax(2, keepdim=True) / max(1 - arguments.get("dropout_p", 0), 1e-3)
    logit = query * reach + lse.detach().abs().nan_to_num(0, 0).clamp_max(_LARGEST_LOGIT)
    of_a_weight = torch.finfo(wide).eps * (1 + logit)
    if upstream is None:
        return {"lse": of_a_weight, "out": of_a_weight * value}
    of_a_score = upstream.out.double().norm(dim=3) * value + (
        0 if upstream.lse is None else upstream.lse.abs()
    )
    return {"dquery": of_a_weight * of_a_score * reach}
