"""Times the eligible backends and tiles on this machine, and writes a table for SDPA_TUNING."""

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sdpa_dispatch_kernels.call import Call

from ..core import environment
from ..core.arguments import as_call
from ..core.backend import Runner
from ..core.devices import find_device
from ..core.spec import Spec, describe
from ..diagnostics.accuracy import InconclusiveError, evaluate
from ..diagnostics.timing import Timing, synchronize, time_in_turns
from ..diagnostics.trial import Child
from ..diagnostics.workload import Workload, load_calls, present_device
from ..diagnostics.yardstick import Yardstick
from ..errors import InvalidArgumentError
from ..selection import tables
from ..selection.decision import in_units
from ..selection.names import BACKENDS, NAMES
from ..selection.selector import Selection, decide
from ..selection.switches import Settings
from .candidates import Candidate, candidates, standard_workloads
from .info import versions

LEAST_SPEEDUP = 1.05
WIDEST_SPREAD = 0.25  # beyond it, the times show the machine's other work
_LARGEST_INPUTS = 2**32  # bytes; a call that was recorded on meta tensors can be of any size
# The default is what runs with no switch and no table.
_UNTOUCHED = Settings({})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", "-o", type=Path, default=Path("sdpa-tuning.json"), help="by default %(default)s"
    )
    parser.add_argument(
        "--calls", type=Path, help="a file from record()'s save(), in place of the standard calls"
    )
    parser.add_argument("--device", help="by default the accelerator, or the CPU")
    parser.add_argument("--quick", action="store_true", help="a few small standard calls, and fewer turns")


def run(options: argparse.Namespace) -> int:
    device, output = present_device(options.device), options.output.expanduser()
    if output.is_dir() or not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise InvalidArgumentError(
            f"cannot write {output}: it must be a file in a folder that exists and is writable"
        )
    workloads, left_out = (
        load_calls(options.calls) if options.calls else (standard_workloads(device, options.quick), 0)
    )
    if left_out:
        print(
            f"leaving out {left_out} calls that their sizes alone do not describe, such as packed or quantised ones"
        )
    facts = find_device(device)
    by_class = {
        tables.call_class(describe(as_call(**each.arguments("meta")), facts)): each for each in workloads
    }

    # Each candidate is held to the bound here, and no other backend may be timed in its name.
    with environment.overridden("SDPA_SELF_TEST", "0"), Child() as child:
        entries = _entries(by_class, device, 5 if options.quick else 11, child)
    tables.save(tables.Table(facts.model, entries), output, versions())
    print(f"wrote {len(entries)} entries; use them with SDPA_TUNING={output}")
    return 0


def _entries(by_class: dict[str, Workload], device: str, turns: int, child: Child) -> dict[str, tables.Entry]:
    entries = {}
    for number, (name, workload) in enumerate(by_class.items(), 1):
        print(f"[{number}/{len(by_class)}] {name}", flush=True)
        if workload.nbytes > _LARGEST_INPUTS:
            print(f"    left out: its tensors take {in_units(workload.nbytes)}")
            continue
        if entry := tune(workload, device, turns, child):
            entries[name] = entry
        print(
            f"    chose {entry.backend}, {entry.speedup:.2f} times the default"
            if entry
            else "    kept the default"
        )
    return entries


def tune(workload: Workload, device: str, turns: int, child: Child) -> tables.Entry | None:
    arguments = workload.arguments(device)
    call = as_call(**arguments)
    spec = describe(call, find_device(device))
    # A backend that has to be asked for may take part, but is not the default.
    default, *others = candidates(
        decide(call, spec, _UNTOUCHED), decide(call, spec, _UNTOUCHED._replace(named=NAMES))
    )
    if not others:
        return None
    # Backends need not drop the same weights, so they are compared without dropout.
    undropped = arguments | {"dropout_p": 0.0}
    yardstick = Yardstick.of_arguments(undropped)
    functions = {}
    for candidate in (default, *others):
        try:
            if BACKENDS[candidate.backend].opt_in:
                child.call(_launch_once, candidate, workload, device)
            error = yardstick.share_of_bound(evaluate(functools.partial(_attend, candidate, spec), undropped))
            step = _step(_runner(candidate, call, spec), call, spec)
            step()
        except InconclusiveError as doubt:
            print(f"    {candidate}: left out, since {doubt}")
            continue
        except Exception as failure:  # Tiles may fail to compile or to fit, and the rest still count.
            print(
                f"    {candidate}: failed, {type(failure).__name__}: {str(failure).strip().splitlines()[:1]}"
            )
            continue
        if error > 1:
            print(f"    {candidate}: wrong, with {error:.1f} times the error allowed")
        else:
            functions[candidate] = step
    if default not in functions:
        return None
    timings = time_in_turns(functions, device, turns)
    for candidate, timing in timings.items():
        print(f"    {candidate}: {timing.median * 1e3:.3f} ms, spread {timing.spread:.0%}")
    best = min(timings, key=timings.__getitem__)
    if not is_beyond_noise(timings[best], timings[default]):
        return None
    # The least of many times is partly luck, so the winner has to win again.
    again = time_in_turns({each: functions[each] for each in (default, best)}, device, turns)
    if not is_beyond_noise(again[best], again[default]):
        return None
    return tables.Entry(best.backend, round(again[default].median / again[best].median, 3), best.tiles)


def is_beyond_noise(candidate: Timing, default: Timing) -> bool:
    return (
        max(candidate.spread, default.spread) <= WIDEST_SPREAD
        and candidate.high < default.low
        and default.median >= LEAST_SPEEDUP * candidate.median
    )


def _runner(candidate: Candidate, call: Call, spec: Spec) -> Runner:
    advice = tables.TuningChoice(entry=tables.Entry(candidate.backend, 1, candidate.tiles))
    return Selection(call, spec, _UNTOUCHED, advice).prepare(call, spec)


def _launch_once(candidate: Candidate, workload: Workload, device: str) -> None:
    call = as_call(**workload.arguments(device))
    spec = describe(call, find_device(device))
    _step(_runner(candidate, call, spec), call, spec)()
    synchronize(device)


def _attend(candidate: Candidate, like: Spec, **arguments: Any) -> Any:
    call = as_call(**arguments)
    return _runner(candidate, call, describe(call, like.device))(call)


def _step(runner: Runner, call: Call, spec: Spec) -> Callable[[], Any]:
    leaves, upstream = (
        [getattr(call, name) for name in spec.gradients],
        call.query.new_ones(spec.output_shape),
    )
    return (
        (lambda: torch.autograd.grad(runner(call)[0], leaves, upstream, allow_unused=True))
        if leaves
        else lambda: runner(call)
    )
