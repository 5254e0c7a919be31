"""Small random models of real families, each with what makes its attention special."""

import contextlib

import torch
import transformers

import sdpa_dispatch as sd
from support.conformance import warm_from_the_second_call

VOCABULARY = 97
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,  # not hidden size over heads
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "max_position_embeddings": 128,
    # The default is so small that every weight of a row is about the same, which hides mistakes.
    "initializer_range": 0.2,
}
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {
        "sliding_window": 6,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
    "ministral3": {
        "sliding_window": 6,
        # Every test runs past 8 positions, where the query's scale starts to grow.
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 8,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
}


def small_model(family, **changes):
    config = transformers.AutoConfig.for_model(family, **(_SHARED | FAMILIES.get(family, {}) | changes))
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def batch(padding, length=19):
    """Three sequences; with "left" or "right" padding, of three lengths."""
    ids = torch.randint(2, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(length) < torch.tensor([length, 12, 3] if padding else [length] * 3)[:, None]
    mask = mask.flip(1) if padding == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def packed(lengths, with_offsets=False):
    """Documents in one row, as transformers' collator marks them."""
    documents = batch(None, sum(lengths))["input_ids"][0].split(lengths)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)
    inputs = collate([{"input_ids": ids} for ids in documents])
    return {name: each for name, each in inputs.items() if name != "labels"}


@contextlib.contextmanager
def using(model, way, records=True):
    """ "eager", "dispatch", or "patch" for "sdpa" under `patch()`. Yields the record of our calls."""
    sd.register_transformers()
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation("sdpa" if way == "patch" else way)
    with (
        sd.patch() if way == "patch" else contextlib.nullcontext(),
        sd.record() if records else contextlib.nullcontext() as calls,
    ):
        yield calls


def against_eager(model, job, way="dispatch", backends=("cpu",), **tolerances):
    """Runs `job` both ways, compares, and returns the decisions.

    `record` closes the fast cache, so ours runs once more without it, as it does for users.
    """
    with using(model, "eager") as calls:
        expected = job()
    assert not calls
    with using(model, way) as calls:
        got = job()
    assert {call.backend.value for call in calls} == set(backends)
    with using(model, way, records=False), warm_from_the_second_call():
        warm = job()
    for each in (got, warm):
        torch.testing.assert_close(each, expected, **({"atol": 1e-4, "rtol": 1e-4} | tolerances))
    return calls


def generated(model, inputs, tokens=6, **options):
    out = model.generate(
        **inputs,
        max_new_tokens=tokens,
        min_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return out.sequences, out.logits


def gradients(model, loss):
    named = dict(model.named_parameters())
    return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))
