"""Races hopper's variants against each other, cuDNN and torch's flash backend.

Each variant is first compiled, launched and checked in a child process with a time limit. Only those that pass
are timed. Figures are TFLOP/s, with the speed relative to cuDNN in brackets.
"""

import argparse
import json
import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_dispatch.backends.autograd.function import Attention as Differentiated
from sdpa_dispatch.backends.autograd.passes import BackendPasses
from sdpa_dispatch.backends.triton import common
from sdpa_dispatch.core.arguments import as_call
from sdpa_dispatch.core.devices import find_device
from sdpa_dispatch.diagnostics.trial import PATIENCE, Child, TrialError
from sdpa_dispatch.diagnostics.workload import present_device
from sdpa_dispatch_kernels.hopper import variants
from sdpa_dispatch_kernels.tiles import Tiles

from .contest import checked, is_right
from .problems.attention import Attention, torch_attention
from .problems.backward import SHARE_OF_TRAINING, backward_of
from .problems.checking import Checker
from .problems.hopper import simulated_if, why_not
from .rows.row import CAUSAL, square
from .turns import weighed_and_timed

PEERS = {"torch:cudnn": SDPBackend.CUDNN_ATTENTION, "torch:flash": SDPBackend.FLASH_ATTENTION}


class Variant(NamedTuple):
    tiles: Tiles | None = None
    overlap: variants.Overlap = variants.Overlap()


