import importlib.metadata
import json
import re
import shlex

import pytest
import torch

from sdpa_dispatch import SDPBackend, explain, scaled_dot_product_attention, sdpa_kernel
from sdpa_dispatch.backends import cpu
from sdpa_dispatch.cli import main
from sdpa_dispatch.selection.names import BACKENDS
from support.processors import replaced, with_lanes
from support.programs import ROOT


@pytest.fixture
def command(capsys):
    def command(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as refusal:
            status = refusal.code
        return status, "".join(capsys.readouterr())

    return command


def test_version_is_the_one_that_heads_the_changelog(command):
    newest = re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)[1]
    assert command("--version") == (0, f"sdpa-dispatch {newest}\n")


def test_info_names_torch_and_every_backend(command):
    status, output = command("info")
    assert status == 0
    assert all(word in output for word in (torch.__version__, *(backend.value for backend in SDPBackend)))


def test_info_says_what_the_cpu_kernels_are_compiled_by_and_for(command, monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_CACHE_DIR", str(tmp_path))
    with with_lanes(16):
        output = " ".join(command("info")[1].split())
    assert f"llvmlite {importlib.metadata.version('llvmlite')}" in output
    assert f"SDPA_CACHE_DIR {tmp_path}" in output
    assert f"compiled for {cpu.host_target().cpu} with 16 lanes" in output


def test_info_says_why_no_cpu_kernel_can_run(command):
    with replaced(cpu, "host_target", lambda: "OSError: no executable memory"):
        status, output = command("info")
    assert status == 0 and "lanes" not in output
    assert re.search(r"cpu +unavailable +compiler: .*OSError: no executable memory", output)


@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        ("--dtype bf16 --device h100 --causal", "cudnn"),
        ("--dtype bf16 --device a100 --causal", "flash"),
        ("--dtype ' BF16' --device ' H100 ' --window '511, 0'", "flash"),
        ("--dtype fp32 --device h100 --mask 2,1,4096,4096 --grad", "efficient"),
        ("--dtype fp32 --device cpu --softcap 30 --sinks --seqused-k --return-lse", "cpu"),
    ],
)
def test_explain_routes_a_described_call(command, flags, backend):
    status, output = command(f"explain -q 2,32,4096,128 -k 2,8,4096,128 --gqa --json {flags}")
    assert (status, json.loads(output)["backend"]) == (0, backend)


@pytest.mark.parametrize(
    ("flags", "backend", "words"),
    [
        (
            "-q 8192,32,128 --packed 8 --max-q 4096 --max-k 4096 --causal --grad --device t4",
            "native",
            "packed 8 sequences",
        ),
        (
            "-q 4,32,128 -k 900,16,8,128 --gqa --packed 4 --max-q 1 --paged --quantized ' INT8' --sinks --device a100",
            "flash",
            "int8",
        ),
        ("-q 2,8,256,64 --causal --scale=-1 --device h100", "flash", "causal"),
    ],
)
def test_explain_takes_packed_paged_and_quantised_calls(command, flags, backend, words):
    decision = json.loads(command(f"explain --json {flags}")[1])
    assert decision["backend"] == backend and words in decision["call"]


def test_explain_exits_with_1_when_no_backend_is_left(command, monkeypatch):
    monkeypatch.setenv("SDPA_BACKENDS", "flash")
    status, output = command("explain -q 1,8,128,64 --dtype fp32 --device h100")
    assert status == 1
    assert "float32" in output


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-q 1,8,many,64", "many"),
        ("-q 1,8,128,64 --packed 2", "TOKENS,H,E"),
        ("-q 128,8,64 --paged", "need --packed"),
        ("-q 128,8,64 --packed two", "two"),
        ("-q 1,8,128,64 --quantized int3", "int3"),
        ("-q 1,8,128,64 --dtype int3", "int3"),
        ("-q 1,8,128,64 --device h9000", "h9000"),
        ("-q 1,8,128,64 -k 1,2,128,64", "enable_gqa"),
    ],
)
def test_explain_names_bad_input(command, flags, cause):
    status, output = command(f"explain {flags}")
    assert status == 2
    assert cause in output


@pytest.mark.parametrize(
    ("backend", "factor", "failures"),
    [("cpu", 1.0, 0), ("cpu", 1.05, 4), ("cpu", float("nan"), 4), ("math", 1.05, 4)],
)
def test_check_tells_a_right_backend_from_a_wrong_one(
    command, monkeypatch, scale_results, backend, factor, failures
):
    scale_results(backend, factor)
    monkeypatch.setattr("sdpa_dispatch.cli.check.BACKENDS", {backend: BACKENDS[backend]})
    status, output = command("check --device cpu")
    assert (status, output.count("FAILED")) == (bool(failures), failures), "one line for each dtype"


def test_the_debug_log_gives_a_backend_for_another_device_that_one_reason(monkeypatch, capsys):
    query = torch.zeros(1, 2, 3, 8, dtype=torch.float64)
    monkeypatch.setenv("SDPA_DEBUG", "2")
    with sdpa_kernel(["cpu", "native"]):
        scaled_dot_product_attention(query, query, query, softcap=2.0)
        explanation = str(explain(query, query, query, softcap=2.0))
    log = capsys.readouterr().err
    assert (
        re.search("cudnn +rejected  device: .*\n  \\w", log)
        and "math       rejected  runtime_disabled" in log
    )
    assert re.search("cudnn +rejected  runtime_disabled.*\n +device: .*\n +dtype: ", explanation)
