"""A row, its targets, and what both suites share."""

from typing import NamedTuple

from ..contest import Problem

CAUSAL = {"is_causal": True}
KINDS = ("int8", "uint8", "int4", "uint4", "fp8_e4m3")
ONLY_TORCH = ("torch",)
NO_FLEX = ("torch", "pinned")


class Target(NamedTuple):
    """`figure` is a name from `figures.py`, or "a / b": the time of contender a over that of b."""

    figure: str
    least: float | None = None
    most: float | None = None


class Row(NamedTuple):
    name: str
    problem: Problem
    targets: tuple[Target, ...] = ()
    is_quick: bool = False
    series: str | None = None  # rows that differ only in length are drawn as one line


def faster(times, than="torch", ours="ours"):
    return (Target(f"{than} / {ours}", least=times),)


def square(batches, heads, length, dim):
    return batches, heads, length, length, dim
