"""Everything that torch's call accepts."""

import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import sdpa_dispatch as sd
from support import reference
from support.conformance import (
    EXACT,
    MASKLESS,
    OURS,
    RUNNABLE,
    assert_close,
    conform,
    declaration,
    device_of,
    operands,
    prepared,
    usual_dtype,
)

attention = sd.scaled_dot_product_attention
MASKED = [backend for backend in RUNNABLE if backend not in MASKLESS]

# The dimensions before the length, of query, key and value.
FRONTS = [
    ((), (), ()),
    ((3,), (3,), (3,)),
    ((2, 2, 3), (2, 2, 3), (2, 2, 3)),
    ((2, 3), (3,), ()),
    ((), (2, 3), (2, 1)),
    ((1, 3), (2, 3), (1, 1)),
    ((2, 1), (2, 3), (2, 3)),
    ((1, 1), (1, 1), (2, 3)),
    ((2, 1, 3), (1, 2, 1), (3,)),
]


def shaped(fronts, rows=5, keys=7, dim=8):
    lengths = (rows, keys, keys)
    tensors = (torch.randn(*front, length, dim) for front, length in zip(fronts, lengths, strict=True))
    return dict(zip(("query", "key", "value"), tensors, strict=True))


@pytest.mark.parametrize("fronts", FRONTS, ids=str)
@pytest.mark.parametrize("backend", RUNNABLE)
def test_ranks_and_broadcasts(backend, fronts):
    conform(backend, usual_dtype(backend), shaped(fronts))


@pytest.mark.parametrize("backend", RUNNABLE)
def test_key_and_value_heads_that_differ(backend):
    conform(backend, usual_dtype(backend), {**shaped(((2, 12), (2, 2), (2, 3))), "enable_gqa": True})


@pytest.mark.parametrize("backend", OURS)
def test_keywords_follow_the_batch_dimensions(backend):
    keywords = {"seqused_k": torch.tensor([[7, 3], [0, 5]]), "alibi_slopes": torch.rand(2, 2, 3)}
    keywords |= {"sinks": torch.randn(3), "return_lse": True}
    conform(backend, usual_dtype(backend), {**shaped(FRONTS[2]), **keywords})
    if backend != "flash":
        conform(
            backend,
            usual_dtype(backend),
            {**shaped(FRONTS[2]), **keywords, "attn_mask": torch.randn(2, 1, 1, 5, 7)},
        )


@pytest.mark.parametrize(
    "shape",
    [(), (7,), (5, 7), (3, 1, 7), (2, 1, 5, 7), (2, 1, 1, 5, 7), (2, 2, 3, 5, 7), (1, 1, 1, 5, 1)],
    ids=str,
)
@pytest.mark.parametrize("backend", MASKED)
def test_masks_of_any_rank(backend, shape):
    arguments = {**shaped(FRONTS[2]), "attn_mask": torch.randn(shape, dtype=torch.float64)}
    conform(backend, usual_dtype(backend), arguments, ["query", "attn_mask"] if backend in OURS else None)


MASK_LAYOUTS = {
    "transposed": lambda: (torch.rand(43, 37) < 0.6).T,
    "expanded": lambda: (torch.rand(43) < 0.6).expand(2, 2, 37, 43),
    "offset": lambda: torch.randn(2, 1, 40, 50, dtype=torch.float64)[:, :, 3:, 7:],
    "stepped": lambda: (torch.rand(37, 86) < 0.6)[:, ::2],
}


@pytest.mark.parametrize("layout", MASK_LAYOUTS)
@pytest.mark.parametrize("backend", MASKED)
def test_mask_layouts_combine_with_is_causal(backend, layout):
    arguments = {**operands(rows=37, keys=43), "attn_mask": MASK_LAYOUTS[layout](), "is_causal": True}
    conform(backend, usual_dtype(backend), arguments)


LAYOUTS = {
    "last stride 2": lambda b, h, n, e: torch.randn(b, h, n, 2 * e)[..., ::2],
    "length innermost": lambda b, h, n, e: torch.randn(b, h, e, n).mT,
    "length first": lambda b, h, n, e: torch.randn(n, b, h, e).permute(1, 2, 0, 3),
    "off alignment": lambda b, h, n, e: torch.randn(b, h, n, e + 3)[..., 3:],
    "expanded": lambda b, h, n, e: torch.randn(1, 1, n, e).expand(b, h, n, e),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("backend", RUNNABLE)
def test_any_strides(backend, layout):
    tensors = (LAYOUTS[layout](2, 2, length, 16) for length in (35, 9, 9))
    conform(backend, usual_dtype(backend), dict(zip(("query", "key", "value"), tensors, strict=True)))


def stored_as(order, tensor, step=1):
    """The same values, with batches, heads and rows in this order in memory."""
    stored = tensor.permute(*order, 3).repeat_interleave(step, 3).contiguous()
    return stored[..., ::step].movedim((0, 1, 2), order)


@pytest.mark.parametrize(
    ("order", "step"),
    [((0, 2, 1), 2), ((2, 0, 1), 2), *((order, 1) for order in itertools.permutations(range(3)))],
    ids=str,
)
@pytest.mark.parametrize("backend", RUNNABLE)
def test_output_has_the_querys_layout(backend, order, step):
    arguments = operands(heads=4, kv_heads=2)
    arguments["query"] = stored_as(order, arguments["query"], step)
    gradients = None if order == (2, 0, 1) else ()
    out = conform(backend, usual_dtype(backend), arguments, gradients)["out"]
    is_torchs_own = backend in ("native", "cudnn") and out.is_cuda and order == (0, 1, 2)
    assert is_torchs_own or out.permute(*order, 3).is_contiguous()


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("backend", [each for each in RUNNABLE if each != "cudnn"])
def test_length_first_operands_of_uneven_lengths(backend, heads):
    arguments = {name: stored_as((2, 0, 1), each) for name, each in operands(heads=heads).items()}
    out = conform(backend, usual_dtype(backend), {**arguments, "seqused_k": torch.tensor([23, 7])})["out"]
    assert out.permute(2, 0, 1, 3).is_contiguous()


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        (backend, dtype)
        for backend in ("math", "cpu", "efficient")
        for dtype in declaration(backend).dtypes
        if dtype != torch.float32
    ],
    ids=str,
)
def test_float32_mask_with_another_query_dtype(backend, dtype):
    arguments = {**operands(heads=4, rows=3, keys=67, dim=8), "attn_mask": torch.randn(3, 67)}
    conform(backend, dtype, arguments)


