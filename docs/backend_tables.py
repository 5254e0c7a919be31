"""Rewrite the parts of the docs that come from the backends' declarations."""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from sdpa_dispatch import explain
from sdpa_dispatch.backends import BACKENDS
from sdpa_dispatch.selection.spec import FEATURES

ROOT = Path(__file__).parent.parent


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def backends() -> str:
    rows = (
        [f"`{name.value}`", backend.summary, ", ".join(str(d).removeprefix("torch.") for d in backend.dtypes)]
        for name, backend in BACKENDS.items()
    )
    return table(["Backend", "What it is", "Dtypes"], rows)


def features() -> str:
    rows = (
        [f"`{feature}`", *("yes" if feature in backend.features else "" for backend in BACKENDS.values())]
        for feature in FEATURES
    )
    return table(["Feature", *(name.value for name in BACKENDS)], rows)


def checks() -> str:
    sections = []
    for name, backend in BACKENDS.items():
        every = [*backend.checks, *([backend.probe] if backend.probe else [])]
        rows = [[f"`{check.__name__}`", inspect.cleandoc(check.__doc__).splitlines()[0]] for check in every]
        sections.append(f"### {name.value}\n\n{table(['Check', 'Rule'], rows)}")
    return "\n\n".join(sections)


def h100_example() -> str:
    query = torch.empty(2, 32, 4096, 128, dtype=torch.bfloat16, device="meta")
    decision = explain(query, query, query, is_causal=True, window_size=(511, 0), device="h100")
    return f"```text\n{decision}\n```"


PAGES = {
    "docs/backends.md": {"backends": backends, "features": features, "checks": checks},
    "README.md": {"h100": h100_example},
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
