"""Every backend, in every dtype and with every feature that it declares."""

import itertools
import random

import pytest
import torch

import sdpa_dispatch as sd
from support.conformance import (
    EXACT,
    MASKLESS,
    OURS,
    RUNNABLE,
    conform,
    declaration,
    device_of,
    operands,
    prepared,
    usual_dtype,
)

TYPED = [
    pytest.param(backend, dtype, id=f"{backend}-{str(dtype)[6:]}")
    for backend in RUNNABLE
    for dtype in declaration(backend).dtypes
]
MASKED = [backend for backend in RUNNABLE if backend not in MASKLESS]

SHAPES = {
    "square": {"rows": 40, "keys": 40},
    "more keys than a tile": {"batch": 1, "rows": 150, "keys": 270, "dim": 32},
    "more rows than keys": {"batch": 1, "rows": 140, "keys": 33},
    "grouped": {"heads": 6, "kv_heads": 2},
    "one KV head": {"heads": 4, "kv_heads": 1, "rows": 35},
    "decode": {"heads": 8, "kv_heads": 2, "rows": 1, "keys": 77},
    "another value dim": {"dim": 24, "value_dim": 40},
}

LIMITS = {
    ("native", "cpu", "another value dim"): ["head_dim"],
    ("cudnn", "cuda", "decode"): ["backward_lengths"],
}

FEATURES = {
    "align": lambda: {"align": "bottom_right", "is_causal": True},
    "window_size": lambda: {"window_size": (17, 5)},
    "seqused_k": lambda: {"seqused_k": torch.tensor([70, 9])},
    "softcap": lambda: {"softcap": 1.5},
    "alibi_slopes": lambda: {"alibi_slopes": torch.rand(2, 2)},
    "sinks": lambda: {"sinks": torch.randn(2)},
    "return_lse": lambda: {"return_lse": True},
    "row_sinks": lambda: {"sinks": torch.randn(2, 1, 45), "return_lse": True},
    "key_indices": lambda: {"key_indices": torch.randint(-1, 70, (1, 1, 45, 9))},
}


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("backend", "dtype"), TYPED)
def test_shapes(backend, dtype, shape, is_causal):
    arguments = {**operands(**SHAPES[shape]), "is_causal": is_causal}
    conform(backend, dtype, arguments, may_reject=LIMITS.get((backend, device_of(backend), shape), ()))


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("backend", RUNNABLE)
def test_a_feature_is_computed_or_rejected_by_name(backend, feature):
    arguments = {**operands(rows=45, keys=70), **FEATURES[feature]()}
    takes = (*declaration(backend).features, *declaration(backend).lowered)
    if feature in takes or (feature == "row_sinks" and "return_lse" in takes):
        conform(backend, usual_dtype(backend), arguments)
    else:
        decision = sd.explain(**prepared(arguments, backend, usual_dtype(backend)))
        assert feature in [check for check, _ in decision.rejections[sd.SDPBackend(backend)]]


@pytest.mark.parametrize("is_float", [False, True])
@pytest.mark.parametrize("broadcast", list(itertools.product([False, True], repeat=4)), ids=str)
@pytest.mark.parametrize("backend", MASKED)
def test_masks_in_every_broadcast(backend, broadcast, is_float):
    shape = [1 if is_one else size for is_one, size in zip(broadcast, (2, 2, 37, 43), strict=True)]
    mask = torch.randn(shape, dtype=torch.float64) if is_float else torch.rand(shape) < 0.7
    gradients = ["query", "key", "value", *(["attn_mask"] if is_float and backend in OURS else [])]
    conform(backend, usual_dtype(backend), {**operands(rows=37, keys=43), "attn_mask": mask}, gradients)


@pytest.mark.parametrize(
    "gradients",
    [
        names
        for count in (1, 2)
        for names in itertools.combinations(("query", "key", "value", "attn_mask", "sinks"), count)
    ],
    ids="+".join,
)
@pytest.mark.parametrize("backend", EXACT)
def test_any_subset_of_gradients(backend, gradients):
    arguments = {**operands(), "sinks": torch.randn(2), "is_causal": True}
    if backend not in MASKLESS:
        arguments["attn_mask"] = torch.randn(2, 19, 23)
    conform(backend, usual_dtype(backend), arguments, [name for name in gradients if name in arguments])


