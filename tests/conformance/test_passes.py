"""What every pair of passes promises to the autograd that they share."""

import math

import pytest
import torch

from sdpa_dispatch.backends.autograd.passes import load_passes
from sdpa_dispatch.core.arguments import as_call
from sdpa_dispatch.core.devices import read_device
from sdpa_dispatch_kernels.call import Packing
from support import reference
from support.conformance import EXACT, assert_close, conform, operands, prepared, usual_dtype

WITH_PASSES = [backend for backend in EXACT if backend != "math"]


def passes_of(backend, query):
    return load_passes(backend, read_device(query.device), ())


def check_stats(result, largest):
    """A kernel may measure from the log-sum-exp, which is no less than the largest score."""
    lse, stats = result.lse, result.stats
    assert stats.shape == (*lse.shape, 2) and stats.dtype == lse.dtype == torch.float32
    assert stats.is_contiguous() and lse.is_contiguous()
    is_empty = largest == -math.inf
    assert torch.equal(lse == -math.inf, is_empty) and not stats[is_empty].any()
    origin, log_sum = stats[~is_empty].unbind(1)
    torch.testing.assert_close(origin + log_sum * math.log(2), lse[~is_empty])
    if log_sum.any():
        torch.testing.assert_close(origin, largest[~is_empty])


@pytest.mark.parametrize("sink", [None, 1.5])
@pytest.mark.parametrize("backend", WITH_PASSES)
def test_stats_are_the_largest_score_and_the_log_of_the_sum(backend, sink):
    sinks = None if sink is None else torch.tensor([sink, -math.inf])
    arguments = prepared(operands(rows=40, keys=33) | {"sinks": sinks}, backend, usual_dtype(backend))
    call = as_call(**arguments, scale=0.3, is_causal=True, align="bottom_right")
    scores = call.query.float() @ call.key.float().mT * 0.3
    largest = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(-6), -math.inf).amax(3)
    if sink is not None:
        largest = torch.maximum(largest, call.sinks[:, None])
    check_stats(passes_of(backend, call.query).forward(call, True), largest)


@pytest.mark.parametrize("backend", WITH_PASSES)
def test_a_token_of_no_sequence_has_the_stats_of_an_empty_row(backend):
    call = as_call(**prepared(operands(batch=1, rows=24, keys=24), backend, usual_dtype(backend)), scale=0.3)
    offsets = torch.tensor([0, 20], dtype=torch.int32, device=call.query.device)
    call = call._replace(packing=Packing(cu_seq_q=offsets, cu_seq_k=offsets, max_q=20, max_k=20))
    largest = (call.query.float() @ call.key[:, :, :20].float().mT * 0.3).amax(3)
    largest[:, :, 20:] = -math.inf
    check_stats(passes_of(backend, call.query).forward(call, True), largest)


@pytest.mark.parametrize("backend", WITH_PASSES)
def test_one_kernel_serves_all_options(backend):
    arguments = prepared(operands(batch=1), backend, usual_dtype(backend))
    kernel = passes_of(backend, arguments["query"])
    for keywords in ({}, {"scale": -0.5}, {"is_causal": True}, {"window_size": (3, 1)}, {"softcap": 1.0}, {}):
        out = kernel.forward(as_call(**arguments, **keywords), False).out
        exact, plain = (
            reference.attention(**arguments, **keywords, dtype=x)[0] for x in (torch.float64, out.dtype)
        )
        assert_close("out", out, exact, plain, out.dtype)


@pytest.mark.parametrize("backend", WITH_PASSES)
def test_a_saved_tensor_hook_may_change_the_last_stride(backend):
    def transposed(tensor):
        return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor

    with torch.autograd.graph.saved_tensors_hooks(transposed, lambda tensor: tensor):
        conform(backend, usual_dtype(backend), operands(batch=1, kv_heads=1) | {"is_causal": True})


@pytest.mark.parametrize("backend", [each for each in WITH_PASSES if each not in ("tiled", "cudnn")])
def test_a_saved_tensor_of_another_shape_is_refused_by_a_warm_backward(backend):
    arguments = prepared(operands(batch=1), backend, usual_dtype(backend))
    call, passes = as_call(**arguments), passes_of(backend, arguments["query"])
    result, wanted = passes.forward(call, True), [True, True, True, False, False]
    passes.backward(call, result, result.out, None, wanted)
    with pytest.raises(RuntimeError, match="another shape or dtype"):
        passes.backward(call._replace(key=call.key[:, :, :5]), result, result.out, None, wanted)
