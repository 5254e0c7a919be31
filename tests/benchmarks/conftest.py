import pytest

from benchmarks.__main__ import main
from benchmarks.results import load


@pytest.fixture
def output(tmp_path):
    return tmp_path / "run.json"


@pytest.fixture
def rehearse(output):
    """Runs rows at tiny sizes into `output`, and returns the exit status."""

    def run(*arguments, seconds="0"):
        return main(
            [*arguments, "--rehearse", "--device", "cpu", "--seconds", seconds, "--output", str(output)]
        )

    return run


@pytest.fixture
def rehearsed(rehearse, output):
    """The results of a rehearsal in which nothing may fail."""

    def run(*arguments, seconds="0"):
        assert rehearse(*arguments, seconds=seconds) == 0
        return load(output)

    return run
