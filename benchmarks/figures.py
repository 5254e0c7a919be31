"""What follows from a row's measurements: ratios, rates and whether its targets are met."""

import statistics

AGAINST_PEERS = "fastest peer / ours"
OF_RATE, OF_BANDWIDTH = "share of multiply-add rate", "share of bandwidth"
YARDSTICKS = (
    "contiguous",
    "unquantised",
    "default scale",
    "as a batch",
    "one thread",
    "plain",
)  # other calls of ours
_AVERAGED = ("torch / ours", "best of torch / ours", AGAINST_PEERS)


def figures_of(row, limits):
    """Those that the row has the measurements for. `limits` are the machine's, and may be empty."""
    times, ours = _times(row), row.get("contenders", {}).get("ours", {})
    if "ours" not in times:
        return {}
    rivals = [seconds for name, seconds in times.items() if name.startswith("torch")]
    formulas = {
        "torch / ours": lambda: times["torch"] / times["ours"],
        "best of torch / ours": lambda: min(times["torch"], *rivals) / times["ours"],
        AGAINST_PEERS: lambda: times[fastest_peer(row)] / times["ours"],
        "TFLOP/s": lambda: row["flops"] / times["ours"] / 1e12,
        "peak MiB": lambda: ours["peak_bytes"] / 2**20,
        "scratch MiB": lambda: (ours["peak_bytes"] - row["output_bytes"]) / 2**20,
        "GB/s": lambda: row["cache_bytes"] / times["ours"] / 1e9,
        "share of copy": lambda: times["copy"] / times["ours"],
        **{f"{name} / ours": lambda name=name: times[name] / times["ours"] for name in YARDSTICKS},
        "peak / cache": lambda: ours["peak_bytes"] / row["dequantised_bytes"],
        "cache / default cache": lambda: row["held_bytes"] / row["default_held_bytes"],
        "quantisation error": lambda: row["quantisation_error"],
    }
    if "cache_bytes" in row:
        formulas[OF_BANDWIDTH] = lambda: row["cache_bytes"] / times["ours"] / limits["read_bandwidth"]
    else:
        formulas[OF_RATE] = lambda: row["flops"] / times["ours"] / limits["multiply_add_rate"]
    if row["group"] == "first step":
        formulas["seconds"] = lambda: times["ours"]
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


def entries_of(peer, row):
    """Its contenders, by name."""
    return {name: entry for name, entry in row["contenders"].items() if name.split()[0] == peer}


def fastest_peer(row):
    """The name of that contender, or None if no peer was timed."""
    times = {name: x for name, x in _times(row).items() if name.split()[0] in row.get("peers", ())}
    return min(times, key=times.get, default=None)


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
            groups.setdefault(row["group"], []).append(row)
    # That group times a backend which no call reaches by default.
    if by_default := [row for name, group in groups.items() if name != "hopper" for row in group]:
        groups["all"] = by_default
    return {name: _mean(group, targets.get(name)) for name, group in groups.items()}


def _mean(rows, target):
    found = {"rows": len(rows), "holds": [f"{row['group']}/{row['name']}" for row in rows]}
    found |= {"target": target.least, "target_figure": target.figure} if target else {"target": None}
    return found | {
        name: statistics.geometric_mean(row["figures"][name] for row in rows)
        for name in _AVERAGED
        if all(name in row["figures"] for row in rows)
    }


def _times(row):
    return {name: entry["seconds"] for name, entry in row.get("contenders", {}).items() if "seconds" in entry}
