"""Runs a user's script or module as `python` would, for `profile` and `verify`."""

import argparse
import contextlib
import gc
import importlib.util
import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from types import FrameType
from typing import Any

from ..errors import InvalidArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="SCRIPT names a module, as with python -m"
    )
    # As one list, since argparse would take a `--` that follows a separate argument for its own.
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="with its own arguments"
    )


class _Terminated(BaseException):
    """Unwinds the script at SIGTERM."""


class Script:
    def __init__(self, options: argparse.Namespace) -> None:
        words = options.words[1:] if options.words[:1] == ["--"] else options.words
        if not words:
            raise InvalidArgumentError("name a script, or a module after -m")
        (self._name, *self._arguments), self._is_module = words, options.is_module
        path = Path(self._name)
        self._folder = os.getcwd() if self._is_module else str(path.resolve().parent)
        if not (self._is_module or path.is_file() or (path / "__main__.py").is_file()):
            raise InvalidArgumentError(f"there is no script {path}")
        package = self._name.partition(".")[0]  # Finding a submodule would run its package.
        with self._as_main():
            if self._is_module and not (package and importlib.util.find_spec(package)):
                raise InvalidArgumentError(f"there is no module {self._name}")

    @contextlib.contextmanager
    def _as_main(self) -> Iterator[None]:
        outer = sys.argv, sys.path
        sys.argv, sys.path = [self._name, *self._arguments], [self._folder, *sys.path]
        try:
            yield
        finally:
            sys.argv, sys.path = outer

    def run(self) -> int:
        """However it ends, this returns its status, once its threads have ended too."""
        earlier, process = {*threading.enumerate(), *_executors()}, os.getpid()
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _unwind)
        with self._as_main():
            try:
                status = self._status()
                _await_threads(earlier)
            except KeyboardInterrupt:
                status = 128 + signal.SIGINT
            except _Terminated:
                status = -signal.SIGTERM
            finally:
                _default_sigterm()
        if os.getpid() != process:  # A child of the script's own fork has nothing to report.
            sys.exit(status)
        return status

    def _status(self) -> int:
        try:
            if self._is_module:
                runpy.run_module(self._name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(str(Path(self._name).absolute()), run_name="__main__")
        except SystemExit as ending:
            if ending.code is None or isinstance(ending.code, int):
                return ending.code or 0
            print(ending.code, file=sys.stderr)
            return 1
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames)
            return 1
        return 0


def _executors() -> set[Any]:
    return {
        each for each in gc.get_objects() if issubclass(type(each), (ThreadPoolExecutor, ProcessPoolExecutor))
    }


def _await_threads(earlier: set[Any]) -> None:
    """An executor's idle workers end only when they are told to, as Python does when it exits."""
    for executor in _executors() - earlier:
        executor.shutdown()
    while threads := [each for each in threading.enumerate() if not (each.daemon or each in earlier)]:
        for thread in threads:
            thread.join()


def _unwind(number: int, frame: FrameType | None) -> None:
    _default_sigterm()  # A second one is not waited out.
    raise _Terminated


def _default_sigterm() -> None:
    if signal.getsignal(signal.SIGTERM) is _unwind:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):  # A pool ends its workers with SIGTERM.
    os.register_at_fork(after_in_child=_default_sigterm)


def exit_with(status: int) -> int:
    """After the report, SIGTERM ends the process as it would have at once, threads and all."""
    if status == -signal.SIGTERM:
        signal.raise_signal(signal.SIGTERM)
    return status
