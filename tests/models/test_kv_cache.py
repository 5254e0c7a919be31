"""`kv_cache` in whole models, against transformers' default cache under eager attention."""

import copy
import pickle

import pytest
import torch
import transformers

import sdpa_dispatch as sd
from benchmarks.problems.kv_cache import cache_argument
from models.families import VOCABULARY, batch, generated, small_model, using

CACHE = cache_argument(transformers.LlamaModel)
INT8 = {"key": "int8", "value": "int8"}
MIXED = {"key": "fp8_e4m3", "value": "uint4", "group_size": 8}
plain_and_quantized = pytest.mark.parametrize("kinds", [{}, INT8], ids=["plain", "int8"])
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 2,
}
UNUSUAL = {
    "gpt_oss": {},  # sinks
    "gemma3n_text": {  # its last layers read the keys of earlier ones
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 6,
        "activation_sparsity_pattern": [0.0] * 4,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 4,
    },
    "llama4_text": {"attention_chunk_size": 6, "moe_layers": [], "intermediate_size_mlp": 64},
    "deepseek_v3": LATENT,
    "diffllama": {"head_dim": 12},  # it rearranges V after the update
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": {  # each layer has a recurrent state too
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
}


def default_cache(config):
    if config.is_encoder_decoder:
        return transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
    return transformers.DynamicCache(config=config)


@pytest.fixture
def against_the_default(monkeypatch):
    """Runs `job(cache)` on ours, then on the default cache, and returns our calls.

    The default cache is given the first run's tokens, rounded. Its own could differ in the last bit, and so round
    the other way.
    """
    update = transformers.Cache.update

    def compare(model, job, kinds, way="dispatch"):
        appended = []

        def rounded(tokens, kind):
            return sd.quantize(tokens, kind, kinds.get("group_size")).dequantize() if kind else tokens

        def recording(cache, keys, values, *arguments, **keywords):
            appended.append((rounded(keys, kinds.get("key")), rounded(values, kinds.get("value"))))
            return update(cache, keys, values, *arguments, **keywords)

        def replaying(cache, keys, values, *arguments, **keywords):
            return update(cache, *appended.pop(0), *arguments, **keywords)

        monkeypatch.setattr(transformers.Cache, "update", recording)
        with using(model, way) as calls:
            got = job(sd.kv_cache(model.config, **kinds))
        assert appended
        monkeypatch.setattr(transformers.Cache, "update", replaying if kinds else update)
        with using(model, "eager"):
            expected = job(default_cache(model.config))
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
        return calls

    return compare


def generating(model, inputs, tokens=6, **options):
    return lambda cache: generated(model, inputs, tokens, **options, **{CACHE: cache})


def logits_of(model, chunks, cache):
    return torch.cat([model(chunk, **{CACHE: cache}).logits for chunk in chunks], 1)


@pytest.mark.parametrize("kinds", [{}, INT8, MIXED, {"value": "int4"}], ids=str)
@pytest.mark.parametrize(("family", "padding"), [("llama", None), ("gemma2", "left")])
def test_greedy_search(against_the_default, family, padding, kinds):
    model = small_model(family)
    calls = against_the_default(model, generating(model, batch(padding)), kinds)
    assert {(call.backend.value, "quantized" in call.spec.features) for call in calls} == {
        ("cpu", bool(kinds))
    }


@plain_and_quantized
def test_sampling_past_several_growths(against_the_default, kinds):
    model = small_model("gemma2", max_position_embeddings=256)

    def sample(cache):
        torch.manual_seed(0)
        options = {"do_sample": True, "top_k": 5, "min_new_tokens": 140, "max_new_tokens": 140}
        return model.generate(
            batch(None, 3)["input_ids"][:1], num_return_sequences=2, **options, **{CACHE: cache}
        )

    against_the_default(model, sample, kinds)


@pytest.mark.parametrize("kinds", [{}, MIXED], ids=["plain", "mixed"])
def test_beams(against_the_default, kinds):
    model = small_model("gemma2")
    against_the_default(model, generating(model, batch("left"), 8, num_beams=3), kinds)


@plain_and_quantized
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_rejected_drafts_leave_no_trace(family, kinds):
    model, prompt = small_model(family), {"input_ids": batch(None, 4)["input_ids"][:1]}
    # The same model but for its last layer, so that some drafts pass.
    assistant = small_model("llama") if family == "gemma2" else small_model(family, num_hidden_layers=1)
    assistant.load_state_dict(model.state_dict(), strict=False)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    plain, drafted = (sd.kv_cache(model.config, **kinds) for _ in range(2))
    with using(model, "dispatch") as calls:
        expected, _ = generating(model, prompt, 12)(plain)
        got, _ = generating(model, prompt, 12, assistant_model=assistant)(drafted)
    assert sum(call.spec.query.shape[2] for call in calls) > 2 * 2 * 15, "no draft was rejected"
    assert torch.equal(got, expected) and drafted.get_seq_length() == 15


