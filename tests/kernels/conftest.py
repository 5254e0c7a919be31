import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

from sdpa_dispatch_kernels import tiles


@pytest.fixture(scope="module")
def small_masks_are_listed():
    """Lets masks that the interpreter runs quickly take the block mask's route."""
    with mock.patch.object(tiles, "FEWEST_SCANNED_SCORES", 128 * 128 + 1):
        yield


@pytest.fixture(scope="session")
def with_compiler():
    """Calls a function in another process, since Triton chooses between interpreting and compiling on import."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            process.submit(os.getpid).result()
        yield lambda function, *arguments: process.submit(function, *arguments).result()
