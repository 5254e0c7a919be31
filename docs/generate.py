"""Rewrite the parts of the docs that come from the code and from the recorded benchmark run."""

import enum
import inspect
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import sdpa_dispatch
from benchmarks.results import RECORDED, load
from sdpa_dispatch import explain, flash_attn
from sdpa_dispatch.core.backend import Backend
from sdpa_dispatch.core.spec import FEATURES
from sdpa_dispatch.selection.names import BACKENDS

ROOT = Path(__file__).parent.parent
HEADLINE_MEANS = {"pretrained": "**Pretrained models**", "models": "**Whole models**"}
HEADLINE = {
    "Llama generation": "Whole model, generation with a short cache",
    "Mistral long prefill": "Whole model, 4,096 tokens with a window",
    "Llama packed training": "Whole model, training on packed documents",
    "window mask": "Sliding-window mask",
    "document mask, train": "Training with a document mask",
    "float16, train": "Training in float16",
    "dropout, causal, train": "Training with dropout",
    "GQA decode": "Decode with grouped heads",
    "dense": "Plain dense call",
    "tiny": "Tiny call",
}


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def backends() -> str:
    rows = (
        [f"`{name}`", backend.summary, ", ".join(str(d).removeprefix("torch.") for d in backend.dtypes)]
        for name, backend in BACKENDS.items()
    )
    return table(["Backend", "What it is", "Dtypes"], rows)


def _support(backend: Backend, feature: str) -> str:
    is_lowered = feature in backend.lowered or (feature == "row_sinks" and "return_lse" in backend.features)
    return "yes" if feature in backend.features else "lowered" if is_lowered else ""


def features() -> str:
    rows = (
        [f"`{feature}`", *(_support(backend, feature) for backend in BACKENDS.values())]
        for feature in FEATURES
    )
    return table(["Feature", *BACKENDS], rows)


def checks() -> str:
    sections = []
    for name, backend in BACKENDS.items():
        every = [*backend.checks, *([backend.probe] if backend.probe else [])]
        rows = [[f"`{check.__name__}`", inspect.cleandoc(check.__doc__).splitlines()[0]] for check in every]
        if rows:
            sections.append(f"### {name}\n\n{table(['Check', 'Rule'], rows)}")
    return "\n\n".join(sections)


def debug_example() -> str:
    """From a fresh process, since TRITON_INTERPRET changes the answer."""
    program = (
        "import torch, sdpa_dispatch as sd; sd.scaled_dot_product_attention(*torch.randn(3, 2, 8, 1024, 64))"
    )
    environment = os.environ | {"SDPA_DEBUG": "1", "TRITON_INTERPRET": "0"}
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "model.py")
        script.write_text(program)
        result = subprocess.run(
            [sys.executable, script], env=environment, capture_output=True, text=True, check=True
        )
    return f"```text\n{result.stderr[result.stderr.index('sdpa:') :]}```"


def h100_example() -> str:
    query = torch.empty(2, 32, 4096, 128, dtype=torch.bfloat16, device="meta")
    decision = explain(query, query, query, is_causal=True, window_size=(511, 0), device="h100")
    return f"```text\n{decision}\n```"


def headline() -> str:
    document = load(RECORDED)
    figures = {row["name"]: row["figures"] for row in document["rows"] if row["group"] in ("core", "models")}
    lines = {
        f"{label}, geometric mean of the {mean['rows']} rows of `{group}`": mean
        for group, label in HEADLINE_MEANS.items()
        if (mean := document["means"].get(group))
    }
    lines |= {label: figures[name] for name, label in HEADLINE.items()}
    rows = (
        [label, *(f"{own[peer + ' / ours']:.2f}" for peer in ("torch", "best of torch"))]
        for label, own in lines.items()
    )
    return table(["Call", "Against the same call in torch", "Against torch's best"], rows)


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
    "docs/backends.md": {"backends": backends, "features": features, "checks": checks},
    "README.md": {"debug": debug_example, "h100": h100_example, "headline": headline},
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
