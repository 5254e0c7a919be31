"""The library as fresh Python processes meet it, with none of the suite's set-up."""

import importlib.metadata

import pytest

import sdpa_dispatch as sd
from support.programs import ROOT, python

FLASH_AGAINST_TORCH = """
import torch, sdpa_dispatch as sd
inputs = torch.randn(3, 1, 2, 40, 16, dtype=torch.float16)
with sd.sdpa_kernel("flash"):
    output = sd.scaled_dot_product_attention(*inputs, is_causal=True)
expected = torch.nn.functional.scaled_dot_product_attention(*inputs.float(), is_causal=True)
torch.testing.assert_close(output.float(), expected, atol=2e-3, rtol=2e-3)
"""


def test_importing_and_calling_load_nothing_heavy():
    program = """
import sys, torch
before = set(sys.modules)
import sdpa_dispatch as sd
print("llvmlite" in sys.modules)
sd.scaled_dot_product_attention(*torch.randn(3, 1, 2, 8, 8))
print({"triton", "transformers", "torch._dynamo"} & (set(sys.modules) - before), torch.cuda.is_initialized())
"""
    assert python("-c", program).splitlines() == ["False", "set() False"]


def test_it_works_without_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch, sdpa_dispatch as sd
inputs = torch.randn(3, 1, 2, 8, 16, dtype=torch.float16)
expected = torch.nn.functional.scaled_dot_product_attention(*inputs)
torch.testing.assert_close(sd.scaled_dot_product_attention(*inputs), expected, atol=2e-3, rtol=2e-3)
print(sd.explain(*inputs).rejections[sd.SDPBackend.FLASH_ATTENTION])
"""
    assert "Triton is not installed" in python("-c", program, TRITON_INTERPRET="1")


def test_the_stock_interpreter_runs_float16_and_is_refused_bfloat16():
    program = (
        FLASH_AGAINST_TORCH
        + "print(sd.explain(*inputs.bfloat16()).rejections[sd.SDPBackend.FLASH_ATTENTION])"
    )
    assert "bfloat16" in python("-c", program, TRITON_INTERPRET="1")


def test_the_stock_interpreter_runs_a_decode_that_is_split():
    program = """
import torch, sdpa_dispatch as sd
inputs = [torch.randn(1, 1, length, 16) for length in (1, 2048, 2048)]
with sd.sdpa_kernel("efficient"):
    output = sd.scaled_dot_product_attention(*inputs)
print("close", torch.allclose(output, torch.nn.functional.scaled_dot_product_attention(*inputs), atol=1e-6))
"""
    assert "close True" in python("-c", program, TRITON_INTERPRET="1")


def test_the_demo_checks_the_cpu_and_flash_kernels():
    assert python(ROOT / "examples" / "demo.py").count("agrees") == 8


@pytest.mark.network
@pytest.mark.parametrize(
    ("example", "evidence"),
    [
        ("patched_model", "Paris"),
        ("paged_int8_generation", "Paris"),
        ("packed_fine_tuning", "packed 3 sequences"),
    ],
)
def test_the_examples_run(example, evidence):
    assert evidence in python(ROOT / "examples" / f"{example}.py")


@pytest.mark.network
def test_an_installed_wheel_holds_the_kernels(tmp_path):
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path, ROOT)
    program = FLASH_AGAINST_TORCH + "import sdpa_dispatch_kernels as k; print(sd.__file__, k.__file__)"
    output = python("-c", program, TRITON_INTERPRET="1", PYTHONPATH=str(tmp_path))
    assert output.count(str(tmp_path)) == 2
    (installed,) = importlib.metadata.distributions(name="sdpa-dispatch", path=[str(tmp_path)])
    assert installed.version == sd.__version__
    assert all("extra ==" in each for each in installed.requires if each.startswith("triton"))
    assert "efficient" in python("-m", "sdpa_dispatch", "info", PYTHONPATH=str(tmp_path))


def test_a_child_forked_while_another_thread_switches_backends_can_switch_too():
    program = """
import os, signal, threading, sdpa_dispatch as sd
is_done = threading.Event()
def switch():
    while not is_done.is_set():
        with sd.sdpa_kernel("math"), sd.record():
            pass
thread = threading.Thread(target=switch)
thread.start()
statuses = []
for _ in range(20):
    if not (child := os.fork()):
        signal.alarm(20)
        with sd.sdpa_kernel("cpu"), sd.record():
            os._exit(0)
    statuses.append(os.waitpid(child, 0)[1])
is_done.set()
print("statuses", set(statuses))
"""
    assert "statuses {0}" in python("-c", program)


def test_an_import_under_inference_mode_does_not_hinder_training():
    program = """
import torch
with torch.inference_mode():
    import sdpa_dispatch as sd
    sd.scaled_dot_product_attention(*torch.randn(3, 1, 2, 8, 16))
inputs = torch.randn(3, 1, 2, 8, 16, requires_grad=True)
sd.scaled_dot_product_attention(*inputs).sum().backward()
print("finite", bool(inputs.grad.isfinite().all()))
"""
    assert "finite True" in python("-c", program)
