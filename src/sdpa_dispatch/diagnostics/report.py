"""What `profile` found, as data and as text."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..selection.decision import in_units

_NO_CALLS = """no attention call arrived. That may be because:
  - torch's function was called outside `patch()`;
  - it was imported by name before the patch (`from torch.nn.functional import scaled_dot_product_attention`);
  - `nn.MultiheadAttention` ran with need_weights=True, its default and unfused: pass need_weights=False;
  - the model has unfused attention, or another library's: in transformers, pass attn_implementation="sdpa"."""


@dataclass(frozen=True)
class Site:
    """The calls from one line of code."""

    file: str
    line: int
    calls: int
    untimed_calls: int  # those in a compiled or captured graph
    sizes: dict[str, tuple[int, int]]  # the least and the most of B, H, L, S and E
    backends: dict[str, int]
    forward_seconds: float
    backward_seconds: float
    share: float  # of the run
    workspace_bytes: int  # the largest estimate
    advice: list[str]  # each holds for all of the calls

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


@dataclass(repr=False)
class Report:
    """The call sites of a `profile` block, most costly first. Printing it gives a table and advice."""

    sites: list[Site] = field(default_factory=list)
    seconds: float = 0.0  # of the whole block, less the profiler's own reading

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, ready for JSON."""
        return asdict(self)

    def __str__(self) -> str:
        if not self.sites:
            return _NO_CALLS
        rows: list[tuple[str, ...]] = [
            ("site", "calls", "B, H, L, S, E", "backend", "forward", "backward", "share", "workspace")
        ]
        rows += map(_cells, self.sites)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines.append(
            f"attention took {sum(site.share for site in self.sites):.0%} of {_duration(self.seconds)}"
        )
        if untimed := sum(site.untimed_calls for site in self.sites):
            lines.append(
                f'{untimed} calls in graphs are not timed; torch.compiler.set_stance("force_eager") shows them'
            )
        advice = [
            f"{site.place}: {each}".replace("\n", "\n    ") for site in self.sites for each in site.advice
        ]
        return "\n".join([*lines, *[""] * bool(advice), *advice])

    __repr__ = __str__


def _cells(site: Site) -> tuple[str, ...]:
    sizes = ", ".join(
        str(least) if least == most else f"{least}-{most}" for least, most in site.sizes.values()
    )
    times = map(_duration, (site.forward_seconds, site.backward_seconds))
    return (
        site.place,
        str(site.calls),
        sizes,
        ", ".join(site.backends),
        *times,
        f"{site.share:.1%}",
        in_units(site.workspace_bytes),
    )


def _duration(seconds: float) -> str:
    return "-" if not seconds else f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
