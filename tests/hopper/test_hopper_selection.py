"""When hopper runs, and what it says when it does not."""

from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend as TorchBackend

import sdpa_dispatch as sd
from sdpa_dispatch.core import devices
from sdpa_dispatch.selection import tables
from sdpa_dispatch_kernels.hopper import variants

HOPPER = sd.SDPBackend.HOPPER_ATTENTION
WINDOW = {"window_size": (511, 0)}


def meta(*shape, dtype=torch.bfloat16, **keywords):
    return torch.empty(shape, dtype=dtype, device="meta", **keywords)


def explained(query=None, key=None, device="h100", **keywords):
    query = meta(2, 8, 1024, 128) if query is None else query
    key = query if key is None else key
    return sd.explain(query, key, key, device=device, **keywords)


def failed_checks(decision):
    return [check for check, _ in decision.rejections[HOPPER]]


def test_it_does_not_run_unasked_and_explain_says_why():
    decision = explained(**WINDOW)
    assert decision.backend.value == "flash"
    assert failed_checks(decision) == ["opt_in"]
    assert "hopper     rejected  opt_in: has never run on a GPU" in str(decision)


@pytest.mark.parametrize("named", ["hopper", HOPPER, ["flash", "hopper"]], ids=str)
def test_it_runs_when_a_block_names_it(named):
    with sd.sdpa_kernel(named):
        assert explained(**WINDOW).backend is HOPPER


def test_it_runs_when_it_is_enabled_or_listed(monkeypatch):
    with sd.sdpa_kernel(["cudnn", "flash"]):
        sd.enable_backend("hopper", True)
        assert [explained(**each).backend.value for each in (WINDOW, {})] == ["hopper", "cudnn"]
    monkeypatch.setenv("SDPA_BACKENDS", "hopper,flash")
    assert explained().backend is HOPPER


def test_torchs_names_do_not_ask_for_it():
    with sd.sdpa_kernel([TorchBackend.FLASH_ATTENTION, TorchBackend.CUDNN_ATTENTION]):
        assert explained(**WINDOW).backend.value == "flash"


def test_a_decode_step_is_left_to_flash():
    with sd.sdpa_kernel(["hopper", "flash"]):
        decision = explained(meta(2, 8, 1, 128), meta(2, 8, 4096, 128))
    assert decision.backend.value == "flash"
    assert "hopper     eligible  ranked lower: it does not split" in str(decision)


def write_table(path, tiles):
    entries = {tables.call_class(explained(**WINDOW).spec): tables.Entry("hopper", 1.4, tiles)}
    tables.save(tables.Table("h100", entries), path, {})


def test_a_table_gives_it_the_measured_calls_only(tmp_path, monkeypatch):
    *_, three_warpgroups = variants.other_tiles(128, backward=False)
    write_table(tmp_path / "table.json", sum(three_warpgroups, ()))
    monkeypatch.setenv("SDPA_TUNING", str(tmp_path / "table.json"))
    assert explained(**WINDOW).backend is HOPPER
    assert "chose hopper with its own tiles" in explained(**WINDOW).tuning
    assert (
        failed_checks(explained(is_causal=True))
        == failed_checks(explained(device="h200", **WINDOW))
        == ["opt_in"]
    )


def test_a_table_with_other_tiles_is_refused(tmp_path):
    write_table(tmp_path / "table.json", (128, 64, 4, 3) * 3)
    with pytest.raises(ValueError, match="none of hopper's variants"):
        tables.load(str(tmp_path / "table.json"))


@pytest.mark.parametrize(
    ("check", "arguments"),
    [
        *(("device", {"device": name}) for name in ("a100", "b200", "mi300x", "cpu")),
        ("dtype", {"query": meta(2, 8, 1024, 128, dtype=torch.float32)}),
        ("head_dim", {"query": meta(2, 8, 1024, 264)}),
        ("head_dim", {"query": meta(2, 8, 1024, 256, requires_grad=True)}),
        ("head_dim", {"query": meta(2, 8, 1024, 64)[..., :60]}),
        ("attn_mask", {"attn_mask": meta(1024, 1024)}),
        ("dropout", {"dropout_p": 0.1}),
        ("alibi_slopes", {"alibi_slopes": meta(8)}),
        ("nonzero_seq_len", {"key": meta(2, 8, 0, 128)}),
        ("total_size", {"query": meta(2**18, 8, 2, 64)}),
        ("total_size", {"key": meta(2, 8, 2**27, 128), "seqused_k": meta(2, dtype=torch.int32)}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_it_does_not_take_is_rejected_by_name(check, arguments):
    with sd.sdpa_kernel("hopper"):
        assert failed_checks(explained(**arguments)) == [check]


def test_paged_and_quantised_caches_are_rejected_by_name():
    query, offsets, table = meta(4, 2, 64), meta(3, dtype=torch.int32), meta(2, 4, dtype=torch.int32)
    pool, paging = meta(8, 16, 2, 64), {"block_table": table, "seqused_k": offsets[:2], "device": "h100"}
    tokens = torch.randn(1, 2, 40, 64).half()
    with sd.sdpa_kernel("hopper"):
        assert failed_checks(sd.explain_varlen(query, pool, pool, offsets, None, 2, 64, **paging)) == [
            "block_table"
        ]
        assert failed_checks(explained(tokens, sd.quantize(tokens, "int8"))) == ["quantized"]


@pytest.mark.parametrize(
    ("facts", "checks"),
    [
        ({"triton": (3, 8)}, []),
        ({"triton": (3, 7)}, ["triton_version"]),
        ({"triton": (3, 10)}, ["triton_version"]),
        ({"triton": None}, ["device"]),
        ({"interpreted": True}, ["device"]),
        ({"missing_build_tool": "a C compiler"}, ["device"]),
    ],
    ids=str,
)
def test_it_needs_a_triton_that_it_was_compiled_with(monkeypatch, facts, checks):
    monkeypatch.setitem(devices.PROFILES, "h100", replace(devices.PROFILES["h100"], **facts))
    with sd.sdpa_kernel("hopper"):
        assert failed_checks(explained()) == checks
