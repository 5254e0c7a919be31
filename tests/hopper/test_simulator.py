"""Faults planted in the real kernels, each of which the simulator has to name under any schedule."""

import numpy as np
import pytest
import torch

from sdpa_dispatch_kernels.call import Call, Options, Packing, Wanted
from sdpa_dispatch_kernels.tiles import Gpu
from support.simulator import KernelFaultError, Kernels, scheduled_by
from support.simulator.values import Integer, tile

# name -> the file, the text, what replaces it, and what the simulator then says
PLANTED = {
    "K is released before its product ends": (
        "forward",
        "    qk = warpgroup_mma_wait(1, deps=[qk])\n    consumer_release(pipelines.k, count + 1)\n",
        "    consumer_release(pipelines.k, count + 1)\n    qk = warpgroup_mma_wait(1, deps=[qk])\n",
        "a write to shared memory may overlap",
    ),
    "one consumer too few": ("pipeline", "count=CONSUMERS", "count=1", "a race|a deadlock"),
    "a tile is read without a wait": (
        "query_grad",
        "    k = consumer_wait(pipelines.k, count)\n",
        "    k = pipelines.k.tiles.index(count % config.stages)\n",
        "a read of shared memory",
    ),
    "a wait for the wrong phase": (
        "pipeline",
        "mbarrier.wait(pipeline.full.index(stage), phase_of(pipeline, count))",
        "mbarrier.wait(pipeline.full.index(stage), 0)",
        "a read of shared memory|a deadlock",
    ),
    "the output's staging is reused too early": (
        "forward",
        "    tma.store_wait(0)  # the previous work tile's\n",
        "",
        "a write to shared memory may overlap",
    ),
    "a product is read too early": (
        "key_grad",
        "warpgroup_mma_wait(1, deps=[dp])",
        "warpgroup_mma_wait(2, deps=[dp])",
        "a product is read while it is in flight",
    ),
    "bytes that no barrier expects": ("pipeline", ".nbytes + EXTRA_BYTES", ".nbytes", "a race|a deadlock"),
    "no fence before a store": ("pipeline", "    fence_async_shared()\n", "", "a missing fence"),
    "no fence after the barriers are made": ("forward", "    fence_async_shared()\n", "", "a missing fence"),
    "Q is never released": (
        "forward",
        "if not config.out_reuses_q:",
        "if False:",
        "a deadlock of",
    ),
    "ping-pong is never started": ("forward", "    pingpong_start(WARPGROUP, config)\n", "", "a deadlock of"),
    "ping-pong is not drained": (
        "forward",
        "    pingpong_drain(WARPGROUP, config)\n",
        "",
        "named barrier half full",
    ),
    "a store is not awaited": ("query_grad", "        tma.store_wait(0)\n", "", "in flight"),
    "the middle tile is its own partner": (
        "tile_scheduler",
        "~(is_second & (index == tile))",
        "True",
        "writes an element twice",
    ),
    "the lse is stored past its end": (
        "forward",
        "rows < sequence.q_len",
        "True",
        "outside a tensor|twice",
    ),
    "the ragged view does not wrap": ("addressing", "2**64 //", "2**62 //", "outside a tensor"),
    "a descriptor of odd strides": ("addressing", "- row_stride, row", "- 1, row", "strides of 16 bytes"),
}


def both_passes(kernels, seed):
    """Causal and packed, with five tiles of rows, which one program takes in three work items."""
    query, offsets = torch.randn(1, 1, 520, 128).half(), torch.tensor([0, 520])
    call = Call(
        query=query,
        key=query,
        value=query,
        options=Options(right=0),
        packing=Packing(cu_seq_q=offsets, cu_seq_k=offsets, max_q=520, max_k=520),
    )
    with scheduled_by(seed):
        passes = kernels.make_passes(Gpu("hopper", 1))
        result = passes.forward(call, True)
        found = passes.backward(
            call, result, query, None, Wanted(query=True, key=True, value=True, attn_mask=False)
        )
        return result.out, found.query, found.key, found.value


def test_with_nothing_planted_nothing_is_found():
    assert all(each.isfinite().all() for each in both_passes(Kernels(), 0))


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name):
    planted_in, old, new, message = PLANTED[name]

    def edit(file, source):
        if file != f"hopper/{planted_in}.py":
            return source
        assert source.count(old) == 1, "the kernel has changed: plant this fault again"
        return source.replace(old, new)

    kernels = Kernels(edit)
    for seed in range(2):
        with pytest.raises(KernelFaultError, match=message):
            both_passes(kernels, seed)


def test_scalars_divide_and_overflow_as_on_the_device():
    assert (Integer(-7) // 2, Integer(-7) % 2, 7 // Integer(-2)) == (-3, -1, -3)
    assert Integer(2**30).to(torch.int64) * 4 == 2**32
    with pytest.raises(KernelFaultError, match="overflows 32 bits"):
        Integer(2**30) * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tiles_round_as_torch_does(dtype):
    ties_and_edges = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 3.4e38, -torch.inf, torch.nan])
    numbers = torch.cat([torch.randn(1000) * torch.logspace(-9, 5, 1000), ties_and_edges])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(tile(numbers.numpy()).to(dtype), numbers.to(dtype).float().numpy())
