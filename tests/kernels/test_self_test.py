"""A kernel of flash or efficient is tried on a small call before its first use. Faults are planted in the
interpreted kernels."""

import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import self_test_launches
import torch
import triton
import triton.language as tl
from harness import interpreted_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sdpa_dispatch as sd
from sdpa_dispatch.backends.autograd.passes import load_passes
from sdpa_dispatch.backends.triton import self_test, verdicts
from sdpa_dispatch.cli import main
from sdpa_dispatch.runtime import plans
from sdpa_dispatch_kernels.common import forward, passes
from sdpa_dispatch_kernels.common.arguments import Sizes, decode_sizes
from sdpa_dispatch_kernels.common.backward import store_dk_dv
from sdpa_dispatch_kernels.flash import kernels as flash
from support import reference

pytestmark = interpreted_only
attention = sd.scaled_dot_product_attention
FLASH = sd.SDPBackend.FLASH_ATTENTION


@triton.jit
def whole_tiles_only(sizes):
    own = decode_sizes(sizes)
    return Sizes(own.batches, own.heads, own.group_size, own.q_len, own.kv_len // 64 * 64, *own[5:])


@triton.jit
def swapping_dk_and_dv(problem, dk, dv, tile, grads, config):
    store_dk_dv(problem, dv, dk, tile, grads, config)


@triton.jit
def not_compiling(sizes):
    tl.static_assert(False, "no such instruction")


@triton.jit
def one_percent_off(problem, row_sum):
    return 1.01 / row_sum


@triton.jit
def merging_nothing(inputs, sizes, outputs, config: tl.constexpr):
    tl.store(outputs.out.ptr + tl.arange(0, 16), 0.0)


def as_a_new_process():
    plans.clear()
    load_passes.cache_clear()
    for known in (verdicts._known, verdicts._announced, self_test._late_failures):
        known.clear()


@pytest.fixture(autouse=True)
def trials(monkeypatch, tmp_path):
    """The pass of each self-test that is run."""
    monkeypatch.setenv("SDPA_SELF_TEST", " On ")
    monkeypatch.setenv("SDPA_CACHE_DIR", str(tmp_path))
    found, tried = [], verdicts._tried
    monkeypatch.setattr(
        verdicts, "_tried", lambda variant, *rest: found.append(variant.pass_name) or tried(variant, *rest)
    )
    as_a_new_process()
    with sd.sdpa_kernel(["flash", "efficient", "math"], set_priority=True):
        yield found
    as_a_new_process()


def operands(rows=1, keys=64, trains=False):
    return [torch.randn(1, 1, size, 16).half().requires_grad_(trains) for size in (rows, keys, keys)]


def backend_of_a_right_call(tensors, attend=attention, **keywords):
    with sd.record() as calls:
        out = attend(*tensors, **keywords)
    expected = reference.attention(*tensors, **keywords)[0].half()
    torch.testing.assert_close(out, expected, atol=2e-3, rtol=2e-3)
    if out.requires_grad:
        gradients = (torch.autograd.grad(each.sum(), tensors) for each in (out, expected))
        torch.testing.assert_close(*gradients, atol=5e-3, rtol=5e-3)
    return calls[-1].backend.value


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]


def test_a_right_kernel_is_tried_once_and_then_found_on_disk(trials, caplog):
    assert sd.explain(*operands()).backend is FLASH and not trials
    for keys in (64, 65, 300):
        assert backend_of_a_right_call(operands(keys=keys)) == "flash"
    as_a_new_process()
    assert backend_of_a_right_call(operands()) == "flash"
    assert trials == ["forward"] and not warnings_in(caplog)


@pytest.mark.parametrize(
    "other",
    [
        mock.patch.object(verdicts, "driver_libraries", lambda: [("libcuda.so.999.1", 1)]),
        mock.patch.object(verdicts, "_source_digest", lambda: "edited"),
        mock.patch.object(triton, "__version__", triton.__version__ + ".post1"),
    ],
    ids=["driver", "source", "Triton"],
)
def test_a_verdict_does_not_outlive_what_it_rests_on(trials, other):
    attention(*operands())
    as_a_new_process()
    with other:
        attention(*operands())
    assert len(trials) == 2


