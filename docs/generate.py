"""Rewrite the parts of the docs that come from the code and from the recorded benchmark run."""

import enum
import inspect
import json
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import sdpa_dispatch
from benchmarks import perplexity, table
from benchmarks.figures import AGAINST_PEERS
from benchmarks.results import RECORDED, load
from sdpa_dispatch import explain, flash_attn
from sdpa_dispatch.core.backend import Backend
from sdpa_dispatch.core.spec import FEATURES
from sdpa_dispatch.selection.names import BACKENDS

ROOT = Path(__file__).parent.parent


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _rules(backend: Backend) -> list[tuple[str, str]]:
    """The name of each check, with the first line of its docstring."""
    every = [*backend.checks, *([backend.probe] if backend.probe else [])]
    return [(check.__name__, inspect.cleandoc(check.__doc__).splitlines()[0]) for check in every]


def _shared_rules() -> dict[tuple[str, str], list[str]]:
    """The rules that several backends have, with those backends."""
    owners: dict[tuple[str, str], list[str]] = {}
    for name, backend in BACKENDS.items():
        for rule in _rules(backend):
            owners.setdefault(rule, []).append(name)
    return {rule: names for rule, names in owners.items() if len(names) > 1}


def _features(backend: Backend) -> str:
    """Names the features that it has or those that it lacks, whichever are fewer."""
    absent = [feature for feature in FEATURES if feature not in backend.features]
    through_lse = ["row_sinks"] if "return_lse" in backend.features else []
    lowered = [feature for feature in absent if feature in (*backend.lowered, *through_lse)]
    lacking = [feature for feature in absent if feature not in lowered]
    if len(backend.features) < len(lacking):
        text = f"Features: {_quoted(backend.features) or 'none'}."
    else:
        text = f"Features: all but {_quoted(lacking)}." if lacking else "Features: all."
    return f"{text} Lowered: {_quoted(lowered)}." if lowered else text


def backends() -> str:
    shared, sections = _shared_rules(), []
    for name, backend in BACKENDS.items():
        own = "\n".join(
            f"- `{check}`: {rule}" for check, rule in _rules(backend) if (check, rule) not in shared
        )
        sections.append(f"## {name}\n\n{backend.summary} {_features(backend)}\n\n{own}".rstrip())
    return "\n\n".join(sections)


def shared_checks() -> str:
    checked = [name for name, backend in BACKENDS.items() if backend.checks]
    lines = []
    for (check, rule), names in sorted(_shared_rules().items(), key=lambda item: -len(item[1])):
        others = [name for name in checked if name not in names]
        who = "all" if not others else f"all but {', '.join(others)}" if len(others) < 3 else ", ".join(names)
        lines.append(f"- `{check}` ({who}): {rule}")
    return "\n".join(lines)


def h100_example() -> str:
    query = torch.empty(2, 32, 4096, 128, dtype=torch.bfloat16, device="meta")
    decision = explain(query, query, query, is_causal=True, window_size=(511, 0), device="h100")
    return f"```text\n{decision}\n```"


def headline() -> str:
    models, pretrained, peers = (
        load(RECORDED)["means"][group] for group in ("models", "pretrained", "peers")
    )
    return (
        f"- **{models['torch / ours']:.2f}** over the {models['rows']} whole-model rows of `models`. "
        "Most of that comes from long, windowed or packed inputs.\n"
        f"- **{pretrained['torch / ours']:.2f}** over the {pretrained['rows']} rows of `pretrained`: "
        "SmolLM2, Whisper and DINOv2.\n"
        f"- **{peers[AGAINST_PEERS]:.2f}** over the {peers['rows']} inference calls of `peers`, "
        "against the fastest of torch, OpenVINO, ONNX Runtime and ggml."
    )


