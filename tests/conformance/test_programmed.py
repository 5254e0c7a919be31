"""`score_mod`, `mask_mod` and `BlockMask`, against the same functions applied to whole tensors."""

import functools
import random
from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention as torchs

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from sdpa_dispatch.backends import flex
from sdpa_dispatch.backends.tiled import budgets
from sdpa_dispatch.runtime import plans
from sdpa_dispatch.selection.names import BACKENDS
from support import reference
from support.conformance import HAS_GPU, assert_close, device_of, dropout_pattern, operands, prepared, results

attention = sd.scaled_dot_product_attention
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture
def with_flex(monkeypatch):
    """With no GPU, FlexAttention's own unfused definition stands in for its kernel."""
    if not HAS_GPU:
        monkeypatch.setitem(BACKENDS, "flex", flex.BACKEND._replace(checks=flex.BACKEND.checks[1:]))
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
        monkeypatch.setattr(torchs, "_validate_device", lambda *tensors: None)
    yield
    plans.clear()
    flex._compiled.cache_clear()


def relative(table):
    return lambda score, b, h, i, j: score * (1 + 0.1 * b) + table[h, (i - j).clamp(-8, 8) + 8]


def documents(ids):
    return lambda b, h, i, j: (ids[b, i] == ids[b, j]) | (j < h)