@pytest.mark.parametrize("dropout_p", [0.1, 0.5, 1.0])
@pytest.mark.parametrize("backend", OURS)
def test_dropout(backend, dropout_p):
    arguments = {**operands(heads=4, kv_heads=2, rows=70, keys=140), "dropout_p": dropout_p}
    conform(backend, usual_dtype(backend), arguments)


def drawn_call(rng, backend):
    batch, kv_heads = rng.choice([1, 2]), rng.choice([1, 2])
    heads = kv_heads * rng.choice([1, 1, 3])
    rows, keys = rng.choice([1, 4, 33, 64, 129, 200]), rng.choice([1, 31, 64, 127, 129, 260])
    arguments = operands(
        batch, heads, rows, keys, rng.choice([8, 32]), kv_heads, rng.choice([None, None, 24])
    )
    choices = {
        "is_causal": True,
        "align": "bottom_right",
        "window_size": (rng.choice([None, -1, 0, 7, 64, 2**40]), rng.choice([None, 0, 1, 63])),
        "seqused_k": torch.tensor(
            [rng.randint(0, keys) for _ in range(batch)], dtype=rng.choice([torch.int32, torch.int64])
        ),
        "softcap": rng.choice([0.7, 30.0]),
        "alibi_slopes": torch.rand(rng.choice([(heads,), (batch, heads)])) / 4,
        "sinks": torch.randn(rng.choice([(heads,), (heads,), (batch, heads, rows), (1, rows)])) * 2,
        "return_lse": True,
        "scale": rng.choice([0.05, 0.6, -0.3]),
        "dropout_p": 0.25,
    }
    if backend not in MASKLESS:
        shape = [rng.choice([1, size]) for size in (batch, heads, rows)] + [keys]
        hidden = torch.rand(shape) < 0.3
        choices["attn_mask"] = rng.choice([~hidden, torch.randn(shape).masked_fill(hidden, -torch.inf)])
    arguments |= {name: choice for name, choice in choices.items() if rng.random() < 0.45}
    if backend == "hopper":
        arguments |= {"alibi_slopes": None, "dropout_p": 0.0}
    for batch_index, used in enumerate(arguments.get("seqused_k", ())):
        arguments["key"][batch_index, :, used:] = arguments["value"][batch_index, :, used:] = torch.nan
    return arguments


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("backend", EXACT)
def test_drawn_combinations(backend, seed):
    rng = random.Random(seed)
    arguments = drawn_call(rng, backend)
    gradients = [
        name
        for name in ("query", "key", "value", "attn_mask", "sinks")
        if name in arguments and arguments[name].is_floating_point()
    ]
    conform(backend, rng.choice(declaration(backend).dtypes), arguments, gradients)


@pytest.mark.parametrize("backend", OURS)
def test_dropout_follows_the_generator_and_keeps_the_stated_share(backend):
    query = torch.zeros(1, 2, 64, 16, dtype=usual_dtype(backend), device=device_of(backend))
    identity = torch.eye(64).to(query).expand(1, 2, 64, 64)

    def pattern():
        with sd.sdpa_kernel(backend):
            return sd.scaled_dot_product_attention(query, query, identity, dropout_p=0.3) != 0

    torch.manual_seed(1)
    first, second = pattern(), pattern()
    torch.manual_seed(1)
    assert torch.equal(pattern(), first)
    assert first.float().mean().item() == pytest.approx(0.7, abs=0.02)
    # Independent patterns agree on 0.7 ** 2 + 0.3 ** 2 of their elements.
    for one, other in ((first, second), (first[0, 0], first[0, 1]), (first[..., 1:, :], first[..., :-1, :])):
        assert (one == other).float().mean().item() == pytest.approx(0.58, abs=0.03)
