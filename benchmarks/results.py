"""The JSON file of a run, written again after every row."""

import datetime
import json
import re
from pathlib import Path

from . import machine
from .figures import figures_of, judged, means_of

FOLDER = Path(__file__).parent / "results"
RECORDED = FOLDER / "amd-epyc-2-threads.json"  # the run that the docs show
DOCS = Path(__file__).parent.parent / "docs"


class Results:
    def __init__(self, suite, device, is_rehearsal, path, keep):
        """With `keep`, rows that the file already holds stay until they are measured again."""
        self._suite, self._limits, self.rows = suite, {}, {}
        self._facts = {"version": 1, "is_rehearsal": is_rehearsal, **machine.describe(device)}
        self.path = Path(path)
        if keep and self.path.exists():
            earlier = load(self.path)
            if differing := [name for name, fact in self._facts.items() if earlier.get(name) != fact]:
                raise SystemExit(f"{self.path} is from another setup: its {' and '.join(differing)} differ")
            self.rows = {(row["group"], row["name"]): row for row in earlier["rows"]}
            self._limits = earlier.get("limits", {})

    def set_limits(self, **limits):
        """A file has one set, so the shares of the rows that it kept are worked out again."""
        self._limits = limits
        for row in self.rows.values():
            row["figures"] = figures_of(row, limits)

    def put(self, group, row, measured):
        entry = {"group": group, "name": row.name, "call": str(row.problem), "series": row.series, **measured}
        entry["figures"] = figures_of(entry, self._limits)
        entry["targets"] = [judged(target, entry) for target in row.targets]
        self.rows[group, row.name] = entry
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that a run that is killed leaves a whole file.
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(_rounded(self.document()), indent=1) + "\n")
        partial.replace(self.path)
        return entry

    def document(self):
        order = [(group, row.name) for group, rows in self._suite.GROUPS.items() for row in rows]
        rows = [self.rows[place] for place in order if place in self.rows]
        today = datetime.date.today().isoformat()
        means = means_of(rows, self._suite.MEANS)
        return self._facts | {"date": today, "limits": self._limits, "means": means, "rows": rows}


def load(path):
    try:
        document = json.loads(Path(path).read_text())
    except (OSError, ValueError) as problem:
        raise SystemExit(f"cannot read {path}: {problem}") from None
    if not isinstance(document, dict) or document.get("version") != 1 or "rows" not in document:
        raise SystemExit(f"{path} is not a version 1 file of benchmark results")
    return document


def default_path(device, is_whole):
    """Only a whole run replaces the recorded one."""
    name = re.sub(r"[^a-z0-9.]+", "-", machine.label(machine.describe(device)["hardware"]).lower())
    return FOLDER / (f"{name}.json" if is_whole else "scratch.json")


def _rounded(value):
    if isinstance(value, dict):
        return {name: _rounded(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.5g}") if isinstance(value, float) else value
