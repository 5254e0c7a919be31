"""The JSON file of a run, written again after every row."""

import datetime
import json
import re
from pathlib import Path

from . import machine
from .figures import figures_of, judged, means_of

FOLDER = Path(__file__).parent / "results"


class Results:
    def __init__(self, suite, device, is_rehearsal, path, keep):
        """With `keep`, rows that the file already holds stay until they are measured again."""
        self._suite, self.rows = suite, {}
        self._facts = {"version": 1, "is_rehearsal": is_rehearsal, **machine.describe(device)}
        self.path = Path(path)
        if keep and self.path.exists():
            earlier = json.loads(self.path.read_text())
            if differing := [name for name, fact in self._facts.items() if earlier.get(name) != fact]:
                raise SystemExit(f"{self.path} is from another setup: its {' and '.join(differing)} differ")
            self.rows = {(row["group"], row["name"]): row for row in earlier["rows"]}

    def put(self, group, row, measured):
        entry = {"group": group, "name": row.name, "call": str(row.problem), "series": row.series, **measured}
        entry["figures"] = figures_of(entry)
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
        return self._facts | {"date": today, "means": means_of(rows, self._suite.MEANS), "rows": rows}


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
