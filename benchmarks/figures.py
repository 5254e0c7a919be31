"""What follows from a row's measurements: ratios, rates and whether its targets are met."""

import statistics


def figures_of(row):
    """Those that the row has the measurements for."""
    times, ours = _times(row), row.get("contenders", {}).get("ours", {})
    if "ours" not in times:
        return {}
    rivals = [seconds for name, seconds in times.items() if name.startswith("torch")]
    formulas = {
        "torch / ours": lambda: times["torch"] / times["ours"],
        "best of torch / ours": lambda: min(times["torch"], *rivals) / times["ours"],
        "TFLOP/s": lambda: row["flops"] / times["ours"] / 1e12,
        "peak MiB": lambda: ours["peak_bytes"] / 2**20,
        "GB/s": lambda: row["cache_bytes"] / times["ours"] / 1e9,
        "share of copy": lambda: times["copy"] / times["ours"],
        "contiguous / ours": lambda: times["contiguous"] / times["ours"],
        "unquantised / ours": lambda: times["unquantised"] / times["ours"],
        "peak / cache": lambda: ours["peak_bytes"] / row["dequantised_bytes"],
        "quantisation error": lambda: row["quantisation_error"],
    }
    if row["group"] == "small":
        # native runs torch's own kernel, so the difference is all ours.
        formulas["dispatch / torch call"] = lambda: times["ours:native"] / times["torch"] - 1
    found = {}
    for name, formula in formulas.items():
        try:
            found[name] = formula()
        except KeyError:
            continue
    return found


def judged(target, row):
    """`value` and `is_met` are None where the row lacks the measurement."""
    value, times = row["figures"].get(target.figure), _times(row)
    slower, _, quicker = target.figure.partition(" / ")
    if slower in times and quicker in times:
        value = times[slower] / times[quicker]
    is_met = None if value is None else value >= target.least if target.most is None else value <= target.most
    return target._asdict() | {"value": value, "is_met": is_met}


def failures_of(row):
    entries = {"row": row, **row.get("contenders", {})}
    return {name: entry["failure"] for name, entry in entries.items() if "failure" in entry}


def means_of(rows, targets):
    """The geometric means of each group and of all rows, over the rows that have a time for torch."""
    groups = {}
    for row in rows:
        if "torch / ours" in row["figures"]:
            groups.setdefault(row["group"], []).append(row["figures"])
    # That group times a backend which no call reaches by default.
    if by_default := [figures for name, group in groups.items() if name != "hopper" for figures in group]:
        groups["all"] = by_default
    return {
        name: {"rows": len(group), "target": targets.get(name)}
        | {
            x: statistics.geometric_mean(each[x] for each in group)
            for x in ("torch / ours", "best of torch / ours")
        }
        for name, group in groups.items()
    }


def _times(row):
    return {name: entry["seconds"] for name, entry in row.get("contenders", {}).items() if "seconds" in entry}
