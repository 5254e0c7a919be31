"""What cannot mean the same for all scores at once is refused by name, and changes nothing."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask

import sdpa_dispatch as sd

from .oracle import assert_means_the_same, assert_same, attention, attention_by_score, operands
from .test_meaning import Reversed

ALL = ("math", "tiled", "cpu")
KEPT, LEARNED = torch.zeros(16), torch.ones((), requires_grad=True)


def doing(effect):
    def score_mod(s, b, h, i, j):
        effect(s, j)
        return s

    return score_mod


def into_an_entry(s, j):
    entry = KEPT[j]
    entry += s


def after_it_was_read(s, j):
    constant = torch.ones(())
    s *= constant
    constant += 1


class Scaled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, factor: x * factor)
    backward = staticmethod(lambda ctx, grad: (grad, grad))


REFUSED = {
    "draws random numbers": [
        lambda s, *_: s + torch.rand(()),
        lambda s, *_: s + torch.randn_like(s),
        lambda s, *_: F.dropout(s, 0.5),
        lambda s, b, h, i, j: s + torch.randint(3, (16,))[j],
        lambda s, *_: s + torch.empty(()).uniform_(),
        lambda s, *_: s + torch.rand((), generator=torch.Generator()),
    ],
    "Python's or NumPy's generator": [
        lambda s, *_: s * (random.random() < 0.5),
        lambda s, *_: s + np.random.rand(),
        lambda s, *_, counter=itertools.count(): s + next(counter),  # noqa: B008
    ],
    "writes into a tensor that it has captured": [
        doing(into_an_entry),
        doing(after_it_was_read),
        doing(lambda s, j: KEPT.add_(1)),
        doing(lambda s, j: KEPT[0].copy_(s)),
        doing(lambda s, j: KEPT[:4].zero_()),
        doing(lambda s, j: KEPT.index_put_((j.view(1),), s.detach())),
        doing(lambda s, j: KEPT.view(4, 4)[j % 4].T.mul_(s.detach())),
    ],
    "assigns to an element": [doing(lambda s, j: KEPT.__setitem__(j, s))],
    "write its result into an argument": [doing(lambda s, j: torch.add(j, 1, out=KEPT[0]))],
    "that it has a view of": [doing(lambda s, j: s.view(1).add_(1))],
    "reads the value of an argument": [
        lambda s, b, h, i, j: s + j.item(),
        lambda s, b, h, i, j: s + torch.from_numpy(j.numpy()),
        lambda s, b, h, i, j: s + torch.tensor(j.tolist()),
        lambda s, b, h, i, j: s + torch.tensor([i, j]).sum(),
        lambda s, b, h, i, j: s + torch.arange(j).sum(),
        lambda s, b, h, i, j: s + KEPT[j < KEPT].sum(),
        lambda s, b, h, i, j: s + max(i, j),
    ],
    "straight to TorchScript or an autograd.Function": [lambda s, *_: Scaled.apply(s, LEARNED)],
    "sparse or nested": [lambda s, b, h, i, j, sparse=KEPT.to_sparse(): s + sparse[j]],  # noqa: B008
    "indexes outside a tensor": [lambda s, b, h, i, j: s + F.embedding(i - j, KEPT.view(16, 1))[0]],
    "more than 10,000 operations": [lambda s, *_: sum(s for _ in range(10**9))],
}


@pytest.mark.filterwarnings("ignore:The use of `x.T`")
@pytest.mark.parametrize(("cause", "score_mod"), [(x, each) for x, some in REFUSED.items() for each in some])
def test_the_cause_is_named(cause, score_mod):
    tensors = operands()
    state = torch.get_rng_state()
    with pytest.raises(sd.InvalidArgumentError, match=f"score_mod .*{cause}"):
        attention(*tensors, score_mod=score_mod)
    assert not KEPT.any() and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_random_mask(mode):
    with (
        mode(),
        pytest.raises(sd.InvalidArgumentError, match=r"mask_mod <lambda> .* draws random numbers \(rand\)"),
    ):
        attention(*operands(), mask_mod=lambda b, h, i, j: (i == j) | (torch.rand(()) < 0.5))


def test_a_draw_that_changes_nothing_is_allowed():
    """As when another thread draws."""
    assert_means_the_same(["math"], operands(3, 3), score_mod=lambda s, *_: s * (random.random() < 2))


@pytest.mark.parametrize("backend", ALL)
def test_a_custom_gradient_has_no_second(backend):
    query, key, value = operands(5, 6)
    table = torch.randn(2, 6, requires_grad=True)
    with (
        sd.sdpa_kernel(backend),
        pytest.raises((sd.InvalidArgumentError, RuntimeError), match=r"own gradient|twice"),
    ):
        out = attention(
            query, key, value, score_mod=lambda s, b, h, i, j: Reversed.apply(s + table[h, j], 2.0)
        )
        torch.autograd.grad(out.square().sum(), query, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize("backend", [*ALL, "native"])
@pytest.mark.parametrize("rows", [3, 11])
@pytest.mark.parametrize("role", ["score_mod", "mask_mod", "BlockMask"])
def test_a_bad_index_or_divisor_counts_only_on_a_visible_score(backend, rows, role):
    if backend == "native" and role == "score_mod":
        pytest.skip("native takes no score_mod")
    tensors = [each.detach() for each in operands(rows, rows)]
    near, divisors = torch.randint(9, (rows,)), torch.ones(rows, rows, dtype=torch.int64)

    def attend(stretch, **keywords):
        def number(i, j):
            return near[(j - i).clamp(min=0) * stretch + j] // divisors[i, j]

        functions = {"mask_mod": lambda b, h, i, j: number(i, j) != 4}
        if role == "score_mod":
            functions = {"score_mod": lambda s, b, h, i, j: s + number(i, j)}
        given = functions
        if role == "BlockMask":
            given = {"attn_mask": create_block_mask(lambda b, h, i, j: i >= j, None, None, rows, rows, "cpu")}
            given["attn_mask"].mask_mod = functions["mask_mod"]
        with sd.sdpa_kernel(backend):
            out = attention(*tensors, **given, **keywords)
        assert_same([out], [attention_by_score(*tensors, **functions, is_causal=True)])

    for stretch, divisor in ((2**40, 1), (-(2**40), 1), (0, 0)):
        divisors[0, -1] = divisor
        attend(stretch, is_causal=True)
        if role != "BlockMask" and divisor == 0:
            attend(stretch, attn_mask=torch.ones(rows, rows, dtype=torch.bool).tril())
        with pytest.raises(
            sd.InvalidArgumentError, match="indexes outside a tensor, or divides an integer by 0"
        ):
            attend(stretch)


def test_an_operation_that_the_kernels_lack_runs_on_tiled_and_is_named():
    def wave(s, b, h, i, j):
        return s + torch.sin(i - j)

    with sd.record() as calls:
        assert_means_the_same([["cpu", "tiled"]], operands(), score_mod=wave)
    assert calls[0].backend.value == "tiled"
    ((check, message),) = calls[0].rejections[sd.SDPBackend("cpu")]
    assert (check, message) == ("operations", "got sin in score_mod wave, which the kernels lack")


def test_an_operation_with_no_derivative_fails_only_in_backward():
    out = attention(*operands(), score_mod=lambda s, *_: s + s // 2)
    with pytest.raises(RuntimeError, match="floor_divide"):
        out.sum().backward()