def test_a_damaged_verdict_is_made_again(trials, tmp_path):
    attention(*operands())
    (path,) = tmp_path.glob("*.verdict")
    path.write_bytes(path.read_bytes() + b"it is wrong")
    as_a_new_process()
    assert backend_of_a_right_call(operands()) == "flash" and len(trials) == 2


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (whole_tiles_only, "forward pass is wrong.*the output has"),
        (not_compiling, "did not compile.*no such instr"),
    ],
    ids=["ragged edge", "no compilation"],
)
def test_a_faulty_kernel_is_rejected_with_one_warning(monkeypatch, trials, caplog, fault, words):
    monkeypatch.setattr(flash, "decode_sizes", fault)
    for keys in (64, 200):
        assert backend_of_a_right_call(operands(keys=keys)) == "efficient"
    (warning,) = warnings_in(caplog)
    assert "flash failed its self-test" in warning and len(trials) == 2
    as_a_new_process()
    (rejection,) = sd.explain(*operands()).rejections[FLASH]
    assert rejection.check == "self_test" and rejection.message in warning and len(trials) == 2
    with sd.sdpa_kernel("flash"), pytest.raises(sd.NoBackendError, match=words):
        attention(*operands())


def test_a_small_error_in_shared_code_rejects_both_backends(monkeypatch):
    monkeypatch.setattr(forward, "normaliser", one_percent_off)
    assert backend_of_a_right_call(operands()) == "math"


def test_a_fault_in_backward_costs_only_training_its_backend(monkeypatch, trials, caplog):
    monkeypatch.setattr(flash, "store_dk_dv", swapping_dk_and_dv)
    assert backend_of_a_right_call(operands(rows=5)) == "flash"
    assert backend_of_a_right_call(operands(rows=5, trains=True)) == "efficient"
    assert trials == ["forward", *["forward", "backward"] * 2]
    assert "the gradient of key has" in warnings_in(caplog)[0]


def test_the_variable_turns_it_off(monkeypatch, trials):
    monkeypatch.setattr(flash, "decode_sizes", whole_tiles_only)
    monkeypatch.setenv("SDPA_SELF_TEST", "FALSE")
    assert backend_of_a_right_call(operands()) == "flash" and not trials
    monkeypatch.setenv("SDPA_SELF_TEST", "maybe")
    with pytest.raises(sd.InvalidArgumentError, match="SDPA_SELF_TEST 'maybe'"):
        attention(*operands(rows=2))


def test_it_is_on_by_default_on_a_card_alone(monkeypatch):
    monkeypatch.delenv("SDPA_SELF_TEST")
    card, interpreter = (mock.Mock(is_present=True, interpreted=each) for each in (False, True))
    assert self_test.is_on(card) and not self_test.is_on(interpreter)
    assert not self_test.is_on(mock.Mock(is_present=False, interpreted=False))


def test_check_shows_a_rejected_kernel_to_fail(monkeypatch, capsys):
    monkeypatch.setattr(flash, "decode_sizes", not_compiling)
    assert main(["check", "--quick", "--backend", "flash"]) == 1
    assert "FAILED" in capsys.readouterr().out


def _packed(**keywords):
    offsets = torch.tensor([0, 1, 3], dtype=torch.int32)
    query = torch.randn(3, 2, 16).half()
    pool = sd.quantize(torch.randn(5, 16, 1, 16), "uint4", 8)
    table, used = torch.tensor([[0, 1], [4, 2]], dtype=torch.int32), torch.tensor([20, 9])
    return sd.varlen_attn(
        query, pool, pool, offsets, None, 2, 20, block_table=table, seqused_k=used, **keywords
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: _packed(enable_gqa=True, window_size=(7, 0), num_splits=2),
        lambda: attention(
            *operands(40), dropout_p=0.5, softcap=9.0, sinks=torch.ones(1), alibi_slopes=torch.ones(1)
        ),
        lambda: attention(*operands(3), torch.randn(3, 64), seqused_k=torch.tensor([9]), return_lse=True),
        lambda: attention(*operands(2), key_indices=torch.tensor([[[[1, 5], [7, -1]]]])),
        lambda: attention(*(each[0, 0].mT.contiguous().mT for each in operands(2))),
    ],
    ids=["paged uint4", "keywords", "bias", "listed keys", "repaired"],
)
def test_selection_foresees_the_kernels_and_right_ones_pass(trials, caplog, call):
    with sd.record() as calls:
        call()
    assert calls[0].backend.value != "math" and trials == ["forward"] and not warnings_in(caplog)


def test_random_state_and_results_are_those_without_it(monkeypatch, trials):
    def run(is_on):
        monkeypatch.setenv("SDPA_SELF_TEST", str(is_on))
        as_a_new_process()
        torch.manual_seed(1)
        return attention(*operands(), dropout_p=0.3), torch.get_rng_state()

    torch.testing.assert_close(run(True), run(False), atol=0, rtol=0)
    assert trials == ["forward"]


