"""How a call is shared among torch's threads.

A unit is work whose pieces add into the same sums, such as all the query rows of one KV head in backward. Threads
claim jobs in order from one counter. A job is a whole unit, which needs no coordination, until so little is left
that threads would fall idle. From there on each piece is a job. No result depends on who ran what.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .problem import Problem, Sequence
from .variant import Variant
from .vector import denormals, ir
from .vector.ir import (
    ADDRESS,
    I8,
    I32,
    I64,
    VOID,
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
from .vector.target import Target

FINISHED = 2**40  # later than any stage
# In multiply-adds.
_WORTH_A_THREAD = 2**18
_READING_A_KEY = 6  # rows' worth
_MOST_COST = 2**36  # of a unit, so that sums cannot overflow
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
    progress: Pointer  # this job's word. The job before has the word before.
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


class _Shared(NamedTuple):
    """The head of the scratch memory, as words. Each job's progress, the slots and the threads' own parts follow."""

    block: Pointer
    threads: Pointer
    total_cost: Pointer
    slots: Pointer
    slot_bytes: Pointer
    split_slots: Pointer
    own_parts: Pointer
    own_bytes: Pointer
    claim: Pointer  # so many jobs at once
    next_job: Pointer  # on a cache line of its own
    progress: Pointer

    @classmethod
    def at(cls, start: Pointer) -> "_Shared":
        words = start.view(I64)
        return cls._make(words + index for index in (*range(9), 2 * CACHE_LINE // 8, _SHARED_BYTES // 8))


_SHARED_BYTES = 3 * CACHE_LINE


def _cost(problem: Problem, sequence: Sequence, work: Work) -> Value:
    """Of one unit."""
    scores = minimum(
        (work.rows + _READING_A_KEY) * work.kv_heads * (problem.keys_for_each_row(sequence) + 1), _MOST_COST
    )
    return minimum(scores * (problem.dim + problem.value_dim), _MOST_COST)


def _sequences(
    problem: Problem, kernel: Kernel, threads: Value, total_cost: Value
) -> Iterator[tuple[Sequence, Work, Value]]:
    """Each with its work, and the number of its units, the last ones, that are split."""
    remaining = Variable(total_cost)
    for index in loop(0, problem.batches):
        sequence = problem.sequence(index)
        work = kernel.work(problem, sequence)
        cost = _cost(problem, sequence, work)
        remaining.value -= work.units * cost
        split = Variable(0)
        with when((remaining.value < threads * cost) & (cost * threads * _NEGLIGIBLE > total_cost)):
            split.value = ir.clamp(threads - 1 - remaining.value // cost, 0, work.units)
        yield sequence, work, where(ir.as_value(work.always_splits), work.units, split.value)


def _jobs(problem: Problem, kernel: Kernel, shared: _Shared, thread: Value) -> Iterator[Job]:
    """Claimed numbers only grow, so one walk through the sequences finds them all."""
    threads, claim = shared.threads.load(), shared.claim.load()
    claimed, first_job, split_before = Variable(shared.next_job.atomic_add(claim)), Variable(0), Variable(0)
    for sequence, work, split_units in _sequences(problem, kernel, threads, shared.total_cost.load()):
        whole_units, pieces = work.units - split_units, ir.as_value(work.pieces)
        stop = first_job.value + whole_units + split_units * pieces
        with ir.as_long_as(lambda: claimed.value < stop):
            number = claimed.value - first_job.value
            is_split, place = number >= whole_units, maximum(number - whole_units, 0)
            if work.interleaves_units:
                split_unit, first_piece = place % maximum(split_units, 1), place // maximum(split_units, 1)
            else:
                split_unit, first_piece = place // pieces, place % pieces
            unit = minimum(number, whole_units) + split_unit
            slot = where(
                is_split, threads + (split_before.value + split_unit) % shared.split_slots.load(), thread
            )
            memory = Pointer(shared.slots.view(ADDRESS).load(), I8) + slot * shared.slot_bytes.load()
            follows = (first_piece > 0) | (work.is_one_chain & (claimed.value > 0))
            progress, yield_thread = shared.progress + claimed.value, problem.address("yield_thread").address
            for piece in loop(first_piece, where(is_split, first_piece + 1, pieces)):
                yield Job(sequence, unit, piece, work, memory, is_split, follows, progress, yield_thread)
            claimed.value += 1
            with when(claimed.value % claim == 0):
                claimed.value = shared.next_job.atomic_add(claim)
        first_job.value = stop
        split_before.value += split_units


def _emit_thread(kernel: Kernel, variant: Variant) -> int:
    """Returns the bytes of each thread's tiles."""
    with ir.function("run_jobs", [I64, ADDRESS]) as (thread, start):
        shared = _Shared.at(Pointer(start, I8))
        problem = Problem(Pointer(shared.block.view(ADDRESS).load(), I8), variant)
        memo = Pointer(shared.own_parts.view(ADDRESS).load(), I8) + thread * shared.own_bytes.load()
        # The tiles' size is known only afterwards, so they end where the next thread's memo starts.
        tile_bytes = Pointer(Value("@tile_bytes", ADDRESS), I64).load()
        scratch = Scratch(memo + (shared.own_bytes.load() - tile_bytes), problem.lanes)
        kernel.run(problem, scratch, memo, _jobs(problem, kernel, shared, thread))
    ir.define_constant("tile_bytes", scratch.size)
    # torch gives each thread a range of numbers. Inside a parallel region, one thread gets them all.
    with ir.function("thread", [I64, I64, ADDRESS]) as (first, _, start), denormals.flushed():
        ir.call("@run_jobs", VOID, first, start)
    return scratch.size


