"""`workspace_bytes` and `saved_bytes` against what a call really allocates and keeps."""

import pytest
import torch

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from support.conformance import RUNNABLE, device_of, operands, prepared, usual_dtype

CALLS = {
    "dense": lambda: operands(1, 2, 384, 384, 64),
    "causal": lambda: {**operands(1, 2, 384, 384, 64), "is_causal": True},
    "masked": lambda: {**operands(1, 2, 384, 384, 64), "attn_mask": torch.rand(1, 1, 384, 384) < 0.5},
    "dropout": lambda: {**operands(1, 2, 384, 384, 64), "dropout_p": 0.25},
    "decode": lambda: operands(1, 8, 1, 2048, 64, kv_heads=2),
    "strided": lambda: {**operands(1, 2, 384, 384, 64), "key": torch.randn(1, 2, 64, 384).mT},
}


@pytest.fixture(params=CALLS)
def arguments(request, backend):
    arguments = prepared(CALLS[request.param](), backend, usual_dtype(backend))
    with sd.sdpa_kernel(backend):
        if sd.explain(**arguments).backend is None:
            pytest.skip(f"{backend} rejects this call")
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
    out = sd.scaled_dot_product_attention(**arguments)
    measured = (
        peak_bytes(lambda: sd.scaled_dot_product_attention(**arguments), device_of(backend)) - out.nbytes
    )
    # The margin is for what torch's own kernels keep for each thread.
    margin = 2**18 * torch.get_num_threads() if backend in ("native", "cudnn") else 2**12
    estimate = sd.explain(**arguments).workspace_bytes
    assert measured / 2 - margin <= estimate <= measured * 2 + margin
