"""Packed and paged calls, against the reference on each sequence alone."""

import inspect
import itertools

import pytest
import torch
from torch.nn.attention import varlen as torch_varlen

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from support import reference
from support.conformance import assert_close, checked, device_of, dropout_pattern, results, usual_dtype

SERVING = ("math", "cpu", "tiled", "flash")


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def each_alone(
    precision, row_counts, key_counts, query, key, value, used=None, alibi_slopes=None, **keywords
):
    parts = []
    splits = (query.split(row_counts), key.split(key_counts), value.split(key_counts))
    for index, operands in enumerate(zip(*splits, strict=True)):
        own = {"alibi_slopes": None if alibi_slopes is None else alibi_slopes[index]}
        own["seqused_k"] = None if used is None else used[index]
        operands = (operand.transpose(0, 1) for operand in operands)
        parts.append(
            reference.attention(*operands, **{"align": "bottom_right", **keywords}, **own, dtype=precision)
        )
    return torch.cat([out.transpose(0, 1) for out, _ in parts]), torch.cat([lse for _, lse in parts], 1)


def compare(backend, ours, definition, arguments, gradients):
    dtype, upstreams = arguments["query"].dtype, {}

    def upstream(name, like):
        return upstreams.setdefault(name, torch.randn_like(like)).to(like.dtype)

    with sd.sdpa_kernel(backend), checked(backend), sd.record() as calls:
        got = results(ours, arguments, gradients, upstream)
    assert [call.backend.value for call in calls] == [backend]
    wide = {name: each.double() for name, each in arguments.items()}
    exact = results(lambda **tensors: definition(torch.float64, **tensors), wide, gradients, upstream)
    plain = results(lambda **tensors: definition(dtype, **tensors), arguments, gradients, upstream)
    for name in exact:
        assert_close(name, got[name], exact[name], plain[name], dtype)


KEYWORDS = {
    "full": {},
    "causal": {"window_size": (-1, 0)},
    "window": {"window_size": (20, 3), "softcap": 2.0},
    "top left": {"is_causal": True, "align": "top_left", "scale": 0.4},
}
LENGTHS = {
    "training": ([140, 0, 1, 37], [140, 0, 1, 37]),
    "cross": ([5, 70, 0, 9], [131, 20, 6, 0]),
    "decode": ([1, 1, 2, 1], [300, 1, 65, 7]),
}


@pytest.mark.parametrize("keywords", KEYWORDS)
@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("backend", [*SERVING, "hopper"])
def test_packed(backend, lengths, keywords):
    (rows, keys), keywords, device = LENGTHS[lengths], dict(KEYWORDS[keywords]), device_of(backend)
    shapes = {"query": (sum(rows), 4, 16), "key": (sum(keys), 2, 16), "value": (sum(keys), 2, 24)}
    arguments = {name: torch.randn(shape).to(device, usual_dtype(backend)) for name, shape in shapes.items()}
    if "softcap" in keywords:
        arguments["sinks"] = torch.randn(4, device=device)
    if "softcap" in keywords and backend != "hopper":
        keywords["alibi_slopes"] = torch.rand(4, 4, device=device) / 4
    packing = {
        "cu_seq_q": offsets(rows, device),
        "cu_seq_k": offsets(keys, device).long(),
        "max_q": max(rows),
        "max_k": max(keys) + 3,
    }
    compare(
        backend,
        lambda **tensors: sd.varlen_attn(
            **tensors, **packing, **keywords, enable_gqa=True, return_aux=torch_varlen.AuxRequest(lse=True)
        ),
        lambda precision, **tensors: each_alone(
            precision, rows, keys, **tensors, **keywords, enable_gqa=True
        ),
        arguments,
        list(arguments),
    )


