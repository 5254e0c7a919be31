"""Times contenders in turns, so that a machine's drift falls on all of them alike."""

import math
import statistics
import time
from functools import partial

import torch

from sdpa_dispatch.diagnostics.timing import Timing

from .memory import peak_bytes

_TURN = 0.02  # seconds inside one entry of a contender's context, which costs more than a tiny call
_FEWEST_TURNS = 3
_MOST_TURNS = 101
_SLOW_CALL, _FAR_BEHIND = 1.0, 2  # seconds, and times as slow as ours
_HEAT_TURNS = 2
_NAP, _MOST_NAPS = 0.02, 50  # seconds. Processor time is counted in ticks of up to half of that.


def weighed_and_timed(contenders, device, seconds):
    """The defaults and yardsticks get about `seconds`. The others get half of that, spread among them."""
    entries, repeats, lengths = {}, {}, {}
    make_ready = _readying(contenders, device)
    for name, contender in contenders.items():
        make_ready(contender)
        with contender.context():  # weighing is also the warm-up
            once, peak = duration(partial(peak_bytes, contender.run, device), device)
        # Only torch's allocator is watched.
        entries[name] = {"peak_bytes": peak} if contender.runtime == "torch" else {}
        repeats[name], lengths[name] = (1, once) if once > 10 * _TURN else _calibrated(contender, device)

    main = [name for name in contenders if ":" not in name]
    others = [name for name in contenders if name not in main]
    rounds = _turns(seconds, sum(map(lengths.get, main)))
    few = min(_turns(seconds / 2, sum(map(lengths.get, others))), rounds)
    full_rounds = {(2 * index + 1) * rounds // (2 * few) for index in range(few)}
    samples = {name: [] for name in contenders}
    for index in range(rounds):
        names = main + others * (index in full_rounds)
        # Each inherits the caches and the heap of the one before, so the order alternates.
        for name in reversed(names) if index % 2 else names:
            if not _is_settled(samples[name], samples.get("ours")):
                make_ready(contenders[name])
                samples[name].append(_turn(contenders[name], repeats[name], device) / repeats[name])
    return {name: entry | timing_of(samples[name]) for name, entry in entries.items()}


def quickest_calls(contenders, device):
    """The least seconds for a call of each, in a heat that is only long enough to tell which are far behind."""
    make_ready, found = _readying(contenders, device), dict.fromkeys(contenders, math.inf)
    for _ in range(_HEAT_TURNS):
        for name, contender in contenders.items():
            repeats = max(int(_TURN / found[name]), 1)
            make_ready(contender)
            found[name] = min(found[name], _turn(contender, repeats, device) / repeats)
    return found


def timing_of(samples):
    if len(samples) == 1:
        return {"seconds": samples[0], "turns": 1}
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return {"seconds": median, "spread": Timing(median, low, high).spread, "turns": len(samples)}


def duration(function, device):
    """The seconds until the device has finished too, and the function's result."""
    _wait_for(device)
    start = time.perf_counter()
    result = function()
    _wait_for(device)
    return time.perf_counter() - start, result


def _wait_for(device):
    if device != "cpu":
        torch.accelerator.synchronize(device)


def _turns(seconds, one_round):
    return min(max(int(seconds / max(one_round, _TURN)), _FEWEST_TURNS), _MOST_TURNS)


def _is_settled(samples, ours):
    """More turns of a slow call that is far behind ours would only make the run long."""
    return bool(samples and ours) and min(samples) > max(_SLOW_CALL, _FAR_BEHIND * max(ours))


def _readying(contenders, device):
    """A function that readies one of them for a turn. There is nothing to do if they share their threads."""
    if len({each.runtime for each in contenders.values()}) > 1:
        return partial(_take_the_cores, device=device)
    return lambda contender: None


def _take_the_cores(contender, device):
    """A pool of threads spins for a while after its last call, and is slow to wake once it has stopped."""
    for _ in range(_MOST_NAPS):
        used = time.process_time()
        time.sleep(_NAP)
        if time.process_time() - used < _NAP / 10:
            break
    awake = 0
    while awake < _TURN:
        awake += _turn(contender, 1, device)


def _turn(contender, repeats, device):
    def repeat():
        for _ in range(repeats):
            contender.run()

    with contender.context():
        return duration(repeat, device)[0]


def _calibrated(contender, device):
    """The calls that fill a turn, and the seconds that they took."""
    repeats = 1
    while (length := _turn(contender, repeats, device)) < _TURN:
        repeats = math.ceil(repeats * 1.2 * _TURN / length)
    return repeats, length
