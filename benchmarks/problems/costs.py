"""Calls beside one of our own that has the same work, so that any other cost shows."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

import sdpa_dispatch as sd

from ..contest import Contender, Contest, Problem
from .attention import AroundCall, shown
from .tolerance import TOLERANCE, relative_error

_SAMPLED_ROWS = 512


@dataclass(frozen=True)
class Rescaled(AroundCall):
    """A call with a `scale` that makes most weights denormal, beside the same call without it."""

    def contest(self, device):
        contest = self.call.contest(device)
        keywords = {name: x for name, x in self.call.keywords.items() if name != "scale"}
        usual = replace(self.call, keywords=keywords, rivals=()).contest(device)
        return contest._replace(contenders=contest.contenders | {"default scale": usual.contenders["ours"]})


@dataclass(frozen=True)
class Threaded(AroundCall):
    """A call on all of torch's threads, beside the same call on one."""

    def contest(self, device):
        contest = self.call.contest(device)
        alone = contest.contenders["ours"]._replace(context=_one_thread)
        return contest._replace(contenders=contest.contenders | {"one thread": alone})


@dataclass(frozen=True)
class LongWindow(Problem):
    """One head of one long sequence, beside the same tokens as a batch of short ones. No mask would fit in memory."""

    tokens: int
    dim: int
    window: int  # the keys that a row sees, its own included
    short_tokens: int = 4096

    rivals = ()

    def __str__(self):
        return shown((1, 1, self.tokens, self.tokens, self.dim))

    def shrunk(self):
        return replace(self, tokens=128, short_tokens=64)

    def contest(self, device):
        operands = torch.randn(3, self.tokens, self.dim, device=device)
        contenders = {
            "ours": self._contender(operands, self.tokens),
            "as a batch": self._contender(operands, self.short_tokens),
        }
        facts = {"flops": 4 * self.tokens * self.window * self.dim, "output_bytes": operands[0].nbytes}
        return Contest(contenders, TOLERANCE[torch.float32], facts)

    def _contender(self, operands, length):
        query, key, value = operands.view(3, -1, 1, length, self.dim)

        def run():
            return sd.scaled_dot_product_attention(query, key, value, window_size=(self.window - 1, 0))

        def error():
            rows = torch.linspace(0, self.tokens - 1, _SAMPLED_ROWS, device=query.device).long()
            out = run().view(self.tokens, self.dim)
            # A value that is not finite, in any row, spoils the sample.
            return relative_error([out[rows] + 0 * out.abs().max()], [self._exact(operands, rows, length)])

        return Contender(run, error)

    def _exact(self, operands, rows, length):
        """Of these rows, with the tokens cut into sequences of `length`."""
        distances = torch.arange(self.window, device=rows.device)
        query = operands[0, rows, None].double()
        key, value = operands[1:, rows[:, None] - distances].double()
        is_before_start = distances > rows[:, None, None] % length
        scores = (query @ key.mT * self.dim**-0.5).masked_fill(is_before_start, -math.inf)
        return (scores.softmax(-1) @ value)[:, 0]


@contextmanager
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
