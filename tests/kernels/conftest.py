from unittest import mock

import pytest

from sdpa_dispatch_kernels import tiles
from support.programs import compiling_process


@pytest.fixture(scope="module")
def small_masks_are_listed():
    """Lets masks that the interpreter runs quickly take the block mask's route."""
    with mock.patch.object(tiles, "MIN_SCANNED_SCORES", 128 * 128 + 1):
        yield


@pytest.fixture(scope="session")
def with_compiler():
    with compiling_process() as call:
        yield call
