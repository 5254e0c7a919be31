"""The benchmark at tiny sizes. These tests check results and files, and never a time."""

import math
import os
from pathlib import Path

import pytest
import torch

import sdpa_dispatch as sd
from benchmarks import limits, table
from benchmarks.__main__ import main
from benchmarks.figures import OF_BANDWIDTH, OF_RATE, failures_of
from benchmarks.problems import changing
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


def names(output):
    return [f"{row['group']}/{row['name']}" for row in load(output)["rows"]]


def test_rows_are_checked_weighed_and_timed(rehearse, output, capsys):
    assert rehearse(*(f"^{name}$" for name in ROWS), seconds="0.001") == 0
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


def test_models_are_checked_without_their_checkpoints(rehearsed, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    rows = rehearsed("models/(Llama padded prefill|BERT short|SmolLM2)", "^pretrained/")["rows"]
    assert len(rows) == 7
    for row in rows:
        assert row["contenders"]["ours"]["backends"] == ["cpu"]
        assert "backends" not in row["contenders"]["torch"]


def test_a_model_that_cannot_be_loaded_is_skipped(output, monkeypatch):
    transformers = pytest.importorskip("transformers")

    def offline(name, **_):
        raise OSError("no connection")

    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", offline)
    assert main(["DINOv2", "--device", "cpu", "--seconds", "0", "--output", str(output)]) == 0
    (row,) = load(output)["rows"]
    assert row["skipped"] == "not run: cannot load facebook/dinov2-small: OSError: no connection"


def test_every_target_of_the_costs_is_measured_and_means_name_their_rows(rehearsed):
    threads = torch.get_num_threads()
    document = rehearsed("^costs/", seconds="0.001")
    assert torch.get_num_threads() == threads
    assert all(target["value"] is not None for row in document["rows"] for target in row["targets"])
    assert table.groups(document).count("one thread / ours") == 2
    untimed = ["window of 32, 131072", "window of 32, 1048576"]
    untimed += [f"verify, {name}" for name in ("causal", "causal, train", "window", "one head", "decode")]
    assert len(document["means"]["costs"]["holds"]) == len(document["rows"]) - len(untimed)
    assert f"one side: {'; '.join(f'costs/{name}' for name in untimed)}." in table.summary(document)


def test_a_window_that_is_off_by_one_fails(rehearse, monkeypatch):
    right = sd.scaled_dot_product_attention
    monkeypatch.setattr(sd, "scaled_dot_product_attention", lambda *x, **_: right(*x, window_size=(32, 0)))
    assert rehearse("window of 32, 131072") == 1


def test_a_first_step_is_checked_in_a_fresh_process(rehearsed):
    (row,) = rehearsed("first step/cold")["rows"]
    assert row["contenders"]["ours"]["error"] <= row["tolerance"]


@pytest.mark.parametrize(("name", "found"), [("cold", [False] * 3), ("warm", [False, True, True, True])])
def test_a_first_step_finds_the_cache_that_it_should(rehearsed, monkeypatch, name, found):
    had_kernel, own_cache = [], os.environ.get("SDPA_CACHE_DIR")

    def process(function, count, contender, *_):
        kernel = Path(os.environ["SDPA_CACHE_DIR"], "kernel")
        if contender == "ours":
            had_kernel.append(kernel.exists())
            kernel.touch()
        return [(0.5, 0.0)]

    monkeypatch.setattr(changing, "in_processes", process)
    (row,) = rehearsed(f"first step/{name}", seconds="1")["rows"]
    assert had_kernel == found
    assert [target["is_met"] for target in row["targets"]] == [name == "cold"]
    assert os.environ.get("SDPA_CACHE_DIR") == own_cache


def test_limits_are_the_work_over_the_least_time(monkeypatch):
    threads, lanes = torch.get_num_threads(), limits.compiler.host().vector_bytes // 4
    monkeypatch.setattr(limits, "_STEPS", 10)
    monkeypatch.setattr(limits, "_READ_BYTES", 4096 * threads)
    monkeypatch.setattr(limits, "duration", lambda function, device: (0.5, function()))
    assert limits.multiply_add_rate() == 2 * 10 * limits._SUMS * lanes * threads / 0.5
    assert limits.read_bandwidth() == 4096 * threads / 0.5


def test_rows_are_shares_of_the_latest_limits(output, monkeypatch):
    monkeypatch.setattr(limits, "read_bandwidth", lambda: 2e10)
    options = ["--device", "cpu", "--seconds", "0.001", "--update", "--output", str(output)]
    for name, rate in (("core/tiny", 1e9), ("decode/1 x 1024$", 5e10)):
        monkeypatch.setattr(limits, "multiply_add_rate", lambda rate=rate: rate)
        assert main([name, *options]) == 0
    document = load(output)
    dense, decode = (row["figures"] for row in document["rows"])
    assert dense[OF_RATE] == pytest.approx(dense["TFLOP/s"] * 1000 / 50, rel=1e-3)
    assert decode[OF_BANDWIDTH] == pytest.approx(decode["GB/s"] / 20, rel=1e-3)
    assert "50 GFLOP/s" in table.limits(document)
    assert f"{OF_BANDWIDTH} {decode[OF_BANDWIDTH]:.3g}" in table.groups(document)


@pytest.mark.parametrize("factor", [1.01, math.nan])
def test_a_wrong_result_fails_and_is_not_timed(rehearse, output, monkeypatch, factor):
    right = sd.scaled_dot_product_attention
    monkeypatch.setattr(sd, "scaled_dot_product_attention", lambda **call: right(**call) * factor)
    assert rehearse("window of 256, 2048$", seconds="0.001") == 1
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


def test_a_run_goes_on_after_its_deadline(rehearse, output):
    assert rehearse("core/tiny") == 0
    assert rehearse("core/tiny", "small/dispatch", "--resume", "--deadline", "-1") == 0
    assert ["skipped" in row for row in load(output)["rows"]] == [False, True]
    assert rehearse("small/dispatch", "--resume") == 0
    assert ["skipped" in row for row in load(output)["rows"]] == [False, False]


def test_rows_of_another_setup_are_not_mixed_in(rehearse, output):
    output.write_text(RECORDED.read_text())
    with pytest.raises(SystemExit, match="from another setup"):
        rehearse("core/tiny", "--update")
    assert output.read_text() == RECORDED.read_text()


def test_an_unknown_row_names_the_groups(rehearse, capsys):
    with pytest.raises(SystemExit):
        rehearse("no such row")
    assert "the groups are core, peers, dense" in capsys.readouterr().err


@pytest.mark.parametrize(("text", "message"), [("{", "cannot read"), ('{"version": 2}', "not a version 1")])
def test_a_damaged_file_is_named(output, text, message):
    output.write_text(text)
    with pytest.raises(SystemExit, match=message):
        table.main([str(output)])


def test_every_plot_is_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import plot

    plot.main(["--output", str(tmp_path)])
    for name in ("headline.png", "speed.png", "scaling.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
