"""Makes Triton's interpreter a stricter and truer stand-in for a GPU. It rests on private interfaces."""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

# numpy has none of these, so the interpreter holds their bits in unsigned integers.
_HELD_AS_BITS = {
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}


def _widened(handle):
    dtype = _HELD_AS_BITS.get(handle.dtype.scalar)
    if dtype is None:
        return handle
    return TensorHandle(torch.from_numpy(np.array(handle.data)).view(dtype).float().numpy(), tl.float32)


def _rounded(numbers, triton_dtype):
    dtype = _HELD_AS_BITS[triton_dtype]
    numbers = torch.from_numpy(np.array(numbers, dtype=np.float32))
    if dtype.itemsize == 1:
        # A GPU saturates on the way to 8 bits.
        numbers = numbers.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    bits = torch.uint8 if dtype.itemsize == 1 else torch.uint16
    return TensorHandle(numbers.to(dtype).view(bits).numpy(), triton_dtype)


@functools.cache
def mend_low_precision_floats():
    """Has the interpreter compute on bfloat16 and fp8 values, where it would compute on their bits.

    Reductions are not mended: a kernel must widen a tile before it sums it.
    """
    builder = InterpreterBuilder
    stock_cast, stock_convert = builder.cast_impl, builder.create_fp_to_fp
    stock_unary, stock_binary = builder.unary_op, builder.binary_op

    def cast(self, source, target):
        if target.scalar in _HELD_AS_BITS:
            return _rounded(_widened(source).data, target.scalar)
        return stock_cast(self, _widened(source), target)

    def convert(self, source, target, rounding):
        if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
            return stock_convert(self, source, target, rounding)
        return cast(self, source, target)

    def like(operand, result):
        if operand.dtype.scalar in _HELD_AS_BITS and result.data.dtype != bool:
            return _rounded(result.data, operand.dtype.scalar)
        return result

    def dot(self, x, y, accumulator, *_):
        # Matrix units sum a dot product alike whatever the tile's shape or orientation, and backward relies on
        # that. BLAS does not, so it sums in float64 here.
        product = _widened(x).data.astype(np.float64) @ _widened(y).data.astype(np.float64)
        return TensorHandle(product.astype(np.float32) + accumulator.data, accumulator.dtype.scalar)

    builder.cast_impl, builder.create_fp_to_fp = cast, convert
    builder.unary_op = lambda self, x, op: like(x, stock_unary(self, _widened(x), op))
    builder.binary_op = lambda self, x, y, op: like(x, stock_binary(self, _widened(x), _widened(y), op))
    builder.create_dot = dot
    builder.get_bf16 = lambda self, number: _rounded([number], tl.bfloat16)


