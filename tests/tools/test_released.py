"""What earlier versions stored still opens, whole. Commit 8e156de wrote the v1 fixtures, and 86e91c4 the v2."""

import json
from pathlib import Path

import pytest
import torch

import sdpa_dispatch as sd
from benchmarks import table
from support import reference

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.mark.parametrize("name", ["attention-v1.pt2", "forward-v1.pt2"])
def test_exported_programs(name):
    """As `torch.export` leaves the call, and after `run_decompositions`."""
    leaves = [
        torch.randn(shape, requires_grad=True) for shape in ((1, 2, 9, 4), (1, 1, 9, 4), (1, 1, 9, 4), (2,))
    ]
    keywords = {"is_causal": True, "window_size": (5, 0), "softcap": 4.0, "enable_gqa": True}
    expected = reference.attention(*leaves[:3], sinks=leaves[3], **keywords, dtype=torch.float32)
    got = torch.export.load(FIXTURES / name).module()(*leaves)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), leaves) for out, _ in (got, expected)))


@pytest.mark.parametrize("name", ["listed-attention-v2.pt2", "listed-forward-v2.pt2"])
def test_exported_programs_with_key_indices(name):
    """They pass the indices as the operator's `block_table`."""
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((1, 2, 5, 4), (1, 1, 9, 4), (1, 1, 9, 4))]
    indices = torch.randint(-1, 9, (1, 1, 5, 3))
    expected, _ = reference.attention(*leaves, key_indices=indices, enable_gqa=True, dtype=torch.float32)
    got = torch.export.load(FIXTURES / name).module()(*leaves, indices)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), leaves) for out in (got, expected)))


def test_pickles():
    stored = torch.load(FIXTURES / "objects-v1.pt", weights_only=False)
    cache, module, tokens = stored["cache"], stored["module"], stored["tokens"]
    assert torch.equal(cache.dequantize(), stored["dequantized"])
    cache[0] = torch.zeros(cache.shape[1:])
    assert not cache.dequantize()[0].any()
    assert [each.value for each in stored["backends"]] == [
        "cudnn",
        "flash",
        "efficient",
        "cpu",
        "native",
        "math",
    ]
    torch.testing.assert_close(module(tokens, tokens, tokens, need_weights=False)[0], stored["attended"])
    assert str(stored["decision"]) == stored["text"] and isinstance(stored["aux"], sd.AuxRequest)


def test_benchmark_results(capsys):
    """One row of each form, from that commit's recorded run."""
    path = FIXTURES / "benchmark-v1.json"
    table.main([str(path)])
    printed = capsys.readouterr().out
    for row in json.loads(path.read_text("utf-8"))["rows"]:
        assert f"| {row['name']} | {row['call']} |" in printed
        assert f"| {row['figures']['torch / ours']:.2f} |" in printed


def test_pickles_of_record_and_profile():
    stored = torch.load(FIXTURES / "diagnostics-v2.pt", weights_only=False)
    assert [str(stored[name]) for name in ("calls", "report")] == stored["texts"]
