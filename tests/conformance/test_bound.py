"""The bound that every suite uses has to fail wrong results, where outputs are small too."""

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.diagnostics.accuracy import (
    InconclusiveError,
    delta_error,
    evaluate,
    share_of_bound,
)
from sdpa_dispatch.diagnostics.yardstick import Yardstick
from support import reference

attention = sd.scaled_dot_product_attention


def without_a_tile(query, key, value):
    return attention(query, key, value, torch.arange(4096) // 64 != 20)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_at_4096_keys(dtype):
    lengths = {"query": 16, "key": 4096, "value": 4096}
    arguments = {
        name: torch.randn(1, 1, length, 64).to(dtype).requires_grad_() for name, length in lengths.items()
    }
    yardstick, right = Yardstick.of_arguments(arguments), evaluate(attention, arguments)
    assert yardstick.share_of_bound(right) <= 1
    for wrong in (evaluate(without_a_tile, arguments), {name: 1.05 * each for name, each in right.items()}):
        assert yardstick.share_of_bound(right | {"out": wrong["out"]}) > 1
        assert yardstick.share_of_bound(wrong | {"out": right["out"]}) > 1


@pytest.mark.parametrize(("rows", "bad_rows"), [(2, 1), (100, 1), (100, 20)])
@pytest.mark.parametrize("name", ["out", "dquery"])
def test_rows_that_plain_attention_gets_wrong_excuse_only_themselves(name, rows, bad_rows):
    exact = torch.randn(rows, 64, dtype=torch.float64)
    plain = exact.bfloat16()
    plain[:bad_rows] *= -1
    assert share_of_bound(name, plain, exact, plain, torch.bfloat16) <= 1
    wrong = plain.clone()
    wrong[-1] *= 1.05
    assert share_of_bound(name, wrong, exact, plain, torch.bfloat16) > 1


@pytest.mark.parametrize(("factor", "dtype"), [(30, torch.float16), (10_000, torch.bfloat16)])
def test_zeros_fail_at_huge_logits(factor, dtype):
    factors = {"query": factor, "key": factor, "value": 1}
    arguments = {
        name: (torch.randn(1, 1, 150, 64) * each).to(dtype).requires_grad_(factor == 30)
        for name, each in factors.items()
    }
    with sd.sdpa_kernel("math"):
        yardstick, right = Yardstick.of_arguments(arguments), evaluate(attention, arguments)
    for name, each in right.items():
        assert yardstick.share_of_bound(right | {name: torch.zeros_like(each)}) > 1, name


def test_where_zeros_would_pass_the_bound_cannot_tell():
    exact = torch.randn(50, 64, dtype=torch.float64)
    for got in (exact, 0 * exact):
        with pytest.raises(InconclusiveError, match="cannot tell whether out is right"):
            share_of_bound("out", got, exact, exact.roll(1, 0), torch.bfloat16)
    assert share_of_bound("out", 100 * exact, exact, exact.roll(1, 0), torch.bfloat16) > 1


def test_zeros_pass_where_they_are_right():
    zeros = torch.zeros(50, 64)
    for exact in (zeros, zeros + 1e-17):
        assert share_of_bound("dquery", zeros, exact, zeros + 1e-9, torch.float32) <= 1


def test_exact_arithmetic_on_a_rounded_output_needs_the_allowance_for_delta():
    """So does any kernel that keeps only its output, however well it computes."""
    query, key, value, grad_out = (
        (torch.randn(1, 1, 150, 64) * factor).half().double() for factor in (30, 30, 1, 1)
    )

    def query_grad(dtype, grad_out, grad_lse):
        leaf = query.clone().requires_grad_()
        out, lse = reference.attention(leaf, key, value, dtype=dtype)
        return torch.autograd.grad((out * grad_out).sum() + (lse * grad_lse).sum(), leaf)[0]

    out = reference.attention(query, key, value)[0]
    rounded = query_grad(torch.float64, grad_out, ((out - out.half()) * grad_out).sum(3))
    yardsticks = query_grad(torch.float64, grad_out, 0), query_grad(torch.float16, grad_out, 0), torch.float16
    through_delta = query_grad(torch.float64, 0, delta_error(out, grad_out, torch.float16))
    assert share_of_bound("dquery", rounded, *yardsticks) > 1
    assert share_of_bound("dquery", rounded, *yardsticks, through_delta=through_delta) <= 1
    assert share_of_bound("dquery", torch.zeros_like(rounded), *yardsticks, through_delta=through_delta) > 1
