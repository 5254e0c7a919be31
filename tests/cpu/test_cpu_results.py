"""The CPU backends against the reference."""

import math
import random
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from .cases import DIM, DTYPES, QKV, attend, by_backend, by_reference, check, make_call, output_gradient
from .patterns import PATTERNS, as_float

pytestmark = pytest.mark.usefixtures("backend")

LOWEST = torch.finfo(torch.float32).min
LAYOUTS = {
    "contiguous": lambda x: x,
    "heads inside rows": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "rows outermost": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "sliced": lambda x: torch.cat([x, x], 3)[..., : x.shape[3]],
    "one batch": lambda x: x[:1].expand(x.shape),
    "one head": lambda x: x[:, :1].expand(x.shape),
    "one token": lambda x: x[:, :, :1].expand(x.shape),
}


class Kind(NamedTuple):
    """What a kernel is compiled for."""

    dtype: torch.dtype
    mask: torch.dtype | None = None
    features: tuple[str, ...] = ()
    dims: tuple[int, int] = (DIM, DIM)


UNMASKED = [
    *(Kind(dtype, None, features) for dtype in DTYPES for features in ((), ("sinks",))),
    Kind(torch.float32, None, dims=(8, 3)),
]
KINDS = [
    *UNMASKED,
    *(Kind(dtype, mask) for dtype in DTYPES for mask in dict.fromkeys([torch.bool, dtype, torch.float32])),
    Kind(torch.float32, torch.bool, ("dropout_p",)),
    Kind(torch.float32, torch.bool, ("softcap",)),
    Kind(torch.float32, None, ("softcap", "alibi_slopes")),
    Kind(torch.float32, torch.float32, ("softcap", "sinks"), (8, 12)),
    Kind(torch.float64, torch.float64, ("alibi_slopes", "sinks"), (8, 3)),
    Kind(torch.bfloat16, torch.bool, ("alibi_slopes",), (8, 12)),
    Kind(torch.float16, torch.float32, ("dropout_p", "sinks"), (8, 3)),
]


def call_of(kind, batches, heads, rows, keys, spread, **fields):
    """`spread` is the scale in units of the usual one, so scores are of one size at any head dim."""
    features = {
        "sinks": torch.linspace(-1, 2, heads),
        "softcap": 2.0,
        "alibi_slopes": torch.linspace(0.01, 0.5, batches * heads).view(batches, heads),
        "dropout_p": 0.3,
    }
    fields |= {name: features[name] for name in kind.features}
    dim, value_dim = kind.dims
    fields["scale"] = spread * dim**-0.5
    return make_call(batches, heads, rows, keys, dim, value_dim=value_dim, dtype=kind.dtype, **fields)


@st.composite
def masks(draw, shape, kind):
    batches, heads, rows, keys = (draw(st.sampled_from([size, 1])) for size in shape)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    pattern = PATTERNS[draw(st.sampled_from(sorted(PATTERNS)))]
    mask = torch.stack([pattern(rows, keys, generator) for _ in range(batches * heads)])
    mask = mask.unflatten(0, (batches, heads))
    if kind.mask.is_floating_point:
        is_wide = kind.mask == torch.promote_types(kind.dtype, torch.float32)
        hidden = draw(st.sampled_from([-math.inf, *[torch.finfo(kind.mask).min] * is_wide]))
        mask = as_float(mask, hidden, kind.mask, generator)
    return draw(st.sampled_from([mask, mask.mT.contiguous().mT, mask.expand(shape)]))


