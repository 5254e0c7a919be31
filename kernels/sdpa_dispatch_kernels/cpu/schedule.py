"""How a call is shared among torch's threads.

A unit is work whose pieces add into the same sums, such as all the query rows of one KV head in backward. Threads
claim jobs in order from one counter. A job is a whole unit, which needs no coordination, until so little is left
that threads would fall idle. From there on each piece is a job. No result depends on who ran what.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .problem import Problem, Sequence
from .variant import READING_A_KEY, WORTH_A_THREAD
from .vector import ir
from .vector.ir import (
    I32,
    Number,
    Value,
    Variable,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from .vector.memory import CACHE_LINE, Pointer, Scratch

FINISHED = 2**40  # later than any stage
_MOST_COST = 2**36  # multiply-adds of a unit, so that sums cannot overflow
# A unit that is less than this part of a thread's share is never split, which bounds the slots that split units need.
_NEGLIGIBLE = 16


class Work(NamedTuple):
    """What a kernel has to do for one sequence."""

    units: Number  # 0 leaves the sequence to another kernel
    pieces: Number  # in each unit
    rows: Number  # of a unit, for each of its KV heads
    kv_heads: Number = 1
    slot_bytes: Number = 0  # for a unit's sums
    memo_bytes: Number = 0  # that a thread keeps from job to job
    always_splits: Number = False
    # Each job takes turns with the one before, even across units.
    is_one_chain: Number = False
    # The same piece of each unit comes first, so that they share a reading of the mask. Not for those that take turns.
    interleaves_units: bool = False


class Job(NamedTuple):
    """One piece of a unit."""

    sequence: Sequence
    unit: Value
    piece: Value
    work: Work
    slot: Pointer
    is_split: Value
    follows_another: Value
    # This job's word, after that of the job before. A kernel uses it for `in_turn` or for `is_last_to_finish`.
    progress: Pointer
    yield_thread: Value

    @contextlib.contextmanager
    def in_turn(self, stage: Number, next_stage: Number) -> Iterator[None]:
        """Waits until earlier pieces have passed this stage, so that sums add up in one order."""
        # The earliest job that runs never waits, so there is no deadlock.
        with when(self.follows_another), ir.as_long_as(lambda: (self.progress + -1).acquire() <= stage):
            ir.call(self.yield_thread.name, I32)
        yield
        with when(self.is_split):
            self.progress.release(next_stage)

    def is_last_to_finish(self) -> Value:
        """Among the pieces of its unit. Ask once."""
        finished = Variable(self.piece)
        with when(self.is_split):
            finished.value = (self.progress + -self.piece).atomic_add(1)
        return finished.value == self.work.pieces - 1


class Kernel(NamedTuple):
    work: Callable[[Problem, Sequence], Work]
    # Takes a thread's scratch, its memo and its jobs.
    run: Callable[[Problem, Scratch, Pointer, Iterator[Job]], None]


class Schedule(NamedTuple):
    """What a launch works out for all its threads."""

    threads: Value
    total_cost: Value
    jobs: Value
    claim: Value  # so many jobs at once
    split_slots: (
        Value  # After these, each thread has a slot for the whole units that it runs, if there are any.
    )
    slots: Value
    slot_bytes: Value
    memo_bytes: Value


def make_schedule(problem: Problem, kernel: Kernel) -> Schedule:
    total_cost, slot_bytes, memo_bytes = Variable(0), Variable(0), Variable(0)
    for number in loop(0, problem.batches):
        sequence = problem.sequence(number)
        work = kernel.work(problem, sequence)
        with when(work.units > 0):
            total_cost.value += work.units * _cost(problem, sequence, work)
            slot_bytes.value = maximum(slot_bytes.value, ir.round_up(work.slot_bytes, CACHE_LINE))
            memo_bytes.value = maximum(memo_bytes.value, ir.round_up(work.memo_bytes, CACHE_LINE))
    threads = ir.clamp(total_cost.value // WORTH_A_THREAD, 1, problem.integer("threads"))

    whole, split, pieces, is_one_chain = Variable(0), Variable(0), Variable(0), Variable(False)
    for _, work, split_units in _sequences(problem, kernel, threads, total_cost.value):
        whole.value += work.units - split_units
        split.value += split_units
        pieces.value += split_units * work.pieces
        is_one_chain.value = work.is_one_chain
    jobs = whole.value + pieces.value
    # Threads that claimed tiny jobs one by one would spend their time on the counter.
    claim = minimum(WORTH_A_THREAD * jobs // (total_cost.value + 1), jobs // (threads * _NEGLIGIBLE))
    # In one chain the jobs that run are neighbours, so a slot for each thread can go round.
    split_slots = where(is_one_chain.value, minimum(split.value, threads), split.value)
    return Schedule(
        threads=threads,
        total_cost=total_cost.value,
        jobs=jobs,
        claim=where(is_one_chain.value, 1, maximum(claim, 1)),
        split_slots=split_slots,
        slots=split_slots + where(whole.value > 0, threads, 0),
        slot_bytes=slot_bytes.value,
        memo_bytes=memo_bytes.value,
    )


class Shared(NamedTuple):
    """The scratch memory that threads have in common."""

    next_job: Pointer
    progress: Pointer  # a word for each job
    slots: Pointer


def claim_jobs(
    problem: Problem, kernel: Kernel, schedule: Schedule, shared: Shared, thread: Value
) -> Iterator[Job]:
    """Claimed numbers only grow, so one walk through the sequences finds them all."""
    claimed = Variable(shared.next_job.atomic_add(schedule.claim))
    first_job, split_before, yield_thread = Variable(0), Variable(0), problem.address("yield_thread").address
    for sequence, work, split_units in _sequences(problem, kernel, schedule.threads, schedule.total_cost):
        whole_units, pieces = work.units - split_units, ir.as_value(work.pieces)
        stop = first_job.value + whole_units + split_units * pieces
        with ir.as_long_as(lambda: claimed.value < stop):
            number = claimed.value - first_job.value
            is_split, place = number >= whole_units, maximum(number - whole_units, 0)
            if work.interleaves_units:
                split_unit, first_piece = place % maximum(split_units, 1), place // maximum(split_units, 1)
            else:
                split_unit, first_piece = place // pieces, place % pieces
            split_slot = (split_before.value + split_unit) % maximum(schedule.split_slots, 1)
            slot = where(is_split, split_slot, schedule.split_slots + thread)
            for piece in loop(first_piece, where(is_split, first_piece + 1, pieces)):
                yield Job(
                    sequence=sequence,
                    unit=minimum(number, whole_units) + split_unit,
                    piece=piece,
                    work=work,
                    slot=shared.slots + slot * schedule.slot_bytes,
                    is_split=is_split,
                    follows_another=(first_piece > 0) | (work.is_one_chain & (claimed.value > 0)),
                    progress=shared.progress + claimed.value,
                    yield_thread=yield_thread,
                )
            claimed.value += 1
            with when(claimed.value % schedule.claim == 0):
                claimed.value = shared.next_job.atomic_add(schedule.claim)
        first_job.value = stop
        split_before.value += split_units


def _cost(problem: Problem, sequence: Sequence, work: Work) -> Value:
    """Of one unit."""
    scores = (work.rows + READING_A_KEY) * work.kv_heads * (problem.keys_for_each_row(sequence) + 1)
    return minimum(minimum(scores, _MOST_COST) * (problem.dim + problem.value_dim), _MOST_COST)


def _sequences(
    problem: Problem, kernel: Kernel, threads: Value, total_cost: Value
) -> Iterator[tuple[Sequence, Work, Value]]:
    """Each with its work, and the number of its units, the last ones, that are split."""
    remaining = Variable(total_cost)
    for number in loop(0, problem.batches):
        sequence = problem.sequence(number)
        work = kernel.work(problem, sequence)
        cost = _cost(problem, sequence, work)
        remaining.value -= work.units * cost
        split = Variable(0)
        with when((remaining.value < threads * cost) & (cost * threads * _NEGLIGIBLE > total_cost)):
            split.value = ir.clamp(threads - 1 - remaining.value // cost, 0, work.units)
        yield sequence, work, where(ir.as_value(work.always_splits), work.units, split.value)
