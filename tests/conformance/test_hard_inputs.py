"""Inputs on which other implementations go wrong."""

import numpy
import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.diagnostics.accuracy import evaluate
from support import reference
from support.conformance import (
    EXACT,
    HAS_GPU,
    MASKLESS,
    OURS,
    RUNNABLE,
    conform,
    declaration,
    failed_checks,
    operands,
    prepared,
    usual_dtype,
)

MASKED = ("math", "cpu", "efficient")


def typed(backends):
    return pytest.mark.parametrize(
        ("backend", "dtype"),
        [(name, dtype) for name in backends for dtype in declaration(name).dtypes],
        ids=str,
    )


@typed(MASKED)
def test_a_row_of_finfo_min_is_the_mean_of_v(backend, dtype):
    # Only where the mask absorbs the scores: float16's least value, added in float32, does not.
    mask_dtype = torch.float64 if dtype == torch.float64 else torch.float32
    arguments = {
        **operands(1, 1, 1, 64, 8),
        "attn_mask": torch.full((1, 64), torch.finfo(mask_dtype).min, dtype=mask_dtype),
    }
    got = conform(backend, dtype, arguments, grad_out=torch.ones(1, 1, 1, 8))
    torch.testing.assert_close(got["dvalue"], torch.full_like(got["dvalue"], 1 / 64))


@pytest.mark.parametrize("sink", [-torch.inf, torch.finfo(torch.float32).min, 0.0, 1e30])
@pytest.mark.parametrize("backend", MASKED)
def test_a_sink_beside_a_row_of_finfo_min(backend, sink):
    mask = torch.zeros(3, 20).index_fill(0, torch.tensor(1), torch.finfo(torch.float32).min)
    conform(
        backend, torch.float32, {**operands(1, 1, 3, 20, 8), "attn_mask": mask, "sinks": torch.tensor([sink])}
    )


