"""All that needs a GPU, in 8 minutes, with no network and no install: `python benchmarks/gpu_run.py`.

The most useful things come first: one forward and backward of each backend against float64, the quick rows,
the race of hopper's variants, the tests and compute-sanitizer, and then the other rows. A stage that fails or
runs out of time does not stop the others, and the archive and the summary are kept up to date throughout.
"""

import argparse
import importlib.util
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from benchmarks.jobs import ARCHIVE, OUT_OF_TIME, ROOT, SUMMARY, UNFINISHED, Run

TESTS = (
    "tests/hopper",
    "tests/kernels",
    "tests/conformance",
    "tests/serving",
    "tests/selection",
    "tests/pytorch",
)
SANITIZED_TESTS = ("tests/kernels/test_kernel_results.py", "tests/kernels/test_kernel_serving.py")
STAGES = ("first", "race", "tests", "sanitizer", "benchmark")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_FIRST_CALL = 90  # seconds, however short the run: a call that takes longer counts as hanging
_LAST_ROW = 15  # seconds kept free for the row that is running at the deadline
_STALLED = 60  # seconds without a new row, after which the benchmark starts again at the next one
_CUDA_PROBE = "import torch; torch.ones(1, device='cuda').sum().item()"
_LIST_BACKENDS = "import sdpa_dispatch as sd; print('backends:', *(each.value for each in sd.SDPBackend))"
_FAILED_TEST = re.compile(
    r"^(?:\[gw\d+\] .*?\] (?:FAILED|ERROR) (\S+::.*?) *$|(\S+::.*) (?:FAILED|ERROR) )", re.M
)
_MOST_FAILURES_SHOWN = 15


def parser():
    found = argparse.ArgumentParser(description=__doc__)
    add = found.add_argument
    add("filter", nargs="*", help="of the benchmark's rows, as `python -m benchmarks` takes it")
    add("--rehearse", action="store_true", help="on the CPU at tiny sizes, interpreted or simulated")
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--minutes", type=float, default=8.0, help="for everything")
    add(
        "--output",
        type=lambda text: Path(text).resolve(),
        default=os.environ.get("OUT", str(ROOT / "benchmarks/results/gpu-run")),
        help=f"a folder for {SUMMARY} and {ARCHIVE}; by default $OUT, or benchmarks/results/gpu-run",
    )
    return found


def main(argv=None):
    options = parser().parse_args(argv)
    deadline = time.monotonic() + options.minutes * 60 - 10
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), options.output, _environment(options.rehearse))
        try:
            Stages(run, options).take(deadline)
        finally:
            run.close()
    print(f"{run.summary()}\nLogs and results are in {options.output / ARCHIVE}")
    return int(any(not verdict.startswith(("passed", "skipped")) for verdict in run.verdicts.values()))


