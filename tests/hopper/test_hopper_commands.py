"""`check` and `tune` on hopper, whose first launches they make in a child."""

import operator
import os
import time

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.cli import main, tune
from sdpa_dispatch.diagnostics.timing import Timing
from sdpa_dispatch.diagnostics.trial import Child, TrialError
from support.conformance import device_of

on_hopper = pytest.mark.parametrize("backend", ["hopper"])
DEVICE = device_of("hopper")


def test_a_child_that_fails_hangs_or_dies_is_reported_and_replaced():
    with Child() as child:
        first = child.call(os.getpid)
        assert child.call(os.getpid) == first != os.getpid()
        with pytest.raises(TrialError, match=r"hung for 0\.1 s"):
            child.call(time.sleep, 600, patience=0.1)
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)
        with pytest.raises(TrialError, match="ZeroDivisionError"):
            child.call(operator.truediv, 1, 0)
        with pytest.raises(TrialError, match="ended its process with status 7"):
            child.call(os._exit, 7)


@pytest.fixture
def trials(monkeypatch):
    """A real child would not have the simulator. Each entry of the list makes one more trial hang."""
    hangs = []

    def call(self, function, *arguments):
        if hangs:
            raise TrialError(hangs.pop())
        return function(*arguments)

    monkeypatch.setattr(Child, "call", call)
    return hangs


@on_hopper
def test_check_reports_a_hang_and_goes_on(backend, trials, capsys):
    trials.append("hung for 120 s")
    assert main(["check", "--device", DEVICE, "--backend", backend]) == 1
    hang, float16, bfloat16, total = capsys.readouterr().out.splitlines()
    assert "FAILED  dense: TrialError('hung for 120 s')" in hang
    assert "ok      3 calls" in float16 and "ok      4 calls" in bfloat16
    assert total == "7 passed, 1 failed"


@on_hopper
@pytest.mark.parametrize("hangs", [False, True])
def test_tune_admits_it_only_after_a_trial_a_check_and_a_timing(
    backend, hangs, trials, tmp_path, monkeypatch
):
    def clock(functions, device, turns):
        seconds = {each: 0.5 if each.backend == backend and each.tiles else 1.0 for each in functions}
        return {each: Timing(median, median * 0.99, median * 1.01) for each, median in seconds.items()}

    def attend():
        with sd.record() as calls:
            sd.scaled_dot_product_attention(query, query, query, softcap=30.0)
        return calls

    monkeypatch.setattr(tune, "time_in_turns", clock)
    query = torch.randn(1, 1, 140, 64, device=DEVICE).half()
    assert attend()[0].backend.value != backend
    attend().save(tmp_path / "calls.json")
    trials += ["hung for 120 s"] * 2 * hangs
    files = ["--calls", str(tmp_path / "calls.json"), "--output", str(tmp_path / "table.json")]
    assert main(["tune", "--device", DEVICE, *files]) == 0
    monkeypatch.setenv("SDPA_TUNING", str(tmp_path / "table.json"))
    assert (attend()[0].backend.value == backend) != hangs
