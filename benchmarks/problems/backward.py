"""The backward pass by itself."""

from dataclasses import dataclass
from functools import cache, partial

import torch

import sdpa_dispatch as sd

from ..contest import Contender, Contest, pinned
from .attention import OPERANDS, AroundCall, torch_attention
from .checking import Checker

SHARE_OF_TRAINING = 2.5 / 3.5  # of its operations


@dataclass(frozen=True)
class Backward(AroundCall):
    """Of a call that trains, and that torch's function takes as it is."""

    def contest(self, device):
        arguments, definition = self.call.arguments(device)
        checker = Checker(definition, arguments)
        attends = {"ours": sd.scaled_dot_product_attention, "torch": torch_attention}
        # Each keeps a graph of its own, so none can be a copy of another.
        defaults = {name: backward_of(attend, arguments, checker) for name, attend in attends.items()}
        contenders = defaults | {
            name: backward_of(attends[name.partition(":")[0]], arguments, checker)._replace(context=x.context)
            for name, x in pinned(*defaults.values(), with_math=False).items()
        }
        return Contest(
            contenders, checker.tolerance, {"flops": self.call.flops(definition) * SHARE_OF_TRAINING}
        )


def backward_of(attend, arguments, checker):
    """Forward runs once, with the first call, and so inside the contender's context."""
    leaves = [arguments[name] for name in OPERANDS]
    out, upstream = cache(partial(attend, **arguments)), torch.randn_like(arguments["query"])
    return Contender(
        lambda: torch.autograd.grad(out(), leaves, upstream, retain_graph=True),
        partial(checker.error, attend, arguments),
    )
