"""What the processor can do at best on torch's threads, which dense and decode rows are measured against."""

from functools import partial

import torch

from .turns import duration

_SIDE = 2048  # of the matrices
_READ_BYTES = 256 * 2**20  # more than the caches hold
_TRIES = 8


def multiply_add_rate():
    """In FLOP/s of float32, with a multiply-add as two."""
    left, right, out = torch.randn(3, _SIDE, _SIDE)
    return 2 * _SIDE**3 / _least_seconds(partial(torch.mm, left, right, out=out))


def read_bandwidth():
    """From main memory, in bytes/s."""
    data = torch.ones(_READ_BYTES // 4)
    return data.nbytes / _least_seconds(data.sum)


def _least_seconds(function):
    return min(duration(function, "cpu")[0] for _ in range(_TRIES))
