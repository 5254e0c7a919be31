"""Times several functions in turns, so that a machine's drift falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

Name = TypeVar("Name")

_SHORTEST_TURN = 0.02  # seconds; quicker functions repeat within a turn


class Timing(NamedTuple):
    """Seconds for one call: the median of the turns, and their quartiles."""

    median: float
    low: float
    high: float

    @property
    def spread(self) -> float:
        return (self.high - self.low) / self.median


def time_in_turns(
    functions: Mapping[Name, Callable[[], Any]], device: str, turns: int = 9
) -> dict[Name, Timing]:
    def turn(function: Callable[[], Any], repeats: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            function()
        synchronize(device)
        return (time.perf_counter() - start) / repeats

    repeats = {name: max(1, int(_SHORTEST_TURN / turn(function, 1))) for name, function in functions.items()}
    repeats = {
        name: count if count == 1 else max(1, int(_SHORTEST_TURN / turn(functions[name], count)))
        for name, count in repeats.items()
    }
    samples: dict[Name, list[float]] = {name: [] for name in functions}
    for _ in range(max(turns, 2)):
        for name, function in functions.items():
            samples[name].append(turn(function, repeats[name]))
    quartiles = {name: statistics.quantiles(times, method="inclusive") for name, times in samples.items()}
    return {name: Timing(median, low, high) for name, (low, median, high) in quartiles.items()}


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize(device)
