import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.core.devices import find_device
from sdpa_dispatch.selection import tables

VERSION_1 = Path(__file__).parent.parent / "fixtures" / "tuning-v1.json"
CLASS = "float32 BH=8 L=128 S=128 E=64 Ev=64 group=1"


def document(entry=None, name=CLASS, **changes):
    entries = {name: {"backend": "math", "speedup": 1.5, **(entry or {})}}
    return json.dumps({"version": 1, "device": find_device("cpu").model, "entries": entries, **changes})


@pytest.fixture
def use(tmp_path, monkeypatch):
    def use(text):
        path = tmp_path / "table.json"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        monkeypatch.setenv("SDPA_TUNING", str(path))

    return use


def decide(length=128, **options):
    query = torch.empty(1, 8, length, 64)
    return sd.explain(query, query, query, **options)


def test_a_version_1_table_opens_whole_and_saves_unchanged(tmp_path):
    table = tables.load(str(VERSION_1))
    assert table.entries[f"{CLASS} causal train"] == tables.Entry("native", 1.2)
    tables.save(table, tmp_path / "again.json", {"torch": "2.14.1"})
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(VERSION_1.read_text())


def test_a_rewritten_table_is_read_again(use):
    for backend in ("math", "native"):
        use(document({"backend": backend}))
        assert decide().backend.value == backend
        with sd.record() as calls:
            sd.scaled_dot_product_attention(*torch.randn(3, 1, 8, 128, 64))
        assert calls[0].backend.value == backend


def test_a_table_reroutes_its_class_of_calls_and_says_so(use):
    use(document())
    assert [decide(length).backend.value for length in (127, 128, 255, 256)] == ["cpu", "math", "math", "cpu"]
    assert "chose math, measured 1.50 times" in str(decide())
    with sd.record() as calls:
        sd.scaled_dot_product_attention(*torch.randn(3, 1, 8, 128, 64))
    assert calls[0].backend is sd.SDPBackend.MATH


def test_a_table_cannot_overrule_a_check(use):
    use(document({"backend": "native"}, name=f"{CLASS} softcap"))
    decision = decide(softcap=5.0)
    assert decision.backend is sd.SDPBackend.CPU_ATTENTION
    assert "prefers native" in decision.tuning


@pytest.mark.parametrize("set_priority", [False, True])
def test_a_table_cannot_overrule_the_user(use, set_priority):
    use(document())
    with sd.sdpa_kernel(["cpu", "math"] if set_priority else ["cpu"], set_priority=set_priority):
        assert decide().backend is sd.SDPBackend.CPU_ATTENTION


def test_a_table_from_another_device_is_not_applied(use):
    use(document(device="NVIDIA T4"))
    assert decide().backend is sd.SDPBackend.CPU_ATTENTION
    assert "measured on 'NVIDIA T4'" in decide().tuning


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_edited_on_windows_reads_the_same(use, encoding):
    edited = document(
        {"backend": " Math "}, f" {CLASS.upper()} ", device=f"{find_device('cpu').model.lower()} "
    )
    use(edited.replace(", ", ",\r\n").encode(encoding))
    assert decide().backend is sd.SDPBackend.MATH


BAD = {
    "not JSON": document()[:-9],
    "'version' is missing": "[]",
    "newer than version 1": document(version=2),
    "'entries' is missing or malformed": document(entries=[]),
    "the backend 'fast'": document({"backend": "fast"}),
    "no positive number": document({"speedup": -1}),
    "rows, keys, warps and stages": document({"tiles": [48, 64, 4, 2] * 3}),
    "larger than the limit": document() + " " * tables.LARGEST_FILE,
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_table_names_the_file_and_the_cause(use, cause):
    use(BAD[cause])
    with pytest.raises(sd.InvalidArgumentError, match=rf"table\.json.*{cause}"):
        decide()


def test_a_missing_table_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_TUNING", str(tmp_path / "absent.json"))
    with pytest.raises(sd.InvalidArgumentError, match="cannot read the tuning table"):
        decide()


def test_a_relative_path_outlasts_a_change_of_directory(tmp_path):
    (tmp_path / "table.json").write_text(document())
    program = (
        "import os, torch, sdpa_dispatch as sd; os.chdir('..');"
        "print(sd.explain(*torch.empty(3, 1, 8, 128, 64)).backend.value)"
    )
    variables = os.environ | {"SDPA_TUNING": "table.json"}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=variables) == b"math\n"
