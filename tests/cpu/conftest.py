import pytest

from sdpa_dispatch.backends.cpu import budgets


@pytest.fixture
def eager_to_split(monkeypatch):
    """Sizes that are quick to check then reach the planned path too."""
    monkeypatch.setattr(budgets, "SPLITTING", 0)
