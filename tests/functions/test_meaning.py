"""A function means what it gives on each score in eager torch, gradients included."""

import math
import os
from random import Random

import pytest
import torch
import torch.nn.functional as F

import sdpa_dispatch as sd

from . import generated
from .oracle import (
    assert_means_the_same,
    assert_same,
    attention,
    attention_by_score,
    operands,
    with_gradients,
)

UNFUSED, ALL = ("math", "tiled"), ("math", "tiled", "cpu")
FUSED_SEEDS = int(os.environ.get("FUSED_SEEDS", 8))  # Each compiles two kernels.


@pytest.mark.parametrize("seed", range(max(30, FUSED_SEEDS)))
def test_generated_functions(seed):
    torch.manual_seed(seed)
    tensors = generated.captured()
    score_mod, mask_mod, text = generated.functions(Random(seed), tensors)
    print(text)
    assert_means_the_same(
        ALL if seed < FUSED_SEEDS else UNFUSED,
        operands(3 if seed % 4 == 3 else 9, 10),
        (tensors["table"], tensors["weight"]),
        score_mod=score_mod,
        mask_mod=mask_mod,
        is_causal=seed % 3 == 0,
    )


def under_no_grad(s, *_):
    with torch.no_grad():
        change = s.round() - s
    return s + change


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad * ctx.saved_tensors[0], None


def with_a_hook(s, *_):
    s = s * 2
    s.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return s


def changed_through_data(s, *_):
    s = s * 2
    s.data.tanh_()
    return s


def changed_under_no_grad(s, *_):
    with torch.no_grad():
        s.mul_(3)
    return s * s


def under_inference_mode(s, b, h, i, j):
    with torch.inference_mode():
        factor = torch.where(i > j, s.square(), 1.0)
    return s + factor


def viewed_under_no_grad(s, *_):
    with torch.no_grad():
        view = s.reshape(())
    return s + (view.tanh() - view) + s.detach().view(1)[0] * s.view(1)[0]


def changed_in_place(s, b, h, i, j):
    total, alias = torch.zeros(()), s
    total.add_(s)
    i -= j
    s += i / 8
    return total * alias + i.new_tensor(2).add_(1)


@pytest.mark.parametrize("backend", ALL)
def test_no_grad_passes_the_gradient_straight_through(backend):
    query, key = torch.ones(1, 1, 1, 1, requires_grad=True), torch.tensor([0.0, 1.0]).view(1, 1, 2, 1)
    with sd.sdpa_kernel(backend):
        attention(query, key, key, score_mod=under_no_grad).sum().backward()
    assert query.grad.item() == pytest.approx(0.1966, abs=1e-4)


@pytest.mark.parametrize(
    ("score_mod", "backends"),
    [
        (lambda s, *_: s * s.detach() + s.data, UNFUSED),
        (lambda s, *_: s * (s + 1).detach_(), UNFUSED),
        (lambda s, *_: s.detach().squeeze() * 0.1 + s, UNFUSED),
        (viewed_under_no_grad, UNFUSED),
        (with_a_hook, ALL),
        (changed_through_data, UNFUSED),
        (changed_under_no_grad, UNFUSED),
        (under_inference_mode, UNFUSED),
        (changed_in_place, ALL),
    ],
)
def test_the_ways_to_change_a_gradient(score_mod, backends):
    assert_means_the_same(backends, operands(5, 6), score_mod=score_mod)


def test_an_autograd_function_is_read_again_at_each_call():
    table = torch.randn(2, 6, requires_grad=True)
    for factor in (0.5, 2.0):

        def score_mod(s, b, h, i, j, factor=factor):
            return Reversed.apply(s + table[h, j], factor)

        assert_means_the_same(ALL, operands(5, 6), [table], score_mod=score_mod, is_causal=True)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_helper():
    @torch.jit.script
    def helper(score, bias, i, j):
        return 3 * torch.tanh(score / 3) + bias[j] * (i - j)

    bias = torch.randn(6)
    assert_means_the_same(UNFUSED, operands(5, 6), score_mod=lambda s, b, h, i, j: helper(s, bias, i, j))


@pytest.mark.parametrize("backend", [*ALL, "native"])
def test_scalars_promote_as_scalars(backend):
    level = torch.arange(13, dtype=torch.uint8) % 4
    assert_means_the_same([backend], operands(), mask_mod=lambda b, h, i, j: level[j] - torch.tensor(2) >= 0)


@pytest.mark.parametrize("hides_itself", [False, True])
def test_a_hidden_score_passes_no_nan_to_a_learned_tensor(hides_itself):
    slope, shift = torch.rand((), requires_grad=True), torch.rand(2, requires_grad=True)

    def score_mod(s, b, h, i, j):
        s = s * (i - j + 1 + shift[h]).sqrt() - slope * torch.log1p(i - j)
        return torch.where(j <= i, s, -math.inf) if hides_itself else s

    assert_means_the_same(ALL, operands(), [slope, shift], score_mod=score_mod, is_causal=not hides_itself)


