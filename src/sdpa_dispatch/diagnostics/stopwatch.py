"""Adds up stretches of a device's time, without waiting for the device."""

import time
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy
import torch


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = 0.0
        self.host_stretches = array("d")  # the start and the stop of each
        self._pending: deque[tuple[Any, Any]] = deque()

    @staticmethod
    def now(device: torch.device) -> Any:
        if device.type in ("cpu", "meta"):
            return time.perf_counter()
        event = torch.Event(device, enable_timing=True)
        event.record(torch.accelerator.current_stream(device))
        return event

    def add(self, start: Any, stop: Any) -> None:
        if isinstance(start, float):
            self._seconds += stop - start
            self.host_stretches.extend((start, stop))
            return
        self._pending.append((start, stop))
        while self._pending and self._pending[0][1].query():
            self._settle()

    def _settle(self) -> None:
        start, stop = self._pending.popleft()
        stop.synchronize()
        self._seconds += start.elapsed_time(stop) / 1e3

    def total(self) -> float:
        while self._pending:
            self._settle()
        return self._seconds


def wall_seconds(watches: Sequence[Stopwatch]) -> list[float]:
    """Each one's total, where a moment in which several threads were timed is divided among them."""
    stretches = [numpy.array(watch.host_stretches).reshape(-1, 2) for watch in watches]
    starts, stops = numpy.sort(numpy.concatenate(stretches), axis=0).T
    moments = numpy.unique([starts, stops])
    running = numpy.searchsorted(starts, moments, "right") - numpy.searchsorted(stops, moments, "right")
    # The time that a stretch from the first moment on would have lost to others.
    lost = numpy.concatenate([[0], numpy.cumsum(numpy.diff(moments) * (1 - 1 / running[:-1].clip(1)))])
    return [
        watch.total() - float(numpy.diff(lost[numpy.searchsorted(moments, own)]).sum())
        for watch, own in zip(watches, stretches, strict=True)
    ]