class Stages:
    def __init__(self, run, options):
        self.run, self.options, self.backends = run, options, []
        self.device = "cpu" if options.rehearse else "cuda"
        self.results = run.folder / "results.json"
        self.hopper_hangs = False  # If so, it gets no more of the time.

    def take(self, deadline):
        wanted = set(self.options.stages)
        if "first" in wanted or not self.options.rehearse:
            self.probe(deadline)
        has_quick_rows = "benchmark" in wanted and not self.options.filter
        # Each may take its share of the time that is left, and what it does not need passes on.
        steps = [
            step
            for step, is_wanted in (
                ((self.first, 3), "first" in wanted),
                ((self.compile_quick_rows, 3), has_quick_rows),
                ((self.quick_rows, 4), has_quick_rows),
                ((self.race, 3), "race" in wanted),
                ((self.untimed, 5), wanted & {"tests", "sanitizer"}),
                ((self.other_rows, 3), "benchmark" in wanted),
            )
            if is_wanted
        ]
        self.run.verdicts |= {name: "not finished" for name in STAGES if name in wanted}
        for index, (step, share) in enumerate(steps):
            now = time.monotonic()
            seconds = (deadline - now) * share / sum(later for _, later in steps[index:])
            step(min(now + max(seconds, _FIRST_CALL * (step == self.first)), deadline))
            self.run.save()

    def probe(self, deadline):
        program = _LIST_BACKENDS if self.options.rehearse else f"{_CUDA_PROBE}; {_LIST_BACKENDS}"
        job = self.run.start("probe", [sys.executable, "-c", program])
        self.run.wait([job], deadline)
        if job.status != 0:
            self.run.verdicts["probe"] = "FAILED"
            cause = job.text.strip().rpartition("\n")[2] or "no answer in time"
            parser().error(f"torch cannot use a CUDA device ({cause}); --rehearse needs none")
        self.backends = re.search(r"^backends: (.*)", job.text, re.MULTILINE)[1].split()

    def first(self, deadline):
        """A process for each backend, so that none can hang or crash another."""
        check = _module("sdpa_dispatch", "check", "--quick", "--device", self.device, "--backend")
        jobs = {name: self.run.start(f"first-{name}", [*check, name]) for name in self.backends}
        self.run.wait([*jobs.values(), self.run.start("info", _module("sdpa_dispatch", "info"))], deadline)
        lines, failed = [], []
        for name, job in jobs.items():
            own = re.findall(rf"^{self.device}\S* +({name} .*)", job.text, re.MULTILINE)
            lines += own or [f"{name:<10} {'out of time' if job.was_ended else 'crashed'}"]
            if job.status != 0 and not (own and " skipped " in own[0]):
                failed.append(name)
        self.hopper_hangs = jobs["hopper"].was_ended or "hung for" in jobs["hopper"].text
        self.run.verdicts["first"] = f"FAILED ({', '.join(failed)})" if failed else "passed"
        self.run.reports["first"] = "\n".join(lines)

    def race(self, deadline):
        if self.hopper_hangs:
            self.run.verdicts["race"] = "skipped: hopper did not finish its first call"
            return
        own = ["--rehearse", "--seconds", "0.01", "forward, E 256"] if self.options.rehearse else []
        own += ["--patience", str(max((deadline - time.monotonic()) / 2, 60))]
        job = self.run.start(
            "race", _module("benchmarks.race", *own, "--output", self.run.folder / "race.json")
        )
        self.run.wait([job], deadline)
        skipped = re.search(r"^skipped: .*", job.text, re.MULTILINE)
        self.run.verdicts["race"] = skipped[0] if skipped else _verdict(job)
        self.run.reports["race"] = "\n".join(
            re.findall(r"(?m)^(?:(?:forward|backward), |  \w\S* ).*", job.text)
        )

    def untimed(self, deadline):
        """These spend their time compiling on the host, so they share the GPU."""
        start, wanted, jobs = self.run.start, self.options.stages, []
        compilers = self._compilers(_CORES // 4) if "benchmark" in wanted else []
        if "tests" in wanted:
            # Apart, so that a hang in one part costs no other, and the tests that only a GPU can run come early.
            parts = {
                "tests-gpu": ("gpu", "not hopper"),
                "tests-hopper": ("", "hopper and not test_simulator"),
                "tests": ("not gpu", "not hopper"),
            }
            if self.hopper_hangs:
                del parts["tests-hopper"]
            jobs += [start(name, self._pytest(TESTS, _CORES // 4, *part)) for name, part in parts.items()]
        if "sanitizer" in wanted:
            jobs += self._sanitized(deadline)
        self.run.wait(jobs, deadline)
        self.run.wait(compilers, deadline)
        self.run.verdicts |= {job.name: _verdict(job) for job in jobs}
        failures = [name for job in jobs for name in _failed_tests(job.text)[:_MOST_FAILURES_SHOWN]]
        self.run.reports["tests"] = "\n".join(f"FAILED {name}" for name in failures)

    def _sanitized(self, deadline):
        """A rehearsal runs the same commands without the tool."""
        prefix = []
        if not self.options.rehearse:
            tool = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
            if tool is None:
                self.run.verdicts["sanitizer"] = "skipped: compute-sanitizer is not installed"
                return []
            prefix = [tool, "--error-exitcode", "1", "--target-processes", "all"]
            probe = self.run.start("sanitizer", [*prefix, sys.executable, "-c", _CUDA_PROBE])
            self.run.wait([probe], deadline)
            if probe.status != 0:
                self.run.verdicts["sanitizer"] = "skipped: compute-sanitizer does not work on this machine"
                return []
        del self.run.verdicts["sanitizer"]
        backends = ["flash", "efficient"] + ["hopper"] * (not self.hopper_hangs)
        commands = {
            "memcheck": self._pytest(SANITIZED_TESTS, 0),
            "racecheck": _module("sdpa_dispatch", "check", "--device", self.device, "--backend", *backends),
        }
        commands["racecheck"] += ["--quick"] * self.options.rehearse
        # With torch's caching allocator, a stray access would mostly land in memory that it owns.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return [
            self.run.start(name, [*(prefix and [*prefix, "--tool", name]), *command], **uncached)
            for name, command in commands.items()
        ]

    def _pytest(self, paths, workers, marks="", keywords=""):
        command = _module("pytest", *paths, "-v", "--tb=short", "-p", "no:cacheprovider", "-k", keywords)
        command += ["-m", " and ".join(filter(None, ["not network and not compiles", marks]))]
        if self.options.rehearse:  # the test suite itself runs them without a GPU
            return [*command, "--collect-only", "-qq"]
        is_parallel = workers > 1 and importlib.util.find_spec("xdist")
        return [*command, "-n", str(workers), "--dist", "loadgroup"] if is_parallel else command

    def compile_quick_rows(self, deadline):
        self.run.wait(self._compilers(_CORES * 3 // 4, "--quick"), deadline)

    def _compilers(self, count, *selection):
        """They check rows side by side, and leave the kernels in the caches on disk for the timed run."""
        count = min(count, 12)
        return [
            self.run.start(
                "checks",
                self._rows(f"checks-{index}.json", *selection, "--seconds", 0, "--shard", index, count),
            )
            for index in range(count)
        ]

    def _rows(self, file, *arguments):
        filters = self.options.filter
        if self.hopper_hangs:
            filters = [f"^(?!hopper/)(?=.*?(?:{each}))" for each in filters or [""]]
        where = ["--suite", "gpu", "--device", self.device] + ["--rehearse"] * self.options.rehearse
        return _module("benchmarks", *filters, *where, *arguments, "--output", self.run.folder / file)

    def quick_rows(self, deadline):
        self._time_rows(deadline, "--quick")
        self.run.verdicts["benchmark"] = f"not finished; quick rows: {self._tabulate()}"

    def other_rows(self, deadline):
        self._time_rows(deadline)
        self.run.verdicts["benchmark"] = self._tabulate()

    def _measured(self):
        return json.loads(self.results.read_text())["rows"] if self.results.exists() else []

    def _time_rows(self, deadline, *selection):
        # A row can end the process, hang, or leave CUDA unusable. The next process starts after it.
        while (left := deadline - time.monotonic()) > 0:
            own = [*selection, "--resume", "--deadline", max(left - _LAST_ROW, left / 2)]
            own += ["--seconds", 0.01] if self.options.rehearse else []
            before = self._measured()
            job = self.run.start("benchmark", self._rows(self.results.name, *own))
            self.run.wait([job], deadline, _STALLED)
            if job.was_ended and time.monotonic() >= deadline:
                self._excuse_last_row(before)
            if job.status == 0 or self._measured() == before:
                break

    def _excuse_last_row(self, before):
        """It was recorded as a failure before it began, in case it ended the process."""
        if not self.results.exists():
            return
        document = json.loads(self.results.read_text())
        for row in document["rows"]:
            if row.get("failure") == UNFINISHED and row not in before:
                del row["failure"]
                row["skipped"] = OUT_OF_TIME
        self.results.write_text(json.dumps(document))

    def _tabulate(self):
        rows = self._measured()
        if not rows:
            return "FAILED before its first row"
        job = self.run.start("table", _module("benchmarks.table", self.results))
        self.run.wait([job], time.monotonic() + 8)
        text = job.text
        job.log.replace(self.run.folder / "results.md")
        self.run.reports["benchmark"] = text[text.rfind("| group |") :].strip()
        failed = sum(
            "failure" in entry for row in rows for entry in (row, *row.get("contenders", {}).values())
        )
        skipped = [row["skipped"] for row in rows if "skipped" in row]
        verdict = "FAILED" if failed else "out of time" if OUT_OF_TIME in skipped else "passed"
        return f"{verdict} ({len(rows) - len(skipped)} rows run, {len(skipped)} not run, {failed} failures)"


def _module(*arguments):
    return [sys.executable, "-m", *map(str, arguments)]


def _failed_tests(text):
    return list(dict.fromkeys("".join(groups) for groups in _FAILED_TEST.findall(text)))


def _verdict(job):
    passed, failed = len(re.findall(r"\bPASSED\b", job.text)), len(_failed_tests(job.text))
    faults = len(re.findall(r"^=+ (?:Invalid|Error: Race)", job.text, re.MULTILINE))
    counts = {"passed": passed, "failed": failed, "bad accesses": faults}
    details = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    verdict = "FAILED" if job.status or failed or faults else "out of time" if job.was_ended else "passed"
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
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the jobs end too
    sys.exit(main())