def test_t5s_buckets():
    embedding = torch.nn.Embedding(32, 2)

    def score_mod(s, b, h, i, j):
        distance = (i - j).abs()
        far = 8 + (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).long()
        return s + embedding(torch.where(distance < 8, distance, far.clamp(max=15)) + 16 * (j > i))[h]

    assert_means_the_same(ALL, operands(2, 140, batches=1), [embedding.weight], score_mod=score_mod)


def test_functions_of_vectors():
    layers = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.GELU(), torch.nn.Linear(4, 2))
    spots = torch.randn(6, 3, requires_grad=True)

    def score_mod(s, b, h, i, j):
        x, y, _ = spots[j]
        near = (spots[i] - spots[j]).square().sum() + spots[:, 1][i] + spots[..., i % 3].max()
        return s + layers(torch.log1p(i - j).view(1))[h] - near + x * y + torch.stack([s, x]).max(0).values

    learned = [spots, *layers.parameters()]
    assert_means_the_same(UNFUSED, operands(5, 6), learned, score_mod=score_mod, is_causal=True)


def test_rows_of_a_table_are_read_entry_by_entry():
    spots, bias = torch.randn(13, 2, requires_grad=True), torch.randn(2, 2, 11, 13, requires_grad=True)

    def score_mod(s, b, h, i, j):
        x, y = spots[j]
        return (
            s + x * y + spots[i][0] + spots[:, 1][j] + bias[b][h][i][j] + bias.to(s.device)[..., i, j][0, h]
        )

    assert_means_the_same(ALL, operands(), [spots, bias], score_mod=score_mod)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(dtype):
    table = torch.randn(2, 16, dtype=dtype, requires_grad=True)

    def score_mod(s, b, h, i, j):
        return F.softplus(s) ** 1.5 + torch.exp(-s * s) + table[h, i - j]

    tolerance = 1e-12 if dtype == torch.float64 else 2**-5
    assert_means_the_same(ALL, operands(dtype=dtype), [table], tolerance, score_mod=score_mod)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(backend, mode):
    tensors, table = operands(), torch.randn(2, 16, requires_grad=True)
    functions = {
        "score_mod": lambda s, b, h, i, j: torch.where(
            i > j, s.square(), F.dropout(table, training=False)[h, j]
        )
    }
    with mode(), sd.sdpa_kernel(backend):
        assert_same([attention(*tensors, **functions)], [attention_by_score(*tensors, **functions)])


def test_a_tensor_from_inference_mode_can_be_captured_in_training():
    with torch.inference_mode():
        ids = torch.arange(13) // 4
    assert_means_the_same(UNFUSED, operands(), mask_mod=lambda b, h, i, j: ids[i] == ids[j])


@pytest.mark.parametrize("backend", [*ALL, "native"])
def test_a_mask_function_may_leave_only_keys_that_a_mask_all_but_hides(backend):
    query, key, value = torch.randn(3, 1, 1, 1024, 8)
    mask = torch.zeros(1, 1, 1, 1024).index_fill(3, torch.arange(512), -1e4)
    scores = (query.double() @ key.double().mT / 8**0.5 + mask).masked_fill(
        ~torch.ones(1024, 1024).bool().tril(), -math.inf
    )
    with sd.sdpa_kernel(backend):
        out = attention(query, key, value, mask, mask_mod=lambda b, h, i, j: j <= i)
    assert_same([out], [scores.softmax(3) @ value.double()], 2**-10)  # the spacing of float32 at 1e4


@pytest.mark.parametrize("backend", [*ALL, "native"])
def test_a_sequence_with_no_key(backend):
    query, key, value = operands(4, 4)
    with sd.sdpa_kernel(backend):
        out = attention(
            query, key, value, mask_mod=lambda b, h, i, j: torch.max(i, j) < 3, seqused_k=torch.tensor([0, 4])
        )
    expected = attention_by_score(
        query, key, value, mask_mod=lambda b, h, i, j: (torch.max(i, j) < 3) & (b == 1)
    )
    assert_same([out.detach()], [expected.detach()])