@st.composite
def calls(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    batches, kv_heads, group = one_of(1, 2), one_of(2, 1), one_of(1, 3)
    rows, keys, kind = one_of(200, 130, 300, 7, 1), one_of(200, 333, 70, 5), one_of(*KINDS)
    heads = kv_heads * group
    fields = {
        "mask": kind.mask and draw(masks((batches, heads, rows, keys), kind)),
        "left": one_of(None, None, 3, 50),
        "right": one_of(None, 0, 5),
        "bottom_right": one_of(False, True),
        "seqused_k": one_of(None, None, torch.tensor([keys // 2, keys][:batches])),
        "spread": one_of(0.85, 0.85, 0.85, -1.4),
    }
    return call_of(kind, batches, heads, rows, keys, kv_heads=kv_heads, **fields)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(calls(), st.booleans())
def test_any_mask_with_any_keywords(call, mask_grad):
    check(call, mask_grad=mask_grad and call.attn_mask is not None and call.attn_mask.is_floating_point())


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("fields", [{}, {"dropout_p": 0.2}], ids=str)
def test_patterns_with_much_to_skip(pattern, fields):
    mask = PATTERNS[pattern](700, 900, torch.Generator().manual_seed(0))
    check(make_call(1, 4, 700, 900, kv_heads=2, mask=mask[None, None], **fields))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_in_each_dtype(pattern, dtype):
    mask = PATTERNS[pattern](500, 520, torch.Generator().manual_seed(0))
    check(make_call(1, 4, 500, 520, kv_heads=2, dtype=dtype, mask=mask[None, None]))


@pytest.mark.parametrize("axis", [0, 1])
def test_batches_or_heads_that_hide_opposite_keys(axis):
    window = PATTERNS["window"](600, 600, torch.Generator().manual_seed(0))[None, None]
    check(make_call(2, 2, 600, 600, mask=torch.cat([window, window.flip(3)], axis)))


@pytest.mark.parametrize("seed", range(24))
def test_narrow_windows(seed):
    one_of = random.Random(seed).choice
    fields = {"left": one_of([0, 15, 70]), "right": one_of([0, 0, 9]), "bottom_right": one_of([False, True])}
    fields |= {"spread": one_of([0.85, -1.4]), "kv_heads": one_of([4, 2])}
    call = call_of(one_of(UNMASKED), 2, 4, one_of([320, 401]), one_of([333, 500]), **fields)
    layout = LAYOUTS[one_of(list(LAYOUTS)[:5])]
    check(call._replace(query=layout(call.query), key=layout(call.key), value=layout(call.value)))


def test_keys_past_every_rows_window_are_not_read():
    call = make_call(1, 4, 320, 400, left=20, right=0)
    call.value[:, :, 320:] = math.nan
    assert by_backend(call)[0].isfinite().all()


@pytest.mark.parametrize("rows", [40, 600, 1300])
@pytest.mark.parametrize("scale", [0.2, 0.0, -0.2])
def test_causal_with_any_scale(rows, scale):
    check(make_call(1, 2, rows, rows + 30, right=0, scale=scale))


@pytest.mark.parametrize(
    ("dtype", "dim", "value_dim"),
    [*((dtype, DIM, DIM) for dtype in DTYPES), (torch.float32, 64, 64), (torch.bfloat16, 64, 32)],
)
@pytest.mark.parametrize(("kv_heads", "rows"), [(8, 1), (2, 1), (1, 3), (2, 3)])
def test_long_decode(dtype, dim, value_dim, kv_heads, rows):
    mask = torch.rand(1, 8, 1, 4100, generator=torch.Generator().manual_seed(0)) < 0.7
    fields = {"mask": mask, "right": 0, "bottom_right": True}
    check(make_call(1, 8, rows, 4100, dim, kv_heads=kv_heads, value_dim=value_dim, dtype=dtype, **fields))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "keys"), [(1, 300), (5, 300), (400, 400)])
def test_any_strides(layout, dtype, rows, keys):
    call = make_call(2, 4, rows, keys, kv_heads=1, dtype=dtype, right=0, bottom_right=True)
    arrange = LAYOUTS[layout]
    check(call._replace(query=arrange(call.query), key=arrange(call.key)))


@pytest.mark.parametrize("fields", [{}, {"left": 40, "right": 0}, {"softcap": 5.0}])
def test_expanded_and_transposed_output_gradients(fields):
    call = make_call(1, 4, 600, 600, **fields)
    dense = output_gradient(call)
    for strided in (dense[:1, :1, :1, :1].expand(dense.shape), dense.mT.contiguous().mT):
        torch.testing.assert_close(by_backend(call, strided), by_backend(call, strided.contiguous()))


def test_a_saved_output_may_come_back_in_another_layout():
    call = make_call(1, 2, 30, 40)
    grad_out = output_gradient(call)

    def moved(tensor):
        is_output = tensor.shape == grad_out.shape
        return tensor.mT.contiguous().mT if is_output and not torch.equal(tensor, call.query) else tensor

    with torch.autograd.graph.saved_tensors_hooks(moved, lambda tensor: tensor):
        found = by_backend(call, grad_out)
    torch.testing.assert_close(found, by_backend(call, grad_out))


@pytest.mark.parametrize("fields", [{}, {"sinks": torch.tensor([0.5, -math.inf])}, {"dropout_p": 0.5}])
def test_gradient_of_the_log_sum_exp(fields):
    check(make_call(2, 2, 150, 140, right=0, bottom_right=True, **fields), lse_grad=True)


@pytest.mark.parametrize("lse_grad", [False, True])
@pytest.mark.parametrize("bias", [[0.3923], [0.5, -math.inf, 2, 0, -1, 1, 3]], ids=["one", "for each row"])
def test_gradient_of_a_bias_that_all_keys_share(bias, lse_grad):
    call = make_call(1, 1, 7, 70, mask=torch.tensor(bias).view(1, 1, -1, 1), scale=-1.4 * DIM**-0.5)
    check(call, lse_grad=lse_grad, mask_grad=True)


@pytest.mark.parametrize("fields", [{}, {"left": 40, "right": 0}, {"softcap": 5.0}])
@pytest.mark.parametrize("only", range(3))
def test_a_gradient_is_the_same_when_it_is_the_only_one(fields, only):
    call = make_call(1, 4, 500, 500, **fields)
    grad_out, leaf = output_gradient(call), call.qkv[only].detach().requires_grad_()
    out, _ = attend(call._replace(**{QKV[only]: leaf}))
    assert torch.equal(*torch.autograd.grad(out, leaf, grad_out), by_backend(call, grad_out)[2 + only])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [4, 600])
def test_causal_in_half_precision(dtype, rows):
    check(make_call(1, 4, rows, 600, dtype=dtype, right=0, bottom_right=True))


@pytest.mark.parametrize("fields", [{}, {"dropout_p": 0.2}, {"softcap": 4.0}])
@pytest.mark.parametrize("rows", [2, 700])
def test_thread_count_changes_only_rounding(fields, rows):
    mask = PATTERNS["blocks"](rows, 1500, torch.Generator().manual_seed(0))[None, None]
    call = make_call(1, 8, rows, 1500, kv_heads=1, mask=mask, **fields)
    grad_out = output_gradient(call)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3, 3):
            torch.set_num_threads(count)
            results.append(by_backend(call, grad_out))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[0], results[1])
    torch.testing.assert_close(results[1], results[2], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "fields"),
    [*((dtype, {}) for dtype in DTYPES), *((dtype, {"dropout_p": 0.2}) for dtype in DTYPES[1:3])],
)
def test_unused_keys_are_never_read(dtype, fields):
    used = torch.tensor([0, 90, 90, 200, 0])
    call = make_call(5, 2, 70, 200, dtype=dtype, seqused_k=used, sinks=torch.ones(2), **fields)
    unused = torch.arange(200)[:, None] >= used.view(5, 1, 1, 1)
    key, value = (x.masked_fill(unused, math.nan) for x in (call.key, call.value))
    check(call._replace(key=key, value=value))


