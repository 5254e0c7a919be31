"""The benchmark at tiny sizes. These tests check results and files, and never a time."""

import math

import pytest
import torch

import sdpa_dispatch as sd
from benchmarks import table
from benchmarks.__main__ import main
from benchmarks.figures import failures_of
from benchmarks.problems.attention import Attention
from benchmarks.results import RECORDED, load

# One row of each kind of problem that runs in this process.
ROWS = (
    "core/tiny",
    "decode/4 x 4096, pages of 16",
    "decode/4 x 4096, int8",
    "packed/32 up to 256, train",
    "changing/prefill",
    "memory/learned bias per key, train",
    "length/dropout, causal, train, 2048",
)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "run.json"


def rehearse(output, *arguments, seconds="0"):
    return main([*arguments, "--rehearse", "--device", "cpu", "--seconds", seconds, "--output", str(output)])


def names(output):
    return [f"{row['group']}/{row['name']}" for row in load(output)["rows"]]


def test_rows_are_checked_weighed_and_timed(output, capsys):
    assert rehearse(output, *(f"^{name}$" for name in ROWS), seconds="0.001") == 0
    assert names(output) == list(ROWS)
    for row in load(output)["rows"]:
        ours, torchs = row["contenders"]["ours"], row["contenders"]["torch"]
        assert ours["error"] <= row["tolerance"]
        assert ours["backends"] == ["cpu"]
        assert ours["turns"] >= 3
        assert ours["peak_bytes"] > 0
        assert row["figures"]["torch / ours"] == pytest.approx(torchs["seconds"] / ours["seconds"], rel=1e-3)
    capsys.readouterr()
    table.main([str(output)])
    assert f"{len(ROWS)} rows, 0 failed, 0 not run" in capsys.readouterr().out


def test_a_model_is_checked(output):
    pytest.importorskip("transformers")
    assert rehearse(output, "models/Llama padded prefill") == 0
    assert load(output)["rows"][0]["contenders"]["ours"]["backends"] == ["cpu"]


@pytest.mark.parametrize("factor", [1.01, math.nan])
def test_a_wrong_result_fails_and_is_not_timed(output, monkeypatch, factor):
    right = sd.scaled_dot_product_attention
    monkeypatch.setattr(sd, "scaled_dot_product_attention", lambda **call: right(**call) * factor)
    assert rehearse(output, "window of 256, 2048$", seconds="0.001") == 1
    (row,) = load(output)["rows"]
    assert failures_of(row)["ours"].startswith("wrong result")
    assert "seconds" not in row["contenders"]["ours"]
    assert "seconds" in row["contenders"]["torch"]


def test_a_wrong_gradient_fails(monkeypatch):
    right = sd.scaled_dot_product_attention

    def without_key_gradient(key, **call):
        return right(key=key.detach() + 0 * key, **call)

    monkeypatch.setattr(sd, "scaled_dot_product_attention", without_key_gradient)
    measured = Attention((1, 2, 16, 16, 8), torch.float32, train=True, rivals=("torch",)).measure("cpu", 0)
    assert list(failures_of(measured)) == ["ours"]


def test_a_run_goes_on_after_its_deadline(output):
    assert rehearse(output, "core/tiny") == 0
    assert rehearse(output, "core/tiny", "small/dispatch", "--resume", "--deadline", "-1") == 0
    assert ["skipped" in row for row in load(output)["rows"]] == [False, True]
    assert rehearse(output, "small/dispatch", "--resume") == 0
    assert ["skipped" in row for row in load(output)["rows"]] == [False, False]


def test_rows_of_another_setup_are_not_mixed_in(output):
    output.write_text(RECORDED.read_text())
    with pytest.raises(SystemExit, match="from another setup"):
        rehearse(output, "core/tiny", "--update")
    assert output.read_text() == RECORDED.read_text()


def test_an_unknown_row_names_the_groups(output, capsys):
    with pytest.raises(SystemExit):
        rehearse(output, "no such row")
    assert "the groups are core, dense" in capsys.readouterr().err


@pytest.mark.parametrize(("text", "message"), [("{", "cannot read"), ('{"version": 2}', "not a version 1")])
def test_a_damaged_file_is_named(output, text, message):
    output.write_text(text)
    with pytest.raises(SystemExit, match=message):
        table.main([str(output)])


def test_both_plots_are_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import plot

    plot.main(["--output", str(tmp_path)])
    for name in ("speed.png", "scaling.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
