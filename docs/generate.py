"""Rewrite the parts of the docs that come from the code and from the recorded benchmark run."""

import inspect
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch

from benchmarks.results import RECORDED, load
from sdpa_dispatch import explain
from sdpa_dispatch.core.spec import FEATURES
from sdpa_dispatch.selection.names import BACKENDS

ROOT = Path(__file__).parent.parent
HEADLINE = {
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


def features() -> str:
    rows = (
        [f"`{feature}`", *("yes" if feature in backend.features else "" for backend in BACKENDS.values())]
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
    figures = {row["name"]: row["figures"] for row in load(RECORDED)["rows"] if row["group"] == "core"}
    rows = (
        [label, *(f"{figures[name][peer + ' / ours']:.2f}" for peer in ("torch", "best of torch"))]
        for name, label in HEADLINE.items()
    )
    return table(["Call", "Against the same call in torch", "Against torch's best"], rows)


PAGES = {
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
