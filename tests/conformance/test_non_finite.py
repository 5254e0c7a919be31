"""Infinite sinks, and keys that are not finite where a row does not see them."""

import pytest
import torch

import sdpa_dispatch as sd
from support.conformance import EXACT, RUNNABLE, conform, operands, prepared, results, usual_dtype

SINKS = {
    "by head": lambda sink: torch.tensor([sink, 0.5]),
    "by row": lambda sink: torch.linspace(-1, 1, 2 * 3).view(2, 3).index_fill(0, torch.tensor(0), sink),
}


@pytest.mark.parametrize(
    "keywords",
    [{}, {"seqused_k": torch.tensor([0, 9])}, {"attn_mask": torch.linspace(-2e4, 0, 23)}],
    ids=["plain", "no key", "deep mask"],
)
@pytest.mark.parametrize("kind", SINKS)
@pytest.mark.parametrize("backend", ["math", "cpu", "tiled"])
def test_an_infinite_sink_acts_as_a_huge_one(backend, kind, keywords):
    arguments = {**operands(rows=3), **keywords, "return_lse": True}

    def computed(sink):
        given = prepared({**arguments, "sinks": SINKS[kind](sink)}, backend, torch.float32)
        with sd.sdpa_kernel(backend):
            gradients = ["query", "key", "value", "sinks"]
            return results(sd.scaled_dot_product_attention, given, gradients, lambda _, x: torch.ones_like(x))

    got, expected = computed(torch.inf), computed(1e30)
    expected["lse"][:, 0] = torch.inf
    torch.testing.assert_close(got, expected)
    assert not got["out"][:, 0].any()


@pytest.mark.parametrize("backend", EXACT)
def test_an_infinite_sink_is_within_the_bound(backend):
    arguments = {**operands(rows=40, keys=45), "sinks": torch.tensor([0.0, torch.inf]), "return_lse": True}
    conform(backend, usual_dtype(backend), {**arguments, "is_causal": True})


@pytest.mark.parametrize(
    "sinks", [(torch.inf, 0.0), (-torch.inf, torch.inf), (torch.inf, torch.inf)], ids=str
)
def test_a_merge_takes_parts_with_infinite_sinks(sinks):
    outputs = torch.randn(2, 1, 3, 4)

    def merged(lses):
        leaves = outputs.clone().requires_grad_(), lses.view(2, 1, 1).repeat(1, 1, 3).requires_grad_()
        parts = leaves[0] * (lses < 1e30).view(2, 1, 1, 1)
        out, lse = sd.merge_attention(parts, leaves[1])
        return (
            out,
            lse,
            *torch.autograd.grad((out, lse), leaves, (torch.ones_like(out), torch.ones_like(lse))),
        )

    got, expected = merged(torch.tensor(sinks)), merged(torch.tensor(sinks).clamp_max(1e30))
    assert not got[0].any() and got[1].isposinf().all()
    torch.testing.assert_close(got[2:], expected[2:])


HIDING = {
    "window": {"is_causal": True, "window_size": (8, 0)},
    "two-sided window": {"window_size": (3, 1), "align": "bottom_right"},
    "bottom right": {"is_causal": True, "align": "bottom_right"},
    "ALiBi": {"is_causal": True, "alibi_slopes": torch.linspace(0.1, 0.4, 4)},
    "lengths": {"window_size": (8, 0), "align": "bottom_right", "seqused_k": torch.tensor([1000, 14])},
    "causal and a mask": {"is_causal": True, "attn_mask": torch.tensor(True)},
    "mask_mod": {"mask_mod": lambda b, h, i, j: (i + h - j) % 5 == 0},
}


def with_a_bad_key(keywords, rows, keys, place, entry=torch.nan):
    arguments = {**operands(heads=4, kv_heads=2, rows=rows, keys=keys), **keywords}
    if "seqused_k" in arguments:
        arguments["seqused_k"] = arguments["seqused_k"].clamp_max(keys)
    arguments["key"][0, 1, place, :] = entry
    return arguments


def assert_is_as_defined(got, arguments):
    with sd.sdpa_kernel("math"):
        expected = sd.scaled_dot_product_attention(**arguments)
    assert expected[0, 2:].isfinite().any()
    torch.testing.assert_close(got, expected, equal_nan=True, atol=2e-3, rtol=2e-3)


@pytest.fixture(params=[True, False], ids=["readable", "as in a CUDA graph"])
def keys_are_readable(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr("sdpa_dispatch.core.readable.is_capturing", lambda device: True)


@pytest.mark.parametrize(
    ("rows", "keys", "place", "entry"),
    [(20, 20, -1, torch.nan), (20, 20, 7, torch.inf), (3, 70, -1, torch.nan), (300, 340, 290, torch.nan)],
)
@pytest.mark.parametrize("kind", HIDING)
def test_a_bad_key_reaches_only_the_rows_that_see_it_on_native(
    keys_are_readable, kind, rows, keys, place, entry
):
    arguments = prepared(with_a_bad_key(HIDING[kind], rows, keys, place, entry), "native", torch.float32)
    with sd.sdpa_kernel("native"):
        assert_is_as_defined(sd.scaled_dot_product_attention(**arguments), arguments)


@pytest.mark.parametrize("kind", HIDING)
@pytest.mark.parametrize("backend", [each for each in RUNNABLE if each not in ("math", "native")])
def test_a_bad_key_reaches_only_the_rows_that_see_it(backend, kind):
    arguments = prepared(with_a_bad_key(HIDING[kind], 20, 20, -1), backend, usual_dtype(backend))
    with sd.sdpa_kernel([backend, "math"], set_priority=True):
        assert_is_as_defined(sd.scaled_dot_product_attention(**arguments), arguments)


@pytest.mark.parametrize("is_float", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "native", "tiled"])
def test_a_mask_hides_a_bad_key_on_the_cpu(backend, is_float):
    mask = torch.rand(2, 1, 20, 20) < 0.5
    arguments = with_a_bad_key({"attn_mask": mask.float().log() if is_float else mask}, 20, 20, 4)
    with sd.sdpa_kernel(backend):
        assert_is_as_defined(sd.scaled_dot_product_attention(**arguments), arguments)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_window_hides_a_bad_key_on_native(dynamic):
    arguments = prepared(with_a_bad_key(HIDING["window"], 20, 20, -1), "native", torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(
        sd.scaled_dot_product_attention, fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )
    with sd.sdpa_kernel("native"):
        assert_is_as_defined(compiled(**arguments), arguments)


@pytest.mark.parametrize("kind", HIDING)
def test_hiding_keys_leaves_the_gradients_of_finite_ones(keys_are_readable, kind):
    arguments = with_a_bad_key(HIDING[kind], 270, 300, 0, 1.0)

    def computed(backend):
        with sd.sdpa_kernel(backend):
            given, gradients = prepared(arguments, "native", torch.float32), ["query", "key", "value"]
            return results(sd.scaled_dot_product_attention, given, gradients, lambda _, x: x.detach().cos())

    torch.testing.assert_close(computed("native"), computed("math"), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", ["window", "lengths", "causal and a mask"])
def test_a_traced_file_hides_a_bad_key(kind):
    arguments = with_a_bad_key(HIDING[kind], 20, 20, -1)
    traced = torch.jit.trace(
        lambda key: sd.scaled_dot_product_attention(**{**arguments, "key": key}), torch.randn(2, 2, 20, 16)
    )
    assert_is_as_defined(traced(arguments["key"]), arguments)
