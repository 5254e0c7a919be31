"""The GPU tests, compute-sanitizer and the benchmark in 8 minutes, with no network and no install.

Run it as `python benchmarks/gpu_run.py`. Logs and results are written as it goes, and a stage that fails or
runs out of time does not stop the others.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTS = ("tests/kernels", "tests/conformance", "tests/serving", "tests/selection", "tests/pytorch")
SANITIZED_TESTS = ("tests/kernels/test_kernel_results.py", "tests/kernels/test_kernel_serving.py")
STAGES = ("tests", "sanitizer", "benchmark")

_UNTIMED_SHARE = 0.4  # of the time, for the stages that run side by side
_LAST_ROW = 25  # seconds kept free for the row that is running at the deadline
_STALLED = 90  # seconds without a new row, after which the benchmark starts again at the next one
_CUDA_PROBE = "import torch; torch.ones(1, device='cuda').sum().item()"


class Job:
    """A process and its children, writing to a log."""

    def __init__(self, name, command, options, **variables):
        self.name, self.log = name, options.output / f"{name}.log"
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=_environment(options.rehearse) | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait(self, deadline, patience=None):
        """The exit status, or None if it was ended at the deadline or after `patience` seconds of silence."""
        try:
            while (status := self._process.poll()) is None:
                is_stalled = patience and time.time() - self.log.stat().st_mtime > patience
                if is_stalled or time.monotonic() > deadline:
                    break
                time.sleep(0.1)
            return status
        finally:
            self.end()

    def end(self):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def parser():
    found = argparse.ArgumentParser(description=__doc__)
    add = found.add_argument
    add("filter", nargs="*", help="of the benchmark's rows, as `python -m benchmarks` takes it")
    add("--rehearse", action="store_true", help="on the CPU at tiny sizes, in Triton's interpreter")
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--minutes", type=float, default=8.0, help="for everything")
    add(
        "--output",
        type=lambda text: Path(text).resolve(),
        default=os.environ.get("OUT", str(ROOT / "benchmarks/results/gpu-run")),
        help="a folder for logs and results.json; by default $OUT, or benchmarks/results/gpu-run",
    )
    return found


def main(argv=None):
    start, options = time.monotonic(), parser().parse_args(argv)
    deadline = start + options.minutes * 60 - 5
    options.output.mkdir(parents=True, exist_ok=True)
    for name in ("probe", "tests", "sanitizer", "memcheck", "racecheck", "checks", "benchmark"):
        (options.output / f"{name}.log").unlink(missing_ok=True)
    if not options.rehearse:
        probe = Job("probe", [sys.executable, "-c", _CUDA_PROBE], options)
        if probe.wait(deadline) != 0:
            parser().error(f"torch cannot use a CUDA device (see {probe.log}); --rehearse needs none")

    is_timed = "benchmark" in options.stages
    is_shared = is_timed and len(options.stages) > 1
    verdicts = _untimed(options, start + (deadline - start) * _UNTIMED_SHARE if is_shared else deadline)
    if is_timed:
        verdicts["benchmark"] = _benchmark(options, deadline)
    lines = [f"{name}: {verdict}" for name, verdict in verdicts.items()]
    report = "\n".join([*lines, f"Took {time.monotonic() - start:.0f} s."])
    (options.output / "summary.txt").write_text(report + "\n")
    print(f"{report}\nLogs and results are in {options.output}")
    return int(any(not verdict.startswith(("passed", "skipped")) for verdict in verdicts.values()))


def _untimed(options, deadline):
    """These spend their time compiling on the host, so they share the GPU."""
    verdicts, jobs, compilers = {}, [], []
    with contextlib.ExitStack() as stack:

        def started(name, command, **variables):
            job = Job(name, command, options, **variables)
            stack.callback(job.end)
            return job

        if "tests" in options.stages:
            jobs.append(started("tests", _pytest(TESTS, options, workers=(os.cpu_count() or 1) // 2)))
        if "benchmark" in options.stages and len(options.stages) > 1:
            # They leave the rows' kernels in the caches on disk, where the timed run finds them.
            count = min(max((os.cpu_count() or 1) // 4, 1), 4)
            for index in range(count):
                own = ("--seconds", "0", "--shard", str(index), str(count))
                compilers.append(started("checks", _rows(options, f"checks-{index}.json", *own)))
        if "sanitizer" in options.stages:
            tool = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
            if reason := _without_sanitizer(tool, options, deadline):
                verdicts["sanitizer"] = f"skipped: {reason}"
            else:
                # With torch's caching allocator, a stray access would mostly land in memory that it owns.
                uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
                for name, command in _sanitized(tool, options).items():
                    jobs.append(started(name, command, **uncached))
        verdicts |= {job.name: _verdict(job.wait(deadline), job.log) for job in jobs}
        for job in compilers:
            job.wait(deadline)
    return verdicts


def _without_sanitizer(tool, options, deadline):
    if options.rehearse:
        return None
    if tool is None:
        return "compute-sanitizer is not installed"
    probe = Job("sanitizer", [tool, "--error-exitcode", "1", sys.executable, "-c", _CUDA_PROBE], options)
    return None if probe.wait(deadline) == 0 else "compute-sanitizer does not work on this machine"


def _sanitized(tool, options):
    """A rehearsal runs the same commands without the tool."""
    commands = {
        "memcheck": _pytest(SANITIZED_TESTS, options, workers=0),
        "racecheck": [sys.executable, "-m", "sdpa_dispatch", "check"],
    }
    if options.rehearse:
        return commands
    return {name: [tool, "--tool", name, "--error-exitcode", "1", *rest] for name, rest in commands.items()}


def _pytest(paths, options, workers):
    command = [sys.executable, "-m", "pytest", *paths, "-v", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-m", "not network and not compiles"]
    if options.rehearse:  # the test suite itself runs them in the interpreter
        return [*command, "--collect-only", "-qq"]
    is_parallel = workers > 1 and importlib.util.find_spec("xdist")
    return [*command, "-n", str(workers), "--dist", "loadgroup"] if is_parallel else command


def _rows(options, file, *arguments):
    command = [sys.executable, "-m", "benchmarks", *options.filter, "--suite", "gpu", *arguments]
    where = ["--rehearse", "--device", "cpu"] if options.rehearse else ["--device", "cuda"]
    return [*command, *where, "--output", str(options.output / file)]


def _benchmark(options, deadline):
    """A few rows of each group first, so that a run that is cut short still covers them all."""
    results = options.output / "results.json"
    results.unlink(missing_ok=True)

    def rows():
        return json.loads(results.read_text())["rows"] if results.exists() else []

    for selection in ([],) if options.filter else (["--quick"], []):
        # A row can end the process, hang, or leave CUDA unusable. The next process starts after it.
        while (left := deadline - time.monotonic()) > 0:
            own = [*selection, "--resume", "--deadline", str(left - _LAST_ROW)]
            own += ["--seconds", "0.01"] if options.rehearse else []
            before = rows()
            job = Job("benchmark", _rows(options, results.name, *own), options)
            if job.wait(deadline, _STALLED) == 0 or rows() == before:
                break
    if not rows():
        return "FAILED before its first row"
    table = Job("table", [sys.executable, "-m", "benchmarks.table", str(results)], options)
    table.wait(deadline + 4)
    text = table.log.read_text()
    table.log.replace(options.output / "results.md")
    print(text[text.rfind("| group |") :])
    failed, skipped = text.count("FAILED"), sum("skipped" in row for row in rows())
    verdict = "FAILED" if failed else "out of time" if skipped else "passed"
    return f"{verdict} ({len(rows()) - skipped} rows run, {skipped} not run, {failed} failures)"


def _verdict(status, log):
    text = log.read_text(errors="replace")
    passed = len(re.findall(r"\bPASSED\b", text))
    failed = len(set(re.findall(r"(\S+::\S+) (?:FAILED|ERROR)|\] (?:FAILED|ERROR) (\S+)", text)))
    faults = len(re.findall(r"^=+ (?:Invalid|Error: Race)", text, re.MULTILINE))
    counts = {"passed": passed, "failed": failed, "bad accesses": faults}
    details = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    verdict = "FAILED" if status or failed or faults else "out of time" if status is None else "passed"
    return f"{verdict} ({details})" if details else verdict


def _environment(is_rehearsal):
    own = {name: value for name, value in os.environ.items() if not name.startswith("SDPA_")}
    own.pop("TRITON_INTERPRET", None)
    paths = [str(ROOT / "src"), str(ROOT / "kernels"), str(ROOT), *filter(None, [own.get("PYTHONPATH")])]
    own |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    if is_rehearsal:
        own |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        own["SDPA_BACKENDS"] = "flash,efficient,cpu,native,math"
    return own


if __name__ == "__main__":
    sys.exit(main())
