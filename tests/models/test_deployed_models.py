"""A model on "dispatch" in a CUDA graph, on several devices, and in another process."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import sdpa_dispatch as sd
from models.families import batch, packed, small_model, using
from sdpa_dispatch.integrations.keyword_mask import KeywordMask
from support.child import SEARCH_PATH
from support.conformance import operands
from support.programs import python

# What is captured, and what it is then replayed on.
BATCHES = {
    "padded": lambda: (batch(None), batch("left")),
    "padded, with a cache": lambda: ({**batch(None), "use_cache": True}, batch("right")),
    "packed": lambda: (packed([19]), packed([4, 15])),
}


class NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(func.tags)
        is_lookup = func is torch.ops.aten.index.Tensor and all(
            x is None or x.dtype != torch.bool for x in args[1]
        )
        assert is_lookup or not reads, f"{func} would wait for the device"
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", BATCHES)
@torch.no_grad()
def test_nothing_is_read_on_the_host_during_a_capture(monkeypatch, kind):
    model, (first, second) = small_model("llama", use_cache=False), BATCHES[kind]()
    inputs = first | second
    is_token = inputs.get("attention_mask", torch.ones(1, 19)).bool()
    expected = model(**inputs).logits
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with using(model, "dispatch") as calls, NoReads():
        got = model(**inputs).logits
    assert len(calls) == 2
    torch.testing.assert_close(got[is_token], expected[is_token], atol=1e-4, rtol=1e-4)


def test_native_takes_lengths_as_a_mask_during_a_capture(monkeypatch):
    arguments = {**operands(), "seqused_k": torch.tensor([23, 7]), "is_causal": True, "align": "bottom_right"}
    expected = sd.scaled_dot_product_attention(**arguments)
    monkeypatch.setattr("sdpa_dispatch.selection.lowerings.is_capturing", lambda device: True)
    monkeypatch.setattr("sdpa_dispatch.core.parts.split", mock.Mock(side_effect=AssertionError))
    with sd.sdpa_kernel("native"):
        torch.testing.assert_close(sd.scaled_dot_product_attention(**arguments), expected)


def captured(step):
    step()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    return graph, out


def on_gpu(inputs):
    return {name: each.cuda() if torch.is_tensor(each) else each for name, each in inputs.items()}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", BATCHES)
@torch.no_grad()
def test_a_captured_model_follows_its_inputs(kind):
    model, (inputs, others) = small_model("llama", use_cache=False).cuda(), map(on_gpu, BATCHES[kind]())
    with using(model, "dispatch"):
        graph, got = captured(lambda: model(**inputs).logits)
    for name, tensor in others.items():
        inputs[name].copy_(tensor)
    graph.replay()
    is_token = inputs.get("attention_mask", torch.ones(1, 19)).bool()
    with using(model, "eager"):
        torch.testing.assert_close(got[is_token], model(**inputs).logits[is_token], atol=2e-3, rtol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["efficient", "native"])
@torch.no_grad()
def test_a_captured_decode_step_follows_a_static_cache(backend):
    model, ids = small_model("llama").cuda(), batch(None)["input_ids"].cuda()
    expected, cache, token = (
        model(ids[:, :11]).logits,
        transformers.StaticCache(model.config, 32),
        ids[:, 8:9].clone(),
    )
    with using(model, "dispatch"), sd.sdpa_kernel(backend):
        model(ids[:, :8], past_key_values=cache)
        graph, got = captured(lambda: model(token, past_key_values=cache).logits)
    for place in (9, 10):
        token.copy_(ids[:, place : place + 1])
        graph.replay()
        torch.testing.assert_close(got[:, 0], expected[:, place], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_mask_stays_keywords_on_another_device(mode):
    with mode():
        fields = {"seqused_k": torch.tensor([5, 9]), "is_causal": True, "window_size": (3, 0)}
        mask = KeywordMask((2, 1, 9, 9), torch.empty(0), **fields)
        for moved in (
            mask.to("meta"),
            mask.to("meta", non_blocking=True),
            mask.to(torch.empty(0, device="meta")),
        ):
            assert type(moved) is KeywordMask and moved.is_meta and moved.seqused_k.is_meta
            assert (moved.shape, moved.is_causal, moved.window_size) == (mask.shape, True, (3, 0))
        assert type(mask.to("cpu")) is KeywordMask
        assert torch.equal(mask.to(torch.float64), mask.materialize().double())
        assert torch.equal(mask.to("cpu", copy=True).add_(1), mask.materialize() + 1)


def test_a_pickled_model_runs_in_a_process_that_has_registered_nothing(tmp_path):
    model, inputs = small_model("llama"), batch("left")
    assert b"sdpa_dispatch" not in pickle.dumps(model.config)
    with using(model, "dispatch"):
        expected = copy.deepcopy(model)(**inputs).logits.detach()
    (tmp_path / "job").write_bytes(pickle.dumps((model, inputs, expected)))
    program = f"""
import pickle, torch, sdpa_dispatch
model, inputs, expected = pickle.load(open({str(tmp_path / "job")!r}, "rb"))
with sdpa_dispatch.record() as calls:
    torch.testing.assert_close(model(**inputs).logits, expected)
print(len(calls), "calls")
"""
    assert "2 calls" in python("-c", program, PYTHONPATH=SEARCH_PATH)