def drawn(rng, backend):
    rows, keys = rng.choice([(1, 90), (70, 70), (150, 200)])
    choices = {
        "is_causal": True,
        "window_size": (40, 9),
        "align": "bottom_right",
        "seqused_k": torch.tensor([keys, keys // 2]),
        "alibi_slopes": torch.rand(4) / 8,
        "attn_mask": torch.rand(2, 1, rows, keys) < 0.8,
    }
    if backend != "native":
        choices |= {"softcap": 3.0, "sinks": torch.randn(rng.choice([(4,), (4, rows)])), "return_lse": True}
    if backend not in ("native", "flex"):
        choices |= {"dropout_p": 0.25, "key_indices": torch.randint(-1, keys, (2, 2, rows, 30))}
    arguments = operands(2, 4, rows, keys, kv_heads=2) | {
        name: x for name, x in choices.items() if rng.random() < 0.35
    }
    for batch, used in enumerate(arguments.get("seqused_k", ())):
        arguments["key"][batch, :, used:] = arguments["value"][batch, :, used:] = torch.nan
    return arguments | {"table": torch.randn(4, 17)}


def check(backend, seed, attend=attention):
    rng, device = random.Random(seed), device_of(backend)
    dtype = torch.float16 if seed % 5 == 4 else torch.float32
    arguments = prepared(drawn(rng, backend), backend, dtype)
    rows, keys = arguments["query"].shape[2], arguments["key"].shape[2]
    grid = torch.meshgrid(*(torch.arange(size, device=device) for size in (2, 4, rows, keys)), indexing="ij")
    mask_mod = documents(torch.arange(200, device=device) // torch.tensor([[37], [64]], device=device))
    has_score_mod = backend != "native" and seed % 3 != 1
    masking = ["mask_mod", "block mask", *[None] * has_score_mod][seed // 3 % (2 + has_score_mod)]
    functions = {"mask_mod": mask_mod} if masking == "mask_mod" else {}
    if masking == "block mask":
        arguments["attn_mask"] = None
        functions["attn_mask"] = torchs.create_block_mask(
            mask_mod, 2, 4, rows, keys, device, rng.choice([128, 32])
        )
    kept = dropout_pattern(arguments, torch.device(device)) if "dropout_p" in arguments else None
    gradients = [
        name for name in ("query", "key", "value", "sinks", *["table"] * has_score_mod) if name in arguments
    ]

    def ours(table, **given):
        return attend(**given | functions, score_mod=relative(table) if has_score_mod else None)

    def defined_in(precision):
        def definition(table, attn_mask=None, return_lse=False, **given):
            if masking:
                attn_mask = mask_mod(*grid) & (True if attn_mask is None else attn_mask)
            modify = (
                (lambda scores: relative(table)(scores, *grid).to(scores.dtype)) if has_score_mod else None
            )
            found = reference.attention(
                **given, attn_mask=attn_mask, modify=modify, kept=kept, dtype=precision
            )
            return found if return_lse else found[0]

        wide = {name: arguments[name].double() for name in gradients if precision == torch.float64}
        return results(definition, arguments | wide, gradients, upstream)

    def upstream(name, like):
        return (torch.arange(like.numel(), device=device) % 7 / 4 - 0.75).view(like.shape).to(like.dtype)

    with sd.sdpa_kernel(backend):
        got = results(ours, arguments, gradients, upstream)
    exact, plain = defined_in(torch.float64), defined_in(dtype)
    for name in exact:
        assert_close(name, got[name], exact[name], plain[name], dtype, 8 * rows)


@pytest.mark.parametrize("seed", range(45))
@pytest.mark.parametrize("backend", ["math", "tiled", "native"])
def test_functions_with_any_keywords(monkeypatch, backend, seed):
    if seed % 2:
        for name, size in (("TILE_ROWS", 48), ("MASK_MOD_SCORES", 2**12), ("SCORES_PER_THREAD", 2**13)):
            monkeypatch.setattr(budgets, name, size)
    check(backend, seed)


@pytest.mark.parametrize("seed", range(12))
def test_on_cpu(seed):
    check("cpu", seed)


@pytest.mark.parametrize("seed", range(9))
def test_on_flex(with_flex, seed):
    check("flex", seed)


@pytest.mark.parametrize(
    ("backend", "fullgraph", "seed"),
    [("tiled", False, 0), ("cpu", True, 1), ("cpu", True, 4), ("math", True, 3), ("flex", True, 0)],
)
def test_compiled(request, backend, fullgraph, seed):
    if backend == "flex":
        request.getfixturevalue("with_flex")
    torch._dynamo.reset()
    check(
        backend, seed, torch.compile(lambda **given: attention(**given), fullgraph=fullgraph, backend="eager")
    )


@pytest.mark.parametrize("uses_score", [True, False])
def test_on_flex_a_score_that_ends_at_minus_infinity_passes_no_gradient(with_flex, uses_score):
    arguments = prepared(operands(), "flex", torch.float32)
    slope = torch.rand(2, device=device_of("flex"), requires_grad=True)
    leaves = arguments["query"].requires_grad_(), slope

    def score_mod(s, b, h, i, j):
        return torch.where(
            j <= i, (s if uses_score else 1) * (i - j + 1).sqrt() - slope[h] * torch.log1p(i - j), -torch.inf
        )

    found = []
    for backend in ("flex", "math"):
        with sd.sdpa_kernel(backend):
            out = attention(**arguments, score_mod=score_mod)
        found.append(torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_flex_stops_at_its_limit_of_compilations(with_flex, monkeypatch):
    monkeypatch.setattr(flex, "MOST_COMPILATIONS", 1)
    arguments = prepared(operands(), "flex", torch.float32)
    with sd.sdpa_kernel("flex"), pytest.raises(RuntimeError, match="capture tensors instead"):
        for width in (3, 4):
            attention(**arguments, mask_mod=lambda b, h, i, j: i - j < width)  # noqa: B023


@pytest.fixture
def without_donated_buffers():
    # Undoing monkeypatch's change would delete the setting for every later test.
    with torch._functorch.config.patch(donated_buffer=False):
        yield


@pytest.mark.usefixtures("without_donated_buffers")
def test_flex_retains_a_graph_after_other_steps_with_the_documented_setting(with_flex, monkeypatch):
    if not HAS_GPU:
        # It manages saved tensors as inductor does.
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    query = torch.randn(1, 2, 16, 16, device=device_of("flex"), requires_grad=True)
    with sd.sdpa_kernel("flex"):
        first, second = [attention(query, query, query, score_mod=lambda s, *_: s * 2).sum() for _ in "12"]
    expected = torch.autograd.grad(first, query)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(second, query, retain_graph=True), expected)


def test_flex_attentions_arguments_in_the_wrong_place_are_told_the_right_one():
    query = torch.ones(1, 1, 8, 16)
    with pytest.raises(TypeError, match="by name, as score_mod"):
        attention(query, query, query, lambda score, *_: score)
    block_mask = torchs.create_block_mask(torchs.noop_mask, None, None, 8, 8, "cpu")
    with pytest.raises(sd.InvalidArgumentError, match="BlockMask; pass it as attn_mask"):
        attention(query, query, query, mask_mod=block_mask)


def twice(table):
    return lambda score, b, h, i, j: score + table[i] * table[j]


@pytest.mark.parametrize(
    ("arguments", "check"),
    [
        ({}, None),
        ({"dropout_p": 0.1}, "dropout"),
        ({"value": torch.empty(1, 2, 64, 8, device="meta")}, "head_dim"),
        ({"device": "t4"}, "device"),
        ({"score_mod": twice(torch.ones(64, requires_grad=True))}, "shared_capture"),
    ],
)
def test_what_flex_cannot_take_runs_in_tiles(arguments, check):
    query = torch.empty(1, 2, 64, 64, device="meta")
    given = {
        "query": query,
        "key": query,
        "value": query,
        "score_mod": twice(torch.ones(64)),
        "device": "h100",
    }
    decision = sd.explain(**given | arguments)
    assert [each.check for each in decision.rejections[sd.SDPBackend.FLEX_ATTENTION]] == [check] * bool(check)
    assert decision.backend.value == ("tiled" if check else "flex")


@pytest.mark.parametrize("backend", ["math", "tiled", "native", "cpu"])
def test_a_block_masks_own_tiles_count(backend):
    counts, columns = torch.tensor([[[1, 0, 2]]]), torch.tensor([[[[1, 0, 2], [0, 1, 2], [2, 0, 1]]]])
    block_mask = torchs.BlockMask.from_kv_blocks(
        counts.int(), columns.int(), BLOCK_SIZE=256, seq_lengths=(700, 700)
    )
    dense = block_mask.to_dense().bool().repeat_interleave(256, 2).repeat_interleave(256, 3)[..., :700, :700]
    query, key, value = torch.randn(3, 1, 4, 700, 64)
    expected = attention(query, key, value, dense)
    if backend in ("tiled", "cpu"):  # Only a skipped tile leaves this unread. A panel may straddle row 256.
        expected, value[:, :, 256:512] = expected[:, :, 256 if backend == "tiled" else 288 :], torch.nan
    with sd.sdpa_kernel(backend):
        torch.testing.assert_close(
            attention(query, key, value, block_mask)[:, :, -expected.shape[2] :], expected
        )
    with pytest.raises(ValueError, match=r"made for scores of shape \(1, 1, 700, 700\)"):
        attention(query[:, :, :9], key, value, block_mask)


@pytest.mark.parametrize("backend", ["math", "tiled", "cpu"])
def test_captured_tensors_count_as_they_are_at_the_call(backend):
    query, key, value = torch.randn(3, 1, 2, 9, 8, requires_grad=True)
    state = {"bias": torch.randn(9, requires_grad=True)}

    def biased(score, b, h, i, j):
        score += state["bias"].exp()[j]
        return score

    with sd.sdpa_kernel(backend):
        first, out = state["bias"], attention(query, key, value, score_mod=biased)
        state["bias"] = torch.zeros(9)
        torch.testing.assert_close(
            attention(query, key, value, score_mod=biased), attention(query, key, value)
        )
    expected = attention(query, key, value, first.exp())
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), (query, first)) for x in (out, expected)))


