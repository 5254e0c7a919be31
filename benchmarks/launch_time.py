"""The Python time that a call spends launching the Triton kernels. Needs no GPU.

Run it as `python benchmarks/launch_time.py`. A stand-in takes the CUDA driver's place and the tensors are on
the CPU, so this leaves out Triton's C launcher, the driver, CUDA's allocator and the choice of a backend.
The scaled figures and the targets are for a machine on which an empty Triton launch takes 6 µs.
"""

import itertools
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

from sdpa_dispatch_kernels.call import Call, Options, Wanted  # noqa: E402
from sdpa_dispatch_kernels.efficient import launch as efficient  # noqa: E402
from sdpa_dispatch_kernels.flash import launch as flash  # noqa: E402
from sdpa_dispatch_kernels.tiles import Gpu  # noqa: E402
from support.stand_in_driver import standing_in_for  # noqa: E402

_GPU = Gpu("hopper", 132)
_CALLS_IN_A_TURN = 50
_TURNS = 100
_EMPTY, _EMPTY_MICROSECONDS = "an empty Triton kernel", 6


@triton.jit
def _empty_kernel(pointer):
    pass


def _call(queries, keys, mask=None, **options):
    query = torch.empty(1, 8, queries, 128, dtype=torch.bfloat16)
    cache = torch.empty(1, 2, keys, 128, dtype=torch.bfloat16)
    return Call(query, cache, cache, mask, Options(**options))


def _forward(launcher, *calls):
    """Each run takes the next of `calls`."""
    passes, endless = launcher.prepare(calls[0].options, _GPU), itertools.cycle(calls)
    return lambda: passes.forward(next(endless), False)


def _growing(step, layers):
    """More lengths than any cache of layouts holds, each with strides of its own."""
    for keys in range(2048, 4096):
        cache = step.key.as_strided((1, 2, keys, 128), (256 * keys, 128 * keys, 128, 1))
        yield from [step._replace(key=cache, value=cache)] * layers


def _runs():
    """For each row, what to run and its target in scaled microseconds."""
    causal, step = _call(256, 256, right=0), _call(1, 4096)
    mask = torch.empty(1, 1, 512, 512, dtype=torch.bool)
    passes, wanted = flash.prepare(causal.options, _GPU), Wanted(True, True, True, False)
    result = passes.forward(causal, True)
    return {
        _EMPTY: (partial(_empty_kernel[(1,)], causal.query), ""),
        "flash, forward": (_forward(flash, causal), 20),
        "flash, backward": (partial(passes.backward, causal, result, result.out, None, wanted), 45),
        "flash, decode with split keys": (_forward(flash, step), 30),
        "the same, in 16 layers of a growing cache": (_forward(flash, *_growing(step, 16)), 30),
        "the same, with a new length at every call": (_forward(flash, *_growing(step, 1)), ""),
        "efficient, forward with a bool mask": (_forward(efficient, _call(512, 512, mask=mask)), 45),
        "efficient, forward with a float mask": (_forward(efficient, _call(512, 512, mask=mask.float())), 45),
    }


def main():
    print(f"torch {torch.__version__}, Triton {triton.__version__}\n")
    with standing_in_for("sm_90") as driver:
        runs, launches = _runs(), {}
        for name, (run, _) in runs.items():
            before = driver.launched
            run()  # compiles
            launches[name] = driver.launched - before
        # The rows take turns, so that a change in the machine's speed reaches them all.
        turns = [
            {name: timeit.timeit(run, number=_CALLS_IN_A_TURN) for name, (run, _) in runs.items()}
            for _ in range(_TURNS)
        ]
    print(
        "| call | launches | median, µs | quartiles, µs | scaled, µs | target, µs |\n|---|---|---|---|---|---|"
    )
    for name, (_, target) in runs.items():
        low, median, high = statistics.quantiles(turn[name] / _CALLS_IN_A_TURN * 1e6 for turn in turns)
        scaled = _EMPTY_MICROSECONDS * statistics.median(turn[name] / turn[_EMPTY] for turn in turns)
        print(
            f"| {name} | {launches[name]} | {median:.0f} | {low:.0f} to {high:.0f} | {scaled:.0f} | {target} |"
        )


if __name__ == "__main__":
    main()
