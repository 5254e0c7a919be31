"""Tuning tables: the file format, and what a table advises for a call.

A table reorders backends and picks tiles. Eligibility stays with the checks.
"""

import functools
import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from sdpa_dispatch_kernels.hopper import variants

from ..core import environment
from ..core.shapes import heads_of
from ..core.spec import Spec, TileChoice
from ..errors import InvalidArgumentError, dtype_name
from .names import NAMES

VERSION = 1
LARGEST_FILE = 4 * 2**20
SHIPPED = Path(__file__).parent.parent / "tables"

_TILE_SIDES = (16, 32, 64, 128, 256)
_TILE_VALUES = (_TILE_SIDES, _TILE_SIDES, (1, 2, 4, 8, 16), (1, 2, 3, 4, 5))

_last_read: tuple[str, bytes, "Table"] | None = None
revision = 0  # rises when a table is found to have been rewritten


class Entry(NamedTuple):
    backend: str
    speedup: float  # over the default
    tiles: TileChoice = ()


class Table(NamedTuple):
    device: str
    entries: dict[str, Entry]  # by `call_class`


class TuningChoice(NamedTuple):
    source: str = ""
    entry: Entry | None = None
    ignored: str | None = None

    @property
    def first(self) -> tuple[str, ...]:
        return (self.entry.backend,) if self.entry else ()

    def tiles(self, backend: str) -> TileChoice:
        return self.entry.tiles if self.entry and self.entry.backend == backend else ()

    def note(self, selected: str | None) -> str | None:
        if self.entry is None:
            return self.ignored
        choice = self.entry.backend + (" with its own tiles" if self.entry.tiles else "")
        measured = f"{self.entry.speedup:.2f} times as fast as the default"
        if selected == self.entry.backend:
            return f"{self.source} chose {choice}, measured {measured}"
        return f"{self.source} prefers {choice} ({measured}), which the checks or switches overrule"


def call_class(spec: Spec) -> str:
    """Calls that share a measurement. Counts and lengths are rounded down to a power of two."""
    lines, queries, keys = (
        1 << int(size).bit_length() >> 1 for size in (spec.batches * spec.heads, spec.queries, spec.keys)
    )
    words = [
        dtype_name(spec.dtype),
        f"BH={lines} L={queries} S={keys} E={spec.dim} Ev={spec.value_dim}",
        f"group={spec.heads // max(heads_of(spec.key.shape), 1)}",
        *([f"mask={dtype_name(spec.mask.dtype)}"] if spec.mask else []),
        *(["causal"] if spec.is_causal else []),
        *(["dropout"] if spec.dropout_p else []),
        *spec.features,
        *(["train"] if spec.may_backward else []),
    ]
    return " ".join(words)


def tuning_for(spec: Spec, path: str | None) -> TuningChoice:
    if path is None:
        return TuningChoice()
    source, table = (path, load(path)) if path else _shipped().get(spec.device.model, ("", None))
    if table is None:
        return TuningChoice()
    if _words(table.device) != _words(spec.device.model):
        cause = f"it was measured on {table.device!r}, and this is {spec.device.model!r}"
        return TuningChoice(ignored=f"{source} is not applied: {cause}")
    if not spec.is_static:
        return TuningChoice(ignored=f"{source} is not applied: the sizes are dynamic")
    wanted = _words(call_class(spec))
    return TuningChoice(
        source, next((entry for name, entry in table.entries.items() if _words(name) == wanted), None)
    )


def _words(name: str) -> list[str]:
    return name.casefold().split()


@functools.cache
def _shipped() -> dict[str, tuple[str, Table]]:
    tables = {path.name: load(str(path)) for path in sorted(SHIPPED.glob("*.json"))}
    return {table.device: (f"the shipped table {name}", table) for name, table in tables.items()}


@functools.cache
def _located(path: str) -> Path:
    """A relative path keeps its meaning when the program changes directory, as launchers do before any call."""
    return Path(path).expanduser().absolute()


if environment.SDPA_TUNING.strip():
    _located(environment.SDPA_TUNING.strip())


def load(path: str) -> Table:
    """Reads the file each time, and parses it when it has changed."""
    global _last_read, revision
    try:
        with _located(path).open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise ValueError(f"it is larger than the limit of {LARGEST_FILE} bytes")
        last = _last_read
        if last is None or last[:2] != (path, content):
            revision += last is not None and last[0] == path
            last = _last_read = path, content, _parse(json.loads(content))
        return last[2]
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the tuning table {path}: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidArgumentError(f"the tuning table {path} is damaged: it is not JSON ({error})") from error
    except ValueError as error:
        raise InvalidArgumentError(f"cannot use the tuning table {path}: {error}") from error


def _parse(document: Any) -> Table:
    version = _field(document, "version", int)
    if version != VERSION:
        age = "newer than" if version > VERSION else "not"
        raise ValueError(f"its version {version} is {age} version {VERSION}, which this release reads")
    entries = _field(document, "entries", dict)
    return Table(_field(document, "device", str), {name: _entry(name, entries[name]) for name in entries})


def _entry(name: str, fields: Any) -> Entry:
    backend = _field(fields, "backend", str, name).strip().lower()
    speedup = _field(fields, "speedup", (int, float), name)
    tiles = _field(fields, "tiles", list, name) if "tiles" in fields else []
    if backend not in NAMES:
        raise ValueError(f"{name!r} names the backend {backend!r}; the valid ones are {', '.join(NAMES)}")
    if not 0 < speedup < math.inf:
        raise ValueError(f"{name!r} has a speedup of {speedup}, which is no positive number")
    is_valid = len(tiles) == 12 and all(
        type(number) is int and number in valid for number, valid in zip(tiles, _TILE_VALUES * 3, strict=True)
    )
    if tiles and backend == "hopper":
        if not (all(type(number) is int for number in tiles) and variants.are_offered(tiles)):
            raise ValueError(f"{name!r} has tiles {tiles}, which are none of hopper's variants")
    elif tiles and not is_valid:
        raise ValueError(
            f"{name!r} has tiles {tiles}; they are rows, keys, warps and stages for three passes"
        )
    return Entry(backend, speedup, tuple(tiles))


def _field(holder: Any, name: str, kind: Any, within: str | None = None) -> Any:
    if not isinstance(holder, dict) or not isinstance(holder.get(name), kind):
        raise ValueError(
            f"{'it' if within is None else repr(within)} is damaged: {name!r} is missing or malformed"
        )
    return holder[name]


def save(table: Table, path: Path, versions: dict[str, str]) -> None:
    entries = {name: entry._asdict() for name, entry in table.entries.items()}
    document = {"version": VERSION, "device": table.device, "measured_with": versions, "entries": entries}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        os.replace(draft, path)
