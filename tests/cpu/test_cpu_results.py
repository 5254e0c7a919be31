"""The engine against the reference, on every path."""

import math
import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sdpa_dispatch.backends.cpu import aten, budgets, cover, engine, precision, stacks
from sdpa_dispatch_kernels.call import Wanted

from .cases import DTYPES, by_engine, by_reference, check, make_call, output_gradient
from .patterns import PATTERNS, as_float

pytestmark = pytest.mark.usefixtures("eager_to_split")

LAYOUTS = {
    "contiguous": lambda x: x,
    "heads inside rows": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "rows outermost": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "sliced": lambda x: torch.cat([x, x], 3)[..., : x.shape[3]],
    "one batch": lambda x: x[:1].expand(x.shape),
    "one head": lambda x: x[:, :1].expand(x.shape),
    "one token": lambda x: x[:, :, :1].expand(x.shape),
}


@st.composite
def masks(draw, shape, dtype):
    batches, heads, rows, keys = (draw(st.sampled_from([size, 1])) for size in shape)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    pattern = PATTERNS[draw(st.sampled_from(sorted(PATTERNS)))]
    mask = torch.stack([pattern(rows, keys, generator) for _ in range(batches * heads)])
    mask = mask.unflatten(0, (batches, heads))
    form = draw(st.sampled_from(["bool", "-inf", "finfo.min"]))
    if form == "-inf":
        mask = as_float(mask, -math.inf, draw(st.sampled_from([dtype, torch.float32])), generator)
    elif form == "finfo.min":
        wide = torch.promote_types(dtype, torch.float32)
        mask = as_float(mask, torch.finfo(wide).min, wide, generator)
    return draw(st.sampled_from([mask, mask.mT.contiguous().mT, mask.expand(shape)]))


