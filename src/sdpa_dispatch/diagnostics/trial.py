"""First launches of kernels that no GPU has proved. A deadlock hangs its process, and a fault leaves CUDA
unusable in it, so they are made in a child."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

PATIENCE = 120.0  # seconds for one call, which may import torch and compile four kernels


class TrialError(RuntimeError):
    pass


class Child:
    """Starts with its first call, and serves the next ones too until one fails."""

    def __init__(self) -> None:
        self._process: Any = None

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def call(self, function: Callable[..., Any], *arguments: Any, patience: float = PATIENCE) -> Any:
        """The function must wait for the device. It, its arguments and its result are pickled."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._connection.send((function, arguments))
            has_answered = self._connection.poll(patience)
            failure, result = self._connection.recv() if has_answered else (f"hung for {patience:g} s", None)
        except (EOFError, ConnectionError):
            self._process.join(patience)
            failure = f"ended its process with status {self._process.exitcode}"
        if failure is None:
            return result
        self._end()
        raise TrialError(failure)

    def _end(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None


def _serve(connection: Connection) -> None:
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((None, function(*arguments)))
        except Exception as error:  # The parent reports it.
            connection.send((f"{type(error).__name__}: {error}", None))
