"""`key_indices`, and latent attention, whose values are a view of its keys."""

import random

import pytest
import torch

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from sdpa_dispatch.backends.tiled import budgets
from support import reference
from support.conformance import (
    OURS,
    assert_close,
    checked,
    conform,
    declaration,
    device_of,
    operands,
    usual_dtype,
)

LISTING = [name for name in OURS if "key_indices" in declaration(name).features]
attention = sd.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("backend", "seed"),
    [(name, seed) for name in LISTING for seed in range(10 if name == "efficient" else 40)],
)
def test_listed_keys_with_any_keywords(monkeypatch, backend, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(budgets, "SCORES_PER_THREAD", rng.choice([2**9, 2**19]))
    rows, keys, kv_heads = rng.choice([1, 5]), rng.choice([9, 150]), rng.choice([1, 2])
    shape = [rng.choice([1, size]) for size in (2, 4, rows, keys)]
    choices = {
        "is_causal": True,
        "align": "bottom_right",
        "window_size": (60, 2),
        "seqused_k": torch.tensor([keys // 2, rng.choice([0, keys])]),
        "softcap": 2.0,
        "alibi_slopes": torch.rand(4) / 8,
        "sinks": torch.randn(rng.choice([(4,), (2, 4, rows)])),
        "return_lse": True,
        "dropout_p": 0.25,
        "attn_mask": rng.choice([torch.rand(shape) < 0.7, torch.randn(shape)]),
    }
    arguments = operands(2, 4, rows, keys, 16, kv_heads, 24) | {
        name: x for name, x in choices.items() if rng.random() < 0.4
    }
    listed = torch.randint(
        -1, keys, (rng.choice([1, 2]), rng.choice([1, kv_heads]), rows, rng.choice([0, 3, 70]))
    )
    arguments["key_indices"] = listed.to(rng.choice([torch.int32, torch.int64]))
    learned = ("query", "key", "value", "sinks", *["attn_mask"] * (backend != "efficient"))
    gradients = [name for name in learned if name in arguments and arguments[name].is_floating_point()]
    conform(backend, rng.choice(declaration(backend).dtypes), arguments, gradients)


@pytest.mark.parametrize("backend", LISTING)
def test_keys_that_no_row_lists_are_not_read(backend):
    query, key = torch.randn(2, 1, 2, 3, 16).to(device_of(backend), usual_dtype(backend))
    cache = key.new_full((1, 2, 50, 16), torch.nan).index_copy(
        2, torch.tensor([7, 8, 40], device=key.device), key
    )
    listed = torch.tensor([[[[7, 7, 40, -1], [-1, -1, -1, -1], [40, -1, 8, 7]]]], device=key.device)
    with sd.sdpa_kernel(backend), checked(backend):
        out = attention(query, cache, cache, key_indices=listed)
    times = torch.tensor([[2.0, 0, 1], [0, 0, 0], [1, 1, 1]], device=key.device)
    exact, plain = (
        reference.attention(query, key, key, times.log(), dtype=x)[0] for x in (torch.float64, key.dtype)
    )
    assert_close("out", out, exact, plain, key.dtype)


@pytest.mark.parametrize("backend", ["cpu", "efficient"])
def test_backward_repeats_its_bits_in_deterministic_mode(monkeypatch, backend):
    monkeypatch.setattr("sdpa_dispatch_kernels.efficient.row_launch._STORED_BYTES", 20_000)
    arguments = operands(1, 20, 3, 9, kv_heads=1) | {"key_indices": torch.randint(-1, 9, (1, 1, 3, 37))}
    grad_out = torch.randn(1, 20, 3, 16)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        first, second = (conform(backend, torch.float32, arguments, grad_out=grad_out) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_a_long_list_is_split_among_programs():
    arguments = operands(1, 2, 1, 50, kv_heads=1) | {"key_indices": torch.randint(-1, 50, (1, 1, 1, 1100))}
    conform("efficient", torch.float16, arguments | {"sinks": torch.randn(2), "return_lse": True}, [])


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize(("keys", "repairs"), [(30, ["listed_as_mask"]), (900, [])])
@pytest.mark.parametrize("backend", ["cpu", "tiled"])
def test_long_lists_on_the_cpu_which_tiled_turns_into_a_mask(backend, keys, repairs, kv_heads):
    listed = torch.randint(-1, keys - 1, (2, kv_heads, 40, 20))
    arguments = operands(2, 4, 40, keys, kv_heads=2) | {
        "key_indices": listed,
        "dropout_p": 0.25,
        "return_lse": True,
    }
    arguments |= {
        "attn_mask": torch.randn(40, keys),
        "seqused_k": torch.tensor([keys, 25]),
        "window_size": (None, 9),
    }
    with sd.sdpa_kernel(backend):
        notes = [note.partition(":")[0] for note in sd.explain(**arguments).repairs]
        assert notes[1:] == (repairs if backend == "tiled" else [])
        conform(backend, torch.float32, arguments, ["query", "key", "value", "attn_mask"])
        arguments["value"][:, :, -1] = torch.nan
        assert attention(**arguments)[0].isfinite().all()


def test_long_lists_stay_lists_on_other_devices():
    query = torch.empty(1, 2, 40, 16, device="meta")
    listed = torch.empty(1, 1, 40, 20, dtype=torch.int32, device="meta")
    decision = sd.explain(query, query, query, key_indices=listed, device="t4")
    assert (decision.backend.value, decision.repairs) == ("tiled", ())


@pytest.mark.parametrize("backend", ["cpu", "tiled"])
def test_a_quantised_cache(backend):
    arguments = operands(heads=4, kv_heads=2) | {"key_indices": torch.randint(-1, 23, (2, 2, 19, 5))}
    conform(backend, torch.float32, arguments | {"key": sd.quantize(arguments["key"], "uint4", 8)}, [])


def test_memory_follows_the_keys_listed():
    query, cache = torch.randn(1, 8, 200, 32).half(), torch.zeros(1, 1, 400_000, 32, dtype=torch.float16)
    listed = torch.randint(400_000, (1, 1, 200, 16))
    assert peak_bytes(lambda: attention(query, cache, cache, key_indices=listed), "cpu") < cache.nbytes / 8


def test_compiled_and_mapped():
    def attend(query, key, listed):
        return attention(query, key, key, key_indices=listed)

    torch._dynamo.reset()
    query, key, listed = (
        torch.randn(1, 2, 5, 8, requires_grad=True),
        torch.randn(1, 2, 9, 8),
        torch.randint(9, (3, 1, 2, 5, 4)),
    )
    expected = torch.stack([attend(query, key, each) for each in listed])
    torch.testing.assert_close(torch.vmap(attend, (None, None, 0))(query, key, listed), expected)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sin().sum(), query) for x in (compiled(query, key, listed[0]), expected[0]))
    )
    with pytest.raises(ValueError, match="key_indices"):
        compiled(query, key, listed[0] + 9)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cpu", torch.float32), ("cpu", torch.bfloat16), ("efficient", torch.float16)],
    ids=str,
)
@pytest.mark.parametrize("how", ["dense", "seqused_k", "pages", "key_indices"])
def test_latent_decode(how, backend, dtype):
    with torch.device(device_of(backend)):
        check_latent_decode(how, backend, dtype)