@plain_and_quantized
def test_a_second_turn_after_inference_mode_and_on_copies(against_the_default, kinds):
    model, first = small_model("gemma2"), batch("left")

    def two_turns(cache):
        with torch.inference_mode():
            answer, _ = generating(model, first)(cache)
        ids = torch.cat([answer, batch(None, 9)["input_ids"]], 1)
        mask = torch.nn.functional.pad(first["attention_mask"], (0, 15), value=1)
        second = {"input_ids": ids, "attention_mask": mask}
        copies = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))
        return [generating(model, second, 3)(each) for each in (cache, *copies)]

    against_the_default(model, two_turns, kinds)


@plain_and_quantized
@pytest.mark.parametrize("family", UNUSUAL)
def test_other_families(against_the_default, family, kinds):
    model = small_model(family, **UNUSUAL[family])
    against_the_default(model, generating(model, batch("left"), 4, num_beams=2), kinds)


def test_layers_that_share_keys_get_the_codes_under_inference_mode():
    model = small_model("gemma3n_text", **UNUSUAL["gemma3n_text"])
    with using(model, "dispatch") as calls, torch.inference_mode():
        generating(model, batch(None), 2)(sd.kv_cache(model.config, **INT8))
    assert ["quantized" in call.spec.features for call in calls] == [True] * 8


@plain_and_quantized
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_and_a_deeper_decoder(against_the_default, family, kinds):
    sizes = {
        "t5": {"d_kv": 16, "d_ff": 32, "num_layers": 1, "num_decoder_layers": 2, "num_heads": 2},
        "bart": {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    }[family]
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCABULARY, d_model=64, decoder_start_token_id=1, **sizes
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    calls = against_the_default(model, generating(model, batch("right"), 4, num_beams=2), kinds)
    assert ["quantized" in call.spec.features for call in calls] == [False] + [bool(kinds)] * 16


def test_a_model_that_makes_its_cross_attention_cache_again(against_the_default):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 3}
    config = transformers.T5GemmaConfig(encoder=sizes, decoder=sizes, vocab_size=VOCABULARY)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    against_the_default(model, generating(model, batch(None), 5), {})


@pytest.mark.parametrize("kinds", [{}, MIXED], ids=["plain", "mixed"])
@pytest.mark.parametrize("way", ["eager", "sdpa", "patch"])
def test_other_implementations(against_the_default, way, kinds):
    model = small_model("ministral3")
    against_the_default(model, generating(model, batch("left"), 3), kinds, way)


def test_under_autocast():
    model, chunks = small_model("llama", num_hidden_layers=1), batch(None)["input_ids"].split([17, 1, 1], 1)
    with using(model, "dispatch"), torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected, plain, quantized = (
            logits_of(model, chunks, cache)
            for cache in (
                default_cache(model.config),
                sd.kv_cache(model.config),
                sd.kv_cache(model.config, **INT8),
            )
        )
    assert torch.equal(plain, expected)
    assert (quantized - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("trained", ["", "layers.0.self_attn.q_proj"], ids=["all", "keys without a gradient"])
def test_gradients_pass_through_a_plain_cache(against_the_default, trained):
    model = small_model("gemma2").requires_grad_(False)
    parameters = [each.requires_grad_() for name, each in model.named_parameters() if trained in name]
    *chunks, last = batch(None)["input_ids"].split([9, 1, 8, 1], 1)

    def gradients(cache):
        loss = logits_of(model, chunks, cache).logsumexp(-1).mean()
        with torch.no_grad():
            logits_of(model, [last], cache)
        return torch.autograd.grad(loss, parameters)

    against_the_default(model, gradients, {})


def test_a_compiled_model_reads_the_codes_in_few_graphs():
    model, graphs = small_model("gemma2", num_hidden_layers=1), []

    def keeping(graph, inputs):
        graphs.append(graph)
        return graph

    job = generating(model, batch(None, 7), 8)
    torch.compiler.reset()
    with using(model, "dispatch", records=False):
        expected = job(sd.kv_cache(model.config, **MIXED))
        model.forward = torch.compile(model.forward, backend=keeping, fullgraph=True)
        torch.testing.assert_close(job(sd.kv_cache(model.config, **MIXED)), expected, atol=1e-4, rtol=1e-4)
    assert len(graphs) <= 3 and all("'uint4'" in graph.code for graph in graphs)


@pytest.mark.network
def test_smollm2_says_the_same_unquantised_and_in_int8():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("One, two, three, four,", return_tensors="pt")
    expected, _ = generated(model, prompt, 4)
    with using(model, "dispatch"):
        for kinds in ({}, INT8):
            assert torch.equal(generating(model, prompt, 4)(sd.kv_cache(model.config, **kinds))[0], expected)
