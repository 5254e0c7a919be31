"""Pretrained models give eager attention's results, under `patch()` and as "dispatch"."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from models.families import against_eager, generated

pytestmark = [pytest.mark.network, pytest.mark.parametrize("way", ["patch", "dispatch"])]


def loaded(kind, name, texts, padding_side="right"):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side=padding_side)
    return kind.from_pretrained(name, dtype=torch.float32), tokenizer(
        texts, return_tensors="pt", padding=True
    )


def test_smollm2_generates_from_left_padded_prompts(way):
    prompts = ["The capital of France is", "Once upon a time, in a village between two high mountains, there"]
    model, inputs = loaded(AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", prompts, "left")
    calls = against_eager(model, lambda: generated(model, inputs, 8), way, atol=1e-3)
    assert len(calls) == 8 * model.config.num_hidden_layers


@torch.no_grad()
def test_minilm_embeds_right_padded_sentences(way):
    sentences = ["A cat.", "Attention weighs every key against one query, and then averages the values."]
    model, inputs = loaded(AutoModel, "sentence-transformers/all-MiniLM-L6-v2", sentences)
    calls = against_eager(model, lambda: model(**inputs).last_hidden_state, way)
    assert len(calls) == model.config.num_hidden_layers


def test_t5_translates(way):
    tasks = [
        "translate English to German: Good morning.",
        "translate English to French: The house by the river is old.",
    ]
    model, inputs = loaded(AutoModelForSeq2SeqLM, "google-t5/t5-small", tasks)
    calls = against_eager(model, lambda: generated(model, inputs, 8), way, atol=1e-3)
    assert len(calls) == (1 + 2 * 8) * model.config.num_layers
