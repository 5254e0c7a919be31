"""The figures that the docs give for each kind of `kv_cache`."""

import math

import pytest
import torch

import sdpa_dispatch as sd
from benchmarks import perplexity
from benchmarks.problems.kv_cache import cache_argument
from models.families import batch, small_model, using


def test_a_step_is_checked_and_its_cache_weighed(rehearsed):
    (row,) = rehearsed("^kv_cache/int8, 8192", seconds="0.001")["rows"]
    assert row["contenders"]["ours"]["backends"] == ["cpu"] and "backends" not in row["contenders"]["torch"]
    assert row["default_held_bytes"] == 2 * 3 * 24 * 64 * 4
    assert all(target["value"] > 0 for target in row["targets"])


@torch.no_grad()
def test_one_pass_scores_what_decoding_would(monkeypatch):
    monkeypatch.setattr(perplexity, "CACHES", {"plain": {}, "int4": {"key": "int4", "value": "int4"}})
    model, ids = small_model("llama", num_hidden_layers=1), batch(None)["input_ids"][:1]
    cache = {cache_argument(model): sd.kv_cache(model.config, **perplexity.CACHES["int4"])}
    with using(model, "dispatch"):
        decoded = torch.cat([model(token, **cache).logits[0] for token in ids[:, :-1].split(1, 1)])
    found = dict(perplexity.scores(model, list(ids)))
    assert found["plain"] == pytest.approx(
        {"perplexity": math.exp(model(ids, labels=ids).loss), "agreement": 1}, 1e-4
    )
    loss = torch.nn.functional.cross_entropy(decoded, ids[0, 1:])
    assert found["int4"]["perplexity"] == pytest.approx(math.exp(loss), 1e-4)
    assert found["int4"]["agreement"] < 1


def test_passages_do_not_overlap():
    assert perplexity.passages_of(list(range(11)), 3, 2) == [[0, 1], [3, 4], [6, 7]]
    with pytest.raises(SystemExit, match="11 tokens does not give 3 passages of 4"):
        perplexity.passages_of(list(range(11)), 3, 4)