@pytest.mark.parametrize("form", ["mask_mod", "BlockMask", "window"])
@pytest.mark.parametrize("backend", ["tiled", "cpu"])
def test_tiles_read_no_key_that_is_hidden_from_a_whole_stripe(backend, form):
    """Each batch has a window of its own, and the first keys."""
    query, key, value = torch.randn(3, 2, 2, 2048, 8)
    widths = torch.tensor([40, 700])

    def mask_mod(b, h, i, j):
        return (j <= i) & ((i - j <= widths[b]) | (j < 4))

    keywords = {
        "mask_mod": {"mask_mod": mask_mod},
        "BlockMask": {"attn_mask": torchs.create_block_mask(mask_mod, 2, 2, 2048, 2048, "cpu")},
        "window": {"mask_mod": lambda b, h, i, j: i >= 0, "window_size": (40, 0)},
    }[form]
    with sd.sdpa_kernel("math"):
        expected = attention(query, key, value, **keywords)
    value[0, :, 200:1600] = value[1, :, 200:900] = torch.nan
    with mock.patch.object(budgets, "MASK_MOD_SCORES", 1), sd.sdpa_kernel(backend):
        out = attention(query, key, value, **keywords)
    torch.testing.assert_close(out[:, :, 1792:], expected[:, :, 1792:])


