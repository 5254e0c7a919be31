"""A recorded run as Markdown tables."""

import argparse
import re
from itertools import groupby
from pathlib import Path

from . import machine
from .figures import AGAINST_PEERS, OF_BANDWIDTH, OF_RATE, YARDSTICKS, entries_of, failures_of, fastest_peer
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
_NOTES = (
    OF_RATE,
    "GB/s",
    OF_BANDWIDTH,
    "share of copy",
    *(f"{name} / ours" for name in YARDSTICKS),
    "quantisation error",
)
_MEANS = {
    "core": "calls above",
    "models": "rows of `models`",
    "pretrained": "rows of `pretrained`",
}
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
        ratios = (f"{mean[figure]:.2f}" for figure in ("torch / ours", "best of torch / ours"))
        lines.append(_joined((name, str(mean["rows"]), *ratios, _target_of_mean(mean))))
    rows = document["rows"]
    verdicts = [target["is_met"] for row in rows for target in row["targets"]]
    failed, skipped = sum(bool(failures_of(row)) for row in rows), sum("skipped" in row for row in rows)
    totals = (
        f"{len(rows)} rows, {failed} failed, {skipped} not run. Targets: {verdicts.count(True)} met, "
        f"{verdicts.count(False)} missed, {verdicts.count(None)} not measured."
    )
    return "\n\n".join(filter(None, ("\n".join(lines), _held_rows(document), totals)))


def setup(document):
    hardware = document["hardware"]
    versions = ", ".join(f"{name} {version}" for name, version in document["versions"].items() if version)
    return f"{machine.label(hardware)}, {hardware['vector_instructions']}; {versions}; {document['date']}."


def limits(document):
    if not (found := document.get("limits")):
        return ""
    return (
        f"The machine's limits in this run: {found['multiply_add_rate'] / 1e9:.0f} GFLOP/s in float32 "
        f"multiply-adds, and {found['read_bandwidth'] / 1e9:.1f} GB/s in reads from memory."
    )


