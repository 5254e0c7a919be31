import pytest
import torch

import sdpa_dispatch as sd
from support import reference
from support.conformance import checked, device_of

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
LAYOUTS = pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=["jagged", "strided"])


def leaves(lengths, *trailing, **options):
    return [torch.randn(length, *trailing, requires_grad=True, **options) for length in lengths]


def nest(parts, layout):
    nested = torch.nested.as_nested_tensor(parts, layout=layout)
    return nested.transpose(1, 2) if parts[0].dim() == 3 else nested


def assert_each_alone(out, parts, tolerance, **keywords):
    def heads_first(tensor):
        return tensor.transpose(0, 1) if tensor.dim() == 3 else tensor

    count = max(map(len, parts))
    expected = [
        reference.attention(*(heads_first(each[index % len(each)]) for each in parts), **keywords)[0]
        for index in range(count)
    ]
    inputs = [leaf for each in parts for leaf in each]
    for got in (out.unbind(), expected):
        gradients = torch.autograd.grad(sum(each.float().square().sum() for each in got), inputs)
        if got is not expected:
            ours = [*got, *gradients]
    torch.testing.assert_close(
        ours, [*expected, *gradients], atol=tolerance, rtol=tolerance, check_dtype=False
    )


@pytest.mark.parametrize("is_causal", [False, True])
@LAYOUTS
@pytest.mark.parametrize("backend", ["math", "cpu", "flash"])
def test_nested_tensors_run_packed(backend, layout, is_causal):
    options = {"device": device_of(backend), "dtype": torch.float16 if backend == "flash" else torch.float32}
    parts = [
        leaves(lengths, heads, 16, **options)
        for lengths, heads in (([5, 40, 1], 4), ([7, 33, 2], 2), ([7, 33, 2], 2))
    ]
    query, key, value = (nest(each, layout) for each in parts)
    with sd.sdpa_kernel(backend), checked(backend), sd.record() as calls:
        out = sd.scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=True)
        assert out.is_nested and out.layout == layout
        if layout == torch.jagged:
            assert out.shape == query.shape
        assert_each_alone(
            out, parts, 2e-2 if backend == "flash" else 2e-5, is_causal=is_causal, enable_gqa=True
        )
    assert calls[0].backend.value == backend and "nested" in str(calls[0])


@LAYOUTS
def test_without_heads_and_with_the_log_sum_exp(layout):
    parts = [leaves([3, 6], 8) for _ in range(3)]
    out, lse = sd.scaled_dot_product_attention(*(nest(each, layout) for each in parts), return_lse=True)
    torch.testing.assert_close(lse.unbind()[1], reference.attention(*(each[1] for each in parts))[1].float())
    assert_each_alone(out, parts, 2e-5)


@pytest.mark.parametrize(
    ("layout", "parts", "words"),
    [
        (
            torch.strided,
            lambda: [leaves([3], 2, 8) + leaves([5], 2, 4) for _ in range(3)],
            "ragged head dim in query (4 to 8)",
        ),
        (
            torch.strided,
            lambda: [leaves([3], 2, 8), leaves([4, 5], 2, 8), leaves([4, 5], 2, 8)],
            "batches 1, 2 and 2",
        ),
        (
            torch.jagged,
            lambda: [leaves([3, 6], 2, 8), leaves([4], 2, 8), leaves([4], 2, 8)],
            "batches 2, 1 and 1",
        ),
    ],
)
def test_what_cannot_be_packed_runs_on_math_and_says_why(layout, parts, words):
    parts = parts()
    operands = [nest(each, layout) for each in parts]
    with sd.record() as calls:
        assert_each_alone(sd.scaled_dot_product_attention(*operands), parts, 2e-5)
    assert calls[0].backend is sd.SDPBackend.MATH
    assert words in dict(calls[0].rejections[sd.SDPBackend.CPU_ATTENTION])["nested"]
    with sd.sdpa_kernel("cpu"), pytest.raises(sd.NoBackendError, match="nested: got"):
        sd.scaled_dot_product_attention(*operands)


@LAYOUTS
def test_refused(layout):
    query, other = nest(leaves([3, 6], 2, 8), layout), nest(leaves([4, 5], 2, 8), layout)
    with pytest.raises(RuntimeError, match="no attn_mask"):
        sd.scaled_dot_product_attention(query, query, query, torch.zeros(1))
    with pytest.raises(RuntimeError, match=r"key length: \[3, 6\] and \[4, 5\]"):
        sd.scaled_dot_product_attention(query, query, other)
