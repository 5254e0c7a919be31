"""Splits a batch with `seqused_k` into requests that hold only their used keys."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from sdpa_dispatch_kernels.request import Request


class Part(NamedTuple):
    """Neighbouring batches that use the same number of keys."""

    batches: slice
    keys: slice

    def keys_of(self, tensor: Tensor) -> Tensor:
        return tensor[self.batches, :, self.keys]

    def scores_of(self, tensor: Tensor) -> Tensor:
        return self.batches_of(tensor)[..., self.keys]

    def batches_of(self, tensor: Tensor) -> Tensor:
        return tensor if len(tensor) == 1 else tensor[self.batches]

    def request(self, whole: Request) -> Request:
        slopes = whole.alibi_slopes
        return whole._replace(
            query=whole.query[self.batches],
            key=self.keys_of(whole.key),
            value=self.keys_of(whole.value),
            mask=None if whole.mask is None else self.scores_of(whole.mask),
            seqused_k=None,
            alibi_slopes=slopes if slopes is None or slopes.ndim == 1 else self.batches_of(slopes),
        )


def parts(request: Request) -> Iterator[Part]:
    """Batches that use no key are in none."""
    assert request.seqused_k is not None
    start = 0
    for used, equals in groupby(request.seqused_k.clamp(0, request.key.shape[2]).tolist()):
        stop = start + len(list(equals))
        if used:
            yield Part(slice(start, stop), slice(0, used))
        start = stop