def misses(document):
    lines = [
        _joined((_place(row), x["figure"], f"{x['value']:.3f}", _bound(x)))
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
    """The rows of `core`, with the columns that a reader decides on."""
    columns = ("row", "call", "ours", "ratio", "best of torch", "MiB, ours / torch")
    rows = (
        dict(zip(_COLUMNS, _cells(row), strict=True)) for row in document["rows"] if row["group"] == "core"
    )
    return "\n".join([header(columns), *(_joined(row[name] for name in columns) for row in rows)])


def functions(document):
    """The rows of `functions`, where FlexAttention stands as torch, and the cost of a learned bias."""
    columns, rows = ("row", "call", "ours", "torch", "ratio"), {_place(row): row for row in document["rows"]}
    cells = (
        dict(zip(_COLUMNS, _cells(row), strict=True)) for row in rows.values() if row["group"] == "functions"
    )
    learned, first = rows["programmed/relative bias, train, 2048"], rows["first step/new function"]
    summary = (
        f"Their geometric mean is {document['means']['functions']['torch / ours']:.2f}. Training with a learned "
        f"relative bias at {learned['call']} takes {1 / learned['figures']['plain / ours']:.2f} times the plain call. "
        f"With no kernel on disk, a new function's first training step takes {first['figures']['seconds']:.1f} s."
    )
    head = header([name.replace("torch", "compiled FlexAttention") for name in columns])
    return "\n".join([head, *(_joined(row[name] for name in columns) for row in cells), "", summary])


def means(document):
    lines = [
        f"- The {mean['rows']} {label}: {mean['torch / ours']:.2f}, "
        f"or {mean['best of torch / ours']:.2f} against the best of torch."
        for group, label in _MEANS.items()
        if (mean := document["means"].get(group))
    ]
    if AGAINST_PEERS in (mean := document["means"].get("peers", {})):
        attendance = _attendance([row for row in document["rows"] if "peers" in row])
        lines.append(
            f"- The {mean['rows']} inference calls of `peers`: {mean[AGAINST_PEERS]:.2f} "
            f"against each one's fastest peer. {attendance}"
        )
    return "\n".join(lines)


def losses(document):
    """Every row on which torch's default is faster."""
    found = [
        f"`{_place(row)}` {ratio:.3f}"
        for row in document["rows"]
        if (ratio := row["figures"].get("torch / ours", 1)) < 1
    ]
    return (
        f"Torch is faster on {len(found)} of the {len(document['rows'])} rows: {'; '.join(found) or 'none'}."
    )


def peers(document):
    """Each peer's best time, or why it has none."""
    rows = [row for row in document["rows"] if "peers" in row]
    if not rows:
        return ""
    names, lines = rows[0]["peers"], []
    for row in rows:
        times = (_time(row["contenders"]["ours"]), *(_peer_cell(name, row) for name in names))
        ratio = format(row["figures"][AGAINST_PEERS], ".2f") if AGAINST_PEERS in row["figures"] else ""
        lines.append(_joined((row["name"], row["call"], *times, fastest_peer(row) or "", ratio)))
    columns = ("row", "call", "ours", *names, "fastest peer", AGAINST_PEERS)
    return "\n".join([header(columns), *lines, "", _attendance(rows)])


def filled(page, document):
    """The page, with each part between `<!-- generated: NAME -->` and `<!-- end -->` written again."""
    every = (setup, highlights, functions, means, losses, misses)
    parts = {part.__name__: part for part in every}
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
        parts = (setup, limits, groups, peers, summary, misses)
        print("\n\n".join(filter(None, (part(document) for part in parts))))


def _peer_cell(peer, row):
    entries = entries_of(peer, row).values()
    if timed := [entry for entry in entries if "seconds" in entry]:
        return _time(min(timed, key=lambda entry: entry["seconds"]))
    words = {"error": "right", "wrong": "wrong", "missing": "not installed"}
    return next((word for key, word in words.items() if any(key in entry for entry in entries)), "declined")


def _attendance(rows):
    names = rows[0]["peers"]
    ran = [
        name for name in names if any("error" in x for row in rows for x in entries_of(name, row).values())
    ]
    absent = ", ".join(name for name in names if name not in ran)
    return f"Peers that ran: {', '.join(ran) or 'none'}." + f" Did not run: {absent}." * bool(absent)


def _held_rows(document):
    """Which rows the means hold, in a file that says so."""
    if not (held := document["means"].get("all", {}).get("holds")):
        return ""
    text = "A mean holds all the rows of its group, and `all` those of every group"
    groups_held = {place for mean in document["means"].values() for place in mean["holds"]}
    if untimed := [_place(row) for row in document["rows"] if _place(row) not in groups_held]:
        text += f", except these, which lack a time for one side: {'; '.join(untimed)}"
    apart = sorted({place.partition("/")[0] for place in groups_held - set(held)})
    text += "." + "".join(f" `all` also leaves out `{group}`." for group in apart)
    among_peers = [row for row in document["rows"] if "peers" in row]
    return f"{text} {_attendance(among_peers)}" if among_peers else text


def _target_of_mean(mean):
    if mean["target"] is None:
        return ""
    figure = mean.get("target_figure", "torch / ours")
    value = mean[figure]
    return _target(
        {
            "figure": figure,
            "least": mean["target"],
            "most": None,
            "value": value,
            "is_met": value >= mean["target"],
        }
    )


def _place(row):
    return f"{row['group']}/{row['name']}"


def _cells(row):
    contenders, figures = row.get("contenders", {}), row["figures"]
    ours, torchs = (contenders.get(name, {}) for name in ("ours", "torch"))
    rivals = {
        name: x["seconds"] for name, x in contenders.items() if name.startswith("torch") and "seconds" in x
    }
    best = ""
    if "best of torch / ours" in figures:
        form = min(rivals, key=rivals.get).removeprefix("torch")[1:]
        best = f"{figures['best of torch / ours']:.2f} {form or 'default'}"
    notes = [f"fastest peer: {fastest_peer(row)}"] if AGAINST_PEERS in figures else []
    notes += [f"{name} {figures[name]:.3g}" for name in _NOTES if name in figures]
    notes += [f"rank {rank}: {_time(x)}, {_mebibytes(x)} MiB" for rank, x in enumerate(row.get("ranks", ()))]
    notes += [f"FAILED {name}: {why}" for name, why in failures_of(row).items()]
    notes += [f"{name} is wrong: {x['wrong']}" for name, x in contenders.items() if "wrong" in x]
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
    spread = f"±{entry['spread'] / 2:.0%}" if "spread" in entry else "(one turn)"
    return f"{seconds * scale:.3g} {unit} {spread}"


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
