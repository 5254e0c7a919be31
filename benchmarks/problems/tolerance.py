"""The gate that every contender passes before it is timed.

It is coarser than the library's own bound, because torch's kernels have to pass it too.
"""

import math

import torch

# Of the largest error, as a share of the largest value: about four roundings in half precision.
TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 3e-5, torch.float64: 1e-12}


def relative_error(got, expected):
    """The worst over all the tensors; infinite for NaN."""
    errors = [
        (one.to(other.device).double() - other).abs().max() / other.abs().max().clamp_min(1e-3)
        for one, other in zip(got, expected, strict=True)
        if other.numel()
    ]
    return max((float(error.nan_to_num(math.inf, math.inf)) for error in errors), default=0.0)
