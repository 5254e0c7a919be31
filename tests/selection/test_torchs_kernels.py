"""What cuDNN and torch's other GPU kernels are handed, seen on tensors with no data."""

from unittest import mock

import pytest
import torch

from sdpa_dispatch import _compat
from sdpa_dispatch.backends.aten import cudnn, layouts, native
from sdpa_dispatch.core.arguments import as_call
from sdpa_dispatch.core.devices import PROFILES
from sdpa_dispatch.core.spec import describe
from sdpa_dispatch.selection import lowerings
from sdpa_dispatch_kernels.call import Wanted


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


LAYOUTS = {
    "heads first": lambda rows: meta(2, 4, rows, 64),
    "rows first": lambda rows: meta(2, rows, 4, 64).transpose(1, 2),
    "sequence first": lambda rows: meta(rows, 2, 4, 64).permute(1, 2, 0, 3),
    "with gaps": lambda rows: meta(2, rows, 8, 64)[:, :, :4].transpose(1, 2),
}
masks = pytest.mark.parametrize("mask", [None, meta(2, 1, 1, 70, dtype=torch.bool)], ids=["plain", "masked"])


@pytest.fixture
def backward(monkeypatch):
    """Runs cuDNN's two passes, and gives the strides of the output and of its gradient in the second."""
    monkeypatch.setattr(layouts, "_gradient_strides", {})
    monkeypatch.setattr(cudnn, "cudnn_backward", mock.Mock(wraps=cudnn.cudnn_backward))

    def run(call, grad_out):
        cudnn._Passes.backward(
            call,
            cudnn._Passes.forward(call, True),
            grad_out,
            None,
            Wanted(query=True, key=True, value=True, attn_mask=True),
        )
        arguments = cudnn.cudnn_backward.call_args.args
        return arguments[4].stride(), arguments[0].stride()

    return run


@masks
def test_cudnns_operators_take_our_arguments(mask):
    query, key = map(LAYOUTS["rows first"], (50, 70))
    call = as_call(query, key, key, mask, is_causal=True)
    result = cudnn._Passes.forward(call, True)
    gradients = cudnn._Passes.backward(
        call, result, result.out, None, Wanted(query=True, key=True, value=False, attn_mask=False)
    )
    assert (result.out.stride(), result.lse.shape) == (query.stride(), (2, 4, 50))
    assert [each is None or each.shape for each in gradients] == [query.shape, key.shape, True, True, True]


@masks
@pytest.mark.parametrize("of_gradient", LAYOUTS)
@pytest.mark.parametrize("of_query", LAYOUTS)
def test_cudnns_plan_is_built_as_by_torch_and_then_kept_to(backward, of_query, of_gradient, mask):
    query, key, grad_out = LAYOUTS[of_query](50), LAYOUTS[of_query](70), LAYOUTS[of_gradient](50)
    torchs = _compat.cudnn_forward(query, key, key, None, True)[0].stride(), grad_out.stride()
    for each in (grad_out, *(layout(50) for layout in LAYOUTS.values()), meta().expand(query.shape)):
        assert backward(as_call(query, key, key, mask), each) == torchs


@pytest.mark.parametrize("grad_out", [meta(), meta(2, 4, 1, 64), meta(2, 4, 50, 65)[..., 1:]], ids=str)
def test_no_plan_is_built_on_a_layout_that_other_gradients_cannot_take(backward, grad_out):
    query = LAYOUTS["rows first"](50)
    assert backward(as_call(query, query, query), grad_out.expand(query.shape)) == (query.stride(),) * 2


def test_torchs_own_node_is_kept_to_the_first_layout_too(monkeypatch):
    monkeypatch.setattr(layouts, "_gradient_strides", {})
    query, strides = LAYOUTS["heads first"](50).requires_grad_(), []
    for layout in ("rows first", "heads first"):
        out = cudnn._Passes.forward(as_call(query, query, query, dropout_p=0.25), True).out
        out.grad_fn.register_hook(lambda passed_on, _: strides.append(passed_on[0].stride()))
        out.backward(LAYOUTS[layout](50))
    assert strides == [LAYOUTS["rows first"](50).stride()] * 2


@pytest.mark.parametrize(
    ("rows", "keys", "keywords"),
    [
        (1024, 301, {}),
        (600, 1001, {"align": "bottom_right"}),
        (1, 1024, {"attn_mask": meta(1, 1, 1, 1024), "align": "bottom_right"}),
    ],
)
def test_the_masks_of_a_lowered_window_start_on_a_boundary(monkeypatch, rows, keys, keywords):
    kernel = mock.Mock(side_effect=lambda query, *others, **options: torch.empty_like(query))
    monkeypatch.setattr(_compat, "torch_attention", kernel)
    call = as_call(*(meta(1, 2, n, 64) for n in (rows, keys, keys)), window_size=(100, 0), **keywords)
    lowerings.row_blocks(native.BACKEND.prepare(describe(call, PROFILES["t4"])), call)
    assert {each.args[3].storage_offset() % 8 for each in kernel.call_args_list} == {0}