def _heats():
    """The most telling come first. In one that trains, only backward is timed."""
    for dim, length in ((128, 8192), (64, 8192), (256, 8192), (128, 2048)):
        for train in (False, True)[: 1 + (dim <= variants.WIDEST_BACKWARD)]:
            for keywords in ({}, CAUSAL):
                name = f"{'backward' if train else 'forward'}, E {dim}, {length}" + ", causal" * bool(
                    keywords
                )
                sizes = square(16384 // length, 2048 // dim, length, dim)
                yield name, Attention(sizes, torch.bfloat16, train=train, keywords=keywords)


HEATS = dict(_heats())


def entrants(call):
    """The default, and all that differ from it in one way in the pass that is timed."""
    width, found = call.sizes[4], {"default": Variant()}
    others = [
        (Variant(tiles), tiles, variants.tiles_for(width))
        for tiles in variants.other_tiles(width, call.train)
    ]
    others += [(Variant(overlap=each), each, variants.Overlap()) for each in variants.OTHER_OVERLAPS]
    for variant, changed, default in others:
        (field,) = (name for name in default._fields if getattr(changed, name) != getattr(default, name))
        if call.train == (field in ("query_grad", "key_grad", "backward_pingpong")):
            choice = getattr(changed, field)
            found[f"{field} {'x'.join(map(str, choice)) if variant.tiles else choice}"] = variant
    return found


def _attending(variant, device):
    @cache
    def kernel():
        gpu = find_device(device).gpu._replace(tiles=variant.tiles)
        return BackendPasses("hopper", (), common.passes_factory("hopper")(gpu, variant.overlap))

    def attend(*operands, **keywords):
        call = as_call(*operands, **keywords)
        return Differentiated.apply(kernel(), call, *call.qkv, call.attn_mask, call.sinks)

    return attend


def _field(call, own, device):
    """The contenders for `own` variants and the peers, their tolerance, and the operations in one run."""
    torch.manual_seed(0)
    arguments, definition = call.arguments(device)
    checker = Checker(definition, arguments)
    enter = partial(backward_of, checker=checker) if call.train else checker.contender
    contenders = {name: enter(_attending(variant, device), arguments) for name, variant in own.items()}
    for name, backend in PEERS.items():
        contenders[name] = enter(torch_attention, arguments)._replace(context=partial(sdpa_kernel, backend))
    return contenders, checker.tolerance, call.flops(definition) * (SHARE_OF_TRAINING if call.train else 1)


def trial(call, variant, device):
    with simulated_if(device == "cpu"):
        contenders, tolerance, _ = _field(call, {"variant": variant}, device)
        verdict = checked("variant", contenders["variant"], tolerance)
    if not is_right(verdict):
        raise RuntimeError(verdict["failure"])  # which also ends the child, whose CUDA may be unusable
    if device != "cpu":
        torch.cuda.empty_cache()
    return verdict


def trials(heats, device, workers, patience):
    """Each heat, with its variants' verdicts. The children leave the compiled kernels on disk.

    They take a few heats at a time, so that a race that is cut off has results, and rest while those are timed.
    """
    with ExitStack() as stack, ThreadPoolExecutor(workers) as threads:
        idle = queue.SimpleQueue()
        for _ in range(workers):
            idle.put(stack.enter_context(Child()))

        def tried(call, variant):
            child = idle.get()
            try:
                return child.call(trial, call, variant, device, patience=patience)
            except TrialError as error:
                return {"failure": str(error)}
            finally:
                idle.put(child)

        for _, group in groupby(heats.items(), key=lambda item: item[0].split(", ")[1:3]):
            verdicts = {
                heat: {name: threads.submit(tried, call, variant) for name, variant in entrants(call).items()}
                for heat, call in group
            }
            wait([each for own in verdicts.values() for each in own.values()])
            for heat, own in verdicts.items():
                yield heat, {name: each.result() for name, each in own.items()}


def timed(call, verdicts, device, seconds):
    passed = {name: variant for name, variant in entrants(call).items() if is_right(verdicts[name])}
    contenders, tolerance, flops = _field(call, passed, device)
    found = verdicts | {name: checked(name, contenders[name], tolerance) for name in PEERS}
    # A colon in its name would give a peer fewer turns.
    right = {name.replace(":", " "): name for name in found if is_right(found[name])}
    timings = weighed_and_timed({alias: contenders[name] for alias, name in right.items()}, device, seconds)
    for alias, name in right.items():
        found[name] = found[name] | timings[alias] | {"TFLOP/s": flops / timings[alias]["seconds"] / 1e12}
    return found


def report(heat, entries):
    lines, cudnn = [heat], entries["torch:cudnn"].get("seconds")
    for name, entry in sorted(entries.items(), key=lambda item: -item[1].get("TFLOP/s", 0)):
        if "seconds" in entry:
            figure = f"{entry['TFLOP/s']:.3g}" + (f" ({cudnn / entry['seconds']:.2f})" if cudnn else "")
        else:
            figure = f"FAILED: {entry['failure']}" if "failure" in entry else "declined"
        lines.append(f"  {name:<24} {figure}")
    return "\n".join(lines)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add("heats", nargs="*", help="run only those whose name starts with one of these")
    add("--rehearse", action="store_true", help="on the CPU at tiny sizes, in the tests' simulator")
    add("--workers", type=int, default=min(max((os.cpu_count() or 1) // 2, 1), 8), help="children at a time")
    add("--patience", type=float, default=PATIENCE, help="seconds for each first launch")
    add("--seconds", type=float, default=1.0, help="of timing for each heat")
    add("--output", type=Path, help="a JSON file")
    options = parser.parse_args(argv)
    heats = {
        name: call.shrunk() if options.rehearse else call
        for name, call in HEATS.items()
        if name.startswith(tuple(options.heats) or "")
    }
    if not heats:
        parser.error(f"no heat matches; they are {'; '.join(HEATS)}")
    if options.workers < 1:
        parser.error(f"--workers must be at least 1, got {options.workers}")
    device = present_device("cpu" if options.rehearse else None)
    results = {}
    with simulated_if(options.rehearse):
        if reason := why_not(device):
            print(f"skipped: {reason}")
            return 0
        for heat, verdicts in trials(heats, device, options.workers, options.patience):
            results[heat] = timed(heats[heat], verdicts, device, options.seconds)
            print(report(heat, results[heat]), flush=True)
            if options.output:
                document = {"version": 1, "is_rehearsal": options.rehearse, "heats": results}
                options.output.write_text(json.dumps(document, indent=1) + "\n")
    return int(any("failure" in entry for entries in results.values() for entry in entries.values()))


if __name__ == "__main__":
    sys.exit(main())
