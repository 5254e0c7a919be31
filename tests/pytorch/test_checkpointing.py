"""Activation checkpointing, and the FLOP counter."""

import functools
import itertools
import types
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import CheckpointError, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import sdpa_dispatch as sd
from sdpa_dispatch.backends.autograd.passes import load_passes
from sdpa_dispatch.core.devices import read_device
from sdpa_dispatch.runtime import dropout_source
from support.conformance import OURS, device_of, operands, prepared, usual_dtype

FUSED = ("cpu", "flash", "efficient")


def dropping(query, key, value):
    return sd.scaled_dot_product_attention(query * 2, key, value, dropout_p=0.3, is_causal=True).sin()


def leaves_for(backend, dtype=None):
    return [
        each.requires_grad_()
        for each in prepared(operands(), backend, dtype or usual_dtype(backend)).values()
    ]


def gradients(out, leaves):
    out.sum().backward()
    found = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return found


def seeded(function, *arguments, **keywords):
    torch.manual_seed(1)
    return function(*arguments, **keywords)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backend", OURS)
def test_dropout_is_replayed(backend, reentrant):
    leaves = leaves_for(backend)
    with sd.sdpa_kernel(backend):
        expected = gradients(seeded(dropping, *leaves), leaves)
        got = gradients(seeded(checkpoint, dropping, *leaves, use_reentrant=reentrant), leaves)
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backend", ["math", "efficient"])
def test_a_recomputation_after_the_block_is_right_or_refused(backend, reentrant):
    leaves = leaves_for(backend)
    with sd.sdpa_kernel(backend):
        expected = gradients(seeded(dropping, *leaves), leaves)
        out = seeded(checkpoint, dropping, *leaves, use_reentrant=reentrant)
    if reentrant or backend in FUSED:
        torch.testing.assert_close(gradients(out, leaves), expected)
    else:
        with pytest.raises((CheckpointError, RuntimeError), match="recomput"):
            gradients(out, leaves)


@pytest.mark.parametrize(("first", "again"), list(itertools.permutations(FUSED, 2)))
def test_fused_backends_recompute_each_other(first, again):
    if device_of(first) != device_of(again):
        pytest.skip("they run on different devices")
    leaves = leaves_for(first, torch.float16)
    with sd.sdpa_kernel(first):
        expected = gradients(seeded(dropping, *leaves), leaves)
        out = seeded(checkpoint, dropping, *leaves, use_reentrant=False)
    with sd.sdpa_kernel(again):
        # The sine's derivative is taken at the other backend's output.
        torch.testing.assert_close(gradients(out, leaves), expected, atol=2**-7, rtol=2**-7)


def test_a_recomputation_with_another_dropout_pattern_is_refused(monkeypatch):
    # Only a GPU has two kinds of pattern, so this stands in for its generator.
    generator = types.SimpleNamespace(initial_seed=lambda: 1, get_offset=lambda: 2)
    cuda = types.SimpleNamespace(default_generators=[generator], is_current_stream_capturing=lambda: False)
    monkeypatch.setattr(dropout_source, "torch", types.SimpleNamespace(cuda=cuda))

    def noting(backends, tensor):
        dropout_source.check_dropout_source(backends.pop(0), torch.device("cuda", 0))
        return tensor * 2

    def train(*backends):
        leaf = torch.ones(1, requires_grad=True)
        checkpoint(functools.partial(noting, list(backends)), leaf, use_reentrant=True).backward()
        return leaf.grad

    assert train("math", "flash") == 2
    with pytest.raises(RuntimeError, match="ran on flash but is recomputed on cudnn"):
        train("flash", "cudnn")


@pytest.mark.parametrize("saved", [[], [torch.ops.sdpa_dispatch.forward.default]])
def test_selective_checkpointing(saved):
    leaves = leaves_for("cpu")
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    out = seeded(checkpoint, dropping, *leaves, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(gradients(out, leaves), gradients(seeded(dropping, *leaves), leaves))


@pytest.mark.parametrize(("saved", "runs"), [([], 2), ([torch.ops.sdpa_dispatch.forward.default], 1)])
def test_selective_checkpointing_can_save_our_output(saved, runs):
    leaves, contexts = leaves_for("cpu"), functools.partial(create_selective_checkpoint_contexts, saved)
    kernel = load_passes("cpu", read_device(leaves[0].device), ())
    with mock.patch.object(kernel, "forward", wraps=kernel.forward) as forward:
        out = checkpoint(
            lambda *x: sd.scaled_dot_product_attention(*x).sin(),
            *leaves,
            use_reentrant=False,
            context_fn=contexts,
        )
        out.sum().backward()
    assert forward.call_count == runs


def test_checkpointing_inside_a_compiled_function():
    torch._dynamo.reset()
    leaves = leaves_for("cpu")
    compiled = torch.compile(
        lambda *tensors: checkpoint(dropping, *tensors, use_reentrant=False),
        fullgraph=True,
        backend="aot_eager",
    )
    torch.testing.assert_close(
        gradients(seeded(compiled, *leaves), leaves), gradients(seeded(dropping, *leaves), leaves)
    )


@pytest.mark.parametrize("backend", FUSED)
def test_flops_are_counted_as_torch_counts_its_kernels(backend):
    leaves = leaves_for(backend)
    product = 2 * (2 * 2 * 19 * 23) * 16
    with sd.sdpa_kernel(backend), FlopCounterMode(display=False) as counter:
        out = sd.scaled_dot_product_attention(*leaves)
        assert counter.get_total_flops() == 2 * product
        out.sum().backward()
    assert counter.get_total_flops() == 7 * product


def test_flops_of_packed_sequences():
    tokens, offsets = torch.randn(10, 2, 8), torch.tensor([0, 3, 10])
    with FlopCounterMode(display=False) as counter:
        sd.varlen_attn(tokens, tokens, tokens, offsets, offsets, 7, 7)
    assert counter.get_total_flops() == 4 * 2 * (3 * 3 + 7 * 7) * 8
