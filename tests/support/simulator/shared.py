"""Shared memory, and all that works on it asynchronously: barriers, TMA and the tensor cores.

An operation takes effect as it starts. That is sound because no access may start until each one that it
conflicts with is known to be over.
"""

import numpy as np

from .program import current
from .values import KernelFaultError, tile

_WARPGROUP_THREADS = 128


class Stage:
    """The unit in which accesses are tracked: one entry along an allocation's first axis."""

    def __init__(self):
        self._write = self._reads = 0
        self.unfenced = False
        self.barrier = None

    def start_read(self, is_async):
        if not self._write:
            raise KernelFaultError("a race: a read of shared memory that nothing has written")
        if self._write & ~current().running.finished:
            raise KernelFaultError("a race: a read of shared memory may overlap its write")
        if is_async:
            self.require_fence()
        access = current().new_access()
        self._reads |= access
        return access

    def start_write(self):
        if (self._write | self._reads) & ~current().running.finished:
            raise KernelFaultError("a race: a write to shared memory may overlap an earlier access")
        self._write, self._reads = current().new_access(), 0
        return self._write

    def needs_fence(self):
        self.unfenced = True
        current().running.unfenced.add(self)

    def require_fence(self):
        if self.unfenced:
            raise KernelFaultError("a missing fence between a store and an asynchronous access")


class Shared:
    def __init__(self, dtype, numbers, stages):
        self.dtype, self.numbers, self.shape, self._stages = dtype, numbers, list(numbers.shape), stages

    @classmethod
    def allocate(cls, dtype, shape, layout):
        return cls(dtype, np.full(shape, np.nan, np.float32), [Stage() for _ in range(shape[0])])

    @property
    def stage(self):
        (only,) = self._stages
        return only

    def index(self, number):
        if not 0 <= number < len(self._stages):
            raise KernelFaultError(f"there is no stage {number}")
        return Shared(self.dtype, self.numbers[int(number)], [self._stages[number]])

    def permute(self, order):
        return Shared(self.dtype, self.numbers.transpose(order), self._stages)

    def reinterpret(self, dtype, shape, layout):
        return Shared(dtype, self.numbers.reshape(shape), self._stages)

    def load(self, layout):
        current().running.finished |= self.stage.start_read(is_async=False)
        return tile(self.numbers.copy())

    def store(self, numbers):
        current().running.finished |= self.stage.start_write()
        self.stage.needs_fence()
        self.numbers[...] = numbers


def fence_async_shared():
    unfenced = current().running.unfenced
    while unfenced:
        unfenced.pop().unfenced = False


class Barrier:
    """An mbarrier. A phase ends once all have arrived and all expected bytes have landed."""

    def __init__(self, count):
        self._count = self._missing = count
        self._bytes = self._gathered = 0
        self.phase = self.finished = 0

    def signal(self, finished, arrivals=0, nbytes=0):
        self._missing, self._bytes = self._missing - arrivals, self._bytes + nbytes
        self._gathered |= finished
        if self._missing < 0:
            raise KernelFaultError("a race: too many arrivals in one phase of a barrier")
        if self._missing == self._bytes == 0:
            self._missing, self.phase, self.finished = self._count, self.phase ^ 1, self._gathered


def init_barrier(shared, count):
    shared.stage.barrier = Barrier(count)
    shared.stage.needs_fence()


def arrive(shared, nbytes=0):
    current().pause()
    shared.stage.barrier.signal(current().running.finished, 1, nbytes)


def wait(shared, phase):
    barrier = shared.stage.barrier
    current().pause(lambda: barrier.phase != phase)
    current().running.finished |= barrier.finished


def meet(number, threads, waits):
    """`bar.sync` and `bar.arrive`."""
    program = current()
    program.pause()
    partition, arrived = program.running, program.meetings.setdefault(number, {})
    if partition in arrived:
        raise KernelFaultError(f"a race: {partition.name} arrives twice at named barrier {number}")
    arrived[partition] = partition.finished

    def is_full():
        return len(arrived) * _WARPGROUP_THREADS == threads

    if is_full():
        del program.meetings[number]
    if waits:
        program.pause(is_full)
        for finished in arrived.values():
            partition.finished |= finished


def copy_to_shared(descriptor, corner, barrier, target):
    barrier.stage.require_fence()
    access = target.stage.start_write()
    target.numbers[...] = descriptor.read(corner)
    nbytes = descriptor.block_type.nbytes
    current().landings.append(lambda: barrier.stage.barrier.signal(access, nbytes=-nbytes))


def copy_to_global(descriptor, corner, source):
    current().running.stores.append(source.stage.start_read(is_async=True))
    descriptor.write(corner, source.numbers)


def wait_for_stores(pending):
    partition = current().running
    while len(partition.stores) > pending:
        partition.finished |= partition.stores.popleft()


class Product:
    def __init__(self, left, right, accumulator, use_acc=True, *, is_async):
        assert is_async
        self.accesses = current().new_access()
        operands = []
        for operand in (left, right):
            if isinstance(operand, Shared):
                self.accesses |= operand.stage.start_read(is_async=True)
            operands.append(operand.numbers if isinstance(operand, Shared) else np.asarray(operand))
        self.result = tile(tile(np.matmul(*operands, dtype=np.float64)) + (accumulator if use_acc else 0))
        current().running.products.append(self)


def wait_for_products(pending, deps):
    partition = current().running
    while len(partition.products) > pending:
        partition.finished |= partition.products.popleft().accesses
    if any(each is product for each in deps for product in partition.products):
        raise KernelFaultError("a race: a product is read while it is in flight")
    results = [each.result if isinstance(each, Product) else each for each in deps]
    return results if len(results) > 1 else results[0]
