"""Calls that say what they skip or add with a `BlockMask`, `key_indices` or a `score_mod`."""

from dataclasses import dataclass

import torch
from torch.nn.attention.flex_attention import create_block_mask

import sdpa_dispatch as sd

from ..contest import Contest
from .attention import AroundCall, torch_attention
from .checking import Checker
from .flex import flex_functions


@dataclass(frozen=True)
class Sparse(AroundCall):
    """We get the call's mask in another form, made beforehand. torch gets the mask tensor."""

    form: str  # "BlockMask", or "key_indices" for a mask with as many keys in every row

    def contest(self, device):
        arguments, definition = self.call.arguments(device)
        checker, (_, _, rows, keys, _) = Checker(definition, arguments), self.call.sizes
        if self.form == "BlockMask":
            own = {"attn_mask": create_block_mask(definition.is_live, None, None, rows, keys, device)}
        else:
            own = {
                "attn_mask": None,
                "key_indices": arguments["attn_mask"].nonzero()[:, 3].view(1, 1, rows, -1).int(),
            }
        contenders = {
            "ours": checker.contender(sd.scaled_dot_product_attention, arguments | own),
            "torch": checker.contender(torch_attention, arguments),
        }
        if "flex" in self.call.rivals:
            flex = flex_functions(definition, self.call.flex_backend)["torch:flex"]
            contenders["torch:flex"] = checker.contender(
                flex, {x: arguments[x] for x in ("query", "key", "value")}
            )
        return Contest(contenders, checker.tolerance, {})


@dataclass(frozen=True)
class RelativeBias(AroundCall):
    """A learned number for each head and distance."""

    def contest(self, device):
        arguments, definition = self.call.arguments(device)
        _, heads, rows, keys, _ = self.call.sizes
        table = arguments["table"] = torch.randn(heads, rows + keys, device=device, requires_grad=True)
        definition.score = lambda score, b, h, i, j: score + table[h, i - j + keys]

        def attend(query, key, value, table):
            return sd.scaled_dot_product_attention(query, key, value, score_mod=definition.score)

        checker = Checker(definition, arguments)
        return Contest({"ours": checker.contender(attend, arguments)}, checker.tolerance, {})
