import pytest

import sdpa_dispatch as sd


@pytest.fixture(params=["cpu", "tiled"])
def backend(request):
    """Pins each backend that runs our own code on the CPU."""
    with sd.sdpa_kernel(request.param):
        yield request.param
