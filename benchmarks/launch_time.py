"""The Python time that a call spends launching the Triton kernels. Needs no GPU.

Run it as `python benchmarks/launch_time.py`. A stand-in takes the CUDA driver's place and the tensors are on
the CPU, so this leaves out Triton's C launcher, the driver, CUDA's allocator and the choice of a backend.
"""

import os
import statistics
import sys
import timeit
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "kernels"), str(ROOT / "tests")]
os.environ["TRITON_INTERPRET"] = "0"

import torch  # noqa: E402
import triton  # noqa: E402

from sdpa_dispatch_kernels.efficient import launch as efficient  # noqa: E402
from sdpa_dispatch_kernels.flash import launch as flash  # noqa: E402
from sdpa_dispatch_kernels.request import Request, Wanted  # noqa: E402
from sdpa_dispatch_kernels.tiles import Gpu  # noqa: E402
from support.stand_in_driver import standing_in_for  # noqa: E402

_GPU = Gpu("hopper", 132)
_CALLS_IN_A_TURN = 200
_TURNS = 25


@triton.jit
def _empty_kernel(pointer):
    pass


def _request(queries, keys, **fields):
    query = torch.empty(1, 8, queries, 128, dtype=torch.bfloat16)
    cache = torch.empty(1, 2, keys, 128, dtype=torch.bfloat16)
    return Request(query, cache, cache, 0.125, **fields)


def _calls():
    causal = _request(256, 256, right=0)
    masked = _request(256, 256, mask=torch.empty(1, 1, 256, 256, dtype=torch.bool))
    result, wanted = flash.forward(causal, _GPU, True), Wanted(True, True, True, False)
    return {
        "an empty Triton kernel": partial(_empty_kernel[(1,)], causal.query),
        "flash, forward": partial(flash.forward, causal, _GPU, False),
        "flash, backward": partial(flash.backward, causal, _GPU, result, result.out, None, wanted),
        "flash, decode with split keys": partial(flash.forward, _request(1, 4096), _GPU, False),
        "efficient, forward with a bool mask": partial(efficient.forward, masked, _GPU, False),
    }


def main():
    print(f"torch {torch.__version__}, Triton {triton.__version__}\n")
    print("| call | launches | median, µs | quartiles, µs |\n|---|---|---|---|")
    with standing_in_for("sm_90") as driver:
        for name, call in _calls().items():
            before = driver.launched
            call()  # compiles
            launches = driver.launched - before
            turns = timeit.repeat(call, number=_CALLS_IN_A_TURN, repeat=_TURNS)
            low, median, high = statistics.quantiles(turn / _CALLS_IN_A_TURN * 1e6 for turn in turns)
            print(f"| {name} | {launches} | {median:.0f} | {low:.0f} to {high:.0f} |", flush=True)


if __name__ == "__main__":
    main()
