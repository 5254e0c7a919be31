"""Tensors in memory of a test's choosing: against guard pages, or spread over gigabytes that stay untouched."""

import contextlib
import ctypes
import mmap
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sdpa_dispatch import QuantizedTensor
from sdpa_dispatch_kernels.call import Call, Packing
from sdpa_dispatch_kernels.cpu import launch

JUNK = 0xFF  # NaN in every float, and -1 in every integer
_LINUX_NO_RESERVE = 0x4000


def forbid_page(address):
    status = ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), 0)
    assert status == 0


def guarded_bytes(count, side):
    """Junk whose "start" or "end" touches a page that may be neither read nor written."""
    page = mmap.PAGESIZE
    inside = -(-count // page) * page
    whole = torch.frombuffer(mmap.mmap(-1, inside + 2 * page, mmap.MAP_PRIVATE), dtype=torch.uint8)
    whole.fill_(JUNK)
    forbid_page(whole.data_ptr())
    forbid_page(whole.data_ptr() + page + inside)
    first = page if side == "start" else page + inside - count
    return whole[first : first + count]


def laid_out_like(tensor, take_bytes):
    elements = 1 + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return take_bytes(elements * tensor.itemsize).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def spread_like(tensor, axis):
    """Its last index on this axis lies past 2**31 elements. Linux only."""
    if tensor.dim() < 4 or tensor.shape[axis] == 1:
        return torch.empty_like(tensor)
    strides = list(tensor.contiguous().stride())
    strides[axis] = 2**31 // (tensor.shape[axis] - 1) + tensor.numel()
    return laid_out_like(
        torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="meta"), _sparse
    )


def _sparse(count):
    memory = mmap.mmap(-1, count, mmap.MAP_PRIVATE | _LINUX_NO_RESERVE)
    with contextlib.suppress(OSError):  # A kernel with no huge pages refuses the advice.
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def moved(thing, empty_like):
    """A copy of a tensor, or of all those in a call."""
    if isinstance(thing, Tensor):
        return empty_like(thing).copy_(thing)
    if isinstance(thing, QuantizedTensor):
        parts = (moved(part, empty_like) for part in thing.parts())
        return QuantizedTensor(*parts, kind=thing.kind, dtype=thing.dtype)
    if hasattr(thing, "with_tensors"):
        return thing.with_tensors(lambda tensor: moved(tensor, empty_like))
    if isinstance(thing, Call | Packing):
        return thing._make(moved(field, empty_like) for field in thing)
    return thing


class _Allocator(TorchFunctionMode):
    def __init__(self, empty_like, take_scratch):
        super().__init__()
        self._empty_like, self._take_scratch, self.kinds_taken = empty_like, take_scratch, set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function not in (Tensor.new_empty, Tensor.new_zeros):
            return result
        if result.dtype == torch.uint8:
            self.kinds_taken.add("scratch")
            return self._take_scratch(result.numel())
        self.kinds_taken.add("result")
        return self._empty_like(result) if function is Tensor.new_empty else self._empty_like(result).zero_()


@contextlib.contextmanager
def allocating(empty_like, take_scratch):
    """Inside, the passes get their results and all their scratch from these."""
    with (
        mock.patch.object(launch, "KEPT_SCRATCH_BYTES", 0),
        _Allocator(empty_like, take_scratch) as allocator,
    ):
        yield
    assert allocator.kinds_taken == {"result", "scratch"}, "the passes now allocate in another way"