@pytest.mark.parametrize("backend", [*ALL, "native"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_sequences_count_from_their_own_start(backend, is_causal):
    lengths = [3, 12, 0, 3, 1, 3]
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    tensors = [torch.randn(22, heads, 8, requires_grad=True) for heads in (2, 1, 1)]
    table, limits = torch.randn(6, 2, 12, requires_grad=True), torch.tensor(lengths)
    functions = {
        # Past the end of a sequence these would fail, or give NaN.
        "mask_mod": lambda b, h, i, j: (i + j + b) // (limits[b] - j) % 3 != 1,
        "score_mod": None
        if backend == "native"
        else lambda s, b, h, i, j: s * (limits[b] - i).log() + table[b, h, j],
    }
    sequences = zip(*(each.transpose(0, 1)[None].split(lengths, 2) for each in tensors), strict=True)
    outs = [
        attention_by_score(*own, **functions, is_causal=is_causal, first_batch=b)
        for b, own in enumerate(sequences)
        if lengths[b]
    ]
    with sd.sdpa_kernel(backend):
        out = sd.varlen_attn(
            *tensors, offsets, offsets, 12, 12, enable_gqa=True, is_causal=is_causal, **functions
        )
    leaves = [*tensors, table]
    assert_same(with_gradients(out, leaves), with_gradients(torch.cat(outs, 2)[0].transpose(0, 1), leaves))


@pytest.mark.parametrize("backend", ALL)
def test_a_paged_and_quantised_cache(backend):
    query, pool = torch.randn(13, 2, 8), sd.quantize(torch.randn(6, 4, 1, 8), "int8")
    pages, used, table = torch.tensor([[4, 1, 0], [2, 5, 3]]), torch.tensor([7, 12]), torch.randn(2, 16)
    functions = {
        "score_mod": lambda s, b, h, i, j: s + table[b, i - j],
        "mask_mod": lambda b, h, i, j: (i + j + h) % 3 > 0,
    }
    with sd.sdpa_kernel(backend):
        out = sd.varlen_attn(
            query,
            pool,
            pool,
            torch.tensor([0, 2, 13]),
            None,
            11,
            12,
            enable_gqa=True,
            block_table=pages,
            seqused_k=used,
            **functions,
        )
    for b, rows in enumerate((slice(0, 2), slice(2, 13))):
        cache = pool.dequantize(torch.float32)[pages[b]].flatten(0, 1)[: used[b]]
        own = (each.transpose(0, 1)[None] for each in (query[rows], cache, cache))
        assert_same([out[rows]], [attention_by_score(*own, **functions, first_batch=b)[0].transpose(0, 1)])


def test_under_torch_func():
    tensors, tables = [each.detach() for each in operands(5, 6)], torch.randn(3, 2, 6)

    def loss(attend, table):
        return (
            attend(*tensors, score_mod=lambda s, b, h, i, j: under_no_grad(s * table.exp()[h, j])).sin().sum()
        )

    got = torch.vmap(torch.func.grad(lambda table: loss(attention, table)))(tables)
    expected = [torch.autograd.grad(loss(attention_by_score, x), x)[0] for x in tables.requires_grad_()]
    assert_same(got, expected)


def test_a_kernels_plan_does_not_serve_torch_func():
    query, key, value = (each.detach() for each in operands(5, 6))

    def attend(query):
        return attention(query, key, value, score_mod=lambda s, *_: s)

    assert_same([attend(query)], torch.vmap(attend)(query[None]))


@torch.library.custom_op("tests::sigmoid", mutates_args=())
def hard_sigmoid(x: torch.Tensor) -> torch.Tensor:
    return (x + 0.5).clamp(0, 1)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_custom_operator_is_not_taken_for_torchs_of_that_name():
    tensors = [each.detach() for each in operands(3, 4)]
    assert_means_the_same([["cpu", "tiled"]], tensors, score_mod=lambda s, *_: hard_sigmoid(s))


def test_complex_numbers_and_one_hot():
    spots, mix = torch.randn(6, dtype=torch.complex64, requires_grad=True), torch.randn(3)

    def score_mod(s, b, h, i, j):
        return s - (spots[i] - spots[j] + 1).abs() + (F.one_hot(j % 3, 3) * mix).sum()

    tensors = operands(5, 6)
    expected = with_gradients(attention_by_score(*tensors, score_mod=score_mod), [spots])
    for backend in UNFUSED:
        with sd.sdpa_kernel(backend):
            torch.testing.assert_close(
                with_gradients(attention(*tensors, score_mod=score_mod), [spots])[1], expected[1]
            )


def test_a_mask_of_vectors_on_native():
    kept = torch.tensor([1, 4, 5])
    assert_means_the_same(
        ["native"], operands(5, 6), mask_mod=lambda b, h, i, j: (j == kept).any() | (i == j)
    )


@pytest.mark.parametrize("backend", ALL)
def test_the_least_integer_over_minus_one_ends_no_process(backend):
    least, signs = torch.tensor([0, -(2**63)] * 3), torch.tensor([1, -1] * 3)

    def score_mod(s, b, h, i, j):
        return s + torch.div(least[j], signs[j], rounding_mode="trunc") % 2

    tensors = [each.detach() for each in operands(5, 6)]
    with sd.sdpa_kernel(backend):
        assert_same([attention(*tensors, score_mod=score_mod)], [attention(*tensors)])


def test_verify_and_the_statistics_pass_over_hidden_scores_too():
    table = torch.randn(11, requires_grad=True)
    functions = {"score_mod": lambda s, b, h, i, j: s * (i - j + 1).log() + table[j], "is_causal": True}
    with sd.verify():
        assert_means_the_same(["tiled"], operands(), [table], **functions)
    query, key, _ = operands()
    assert sd.attention_stats(query, key, enable_gqa=True, **functions).entropy.isfinite().all()
    with pytest.raises(sd.InvalidArgumentError, match="indexes outside a tensor"):
        sd.attention_stats(query, key, enable_gqa=True, score_mod=lambda s, b, h, i, j: s + table[j])
