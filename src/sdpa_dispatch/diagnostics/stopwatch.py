"""Adds up stretches of a device's time, without waiting for the device."""

import time
from collections import deque
from typing import Any

import torch


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = 0.0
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
