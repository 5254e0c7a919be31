"""Makes contenders of functions that take `scaled_dot_product_attention`'s arguments.

The float64 reference covers a sample of batches and rows, and the checked gradients flow from those alone.
So a check costs little at any length, and still reads every key.
"""

from functools import partial

import torch

from sdpa_dispatch.diagnostics.accuracy import evaluate

from ..contest import Contender
from .definition import with_lse
from .tolerance import TOLERANCE, relative_error

_SAMPLED_ROWS = 96
_DROPOUT_TOLERANCE = 0.05  # half of what a forgotten 1 / (1 - p) shows at a rate of 0.1
_DROPOUT_SCORES = 2**20  # a smaller call is drawn several times, or noise alone would pass the tolerance


class Checker:
    def __init__(self, definition, arguments):
        query = arguments["query"]
        *_, rows, _ = query.shape
        sample = {*torch.randperm(rows)[:_SAMPLED_ROWS].tolist(), rows - 1}
        self._rows = torch.tensor(sorted(sample), device=query.device)
        self._batches = torch.tensor(sorted({0, len(query) // 2, len(query) - 1}), device=query.device)
        self.expected = _results(definition.exact(self._batches, self._rows), arguments)
        self._has_dropout = bool(arguments.get("dropout_p"))
        scores = query.shape[:-1].numel() * arguments["key"].shape[-2]
        self._draws = max(_DROPOUT_SCORES // scores, 1)
        self.tolerance = _DROPOUT_TOLERANCE if self._has_dropout else TOLERANCE[query.dtype]
        shape = (*query.shape[:-1], arguments["value"].shape[-1])
        self._upstream = query.new_empty(shape).normal_() if query.requires_grad else None

    def contender(self, attend, arguments):
        keywords = dict(arguments)
        call = partial(attend, *map(keywords.pop, ("query", "key", "value")), **keywords)
        leaves = [each for each in arguments.values() if torch.is_tensor(each) and each.requires_grad]
        run = (lambda: torch.autograd.grad(call(), leaves, self._upstream)) if leaves else call
        return Contender(run, partial(self.error, attend, arguments))

    def error(self, attend, arguments):
        def sampled(**arguments):
            out = attend(**arguments)
            out = with_lse(*out) if isinstance(out, tuple) else out
            # A value that is not finite, in any row, spoils the sample.
            return out[..., self._rows, :][self._batches] + 0 * out.detach().abs().max()

        if not self._has_dropout:
            return relative_error(_results(sampled, arguments), self.expected)
        draws = [_results(sampled, arguments) for _ in range(self._draws)]
        return _bias([torch.stack(each).mean(0) for each in zip(*draws, strict=True)], self.expected)


def _results(attend, arguments):
    return list(evaluate(attend, arguments).values())


def _bias(got, expected):
    """Each contender drops other weights, but on average a result with dropout is the one without."""
    errors = []
    for one, other in zip(got, expected, strict=True):
        one, other = one.double(), other.double()
        squares = other.square().sum(-1)
        # A row with few keys is large and noisy, so none may weigh more than the average one.
        weights = 1 / squares.clamp(min=squares[squares > 0].mean())
        errors.append(((one * other).sum(-1) * weights).sum() / (squares * weights).sum() - 1)
    return float(torch.stack(errors).abs().max())
