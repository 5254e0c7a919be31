"""Whole transformers models, on "dispatch" and "sdpa", checked against "eager"."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch

import sdpa_dispatch as sd

from ..contest import Contender, Contest, Problem, UnavailableError, summary
from .attention import interpretable, shown
from .masks import uneven_lengths
from .tolerance import relative_error

# Against the eager model in float32. Every layer rounds, so these are wider than those of one call.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_MOST_EAGER_TOKENS = 512  # beyond this, timing eager only makes the run long


@dataclass(frozen=True)
class Model(Problem):
    """A model of text. Its weights are random, unless it has a checkpoint."""

    family: str
    config: dict  # beside a checkpoint, of the model that stands in for it in a rehearsal
    task: str  # "prefill", "generate" or "train"
    batches: int
    tokens: int
    new_tokens: int = 0
    is_padded: bool = False  # on the left, or for an encoder on the right
    dtype: torch.dtype = torch.float32
    document: int = 0  # in training, the length of the documents that each row packs
    checkpoint: str = ""
    is_shuffled: bool = False  # the padded lengths are in no order, so that neighbours differ

    def __str__(self):
        return f"{self.batches} x {self.tokens} tokens" + f", then {self.new_tokens}" * bool(self.new_tokens)

    def shrunk(self):
        small = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 128}
        small |= {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 8}
        config = {name: small.get(name, size) for name, size in self.config.items()}
        sizes = {"batches": min(self.batches, 2), "tokens": 24, "new_tokens": min(self.new_tokens, 2)}
        sizes["document"] = min(self.document, 8)
        return replace(self, config=config, dtype=interpretable(self.dtype), checkpoint="", **sizes)

    def contest(self, device):
        model = built(self._kind, self.family, self.config, self.checkpoint, device)
        length = self.tokens + self.new_tokens
        ids = torch.randint(model.config.vocab_size, (self.batches, length), device=device)
        padding = torch.zeros(self.batches, 1, device=device)
        if self.is_padded:
            padding += (
                self.tokens - torch.tensor(uneven_lengths(self.batches, self.tokens), device=device)[:, None]
            )
        padding = padding[torch.randperm(self.batches)] if self.is_shuffled else padding
        mask = (torch.arange(length, device=device) >= padding).long()
        mask = mask.flip(1) if self._is_encoder else mask
        run = partial(self._run, model.train(self.task == "train"), ids, mask)
        return _contest(model, run, self.dtype, with_eager=self.tokens <= _MOST_EAGER_TOKENS)

    @property
    def _is_encoder(self):
        return self.family == "bert"

    @property
    def _kind(self):
        if not self._is_encoder:
            return "AutoModelForCausalLM"
        return "AutoModelForSequenceClassification" if self.task == "train" else "AutoModel"

    def _run(self, model, ids, mask):
        if self.task == "train":
            layout = {"attention_mask": mask}
            if self.document:
                layout = {"position_ids": (mask.cumsum(1) - 1) % self.document}
            labels = ids[:, 0] % model.config.num_labels if self._is_encoder else ids
            loss = model(ids, **layout, labels=labels, use_cache=False).loss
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


# For each family, the config and the input of the model that stands in for a checkpoint in a rehearsal.
_SMALL_ENCODERS = {
    "dinov2": ({"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2}, (1, 3, 56, 56)),
    "whisper": (
        {"encoder_layers": 1, "decoder_layers": 0, "d_model": 48, "max_source_positions": 24},
        (1, 80, 48),
    ),
}


@dataclass(frozen=True)
class Encoder(Problem):
    """A pretrained encoder of images or sound, on noise."""

    family: str
    checkpoint: str
    shape: tuple[int, ...]  # of its input
    config: dict = field(default_factory=dict)  # in place of a checkpoint

    def __str__(self):
        return f"input {shown(self.shape)}"

    def shrunk(self):
        config, shape = _SMALL_ENCODERS[self.family]
        return replace(self, checkpoint="", shape=shape, config=config)

    def contest(self, device):
        model = built("AutoModel", self.family, self.config, self.checkpoint, device).eval()
        encoder = model.encoder if model.config.is_encoder_decoder else model
        signal = torch.randn(self.shape, device=device)

        @torch.no_grad()
        def run():
            return [encoder(signal).last_hidden_state]

        return _contest(model, run, torch.float32, with_eager=False)


def built(kind, family, config, checkpoint, device):
    """In float32, with eager attention. `kind` names one of transformers' auto classes."""
    keywords = {"attn_implementation": "eager", "dtype": torch.float32}
    if checkpoint:
        try:
            return getattr(imported_transformers(), kind).from_pretrained(checkpoint, **keywords).to(device)
        except (ImportError, OSError) as problem:
            raise UnavailableError(f"cannot load {checkpoint}: {summary(problem)}") from problem
    with torch.device(device):
        config = imported_transformers().AutoConfig.for_model(family, **config)
        return getattr(imported_transformers(), kind).from_config(config, **keywords)


def imported_transformers():
    import transformers  # which the other rows do without

    transformers.logging.disable_progress_bar()
    sd.register_transformers()
    return transformers


@contextmanager
def attending(model, implementation):
    model.set_attn_implementation(implementation)
    yield


def _contest(model, run, dtype, with_eager):
    """All contenders run the one model, so that none has its weights in a luckier place."""
    expected = run()
    # Not `to`, which would also round the rotary frequencies.
    model.load_state_dict({name: x.to(dtype) for name, x in model.state_dict().items()}, assign=True)

    implementations = {"ours": "dispatch", "torch": "sdpa"} | ({"torch:eager": "eager"} if with_eager else {})
    contenders = {
        name: Contender(
            run, lambda: relative_error(run(), expected), partial(attending, model, implementation)
        )
        for name, implementation in implementations.items()
    }
    return Contest(contenders, TOLERANCE[dtype], {})
