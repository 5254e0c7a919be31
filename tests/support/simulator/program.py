"""One program of a launch: its partitions, and the order in which they run.

Each access to shared memory is one bit. A partition's `finished` holds the bits of the accesses that it knows to
be over, and barriers pass that knowledge on. So a race shows even when the schedule happens to be kind.
"""

import contextlib
import random
import threading
from collections import deque

import numpy as np

from .values import KernelFaultError

_SPEEDS = (0.02, 1, 50)  # far apart, so that one partition often runs as far ahead as its barriers let it
_schedule = random.Random(0)
_current = None


@contextlib.contextmanager
def scheduled_by(seed):
    global _schedule
    outer, _schedule = _schedule, random.Random(seed)
    try:
        yield
    finally:
        _schedule = outer


def current():
    return _current


class Partition:
    def __init__(self, name, finished=0):
        self.name, self.finished, self.speed = name, finished, _schedule.choice(_SPEEDS)
        self.products, self.stores = deque(), deque()  # in flight, oldest first
        self.unfenced = set()  # what it wrote that TMA and the tensor cores may not see yet
        self.wake = threading.Semaphore(0)


class Program:
    """Partitions are threads, of which only `running` is ever awake."""

    def __init__(self, index, grid, warps):
        self.index, self.grid, self.warps = index, grid, warps
        self.running = Partition("the first partition")
        self.landings = []  # of the copies in flight
        self.meetings = {}  # who has arrived at each named barrier
        self._waiting, self._accesses, self._fault = {}, 0, None
        self._copy_speed = _schedule.choice(_SPEEDS)

    def run(self, kernel):
        global _current
        _current, first = self, self.running
        with np.errstate(all="ignore"):
            kernel()
        if first.finished != (1 << self._accesses) - 1:
            raise KernelFaultError("the program ends with a copy or a product in flight")
        if self.meetings:
            raise KernelFaultError("the program ends with a named barrier half full")

    def new_access(self):
        self._accesses += 1
        return 1 << self._accesses - 1

    def pause(self, until=lambda: True):
        """Lets others run, and copies land, until the condition holds and this partition is drawn."""
        partition = self.running
        self._waiting[partition] = until
        self._wake_next()
        partition.wake.acquire()
        if self._fault:
            raise self._fault

    def _wake_next(self):
        while True:
            ready = [partition for partition, until in self._waiting.items() if until()]
            if not (ready or self.landings):
                raise KernelFaultError(f"a deadlock of {' and '.join(each.name for each in self._waiting)}")
            speeds = [each.speed for each in ready] + [self._copy_speed * bool(self.landings)]
            (drawn,) = _schedule.choices([*ready, None], speeds)
            if drawn is not None:
                del self._waiting[drawn]
                self.running = drawn
                drawn.wake.release()
                return
            self.landings.pop(_schedule.randrange(len(self.landings)))()

    def specialize(self, functions):
        """The first function runs on the warps that were running, and the others beside it."""
        first = self.running
        workers = [Partition(f"partition {n}", first.finished) for n in range(1, len(functions))]
        ended = []

        def abandon(fault):
            self._fault = self._fault or fault
            for partition in (first, *workers):
                partition.wake.release()

        def work(partition, function):
            partition.wake.acquire()
            try:
                if not self._fault:
                    with np.errstate(all="ignore"):
                        function()
                    ended.append(partition)
                    self._wake_next()
            except Exception as fault:  # raised again in the first partition
                abandon(fault)

        self._waiting |= dict.fromkeys(workers, lambda: True)
        threads = [
            threading.Thread(target=work, args=each) for each in zip(workers, functions[1:], strict=True)
        ]
        for thread in threads:
            thread.start()
        try:
            functions[0]()
            self.pause(lambda: len(ended) == len(workers))
        except BaseException as fault:
            abandon(fault if isinstance(fault, Exception) else KernelFaultError("interrupted"))
            raise
        finally:
            for thread in threads:
                thread.join()
        for worker in workers:
            first.finished |= worker.finished
