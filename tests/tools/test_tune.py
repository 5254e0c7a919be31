"""The clock is scripted, so that no test depends on how fast anything runs."""

import json
import random
from pathlib import Path

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.cli import main, tune
from sdpa_dispatch.cli.candidates import neighbouring_tiles
from sdpa_dispatch.diagnostics.timing import Timing, time_in_turns
from sdpa_dispatch.diagnostics.workload import load_calls
from sdpa_dispatch.selection import tables
from support.drawn import broadcast_call

VERSION_1 = Path(__file__).parent.parent / "fixtures" / "calls-v1.json"
STEADY, FAST = Timing(1.0, 0.99, 1.01), Timing(0.5, 0.49, 0.51)


def inputs():
    return torch.randn(3, 1, 2, 48, 16, requires_grad=True)


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """Tunes one recorded call, with a rival of the default taking the given times in successive timings."""

    def tuned(*rival_times, rival="math", **options):
        times = iter(rival_times)

        def clock(functions, device, turns):
            return {each: next(times) if each.backend == rival else STEADY for each in functions}

        monkeypatch.setattr(tune, "time_in_turns", clock)
        with sd.record() as calls:
            sd.scaled_dot_product_attention(*inputs(), **options)
        calls.save(tmp_path / "calls.json")
        output = tmp_path / "table.json"
        assert (
            main(["tune", "--device", "cpu", "--calls", str(tmp_path / "calls.json"), "-o", str(output)]) == 0
        )
        monkeypatch.setenv("SDPA_TUNING", str(output))
        return sd.explain(*inputs(), **options).backend.value

    return tuned


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "dropout_p": 0.1},
        {"window_size": (7, 0), "sinks": torch.zeros(2), "softcap": 9.0},
    ],
)
def test_a_clear_winner_takes_the_recorded_call(tuned, options):
    assert tuned(FAST, FAST, **options) == "math"


@pytest.mark.parametrize(
    "times",
    [[Timing(0.97, 0.96, 0.98)], [Timing(0.9, 0.88, 1.0)], [Timing(0.5, 0.2, 0.9)], [FAST, STEADY]],
    ids=["small gain", "overlap", "busy machine", "won only once"],
)
def test_noise_does_not_win(tuned, times):
    assert tuned(*times) == "cpu"


def test_a_masked_call_is_not_reordered(tuned):
    assert tuned(FAST, FAST, attn_mask=torch.ones(48, 48, dtype=torch.bool)) == "cpu"


@pytest.mark.parametrize(("factor", "winner"), [(1, "native"), (2, "cpu")])
def test_a_fast_backend_wins_only_if_it_is_right(tuned, scale_results, capsys, factor, winner):
    scale_results("native", factor)
    assert tuned(FAST, FAST, rival="native") == winner
    assert ("native: wrong" in capsys.readouterr().out) == (winner == "cpu")


def test_the_standard_calls_give_a_table_that_loads(tmp_path, capsys):
    assert main(["tune", "--quick", "--device", "cpu", "-o", str(tmp_path / "table.json")]) == 0
    assert (
        f"wrote {len(tables.load(str(tmp_path / 'table.json')).entries)} entries" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    "calls",
    [
        "{",
        "[" * 100_000,
        '{"version": 2, "calls": []}',
        '{"version": 1, "calls": [{}]}',
        VERSION_1.read_text().replace('"is_causal": true', '"is_causal": 1'),
    ],
    ids=lambda calls: calls[:30],
)
def test_bad_calls_leave_the_old_table(tmp_path, capsys, calls):
    (tmp_path / "calls.json").write_text(calls)
    (tmp_path / "table.json").write_text("old")
    assert main(["tune", "--calls", str(tmp_path / "calls.json"), "-o", str(tmp_path / "table.json")]) == 2
    assert "calls.json" in capsys.readouterr().err
    assert (tmp_path / "table.json").read_text() == "old"


def test_a_feature_is_read_as_typed_or_refused_by_name(tmp_path):
    document, path = json.loads(VERSION_1.read_text()), tmp_path / "calls.json"

    def loaded(feature):
        path.write_text(json.dumps(document | {"calls": [document["calls"][0] | {"features": [feature]}]}))
        return load_calls(path)

    assert loaded(" Softcap") == loaded("softcap") and dict(loaded("Softcap")[0][0].options)["softcap"]
    with pytest.raises(sd.InvalidArgumentError, match="unknown feature 'soft_cap'"):
        loaded("soft_cap")


def test_an_unwritable_output_is_refused_before_timing(tmp_path, capsys):
    assert main(["tune", "-o", str(tmp_path / "absent" / "table.json")]) == 2
    assert capsys.readouterr().out == ""


def test_every_file_that_record_saves_is_taken(tmp_path):
    tokens, offsets = torch.randn(6, 2, 8), torch.tensor([0, 2, 6])
    nested = torch.nested.nested_tensor([torch.randn(2, length, 8) for length in (3, 4)])
    with sd.record() as calls:
        for seed in range(60):
            sd.scaled_dot_product_attention(**broadcast_call(random.Random(seed)))
        sd.scaled_dot_product_attention(tokens[:, :0], tokens, tokens)
        sd.scaled_dot_product_attention(nested, nested, nested, dropout_p=0.5)
        sd.scaled_dot_product_attention(tokens, sd.quantize(tokens, "int8"), tokens)
        sd.varlen_attn(tokens, tokens, tokens, offsets, offsets, 4, 4)
    calls.save(tmp_path / "calls.json")
    workloads, left_out = load_calls(tmp_path / "calls.json")
    assert len(workloads) > 50 and left_out == 3


def test_version_1_calls_open():
    (workload,), left_out = load_calls(VERSION_1)
    arguments = workload.arguments("meta")
    assert (arguments["query"].shape, arguments["key"].shape) == ((1, 4, 48, 16), (1, 2, 64, 16))
    assert (arguments["window_size"], arguments["is_causal"], left_out) == ((7, None), True, 0)


@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_every_tile_that_is_tried_can_be_stored(tmp_path, backend):
    query = torch.empty(2, 8, 1024, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    choices = neighbouring_tiles(backend, sd.explain(query, query, query, device="h100").spec)
    table = tables.Table("H100", {str(tiles): tables.Entry(backend, 1.1, tiles) for tiles in choices})
    tables.save(table, tmp_path / "table.json", {})
    assert len(table.entries) > 6
    assert tables.load(str(tmp_path / "table.json")) == table


def test_functions_are_timed_in_turns():
    order = []
    timings = time_in_turns({name: lambda name=name: order.append(name) for name in "ab"}, "cpu", turns=3)
    assert "".join(order).count("ab") >= 3
    assert all(timing.low <= timing.median <= timing.high for timing in timings.values())
