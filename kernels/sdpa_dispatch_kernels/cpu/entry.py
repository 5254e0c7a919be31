"""The functions around a kernel: the one that Python calls, and the one that each of torch's threads runs."""

from .problem import Problem
from .schedule import Kernel, Schedule, Shared, claim_tasks, make_schedule
from .variant import Variant
from .vector import denormals, ir
from .vector.ir import ADDRESS, I8, I32, I64, VOID, Value, Variable, loop, when
from .vector.memory import CACHE_LINE, Pointer, Scratch
from .vector.target import Target

# Scratch memory starts with the schedule and the address of the arguments. Then come the task counter, on a cache
# line of its own, each task's progress, the slots, and each thread's dynamic scratch and tiles.
_COUNTER = ir.round_up(8 * (len(Schedule._fields) + 1), CACHE_LINE)
_PROGRESS = _COUNTER + CACHE_LINE


def write_ir(kernel: Kernel, variant: Variant, target: Target) -> str:
    with ir.module(target) as module:
        _write_thread(kernel, variant)
        _write_launch(kernel, variant)
    return str(module)


def _slots_offset(schedule: Schedule) -> Value:
    return _PROGRESS + ir.round_up(8 * schedule.tasks, CACHE_LINE)


def _thread_offset(schedule: Schedule, thread: Value) -> Value:
    # The size of the tiles is known only once the kernel has been written.
    thread_bytes = schedule.dynamic_bytes + Pointer(Value("@tile_bytes", ADDRESS), I64).load()
    return _slots_offset(schedule) + schedule.slots * schedule.slot_bytes + thread * thread_bytes


def _shared(memory: Pointer, schedule: Schedule) -> Shared:
    return Shared(
        (memory + _COUNTER).view(I64), (memory + _PROGRESS).view(I64), memory + _slots_offset(schedule)
    )


def _write_thread(kernel: Kernel, variant: Variant) -> None:
    with ir.function("run_tasks", [I64, ADDRESS]) as (thread, start):
        memory, words = Pointer(start, I8), len(Schedule._fields)
        schedule = Schedule._make(memory.view(I64)[index] for index in range(words))
        problem = Problem(Pointer(memory.view(ADDRESS)[words], I8), variant)
        dynamic_scratch = memory + _thread_offset(schedule, thread)
        scratch = Scratch(dynamic_scratch + schedule.dynamic_bytes, problem.lanes)
        kernel.run(
            problem,
            scratch,
            dynamic_scratch,
            claim_tasks(problem, kernel, schedule, _shared(memory, schedule), thread),
        )
    ir.define_constant("tile_bytes", scratch.size)
    # torch gives each thread a range of numbers. Inside a parallel region, one thread gets them all.
    with ir.function("thread", [I64, I64, ADDRESS]) as (first, _, start), denormals.flushed():
        ir.call("@run_tasks", VOID, first, start)


def _write_launch(kernel: Kernel, variant: Variant) -> None:
    """The entry point. It returns 0, or the scratch bytes that it needs if it got too few, or -1 if torch fails."""
    with ir.function("launch", [ADDRESS], I64) as (block,):
        problem = Problem(Pointer(block, I8), variant)
        schedule, memory = make_schedule(problem, kernel), problem.address("scratch")
        status = Variable(_thread_offset(schedule, schedule.threads))
        with when(status.value <= problem.integer("scratch_bytes")):
            for index, word in enumerate(schedule):
                memory.view(I64)[index] = word
            memory.view(ADDRESS)[len(schedule)] = block
            shared = _shared(memory, schedule)
            shared.next_task[0] = 0
            for task in loop(0, schedule.tasks):
                shared.progress[task] = 0

            threads, status.value = ir.minimum(schedule.threads, schedule.tasks), 0
            with when(threads == 1):
                ir.call("@thread", VOID, 0, 1, memory.address)
            with when(threads > 1):
                parallel_for, body = problem.address("parallel_for").address, Value("@thread", ADDRESS)
                with when(ir.call(parallel_for.name, I32, 0, threads, 1, body, memory.address) != 0):
                    status.value = -1
        ir.ret(status.value)