class _Extent:
    """The addresses of a tensor's elements. The gaps of a strided view are not among them."""

    def __init__(self, tensor):
        self.start, self.step = tensor.data_ptr(), tensor.element_size()
        layout = [
            (size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride
        ]
        sizes, strides = [size for size, _ in layout], [stride for _, stride in layout]
        owned = torch.zeros(1 + sum((size - 1) * stride for size, stride in layout), dtype=torch.bool)
        owned.as_strided(sizes, strides).fill_(True)
        self.owned = owned.numpy()
        self.end = self.start + self.step * self.owned.size

    def holds(self, addresses, lowest, highest):
        inside = self.start <= lowest and highest < self.end
        return inside and self.owned[(addresses - self.start) // self.step].all()


def _tensors_in(argument):
    if isinstance(argument, torch.Tensor):
        yield argument
    elif isinstance(argument, tuple | list):
        for member in argument:
            yield from _tensors_in(member)


@contextlib.contextmanager
def watched_accesses(on_launch, on_access):
    """Calls `on_launch(name, tensors)` for each kernel, and `on_access(kind, addresses)` before each load,
    store or atomic with the addresses of its unmasked lanes."""
    stock_prepare = GridExecutor._init_args_hst

    def prepare(self, arguments, keywords):
        arguments, keywords = stock_prepare(self, arguments, keywords)
        on_launch(self.fn.__name__, list(_tensors_in([arguments, list(keywords.values())])))
        return arguments, keywords

    def watch(kind, method, pointers_at, mask_at):
        stock = getattr(InterpreterBuilder, method)

        def access(self, *arguments, **keywords):
            pointers, mask = arguments[pointers_at].data, arguments[mask_at].data
            addresses = pointers[np.broadcast_to(mask, pointers.shape).astype(bool)].astype(np.int64)
            if addresses.size:
                on_access(kind, addresses)
            return stock(self, *arguments, **keywords)

        return mock.patch.object(InterpreterBuilder, method, access)

    with (
        mock.patch.object(GridExecutor, "_init_args_hst", prepare),
        watch("load", "create_masked_load", 0, 1),
        watch("store", "create_masked_store", 0, 2),
        watch("atomic", "create_atomic_rmw", 1, 3),
    ):
        yield


def _checked_bounds():
    extents = []

    def on_launch(name, tensors):
        extents[:] = [_Extent(tensor) for tensor in tensors if tensor.numel()]

    def on_access(kind, addresses):
        lowest, highest = addresses.min(), addresses.max()
        if not any(extent.holds(addresses, lowest, highest) for extent in extents):
            raise IndexError(f"out-of-bounds {kind} in program {interpreter.interpreter_builder.grid_idx}")

    return watched_accesses(on_launch, on_access)


def _poisoned(owner, name):
    allocate = getattr(owner, name)

    def allocate_poisoned(*arguments, **keywords):
        buffer = allocate(*arguments, **keywords)
        if type(buffer) is torch.Tensor and not buffer.is_nested and buffer.layout == torch.strided:
            if buffer.is_floating_point():
                buffer.detach().fill_(torch.nan)
            elif not buffer.is_complex():
                buffer.fill_(True if buffer.dtype == torch.bool else torch.iinfo(buffer.dtype).max // 3)
        return buffer

    return mock.patch.object(owner, name, allocate_poisoned)


@contextlib.contextmanager
def _language_patched_once():
    """The interpreter patches `triton.language` anew on each call of a device function, which is most of its
    running time. Once in a launch for each module that is patched has the same effect."""
    stock_patch, stock_launch = interpreter._patch_lang, GridExecutor.__call__
    scopes = {}

    @functools.cache
    def languages_of(function):
        return frozenset(each for each in function.__globals__.values() if each is tl or each is tl.core)

    def patch(function):
        patched = languages_of(function)
        if patched not in scopes:
            scopes[patched] = stock_patch(function)
        return scopes[patched]

    def launch(self, *arguments, **keywords):
        scopes.clear()
        # A GPU makes infinities and NaN in silence, and the kernels count on that.
        with np.errstate(all="ignore"):
            return stock_launch(self, *arguments, **keywords)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch),
        mock.patch.object(GridExecutor, "__call__", launch),
    ):
        yield


def _no_overflow_analysis():
    """The interpreter repeats all integer arithmetic in 64 bits, for an assertion that it then skips."""
    builder = interpreter.interpreter_builder
    return mock.patch.object(
        builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
    )


@functools.cache
def _remember_types():
    """The interpreter works out each value's type and shape afresh, which is a third of its time."""
    stock_block, stock_tensor, stock_dtype = (
        tl.block_type.__init__,
        tl.tensor.__init__,
        interpreter._get_np_dtype,
    )
    blocks, tensors, dtypes = {}, {}, {}

    def block(self, element, shape):
        key = element.name, *(int(getattr(size, "value", size)) for size in shape)
        if key not in blocks:
            stock_block(self, element, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            stock_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def numpy_dtype(type):
        return dtypes[type.name] if type.name in dtypes else dtypes.setdefault(type.name, stock_dtype(type))

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, numpy_dtype


@contextlib.contextmanager
def quickly():
    """The same results in a fraction of the interpreter's time."""
    _remember_types()
    with _language_patched_once(), _no_overflow_analysis():
        yield


@contextlib.contextmanager
def checked_memory():
    """An interpreted kernel raises when it touches anything but an element of one of its arguments, and
    fresh buffers hold NaN or a large integer, so that an element which nothing wrote shows in the result."""
    with (
        _checked_bounds(),
        _poisoned(torch, "empty"),
        _poisoned(torch, "empty_like"),
        _poisoned(torch.Tensor, "new_empty"),
        _poisoned(torch.Tensor, "new_empty_strided"),
    ):
        yield
