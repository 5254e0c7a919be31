"""`sd.nn.MultiheadAttention` against torch's."""

import copy

import pytest
import torch

import sdpa_dispatch as sd
from support import reference

BATCH, ROWS, KEYS, WIDTH, HEADS = 3, 5, 7, 16, 4


def pair(**options):
    theirs = torch.nn.MultiheadAttention(WIDTH, HEADS, dtype=torch.float64, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours = sd.nn.MultiheadAttention(WIDTH, HEADS, dtype=torch.float64, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def tokens(length, width=WIDTH, batch=(BATCH,), batch_first=False):
    shape = (*batch, length, width) if batch_first else (length, *batch, width)
    return torch.randn(shape, dtype=torch.float64)


def hiding(*shape):
    hidden = torch.rand(shape) < 0.4
    hidden[..., 0] = False
    return hidden


def assert_agree(ours, theirs, *inputs, **keywords):
    found = []
    for module in (ours, theirs):
        out, weights = module(*inputs, **keywords)
        total = out.sin().sum() + (0 if weights is None else weights.square().sum())
        names, parameters = zip(*module.named_parameters(), strict=True)
        found.append((out, weights, dict(zip(names, torch.autograd.grad(total, parameters), strict=True))))
    torch.testing.assert_close(*found)


MASKS = {
    "none": lambda batch: {},
    "padding": lambda batch: {"key_padding_mask": hiding(*batch, KEYS)},
    "bool": lambda batch: {"attn_mask": hiding(ROWS, KEYS), "key_padding_mask": hiding(*batch, KEYS)},
    "float": lambda batch: {
        "attn_mask": torch.randn(sum(batch, not batch) * HEADS, ROWS, KEYS, dtype=torch.float64),
        "key_padding_mask": torch.randn(*batch, KEYS, dtype=torch.float64),
    },
}


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch", [(), (BATCH,)])
@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 6, "vdim": 10},
        {"add_bias_kv": True, "add_zero_attn": True},
    ],
    ids=str,
)
def test_agrees_with_torch(options, masks, batch, need_weights):
    ours, theirs = pair(**options)
    inputs = [
        tokens(length, width, batch, ours.batch_first)
        for length, width in ((ROWS, WIDTH), (KEYS, ours.kdim), (KEYS, ours.vdim))
    ]
    assert_agree(ours, theirs, *inputs, need_weights=need_weights, **MASKS[masks](batch))


@pytest.mark.parametrize("keywords", [{"need_weights": False}, {"average_attn_weights": False}])
def test_causal_self_attention(keywords):
    x, future = tokens(ROWS), torch.ones(ROWS, ROWS, dtype=torch.bool).triu(1)
    assert_agree(*pair(), x, x, x, attn_mask=future, is_causal=True, **keywords)


@pytest.mark.parametrize("options", [{}, {"kdim": 6, "add_bias_kv": True}, {"bias": False}], ids=str)
def test_one_seed_gives_torchs_state(options):
    states = []
    for kind in (sd.nn.MultiheadAttention, torch.nn.MultiheadAttention):
        torch.manual_seed(0)
        states.append(kind(WIDTH, HEADS, **options).state_dict())
    assert list(states[0]) == list(states[1])
    torch.testing.assert_close(*states)


def test_self_attention_projects_with_one_product():
    module, x = pair()[0], tokens(ROWS)
    with torch.profiler.profile() as profiler:
        module(x, x, x, need_weights=False)
    assert [event.name for event in profiler.events()].count("aten::linear") == 2  # and one for the output


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_is_for_training_only(need_weights):
    module, x = pair(dropout=0.5)[0], tokens(ROWS)

    def run():
        return module(x, x, x, need_weights=need_weights)[0]

    assert not torch.equal(run(), run())
    module.eval()
    assert torch.equal(run(), run())


