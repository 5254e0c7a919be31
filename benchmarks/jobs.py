"""The processes of a GPU run, and the archive and summary that it leaves. Nothing here imports torch."""

import contextlib
import os
import signal
import subprocess
import tarfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ARCHIVE, SUMMARY = "gpu-run.tar.gz", "summary.txt"
# What the benchmark records for a row that it has no time for, and for the one that it is running.
OUT_OF_TIME, UNFINISHED = "not run: out of time", "the process ended during this row"

_SAVE_EVERY = 10  # seconds
_GRACE = 4  # seconds after an interrupt, in which pytest prints its failures


class Run:
    """Jobs write into `folder`. The output is saved from it every few seconds, since the run may be cut off."""

    def __init__(self, folder, output, environment):
        self.folder, self._output, self._environment = folder, output, environment
        self.verdicts, self.reports = {}, {}
        self._jobs, self._start, self._saved = [], time.monotonic(), 0.0

    def start(self, name, command, **variables):
        self._jobs.append(Job(self.folder / f"{name}.log", command, self._environment | variables))
        return self._jobs[-1]

    def wait(self, jobs, deadline, patience=None):
        """Ends those that still run at the deadline, or that have been silent for `patience` seconds."""
        while time.monotonic() < deadline and any(job.is_working(patience) for job in jobs):
            if time.monotonic() - self._saved > _SAVE_EVERY:
                self.save()
            time.sleep(0.1)
        _end(jobs)

    def close(self):
        _end(self._jobs)
        self.save()

    def summary(self):
        lines = [f"{name}: {verdict}" for name, verdict in self.verdicts.items()]
        head = "\n".join([*lines, f"Took {time.monotonic() - self._start:.0f} s."])
        return "\n\n".join([head, *filter(None, self.reports.values())]) + "\n"

    def save(self):
        """Each file is renamed into place, so a kill leaves the last whole one."""
        draft = self._output / ".draft"
        with tarfile.open(draft, "w:gz", compresslevel=3) as archive:
            for path in sorted(self.folder.iterdir()):
                if path.suffix in (".log", ".json", ".md"):
                    with path.open("rb") as file:  # A job may replace it meanwhile.
                        archive.addfile(archive.gettarinfo(arcname=path.name, fileobj=file), file)
        draft.replace(self._output / ARCHIVE)
        draft.write_text(self.summary(), "utf-8")
        draft.replace(self._output / SUMMARY)
        self._saved = time.monotonic()


class Job:
    """A process and its children, writing to a log."""

    def __init__(self, log, command, environment):
        self.log, self.name, self.was_ended = log, log.stem, False
        with log.open("a") as file:
            self.process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        log.touch()

    @property
    def status(self):
        """None unless it ended by itself."""
        return None if self.was_ended else self.process.poll()

    @property
    def text(self):
        return self.log.read_text("utf-8", errors="replace")

    def is_working(self, patience=None):
        is_stalled = patience and time.time() - self.log.stat().st_mtime > patience
        return self.process.poll() is None and not is_stalled


def _end(jobs):
    running = [job for job in jobs if job.is_working()]
    for job in running:
        job.was_ended = True
        os.killpg(job.process.pid, signal.SIGINT)
    deadline = time.monotonic() + _GRACE
    while time.monotonic() < deadline and any(job.is_working() for job in running):
        time.sleep(0.05)
    for job in running:
        # Its children too, which may hang on the device after it has gone.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.process.pid, signal.SIGKILL)
        job.process.wait()
