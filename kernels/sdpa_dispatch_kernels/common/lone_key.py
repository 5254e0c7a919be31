"""Rows in which one key has all the weight that a sink leaves.

A score's gradient is `weight * (weight_grad - delta)`, and in such a row those two nearly cancel. Delta comes from
the rounded output. Where a sink or dropout has scaled the key's value first, the difference would be mostly that
rounding. So it is worked out for the row instead, and the kernels leave `weight_grad` out.
"""

import triton
import triton.language as tl

from .scores import LOG2_E

# What the hardware's exp2 and log2 can resolve, and a thousandth of half precision's rounding.
UNSEEN_WEIGHT = tl.constexpr(2.0**-20)


@triton.jit
def cancel_lone_key(
    delta: tl.tensor, top: tl.tensor, log_total: tl.tensor, sink: tl.tensor, IS_HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What to subtract in place of `delta`, and the factor on `weight_grad`: 0 in such a row, and otherwise 1."""
    sink_over_key = tl.exp2((sink - top) * LOG2_E)
    of_other_keys = tl.abs(log_total - tl.log2(1.0 + sink_over_key))
    is_lone = (sink < top) & (of_other_keys <= UNSEEN_WEIGHT * IS_HALF)
    return tl.where(is_lone, -delta * sink_over_key, delta), tl.where(is_lone, 0.0, 1.0)
