"""Keeps a key that is not finite out of the rows that do not see it.

torch's kernels add the mask to the scores, and NaN minus infinity is NaN. So they get zeros in such a key's
place, and the rows that do see it are made NaN afterwards.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from ..core.backend import Output, Runner
from ..core.readable import has_values
from ..core.shapes import in_query_layout
from .math import repeat_kv


def guard_masked_keys(run: Runner, call: Call, rows_that_see: Callable[[Tensor], Tensor]) -> Output:
    """`rows_that_see` maps a flag for each key, (B, H, S), to one for each row, (B, H, L)."""
    if call.key.is_meta:
        return run(call)
    # Looking at the output waits for the device, but a copy of the keys can outweigh a mask of all the scores.
    if has_values(call.key):
        out, lse = run(call)
        if not out.detach().sum().isnan():
            return out, lse
    key = call.key.nan_to_num(0.0, 0.0, 0.0)
    is_replaced = repeat_kv((key != call.key).any(3), call, -2)
    out, lse = run(call._replace(key=key))
    # As a factor, the NaN reaches the gradients too.
    factor = torch.where(rows_that_see(is_replaced), math.nan, out.new_ones(()))
    return in_query_layout(out * factor[..., None], call.query), lse
