"""What `profile` found, as data and as text."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..selection.decision import in_units

_NO_CALLS = """no attention call arrived. That may be because:
  - torch's function was called outside `patch()`;
  - it was imported by name before the patch (`from torch.nn.functional import scaled_dot_product_attention`);
  - `nn.MultiheadAttention` ran with need_weights=True, its default and unfused: pass need_weights=False;
  - the calls were made in a worker process, which is not seen;
  - the model has unfused attention, or another library's: in transformers, pass attn_implementation="sdpa"."""
_NOT_TIMED = "not timed"
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def kind_of_layer(name: str) -> str:
    return _INDEX.sub("*", name)


@dataclass(frozen=True)
class Gain:
    """A change to a call, timed on random values. The times include backward if the call had one."""

    change: str
    is_advised: bool
    sizes: tuple[int, ...]  # B, H, L, S and E of the call that was timed
    changed_seconds: float
    unchanged_seconds: float
    torch_seconds: float | None  # of the unchanged call, if torch takes it
    is_for_our_function: bool  # torch's own does not take the change, or may not gain by it

    def __str__(self) -> str:
        def beside(seconds: float, where: str) -> str:
            return f"{_duration(seconds)} {where} ({seconds / self.changed_seconds:.2f}x)"

        torchs = (
            "torch cannot run it" if self.torch_seconds is None else beside(self.torch_seconds, "in torch")
        )
        return (
            f"{_duration(self.changed_seconds)} for {self.sizes}; as it is, "
            f"{beside(self.unchanged_seconds, 'here')} and {torchs}"
        )


@dataclass(frozen=True)
class Site:
    """The calls from one line of code, in one model's layers of one kind."""

    file: str
    line: int
    calls: int
    untimed_calls: int  # those in a compiled or captured graph
    sizes: dict[str, tuple[int, int]]  # the least and the most of B, H, L, S and E
    backends: dict[str, int]
    forward_seconds: float
    backward_seconds: float
    share: float  # of the run's wall time
    workspace_bytes: int  # the largest estimate
    advice: list[str]  # each holds for all of the calls, and gained when it was timed
    gains: tuple[Gain, ...] = ()  # of the advice, and of the changes that did not gain
    notes: tuple[str, ...] = ()  # what cannot be timed, such as a fall to math
    model: str = ""
    layers: tuple[str, ...] = ()  # their names in the model
    window: int | None = None  # the keys that a row of these layers sees, where they have a window
    untimed_backward_calls: int = 0  # in a graph or under torch.func
    max_logit: float | None = None  # with `stats`
    min_entropy: float | None = None  # the least mean over the rows of any head in any call, in nats

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}:{self.line}"

    @property
    def owner(self) -> str:
        """The model and its layers, in a few words."""
        window = "" if self.window is None else f"window {self.window}"
        return " ".join(filter(None, (self.model, _abbreviated(self.layers), window)))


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
        rows = [_cells(site) for site in self.sites]
        columns = [[name, *(row[name] for row in rows)] for name in rows[0] if any(row[name] for row in rows)]
        widths = [max(map(len, column)) for column in columns]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
        findings = [line for site in self.sites for line in _findings(site)]
        return "\n".join([*lines, *self._summary(), *[""] * bool(findings), *findings])

    __repr__ = __str__

    def _summary(self) -> Iterator[str]:
        calls, untimed = (sum(getattr(site, x) for site in self.sites) for x in ("calls", "untimed_calls"))
        backward = sum(site.untimed_backward_calls for site in self.sites)
        if untimed < calls:
            share = sum(site.share for site in self.sites)
            yield f"{'timed ' * bool(untimed or backward)}attention took {share:.0%} of {_duration(self.seconds)}"
        if untimed:
            yield f'{untimed} calls in graphs are not timed; torch.compiler.set_stance("force_eager") shows them'
        if backward:
            yield f"the backward passes of {backward} calls, in graphs or under torch.func, are not timed"


def _cells(site: Site) -> dict[str, str]:
    is_untimed = site.untimed_calls == site.calls
    is_partial = bool(site.untimed_calls or site.untimed_backward_calls)
    sizes = (str(least) if least == most else f"{least}-{most}" for least, most in site.sizes.values())
    return {
        "site": site.place,
        "layers": site.owner,
        "calls": str(site.calls),
        "B, H, L, S, E": ", ".join(sizes),
        "backend": ", ".join(site.backends),
        "forward": _time(site.forward_seconds, site.untimed_calls),
        "backward": _time(site.backward_seconds, site.untimed_backward_calls),
        "share": _NOT_TIMED if is_untimed else f"{'over ' * is_partial}{site.share:.1%}",
        "workspace": in_units(site.workspace_bytes),
        "max logit": "" if site.max_logit is None else f"{site.max_logit:.4g}",
        "min entropy": "" if site.min_entropy is None else f"{site.min_entropy:.3g}",
    }


def _findings(site: Site) -> Iterator[str]:
    timed = {gain.change: gain for gain in site.gains}
    found = [f"{each}\n{timed[each]}" if each in timed else each for each in site.advice]
    found += [f"not advised, since it did not gain: {x.change}\n{x}" for x in site.gains if not x.is_advised]
    for each in (*found, *site.notes):
        yield f"{' '.join(filter(None, (site.place, site.owner)))}: {each}".replace("\n", "\n    ")


def _abbreviated(layers: tuple[str, ...]) -> str:
    """`blocks.{0,2,...,10}.attn`, for names that differ in numbers alone."""
    if len(layers) < 2:
        return "".join(layers)

    def listed(parts: tuple[str, ...]) -> str:
        own = list(dict.fromkeys(parts))
        own = own if len(own) <= 4 else [*own[:2], "...", own[-1]]
        return own[0] if len(own) == 1 else "{" + ",".join(own) + "}"

    return ".".join(map(listed, zip(*(name.split(".") for name in layers), strict=True)))


def _time(seconds: float, untimed_calls: int) -> str:
    if not untimed_calls:
        return _duration(seconds)
    return f"over {_duration(seconds)}" if seconds else _NOT_TIMED


def _duration(seconds: float) -> str:
    return "-" if not seconds else f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
