import pytest

from sdpa_dispatch.runtime import plans
from sdpa_dispatch.selection.names import BACKENDS


@pytest.fixture
def scale_results(monkeypatch):
    """Makes a backend multiply its output by a factor. Plans hold runners, so none may cross over."""

    def scale_results(name, factor):
        backend = BACKENDS[name]

        def scaled(spec):
            return lambda call: (factor * backend.prepare(spec)(call)[0], None)

        monkeypatch.setitem(BACKENDS, name, backend._replace(prepare=scaled))
        plans.clear()

    yield scale_results
    plans.clear()
