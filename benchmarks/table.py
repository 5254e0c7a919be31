"""A recorded run as Markdown tables."""

import argparse
import re
from itertools import groupby
from pathlib import Path

from . import machine
from .figures import failures_of
from .results import RECORDED, load

_COLUMNS = (
    "row",
    "call",
    "ours",
    "torch",
    "ratio",
    "best of torch",
    "TFLOP/s",
    "MiB, ours / torch",
    "target",
    "notes",
)
_NOTES = ("GB/s", "share of copy", "contiguous / ours", "unquantised / ours", "quantisation error")
_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def header(columns=_COLUMNS):
    return _joined(columns) + "\n" + "|---" * len(columns) + "|"


def line(row):
    return _joined(_cells(row))


def listed(group, row):
    targets = "; ".join(f"{target.figure} {_bound(target._asdict())}" for target in row.targets)
    return f"{group}/{row.name}: {row.problem}" + (f"  [{targets}]" if targets else "")


def summary(document):
    lines = ["| group | rows | geometric mean | against the best of torch | target |", "|---" * 5 + "|"]
    for name, mean in document["means"].items():
        ratio, target = mean["torch / ours"], mean["target"]
        verdict = "" if target is None else f"≥ {target:g}: {'met' if ratio >= target else 'MISSED'}"
        lines.append(
            f"| {name} | {mean['rows']} | {ratio:.2f} | {mean['best of torch / ours']:.2f} | {verdict} |"
        )
    rows = document["rows"]
    verdicts = [target["is_met"] for row in rows for target in row["targets"]]
    failed, skipped = sum(bool(failures_of(row)) for row in rows), sum("skipped" in row for row in rows)
    totals = (
        f"{len(rows)} rows, {failed} failed, {skipped} not run. Targets: {verdicts.count(True)} met, "
        f"{verdicts.count(False)} missed, {verdicts.count(None)} not measured."
    )
    return "\n".join([*lines, "", totals])


def setup(document):
    hardware = document["hardware"]
    versions = ", ".join(f"{name} {version}" for name, version in document["versions"].items() if version)
    return f"{machine.label(hardware)}, {hardware['vector_instructions']}; {versions}; {document['date']}."


def misses(document):
    lines = [
        _joined((f"{row['group']}/{row['name']}", x["figure"], f"{x['value']:.3f}", _bound(x)))
        for row in document["rows"]
        for x in row["targets"]
        if x["is_met"] is False
    ]
    return "\n".join([header(("missed", "figure", "measured", "target")), *lines]) if lines else ""


def groups(document):
    """A table for each, without the columns that are empty in it."""
    tables = []
    for group, rows in groupby(document["rows"], key=lambda row: row["group"]):
        columns = [column for column in zip(_COLUMNS, *map(_cells, rows), strict=True) if any(column[1:])]
        names, *lines = zip(*columns, strict=True)
        tables.append("\n".join([f"### {group}\n", header(names), *map(_joined, lines)]))
    return "\n\n".join(tables)


def highlights(document):
    """The groups that a reader decides on, with their times and ratios."""
    rows = [row for row in document["rows"] if row["group"] in ("core", "programmed", "models")]
    lines = (_joined((f"{row['group']}/{row['name']}", *_cells(row)[1:6], _cells(row)[7])) for row in rows)
    return "\n".join([header((*_COLUMNS[:6], _COLUMNS[7])), *lines])


def filled(page, document):
    """The page, with each part between `<!-- generated: NAME -->` and `<!-- end -->` written again."""
    parts = {part.__name__: part for part in (setup, summary, misses, highlights, groups)}
    return _GENERATED.sub(lambda found: f"{found[1]}\n{parts[found[2]](document)}\n\n{found[3]}", page)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.table", description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=RECORDED, help="by default the docs' run")
    parser.add_argument(
        "--into", type=Path, help="a page whose generated parts to write, instead of printing"
    )
    options = parser.parse_args(argv)
    document = load(options.results)
    if options.into:
        options.into.write_text(filled(options.into.read_text("utf-8"), document), "utf-8")
    else:
        print("\n\n".join(filter(None, (part(document) for part in (setup, groups, summary, misses)))))


def _cells(row):
    contenders, figures = row.get("contenders", {}), row["figures"]
    ours, torchs = (contenders.get(name, {}) for name in ("ours", "torch"))
    rivals = {
        name: x["seconds"] for name, x in contenders.items() if name.startswith("torch") and "seconds" in x
    }
    best = ""
    if "best of torch / ours" in figures:
        best = f"{figures['best of torch / ours']:.2f} {min(rivals, key=rivals.get).partition(':')[2] or 'default'}"
    notes = [f"{name} {figures[name]:.3g}" for name in _NOTES if name in figures]
    notes += [f"rank {rank}: {_time(x)}, {_mebibytes(x)} MiB" for rank, x in enumerate(row.get("ranks", ()))]
    notes += [f"FAILED {name}: {why}" for name, why in failures_of(row).items()]
    notes += [row["skipped"]] if "skipped" in row else []
    return (
        row["name"],
        row["call"],
        _time(ours),
        _time(torchs),
        format(figures["torch / ours"], ".2f") if "torch / ours" in figures else "",
        best,
        format(figures["TFLOP/s"], ".3g") if "TFLOP/s" in figures else "",
        " / ".join(_mebibytes(x) for x in (ours, torchs) if "peak_bytes" in x),
        "; ".join(map(_target, row["targets"])),
        "; ".join(notes),
    )


def _joined(cells):
    return "| " + " | ".join(cells) + " |"


def _time(entry):
    if "seconds" not in entry:
        return ""
    seconds = entry["seconds"]
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit} ±{entry['spread'] / 2:.0%}"


def _mebibytes(entry):
    size = entry["peak_bytes"] / 2**20
    return f"{size:.0f}" if size >= 10 else f"{size:.1f}"


def _bound(target):
    return f"≥ {target['least']:.3g}" if target["most"] is None else f"≤ {target['most']:.3g}"


def _target(target):
    bound = _bound(target)
    verdict = {True: "met", False: "MISSED", None: "not measured"}[target["is_met"]]
    if target["figure"] == "torch / ours":
        return f"{bound}: {verdict}"
    value = "" if target["value"] is None else f" {target['value']:.3g}"
    return f"{target['figure']}{value} {bound}: {verdict}"


if __name__ == "__main__":
    main()
