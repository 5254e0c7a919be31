"""The order of turns, on a clock that only the contenders move."""

import pytest

from benchmarks import turns
from benchmarks.contest import Contender


class Clock:
    def __init__(self):
        self.now, self.used, self.spins_until, self.awake = 0.0, 0.0, 0.0, None

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.used

    def sleep(self, seconds):
        self.used += min(max(self.spins_until - self.now, 0), seconds)
        self.now += seconds

    def contender(self, seconds, runtime="torch"):
        """A call takes longer if it wakes its pool, and much longer while another pool spins."""

        def run():
            is_other_pool = self.awake != runtime
            if is_other_pool and self.now < self.spins_until:
                self.now += 10 * seconds
                return
            self.now += seconds + 0.01 * (is_other_pool or self.now > self.spins_until)
            self.awake, self.spins_until = runtime, self.now + 0.9

        return Contender(run, None, runtime=runtime)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(turns, "time", clock)
    return clock


def test_another_pool_and_waking_are_not_counted(clock):
    contenders = {"ours": clock.contender(0.02), "ggml": clock.contender(0.03, "ggml")}
    expected = pytest.approx({"ours": 0.02, "ggml": 0.03})
    entries = turns.weighed_and_timed(contenders, "cpu", 0.001)
    assert {name: entry["seconds"] for name, entry in entries.items()} == expected
    assert turns.quickest_calls(contenders, "cpu") == expected
    assert ["peak_bytes" in entry for entry in entries.values()] == [True, False]


def test_only_a_slow_call_that_is_far_behind_gets_one_turn(clock):
    calls = {"ours": 0.3, "torch": 0.9, "torch:math": 5, "copy": 1.2}
    entries = turns.weighed_and_timed({name: clock.contender(x) for name, x in calls.items()}, "cpu", 1)
    assert [entry["turns"] for entry in entries.values()] == [3, 3, 1, 1]
    assert "spread" not in entries["copy"]
    entries = turns.weighed_and_timed({"ours": clock.contender(5), "torch": clock.contender(9)}, "cpu", 1)
    assert [entry["turns"] for entry in entries.values()] == [3, 3]
