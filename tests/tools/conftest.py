import pytest

from sdpa_dispatch.backends import BACKENDS
from sdpa_dispatch.selection import cache


@pytest.fixture
def scale_results(monkeypatch):
    """Makes a backend multiply its output by a factor. Cached routes hold runners, so none may cross over."""

    def scale_results(name, factor):
        backend = BACKENDS[name]

        def scaled(spec, tiles):
            return lambda call: (factor * backend.runner(spec, tiles)(call)[0], None)

        monkeypatch.setitem(BACKENDS, name, backend._replace(runner=scaled))
        cache.clear()

    yield scale_results
    cache.clear()
