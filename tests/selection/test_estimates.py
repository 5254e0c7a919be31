"""`workspace_bytes` and `saved_bytes` against what a call really allocates and keeps."""

import pytest
import torch
import torch.nn.functional as F

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from support.conformance import RUNNABLE, device_of, operands, prepared, skip_if_rejected, usual_dtype

CALLS = {
    "dense": lambda: operands(1, 2, 384, 384, 64),
    "causal": lambda: {**operands(1, 2, 384, 384, 64), "is_causal": True},
    "masked": lambda: {**operands(1, 2, 384, 384, 64), "attn_mask": torch.rand(1, 1, 384, 384) < 0.5},
    "dropout": lambda: {**operands(1, 2, 384, 384, 64), "dropout_p": 0.25},
    "decode": lambda: operands(1, 8, 1, 2048, 64, kv_heads=2),
    "strided": lambda: {**operands(1, 2, 384, 384, 64), "key": torch.randn(1, 2, 64, 384).mT},
}


LIMITS = {
    ("flash", "masked"): ["attn_mask"],
    ("hopper", "masked"): ["attn_mask"],
    ("hopper", "dropout"): ["dropout"],
    ("native", "dropout"): ["dropout"] if device_of("native") == "cpu" else [],
    ("cudnn", "decode"): ["backward_lengths"],
}


@pytest.fixture(params=CALLS)
def arguments(request, backend):
    arguments = prepared(CALLS[request.param](), backend, usual_dtype(backend))
    trained = arguments | {"query": arguments["query"].detach().requires_grad_()}
    skip_if_rejected(backend, trained, LIMITS.get((backend, request.param), ()))
    with sd.sdpa_kernel(backend):
        yield arguments


@pytest.mark.parametrize("backend", RUNNABLE)
def test_saved_bytes(arguments):
    assert sd.explain(**arguments).saved_bytes == 0
    for name in ("query", "key", "value"):
        arguments[name].requires_grad_()
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        out = sd.scaled_dot_product_attention(**arguments)
    assert out.requires_grad
    assert sd.explain(**arguments).saved_bytes == pytest.approx(sum(kept.values()), rel=0.3)


@pytest.mark.usefixtures("scratch_on_record")
@pytest.mark.parametrize("backend", RUNNABLE)
def test_workspace_bytes(arguments, backend):
    def scratch(attend, **given):
        out = attend(**given)
        return peak_bytes(lambda: attend(**given), device_of(backend)) - out.nbytes

    measured = scratch(sd.scaled_dot_product_attention, **arguments)
    # Dropout's seed is not estimated, and CUDA's allocator rounds each buffer up to 512 bytes.
    slack = 8 if device_of(backend) == "cpu" else 2**12
    if backend in ("native", "cudnn") and device_of(backend) == "cpu":
        # Nor is what torch's own kernel keeps for each thread.
        bare = {name: arguments[name].contiguous() for name in ("query", "key", "value")}
        measured -= scratch(F.scaled_dot_product_attention, **bare, enable_gqa=True)
    elif backend in ("native", "cudnn"):
        slack = 2**18  # which on a GPU depends on the kernel that it picks
    estimate = sd.explain(**arguments).workspace_bytes
    assert measured <= 2 * estimate + slack
    assert estimate <= 2 * measured + slack
