"""Causal ring attention in training, over gloo on loopback, against one process that has all the cores."""

import os
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import sdpa_dispatch as sd

from ..contest import Problem, is_right, verdict
from ..memory import peak_bytes
from ..turns import timing_of
from .attention import shown, torch_attention
from .processes import in_processes
from .tolerance import TOLERANCE, relative_error

_TURNS = 5  # the same on every rank, or one would wait for ever


@dataclass(frozen=True)
class Ring(Problem):
    sizes: tuple[int, int, int, int]  # B, H, the whole length, E
    ranks: int
    layout: str

    def __str__(self):
        batches, heads, length, dim = self.sizes
        return shown((batches, heads, length, length, dim))

    def shrunk(self):
        return replace(self, sizes=(1, 2, 16 * self.ranks, self.sizes[3]))

    def measure(self, device, seconds):
        reports = in_processes(_rank, self.ranks, self, torch.get_num_threads(), _TURNS if seconds else 0)
        tolerance = TOLERANCE[torch.float32]
        ours = verdict(max(report["error"] for report in reports), tolerance)
        found = {"tolerance": tolerance, "contenders": {"ours": ours}}
        if seconds and is_right(ours):
            ranks = [timing_of(each["ours"]) | {"peak_bytes": each["peak"]} for each in reports]
            slowest = [max(turn) for turn in zip(*(each["ours"] for each in reports), strict=True)]
            ours |= timing_of(slowest) | {"peak_bytes": max(rank["peak_bytes"] for rank in ranks)}
            torchs = timing_of(reports[0]["torch"]) | {"peak_bytes": reports[0]["whole_peak"]}
            batches, heads, length, dim = self.sizes
            found |= {"ranks": ranks, "flops": 7 * batches * heads * length * (length + 1) * dim}
            found["contenders"]["torch"] = torchs
        return found


def _rank(rank, folder, problem, threads, turns):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=problem.ranks)
    torch.manual_seed(0)
    whole = torch.randn(4, *problem.sizes)  # query, key, value and the output's gradient
    shard = partial(sd.distributed.shard_sequence, layout=problem.layout)

    def training(attend, tensors, own_threads):
        leaves = [each.detach().requires_grad_() for each in tensors[:3]]

        def run():
            torch.set_num_threads(own_threads)
            out = attend(*leaves, is_causal=True)
            return [out.detach(), *torch.autograd.grad(out, leaves, tensors[3])]

        return run

    share = max(threads // problem.ranks, 1)
    ours = training(partial(sd.distributed.ring_attention, layout=problem.layout), shard(whole), share)
    torchs = training(torch_attention, whole, threads)
    last_head = training(torch_attention, whole[:, :, -1:].double(), share)()
    report = {"error": relative_error([x[:, -1:] for x in ours()], list(map(shard, last_head)))}
    if turns:
        report |= {"peak": peak_bytes(ours, "cpu"), "ours": [], "torch": []}
        report["whole_peak"] = peak_bytes(torchs, "cpu") if rank == 0 else None
    for _ in range(turns):
        for name, run in (("ours", ours), ("torch", torchs)):
            dist.barrier()
            if name == "ours" or rank == 0:
                start = time.perf_counter()
                run()
                report[name].append(time.perf_counter() - start)
    dist.barrier()
    dist.destroy_process_group()
    return report