def _emit_launch(kernel: Kernel, variant: Variant, tile_bytes: int) -> None:
    """The entry returns 0, or the bytes of scratch that it needs and was not given, or -1 if torch fails."""
    with ir.function("launch", [ADDRESS], I64) as (block,):
        problem = Problem(Pointer(block, I8), variant)
        total_cost, slot_bytes, memo_bytes = Variable(0), Variable(0), Variable(0)
        for index in loop(0, problem.batches):
            sequence = problem.sequence(index)
            work = kernel.work(problem, sequence)
            with when(work.units > 0):
                total_cost.value += work.units * _cost(problem, sequence, work)
                slot_bytes.value = maximum(slot_bytes.value, ir.round_up(work.slot_bytes, CACHE_LINE))
                memo_bytes.value = maximum(memo_bytes.value, ir.round_up(work.memo_bytes, CACHE_LINE))
        threads = ir.clamp(total_cost.value // _WORTH_A_THREAD, 1, problem.integer("threads"))

        jobs, split_slots, is_one_chain = Variable(0), Variable(0), Variable(False)
        for _, work, split_units in _sequences(problem, kernel, threads, total_cost.value):
            jobs.value += work.units + split_units * (work.pieces - 1)
            split_slots.value += split_units
            is_one_chain.value = work.is_one_chain
        # Threads that take turns with tiny jobs would spend their time on the counter.
        in_a_claim = minimum(
            _WORTH_A_THREAD * jobs.value // (total_cost.value + 1), jobs.value // (threads * _NEGLIGIBLE)
        )
        claim = where(is_one_chain.value, 1, maximum(in_a_claim, 1))
        # In one chain the jobs that run are neighbours, so a slot for each thread can go round.
        split_slots.value = where(is_one_chain.value, threads, split_slots.value)
        slots = _SHARED_BYTES + ir.round_up(8 * jobs.value, CACHE_LINE)
        own_parts = slots + (threads + split_slots.value) * slot_bytes.value
        own_bytes = memo_bytes.value + tile_bytes
        status = Variable(own_parts + threads * own_bytes)

        with when(status.value <= problem.integer("scratch_bytes")):
            start = problem.address("scratch")
            shared = _Shared.at(start)
            shared.block.view(ADDRESS)[0] = block
            shared.slots.view(ADDRESS)[0] = (start + slots).address
            shared.own_parts.view(ADDRESS)[0] = (start + own_parts).address
            shared.threads[0], shared.total_cost[0], shared.next_job[0] = threads, total_cost.value, 0
            shared.slot_bytes[0], shared.own_bytes[0] = slot_bytes.value, own_bytes
            shared.split_slots[0], shared.claim[0] = maximum(split_slots.value, 1), claim
            for job in loop(0, jobs.value):
                shared.progress[job] = 0
            busy, status.value = minimum(threads, jobs.value), 0
            with when(busy == 1):
                ir.call("@thread", VOID, 0, 1, start.address)
            with when(busy > 1):
                parallel_for, thread = problem.address("parallel_for").address, Value("@thread", ADDRESS)
                status.value = -(ir.call(parallel_for.name, I32, 0, busy, 1, thread, start.address) != 0).to(
                    I64
                )
        ir.give(status.value)


def write_ir(kernel: Kernel, variant: Variant, target: Target) -> str:
    with ir.module(target) as module:
        _emit_launch(kernel, variant, _emit_thread(kernel, variant))
    return str(module)