@pytest.mark.parametrize("size", ["batch", "heads", "rows", "keys", "dim", "value_dim"])
def test_sizes_of_zero(size):
    arguments = operands(**{"value_dim": 16, size: 0})
    got = conform(None, torch.float32, {**arguments, "return_lse": True})
    if size == "dim":
        torch.testing.assert_close(
            got["out"].cpu(), arguments["value"].mean(2, keepdim=True).expand(2, 2, 19, 16)
        )
    else:
        assert not got["out"].any()


@pytest.mark.parametrize("is_float", [False, True])
@pytest.mark.parametrize("backend", MASKED)
def test_a_row_with_no_key_gives_zeros(backend, is_float):
    mask = torch.ones(19, 23, dtype=torch.bool)
    mask[[0, 11]] = False
    got = conform(
        backend, usual_dtype(backend), {**operands(), "attn_mask": mask.double().log() if is_float else mask}
    )
    assert not got["out"][:, :, [0, 11]].any() and not got["dquery"][:, :, [0, 11]].any()


@pytest.mark.parametrize("entry", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("backend", ["math", "cpu", "efficient"])
def test_nan_or_infinity_in_a_mask_reaches_its_row(backend, dtype, entry):
    mask = torch.zeros(19, 23, dtype=torch.float64)
    mask[4, 20] = entry
    assert conform(backend, dtype, {**operands(), "attn_mask": mask}, [])["out"][:, :, 4].isnan().all()


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("rows", "keys"), [(5, 9), (9, 5), (7, 7)])
@pytest.mark.parametrize(
    ("bias", "align"), [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")]
)
@pytest.mark.parametrize("backend", [*EXACT, "native"])
def test_causal_bias_objects(backend, bias, align, rows, keys):
    arguments = prepared(operands(rows=rows, keys=keys), backend, torch.float16)
    with sd.sdpa_kernel(backend):
        got = attention(**arguments, attn_mask=bias(rows, keys))
    exact, plain = (
        reference.attention(**arguments, is_causal=True, align=align, dtype=dtype)[0]
        for dtype in (torch.float64, torch.float16)
    )
    assert_close("out", got, exact, plain, torch.float16)


@pytest.mark.parametrize("backend", RUNNABLE)
def test_autocast(backend):
    device = device_of(backend)
    query, key, value = (tensor.to(device).requires_grad_() for tensor in operands().values())
    with sd.sdpa_kernel(backend):
        with torch.autocast(device, torch.bfloat16):
            got = attention(query, key.half(), value)
            (gradient,) = torch.autograd.grad(got.sum(), query)
        expected = attention(query.bfloat16(), key.half().bfloat16(), value.bfloat16())
    assert torch.equal(got, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), query)[0], atol=0.03, rtol=0)


def test_autocast_leaves_float64_alone():
    query = torch.randn(1, 1, 4, 8, dtype=torch.float64)
    with torch.autocast("cpu"):
        assert attention(query, query, query).dtype == torch.float64


def test_meta_and_fake_tensors_give_shapes():
    def shapes(device):
        query = torch.empty(2, 4, 300, 8, device=device, requires_grad=True)
        value = torch.empty(2, 4, 300, 6, device=device)
        mask, used = (
            torch.empty(300, 300, dtype=torch.bool, device=device),
            torch.empty(2, dtype=torch.int32, device=device),
        )
        out, lse = attention(query, query, value, mask, 0.1, seqused_k=used, return_lse=True)
        return out.shape, lse.shape, torch.autograd.grad(out.sum(), query)[0].shape

    expected = ((2, 4, 300, 6), (2, 4, 300), (2, 4, 300, 8))
    assert shapes("meta") == expected
    with FakeTensorMode():
        assert shapes("cpu") == expected


@pytest.mark.parametrize("backend", ["math", "cpu", "tiled", "efficient", "native"])
@pytest.mark.parametrize("habit", ["refilled", "made under inference_mode"])
def test_backward_does_not_need_the_callers_bool_mask(backend, habit):
    arguments = prepared(operands(), backend, torch.float32)
    leaves = [each.requires_grad_() for each in arguments.values()]
    with torch.inference_mode(habit != "refilled"):
        mask = (torch.rand(19, 23, device=leaves[0].device) < 0.7).expand(2, 2, -1, -1)
    expected = torch.autograd.grad(
        torch.nn.functional.scaled_dot_product_attention(*leaves, mask).sum(), leaves
    )
    with sd.sdpa_kernel(backend):
        out = sd.scaled_dot_product_attention(*leaves, mask)
    if habit == "refilled":
        mask[0, 0].fill_(True)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), leaves), expected)
