"""Infinite sinks, and keys that are not finite where a row does not see them."""

import pytest
import torch

import sdpa_dispatch as sd
from support.conformance import conform, operands, prepared, results, usual_dtype

SINKS = {
    "by head": lambda sink: torch.tensor([sink, 0.5]),
    "by row": lambda sink: torch.linspace(-1, 1, 2 * 3).view(2, 3).index_fill(0, torch.tensor(0), sink),
}


@pytest.mark.parametrize(
    "keywords",
    [{}, {"seqused_k": torch.tensor([0, 9])}, {"attn_mask": torch.linspace(-2e4, 0, 23)}],
    ids=["plain", "no key", "deep mask"],
)
@pytest.mark.parametrize("kind", SINKS)
@pytest.mark.parametrize("backend", ["math", "cpu", "tiled"])
def test_an_infinite_sink_acts_as_a_huge_one(backend, kind, keywords):
    arguments = {**operands(rows=3), **keywords, "return_lse": True}

    def computed(sink):
        given = prepared({**arguments, "sinks": SINKS[kind](sink)}, backend, torch.float32)
        with sd.sdpa_kernel(backend):
            gradients = ["query", "key", "value", "sinks"]
            return results(sd.scaled_dot_product_attention, given, gradients, lambda _, x: torch.ones_like(x))

    got, expected = computed(torch.inf), computed(1e30)
    expected["lse"][:, 0] = torch.inf
    torch.testing.assert_close(got, expected)
    assert not got["out"][:, 0].any()


@pytest.mark.parametrize("backend", ["math", "cpu", "tiled"])
def test_an_infinite_sink_is_within_the_bound(backend):
    arguments = {**operands(rows=40, keys=45), "sinks": torch.tensor([0.0, torch.inf]), "return_lse": True}
    conform(backend, usual_dtype(backend), {**arguments, "is_causal": True})


@pytest.mark.parametrize(
    "sinks", [(torch.inf, 0.0), (-torch.inf, torch.inf), (torch.inf, torch.inf)], ids=str
)
def test_a_merge_takes_parts_with_infinite_sinks(sinks):
    outputs = torch.randn(2, 1, 3, 4)

    def merged(lses):
        leaves = outputs.clone().requires_grad_(), lses.view(2, 1, 1).repeat(1, 1, 3).requires_grad_()
        parts = leaves[0] * (lses < 1e30).view(2, 1, 1, 1)
        out, lse = sd.merge_attention(parts, leaves[1])
        return (
            out,
            lse,
            *torch.autograd.grad((out, lse), leaves, (torch.ones_like(out), torch.ones_like(lse))),
        )

    got, expected = merged(torch.tensor(sinks)), merged(torch.tensor(sinks).clamp_max(1e30))
    assert not got[0].any() and got[1].isposinf().all()
    torch.testing.assert_close(got[2:], expected[2:])
