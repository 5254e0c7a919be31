"""Real processes over gloo on loopback. They start once, and then run one function after another."""

import datetime
import os
import traceback

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

_PATIENCE = 120  # seconds


def _serve(rank, ranks, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_PATIENCE / 2)
    dist.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=ranks, timeout=timeout
    )
    while job := connection.recv():
        function, arguments = job
        torch.manual_seed(0)
        try:
            function(*arguments)
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")
        else:
            connection.send(None)
    dist.destroy_process_group()


class Ranks:
    def __init__(self, ranks, store):
        context = mp.get_context("spawn")
        self.connections, theirs = zip(*(context.Pipe() for _ in range(ranks)), strict=True)
        self.processes = [
            context.Process(target=_serve, args=(rank, ranks, store, theirs[rank]), daemon=True)
            for rank in range(ranks)
        ]
        for process in self.processes:
            process.start()

    def check(self, function, *arguments):
        """Runs a module-level function on every rank, and fails with their tracebacks."""
        for connection in self.connections:
            connection.send((function, arguments))
        replies = [each.recv() if each.poll(_PATIENCE) else "a rank hangs" for each in self.connections]
        assert not any(replies), "\n".join(filter(None, replies))

    def close(self):
        for connection in self.connections:
            connection.send(None)
        for process in self.processes:
            process.join(10)
            process.kill()
