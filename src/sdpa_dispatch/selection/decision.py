"""The outcome of a selection, and its text."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .._private_names import missing
from ..core.spec import Spec
from .names import SDPBackend


class Rejection(NamedTuple):
    """A check that a backend failed. Match on `check`, which is stable, and not on the message."""

    check: str
    message: str


class Rejections(dict[SDPBackend, tuple[Rejection, ...]]):
    """Holds the rejected backends. An eligible one has no rejections."""

    def __missing__(self, backend: SDPBackend) -> tuple[Rejection, ...]:
        if not isinstance(backend, SDPBackend):
            raise KeyError(backend)
        return ()


@dataclass(frozen=True, repr=False)
class Decision:
    """Which backend runs a call, and why the others do not. Printing it gives the explanation."""

    backend: SDPBackend | None  # None if every backend rejected the call
    rejections: Rejections
    repairs: tuple[str, ...]
    workspace_bytes: int  # an estimate of forward's scratch memory
    saved_bytes: int  # an estimate of what is held for backward, inputs and output included
    order: tuple[SDPBackend, ...]  # as they were tried
    spec: Spec
    output_shape: tuple[int, ...]
    tuning: str | None = None  # what a tuning table had to say
    demotions: tuple[tuple[SDPBackend, str], ...] = ()  # why a backend ranks lower than it can
    promotion: str | None = None  # why the selected backend ranks higher than it usually does

    def __str__(self) -> str:
        return self.text()

    def text(self, is_brief: bool = False) -> str:
        lines = [str(self.spec)]
        for backend in self.order:
            rejections = self.rejections[backend]
            if is_brief:  # Nothing else matters about a backend for another device.
                rejections = tuple(each for each in rejections if each.check == "device") or rejections
            notes = [f"{check}: {message}" for check, message in rejections]
            verdict = "rejected" if notes else "selected" if backend is self.backend else "eligible"
            if verdict == "eligible":
                notes += [f"ranked lower: {why}" for demoted, why in self.demotions if demoted is backend]
            if backend is self.backend:
                notes += [f"ranked higher: {self.promotion}"] if self.promotion else []
                notes += [f"repair {repair}" for repair in self.repairs]
            if backend is SDPBackend.MATH and verdict != "rejected":
                needs = "needs" if backend is self.backend else "would need"
                padded = ", at most" if "packed" in self.spec.features else ""
                notes.append(f"{needs} {in_units(self.spec.score_bytes)} for the scores{padded}")
            first, *others = notes or [""]
            lines.append(f"  {backend.value:<10} {verdict}  {first}".rstrip())
            lines += [" " * 23 + note for note in others]
        if self.tuning:
            lines.append(f"  tuning: {self.tuning}")
        lines += [f"  missing: {reason}" for reason in missing().values()]
        return "\n".join(lines)

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, ready for JSON."""
        return {
            "call": str(self.spec),
            "backend": self.backend and self.backend.value,
            "order": [backend.value for backend in self.order],
            "rejections": {
                backend.value: [rejection._asdict() for rejection in rejections]
                for backend, rejections in self.rejections.items()
            },
            "repairs": list(self.repairs),
            "output_shape": list(self.output_shape),
            "workspace_bytes": self.workspace_bytes,
            "saved_bytes": self.saved_bytes,
            "tuning": self.tuning,
            "demotions": {backend.value: why for backend, why in self.demotions},
            "promotion": self.promotion,
            "missing": list(missing().values()),
        }


def in_units(size: int) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} B"