@pytest.mark.parametrize(
    "keywords",
    [
        {"softcap": 1e30},
        {"softcap": 1e-30},
        {"scale": 1e-44},
        {"window_size": (2**62, 2**31), "align": "bottom_right"},
        {"is_causal": numpy.True_, "scale": numpy.float32(0.5), "window_size": (numpy.int8(3), 0)},
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", EXACT)
def test_numbers_at_the_edge_of_their_type(backend, keywords):
    conform(backend, usual_dtype(backend), {**operands(1, 1), **keywords})


@pytest.mark.parametrize("backend", MASKED)
def test_left_padding_made_of_finfo_min(backend):
    visible = torch.ones(300, 300, dtype=torch.bool).tril() & (torch.arange(300) >= 140)
    mask = torch.where(visible, 0, torch.finfo(torch.float32).min)
    conform(backend, torch.float32, {**operands(1, 1, 300, 300), "attn_mask": mask})


@pytest.mark.parametrize("scale", [0.0, -0.5])
@typed(EXACT)
def test_causal_with_a_scale_that_is_not_positive(backend, dtype, scale):
    conform(backend, dtype, {**operands(1, 1, 64, 64, 8), "is_causal": True, "scale": scale})


@typed(EXACT)
def test_nan_in_a_query_reaches_its_row(backend, dtype):
    arguments = operands(1, 1, 2, 4, 8)
    arguments["query"][0, 0, 1, 3] = torch.nan
    assert conform(backend, dtype, arguments, [])["out"][0, 0, 1].isnan().all()


# The interpreter's float32 product rounds by tile shape, where a GPU's does not.
@pytest.mark.parametrize("backend", ["math", "cpu", pytest.param("efficient", marks=pytest.mark.gpu)])
def test_backward_sees_the_same_huge_scores_as_forward(backend):
    arguments = operands(1, 1, 32, 32, 48)
    arguments["query"] *= 1000
    arguments["key"] *= 1000
    conform(backend, torch.float32, arguments, ["value"])


@pytest.mark.parametrize("backend", [each for each in ("flash", "efficient", "hopper") if each in EXACT])
def test_saturated_rows_have_no_query_gradient(backend):
    """Their output is one value, so delta and that weight's gradient are the same sum."""
    arguments = operands(1, 1, 150, 150, 64)
    arguments |= {name: arguments[name] * 30 for name in ("query", "key")}
    arguments = prepared(arguments, backend, torch.bfloat16)
    with sd.sdpa_kernel(backend):
        got = evaluate(
            sd.scaled_dot_product_attention, arguments | {"query": arguments["query"].requires_grad_()}
        )
    wide = {name: each.detach().double().requires_grad_() for name, each in arguments.items()}
    is_saturated = evaluate(reference.attention, wide)["dquery"].norm(dim=3) < 1e-20
    assert is_saturated.sum() > 75
    assert got["dquery"][is_saturated].abs().max() < 1e-18


@pytest.mark.parametrize("usual", [False, True], ids=["float16", "usual dtype"])
@pytest.mark.parametrize("backend", EXACT)
def test_rows_that_one_key_dominates(backend, usual):
    factor, dtype = (10, usual_dtype(backend)) if usual else (30, torch.float16)
    arguments = operands(1, 1, 150, 150, 64)
    arguments |= {name: arguments[name] * factor for name in ("query", "key")}
    conform(backend, dtype, arguments, allows_for_delta=True)


@pytest.mark.parametrize("keywords", [{}, {"return_lse": True}, {"dropout_p": 0.3}], ids=str)
@pytest.mark.parametrize("backend", EXACT)
def test_one_visible_key_beside_a_sink(backend, keywords):
    if backend == "hopper" and "dropout_p" in keywords:
        pytest.skip("hopper has no dropout")
    arguments = operands(1, 4, 3, 3, 64) | {"window_size": (0, 0), "sinks": torch.tensor([-8.0, -5, -3, 0])}
    for seed in range(4):
        torch.manual_seed(seed)
        conform(backend, torch.float16, arguments | keywords)


@pytest.mark.parametrize("backend", MASKED)
def test_a_bias_for_each_row_with_one_key_beside_a_sink(backend):
    arguments = operands(1, 2, 5, 5, 64) | {"window_size": (0, 0), "sinks": torch.tensor([-3.0, 0])}
    arguments |= {"attn_mask": torch.randn(1, 2, 5, 1), "return_lse": True}
    conform(backend, torch.float16, arguments, ["query", "attn_mask"])


@typed(EXACT)
def test_a_row_with_no_key_has_an_lse_of_minus_infinity(backend, dtype):
    arguments = {**operands(rows=9, keys=5), "is_causal": True, "align": "bottom_right", "return_lse": True}
    assert (conform(backend, dtype, arguments)["lse"][:, :, :4] == -torch.inf).all()


@pytest.mark.parametrize("backend", MASKED)
def test_leading_tiles_that_are_all_masked(backend):
    mask = torch.ones(640, 640, dtype=torch.bool).tril().triu(-9)
    conform(backend, torch.float32, {**operands(1, 1, 640, 640, 4), "attn_mask": mask})


@pytest.mark.parametrize("sizes", [(65_537, 1), (1, 65_537)], ids=str)
@pytest.mark.parametrize("backend", OURS if HAS_GPU else ["math", "cpu"])
def test_more_batches_or_heads_than_a_grid_axis_holds(backend, sizes):
    conform(backend, usual_dtype(backend), operands(*sizes, 2, 3, 8))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_offsets_past_32_bits(backend):
    storage = torch.empty(1, 1, 130, 2**24 + 64, dtype=torch.float16, device="cuda")
    query, key, value = (storage[..., start : start + 16].normal_().requires_grad_() for start in (0, 16, 32))
    close = [tensor.detach().contiguous().requires_grad_() for tensor in (query, key, value)]
    with sd.sdpa_kernel(backend):
        far_out, close_out = (
            sd.scaled_dot_product_attention(query, key, value),
            sd.scaled_dot_product_attention(*close),
        )
    torch.testing.assert_close(far_out, close_out)
    torch.testing.assert_close(
        torch.autograd.grad(far_out.sum(), (query, key, value)), torch.autograd.grad(close_out.sum(), close)
    )


GRADIENTS = {
    "strided": lambda: torch.randn(2, 2, 19, 32)[..., ::2],
    "transposed": lambda: torch.randn(2, 19, 2, 16).transpose(1, 2),
    "expanded": lambda: torch.randn(()).expand(2, 2, 19, 16),
    "expanded over rows": lambda: torch.randn(2, 2, 1, 16).expand(2, 2, 19, 16),
}


@pytest.mark.parametrize("layout", GRADIENTS)
@pytest.mark.parametrize("backend", RUNNABLE)
def test_output_gradient_in_any_layout(backend, layout):
    conform(backend, usual_dtype(backend), operands(), grad_out=GRADIENTS[layout]())


@pytest.mark.parametrize("dim", [1, 7, 72, 96, 256, 300, 512])
@pytest.mark.parametrize("backend", OURS)
def test_odd_head_dims(backend, dim):
    arguments = {**operands(1, 2, 35, 40, dim), "is_causal": True}
    if backend == "flash" and dim > 256:
        assert failed_checks(backend, prepared(arguments, backend, torch.float16)) == {"head_dim"}
    else:
        conform(backend, torch.float16, arguments)


@pytest.mark.parametrize("backend", EXACT)
def test_backward_is_deterministic(backend):
    arguments = operands(2, 4, 130, 140, kv_heads=1)
    gradients = ["query", "key", "value"]
    if backend not in MASKLESS:
        arguments["attn_mask"] = torch.randn(130, 140)
        gradients.append("attn_mask")
    grad_out = torch.randn(2, 4, 130, 16)
    first, second = (conform(backend, usual_dtype(backend), arguments, gradients, grad_out) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("gradients", [(), None])
@pytest.mark.parametrize("backend", RUNNABLE)
def test_operands_whose_heads_overlap(backend, gradients):
    arguments = {name: torch.randn(2, 32, 19).unfold(-1, 16, 1).transpose(1, 2) for name in operands()}
    conform(backend, usual_dtype(backend), arguments, gradients)
