"""`record`: the decision of every call in a block."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.spec import Spec
from ..errors import dtype_name
from ..runtime.debug_log import identity_of
from ..runtime.observers import Run, Sighting, observing
from ..selection.decision import Decision


class Calls(list[Decision]):
    """The decisions of a `record` block. Printing it gives a summary table."""

    def __str__(self) -> str:
        groups: dict[Any, list[Decision]] = {}
        for decision in self:
            groups.setdefault(identity_of(decision), []).append(decision)
        lines = [f"{'calls':>6}  {'backend':<9}  call"]
        for group in groups.values():
            first, lengths = group[0], [decision.spec.keys for decision in group]
            span = f"  (key lengths {min(lengths)} to {max(lengths)})" if min(lengths) < max(lengths) else ""
            lines.append(f"{len(group):>6}  {_name(first):<9}  {first.spec}{span}")
            notes = [*passed_over(first), *(f"repair {repair}" for repair in first.repairs)]
            lines += [f"{'':>19}{note}" for note in notes]
        counts = ", ".join(f"{count} {name}" for name, count in Counter(map(_name, self)).most_common())
        return "\n".join([*lines, f"{len(self):>6}  in all{': ' if self else ''}{counts}"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the distinct calls for `python -m sdpa_dispatch tune --calls`. No tensor's values are kept."""
        distinct = {json.dumps(fields): fields for fields in (_fields(decision.spec) for decision in self)}
        document = {"version": 1, "calls": list(distinct.values())}
        Path(path).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def _name(decision: Decision) -> str:
    return decision.backend.value if decision.backend else "none"


def passed_over(decision: Decision) -> Iterator[str]:
    """Why the backends for this device that rank above the selected one did not run."""
    for backend in decision.order:
        if backend is decision.backend:
            break
        rejections = decision.rejections[backend]
        if all(check not in ("device", "has_functions") for check, _ in rejections):
            yield f"not {backend.value}: {rejections[0].check}: {rejections[0].message}"


def _fields(spec: Spec) -> dict[str, Any]:
    return {
        **{name: operand.shape for name, operand in spec.operands.items()},
        "dtype": dtype_name(spec.dtype),
        "mask": spec.mask and {"shape": spec.mask.shape, "dtype": dtype_name(spec.mask.dtype)},
        "dropout_p": spec.dropout_p,
        "is_causal": spec.is_causal,
        "enable_gqa": spec.enable_gqa,
        "window": spec.window,
        "features": spec.features,
        "gradients": spec.gradients,
    }


@contextlib.contextmanager
def record() -> Iterator[Calls]:
    """Collects the `Decision` of every call in the block, from any thread."""
    calls = Calls()

    def collect(sighting: Sighting, run: Run | None) -> Run | None:
        if sighting.decision.backend is not None:
            calls.append(sighting.decision)
        return run

    with observing(collect):
        yield calls
