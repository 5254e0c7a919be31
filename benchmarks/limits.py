"""What the processor can do at best on torch's threads, which dense and decode rows are measured against."""

import struct
from functools import partial

import torch

from sdpa_dispatch_kernels.cpu import host
from sdpa_dispatch_kernels.cpu.vector import compiler, ir
from sdpa_dispatch_kernels.cpu.vector.ir import ADDRESS, F32, I32, I64, Value, Variable, fma, loop
from sdpa_dispatch_kernels.cpu.vector.memory import Pointer

from .turns import duration

_SUMS, _STEPS = 12, 2**22  # enough sums that no multiply-add waits for another
_STREAMS, _READ_BYTES = 4, 512 * 2**20  # more than the caches hold
_TRIES = 12


def multiply_add_rate():
    """In FLOP/s of float32, with a multiply-add as two. Nothing leaves the registers."""

    def multiply(own, count, lanes):
        factor, sums = own.load(lanes), [Variable((own + index).load(lanes)) for index in range(_SUMS)]
        for _ in loop(0, _STEPS):
            for each in sums:
                each.value = fma(factor, factor, each.value)
        return sums

    threads, lanes = torch.get_num_threads(), compiler.host().vector_bytes // 4
    return 2 * threads * _STEPS * _SUMS * lanes / _least_seconds(multiply, torch.ones(threads, 1024))


def read_bandwidth():
    """From main memory, in bytes/s. Several streams at once draw more than one does."""

    def read(own, count, lanes):
        sums, length = [Variable(own.load(lanes)) for _ in range(_STREAMS)], count // _STREAMS
        for place in loop(0, length, lanes):
            for stream, each in enumerate(sums):
                each.value += (own + stream * length + place).load(lanes)
        return sums

    threads = torch.get_num_threads()
    data = torch.ones(threads, _READ_BYTES // threads // 4096 * 1024)
    return data.nbytes / _least_seconds(read, data)


def _least_seconds(body, data):
    """Each thread runs `body` on its row of `data`, and stores the sums that it returns."""
    target, (threads, count) = compiler.host(), data.shape

    with ir.module(target) as module:
        with ir.function("thread", [I64, I64, ADDRESS]) as (first, stop, block):
            rows, length = Pointer(Pointer(block, ADDRESS)[0], F32), Pointer(block, I64)[1]
            for thread in loop(first, stop):
                own = rows + thread * length
                own[0] = sum(each.value for each in body(own, length, target.vector_bytes // 4)) * 0 + 1
        with ir.function(compiler.ENTRY, [ADDRESS], I64) as (block,):
            parallel_for, thread = Pointer(block, ADDRESS)[3], Value("@thread", ADDRESS)
            ir.ret(ir.call(parallel_for.name, I32, 0, Pointer(block, I64)[2], 1, thread, block).to(I64))
    entry = compiler.load(str(module), target, module.__str__)
    run = partial(entry, struct.pack("4q", data.data_ptr(), count, threads, host.PARALLEL_FOR))
    return min(duration(run, "cpu")[0] for _ in range(_TRIES))