def check_latent_decode(how, backend, dtype):
    query, cache, used = (
        torch.randn(2, 128, 1, 576).to(dtype),
        torch.randn(2, 1, 640, 576).to(dtype),
        torch.tensor([640, 300]),
    )
    keywords = {"seqused_k": used} if how in ("seqused_k", "pages") else {}
    keywords |= {"key_indices": torch.randint(640, (2, 1, 1, 64))} if how == "key_indices" else {}
    with sd.sdpa_kernel(backend), checked(backend):
        if how == "pages":
            order = torch.randperm(20)
            pool, paging = (
                cache.view(20, 64, 1, 576)[order.argsort()],
                {"block_table": order.view(2, 10), **keywords},
            )
            out = sd.varlen_attn(
                query[:, :, 0],
                pool,
                pool[..., :512],
                torch.arange(3),
                None,
                1,
                640,
                enable_gqa=True,
                **paging,
            )[:, :, None]
        else:
            out = attention(query, cache, cache[..., :512], enable_gqa=True, **keywords)
    # As rows of one head, or the reference would copy the cache for each.
    query, out = query.transpose(1, 2), out.transpose(1, 2)
    exact, plain = (
        reference.attention(query, cache, cache[..., :512], **keywords, dtype=x)[0]
        for x in (torch.float64, dtype)
    )
    assert_close("out", out, exact, plain, dtype)


@pytest.mark.parametrize("backend", LISTING)
def test_a_list_that_is_longer_than_the_one_key_in_use(backend):
    keywords = {"seqused_k": torch.tensor([9, 1]), "dropout_p": 0.25, "attn_mask": torch.randn(2, 1, 5, 9)}
    listed = torch.tensor([0, 0, 3, -1]).expand(2, 1, 5, 4)
    conform(backend, usual_dtype(backend), operands(rows=5, keys=9) | keywords | {"key_indices": listed})


@pytest.mark.parametrize("value_dim", [24, 512])
def test_wide_keys_with_values_of_their_own(value_dim):
    arguments = operands(1, 3, 2, 40, 530, 1, value_dim) | {"is_causal": True, "align": "bottom_right"}
    conform("efficient", torch.float16, arguments | {"attn_mask": torch.rand(3, 2, 40) < 0.8}, [])


@pytest.mark.parametrize("device", ["h100", "a100", "rtx4090", "mi300x"])
def test_latent_decode_is_fused_on_a_gpu(device):
    query, cache = (
        torch.empty(8, *sizes, 576, dtype=torch.bfloat16, device="meta") for sizes in ((128, 1), (1, 9000))
    )
    decision = sd.explain(query, cache, cache[..., :512], enable_gqa=True, device=device)
    assert decision.backend is sd.SDPBackend.EFFICIENT_ATTENTION


def test_training_with_values_that_are_a_view_of_the_keys():
    query, cache = (torch.randn(1, 2, 40, 24, requires_grad=True) for _ in range(2))
    outs = (
        attention(query, cache, cache[..., :16], is_causal=True),
        attention(query, cache, cache[..., :16].clone(), is_causal=True),
    )
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), (query, cache)) for out in outs))
