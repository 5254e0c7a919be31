"""How a call is divided among torch's threads.

A unit is work whose chunks add into the same accumulators, such as all the query rows of one KV head in
backward. Threads claim tasks in order from one counter. A task is a whole unit, which needs no synchronisation,
until so little is left that threads would fall idle. From there on each chunk is a task. No result depends on
which thread ran what.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .problem import Problem, Sequence
from .variant import KEY_LOAD_COST, MIN_COST_PER_THREAD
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
_MAX_COST = 2**36  # multiply-adds of a unit, so that sums cannot overflow
# A unit below 1/16 of a thread's work is never split, which bounds the slots that split units need.
_SMALL_UNIT_RATIO = 16


class Work(NamedTuple):
    """What a kernel has to do for one sequence."""

    units: Number  # 0 leaves the sequence to another kernel
    chunks: Number  # in each unit
    rows: Number  # of a unit, for each of its KV heads
    kv_heads: Number = 1
    slot_bytes: Number = 0  # for a unit's accumulators
    dynamic_bytes: Number = (
        0  # of a thread's own buffers whose sizes depend on the call, such as its block mask
    )
    always_splits: Number = False
    # Each task adds its results after the previous one, even across units.
    is_one_chain: Number = False
    # Runs the same chunk of every unit first, so that they share a mask scan. Not for ordered tasks.
    interleaves_units: bool = False


class Task(NamedTuple):
    """One chunk of a unit."""

    sequence: Sequence
    unit: Value
    chunk: Value
    work: Work
    slot: Pointer
    is_split: Value
    follows_another: Value
    # This task's progress word, next to the previous task's. Serves `in_order` or `is_last_to_finish`.
    progress: Pointer
    yield_thread: Value

    @contextlib.contextmanager
    def in_order(self, stage: Number, next_stage: Number) -> Iterator[None]:
        """Waits until earlier chunks have passed this stage, so that accumulation has a fixed order."""
        # The earliest running task never waits, so there is no deadlock.
        with when(self.follows_another), ir.while_loop(lambda: (self.progress + -1).acquire() <= stage):
            ir.call(self.yield_thread.name, I32)
        yield
        with when(self.is_split):
            self.progress.release(next_stage)

    def is_last_to_finish(self) -> Value:
        """Whether all other chunks of its unit have finished. Call it only once."""
        finished = Variable(self.chunk)
        with when(self.is_split):
            finished.value = (self.progress + -self.chunk).atomic_add(1)
        return finished.value == self.work.chunks - 1


class Kernel(NamedTuple):
    work: Callable[[Problem, Sequence], Work]
    # Takes a thread's scratch of fixed and of dynamic size, and its tasks.
    run: Callable[[Problem, Scratch, Pointer, Iterator[Task]], None]


class Schedule(NamedTuple):
    """What a launch works out for all its threads."""

    threads: Value
    total_cost: Value
    tasks: Value
    claim: Value  # how many tasks a thread claims at once
    # After these, each thread has a slot for the whole units that it runs, if there are any.
    split_slots: Value
    slots: Value
    slot_bytes: Value
    dynamic_bytes: Value


def make_schedule(problem: Problem, kernel: Kernel) -> Schedule:
    total_cost, slot_bytes, dynamic_bytes = Variable(0), Variable(0), Variable(0)
    for number in loop(0, problem.batches):
        sequence = problem.sequence(number)
        work = kernel.work(problem, sequence)
        with when(work.units > 0):
            total_cost.value += work.units * _cost(problem, sequence, work)
            slot_bytes.value = maximum(slot_bytes.value, ir.round_up(work.slot_bytes, CACHE_LINE))
            dynamic_bytes.value = maximum(dynamic_bytes.value, ir.round_up(work.dynamic_bytes, CACHE_LINE))
    threads = ir.clamp(total_cost.value // MIN_COST_PER_THREAD, 1, problem.integer("threads"))

    whole, split, chunks, is_one_chain = Variable(0), Variable(0), Variable(0), Variable(False)
    for _, work, split_units in _sequences(problem, kernel, threads, total_cost.value):
        whole.value += work.units - split_units
        split.value += split_units
        chunks.value += split_units * work.chunks
        is_one_chain.value = work.is_one_chain
    tasks = whole.value + chunks.value
    # Threads that claimed tiny tasks one by one would spend their time on the counter.
    claim = minimum(
        MIN_COST_PER_THREAD * tasks // (total_cost.value + 1), tasks // (threads * _SMALL_UNIT_RATIO)
    )
    # In one chain the running tasks are consecutive, so one slot per thread can be reused in rotation.
    split_slots = where(is_one_chain.value, minimum(split.value, threads), split.value)
    return Schedule(
        threads=threads,
        total_cost=total_cost.value,
        tasks=tasks,
        claim=where(is_one_chain.value, 1, maximum(claim, 1)),
        split_slots=split_slots,
        slots=split_slots + where(whole.value > 0, threads, 0),
        slot_bytes=slot_bytes.value,
        dynamic_bytes=dynamic_bytes.value,
    )


class Shared(NamedTuple):
    """The scratch memory that threads have in common."""

    next_task: Pointer
    progress: Pointer  # a word for each task
    slots: Pointer


def claim_tasks(
    problem: Problem, kernel: Kernel, schedule: Schedule, shared: Shared, thread: Value
) -> Iterator[Task]:
    """Yields a thread's tasks. Claimed numbers only grow, so one pass over the sequences finds them all."""
    claimed = Variable(shared.next_task.atomic_add(schedule.claim))
    first_task, split_before, yield_thread = Variable(0), Variable(0), problem.address("yield_thread").address
    for sequence, work, split_units in _sequences(problem, kernel, schedule.threads, schedule.total_cost):
        whole_units, chunks = work.units - split_units, ir.as_value(work.chunks)
        stop = first_task.value + whole_units + split_units * chunks
        with ir.while_loop(lambda: claimed.value < stop):
            number = claimed.value - first_task.value
            is_split, chunk_task = number >= whole_units, maximum(number - whole_units, 0)
            if work.interleaves_units:
                split_unit, first_chunk = (
                    chunk_task % maximum(split_units, 1),
                    chunk_task // maximum(split_units, 1),
                )
            else:
                split_unit, first_chunk = chunk_task // chunks, chunk_task % chunks
            split_slot = (split_before.value + split_unit) % maximum(schedule.split_slots, 1)
            slot = where(is_split, split_slot, schedule.split_slots + thread)
            for chunk in loop(first_chunk, where(is_split, first_chunk + 1, chunks)):
                yield Task(
                    sequence=sequence,
                    unit=minimum(number, whole_units) + split_unit,
                    chunk=chunk,
                    work=work,
                    slot=shared.slots + slot * schedule.slot_bytes,
                    is_split=is_split,
                    follows_another=(first_chunk > 0) | (work.is_one_chain & (claimed.value > 0)),
                    progress=shared.progress + claimed.value,
                    yield_thread=yield_thread,
                )
            claimed.value += 1
            with when(claimed.value % schedule.claim == 0):
                claimed.value = shared.next_task.atomic_add(schedule.claim)
        first_task.value = stop
        split_before.value += split_units


def _cost(problem: Problem, sequence: Sequence, work: Work) -> Value:
    """The multiply-adds of one unit."""
    scores = (work.rows + KEY_LOAD_COST) * work.kv_heads * (problem.keys_per_row(sequence) + 1)
    return minimum(minimum(scores, _MAX_COST) * (problem.dim + problem.value_dim), _MAX_COST)


def _sequences(
    problem: Problem, kernel: Kernel, threads: Value, total_cost: Value
) -> Iterator[tuple[Sequence, Work, Value]]:
    """Each sequence with its work, and how many of its units, the last ones, are split into chunks."""
    remaining = Variable(total_cost)
    for number in loop(0, problem.batches):
        sequence = problem.sequence(number)
        work = kernel.work(problem, sequence)
        cost = _cost(problem, sequence, work)
        remaining.value -= work.units * cost
        split = Variable(0)
        with when((remaining.value < threads * cost) & (cost * threads * _SMALL_UNIT_RATIO > total_cost)):
            split.value = ir.clamp(threads - 1 - remaining.value // cost, 0, work.units)
        yield sequence, work, where(ir.as_value(work.always_splits), work.units, split.value)