def _cached_step(name: str) -> list[str]:
    """The time of a `kv_cache` row, its ratio to the default cache, and the share of that cache's bytes."""
    for row in load(RECORDED)["rows"]:
        if (row["group"], row["name"]) == ("kv_cache", name) and "torch / ours" in row["figures"]:
            return [
                f"{row['contenders']['ours']['seconds'] * 1e3:.0f} ms",
                f"{row['figures']['torch / ours']:.2f}",
                f"{row['held_bytes'] / 2**20:.0f} of {row['default_held_bytes'] / 2**20:.0f}",
            ]
    return ["not measured"] * 3


def cache_kinds() -> str:
    run = json.loads(perplexity.RECORDED.read_text("utf-8"))
    columns = ("`key`, `value`", "perplexity", "same top token", "step", "ratio", "MiB held")
    lines = [table.header(columns)]
    for name, found in run["caches"].items():
        kinds = perplexity.CACHES[name]
        label = _quoted(str(kinds.get(each)) for each in ("key", "value"))
        label += f", groups of {kinds['group_size']}" if "group_size" in kinds else ""
        quality = f"{found['perplexity']:.2f}", f"{found['agreement']:.1%}"
        lines.append(f"| {' | '.join([label, *quality, *_cached_step(f'{name}, 8192')])} |")
    lines += ["", table.header(("at 256 tokens", "step", "ratio"))]
    lines += [
        f"| {' | '.join([name, *_cached_step(f'{name}, 256')[:2]])} |" for name in ("unquantised", "int8")
    ]
    return "\n".join(lines) + (
        f"\n\nQuality is that of {run['model']} in float32, on {run['passages']} passages of {run['tokens']:,} tokens "
        f"from {run['text']}."
    )


def _entry(name: str, thing: Any, depth: int) -> str:
    """A heading, the call's form without annotations, and the docstring."""
    text = f"{'#' * depth} {name}\n\n"
    if isinstance(thing, enum.EnumMeta):
        text += ", ".join(f"`{member.name}`" for member in thing) + "\n\n"
    elif not (inspect.isclass(thing) and issubclass(thing, (Exception, sdpa_dispatch.Decision))):
        signature = inspect.signature(thing)
        bare = [
            each.replace(annotation=each.empty)
            for each in signature.parameters.values()
            if each.name != "self"
        ]
        form = f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
        text += f"```text\n{textwrap.fill(form, 100, subsequent_indent='    ')}\n```\n\n"
    summary, _, arguments = inspect.cleandoc(thing.__doc__ or "").partition("\nArgs:\n")
    text += summary.strip() + re.sub(r"(?m)^    (\w[\w, ]*):", r"- `\1`:", f"\n\n{arguments}").rstrip()
    methods = {
        key: each for key, each in vars(thing).items() if inspect.isclass(thing) and inspect.isfunction(each)
    }
    documented = (
        _entry(f"{name}.{key}", each, depth + 1)
        for key, each in methods.items()
        if key[0] != "_" and each.__doc__
    )
    return "\n\n".join([text.rstrip(), *documented])


def api() -> str:
    modules = {
        each: each.__all__
        for each in (sdpa_dispatch, flash_attn, sdpa_dispatch.nn, sdpa_dispatch.distributed)
    }
    sections = []
    for module, names in modules.items():
        things = {
            name: getattr(module, name) for name in names if not inspect.ismodule(getattr(module, name))
        }
        sections += [f"## {module.__name__}", *(_entry(name, thing, 3) for name, thing in things.items())]
    return "\n\n".join(sections)


PAGES = {
    "docs/api.md": {"api": api},
    "docs/backends.md": {"backends": backends, "shared_checks": shared_checks},
    "docs/generation.md": {"cache_kinds": cache_kinds},
    "README.md": {"h100": h100_example, "headline": headline},
}


def rewritten(page: str) -> str:
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda part: f"{part[1]}\n{PAGES[page][part[2]]()}\n\n{part[3]}",
        (ROOT / page).read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for page in PAGES:
        (ROOT / page).write_text(rewritten(page), encoding="utf-8")
