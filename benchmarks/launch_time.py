"""The host's time for a warm call that reaches the Triton kernels. Needs no GPU.

Run it as `python benchmarks/launch_time.py`. The public call is timed on CPU tensors that pass for an H100's, with
a stand-in for the CUDA driver. That leaves out Triton's C launcher, the driver and CUDA's allocator, and in
backward also autograd's engine. Scaled figures and targets are for a machine whose empty Triton launch takes 6 µs.
"""

import itertools
import os
import sys
import time
import timeit
from functools import partial
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("src", "kernels", "tests")]
os.environ["TRITON_INTERPRET"] = "0"

import torch  # noqa: E402
import triton  # noqa: E402

import sdpa_dispatch as sd  # noqa: E402
from sdpa_dispatch.core.devices import PROFILES  # noqa: E402
from sdpa_dispatch.runtime import plans  # noqa: E402
from sdpa_dispatch_kernels.common.launcher_cache import LauncherCache  # noqa: E402
from support.stand_in_driver import standing_in_for  # noqa: E402

_CALLS_IN_A_TURN = 256
_TURNS = 40
_EMPTY, _EMPTY_MICROSECONDS = "an empty Triton kernel", 6


@triton.jit
def _empty_kernel(pointer):
    pass


def _operands(queries, keys):
    shapes = (8, queries), (2, keys), (2, keys)
    return [torch.empty(1, *shape, 128, dtype=torch.bfloat16) for shape in shapes]


def _forward(queries, keys, mask=None, **keywords):
    return partial(
        sd.scaled_dot_product_attention, *_operands(queries, keys), mask, enable_gqa=True, **keywords
    )


def _backward(queries, keys):
    operands = (each.requires_grad_() for each in _operands(queries, keys))
    out = sd.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)
    return partial(out.grad_fn.apply, out)


def _growing(layers):
    """More lengths than any cache of launchers holds, each with strides of its own."""
    query, *storages = _operands(1, 4096)
    caches = (
        [each.as_strided((1, 2, keys, 128), (256 * keys, 128 * keys, 128, 1)) for each in storages]
        for keys in range(2048, 4096)
    )
    steps = itertools.cycle([cache for cache in caches for _ in range(layers)])
    return lambda: sd.scaled_dot_product_attention(query, *next(steps), enable_gqa=True)


def _rows():
    """For each row, what to run and its target in scaled microseconds."""
    mask = torch.empty(1, 1, 512, 512, dtype=torch.bool)
    return {
        _EMPTY: (partial(_empty_kernel[(1,)], mask), ""),
        "flash, forward": (_forward(256, 256, is_causal=True), 20),
        "flash, backward": (_backward(256, 256), 45),
        "flash, decode with split keys": (_forward(1, 4096), 30),
        "the same, in 32 layers of a growing cache": (_growing(32), ""),
        "the same, with a new length at every call": (_growing(1), ""),
        "efficient, a bool mask": (_forward(512, 512, mask), 45),
        "efficient, a float mask": (_forward(512, 512, mask.float()), 45),
        "efficient, a mask too small to scan": (_forward(256, 256, mask[..., :256, :256]), 45),
    }


def _pass_alone(run):
    """The pass that `run` reaches, without the entry above it."""
    passes, reached = (LauncherCache.forward, LauncherCache.backward), []

    def note(frame, event, _):
        for function in passes:
            if event == "call" and frame.f_code is function.__code__:
                reached.append(partial(function, **frame.f_locals))

    sys.setprofile(note)
    run()
    sys.setprofile(None)
    return reached[0]


def _best_microseconds(runs):
    """The runs take turns, so that a quiet spell of the machine reaches them all."""
    turns = [
        {
            name: timeit.timeit(run, timer=time.thread_time, number=_CALLS_IN_A_TURN)
            for name, run in runs.items()
        }
        for _ in range(_TURNS)
    ]
    return {name: min(turn[name] for turn in turns) / _CALLS_IN_A_TURN * 1e6 for name in runs}


def main():
    print(f"torch {torch.__version__}, Triton {triton.__version__}\n")
    with (
        standing_in_for("sm_90") as driver,
        mock.patch.object(plans, "read_device", lambda device: PROFILES["h100"]),
        sd.sdpa_kernel(["flash", "efficient"]),
    ):
        rows, runs, launches = _rows(), {}, {}
        torch.set_grad_enabled(False)  # as autograd's engine does, for the row that calls backward
        for name, (run, target) in rows.items():
            before = driver.launched
            run()  # compiles
            launches[name], runs[name] = driver.launched - before, run
            if target:
                runs[name, "pass"] = _pass_alone(run)
        best = _best_microseconds(runs)
    scaled = {name: f"{_EMPTY_MICROSECONDS * each / best[_EMPTY]:.1f}" for name, each in best.items()}
    print(
        "| call | launches | µs | scaled, µs | the pass alone, scaled | target |\n|---|---|---|---|---|---|"
    )
    for name, (_, target) in rows.items():
        cells = (
            name,
            launches[name],
            f"{best[name]:.1f}",
            scaled[name],
            scaled.get((name, "pass"), ""),
            target,
        )
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