@st.composite
def calls(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    batches, kv_heads, group = one_of(1, 2), one_of(2, 1), one_of(1, 3)
    rows, keys, dtype = one_of(200, 130, 300, 7, 1), one_of(200, 333, 70, 5), one_of(*DTYPES)
    heads = kv_heads * group
    fields = {
        "mask": draw(masks((batches, heads, rows, keys), dtype)) if one_of(True, True, False) else None,
        "left": one_of(None, None, 3, 50),
        "right": one_of(None, 0, 5),
        "bottom_right": one_of(False, True),
        "seqused_k": one_of(None, None, torch.tensor([keys // 2, keys + 9][:batches])),
        "sinks": one_of(None, None, torch.linspace(-1, 2, heads)),
        "scale": one_of(0.3, 0.3, 0.3, -0.5),
    }
    slopes = torch.linspace(0.01, 0.5, batches * heads).view(batches, heads)
    fields |= one_of({}, {}, {}, {}, {"softcap": 2.0}, {"alibi_slopes": slopes}, {"dropout_p": 0.3})
    value_dim = one_of(8, 8, 3, 12)
    return make_call(
        batches, heads, rows, keys, 8, kv_heads=kv_heads, value_dim=value_dim, dtype=dtype, **fields
    )


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(calls(), st.booleans(), st.booleans())
def test_any_mask_with_any_keywords(call, small_pieces, mask_grad):
    with pytest.MonkeyPatch.context() as patch:
        # With calls this cheap, small sizes get the plans that large ones would.
        patch.setattr(budgets, "PLANNING", 0)
        patch.setattr(cover, "CALL", 2000)
        patch.setattr(cover, "_SPAN", 10)
        if small_pieces:
            patch.setattr(budgets, "BIAS_ENTRIES", 3000)
            patch.setattr(budgets, "TALL", 40)
            patch.setattr(budgets, "CHUNK_PER_THREAD", 500)
        check(call, mask_grad=mask_grad and call.attn_mask is not None and call.attn_mask.is_floating_point())


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("fields", [{}, {"dropout_p": 0.2}], ids=["fused", "tiled"])
def test_patterns_at_a_size_that_is_planned(pattern, fields):
    mask = PATTERNS[pattern](700, 900, torch.Generator().manual_seed(0))
    check(make_call(1, 4, 700, 900, 32, kv_heads=2, mask=mask[None, None], **fields))


@pytest.mark.parametrize("seed", range(24))
def test_windows_whose_blocks_are_stacked(monkeypatch, seed):
    monkeypatch.setattr(budgets, "PLANNING", 0)
    monkeypatch.setattr(cover, "CALL", 2000)
    monkeypatch.setattr(stacks, "STACK_ROWS", 96)
    monkeypatch.setattr(stacks, "Stack", mock.Mock(wraps=stacks.Stack))
    one_of = random.Random(seed).choice
    fields = {"left": one_of([0, 15, 70]), "right": one_of([0, 0, 9]), "bottom_right": one_of([False, True])}
    fields |= {"sinks": one_of([None, torch.linspace(-1, 2, 4)]), "scale": one_of([0.3, -0.5])}
    fields |= {"kv_heads": one_of([4, 2]), "value_dim": one_of([8, 3]), "dtype": one_of(DTYPES)}
    call = make_call(2, 4, one_of([320, 401]), one_of([333, 500]), 8, **fields)
    layout = LAYOUTS[one_of(list(LAYOUTS)[:5])]
    check(call._replace(query=layout(call.query), key=layout(call.key), value=layout(call.value)))
    assert stacks.Stack.called


def test_a_stack_reads_no_key_that_no_row_sees(monkeypatch):
    monkeypatch.setattr(budgets, "PLANNING", 0)
    monkeypatch.setattr(cover, "CALL", 2000)
    call = make_call(1, 4, 320, 400, 8, left=20, right=0)
    call.value[:, :, 320:] = math.nan
    assert by_engine(call)[0].isfinite().all()


@pytest.mark.parametrize("rows", [40, 600, 1300])
@pytest.mark.parametrize("scale", [0.2, 0.0, -0.2])
def test_causal_with_any_scale(rows, scale):
    check(make_call(1, 2, rows, rows + 30, 16, right=0, scale=scale))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kv_heads", "value_dim", "rows"), [(8, 64, 1), (2, 64, 1), (1, 64, 3), (2, 32, 3)])
def test_long_decode(dtype, kv_heads, value_dim, rows):
    mask = torch.rand(1, 8, 1, 4100, generator=torch.Generator().manual_seed(0)) < 0.7
    fields = {"mask": mask, "right": 0, "bottom_right": True}
    check(make_call(1, 8, rows, 4100, 64, kv_heads=kv_heads, value_dim=value_dim, dtype=dtype, **fields))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "keys"), [(1, 300), (5, 300), (400, 400)])
def test_any_strides(layout, dtype, rows, keys):
    call = make_call(2, 4, rows, keys, 16, kv_heads=1, dtype=dtype, right=0, bottom_right=True)
    arrange = LAYOUTS[layout]
    check(call._replace(query=arrange(call.query), key=arrange(call.key)))


@pytest.mark.parametrize("fields", [{}, {"left": 40, "right": 0}, {"softcap": 5.0}])
def test_expanded_and_transposed_output_gradients(fields):
    call = make_call(1, 4, 600, 600, 32, **fields)
    dense = output_gradient(call)
    for strided in (dense[:1, :1, :1, :1].expand(dense.shape), dense.mT.contiguous().mT):
        torch.testing.assert_close(by_engine(call, strided), by_engine(call, strided.contiguous()))


def test_a_saved_output_may_come_back_in_another_layout():
    call = make_call(1, 2, 30, 30, 8)
    result, grad_out = engine.ON_THE_CPU.forward(call, True), output_gradient(call)
    moved = result._replace(out=result.out.mT.contiguous().mT)
    gradients = engine.ON_THE_CPU.backward(call, moved, grad_out, None, Wanted(True, True, True, False))
    torch.testing.assert_close(gradients[:3], by_engine(call, grad_out)[2:])


@pytest.mark.parametrize("fields", [{}, {"sinks": torch.tensor([0.5, -math.inf])}, {"dropout_p": 0.5}])
def test_gradient_of_the_log_sum_exp(fields):
    check(make_call(2, 2, 150, 140, 8, right=0, bottom_right=True, **fields), lse_grad=True)


@pytest.mark.parametrize("fields", [{}, {"left": 40, "right": 0}, {"softcap": 5.0}])
@pytest.mark.parametrize("only", range(3))
def test_only_wanted_gradients_are_returned(fields, only):
    call = make_call(1, 4, 500, 500, 32, **fields)
    grad_out = output_gradient(call)
    wanted = Wanted(*(index == only for index in range(4)))
    gradients = engine.ON_THE_CPU.backward(
        call, engine.ON_THE_CPU.forward(call, True), grad_out, None, wanted
    )
    assert [gradient is not None for gradient in gradients] == list(wanted)
    assert torch.equal(gradients[only], by_engine(call, grad_out)[2 + only])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("rows", [4, 600])
def test_half_precision_is_converted_only_without_a_fast_path(monkeypatch, dtype, is_fast, rows):
    seen = set()
    operator = aten.cpu_forward

    def spy(query, *arguments, **keywords):
        seen.add(query.dtype)
        return operator(query, *arguments, **keywords)

    monkeypatch.setattr(precision, "has_fast_products", lambda _: is_fast)
    monkeypatch.setattr(aten, "cpu_forward", spy)
    check(make_call(1, 4, rows, 600, 32, dtype=dtype, right=0, bottom_right=True))
    assert seen == {dtype if is_fast else torch.float32}


@pytest.mark.parametrize("fields", [{}, {"dropout_p": 0.2}, {"softcap": 4.0}])
@pytest.mark.parametrize("rows", [2, 700])
def test_thread_count_changes_only_rounding(fields, rows):
    mask = PATTERNS["blocks"](rows, 1500, torch.Generator().manual_seed(0))[None, None]
    call = make_call(1, 8, rows, 1500, 32, kv_heads=1, mask=mask, **fields)
    grad_out = output_gradient(call)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3, 3):
            torch.set_num_threads(count)
            results.append(by_engine(call, grad_out))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[0], results[1])
    torch.testing.assert_close(results[1], results[2], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fields", [{}, {"dropout_p": 0.2}])
def test_unused_keys_are_never_read(dtype, fields):
    used = torch.tensor([0, 90, 90, 500, -3])
    call = make_call(5, 2, 70, 200, 8, dtype=dtype, seqused_k=used, sinks=torch.ones(2), **fields)
    unused = torch.arange(200)[:, None] >= used.view(5, 1, 1, 1)
    key, value = (x.masked_fill(unused, math.nan) for x in (call.key, call.value))
    check(call._replace(key=key, value=value))


class TestFaultsOfTheFusedOperator:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("rows", [1, 900])
    def test_rows_of_finfo_min_are_the_mean_of_the_values(self, dtype, rows):
        wide = torch.promote_types(dtype, torch.float32)
        live = torch.ones(rows, 900, dtype=torch.bool).tril().triu(-50)
        live[: rows // 9 + 1] = False
        mask = torch.zeros(1, 1, rows, 900, dtype=wide).masked_fill(~live, torch.finfo(wide).min)
        check(make_call(1, 2, rows, 900, 32, dtype=dtype, mask=mask))

    @pytest.mark.parametrize("rows", [3, 700])
    def test_float32_mask_beside_float64(self, rows):
        mask = torch.randn(2, 1, rows, 267, generator=torch.Generator().manual_seed(0))
        check(make_call(2, 4, rows, 267, 16, dtype=torch.float64, mask=mask))

    def test_huge_scores(self):
        call = make_call(1, 1, 32, 32, 48)
        check(call._replace(query=call.query * 1000, key=call.key * 1000))

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(("rows", "keys"), [(2, 4), (2, 40), (900, 900)])
    @pytest.mark.parametrize("fields", [{}, {"right": 0}, {"left": 5, "right": 0}, {"softcap": 3.0}])
    def test_a_nan_query_spoils_its_row_alone(self, dtype, rows, keys, fields):
        call = make_call(1, 2, rows, keys, 16, dtype=dtype, **fields)
        call.query[0, 1, 1, 0] = math.nan
        assert torch.equal(by_engine(call)[0].isnan(), by_reference(call)[0].isnan())

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("entry", [math.inf, math.nan])
    @pytest.mark.parametrize("size", [40, 900])
    @pytest.mark.parametrize("right", [None, 0])
    def test_a_bad_mask_entry_spoils_a_row_that_sees_it(self, dtype, entry, size, right):
        mask = torch.full((1, 1, size, size), -math.inf, dtype=dtype).triu(1)
        mask[0, 0, 30, 2] = mask[0, 0, 3, size - 1] = entry
        call = make_call(1, 2, size, size, 16, dtype=dtype, mask=mask, right=right)
        assert torch.equal(by_engine(call)[0].isnan(), by_reference(call)[0].isnan())

    def test_a_log_sum_exp_of_zero_is_not_taken_for_an_empty_row(self):
        mask = torch.tensor([[True, False], [False, False]])[None, None]
        _, lse = by_engine(make_call(1, 1, 2, 2, 8, mask=mask, scale=0.0))
        assert lse.flatten().tolist() == [0, -math.inf]