class TestSpecialValues:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("rows", [1, 900])
    def test_rows_of_finfo_min_are_the_mean_of_the_values(self, dtype, rows):
        wide = torch.promote_types(dtype, torch.float32)
        live = torch.ones(rows, 900, dtype=torch.bool).tril().triu(-50)
        live[: rows // 9 + 1] = False
        mask = torch.zeros(1, 1, rows, 900, dtype=wide).masked_fill(~live, torch.finfo(wide).min)
        check(make_call(1, 2, rows, 900, dtype=dtype, mask=mask))

    @pytest.mark.parametrize("rows", [3, 700])
    def test_float32_mask_beside_float64(self, rows):
        mask = torch.randn(2, 1, rows, 267, generator=torch.Generator().manual_seed(0))
        check(make_call(2, 4, rows, 267, dtype=torch.float64, mask=mask))

    def test_huge_scores(self):
        call = make_call(1, 1, 32, 32)
        check(call._replace(query=call.query * 1000, key=call.key * 1000))

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(("rows", "keys"), [(2, 4), (2, 40), (900, 900)])
    @pytest.mark.parametrize("fields", [{}, {"right": 0}, {"left": 5, "right": 0}, {"softcap": 3.0}])
    def test_a_nan_query_spoils_its_row_alone(self, dtype, rows, keys, fields):
        call = make_call(1, 2, rows, keys, dtype=dtype, **fields)
        call.query[0, 1, 1, 0] = math.nan
        assert torch.equal(by_backend(call)[0].isnan(), by_reference(call)[0].isnan())

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("entry", [math.inf, math.nan])
    @pytest.mark.parametrize("size", [40, 900])
    @pytest.mark.parametrize("right", [None, 0])
    def test_a_bad_mask_entry_spoils_a_row_that_sees_it(self, dtype, entry, size, right):
        mask = torch.full((1, 1, size, size), -math.inf, dtype=dtype).triu(1)
        mask[0, 0, 30, 2] = mask[0, 0, 3, size - 1] = entry
        call = make_call(1, 2, size, size, dtype=dtype, mask=mask, right=right)
        assert torch.equal(by_backend(call)[0].isnan(), by_reference(call)[0].isnan())

    def test_a_log_sum_exp_of_zero_is_not_taken_for_an_empty_row(self):
        mask = torch.tensor([[True, False], [False, False]])[None, None]
        _, lse = by_backend(make_call(1, 1, 2, 2, mask=mask, scale=0.0))
        assert lse.flatten().tolist() == [0, -math.inf]

    @pytest.mark.parametrize("right", [None, 0])
    def test_one_row_of_finfo_min_among_rows_that_skip_it(self, right):
        live = torch.ones(900, 900, dtype=torch.bool).tril().triu(-60)
        live[700] = False
        check(make_call(1, 2, 900, 900, mask=torch.where(live, 0, LOWEST)[None, None], right=right))

    def test_a_deep_entry_counts_where_a_score_outweighs_it(self):
        live = torch.ones(900, 900, dtype=torch.bool).tril().triu(-30)
        call = make_call(1, 4, 900, 900, mask=torch.where(live, 0, -1e4)[None, None], dtype=torch.float64)
        call.key[:, :, 700] = 5000 * call.query[:, :, 10].sign()
        torch.testing.assert_close(by_backend(call), by_reference(call))

    def test_a_deep_entry_counts_where_the_band_hides_all_better_ones(self):
        mask = torch.full((900, 900), LOWEST).tril()[None, None]
        check(make_call(1, 4, 900, 900, mask=mask, right=0))
