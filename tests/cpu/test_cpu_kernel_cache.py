"""Whatever is wrong with the cache on disk costs a compilation, never an error or a wrong result."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from unittest import mock

import pytest

from sdpa_dispatch_kernels.cpu import launch
from sdpa_dispatch_kernels.cpu.vector import compiler, ir
from support.child import SEARCH_PATH, arguments_for, run_in_child

from . import direct


def answer_of(number, target=None, meanwhile=lambda: None):
    """Loads and calls a function that returns the number."""
    target = target or compiler.host()

    def write_ir():
        meanwhile()
        with ir.module(target) as module, ir.function(compiler.ENTRY, [ir.ADDRESS], ir.I64):
            ir.ret(ir.constant(number))
        return str(module)

    return compiler.load(f"answer {number}", target, write_ir)(b"")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SDPA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(folder):
    with mock.patch.object(compiler, "object_code", wraps=compiler.object_code) as counted:
        yield counted


def test_a_warm_cache_compiles_nothing(compilations, folder):
    assert [answer_of(number) for number in (1, 2, 1, 2)] == [1, 2, 1, 2]
    assert compilations.call_count == 2
    assert [path.suffix for path in folder.iterdir()] == [".kernel"] * 2


DAMAGE = {
    "empty": lambda stored: b"",
    "only the digest": lambda stored: stored[:32],
    "truncated": lambda stored: stored[:-1],
    "longer": lambda stored: stored + b"\0",
    "zeros": lambda stored: bytes(len(stored)),
    "one bit": lambda stored: stored[:100] + bytes([stored[100] ^ 1]) + stored[101:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_replaced(compilations, folder, damage):
    answer_of(1)
    (path,) = folder.iterdir()
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [answer_of(1), answer_of(1)] == [1, 1]
    assert compilations.call_count == 2


def test_a_sound_file_under_another_kernels_name(compilations, folder):
    answer_of(1)
    (first,) = folder.iterdir()
    answer_of(2)
    (second,) = set(folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert (answer_of(2), compilations.call_count) == (2, 3)


def test_another_processor_or_compiler_has_its_own_file(compilations, monkeypatch):
    host = compiler.host()
    for target in (host, host._replace(cpu=""), host._replace(features=host.features + ",")):
        assert answer_of(1, target) == 1
    monkeypatch.setattr(compiler.llvmlite, "__version__", "9.9.9")
    assert answer_of(1) == 1
    monkeypatch.setattr(compiler.llvm, "llvm_version_info", (99, 0, 0))
    assert (answer_of(1), compilations.call_count) == (1, 5)


def test_another_version_of_the_kernels_has_its_own_file(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "load", lambda name, target, write_ir: name)
    monkeypatch.setattr(launch, "__file__", str(tmp_path / "launch.py"))
    monkeypatch.setattr(launch, "_source_digest", launch._source_digest.__wrapped__)
    (tmp_path / "vector").mkdir()
    names = set()
    for text in ("old", "new"):
        (tmp_path / "vector" / "ir.py").write_text(text)
        names.add(launch._entry.__wrapped__("forward", None, None))
    assert len(names) == 2


@pytest.mark.parametrize(
    "obstacle", ["a file as the folder", "a folder as the file", "a full disk", "no home"]
)
def test_an_unwritable_cache(compilations, folder, obstacle, monkeypatch):
    if obstacle == "a file as the folder":
        folder.touch()
    elif obstacle == "a folder as the file":
        answer_of(1)
        (path,) = folder.iterdir()
        path.unlink()
        path.mkdir()
        compilations.reset_mock()
    elif obstacle == "a full disk":
        monkeypatch.setattr(type(folder), "write_bytes", mock.Mock(side_effect=OSError("no space left")))
    else:
        monkeypatch.setattr(type(folder), "expanduser", mock.Mock(side_effect=RuntimeError("no home")))
    assert (answer_of(1), answer_of(1), compilations.call_count) == (1, 1, 2)


def test_threads_compile_at_once(compilations):
    numbers = [number % 10 for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer_of, numbers)) == numbers
    assert compilations.call_count == 10


def fork_during_a_compilation():
    is_compiling = threading.Event()

    def linger():
        is_compiling.set()
        time.sleep(0.3)

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(answer_of, 1, meanwhile=linger)
        is_compiling.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)  # ends a deadlock
            os._exit(answer_of(2))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        assert (answer.result(), answer_of(3)) == (1, 3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_during_a_compilation(folder):
    run_in_child(fork_during_a_compilation)


def attend_once():
    call = direct.draw_call(direct.Features(dim=4, value_dim=4), Random(0), 1, 2, 1, 1, 50)
    direct.assert_right(direct.run(direct.passes_with(), call), call)


def attend_when_told():
    print("ready", flush=True)
    sys.stdin.read()
    assert [answer_of(number) for number in range(20)] == list(range(20))
    attend_once()


def test_processes_compile_at_once_and_leave_a_warm_cache(compilations, folder, monkeypatch):
    command, pipe = [sys.executable, *arguments_for(attend_when_told)], subprocess.PIPE
    environment = os.environ | {"PYTHONPATH": SEARCH_PATH}
    children = [subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe) for _ in range(2)]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.close()
    for child in children:
        with child:
            child.stdout.read()
    assert [child.returncode for child in children] == [0, 0]
    assert [path.suffix for path in folder.iterdir()] == [".kernel"] * 21
    monkeypatch.setattr(launch, "_entry", launch._entry.__wrapped__)
    attend_once()
    assert compilations.call_count == 0
