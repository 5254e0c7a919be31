"""Times the eligible backends and tiles on this machine, and writes a table for SDPA_TUNING."""

import argparse
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..api import scaled_dot_product_attention
from ..arguments import as_call
from ..call import Call, Runner
from ..errors import InvalidArgumentError
from ..selection import tables
from ..selection.devices import find_device
from ..selection.selector import decide, route
from ..selection.spec import Spec, describe
from ..selection.switches import Settings
from ..validate import validate
from .accuracy import TOLERANCE, evaluate, exact, relative_error
from .candidates import Candidate, candidates, standard_workloads
from .info import versions
from .timing import Timing, time_in_turns
from .workload import Workload, load_calls, present_device

LEAST_SPEEDUP = 1.05
WIDEST_SPREAD = 0.25  # beyond it, the times show the machine's other work
# The default is what runs with no switch and no table.
_UNTOUCHED = Settings({}, [], repair=True, tuning=None)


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
            f"leaving out {left_out} packed, paged or quantised calls: their sizes alone do not describe them"
        )
    facts = find_device(device)
    by_class = {tables.call_class(describe(_call(each.arguments("meta")), facts)): each for each in workloads}

    entries = {}
    for number, (name, workload) in enumerate(by_class.items(), 1):
        print(f"[{number}/{len(by_class)}] {name}", flush=True)
        if entry := tune(workload, device, turns=5 if options.quick else 11):
            entries[name] = entry
        print(
            f"    chose {entry.backend}, {entry.speedup:.2f} times the default"
            if entry
            else "    kept the default"
        )
    tables.save(tables.Table(facts.model, entries), output, versions())
    print(f"wrote {len(entries)} entries; use them with SDPA_TUNING={output}")
    return 0


def tune(workload: Workload, device: str, turns: int) -> tables.Entry | None:
    arguments = workload.arguments(device)
    spec = describe(_call(arguments), find_device(device))
    default, *others = candidates(decide(spec, _UNTOUCHED))
    if not others:
        return None
    # Backends need not drop the same weights, so they are compared without dropout.
    expected = exact(arguments | {"dropout_p": 0.0})
    functions = {}
    for candidate in (default, *others):
        try:
            runner = _runner(candidate, spec)
            error = _error(runner, arguments | {"dropout_p": 0.0}, expected)
            step = _step(runner, _call(arguments), spec)
            step()
        except Exception as failure:  # Tiles may fail to compile or to fit, and the rest still count.
            print(
                f"    {candidate}: failed, {type(failure).__name__}: {str(failure).strip().splitlines()[:1]}"
            )
            continue
        if error > TOLERANCE[workload.dtype]:
            print(f"    {candidate}: wrong, off by {error:.1e}")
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


def _call(arguments: dict[str, Any]) -> Call:
    bound = inspect.signature(scaled_dot_product_attention).bind(**arguments)
    bound.apply_defaults()
    call = as_call(**bound.arguments)
    validate(call)
    return call


def _runner(candidate: Candidate, spec: Spec) -> Runner:
    return route(
        spec, _UNTOUCHED, tables.Advice(entry=tables.Entry(candidate.backend, 1, candidate.tiles))
    ).run


def _error(runner: Runner, arguments: dict[str, Any], expected: list[torch.Tensor]) -> float:
    return relative_error(evaluate(lambda **given: runner(_call(given)), arguments), expected)


def _step(runner: Runner, call: Call, spec: Spec) -> Callable[[], Any]:
    leaves, upstream = (
        [getattr(call, name) for name in spec.gradients],
        call.query.new_ones(spec.output_shape),
    )
    return (
        (lambda: torch.autograd.grad(runner(call)[0], leaves, upstream)) if leaves else lambda: runner(call)
    )
