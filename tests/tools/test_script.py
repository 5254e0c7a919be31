"""`profile` and `verify` run a script as `python` does."""

import json
import signal

import pytest

from sdpa_dispatch.cli import main
from support.programs import python

START = """import sys, torch
def attend():
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 5, 8))
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def script(text, name="script.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(START + text)
        return name

    return script


def calls_in(path):
    return sum(site["calls"] for site in json.loads(path.read_text())["sites"])


@pytest.mark.parametrize("command", ["profile", "verify"])
@pytest.mark.parametrize(
    "words", [["--", "-x"], ["a", "--", "--", "b"], ["--json", "-m", "--help", "--version"]], ids=" ".join
)
def test_its_arguments_arrive_as_typed(script, capsys, command, words):
    assert main([command, script("print(sys.argv[1:])"), *words]) == 0
    assert capsys.readouterr().out.startswith(f"{words}\n")


def test_it_takes_a_module_or_a_folder(script, tmp_path, capsys):
    script("SIZE = 7", "some_package/sizes.py")
    script("from .sizes import SIZE; attend(); sys.exit(SIZE + int(sys.argv[2]))", "some_package/train.py")
    assert main(["profile", "--json", "out.json", "-m", "some_package.train", "-m", "2"]) == 9
    assert calls_in(tmp_path / "out.json") == 1
    script("sys.exit(4)", "folder/__main__.py")
    assert main(["profile", "--", "folder"]) == 4
    for words, cause in (
        (["-m", "no_such"], "no module no_such"),
        (["-m"], "name a script"),
        ([], "name a script"),
    ):
        assert main(["profile", *words]) == 2 and cause in capsys.readouterr().err


def test_it_waits_for_threads_and_for_an_executor_that_was_left_open(script, tmp_path):
    text = """import threading, time, concurrent.futures
def later():
    time.sleep(0.2)
    attend()
threading.Thread(target=lambda: (later(), threading.Thread(target=later).start())).start()
threading.Thread(target=time.sleep, args=(5,), daemon=True).start()
pool = concurrent.futures.ThreadPoolExecutor(2)
pool.submit(later)
"""
    assert main(["profile", "--json", "out.json", script(text)]) == 0 and calls_in(tmp_path / "out.json") == 3


def test_a_traceback_starts_in_the_script(script, capsys):
    assert main(["profile", script("1 / 0")]) == 1
    assert capsys.readouterr().err.count("File ") == 1


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"RANK": "3", "WORLD_SIZE": "4", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, "out.rank3.json"),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, "out.rank1.json"),
        ({"RANK": "0", "WORLD_SIZE": "1"}, "out.json"),
    ],
)
def test_each_rank_writes_a_file(script, tmp_path, monkeypatch, capsys, variables, name):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert main(["profile", "--json", "out.json", "--stats", script("attend()")]) == 0
    assert [each.name for each in tmp_path.glob("*.json")] == [name]
    printed = capsys.readouterr().out
    assert printed.startswith("rank ") == (name != "out.json") and "max logit" in printed


def test_it_reports_after_a_closed_stdout_and_sigterm(script, tmp_path):
    """A pool's workers get that signal too, and must not take it for the script's."""
    text = """import multiprocessing, os, signal, threading, time
worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
worker.start(), time.sleep(0.1), worker.terminate(), worker.join()
print("the worker's status is", worker.exitcode)
attend()
threading.Thread(target=time.sleep, args=(600,)).start()
sys.stdout.close(), os.close(1)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(600)
"""
    printed = python(
        "-m", "sdpa_dispatch", "profile", "--json", "out.json", script(text), status=-signal.SIGTERM
    )
    assert printed.startswith("the worker's status is -15\nsite ") and "Traceback" not in printed
    assert calls_in(tmp_path / "out.json") == 1
