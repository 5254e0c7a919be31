"""Runs the suite for the hardware at hand."""

import argparse
import gc
import math
import os
import re
import sys
import time
import traceback

import torch

from sdpa_dispatch.diagnostics.workload import present_device

from . import limits, table
from .contest import UnavailableError, summary
from .figures import failures_of
from .jobs import OUT_OF_TIME, UNFINISHED
from .results import Results, default_path
from .rows import cpu, gpu

SUITES = {"cpu": cpu, "gpu": gpu}
DEVICE_LOST = 3  # the exit status after an error that leaves CUDA unusable in this process


def parser():
    found = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = found.add_argument
    add("filter", nargs="*", help='run only rows whose "group/name" matches one of these regular expressions')
    add("--quick", action="store_true", help="a few rows of each group")
    add("--list", action="store_true", help="print the rows and their targets, and run nothing")
    add("--device", help="by default the accelerator, if there is one")
    add("--suite", choices=SUITES, help="by default the device's")
    add(
        "--rehearse",
        action="store_true",
        help="at tiny sizes, which tests the suite and measures nothing of use",
    )
    add("--seconds", type=float, help="of timing for each row, in 3 turns or more; 0 only checks results")
    add("--deadline", type=float, default=math.inf, help="start no row after so many seconds")
    add("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"), help="every COUNT-th row")
    add("--output", help="the JSON file; by default one under benchmarks/results/")
    add("--update", action="store_true", help="keep the file's other rows")
    add("--resume", action="store_true", help="keep the file's rows, and run only the others")
    return found


def main(argv=None):
    start, options = time.monotonic(), parser().parse_args(argv)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or weighing each contender prints two lines
    try:
        device = present_device(options.device)
        patterns = [re.compile(pattern, re.IGNORECASE) for pattern in options.filter]
    except (RuntimeError, re.error) as problem:
        parser().error(str(problem))
    suite = SUITES[options.suite or ("cpu" if device == "cpu" else "gpu")]
    rows = [
        (group, row._replace(problem=row.problem.shrunk()) if options.rehearse else row)
        for group, own in suite.GROUPS.items()
        for row in own
        if (row.is_quick or not options.quick)
        and (not patterns or any(x.search(f"{group}/{row.name}") for x in patterns))
    ][options.shard[0] :: options.shard[1]]
    if not rows:
        parser().error(f"no row matches; the groups are {', '.join(suite.GROUPS)}, and --list shows the rows")
    if options.list:
        print("\n".join(table.listed(group, row) for group, row in rows))
        return 0

    seconds = options.seconds if options.seconds is not None else 3.0 if device == "cpu" else 0.7
    keep = options.update or options.resume
    is_whole = len(rows) == sum(map(len, suite.GROUPS.values()))
    is_real = bool(seconds) and not options.rehearse
    path = options.output or default_path(device, (is_whole or keep) and is_real)
    results, last_group = Results(suite, device, options.rehearse, path, keep), None
    if is_real and device == "cpu":
        results.set_limits(
            multiply_add_rate=limits.multiply_add_rate(), read_bandwidth=limits.read_bandwidth()
        )
        print(table.limits(results.document()), flush=True)
    for group, row in rows:
        if options.resume and "skipped" not in results.rows.get((group, row.name), {"skipped"}):
            continue
        if group != last_group:
            print(f"\n### {group}\n\n{table.header()}", flush=True)
            last_group = group
        if time.monotonic() - start > options.deadline:
            measured = {"skipped": OUT_OF_TIME}
        else:
            results.put(group, row, {"failure": UNFINISHED})
            measured = _measured(row, device, seconds)
        print(table.line(results.put(group, row, measured)), flush=True)
        if not _release(device):
            return DEVICE_LOST
    document = results.document()
    if peers := table.peers(document):
        print(f"\n{peers}")
    print(f"\n{table.summary(document)}\nWrote {results.path}")
    return int(any(map(failures_of, document["rows"])))


def _measured(row, device, seconds):
    try:
        return row.problem.measure(device, seconds)
    except UnavailableError as problem:
        return {"skipped": f"not run: {problem}"}
    except Exception as problem:
        traceback.print_exc()
        return {"failure": summary(problem)}


def _release(device):
    """Frees a row's memory, and says whether the device still works."""
    gc.collect()
    try:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


if __name__ == "__main__":
    sys.exit(main())
