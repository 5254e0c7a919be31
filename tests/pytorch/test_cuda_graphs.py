"""A captured call reads its lengths, its mask and its dropout seed when it is replayed."""

import pytest
import torch

import sdpa_dispatch as sd
from support.conformance import operands, prepared

pytestmark = pytest.mark.gpu


def captured(arguments):
    sd.scaled_dot_product_attention(**arguments)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sd.scaled_dot_product_attention(**arguments)

    def replay():
        graph.replay()
        return out.clone()

    return replay


@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_dropout_differs_between_replays(backend):
    arguments = prepared({**operands(rows=200, keys=200), "dropout_p": 0.5}, backend, torch.float16)
    with sd.sdpa_kernel(backend):
        replay = captured(arguments)
    assert not torch.equal(replay(), replay())


@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_a_growing_cache(backend):
    arguments = {**operands(2, 8, 1, 8192, 64, kv_heads=2), "seqused_k": torch.tensor([1, 1])}
    arguments = prepared(arguments, backend, torch.float16)
    with sd.sdpa_kernel(backend):
        replay = captured(arguments)
        for used in ([2, 130], [4000, 1025], [8192, 8191]):
            arguments["seqused_k"].copy_(torch.tensor(used))
            assert torch.equal(replay(), sd.scaled_dot_product_attention(**arguments))


def test_a_changing_mask():
    arguments = {**operands(rows=1024, keys=1024), "attn_mask": torch.eye(1024, dtype=torch.bool)}
    arguments = prepared(arguments, "efficient", torch.float16)
    with sd.sdpa_kernel("efficient"):
        replay = captured(arguments)
        arguments["attn_mask"].fill_(True).triu_()
        assert torch.equal(replay(), sd.scaled_dot_product_attention(**arguments))


@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_nothing_waits_for_the_device(backend):
    arguments = {**operands(rows=1024, keys=1024), "dropout_p": 0.1, "seqused_k": torch.tensor([9, 1000])}
    if backend == "efficient":
        arguments["attn_mask"] = torch.randn(1024, 1024)
    arguments = prepared(arguments, backend, torch.float16)
    query = arguments["query"].requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with sd.sdpa_kernel(backend):
            sd.scaled_dot_product_attention(**arguments).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert query.grad.isfinite().all()
