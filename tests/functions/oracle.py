"""What a function means: it is called on each score, in eager torch. This shares no code with the library."""

import itertools
import math

import torch

import sdpa_dispatch as sd


def attention_by_score(query, key, value, score_mod=None, mask_mod=None, is_causal=False, first_batch=0):
    """Only the function sees the query's precision. A row with no key gives zeros."""
    group, seen = query.shape[1] // key.shape[1], torch.promote_types(query.dtype, torch.float32)
    key, value = (each.double().repeat_interleave(group, 1) for each in (key, value))
    scores = query.double() @ key.mT * query.shape[3] ** -0.5
    hidden, modified = torch.tensor(-math.inf, dtype=torch.float64), []
    for (b, h, i, j), score in zip(
        itertools.product(*map(range, scores.shape)), scores.flatten().unbind(), strict=True
    ):
        indices = torch.tensor([b + first_batch, h, i, j])
        if (is_causal and j > i) or (mask_mod and not mask_mod(*(each.clone() for each in indices))):
            score = hidden
        elif score_mod:
            score = score_mod(score.to(seen, copy=True), *(each.clone() for each in indices)).double()
        modified.append(hidden if score == -math.inf else score)
    scores = torch.stack(modified).view(scores.shape)
    is_empty = (scores == -math.inf).all(3, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(3).masked_fill(is_empty, 0) @ value


def operands(rows=11, keys=13, dtype=torch.float32, batches=2):
    sizes = [(2, rows), (1, keys), (1, keys)]
    return [torch.randn(batches, *each, 8, dtype=dtype, requires_grad=True) for each in sizes]


def attention(*operands, **keywords):
    return sd.scaled_dot_product_attention(*operands, enable_gqa=True, **keywords)


def with_gradients(out, leaves):
    upstream = (torch.arange(out.numel()) % 7 / 4 - 0.75).view(out.shape).to(out.dtype)
    if not out.requires_grad:
        return [out]
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream, materialize_grads=True)]


def assert_same(got, expected, tolerance=2e-5):
    for one, other in zip(got, expected, strict=True):
        assert other.isfinite().all()
        size = max(float(other.abs().max()), 1)
        torch.testing.assert_close(one.double(), other.double(), rtol=0, atol=tolerance * size)


def assert_means_the_same(backends, tensors, learned=(), tolerance=2e-5, attend=attention, **keywords):
    leaves = [*tensors, *learned]
    expected = with_gradients(attention_by_score(*tensors, **keywords), leaves)
    for backend in backends:
        with sd.sdpa_kernel(backend):
            assert_same(with_gradients(attend(*tensors, **keywords), leaves), expected, tolerance)
