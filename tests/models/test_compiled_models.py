"""`attn_implementation="dispatch"` in a model that is compiled as one graph."""

import pytest
import torch
import transformers

import sdpa_dispatch as sd
from models.families import batch, generated, gradients, packed, small_model, using

TOLERANCES = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def compiled_against_eager(model, job, backend="eager", **options):
    """`job` takes the model, compiled or not. Returns the specs of the compiled one's calls."""
    with using(model, "eager"):
        expected = job(model)
    with using(model, "dispatch") as calls:
        got = job(torch.compile(model, fullgraph=True, backend=backend, **options))
    assert {call.backend.value for call in calls} == {"cpu"}
    torch.testing.assert_close(got, expected, **TOLERANCES)
    return [call.spec for call in calls]


def training(model, **inputs):
    def job(forward):
        logits = forward(**inputs).logits
        return logits.detach(), gradients(model, logits.logsumexp(-1).mean())

    return job


@pytest.mark.parametrize("use_cache", [False, True])
def test_causality_and_windows_stay_arguments(use_cache):
    model, ids = small_model("gemma2", use_cache=use_cache), batch(None)["input_ids"]
    specs = compiled_against_eager(model, lambda forward: forward(ids).logits)
    assert [(spec.mask, spec.is_causal, spec.window[0], spec.sequences) for spec in specs] == [
        (None, True, 5, None),
        (None, True, None, None),
    ]


def test_padding_is_one_row_of_mask_at_any_length():
    model = small_model("gemma2", use_cache=False)
    batches = batch("left"), batch("right", 15)

    def job(forward):
        return [forward(**inputs).logits[inputs["attention_mask"].bool()] for inputs in batches]

    specs = compiled_against_eager(model, job, dynamic=True)
    assert [(spec.mask.shape, spec.is_causal) for spec in specs[::2]] == [
        ((3, 1, 1, 19), True),
        ((3, 1, 1, 15), True),
    ]


@pytest.mark.parametrize("with_offsets", [False, True])
def test_packed_documents_train_with_no_mask(with_offsets):
    model = small_model("gemma2", use_cache=False).train()
    job = training(model, **packed([11, 1, 9, 5], with_offsets))
    specs = compiled_against_eager(model, job, "aot_eager")
    assert {(spec.mask, spec.sequences.number) for spec in specs} == {(None, 4)}


def test_one_graph_serves_any_documents():
    model, graphs = small_model("llama", use_cache=False, num_hidden_layers=1), []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    batches = [packed(lengths) for lengths in ([4, 8], [12], [1, 2, 9])]
    specs = compiled_against_eager(
        model, lambda forward: [forward(**each).logits for each in batches], counting
    )
    assert [spec.sequences and spec.sequences.number for spec in specs] == [2, None, 3]
    assert len(graphs) == 1


def test_packed_documents_with_dropout_get_a_mask():
    model = small_model("llama", use_cache=False, num_hidden_layers=1, attention_dropout=1e-9).train()
    inputs = packed([4, 8])
    compiled_against_eager(model, lambda forward: forward(**inputs).logits)


def test_offsets_that_miss_a_restart_of_the_positions_are_refused():
    model = small_model("llama", use_cache=False, num_hidden_layers=1)
    inputs = packed([4, 8], True) | {"position_ids": packed([4, 3, 5])["position_ids"]}
    with using(model, "dispatch"), pytest.raises(RuntimeError, match="restart inside a document"):
        torch.compile(model, fullgraph=True, backend="aot_eager")(**inputs)


def test_the_operator_for_documents_keeps_its_promises():
    query, key, value = (torch.randn(2, 7, heads, 8).transpose(1, 2).requires_grad_() for heads in (4, 2, 2))
    documents, sinks = torch.tensor([[0, 0, 0, 1, 1, 2, 2], [0] * 7]), torch.randn(4, requires_grad=True)
    arguments = query, key, value, sinks, documents, True, None, (2, 0), 5.0
    outcomes = torch.library.opcheck(torch.ops.sdpa_dispatch.attend_documents, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


def test_documents_follow_autocast():
    model, inputs = small_model("llama", use_cache=False, num_hidden_layers=1), packed([4, 8])
    with using(model, "dispatch") as calls, torch.autocast("cpu", torch.bfloat16):
        got = torch.compile(model, fullgraph=True, backend="eager")(**inputs).logits
        assert torch.equal(got, model(**inputs).logits)
    assert [call.spec.dtype for call in calls] == [torch.bfloat16] * 2


@pytest.mark.parametrize("padding", [None, "left"])
def test_a_decode_step_on_a_static_cache(padding):
    model, inputs = small_model("gemma2"), batch(padding)
    with using(model, "eager"):
        expected = generated(model, inputs, 3, cache_implementation="static")
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager" if padding else "eager")
    with using(model, "dispatch") as calls:
        got = generated(model, inputs, 3, cache_implementation="static")
    assert [call.backend.value for call in calls] == ["cpu"] * 6
    torch.testing.assert_close(got, expected, **TOLERANCES)


def test_a_decoder_whose_layers_do_not_say_that_they_are_causal():
    config = transformers.NllbMoeConfig(
        vocab_size=97, d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32, decoder_ffn_dim=32,
        encoder_attention_heads=2, decoder_attention_heads=2, init_std=0.2, use_cache=False,
    )  # fmt: skip
    model, ids = transformers.NllbMoeModel(config).eval(), batch(None)["input_ids"]
    specs = compiled_against_eager(
        model, lambda forward: forward(ids, decoder_input_ids=ids).last_hidden_state
    )
    assert [(spec.is_causal, spec.mask) for spec in specs] == [(False, None), (True, None), (False, None)]


def test_an_encoder_with_a_window_on_both_sides():
    config = transformers.ModernBertConfig(
        vocab_size=97, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2,
        local_attention=6, pad_token_id=0, initializer_range=0.2,
    )  # fmt: skip
    model, ids = transformers.ModernBertModel(config).eval(), batch(None)["input_ids"]
    specs = compiled_against_eager(model, lambda forward: forward(ids).last_hidden_state)
    assert [(spec.window, spec.mask) for spec in specs] == [((None, None), None), ((3, 3), None)]


def test_a_pattern_with_no_keyword_keeps_its_mask():
    chunked = {
        "attention_chunk_size": 6,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 32,
    }
    model, ids = small_model("llama4_text", use_cache=False, **chunked), batch(None)["input_ids"]
    specs = compiled_against_eager(model, lambda forward: forward(ids).logits)
    assert [spec.mask and spec.mask.shape for spec in specs] == [(3, 1, 19, 19), None]


def test_an_exported_model_can_be_saved(tmp_path):
    model, ids = small_model("llama", use_cache=False, num_hidden_layers=1).model, batch(None)["input_ids"]
    with using(model, "eager"):
        expected = model(ids).last_hidden_state
    sd.register_transformers()
    model.set_attn_implementation("dispatch")
    torch.export.save(torch.export.export(model, (ids,)), tmp_path / "model.pt2")
    got = torch.export.load(tmp_path / "model.pt2").module()(ids).last_hidden_state
    torch.testing.assert_close(got, expected, **TOLERANCES)
