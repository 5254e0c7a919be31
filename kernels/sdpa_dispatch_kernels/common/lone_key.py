"""Rows in which a single key has all the probability that the sink does not take.

dS = P * (dP - delta), and in such a row dP and delta nearly cancel. Delta comes from the rounded output, so if
a sink or dropout has scaled the key's value, the difference is mostly rounding error. For these rows the
difference is computed in closed form, and the kernels multiply dP by 0.
"""

import triton
import triton.language as tl

from .scores import LOG2_E

# About the resolution of the hardware's exp2 and log2, and a thousandth of half precision's rounding.
NEGLIGIBLE_PROB = tl.constexpr(2.0**-20)


@triton.jit
def cancel_lone_key(
    delta: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor, sink: tl.tensor, IS_HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The delta to subtract, and the factor on dP: 0 in a row with a lone key, otherwise 1."""
    sink_over_key = tl.exp2((sink - row_max) * LOG2_E)
    other_keys = tl.abs(log_sum - tl.log2(1.0 + sink_over_key))
    is_lone = (sink < row_max) & (other_keys <= NEGLIGIBLE_PROB * IS_HALF)
    return tl.where(is_lone, -delta * sink_over_key, delta), tl.where(is_lone, 0.0, 1.0)
