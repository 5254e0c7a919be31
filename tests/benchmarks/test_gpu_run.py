"""The GPU run, the race and the rows that are made for a GPU, as far as a CPU can take them."""

import importlib.util
import json
import os
import subprocess
import sys
import tarfile
import time
from itertools import chain
from unittest import mock

import pytest

from benchmarks import gpu_run, jobs, race
from benchmarks.__main__ import main
from benchmarks.figures import failures_of
from benchmarks.rows import gpu
from sdpa_dispatch.diagnostics.trial import Child, TrialError
from sdpa_dispatch_kernels.hopper import variants

ROWS = {f"{group}/{row.name}": row.problem for group, rows in gpu.GROUPS.items() for row in rows}


def archived(folder, name):
    with tarfile.open(folder / jobs.ARCHIVE) as archive:
        return archive.extractfile(name).read().decode()


@pytest.fixture
def run(tmp_path):
    for name in ("work", "output"):
        (tmp_path / name).mkdir()
    run = jobs.Run(tmp_path / "work", tmp_path / "output", dict(os.environ))
    yield run
    run.close()


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton's interpreter")
def test_a_rehearsal_runs_on_the_kernels_and_leaves_two_files(tmp_path):
    command = [sys.executable, gpu_run.__file__, "--rehearse", "--stages", "benchmark", "--output", tmp_path]
    done = subprocess.run([*command, "^decode/.*int8$"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {jobs.ARCHIVE, jobs.SUMMARY}
    assert (tmp_path / jobs.SUMMARY).read_text().startswith("benchmark: passed")
    document = json.loads(archived(tmp_path, "results.json"))
    assert document["is_rehearsal"]
    assert {tuple(row["contenders"]["ours"]["backends"]) for row in document["rows"]} == {("flash",)}


def test_the_output_is_saved_while_a_job_runs(run, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_SAVE_EVERY", 0)
    run.verdicts["first"] = "passed"
    summary = str(tmp_path / "output" / jobs.SUMMARY)
    job = run.start(
        "waiting", [sys.executable, "-c", f"import os\nwhile not os.path.exists({summary!r}): pass"]
    )
    run.wait([job], time.monotonic() + 60)
    assert job.status == 0
    assert (tmp_path / "output" / jobs.SUMMARY).read_text().startswith("first: passed")
    assert archived(tmp_path / "output", "waiting.log") == ""


def stages_with(run, monkeypatch, program_for, *arguments):
    """Each job is replaced by `program_for(name)`. Returns the stages, and the real command of each job."""
    commands, start = {}, run.start

    def stand_in(name, command, **variables):
        commands[name] = command
        return start(name, [sys.executable, "-c", program_for(name)], **variables)

    monkeypatch.setattr(run, "start", stand_in)
    monkeypatch.setattr(gpu_run, "_CORES", 4)
    return gpu_run.Stages(run, gpu_run.parser().parse_args(arguments)), commands


def test_the_most_useful_things_come_first(run, monkeypatch):
    stages, commands = stages_with(run, monkeypatch, lambda name: "print('backends: hopper flash')")
    stages.take(time.monotonic() + 600)
    order = ["first-hopper", "first-flash", "benchmark", "race", "tests-gpu", "tests-hopper", "tests"]
    assert [name for name in commands if name in order] == order
    assert "--quick" not in commands["benchmark"], "the other rows come last"


def test_a_hopper_that_hangs_gets_no_more_time(run, monkeypatch, capsys):
    programs = {"first-hopper": "import time; time.sleep(600)", "first-flash": "print('cuda:0 flash ok')"}
    stages, commands = stages_with(run, monkeypatch, lambda name: programs.get(name, ""), "--stages", "tests")
    stages.backends = ["hopper", "flash"]
    stages.first(time.monotonic() + 2)
    for stage in (stages.race, stages.untimed, stages.quick_rows):
        stage(time.monotonic() + 60)
    assert run.verdicts["first"] == "FAILED (hopper)"
    assert "hopper     out of time\nflash ok" in run.summary()
    assert not {"race", "tests-hopper"} & set(commands)
    main([*commands["benchmark"][3:], "--list", "--device", "cpu"])
    groups = {line.partition("/")[0] for line in capsys.readouterr().out.splitlines()}
    assert "decode" in groups and "hopper" not in groups


def test_a_row_that_the_deadline_ends_is_not_a_failure(run, monkeypatch):
    crashed, running = ({"name": name, "failure": jobs.UNFINISHED} for name in ("crashed", "running"))
    stages, _ = stages_with(run, monkeypatch, lambda name: "import time; time.sleep(600)")
    stages.results.write_text(json.dumps({"rows": [crashed, running]}))
    with mock.patch.object(stages, "_measured", return_value=[crashed]):
        stages._time_rows(time.monotonic() + 0.2)
    assert stages._measured() == [crashed, {"name": "running", "skipped": jobs.OUT_OF_TIME}]


def test_failed_tests_are_read_from_both_of_pytests_formats():
    log = "a.py::x[1 2] FAILED   [ 5%]\na.py::y PASSED [ 9%]\n[gw1] [ 50%] ERROR b.py::z[a b] \nFAILED a.py::x[1 2] - E"
    assert gpu_run._failed_tests(log) == ["a.py::x[1 2]", "b.py::z[a b]"]


def test_a_hopper_row_runs_on_hopper():
    measured = ROWS["hopper/E 64, 2048, causal, backward"].shrunk().measure("cpu", 0)
    assert not failures_of(measured)
    assert measured["contenders"]["ours"]["backends"] == ["hopper"]


@pytest.mark.parametrize("name", ["decode/8 x 8192, CUDA graph", "changing/prompts, all lengths differ"])
def test_rows_that_are_made_for_a_gpu_are_checked_and_timed(name):
    measured = ROWS[name].shrunk().measure("cpu", 0.001)
    assert not failures_of(measured)
    assert all(measured["contenders"][each]["seconds"] > 0 for each in ("ours", "torch"))


def test_no_two_prompts_have_one_length():
    lengths = [*chain(*chain(*ROWS["changing/prompts, all lengths differ"].lengths().values()))]
    assert len(set(lengths)) == len(lengths) == 3 * 4 * 16
    assert max(lengths) <= 4096


def test_the_race_enters_every_variant():
    entered = {variant for call in race.HEATS.values() for variant in race.entrants(call).values()}
    others = (variants.other_tiles(width, width <= variants.WIDEST_BACKWARD) for width in variants.FORWARD)
    assert {variant.tiles for variant in entered} == {None, *chain(*others)}
    assert {variant.overlap for variant in entered} == {variants.Overlap(), *variants.OTHER_OVERLAPS}


def test_the_race_times_only_what_passed_its_trial(monkeypatch, tmp_path, capsys):
    def call(self, function, call, variant, device, patience):
        if not variant.overlap.backward_pingpong:
            raise TrialError("hung for 120 s")
        return function(call, variant, device)

    monkeypatch.setattr(Child, "call", call)
    heat, options = "backward, E 64, 8192, causal", ["--rehearse", "--workers", "1", "--seconds", "0.001"]
    assert race.main([heat, *options, "--output", str(tmp_path / "race.json")]) == 1
    entries = json.loads((tmp_path / "race.json").read_text())["heats"][heat]
    assert entries.pop("backward_pingpong False") == {"failure": "hung for 120 s"}
    assert "FAILED: hung" in capsys.readouterr().out
    timed = [name for name, entry in entries.items() if "TFLOP/s" in entry]
    assert timed == ["default", "query_grad 128x64x8x4", "key_grad 64x128x8x4", "torch:flash"]