@pytest.mark.parametrize("backend", [*SERVING, "hopper"])
def test_seqused_k_and_tokens_of_no_sequence(backend):
    device = device_of(backend)
    query, key = (torch.randn(length, 2, 16).to(device, usual_dtype(backend)) for length in (9, 30))
    used, keys = torch.tensor([4, 11], device=device), [10, 20]
    key[4:10] = key[21:] = torch.nan
    with sd.sdpa_kernel(backend), checked(backend):
        out = sd.varlen_attn(
            query, key, key, offsets([3, 4], device), offsets(keys, device), 4, 20, seqused_k=used
        )
    expected, _ = each_alone(torch.float64, [3, 4], keys, query[:7], key, key, used)
    plain, _ = each_alone(query.dtype, [3, 4], keys, query[:7], key, key, used)
    assert_close("out", out[:7], expected, plain, query.dtype)
    assert not out[7:].any()


@pytest.mark.parametrize(
    ("page_size", "index_dtype", "kind"),
    [(1, torch.int64, None), (5, torch.int32, None), (16, torch.int32, "int8"), (256, torch.int64, "uint4")],
    ids=str,
)
@pytest.mark.parametrize("rows", [[1, 1, 1], [40, 1, 0]], ids=["decode", "mixed"])
@pytest.mark.parametrize("backend", SERVING)
def test_paged(backend, rows, page_size, index_dtype, kind):
    keys, device, dtype = [141, 17, 0], device_of(backend), usual_dtype(backend)
    width = -(-max(keys) // page_size) + 1
    table = torch.randperm(3 * width).view(3, width)
    pools = [torch.full((3 * width, page_size, 2, 16), torch.nan, dtype=dtype) for _ in range(2)]
    positions = torch.cat([torch.arange(count) for count in keys])
    slots = (
        table[torch.arange(3).repeat_interleave(torch.tensor(keys)), positions // page_size],
        positions % page_size,
    )
    if kind:
        pools = [sd.quantize(pool, kind) for pool in pools]
    for pool in pools:
        pool[slots] = torch.randn(sum(keys), 2, 16, dtype=dtype)
    key, value = (pool[slots].dequantize() if kind else pool[slots] for pool in pools)
    table[torch.arange(width) * page_size >= torch.tensor(keys)[:, None]] = -(2**30)
    paging = {
        "block_table": table.to(device, index_dtype),
        "seqused_k": torch.tensor(keys, device=device, dtype=index_dtype),
    }
    keywords = {"window_size": (100, 0), "enable_gqa": True}
    compare(
        backend,
        lambda query: sd.varlen_attn(
            query,
            *(pool.to(device) for pool in pools),
            offsets(rows, device),
            None,
            max(rows),
            max(keys),
            **paging,
            **keywords,
            return_lse=True,
        ),
        lambda precision, query: each_alone(
            precision, rows, keys, query, key.to(device), value.to(device), **keywords
        ),
        {"query": torch.randn(sum(rows), 4, 16).to(device, dtype)},
        [],
    )


def test_torchs_parameters_come_first():
    ours, theirs = (inspect.signature(f).parameters for f in (sd.varlen_attn, torch_varlen.varlen_attn))
    assert list(ours)[:7] == list(theirs)[:7]
    assert all(ours[name].default == parameter.default for name, parameter in theirs.items())


TOKENS, POOL = torch.zeros(6, 2, 8), torch.zeros(3, 4, 2, 8)
PACKED = {
    "query": TOKENS,
    "key": TOKENS,
    "value": TOKENS,
    "cu_seq_q": offsets([2, 4]),
    "cu_seq_k": offsets([2, 4]),
    "max_q": 4,
    "max_k": 8,
}
PAGED = {
    "key": POOL,
    "value": POOL,
    "block_table": torch.tensor([[0, 1], [2, 7]]),
    "seqused_k": torch.tensor([5, 4]),
}


def test_decisions_describe_packed_and_paged_calls():
    quantized = {"key": sd.quantize(POOL, "int8"), "value": sd.quantize(POOL, "int8"), "query": TOKENS.half()}
    decision = sd.explain_varlen(**PACKED | PAGED | quantized, device="h100")
    assert str(decision).startswith(
        "q (6, 2, 8) kv (3, 4, 2, 8) int8 float16 h100  seqused_k  packed 2 sequences  paged"
    )
    assert decision.backend is sd.SDPBackend.FLASH_ATTENTION and decision.output_shape == (6, 2, 8)
    checks = [check for check, _ in decision.rejections[sd.SDPBackend.EFFICIENT_ATTENTION]]
    assert checks == ["quantized"]


@pytest.mark.parametrize("lengths", [([0, 0], [2, 4]), ([2, 4], [0, 0]), ([], [])], ids=str)
def test_no_tokens(lengths):
    query, key = (torch.randn(sum(counts), 2, 8, requires_grad=True) for counts in lengths)
    out = sd.varlen_attn(query, key, key, *map(offsets, lengths), 4, 4)
    assert out.shape == query.shape and not out.any()
    assert not torch.autograd.grad(out.sum(), query)[0].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seq_q": torch.tensor([0, 4, 3])}, "cu_seq_q decreases from 4 to 3"),
        ({"cu_seq_k": torch.tensor([0, 4, 7])}, "cu_seq_k ends at 7, past the 6 tokens"),
        ({"cu_seq_k": torch.tensor([-1, 4, 6])}, "cu_seq_k starts at -1"),
        ({"cu_seq_k": offsets([6])}, r"cu_seq_k has shape \(2,\); it takes \(3,\)"),
        ({"cu_seq_k": None}, "cu_seq_k takes an int32 or int64 tensor"),
        ({"cu_seq_q": offsets([2, 4]).float()}, "cu_seq_q takes an int32 or int64 tensor, got float32"),
        ({"max_q": 3}, "max_q is 3, but the longest sequence has 4"),
        ({"max_k": 3}, "max_k is 3"),
        ({"seqused_k": torch.tensor([3, 1])}, r"seqused_k\[0\] is 3; it must lie between 0 and 2"),
        ({"query": POOL}, r"query must be \(tokens, heads, head dim\)"),
        ({"query": torch.zeros(6, 4, 8)}, "enable_gqa=True"),
        ({"value": torch.zeros(5, 2, 8)}, "key length"),
        ({"num_splits": -1}, "num_splits takes an int"),
        (
            PAGED | {"seqused_k": torch.tensor([5, 5])},
            r"block_table\[1, 1\] is page 7, outside the pool of 3",
        ),
        (PAGED | {"seqused_k": torch.tensor([9, 1])}, r"seqused_k\[0\] is 9"),
        (PAGED | {"seqused_k": None}, "block_table needs seqused_k"),
        (PAGED | {"key": TOKENS}, r"key must be \(pages, page size"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refused(change, message):
    with pytest.raises(ValueError, match=message):
        sd.varlen_attn(**PACKED | change)


@pytest.mark.parametrize("kind", [None, "fp8_e4m3"])
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("backend", SERVING)
def test_pages_behind_the_window_may_hold_anything(backend, rows, kind):
    device, dtype = device_of(backend), usual_dtype(backend)
    query, clean = (torch.randn(shape).to(device, dtype) for shape in ((rows, 2, 16), (15, 8, 2, 16)))
    table, unseen = torch.arange(15, device=device)[None], (120 - rows - 20) // 8
    dirty, wild = clean.clone(), table.clone()
    dirty[:unseen], wild[:, : unseen // 2] = torch.nan, -7

    def attend(pool, table):
        pool = sd.quantize(pool, kind) if kind else pool
        paging = {"block_table": table, "seqused_k": torch.tensor([120], device=device)}
        with sd.sdpa_kernel(backend), checked(backend):
            return sd.varlen_attn(
                query, pool, pool, offsets([rows], device), None, rows, 120, window_size=(20, 0), **paging
            )

    assert torch.equal(attend(dirty, wild), attend(clean, table))


def _compiled(function, tokens):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")(tokens)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.vjp(f, x),
        lambda f, x: torch.func.vmap(f)(x[None]),
        _compiled,
    ],
    ids=["jvp", "vjp", "vmap", "compile"],
)
def test_a_broken_bound_is_refused_under_any_transform(transform):
    starts = offsets([4, 6])
    with (
        sd.sdpa_kernel("math"),
        pytest.raises(ValueError, match="max_q is 4, but the longest sequence has 6"),
    ):
        transform(lambda x: sd.varlen_attn(x, x, x, starts, starts, 4, 6), torch.randn(10, 2, 8))


@pytest.mark.parametrize("lengths", [[0, 0], [3, 5], [2] * 300], ids=["none", "few", "many short"])
@pytest.mark.parametrize("backend", ["cpu", "math"])
def test_cost_follows_the_tokens_and_not_the_bounds(backend, lengths):
    tokens, starts = torch.randn(sum(lengths), 4, 16), offsets(lengths)
    with sd.sdpa_kernel([backend, "math"]):
        peak = peak_bytes(lambda: sd.varlen_attn(tokens, tokens, tokens, starts, starts, 8192, 8192), "cpu")
    assert peak < 2**16 + 20 * tokens.nbytes


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize("backend", [*SERVING, "efficient", "padded math"])
def test_dropout_is_that_of_a_batch_of_the_sequences(backend, align):
    lengths, name = [9, 0, 40, 9, 9], backend.removeprefix("padded ")
    device, keywords = device_of(name), {"is_causal": True, "dropout_p": 0.25, "align": align}
    arguments = {
        each: torch.randn(67, 2, 16).to(device, usual_dtype(name)) for each in ("query", "key", "value")
    }
    batch = torch.empty(5, 2, 40, 16, device=device)
    state, starts = torch.get_rng_state(), offsets(lengths, device)
    kept = dropout_pattern({"query": batch, "key": batch, "value": batch, "dropout_p": 0.25}, batch.device)

    def ours(**tensors):
        torch.set_rng_state(state)
        with sd.sdpa_kernel(name, repair=name == backend):
            return sd.varlen_attn(**tensors, cu_seq_q=starts, cu_seq_k=starts, max_q=40, max_k=40, **keywords)

    def definition(precision, **tensors):
        sequences = zip(*(each.transpose(0, 1).split(lengths, 1) for each in tensors.values()), strict=True)
        outs = [
            reference.attention(*own, **keywords, kept=kept[index, :, :length, :length], dtype=precision)[0]
            for index, (own, length) in enumerate(zip(sequences, lengths, strict=True))
        ]
        return torch.cat(outs, 1).transpose(0, 1)

    compare(name, ours, definition, arguments, list(arguments))


@pytest.mark.parametrize(
    "keywords", [{}, {"is_causal": True}, {"window_size": (20, 3), "align": "top_left"}], ids=str
)
@pytest.mark.parametrize(
    "lengths", [*LENGTHS.values(), ([5, 300, 5, 7, 5], [5, 310, 5, 7, 5]), ([0, 0], [3, 4])], ids=str
)
def test_packed_on_torchs_kernels(lengths, keywords):
    (rows, keys), device = lengths, device_of("native")
    shapes = {"query": (sum(rows) or 1, 4, 16), "key": (sum(keys), 2, 16), "value": (sum(keys), 2, 16)}
    arguments = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    packing = offsets(rows, device), offsets(keys, device), max(*rows, 1), max(keys)

    def definition(precision, query, **others):
        out, _ = each_alone(precision, rows, keys, query[: sum(rows)], **others, **keywords, enable_gqa=True)
        return torch.cat([out, 0 * query[sum(rows) :]])

    compare(
        "native",
        lambda query, key, value: sd.varlen_attn(query, key, value, *packing, **keywords, enable_gqa=True),
        definition,
        arguments,
        list(arguments),
    )
