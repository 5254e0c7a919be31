"""One step of generation over a contiguous, paged or quantised cache."""

from dataclasses import dataclass, replace

import torch

import sdpa_dispatch as sd

from ..contest import Contender, Contest
from .attention import AroundCall, torch_attention
from .checking import Checker
from .definition import Definition


@dataclass(frozen=True)
class Decode(AroundCall):
    page_size: int = 0
    kind: str = ""  # of quantisation

    def shrunk(self):
        return replace(super().shrunk(), page_size=min(self.page_size, 16))

    def contest(self, device):
        if self.kind or self.page_size:
            arguments, definition = self.call.arguments(device)
            return (self._quantised if self.kind else self._paged)(arguments, Checker(definition, arguments))
        contenders, tolerance, facts = self.call.contest(device)
        batches, heads, _, keys, dim = self.call.sizes
        size = (
            (2 - self.call.is_latent)
            * batches
            * (self.call.kv_heads or heads)
            * keys
            * dim
            * self.call.dtype.itemsize
        )
        return Contest(contenders | _copy(size, device), tolerance, facts | {"cache_bytes": size})

    def _paged(self, arguments, checker):
        query, key, value = arguments["query"], arguments["key"], arguments["value"]
        batches, _, keys, _ = key.shape
        order = torch.randperm(batches * keys // self.page_size, device=key.device)
        key_pool, value_pool = (
            x.transpose(1, 2).reshape(len(order), self.page_size, -1, x.shape[3])[order.argsort()]
            for x in (key, value)
        )
        value_pool = key_pool[..., : value.shape[3]] if self.call.is_latent else value_pool
        offsets = torch.arange(batches + 1, dtype=torch.int32, device=key.device)
        table, used = order.view(batches, -1).int(), offsets.new_full((batches,), keys)

        def paged(query, key, value):
            keywords = {"seqused_k": used, "block_table": table, "enable_gqa": True}
            return sd.varlen_attn(query[:, :, 0], key, value, offsets, None, 1, keys, **keywords)[:, :, None]

        def gathered(query, key, value):
            cache = (x.index_select(0, order).view(batches, keys, *x.shape[2:]) for x in (key, value))
            return torch_attention(query, *(x.transpose(1, 2) for x in cache), enable_gqa=True)

        pools = {"query": query, "key": key_pool, "value": value_pool}
        contenders = {
            "ours": checker.contender(paged, pools),
            **({"torch": checker.contender(gathered, pools)} if "torch" in self.call.rivals else {}),
            "contiguous": checker.contender(sd.scaled_dot_product_attention, arguments),
        }
        size = key.nbytes + value.nbytes * (not self.call.is_latent)
        return Contest(contenders | _copy(size, key.device), checker.tolerance, {"cache_bytes": size})

    def _quantised(self, arguments, unquantised):
        codes = {name: sd.quantize(arguments[name], self.kind) for name in ("key", "value")}
        decoded = arguments | {name: each.dequantize() for name, each in codes.items()}
        checker = Checker(Definition(decoded), decoded)

        def dequantised(query, key, value, **keywords):
            return torch_attention(query, key.dequantize(), value.dequantize(), **keywords)

        contenders = {
            "ours": checker.contender(sd.scaled_dot_product_attention, arguments | codes),
            "torch": checker.contender(dequantised, arguments | codes),
            "unquantised": unquantised.contender(sd.scaled_dot_product_attention, arguments),
        }
        (got,), (exact,) = checker.expected, unquantised.expected
        facts = {
            "cache_bytes": sum(each.nbytes for each in codes.values()),
            "dequantised_bytes": decoded["key"].nbytes + decoded["value"].nbytes,
            "quantisation_error": float((got - exact).norm() / exact.norm()),
        }
        return Contest(contenders | _copy(facts["cache_bytes"], got.device), checker.tolerance, facts)


def _copy(size, device):
    """Reads and writes as many bytes in all as the cache holds."""
    source = torch.randn(size // 8, device=device)
    target = torch.empty_like(source)
    return {
        "copy": Contender(lambda: target.copy_(source), lambda: float(target.copy_(source).ne(source).any()))
    }
