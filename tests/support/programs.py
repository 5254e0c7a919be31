"""Fresh Python processes, with none of the suite's set-up."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parent.parent.parent


def python(*arguments, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), str(ROOT / "kernels")])
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment | variables, capture_output=True, text=True
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


@contextlib.contextmanager
def compiling_process(**variables):
    """Yields a way to call functions in another process, since Triton chooses on import whether to interpret."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", **variables):
            process.submit(os.getpid).result()
        yield lambda function, *arguments: process.submit(function, *arguments).result()
