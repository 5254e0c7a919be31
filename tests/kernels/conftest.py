from unittest import mock

import pytest

from sdpa_dispatch_kernels import tiles


@pytest.fixture(scope="module")
def small_masks_are_listed():
    """Lets masks that the interpreter runs quickly take the block mask's route."""
    with mock.patch.object(tiles, "FEWEST_SURVEYED_SCORES", 128 * 128 + 1):
        yield