@pytest.mark.parametrize("need_weights", [False, True])
def test_grouped_heads_and_keywords(need_weights):
    keywords = {"window_size": (2, 0), "softcap": 1.5, "alibi_slopes": torch.rand(HEADS).double()}
    sinks = torch.nn.Parameter(torch.randn(HEADS).double())
    module = sd.nn.MultiheadAttention(
        WIDTH,
        HEADS,
        batch_first=True,
        dtype=torch.float64,
        num_kv_heads=2,
        head_dim=6,
        sinks=sinks,
        **keywords,
    )
    x, used = tokens(ROWS, batch_first=True), torch.tensor([5, 2, 4])
    heads = [
        each.unflatten(-1, (-1, 6)).transpose(1, 2)
        for each in (x @ module.in_proj_weight.T).split([24, 12, 12], -1)
    ]
    out, _ = reference.attention(*heads, enable_gqa=True, sinks=sinks, seqused_k=used, **keywords)
    got, _ = module(x, x, x, need_weights=need_weights, seqused_k=used)
    torch.testing.assert_close(got, module.out_proj(out.transpose(1, 2).flatten(2)))
    assert "sinks" in module.state_dict()
    assert "alibi_slopes" not in module.state_dict()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_really_runs_inside_an_encoder(training, padded):
    layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 32, dropout=0.0, batch_first=True)
    theirs = torch.nn.TransformerEncoder(layer, 2).train(training)
    layer = copy.deepcopy(layer)
    layer.self_attn = sd.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
    ours = torch.nn.TransformerEncoder(layer, 2).train(training)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(BATCH, ROWS, WIDTH)
    padding = torch.arange(ROWS) >= torch.tensor([[5], [2], [3]]) if padded else None
    with torch.set_grad_enabled(training), sd.record() as calls:
        torch.testing.assert_close(
            ours(x, src_key_padding_mask=padding), theirs(x, src_key_padding_mask=padding)
        )
    assert [call.backend.value for call in calls] == ["cpu", "cpu"]
    assert calls[0].spec.nested == ("strided" if padded and not training else None)


def test_jagged_input():
    module = pair(batch_first=True)[0]
    parts = [tokens(length, batch=()) for length in (4, 1, 6)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged)
    out, _ = module(x, x, x, need_weights=False, is_causal=True)
    torch.testing.assert_close(
        list(out.unbind()), [module(part, part, part, is_causal=True)[0] for part in parts]
    )


@pytest.mark.parametrize("need_weights", [False, True])
def test_compiles_to_one_graph(need_weights):
    torch._dynamo.reset()
    module, x = pair()[0], tokens(KEYS)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    keywords = {"key_padding_mask": hiding(BATCH, KEYS), "need_weights": need_weights}
    torch.testing.assert_close(compiled(x, x, x, **keywords), module(x, x, x, **keywords))


@pytest.mark.parametrize("need_weights", [False, True])
def test_explain_foretells_the_call(need_weights):
    module = pair(add_bias_kv=True)[0]
    inputs = (tokens(ROWS), tokens(KEYS), tokens(KEYS), hiding(BATCH, KEYS), need_weights)
    with sd.record() as calls:
        decision = module.explain(*inputs)
        assert not calls
        out, _ = module(*inputs)
    assert decision.backend.value == ("math" if need_weights else "cpu")
    assert decision.output_shape == out.shape
    assert (str(decision), decision.workspace_bytes, decision.saved_bytes) == (
        str(calls[0]),
        calls[0].workspace_bytes,
        calls[0].saved_bytes,
    )


def test_explain_and_forward_have_the_same_defaults():
    module, x = pair()[0], tokens(ROWS)
    with sd.record() as calls:
        module(x, x, x)
    assert module.explain(x, x, x).backend is calls[0].backend


def test_explain_for_a_profile():
    module = sd.nn.MultiheadAttention(1024, 8, device="meta", dtype=torch.bfloat16)
    x = torch.empty(4096, 2, 1024, device="meta", dtype=torch.bfloat16)
    assert module.explain(x, x, x, need_weights=False, device="a100").backend.value == "flash"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": tokens(KEYS, 8)}, "key must have 16 features, got 8"),
        ({"value": tokens(ROWS)}, "one batch and one key length"),
        ({"query": tokens(ROWS, batch=(2,))}, "differ in batch: 2 and 3"),
        ({"attn_mask": hiding(KEYS, ROWS)}, r"attn_mask must have shape \(5, 7\) or \(12, 5, 7\)"),
        ({"key_padding_mask": torch.ones(BATCH, KEYS, dtype=torch.int64)}, "must be bool or floating point"),
        ({"window_size": 3}, "window_size takes a pair"),
    ],
)
def test_errors_name_every_inputs_shape(change, message):
    inputs = {"query": tokens(ROWS), "key": tokens(KEYS), "value": tokens(KEYS)} | change
    with pytest.raises(sd.InvalidArgumentError, match=message) as raised:
        pair()[0](**inputs)
    for name, tensor in inputs.items():
        assert not torch.is_tensor(tensor) or f"{name} {tuple(tensor.shape)}" in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 3}, "divisible"),
        ({"num_kv_heads": 3}, "must divide"),
        ({"head_dim": 0}, "greater than 0"),
    ],
)
def test_bad_sizes(options, message):
    with pytest.raises(sd.InvalidArgumentError, match=message):
        sd.nn.MultiheadAttention(**{"embed_dim": WIDTH, "num_heads": HEADS} | options)
