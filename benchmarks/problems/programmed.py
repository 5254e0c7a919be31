"""Calls that say what they skip or add with a `BlockMask`, `key_indices` or a function."""

from dataclasses import dataclass

import torch
from torch.nn.attention.flex_attention import create_block_mask

import sdpa_dispatch as sd

from ..contest import Contest
from .attention import OPERANDS, AroundCall, torch_attention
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


def soft_cap(score, b, h, i, j):
    return 20 * torch.tanh(score / 20)


def _relative_bias(table):
    keys = table.shape[1] // 2
    return lambda score, b, h, i, j: score + table[h, i - j + keys]


@dataclass(frozen=True)
class AgainstFlex(AroundCall):
    """The same function for us and for compiled FlexAttention, which stands as "torch".

    With a mask, we get the bare `mask_mod`, and FlexAttention a `BlockMask` that was built beforehand.
    """

    score_mod: str = ""  # "ALiBi", "soft cap" or "relative bias"

    def contest(self, device):
        arguments, definition = self.call.arguments(device)
        _, heads, rows, keys, _ = self.call.sizes
        slopes = 2 ** (-8 * torch.arange(1, heads + 1, device=device) / heads)
        definition.score_mod = {
            "ALiBi": lambda score, b, h, i, j: score - slopes[h] * (i - j).abs(),
            "soft cap": soft_cap,
            "relative bias": _relative_bias(torch.randn(heads, 2 * keys, device=device)),
        }.get(self.score_mod)
        operands = {name: arguments[name] for name in OPERANDS}
        checker, attend = Checker(definition, operands), sd.scaled_dot_product_attention
        functions = {"score_mod": definition.score_mod, "mask_mod": definition.is_live}
        contenders = {
            "ours": checker.contender(attend, operands | functions),
            "torch": checker.contender(
                flex_functions(definition, self.call.flex_backend)["torch:flex"], operands
            ),
        }
        if definition.is_live is not None:
            block_mask = create_block_mask(definition.is_live, None, None, rows, keys, device)
            contenders["ours:BlockMask"] = checker.contender(attend, operands | {"attn_mask": block_mask})
        return Contest(contenders, checker.tolerance, {"flops": self.call.flops(definition)})


@dataclass(frozen=True)
class RelativeBias(AroundCall):
    """A learned number for each head and distance, beside the same call without it."""

    def contest(self, device):
        arguments, definition = self.call.arguments(device)
        plain = Checker(definition, arguments).contender(sd.scaled_dot_product_attention, dict(arguments))
        _, heads, _, keys, _ = self.call.sizes
        arguments["table"] = torch.randn(heads, 2 * keys, device=device, requires_grad=True)
        definition.score_mod = _relative_bias(arguments["table"])

        def attend(query, key, value, table):
            return sd.scaled_dot_product_attention(query, key, value, score_mod=_relative_bias(table))

        checker = Checker(definition, arguments)
        return Contest({"ours": checker.contender(attend, arguments), "plain": plain}, checker.tolerance, {})
