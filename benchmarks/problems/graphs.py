"""A decode step that is captured once, and replayed as its cache fills."""

from dataclasses import dataclass
from functools import cache, partial

import torch

import sdpa_dispatch as sd

from ..contest import Contender, Contest
from .attention import AroundCall, torch_attention
from .checking import Checker


@dataclass(frozen=True)
class Replayed(AroundCall):
    """The call has `seqused_k`. torch makes its mask from that inside the graph, as a server would."""

    def contest(self, device):
        arguments, definition = self.call.arguments(device)
        checker, used = Checker(definition, arguments), arguments["seqused_k"]
        positions = torch.arange(self.call.sizes[3], device=device)

        def masked(seqused_k, **plain):
            return torch_attention(**plain, attn_mask=positions < seqused_k[:, None, None, None])

        def contender(attend):
            @cache
            def replay():
                # With other lengths, so that a graph which keeps them fails its check.
                lengths = torch.ones_like(used)
                found = _captured(partial(attend, **arguments | {"seqused_k": lengths}), device)
                lengths.copy_(used)
                return found

            return Contender(lambda: replay()(), lambda: checker.error(lambda **_: replay()(), arguments))

        contenders = {
            "ours": contender(sd.scaled_dot_product_attention),
            "torch": contender(masked),
            "uncaptured": checker.contender(sd.scaled_dot_product_attention, arguments),
        }
        size = 2 * int(used.sum()) * arguments["key"][0, :, 0].nbytes
        return Contest(contenders, checker.tolerance, {"cache_bytes": size})


def _captured(function, device):
    if device == "cpu":  # a rehearsal
        return function
    function()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function()

    def replay(inputs=function):  # The graph holds only their addresses.
        graph.replay()
        return out

    return replay
