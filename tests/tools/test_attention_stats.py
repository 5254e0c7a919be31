"""`attention_stats`, against the weights that the math backend holds."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sdpa_dispatch as sd
from sdpa_dispatch.diagnostics import blocks, statistics
from support.calls import DENSE, dense, trained


def stats_of(arguments):
    return sd.attention_stats(**{name: each for name, each in arguments.items() if name != "value"})


def by_math(arguments):
    """The output for an identity as the values is the weights."""
    query, key = arguments["query"], arguments["key"]
    widened = {"query": query.double(), "key": key.double()} if query.dtype == torch.bfloat16 else {}
    dtype = widened.get("query", query).dtype
    identity = torch.eye(key.shape[-2], dtype=dtype).expand(*key.shape[:-1], -1)
    with sd.sdpa_kernel("math"), torch.no_grad():
        weights, lse = sd.scaled_dot_product_attention(
            **arguments | widened | {"value": identity}, return_lse=True
        )
    largest = torch.cat([weights, weights.new_zeros(*lse.shape, 1)], -1).amax(-1)
    sink_weight = (1 - weights.sum(-1)).clamp_min(0) * ("sinks" in arguments)
    entropy = torch.special.entr(weights).sum(-1) + torch.special.entr(sink_weight)
    return sd.AttentionStats((lse + largest.log()).float(), entropy.float(), weights.sum(-2).float())


@pytest.mark.parametrize("is_cut", [False, True], ids=["whole", "in blocks"])
@pytest.mark.parametrize("kind", DENSE)
def test_every_keyword_shapes_them(monkeypatch, kind, is_cut):
    if is_cut:
        monkeypatch.setattr(statistics, "_CPU_SCORES", 600)
        monkeypatch.setattr(blocks, "_MOST_ROWS", 8)
    arguments = trained(DENSE[kind]())
    found = stats_of(arguments)
    torch.testing.assert_close(found, by_math(arguments), atol=2e-5, rtol=2e-5)
    assert not any(each.requires_grad for each in found)


def test_known_values():
    query, key = torch.zeros(1, 3, 4), torch.randn(1, 8, 4)
    mask = torch.tensor([[0.0] * 8, [7.0] + [-math.inf] * 7, [-math.inf] * 8])
    found = sd.attention_stats(query, key, mask)
    assert found.max_logit.tolist() == [[0, 7, -math.inf]]
    assert found.entropy[0].tolist() == pytest.approx([math.log(8), 0, 0])
    assert found.key_weight[0].tolist() == pytest.approx([1.125] + [0.125] * 7)


def test_a_diverged_row_shows_and_an_unwritten_cache_does_not():
    arguments = dense(seqused_k=torch.tensor([30, 5]), sinks=torch.tensor([math.inf, 0, -math.inf, 1]))
    arguments["key"][1, :, 5:] = math.nan
    assert all(each.isfinite().all() for each in stats_of(arguments))
    arguments["query"][0, 1, 2] = math.nan
    found = stats_of(arguments)
    assert (
        found.max_logit.isnan().nonzero().tolist() == found.entropy.isnan().nonzero().tolist() == [[0, 1, 2]]
    )


def test_autocast_rounds_the_inputs_as_it_does_the_calls():
    arguments = dense()
    with torch.autocast("cpu", torch.bfloat16):
        found = stats_of(arguments)
    torch.testing.assert_close(found, stats_of({name: each.bfloat16() for name, each in arguments.items()}))


def test_a_compiled_function_may_call_it():
    query = torch.randn(1, 2, 9, 8)
    entropy = torch.compile(lambda x: sd.attention_stats(x * 2, x).entropy + 1, backend="eager")(query)
    torch.testing.assert_close(entropy, sd.attention_stats(query * 2, query).entropy + 1)


class Sizes(TorchDispatchMode):
    largest = total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable:
            self.largest, self.total = max(self.largest, result.numel()), self.total + result.numel()
        return result


def test_memory_is_linear_and_a_window_costs_its_own_keys():
    def sizes(length, **keywords):
        query = torch.empty(1, 1, length, 8)
        with Sizes() as seen:
            sd.attention_stats(query, query, **keywords)
        return seen

    assert sizes(4096).largest == sizes(2048).largest
    assert sizes(4096, window_size=(63, 0)).total < 2.2 * sizes(2048, window_size=(63, 0)).total


def test_off_the_cpu_no_value_is_read():
    arguments = {
        x: each.to("meta") if torch.is_tensor(each) else each
        for x, each in DENSE["window in a cache"]().items()
    }
    assert [each.shape for each in stats_of(arguments)] == [(2, 4, 21), (2, 4, 21), (2, 4, 33)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"key": torch.randn(2, 4, 33, 9)}, "differ in head dim"),
        ({"seqused_k": torch.tensor([34, 1])}, r"seqused_k\[0\] is 34"),
        ({"window_size": 3}, "takes a pair"),
        (
            {"query": torch.nested.as_nested_tensor(torch.randn(2, 4, 21, 8), layout=torch.jagged)},
            "no nested",
        ),
    ],
)
def test_bad_input_is_named(change, words):
    with pytest.raises(sd.InvalidArgumentError, match=words):
        stats_of(dense() | change)
