"""A decode step of a whole model: `kv_cache` on "dispatch" against the default cache on "sdpa"."""

import inspect
from dataclasses import dataclass, field, replace
from functools import partial

import torch

import sdpa_dispatch as sd

from ..contest import Contender, Contest, Problem
from .models import TOLERANCE, attending, built, imported_transformers
from .tolerance import relative_error

# The arguments of `kv_cache` that the docs compare.
CACHES = {
    "unquantised": {},
    **{kind: {"key": kind, "value": kind} for kind in ("int8", "uint8", "fp8_e4m3", "int4", "uint4")},
    "uint4 by 16": {"key": "uint4", "value": "uint4", "group_size": 16},
    "int8 and uint4": {"key": "int8", "value": "uint4"},
}
SMOLLM2_SHAPE = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class CachedStep(Problem):
    """Weights, keys and values are random. Each step is cropped off again, so that all have the same context."""

    cache: str  # in `CACHES`
    tokens: int
    config: dict = field(default_factory=SMOLLM2_SHAPE.copy)

    def __str__(self):
        return f"{self.config['num_hidden_layers']} layers, 1 token after {self.tokens}"

    def shrunk(self):
        small = {"num_hidden_layers": 1, "intermediate_size": 64, "vocab_size": 128}
        return replace(self, tokens=24, config=self.config | small)

    @torch.no_grad()
    def contest(self, device):
        model = built("AutoModelForCausalLM", "llama", self.config, "", device).eval()
        config, kinds = model.config, CACHES[self.cache]
        token = torch.randint(config.vocab_size, (1, 1), device=device)
        past = torch.randn(2, 1, config.num_key_value_heads, self.tokens, config.head_dim, device=device)
        argument = cache_argument(model)

        def filled(cache):
            for layer in range(config.num_hidden_layers):
                cache.update(*past, layer)
            return cache

        @torch.no_grad()
        def step(cache):
            logits = model(token, **{argument: cache}).logits
            cache.crop(-1)
            return [logits]

        def contender(cache, kinds, implementation):
            expected = step(filled(_rounding_cache(config, **kinds)))  # the model is still on "eager"
            run = partial(step, filled(cache))
            return Contender(
                run, lambda: relative_error(run(), expected), partial(attending, model, implementation)
            )

        ours, default = sd.kv_cache(config, **kinds), imported_transformers().DynamicCache(config=config)
        contenders = {"ours": contender(ours, kinds, "dispatch"), "torch": contender(default, {}, "sdpa")}
        step(ours)  # The first step makes room, which counts as held.
        held = {"held_bytes": ours.nbytes, "default_held_bytes": config.num_hidden_layers * past.nbytes}
        return Contest(contenders, TOLERANCE[torch.float32], held)


def cache_argument(model):
    """Its name differs between releases of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _rounding_cache(config, key=None, value=None, group_size=None):
    """The default cache, holding what the codes stand for."""

    def rounded(tokens, kind):
        return sd.quantize(tokens, kind, group_size).dequantize() if kind else tokens

    class RoundingCache(imported_transformers().DynamicCache):
        def update(self, keys, values, *arguments, **keywords):
            return super().update(rounded(keys, key), rounded(values, value), *arguments, **keywords)

    return RoundingCache(config=config)