@pytest.mark.parametrize(
    "surroundings",
    [torch.inference_mode, lambda: torch.autocast("cpu", torch.float16), lambda: torch.device("meta")],
    ids=["inference mode", "autocast", "a default device"],
)
def test_the_callers_state_does_not_reach_it(trials, surroundings):
    tensors = operands()
    with surroundings(), sd.record() as calls:
        attention(*tensors)
    assert calls[0].backend is FLASH and trials == ["forward"]


def test_no_mode_or_checkpoint_sees_it(trials):
    counts = []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            checkpoint(attention, *operands(trains=True), use_reentrant=False).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0 and trials == ["forward", "backward"]


def test_threads_wait_for_one_test(trials):
    query, key, value = operands()
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda _: plans.plan_for(plans.Call(query, key, value)).backend, range(4))
    assert list(found) == ["flash"] * 4 and trials == ["forward"]


def test_a_graph_is_traced_with_the_next_backend(monkeypatch, trials):
    monkeypatch.setattr(flash, "decode_sizes", whole_tiles_only)
    torch._dynamo.reset()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager", dynamic=True)
    assert backend_of_a_right_call(operands(2, 70), compiled) == "efficient" and len(trials) == 2


def test_kernels_that_a_graph_reaches_later_are_tested_too(monkeypatch, caplog):
    monkeypatch.setattr(passes, "merge_splits", merging_nothing)
    torch._dynamo.reset()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager", dynamic=True)
    assert backend_of_a_right_call(operands(2, 70), compiled) == "flash"
    with torch._dynamo.config.patch(error_on_recompile=True):
        for keys in (1100, 1101):
            backend_of_a_right_call(operands(2, keys), compiled)
    (warning,) = warnings_in(caplog)
    assert "run on tiled" in warning and backend_of_a_right_call(operands(2, 70)) == "efficient"


def test_a_backward_pass_that_was_not_foreseen_is_tested_too(monkeypatch, caplog):
    tensors = operands(2, trains=True)
    out = attention(*tensors)
    monkeypatch.setattr(flash, "store_dk_dv", swapping_dk_and_dv)
    unaligned = torch.randn(33).half()[1:].view_as(out)
    gradients = (
        torch.autograd.grad(x, tensors, unaligned) for x in (out, reference.attention(*tensors)[0].half())
    )
    torch.testing.assert_close(*gradients, atol=5e-3, rtol=5e-3)
    assert "backward pass is wrong" in warnings_in(caplog)[0]


def test_in_a_capture_nothing_is_launched_for_it_and_the_test_comes_after(monkeypatch, trials, caplog):
    tensors = operands()
    with mock.patch.object(self_test, "is_capturing", lambda device: True):
        for _ in range(2):
            attention(*tensors)
    (warning,) = warnings_in(caplog)
    assert "untested" in warning and not trials
    attention(*tensors)
    assert trials == ["forward"]


@pytest.mark.parametrize(("error", "is_raised"), [(torch.OutOfMemoryError, True), (OSError, False)])
def test_a_passing_trouble_is_not_held_against_the_kernel(error, is_raised):
    with (
        mock.patch.object(passes.ForwardLauncher, "run", side_effect=error("no room")),
        pytest.raises(error) if is_raised else contextlib.nullcontext(),
    ):
        assert backend_of_a_right_call(operands()) == "math"
    as_a_new_process()
    assert backend_of_a_right_call(operands()) == "flash"


@pytest.mark.compiles
def test_it_launches_the_kernels_that_triton_would_for_the_call(with_compiler):
    wrong, compared = with_compiler(self_test_launches.differences, 250)
    assert wrong == []
    assert len(compared) == 15 and min(compared.values()) > 1, compared


class Windowed(torch.nn.Module):
    def forward(self, query, key, value):
        return attention(query, key, value, window_size=(key.shape[2] // 2, 3))


def test_export_and_torch_func_select_around_a_faulty_kernel(monkeypatch, caplog):
    monkeypatch.setattr(flash, "decode_sizes", whole_tiles_only)
    tensors, keys = tuple(operands(2, 70)), {2: torch.export.Dim.AUTO}
    program = torch.export.export(Windowed(), tensors, dynamic_shapes=(None, keys, keys))
    lowered = program.run_decompositions()
    assert "'efficient'" in lowered.graph_module.code and "'flash'" not in lowered.graph_module.code
    with sd.record() as calls:
        mapped = torch.vmap(Windowed())(*(each[None] for each in tensors))
    assert calls[0].backend.value == "efficient" and len(warnings_in(caplog)) == 1
    torch.testing.assert_close(mapped[0], lowered.module()(*tensors))
