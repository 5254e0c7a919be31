"""What the selector decides for named devices, and how it says why."""

import dataclasses
from unittest import mock

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.core import devices
from sdpa_dispatch.selection.names import BACKENDS

B = sd.SDPBackend
CHECK_ORDER = [
    "device", "dtype", "nested", "tensor_shapes", "batch_and_heads", "head_dim", "dropout", "attn_mask",
    "mask_shape", "nonzero_seq_len", "last_dim_stride",
]  # fmt: skip


def meta(*shape, dtype=torch.float16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


NARROW = meta(2, 8, 256, 24)[..., :20]


def decide(device="h100", rows=256, keys=256, dim=64, batch=2, dtype=torch.float16, grad=False, **arguments):
    query, key = (meta(batch, 8, length, dim, dtype=dtype, grad=grad) for length in (rows, keys))
    return sd.explain(**{"query": query, "key": key, "value": key, **arguments}, device=device)


def mask(keys=256, **options):
    return meta(2, 1, 256, keys, **{"dtype": torch.bool, **options})


@pytest.mark.parametrize(
    ("arguments", "backend"),
    [
        ({}, "cudnn"),
        ({"device": "b200", "is_causal": True, "grad": True}, "cudnn"),
        ({"is_causal": True, "align": "bottom_right"}, "cudnn"),
        ({"is_causal": True, "align": "bottom_right", "keys": 300}, "flash"),
        ({"rows": 1}, "flash"),
        ({"window_size": (8, 0)}, "flash"),
        ({"dropout_p": 0.1}, "flash"),
        ({"dim": 256}, "flash"),
        ({"attn_mask": mask()}, "efficient"),
        ({"dim": 300}, "efficient"),
        ({"dtype": torch.float32, "dim": 512}, "efficient"),
        ({"dtype": torch.float64}, "tiled"),
        ({"keys": 0}, "math"),
        *[({"device": name}, "flash") for name in ("a100", "rtx4090", "RTX 4090", "mi300x")],
        ({"device": "t4"}, "native"),
        ({"device": "t4", "dtype": torch.bfloat16}, "native"),
        *[({"device": name}, "native") for name in ("mps", "xpu")],
        ({"device": "A100 no triton", "window_size": (8, 0)}, "native"),
        ({"device": "mps", "grad": True}, "tiled"),
        ({"device": "t4", "softcap": 30.0}, "tiled"),
        ({"device": "cpu"}, "cpu"),
        ({"device": None}, "math"),
    ],
    ids=str,
)
def test_default_choice(arguments, backend):
    assert decide(**arguments).backend is B(backend)


@pytest.mark.parametrize(
    ("backend", "arguments", "check", "words"),
    [
        ("flash", {"device": "t4"}, "device", ["7.5", "8.0"]),
        ("flash", {"dtype": torch.float32}, "dtype", ["float32", "float16 or bfloat16"]),
        ("flash", {"dim": 264}, "head_dim", ["264", "256"]),
        ("flash", {"attn_mask": mask()}, "attn_mask", ["no mask"]),
        ("flash", {"keys": 0}, "nonzero_seq_len", ["key length 0", "1"]),
        ("flash", {"batch": 0}, "batch_and_heads", ["batch 0"]),
        ("flash", {"alibi_slopes": meta(8, grad=True)}, "gradient", ["alibi_slopes"]),
        ("efficient", {"dim": 513}, "head_dim", ["513", "512"]),
        (
            "efficient",
            {"dim": 576, "value": meta(2, 8, 256, 512), "grad": True},
            "head_dim",
            ["576", "training"],
        ),
        (
            "efficient",
            {"dim": 512, "dtype": torch.float32, "device": "a100"},
            "head_dim",
            ["512", "256", "a100"],
        ),
        ("cpu", {}, "device", ["cuda", "cpu"]),
        ("cudnn", {"device": "mi300x"}, "device", ["gfx942", "NVIDIA"]),
        ("cudnn", {"batch": 65_536}, "batch_and_heads", ["65536", "65535"]),
        ("cudnn", {"query": NARROW, "key": NARROW, "value": NARROW}, "head_dim", ["20", "multiple of 8"]),
        ("cudnn", {"dim": 136}, "head_dim", ["136", "128"]),
        ("cudnn", {"dropout_p": 0.1}, "dropout", ["0.1", "1/16"]),
        ("cudnn", {"dropout_p": 0.25, "rows": 1}, "backward_lengths", ["query length 1"]),
        ("cudnn", {"attn_mask": mask(dtype=torch.float32)}, "attn_mask", ["float32", "float16"]),
        ("cudnn", {"attn_mask": mask(dtype=torch.float16, grad=True)}, "attn_mask", ["gradient"]),
        (
            "cudnn",
            {"attn_mask": mask(192), "keys": 192, "grad": True},
            "backward_lengths",
            ["192", "64 modulo 128"],
        ),
        ("cudnn", {"keys": 192, "grad": True}, "backward_lengths", ["192", "64 modulo 128"]),
        ("cudnn", {"rows": 1, "grad": True}, "backward_lengths", ["query length 1"]),
        ("flash", {"keys": 2**28}, "seq_len", ["268435456 keys"]),
        ("efficient", {"rows": 2**28 + 1}, "seq_len", ["268435456 query rows"]),
        ("cudnn", {"keys": 1}, "nonzero_seq_len", ["1", "2"]),
        ("cudnn", {"is_causal": True, "scale": -1.0}, "scale", ["-1", "positive"]),
        ("cudnn", {"softcap": 30.0}, "softcap", ["soft cap"]),
        ("cudnn", {"return_lse": True}, "return_lse", ["log-sum-exp"]),
        ("native", {"device": "mps", "grad": True}, "mps_gradient", ["query", "math"]),
        ("native", {"sinks": meta(8)}, "sinks", ["sinks"]),
        ("native", {"device": "cpu", "dropout_p": 0.5}, "dropout", ["0.5", "0"]),
        (
            "native",
            {"device": "cpu", "dtype": torch.float64, "attn_mask": mask(dtype=torch.float32)},
            "attn_mask",
            ["float32"],
        ),
    ],
    ids=str,
)
def test_a_rejection_names_the_value_and_the_limit(backend, arguments, check, words):
    ((name, message),) = decide(**arguments).rejections[B(backend)]
    assert name == check and all(word in message for word in words), message


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_checks_come_in_one_order_and_are_documented(backend):
    names = [check.__name__ for check in backend.checks]
    known = [name for name in CHECK_ORDER if name in names]
    assert names[: len(known)] == known
    assert all(check.__doc__ for check in backend.checks)


def test_every_failing_check_is_reported():
    with sd.sdpa_kernel("math"):
        decision = decide("t4", dtype=torch.float32, dim=300, attn_mask=mask())
    checks = [rejection.check for rejection in decision.rejections[B.FLASH_ATTENTION]]
    assert checks == ["runtime_disabled", "device", "dtype", "head_dim", "attn_mask"]
    assert decision.rejections[B.MATH] == () and B.MATH not in decision.rejections


@pytest.mark.parametrize(
    ("arguments", "repair", "check"),
    [
        (
            {"query": meta(3, 2, 8, 256, 64), "key": meta(3, 2, 8, 256, 64), "value": meta(3, 2, 8, 256, 64)},
            "rank",
            "tensor_shapes",
        ),
        ({"query": meta(1, 8, 256, 64)}, "batch", "batch_and_heads"),
        ({"value": meta(2, 1, 256, 64)}, "heads", "batch_and_heads"),
        ({"attn_mask": meta(256, 256)}, "mask_rank", "mask_shape"),
        ({"key": meta(2, 8, 256, 128)[..., ::2]}, "last_stride", "last_dim_stride"),
        ({"key": meta(2, 8, 256, 68)[..., 4:]}, "alignment", "alignment"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_repairs_are_reported_and_can_be_refused(arguments, repair, check):
    with sd.sdpa_kernel("cudnn"):
        decision = decide(**arguments)
    assert decision.backend is B.CUDNN_ATTENTION
    assert [note.split(":")[0] for note in decision.repairs] == [repair] and repair in str(decision)
    with sd.sdpa_kernel("cudnn", repair=False):
        strict = decide(**arguments)
    assert strict.backend is None and [name for name, _ in strict.rejections[B.CUDNN_ATTENTION]] == [check]


def test_strict_determinism_rejects_cudnn():
    torch.use_deterministic_algorithms(True)
    try:
        assert decide().rejections[B.CUDNN_ATTENTION][0].check == "deterministic"
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("triton", "words"), [(None, "not installed"), ((3, 5), "3.5")])
def test_without_a_usable_triton_native_runs(monkeypatch, triton, words):
    monkeypatch.setitem(
        devices.PROFILES, "t4", dataclasses.replace(devices.PROFILES["a100"], triton=triton, cudnn=None)
    )
    decision = decide("t4")
    assert decision.backend is B.NATIVE and words in decision.rejections[B.FLASH_ATTENTION][0].message


def decide_on(monkeypatch, like, facts, **arguments):
    monkeypatch.setitem(devices.PROFILES, "t4", dataclasses.replace(devices.PROFILES[like], **facts))
    return decide("t4", **arguments)


@pytest.mark.parametrize(
    ("facts", "backend", "words"),
    [
        ({"cudnn_error": "too new for this card"}, "cudnn", "too new for this card"),
        ({"missing_build_tool": "a C compiler"}, "flash", "a C compiler"),
        ({"capability": (11, 0)}, "efficient", "3.8 or later"),
    ],
)
def test_what_a_machine_lacks_is_a_rejection(monkeypatch, facts, backend, words):
    decision = decide_on(monkeypatch, "h100", facts)
    assert words in decision.rejections[B(backend)][0].message and decision.backend is not B.MATH


@pytest.mark.parametrize(
    ("facts", "arguments", "words"),
    [
        ({"cudnn": 91002}, {}, "91002"),
        ({"capability": (12, 0)}, {}, "9.x and 10.x only"),
        ({"capability": (11, 0), "triton": (3, 8)}, {}, "9.x and 10.x only"),
        ({}, {"rows": 777, "keys": 777}, "a plan for each new shape"),
    ],
)
def test_cudnn_leads_only_where_it_should(monkeypatch, facts, arguments, words):
    decision = decide_on(monkeypatch, "h100", facts, **arguments)
    assert decision.backend is B.FLASH_ATTENTION and words in str(decision)


def test_causal_half_precision_on_mps_gets_a_mask_until_torch_is_mended(monkeypatch):
    assert decide("mps", is_causal=True).repairs[0].startswith("one_mask")
    assert not decide_on(monkeypatch, "mps", {"torch_version": (2, 13)}, is_causal=True).repairs


def test_torchs_variable_demotes_cudnn(monkeypatch):
    monkeypatch.setenv("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")
    assert decide().backend is B.FLASH_ATTENTION


def test_a_cudnn_that_cannot_load_leaves_the_device_usable(monkeypatch):
    card = mock.Mock(major=7, minor=0, multi_processor_count=80, shared_memory_per_block_optin=98_304)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.backends.cudnn, "version", mock.Mock(side_effect=RuntimeError("not for sm_70")))
    assert devices.read_device.__wrapped__(torch.device("cuda", 0)).cudnn_error == "not for sm_70"


def test_the_text_has_a_line_for_every_backend():
    query, key = (
        meta(2, 32, 4096, 128, dtype=torch.float32, grad=True),
        meta(2, 8, 4096, 128, dtype=torch.float32),
    )
    decision = sd.explain(
        query, key, key, meta(2, 1, 4096, 4096, dtype=torch.bool), enable_gqa=True, device="h100"
    )
    assert str(decision).splitlines() == [
        "q (2, 32, 4096, 128) kv (2, 8, 4096, 128) float32 h100  mask bool (2, 1, 4096, 4096)  grad",
        "  hopper     rejected  dtype: got float32, needs float16 or bfloat16",
        "                       attn_mask: takes no mask tensor (is_causal, window_size and seqused_k need none)",
        "  flash      rejected  dtype: got float32, needs float16 or bfloat16",
        "                       attn_mask: takes no mask tensor (is_causal, window_size and seqused_k need none)",
        "  efficient  selected",
        "  flex       rejected  has_functions: needs score_mod, mask_mod or a BlockMask",
        "  cudnn      rejected  dtype: got float32, needs float16 or bfloat16",
        "  cpu        rejected  device: got cuda, needs cpu",
        "  native     eligible",
        "  tiled      eligible",
        "  math       eligible  would need 4.0 GiB for the scores",
    ]


def test_with_no_backend_left_the_error_is_the_explanation():
    query = torch.zeros(1, 1, 4, 8, dtype=torch.float64)
    with sd.sdpa_kernel("flash"), pytest.raises(RuntimeError) as raised:
        expected = str(sd.explain(query, query, query))
        sd.scaled_dot_product_attention(query, query, query)
    assert expected in str(raised.value) and "dtype: got float64" in expected


def test_a_mistyped_profile_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"'h1000'.*t4, a100.*h100.*mi300x"):
        decide("h1000")
