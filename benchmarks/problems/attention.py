"""One call of `scaled_dot_product_attention`, against all that torch offers for the same result."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as torch_attention

import sdpa_dispatch as sd

from ..contest import Contest, Problem, pinned
from .checking import Checker
from .definition import Definition
from .flex import flex_functions
from .masks import Mask, uneven_lengths

OPERANDS = ("query", "key", "value")
_MOST_MATH_SCORES = {"cpu": 2**23, "cuda": 2**28}  # beyond this, pinning math only makes the run long
_SMALL_LENGTH = 80


@dataclass(frozen=True)
class Attention(Problem):
    sizes: tuple[int, int, int, int, int]  # B, H, L, S, E
    dtype: torch.dtype = torch.float32
    kv_heads: int = 0
    value_dim: int = 0
    is_latent: bool = False  # the values are the keys' first channels
    train: bool = False
    five_d: bool = False
    mask: Mask | None = None
    bias: str = ""  # its dimensions, such as "HLS" or "111S". It is learned in training.
    keywords: dict = field(default_factory=dict)  # those that take a tensor are given as True
    is_shuffled: bool = False  # `seqused_k` is in no order, so that neighbours differ
    rivals: tuple[str, ...] = ("torch", "pinned", "flex")
    flex_backend: str = "inductor"

    def __str__(self):
        return shown(self.sizes, self.dtype) + f", {self.kv_heads} KV" * bool(self.kv_heads)

    def shrunk(self):
        batches, heads, rows, keys, dim = self.sizes
        small_keys = min(keys, _SMALL_LENGTH)

        def scaled(tokens):
            return tokens and max(tokens * small_keys // keys, 1)

        keywords = dict(self.keywords)
        if "window_size" in keywords:
            keywords["window_size"] = tuple(map(scaled, keywords["window_size"]))
        return replace(
            self,
            sizes=(min(batches, 2), min(heads, 2), scaled(rows), small_keys, dim),
            dtype=interpretable(self.dtype),
            kv_heads=min(self.kv_heads, 1),
            mask=self.mask and self.mask._replace(span=scaled(self.mask.span)),
            keywords=keywords,
            flex_backend="eager",
        )

    def arguments(self, device):
        """The call, and its definition."""
        batches, heads, rows, keys, dim = self.sizes
        front, kv_heads = (batches, 1) if self.five_d else (batches,), self.kv_heads or heads

        def normal(*shape):
            return torch.randn(shape, device=device, dtype=self.dtype, requires_grad=self.train)

        found = {
            "query": normal(*front, heads, rows, dim),
            "key": normal(*front, kv_heads, keys, dim),
            "value": normal(*front, kv_heads, keys, self.value_dim or dim),
            **({"enable_gqa": True} if self.kv_heads else {}),
        }
        if self.is_latent:
            found["value"] = found["key"][..., : self.value_dim]
        lengths = torch.tensor(uneven_lengths(batches, keys), dtype=torch.int32)
        tensors = {
            "seqused_k": lengths[torch.randperm(batches)] if self.is_shuffled else lengths,
            "alibi_slopes": 2 ** (-8 * torch.arange(1, heads + 1) / heads),
            "sinks": torch.linspace(2, 8, heads),
        }
        found |= {
            name: tensors[name].to(device) if name in tensors else x for name, x in self.keywords.items()
        }
        if self.bias:
            found["attn_mask"] = normal(*({"H": heads, "L": rows, "S": keys, "1": 1}[x] for x in self.bias))
        pattern = self.mask and self.mask.function(batches, keys, device)
        definition = Definition(found, pattern)
        if self.mask:
            live = pattern(*definition.indices())
            lowest = torch.finfo(self.dtype).min
            found["attn_mask"] = _additive(live, self.dtype, lowest) if self.mask.as_lowest else live
        return found, definition

    def contest(self, device):
        arguments, definition = self.arguments(device)
        checker = Checker(definition, arguments)
        contenders = {"ours": checker.contender(sd.scaled_dot_product_attention, arguments)}
        attend = None
        if "torch" in self.rivals:
            attend, own_arguments = self._in_torch(arguments, definition)
            contenders["torch"] = checker.contender(attend, own_arguments)
        scores = math.prod(self.sizes[:4])
        if "pinned" in self.rivals:
            torchs = contenders["torch"] if attend is torch_attention else None
            with_math = scores <= _MOST_MATH_SCORES.get(torch.device(device).type, 0)
            contenders |= pinned(contenders["ours"], torchs, with_math)
        operands = {name: arguments[name] for name in OPERANDS}
        if "aten" in self.rivals:
            contenders["torch:aten"] = checker.contender(self._aten, operands)
        if "flex" in self.rivals and "dropout_p" not in self.keywords:
            learned = {"attn_mask": definition.bias} if self.bias else {}  # which its closure holds
            for name, flex in flex_functions(definition, self.flex_backend).items():
                contenders[name] = checker.contender(_of_operands(flex), operands | learned)
        facts = {"flops": self.flops(definition), "keys": self.sizes[3]}
        if not self.train:
            facts["output_bytes"] = (
                math.prod(self.sizes[:3]) * arguments["value"].shape[-1] * self.dtype.itemsize
            )
        return Contest(contenders, checker.tolerance, facts)

    def flops(self, definition):
        dims = self.sizes[4] + (self.value_dim or self.sizes[4])
        return 2 * math.prod(self.sizes[:4]) * definition.live_share() * dims * (3.5 if self.train else 1)

    def _in_torch(self, arguments, definition):
        """torch's function where it can give the result, or else eager code. A mask is built beforehand."""
        extras = self.keywords.keys() - {"is_causal", "dropout_p", "scale"}
        if not extras:
            return torch_attention, arguments
        plain = {name: arguments[name] for name in (*OPERANDS, "enable_gqa", "scale") if name in arguments}
        if extras == {"align"}:
            return torch_attention, plain | {"attn_mask": causal_lower_right(*self.sizes[2:4])}
        mask = definition.mask_tensor()
        if extras & {"softcap", "sinks", "return_lse"}:
            return definition.eager, plain | {"attn_mask": _additive(mask, self.dtype, -math.inf)}
        return torch_attention, plain | {"attn_mask": mask}

    def _aten(self, query, key, value):
        """torch's private operators do return the log-sum-exp."""
        name = "_scaled_dot_product_flash_attention" + ("_for_cpu" if query.is_cpu else "")
        return getattr(torch, name)(query, key, value, 0.0, self.keywords.get("is_causal", False))[:2]


@dataclass(frozen=True)
class AroundCall(Problem):
    """A problem that is built on one call's sizes."""

    call: Attention

    def __str__(self):
        return str(self.call)

    def shrunk(self):
        return replace(self, call=self.call.shrunk())


def shown(sizes, dtype=torch.float32):
    return f"({','.join(map(str, sizes))})" + f" {str(dtype).removeprefix('torch.')}" * (
        dtype != torch.float32
    )


def interpretable(dtype):
    """Triton's interpreter computes bfloat16 wrongly."""
    return torch.float16 if dtype is torch.bfloat16 else dtype


def _additive(mask, dtype, hidden):
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, hidden)


def _of_operands(function):
    return lambda query, key, value, **_: function(query, key, value)
