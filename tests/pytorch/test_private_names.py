"""A private name that is missing costs only what needs it, and `explain` and `info` say so."""

import re
import sys

import pytest
import without_a_name as uses

from sdpa_dispatch._private_names import COSTS, missing
from support.programs import compiling_process, python

pytestmark = pytest.mark.xdist_group("private names")

# By the end of the name. Without any other, every use works.
LOST = {
    "_fused_sdp_choice": [uses.native],
    "_cudnn_attention.default": [uses.cudnn],
    "_cudnn_attention_backward.default": [uses.cudnn],
    "_make_wrapper_subclass": [uses.keyword_mask, uses.computing_with_a_mask],
    "_schema": [uses.computing_with_a_mask, uses.score_mod, uses.trained_score_mod],
    "TorchDispatchMode": [uses.score_mod, uses.trained_score_mod],
    "bypassing_wrapper": [uses.compiled_score_mod_whole],
    "current_subtracer": [uses.compiled_score_mod_whole],
    ":_check": [uses.sizes_from_data],
    "_tracing_state": [uses.jit_trace] if uses.jit_trace in uses.QUICK_USES else [],
    "_SetExcludeDispatchKeyGuard": [uses.packed_documents, uses.trained_score_mod],
    "_disable_current_modes": [uses.dispatch_mode],
    "_DisableFuncTorch": [uses.vmap],
    "_ragged_idx": [uses.compiled_jagged],
    "_custom_op_handlers": [uses.context_parallel],
    "enable_load_balance": [uses.context_parallel],
    "_replaced_functions": [uses.context_parallel],
}
# Those that take a while are tried only where they meet the name.
SLOW_USES = {
    uses.compiled: (
        "_transforms_active", "_DisableAutocast", "_current_level", "_dispatch_stack", "is_fake", "detect_fake_mode",
        "ORDERED", "DisableTorchFunction", "environ._data",
    ),
    uses.compiled_score_mod: ("_disable_dynamo", "current_tx"),
    uses.compiled_score_mod_whole: ("bypassing_wrapper", "current_subtracer"),
    uses.compiled_multihead: ("_check_key_padding_mask", "_in_projection_packed"),
    uses.compiled_jagged: ("_ragged_idx", "_maybe_max_seqlen"),
    uses.compiled_checks: ("_assert_async",),
    uses.sizes_from_data: (":_check", "is_fake"),
    uses.context_parallel: (
        "_custom_op_handlers", "enable_load_balance", "_replaced_functions", "_cudnn_attention.default",
    ),
}  # fmt: skip


@pytest.fixture(scope="module")
def in_another_process():
    with compiling_process() as call:
        yield call


def test_this_torch_has_every_name():
    assert missing(imports=True) == {}


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("name", COSTS)
def test_a_missing_name_costs_only_what_needs_it(in_another_process, name):
    slow_uses = [use for use, ends in SLOW_USES.items() if name.endswith(ends)]
    errors, explanation, info = in_another_process(uses.outcome_without, name, slow_uses)
    lost = {use.__name__ for end, each in LOST.items() if name.endswith(end) for use in each}
    assert set(errors) == lost, "\n".join(errors.values())
    reason = f"has no {name.replace(':', '.')}, so {COSTS[name]}"
    for text in (explanation, info, *errors.values()):
        assert reason in text


def test_the_library_imports_and_runs_with_names_really_deleted():
    """All at once, of those that torch itself can spare for a plain call."""
    program = """
import torch
del torch._C._dynamo.guards.TensorGuards, torch._C._get_sdp_priority_order, torch._C._DisableAutocast
del torch._fused_sdp_choice, torch._assert_async, torch._C._functorch.is_legacy_batchedtensor
import sdpa_dispatch as sd
tensors = [torch.randn(1, 2, 5, 8) for _ in range(3)]
for _ in range(3):
    out = sd.scaled_dot_product_attention(*tensors)
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(*tensors))
print(sd.explain(*tensors))
"""
    printed = python("-c", program)
    assert len(re.findall("^  missing: ", printed, re.MULTILINE)) == 6
    assert re.search(r"native +rejected +torch_version: .* has no torch._fused_sdp_choice", printed)
