"""Times several functions in turns, so that a machine's drift falls on all of them alike."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

Name = TypeVar("Name")

_SHORTEST_TURN = 0.02  # seconds; quicker functions repeat within a turn
_BRIEF_TURN, _PATIENCE = 0.001, 0.6  # seconds
_FEWEST_TURNS, _MOST_TURNS = 2, 60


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
    turn = functools.partial(_turn, device)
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


def fastest_in_turns(functions: Mapping[Name, Callable[[], Any]], device: str) -> dict[Name, float]:
    """Each one's least time, for a machine that need not be idle: other work only ever adds to a time, and some
    of many short turns escape it."""
    fastest = {name: _turn(device, function, 1) for name, function in functions.items()}
    repeats = max(int(_BRIEF_TURN / min(fastest.values())), 1)
    deadline = time.perf_counter() + _PATIENCE
    for number in range(_MOST_TURNS):
        if number >= _FEWEST_TURNS and time.perf_counter() > deadline:
            break
        for name, function in functions.items():
            fastest[name] = min(fastest[name], _turn(device, function, repeats))
    return fastest


def _turn(device: str, function: Callable[[], Any], repeats: int) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize(device)
