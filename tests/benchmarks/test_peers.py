"""The rows that race other libraries, with those that are installed and with stand-ins."""

import importlib.util
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest

import sdpa_dispatch as sd
from benchmarks import table, turns
from benchmarks.figures import AGAINST_PEERS, entries_of
from benchmarks.jobs import ROOT
from benchmarks.peers import forms_of
from benchmarks.problems import peers
from benchmarks.rows import cpu

OPTIONAL = ("openvino", "onnxruntime", "ggml")
torch_form = forms_of("torch")[""]


@pytest.fixture
def install(monkeypatch):
    """Takes the optional peers away, and gives a function that puts forms in the place of one."""
    monkeypatch.setattr(turns, "_MOST_NAPS", 0)
    for peer in OPTIONAL:
        monkeypatch.setitem(sys.modules, f"benchmarks.peers.{peer}", None)
    return lambda peer, **forms: monkeypatch.setitem(
        sys.modules, f"benchmarks.peers.{peer}", SimpleNamespace(FORMS=forms)
    )


def test_every_row_runs_with_torch_alone(install, rehearsed):
    document = rehearsed("^peers/")
    assert len(document["rows"]) == 12
    for row in document["rows"]:
        assert all(row["contenders"][name]["error"] <= row["tolerance"] for name in ("ours", "torch"))
        assert all("missing" in row["contenders"][peer] for peer in OPTIONAL)
    assert "| not installed | not installed | not installed |" in table.peers(document)
    assert "Peers that ran: torch. Did not run: openvino, onnxruntime, ggml." in table.peers(document)


@pytest.mark.parametrize("factor", [1.01, math.nan])
def test_a_peer_that_is_wrong_or_declines_is_recorded_and_not_timed(install, rehearsed, factor):
    def refusing(request):
        raise RuntimeError("no such kernel")

    install("ggml", flash=lambda request: lambda: torch_form(request)() * factor)
    install("openvino", paged=refusing, operator=lambda request: None)
    document = rehearsed("peers/dense", seconds="0.001")
    (row,) = document["rows"]
    assert list(row["contenders"]["ggml flash"]) == ["wrong"]
    assert entries_of("openvino", row) == {"openvino paged": {"declined": "RuntimeError: no such kernel"}}
    assert row["figures"][AGAINST_PEERS] == row["figures"]["torch / ours"]
    assert "| declined | not installed | wrong | torch |" in table.peers(document)
    assert "ggml flash is wrong" in table.groups(document)


def test_our_wrong_result_does_fail(install, rehearse, monkeypatch):
    right = sd.scaled_dot_product_attention
    monkeypatch.setattr(sd, "scaled_dot_product_attention", lambda *x, **call: right(*x, **call) * 1.01)
    assert rehearse("peers/dense") == 1


def test_the_figure_and_its_mean_are_against_the_fastest_form(install, rehearsed, monkeypatch):
    times = {"ours": 2.0, "torch": 8.0, "ggml quick": 2.5, "ggml close": 3.0, "ggml slow": 5.0}
    install("ggml", quick=torch_form, close=torch_form, slow=torch_form)
    monkeypatch.setattr(peers, "quickest_calls", lambda contenders, device: times)
    monkeypatch.setattr(
        peers, "weighed_and_timed", lambda names, *_: {x: turns.timing_of([times[x]] * 3) for x in names}
    )
    document = rehearsed("peers/dense", "peers/ViT", seconds="1")
    for row in document["rows"]:
        assert row["figures"][AGAINST_PEERS] == 1.25
        assert [name for name, entry in row["contenders"].items() if "outrun" in entry] == ["ggml slow"]
    assert document["means"]["peers"]["holds"] == ["peers/dense", "peers/ViT"]
    assert "| ggml quick | 1.25 |" in table.peers(document)
    summary = table.summary(document)
    assert "| peers | 2 | 4.00 | 4.00 | fastest peer / ours 1.25 ≥ 1.5: MISSED |" in summary
    assert "Peers that ran: torch, ggml." in summary


@pytest.mark.parametrize("peer", OPTIONAL)
def test_an_installed_peer_is_right_on_every_row(peer, monkeypatch):
    if importlib.util.find_spec(peer) is None:  # An import from here would leave its telemetry on.
        pytest.skip(f"needs {peer}")
    monkeypatch.setattr(peers, "PEERS", [peer])
    for name, problem in cpu.AMONG_PEERS.items():
        entries = entries_of(peer, problem.shrunk().measure("cpu", 0))
        assert any("error" in entry for entry in entries.values()), (name, entries)
        assert not any("wrong" in entry for entry in entries.values()), (name, entries)


@pytest.mark.skipif(importlib.util.find_spec("openvino") is None, reason="needs openvino")
def test_openvino_is_imported_without_its_telemetry():
    program = "import sys, benchmarks.peers.openvino; print('openvino_telemetry' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == "False"
