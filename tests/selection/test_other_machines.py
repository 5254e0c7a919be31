"""Cards, libraries and settings of torch that this machine need not have."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch.nn import attention
from torch.utils._python_dispatch import TorchDispatchMode

import sdpa_dispatch as sd
from sdpa_dispatch import _compat
from sdpa_dispatch.backends.aten import common, native
from sdpa_dispatch.backends.tiled.passes import PASSES
from sdpa_dispatch.core import devices, toolchain, views
from sdpa_dispatch.core.arguments import as_call
from sdpa_dispatch.core.spec import describe
from sdpa_dispatch.runtime import plans
from sdpa_dispatch.selection.selector import Selection
from sdpa_dispatch.selection.switches import current_settings
from sdpa_dispatch.varlen import _packed_call
from sdpa_dispatch_kernels.call import Wanted
from support import reference
from support.conformance import operands

Torch = attention.SDPBackend


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def decide(like="h100", facts=None, rows=256, dtype=torch.float16, **arguments):
    key = meta(2, 8, 256, 64, dtype=dtype)
    arguments = {"query": meta(2, 8, rows, 64, dtype=dtype), "key": key, "value": key, **arguments}
    with mock.patch.dict(
        devices.PROFILES, {like: dataclasses.replace(devices.PROFILES[like], **facts or {})}
    ):
        return sd.explain(**arguments, device=like)


def failed(decision, backend):
    return [each.check for each in decision.rejections[sd.SDPBackend(backend)]]


@pytest.mark.parametrize(
    ("capability", "version", "arguments", "is_refused"),
    [
        *[((10, 0), version, {"rows": 1}, True) for version in (91900, 92400, 92500)],
        *[((10, 0), version, {"rows": 1}, False) for version in (91801, 92401, 92501)],
        ((10, 3), 92000, {"rows": 1}, True),
        ((11, 0), 92000, {"rows": 1}, True),
        ((10, 0), 92000, {"rows": 2}, False),
        ((9, 0), 92000, {"rows": 1}, False),
        ((12, 0), 92000, {"rows": 1}, False),
        ((10, 7), 92401, {}, True),
        ((10, 7), 92500, {}, False),
        ((9, 0), 91001, {}, True),
        ((9, 0), 91300, {"dropout_p": 0.25}, True),
        ((9, 0), 91300, {}, False),
    ],
    ids=str,
)
def test_faulty_releases_of_cudnn(monkeypatch, capability, version, arguments, is_refused):
    decision = decide("b200", {"capability": capability, "cudnn": version}, **arguments)
    assert failed(decision, "cudnn") == ["cudnn_version"] * is_refused
    torch_picks(monkeypatch, Torch.CUDNN_ATTENTION)
    assert ("cudnn_version" in (native.torch_choice(decision.spec) or "")) == is_refused


def torch_picks(monkeypatch, choice):
    monkeypatch.setattr(common, "example_inputs", lambda *arguments: ())
    monkeypatch.setattr(native, "_ask_torch", lambda *arguments, **keywords: choice)


@pytest.mark.parametrize("choice", [Torch.CUDNN_ATTENTION, Torch.FLASH_ATTENTION], ids=str)
def test_native_keeps_to_the_grid_of_torchs_kernels(monkeypatch, choice):
    torch_picks(monkeypatch, choice)
    many = meta(65_536, 1, 8, 64)
    assert "65535" in native.torch_choice(decide(query=many, key=many, value=many).spec)


@pytest.mark.parametrize(
    ("like", "dtype", "dim", "is_copied"),
    [
        ("a100", torch.float32, 64, True),
        ("a100", torch.float16, 64, True),
        ("t4", torch.float16, 64, True),
        ("t4", torch.float32, 64, False),
        ("a100", torch.float16, 20, False),
        ("mps", torch.float32, 64, False),
    ],
    ids=str,
)
def test_native_gets_aligned_rows(like, dtype, dim, is_copied):
    x = meta(2, 8, 256, dim + 3, dtype=dtype)[..., 3:]
    with sd.sdpa_kernel("native"):
        assert (
            decide(like, query=x, key=x, value=x).repairs
            == ("alignment: copied query, key, value",) * is_copied
        )
    with sd.sdpa_kernel("native", repair=False):
        assert failed(decide(like, query=x, key=x, value=x), "native") == ["alignment"] * is_copied


def test_the_probe_sees_the_real_alignment():
    query, key = meta(2, 8, 256, 64, dtype=torch.float32), meta(2, 8, 256, 67, dtype=torch.float32)[..., 3:]
    spec = describe(as_call(query, key, query), dataclasses.replace(devices.PROFILES["xpu"], label="meta"))
    assert [each.storage_offset() % 4 == 0 for each in common.example_inputs(spec)[:3]] == [True, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_unaligned_rows_run_fused_on_native(dtype):
    stored = torch.randn(3, 2, 4, 128, 67, dtype=dtype, device="cuda")
    # With torch's math off, a call that it could not fuse would raise.
    with attention.sdpa_kernel([Torch.FLASH_ATTENTION, Torch.EFFICIENT_ATTENTION]), sd.sdpa_kernel("native"):
        for inputs in (stored[..., 3:].contiguous(), stored[..., 3:]):
            expected = reference.attention(*inputs)[0].to(dtype)
            torch.testing.assert_close(
                sd.scaled_dot_product_attention(*inputs), expected, atol=2e-3, rtol=2e-3
            )


@pytest.fixture
def activate(monkeypatch):
    """Activates an implementation that changes no kernel."""
    monkeypatch.setattr(attention._registry, "_FLASH_ATTENTION_IMPLS", {})

    def activated(name):
        attention.register_flash_attention_impl(name, register_fn=mock.Mock)
        attention.activate_flash_attention_impl(name)

    yield activated
    attention.restore_flash_attention_impl(_raise_warn=False)


@pytest.mark.parametrize(
    ("name", "arguments", "backend"),
    [
        ("FA3", {}, "native"),
        ("FA3", {"rows": 1}, "native"),
        ("FA4", {"like": "b200", "is_causal": True}, "native"),
        ("another", {"like": "a100"}, "native"),
        ("FA3", {"like": "a100"}, "flash"),
        ("FA3", {"dropout_p": 0.1}, "flash"),
        ("FA3", {"window_size": (8, 0)}, "flash"),
        ("FA3", {"rows": 100, "is_causal": True}, "flash"),
        ("FA3", {"attn_mask": meta(256, 256)}, "efficient"),
        ("FA3", {"dtype": torch.float32}, "efficient"),
    ],
    ids=str,
)
def test_an_activated_flash_kernel_leads_where_it_takes_the_call(activate, name, arguments, backend):
    activate(name)
    decision = decide(**arguments)
    assert decision.backend.value == backend
    assert (f"activate_flash_attention_impl has chosen {name}" in str(decision)) == (backend == "native")


def test_an_activated_flash_kernel_is_what_torchs_flash_member_means(activate):
    activate("FA3")
    with attention.sdpa_kernel(Torch.FLASH_ATTENTION):
        assert decide().backend.value == "native"
    with attention.sdpa_kernel([Torch.CUDNN_ATTENTION, Torch.FLASH_ATTENTION], set_priority=True):
        assert decide().backend.value == "cudnn"
    with sd.sdpa_kernel(["flash", "native"], set_priority=True):
        assert decide().backend.value == "flash"


def test_activating_a_flash_kernel_ends_the_old_plans(activate):
    call = as_call(**operands())
    before = plans.plan_for(call)
    activate("FA3")
    assert plans.plan_for(call) is not before


@pytest.mark.gpu
def test_an_activated_flash_kernel_runs_in_place_of_cudnn(activate):
    query = torch.randn(2, 4, 256, 64, dtype=torch.float16, device="cuda", requires_grad=True)
    for _ in range(3):
        sd.scaled_dot_product_attention(query, query, query)
    activate("another")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sd.scaled_dot_product_attention(query, query, query)
    assert "aten::_scaled_dot_product_flash_attention" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("capability", "triton", "words"),
    [
        ((13, 0), (3, 9), "13.0"),
        ((12, 2), (3, 6), "12.2"),
        ((10, 7), (3, 8), "3.9 or later"),
        ((10, 7), (3, 9), None),
    ],
    ids=str,
)
def test_a_card_that_triton_does_not_know(capability, triton, words):
    decision = decide("b200", {"capability": capability, "triton": triton})
    for backend in ("flash", "efficient"):
        messages = [each.message for each in decision.rejections[sd.SDPBackend(backend)]]
        assert words in messages[0] if words else not messages


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """One that has all that Triton needs."""
    for name in ("libcuda.so.1", "Python.h"):
        (tmp_path / name).touch()
    monkeypatch.setattr(toolchain.shutil, "which", lambda name: name)
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda name: tmp_path)
    listing = f"\tlibcuda.so.1 (libc6,x86-64) => {tmp_path}/libcuda.so.1\n"
    monkeypatch.setattr(toolchain.subprocess, "check_output", mock.Mock(return_value=listing))
    for name in ("TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR", "TRITON_CACHE_MANAGER", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    assert toolchain.missing_build_tool(is_nvidia=True) is None
    return tmp_path


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "TRITON_HOME"])
def test_a_cache_that_cannot_be_written(monkeypatch, machine, variable):
    monkeypatch.setenv(variable, str(machine / "Python.h" / "below a file"))
    assert "below a file" in toolchain.missing_build_tool(is_nvidia=True)


def test_a_driver_that_cannot_be_found(monkeypatch, machine):
    toolchain.subprocess.check_output.return_value = ""
    assert "libcuda.so.1" in toolchain.missing_build_tool(is_nvidia=True)
    assert toolchain.missing_build_tool(is_nvidia=False) is None
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/nowhere:{machine}")
    assert toolchain.missing_build_tool(is_nvidia=True) is None
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", "/nowhere")
    assert "libcuda.so.1" in toolchain.missing_build_tool(is_nvidia=True)


@pytest.mark.parametrize("middle", [("FLASH_ATTENTION", "MATH"), ("MATH", "FLASH_ATTENTION")], ids=str)
def test_the_order_that_torch_sets_on_an_xpu_is_not_the_users(middle):
    before = decide("xpu", softcap=30.0)
    order = [
        getattr(Torch, name) for name in ("OVERRIDEABLE", *middle, "EFFICIENT_ATTENTION", "CUDNN_ATTENTION")
    ]
    with attention.sdpa_kernel(order, set_priority=True):
        after = decide("xpu", softcap=30.0)
    assert (after.backend.value, after.order) == ("tiled", before.order)


@pytest.mark.parametrize(
    "keywords",
    [{}, {"is_causal": True}, {"attn_mask": torch.linspace(-3, 3, 23).bfloat16()}, {"window_size": (4, 0)}],
    ids=["plain", "causal", "mask", "window"],
)
def test_bfloat16_on_a_t4_is_one_call_in_float32(monkeypatch, keywords):
    inputs = [each.bfloat16().requires_grad_() for each in operands(rows=40).values()]
    call = as_call(*inputs, **keywords)
    spec = describe(call, devices.PROFILES["t4"])
    monkeypatch.setattr(_compat, "torch_attention", mock.Mock(wraps=_compat.torch_attention))
    out, _ = Selection(call, spec, current_settings()).prepare(call, spec)(call)
    assert [each.args[0].dtype for each in _compat.torch_attention.call_args_list] == [torch.float32]
    expected = reference.attention(*inputs, **keywords)[0].bfloat16()
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), inputs[2]) for each in (out, expected)))


def test_bfloat16_on_a_t4_is_not_widened_to_no_purpose():
    def chosen(**arguments):
        return decide("t4", dtype=torch.bfloat16, **arguments).backend.value

    assert decide("t4", dtype=torch.bfloat16).repairs == ("float32: converted query, key, value",)
    assert chosen(softcap=30.0) == chosen(rows=1, seqused_k=meta(2, dtype=torch.int32)) == "tiled"
    with sd.sdpa_kernel(["native", "tiled"], repair=False):
        assert chosen() == "tiled"


class StridedWrites(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        written = (kwargs or {}).get("out", args[0] if func._schema.is_mutable else None)
        if written is not None and (not written.is_contiguous() or written.storage_offset()):
            self.names.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def tiled_call(kind):
    arguments = operands(heads=4, kv_heads=2, rows=300, keys=310)
    if kind == "packed":
        starts = torch.tensor([0, 5, 12, 17, 300])
        tokens = (arguments[name][0].transpose(0, 1) for name in ("query", "key", "value"))
        keywords = {**sd.varlen_attn.__kwdefaults__, "enable_gqa": True, "is_causal": True}
        return _packed_call(*tokens, starts, starts, 300, 300, **keywords)
    arguments["query"] = torch.randn(2, 300, 4, 16).transpose(1, 2)
    keywords = {
        "window": {
            "window_size": (40, 3),
            "softcap": 5.0,
            "alibi_slopes": torch.rand(4),
            "sinks": torch.rand(4),
        },
        "lengths": {"seqused_k": torch.tensor([9, 300]), "is_causal": True},
        "listed": {"key_indices": torch.randint(310, (2, 2, 300, 5))},
    }
    return as_call(**arguments, attn_mask=torch.randn(2, 1, 300, 310), **keywords[kind])


@pytest.mark.parametrize("kind", ["window", "lengths", "listed", "packed"])
def test_on_mps_tiled_only_copies_into_a_strided_view(monkeypatch, kind):
    call = tiled_call(kind)
    wanted = Wanted(query=True, key=True, value=True, attn_mask=call.attn_mask is not None)

    def passes():
        result = PASSES.forward(call, True)
        return result, PASSES.backward(call, result, result.out.cos(), result.lse.cos(), wanted)

    expected = passes()
    monkeypatch.setattr(views, "_FAULTY_DEVICES", ("cpu",))
    with StridedWrites() as writes:
        got = passes()
    torch.testing.assert_close(got, expected)
    assert writes.names <= {"copy_", "zero_"}
