"""Causal attention over a sequence that is split across ranks.

torchrun --standalone --nproc-per-node 2 examples/ring_attention.py
"""

import os

import torch
import torch.distributed as dist

import sdpa_dispatch as sd
from sdpa_dispatch.distributed import ring_attention, shard_sequence, unshard_sequence

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if has_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
device, dtype, tolerance = ("cuda", torch.bfloat16, 5e-2) if has_gpus else ("cpu", torch.float32, 1e-4)
dist.init_process_group("nccl" if has_gpus else "gloo")

# Every rank makes the whole sequence only to check the result. A real model holds its shard alone.
torch.manual_seed(0)
length = 512 * dist.get_world_size()
whole = [torch.randn(1, heads, length, 64).to(device, dtype).requires_grad_() for heads in (8, 2, 2)]
shards = [shard_sequence(tensor.detach(), layout="zigzag").requires_grad_() for tensor in whole]

out = ring_attention(*shards, layout="zigzag", is_causal=True, enable_gqa=True)
out.sum().backward()

expected = sd.scaled_dot_product_attention(*whole, is_causal=True, enable_gqa=True)
expected.sum().backward()
for name, shard, full in (("output", out, expected), ("dK", shards[1].grad, whole[1].grad)):
    gathered = unshard_sequence(shard, layout="zigzag")
    torch.testing.assert_close(gathered, full, atol=tolerance, rtol=tolerance)
    if dist.get_rank() == 0:
        print(f"{name} agrees with one process: largest difference {(gathered - full).abs().max():.1e}")
dist.destroy_process_group()