def test_on_the_cpu_tiled_leads_native_only_for_functions():
    query = torch.empty(1, 2, 64, 16)
    with sd.sdpa_kernel(["tiled", "native"]):
        assert sd.explain(query, query, query, mask_mod=lambda b, h, i, j: i >= j).backend.value == "tiled"
        assert sd.explain(query, query, query, window_size=(9, 0)).backend.value == "native"


@pytest.mark.parametrize(
    "functions",
    [{"score_mod": relative(torch.ones(4, 17))}, {"mask_mod": lambda b, h, i, j: (i - j) % 3 > 0}],
    ids=["score_mod", "mask_mod"],
)
@pytest.mark.parametrize(
    ("backend", "dtype"), [("tiled", torch.float32), ("tiled", torch.bfloat16), ("cpu", torch.float32)]
)
@pytest.mark.usefixtures("scratch_on_record")
def test_the_estimate_of_scratch_memory_is_within_a_factor_of_two(functions, backend, dtype):
    query, key, value = torch.randn(3, 1, 4, 1024, 64, dtype=dtype)
    with sd.sdpa_kernel(backend):
        measured = peak_bytes(lambda: attention(query, key, value, **functions), "cpu") - query.nbytes
        assert measured / 2 <= sd.explain(query, key, value, **functions).workspace_bytes <= measured * 2


def test_functions_are_written_for_scalars():
    table, spots = torch.randn(2, 9), torch.randn(9, 3)
    query, key, value = torch.randn(3, 1, 2, 9, 8, dtype=torch.float64)
    out = attention(
        query,
        key,
        value,
        score_mod=lambda s, b, h, i, j: s + table[h][j] * (spots[i] * spots[j]).sum() + (i - j).log(),
    )
    gaps = torch.arange(9)[:, None] - torch.arange(9)
    bias = table[:, None] * (spots @ spots.T) + gaps.log()
    assert out.isnan().any(), "the log of a negative gap"
    out = attention(
        query,
        key,
        value,
        gaps > 0,
        score_mod=lambda s, b, h, i, j: s + table[h][j] * (spots[i] * spots[j]).sum() + (i - j).log(),
    )
    torch.testing.assert_close(
        out.float(), attention(query, key, value, bias.masked_fill(gaps <= 0, -torch.inf)).float()
    )


def test_second_derivatives():
    def attend(query, table):
        return attention(query, query, query, score_mod=twice(table), mask_mod=lambda b, h, i, j: i >= j)

    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((1, 2, 3, 2), (3,))]
    assert torch.autograd.gradcheck(attend, leaves) and torch.autograd.gradgradcheck(attend, leaves)


def branching(score, b, h, i, j):
    return score if i > j else -score


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"score_mod": branching}, "score_mod branching cannot be traced.*torch.where"),
        ({"score_mod": lambda s, b, h, i, j: s + [1, 2][h]}, "score_mod <lambda> cannot be traced"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(30)[: i + 1].sum()}, "bounds of a slice"),
        ({"score_mod": lambda s, b, h, i, j: i > j}, "must return a scalar floating-point tensor, got bool"),
        (
            {"score_mod": lambda s, b, h, i, j: s + torch.ones(3)[j]},
            "score_mod <lambda> indexes outside a tensor",
        ),
        (
            {"mask_mod": lambda b, h, i, j: i - j},
            "mask_mod <lambda> must return a scalar bool tensor, got int64",
        ),
        ({"mask_mod": lambda b, h, i, j: True}, "got a Python bool"),
        ({"mask_mod": branching}, "mask_mod branching cannot be traced.*argument"),
    ],
)
def test_a_function_that_will_not_do_is_named(functions, message):
    with pytest.raises(sd.InvalidArgumentError, match=message):
        attention(**operands(), **functions)


@pytest.mark.parametrize("backend", ["tiled", "cpu"])
def test_training_takes_linear_memory(backend):
    def peak(length):
        leaves, table = (
            torch.randn(3, 1, 1, length, 8, requires_grad=True),
            torch.randn(1, 17, requires_grad=True),
        )
        functions = {"score_mod": relative(table), "mask_mod": lambda b, h, i, j: i - j < 900}
        return peak_bytes(lambda: attention(*leaves, **functions).sum().backward(), "cpu")

    with sd.sdpa_kernel(backend):
        assert peak(3072) < 2.3 * peak(1536)
