import re
import runpy
import shlex
from pathlib import Path

import pytest

from sdpa_dispatch.cli import main
from sdpa_dispatch.selection import tables

ROOT = Path(__file__).parent.parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}
GENERATOR = runpy.run_path(str(ROOT / "docs" / "generate.py"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("samples.py").write_text("\n".join(blocks(page, "python")))
    assert "torch" in runpy.run_path("samples.py")


@pytest.mark.parametrize(
    "line", sorted(set(re.findall(r"(?m)^python -m sdpa_dispatch (explain .*)", "\n".join(PAGES.values()))))
)
def test_the_explain_commands_find_a_backend(line):
    assert main(shlex.split(line)) == 0


def test_the_sample_tuning_table_loads(tmp_path):
    (tmp_path / "table.json").write_text(*blocks("docs/tuning.md", "json"))
    assert len(tables.load(str(tmp_path / "table.json")).entries) == 1


@pytest.mark.parametrize("page", GENERATOR["PAGES"])
def test_generated_parts_are_current(page):
    assert GENERATOR["rewritten"](page) == PAGES[page], "run `make docs`"


def test_each_rule_of_each_backend_is_stated_once():
    rules = {rule for backend in GENERATOR["BACKENDS"].values() for rule in GENERATOR["_rules"](backend)}
    stated = re.findall(r"(?m)^- `(\w+)`(?: \([^)]*\))?: (.*)", PAGES["docs/backends.md"])
    assert sorted(stated) == sorted(rules)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
