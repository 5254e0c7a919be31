"""Draws a recorded run: speed against torch, and time and memory against length."""

import argparse
import math
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from . import machine
from .results import DOCS, RECORDED, load

_OURS, _TORCH, _LOSS = "#1f6fb2", "#777777", "#d9730d"
_INCHES_PER_ROW = 0.175
_HEADLINE = {
    "core": {
        "window mask": "Sliding-window mask",
        "document mask, train": "Training with a document mask",
        "dropout, causal, train": "Training with dropout",
        "GQA decode": "Decode with grouped heads",
        "dense": "Plain dense call",
        "tiny": "Tiny call",
    },
    "models": {
        "Mistral long prefill": "Small Mistral, 4,096 tokens with a window",
        "Llama packed training": "Small Llama, training on packed documents",
        "Llama generation": "Small Llama, generation with a short cache",
    },
}


def headline(document):
    """The README's few rows, from the largest gains to a loss."""
    found = {(row["group"], row["name"]): row for row in document["rows"] if "torch / ours" in row["figures"]}
    rows = [
        found[group, name] | {"name": label}
        for group, labels in _HEADLINE.items()
        for name, label in labels.items()
        if (group, name) in found
    ]
    if not rows:
        return None
    figure = Figure((7, 0.9 + len(rows) * _INCHES_PER_ROW), layout="constrained")
    axes = figure.subplots()
    _bars(axes, rows, _limits(rows))
    axes.invert_yaxis()
    figure.suptitle(f"Torch's default time over ours. {_setup(document)}", size="medium")
    return figure


def speed(document):
    """One bar for each row that torch also ran, from 1 to its ratio."""
    rows = [row for row in document["rows"] if "torch / ours" in row["figures"] and not row["series"]]
    if not rows:
        return None
    lines = []
    for group, own in groupby(rows, key=lambda row: row["group"]):
        lines += [group, *own]
    # Two columns, cut at the heading that is nearest to the middle.
    headings = [index for index, line in enumerate(lines) if isinstance(line, str)]
    middle = min(headings, key=lambda index: abs(index - len(lines) / 2))
    columns = [column for column in (lines[:middle], lines[middle:]) if column]
    height = max(map(len, columns))
    figure = Figure((5.5 * len(columns), 1.4 + height * _INCHES_PER_ROW), layout="constrained")
    for axes, column in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True):
        _bars(axes, column, _limits(rows))
        axes.set_ylim(height - 0.3, -0.7)
    figure.suptitle(f"Speed against torch's default. {_setup(document)}")
    figure.supxlabel("torch's time over ours. A whisker is the two spreads, combined.", size="small")
    return figure


def scaling(document):
    """Time above and peak memory below, with a column for each series."""
    rows = [row for row in document["rows"] if row["series"] and row["figures"]]
    series = {name: list(own) for name, own in groupby(rows, key=lambda row: row["series"])}
    if not series:
        return None
    figure = Figure((max(4.6 * len(series), 8), 6.2), layout="constrained")
    grid = figure.subplots(2, len(series), sharex="col", squeeze=False)
    for (above, below), (name, own) in zip(grid.T, series.items(), strict=True):
        _curves(above, own, "seconds", 1e-3, "ms")
        _curves(below, own, "peak_bytes", 2**20, "added peak memory, MiB")
        above.set_title(name)
        above.legend(frameon=False)
        below.set_xlabel("tokens")
    figure.suptitle(f"Time and memory against length. {_setup(document)}")
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=RECORDED, help="by default the docs' run")
    parser.add_argument("--output", type=Path, default=DOCS, help="a folder; by default docs/")
    options = parser.parse_args(argv)
    document = load(options.results)
    options.output.mkdir(parents=True, exist_ok=True)
    for draw in (headline, speed, scaling):
        path = options.output / f"{draw.__name__}.png"
        if figure := draw(document):
            figure.savefig(path, dpi=110)
        print(f"Wrote {path}" if figure else f"No timed row belongs in {path.name}")


def _limits(rows):
    ratios = [row["figures"]["torch / ours"] for row in rows]
    return min(*ratios, 1) / 1.8, max(*ratios, 1) * 1.8


def _bars(axes, lines, limits):
    for place, row in enumerate(lines):
        if isinstance(row, str):
            continue
        ratio = row["figures"]["torch / ours"]
        reach = 1 + math.hypot(*(row["contenders"][name].get("spread", 0) / 2 for name in ("ours", "torch")))
        axes.barh(place, ratio - 1, 0.72, left=1, color=_OURS if ratio >= 1 else _LOSS)
        axes.plot([ratio / reach, ratio * reach], [place, place], color="black", linewidth=0.7)
        axes.text(max(ratio * reach, 1) * 1.05, place, f"{ratio:.2f}", va="center", size=8)
    axes.set_yticks(range(len(lines)), [x if isinstance(x, str) else x["name"] for x in lines], size=8)
    for label, line in zip(axes.get_yticklabels(), lines, strict=True):
        label.set_fontweight("bold" if isinstance(line, str) else "normal")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    powers = range(math.ceil(math.log2(limits[0])), math.floor(math.log2(limits[1])) + 1)
    _logarithmic_x(axes, [2.0**power for power in powers], "{:.3g}")
    axes.set_xlim(limits)
    axes.grid(axis="x", alpha=0.25)
    axes.set_axisbelow(True)


def _curves(axes, rows, measure, unit, label):
    for name, colour, marker in (("torch", _TORCH, "s"), ("ours", _OURS, "o")):
        own = [row for row in rows if measure in row["contenders"].get(name, {})]
        values = [row["contenders"][name][measure] / unit for row in own]
        axes.plot([row["keys"] for row in own], values, color=colour, marker=marker, label=name)
    axes.set(yscale="log", ylabel=label)
    axes.yaxis.set_major_formatter("{x:,g}")
    _logarithmic_x(axes, sorted({row["keys"] for row in rows}), "{:,}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _logarithmic_x(axes, ticks, form):
    axes.set_xscale("log")
    axes.set_xticks(ticks, map(form.format, ticks))
    axes.xaxis.set_minor_locator(NullLocator())


def _setup(document):
    setup = f"{machine.label(document['hardware'])}, torch {document['versions']['torch'].partition('+')[0]}"
    return setup + " (a rehearsal)" * document["is_rehearsal"]


if __name__ == "__main__":
    main()
