"""Whole transformers models with random weights, on "dispatch", "sdpa" and "eager"."""

from dataclasses import dataclass, replace

import torch

import sdpa_dispatch as sd

from ..contest import Contender, Contest, Problem
from .attention import interpretable
from .masks import uneven_lengths
from .tolerance import relative_error

_IMPLEMENTATIONS = {"ours": "dispatch", "torch": "sdpa", "torch:eager": "eager"}
# Against the eager model in float32. Every layer rounds, so these are wider than those of one call.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@dataclass(frozen=True)
class Model(Problem):
    family: str
    config: dict
    task: str  # "prefill", "generate" or "train"
    batches: int
    tokens: int
    new_tokens: int = 0
    is_padded: bool = False  # on the left, or for an encoder on the right
    dtype: torch.dtype = torch.float32
    document: int = 0  # in training, the length of the documents that each row packs

    def __str__(self):
        return f"{self.batches} x {self.tokens} tokens" + f", then {self.new_tokens}" * bool(self.new_tokens)

    def shrunk(self):
        small = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 128}
        small |= {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 8}
        config = {name: small.get(name, size) for name, size in self.config.items()}
        sizes = {"batches": min(self.batches, 2), "tokens": 24, "new_tokens": min(self.new_tokens, 2)}
        sizes["document"] = min(self.document, 8)
        return replace(self, config=config, dtype=interpretable(self.dtype), **sizes)

    def contest(self, device):
        sd.register_transformers()
        exact = self._build("eager", device)
        weights = {name: weight.to(self.dtype) for name, weight in exact.state_dict().items()}
        length = self.tokens + self.new_tokens
        ids = torch.randint(self.config["vocab_size"], (self.batches, length), device=device)
        padding = torch.zeros(self.batches, 1, device=device)
        if self.is_padded:
            padding += (
                self.tokens - torch.tensor(uneven_lengths(self.batches, self.tokens), device=device)[:, None]
            )
        mask = (torch.arange(length, device=device) >= padding).long()
        mask = mask.flip(1) if self._is_encoder else mask
        expected = self._run(exact, ids, mask)

        def contender(implementation):
            # One set of weights for all, so that none has them in a luckier place.
            model = self._build(implementation, device)
            model.load_state_dict(weights, assign=True)
            return Contender(
                lambda: self._run(model, ids, mask),
                lambda: relative_error(self._run(model, ids, mask), expected),
            )

        contenders = {name: contender(implementation) for name, implementation in _IMPLEMENTATIONS.items()}
        return Contest(contenders, _TOLERANCE[self.dtype], {})

    @property
    def _is_encoder(self):
        return self.family == "bert"

    def _build(self, implementation, device):
        import transformers  # which the other rows do without

        config = transformers.AutoConfig.for_model(self.family, **self.config)
        kind = transformers.AutoModel if self._is_encoder else transformers.AutoModelForCausalLM
        with torch.device(device):
            return kind.from_config(config, attn_implementation=implementation).train(self.task == "train")

    def _run(self, model, ids, mask):
        if self.task == "train":
            layout = {"attention_mask": mask}
            if self.document:
                layout = {"position_ids": (mask.cumsum(1) - 1) % self.document}
            loss = model(ids, **layout, labels=ids, use_cache=False).loss
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            return [loss.detach(), *gradients]
        with torch.no_grad():
            if self._is_encoder:
                return [model(ids, attention_mask=mask).last_hidden_state[mask.bool()]]
            # Generation is fed given tokens, so that a near tie cannot send the contenders different ways.
            logits, cache, start = [], {}, 0
            for stop in range(self.tokens, ids.shape[1] + 1):
                out = model(ids[:, start:stop], attention_mask=mask[:, :stop], logits_to_keep=1, **cache)
                # The cache's name differs between releases of transformers.
                cache = {name: out[name] for name in ("cache", "past_key_values") if name in out}
                logits, start = [*logits, out.logits], stop
            return logits
