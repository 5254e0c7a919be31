"""The recorded run covers the suite, and the performance page shows that run."""

import pytest

from benchmarks import table
from benchmarks.figures import failures_of, figures_of
from benchmarks.results import DOCS, RECORDED, load
from benchmarks.rows import cpu


@pytest.fixture(scope="module")
def document():
    return load(RECORDED)


def test_the_page_shows_the_recorded_run(document):
    page = (DOCS / "performance.md").read_text("utf-8")
    assert table.highlights(document) in page
    assert page == table.filled(page, document), "run: python -m benchmarks.table --into docs/performance.md"


def test_every_row_is_recorded_with_its_call_and_targets(document):
    declared = [
        (group, row.name, str(row.problem), [(x.figure, x.least, x.most) for x in row.targets])
        for group, rows in cpu.GROUPS.items()
        for row in rows
    ]
    recorded = [
        (
            row["group"],
            row["name"],
            row["call"],
            [(x["figure"], x["least"], x["most"]) for x in row["targets"]],
        )
        for row in document["rows"]
    ]
    assert recorded == declared


def test_every_row_was_measured(document):
    assert not document["is_rehearsal"]
    for row in document["rows"]:
        assert not failures_of(row), row["name"]
        assert row["contenders"]["ours"]["seconds"] > 0, row["name"]


def test_figures_follow_from_the_measurements(document):
    for row in document["rows"]:
        # The file keeps five digits of each number.
        expected = figures_of(row, document.get("limits", {}))
        assert row["figures"] == pytest.approx(expected, rel=1e-3, abs=1e-3), row["name"]
