"""`record` and SDPA_DEBUG."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sdpa_dispatch as sd


def decode(steps):
    for keys in range(5, 5 + steps):
        key = torch.zeros(1, 2, keys, 8)
        sd.scaled_dot_product_attention(key[:, :, :1], key, key, torch.zeros(keys))


def test_record_holds_each_decision_and_sums_them_up():
    with sd.record() as outer:
        decode(3)
        with sd.record() as inner, sd.sdpa_kernel("math"):
            decode(1)
    decode(1)
    assert [call.spec.keys for call in outer] == [5, 6, 7, 5] and inner == outer[3:]
    lines = str(outer).splitlines()
    assert lines[1].split()[:2] == ["3", "cpu"] and "key lengths 5 to 7" in lines[1]
    assert "not cpu: runtime_disabled" in str(outer) and lines[-1].split(None, 1) == [
        "4",
        "in all: 3 cpu, 1 math",
    ]


def test_level_1_writes_each_decision_once_for_each_call_site(monkeypatch, capsys):
    monkeypatch.setenv("SDPA_DEBUG", " True ")
    decode(200)
    query = torch.zeros(1, 2, 1, 8)
    for _ in range(2):
        sd.scaled_dot_product_attention(query, query, query)
        sd.scaled_dot_product_attention(query, query, query)
    out, err = capsys.readouterr()
    assert not out and err.count("sdpa: test_observing.py:") == 3
    assert all(err.count(f"\n  {backend.value} ") == 3 for backend in sd.SDPBackend)


@pytest.mark.parametrize(("level", "entries"), [("2", 4), ("0", 0), ("", 0)])
def test_other_levels(monkeypatch, capsys, level, entries):
    monkeypatch.setenv("SDPA_DEBUG", level)
    decode(4)
    assert capsys.readouterr().err.count("sdpa: ") == entries


def test_a_mistyped_level_lists_the_valid_ones(monkeypatch):
    monkeypatch.setenv("SDPA_DEBUG", "verbose")
    with pytest.raises(ValueError, match=r"SDPA_DEBUG level 'verbose'.*0, 1, 2"):
        decode(1)


def test_blocks_that_end_together_all_stop_collecting():
    def run(_):
        with sd.record() as calls:
            barrier.wait()
        return calls

    barrier, interval = threading.Barrier(8), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            ended = [calls for _ in range(300) for calls in pool.map(run, range(8))]
    finally:
        sys.setswitchinterval(interval)
    decode(1)
    assert not any(ended)
