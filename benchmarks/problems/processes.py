"""Runs a function in fresh processes, for rows that one process cannot measure."""

import json
import tempfile
import time
from pathlib import Path

import torch.multiprocessing

_PATIENCE = 180  # seconds


def in_processes(function, count, *arguments):
    """What `function(index, folder, *arguments)` returns in each. The folder is shared, and empty."""
    with tempfile.TemporaryDirectory() as folder:
        group = torch.multiprocessing.spawn(_run, (function, folder, arguments), count, join=False)
        deadline = time.monotonic() + _PATIENCE
        while not group.join(1):
            if time.monotonic() > deadline:
                for process in group.processes:
                    process.kill()
                raise TimeoutError(f"no answer within {_PATIENCE} s")
        return [json.loads(Path(folder, f"{index}.json").read_text()) for index in range(count)]


def _run(index, function, folder, arguments):
    Path(folder, f"{index}.json").write_text(json.dumps(function(index, folder, *arguments)))
