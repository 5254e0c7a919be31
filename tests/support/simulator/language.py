"""Stand-ins for the modules of Triton that the kernels import. One language serves for `tl` and `gl`."""

import inspect
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from . import shared
from .memory import Buffer, Pointer, TensorDescriptor
from .program import Program, current
from .values import Integer, tile


class Function:
    """What `jit` makes."""

    def __init__(self, function):
        self._function, self.__name__ = function, function.__name__
        self.arg_names = list(inspect.signature(function).parameters)

    def __call__(self, *arguments, **keywords):
        return self._function(*arguments, **keywords)

    def __getitem__(self, grid):
        def launch(*arguments, num_warps, enable_fp_fusion, **constants):
            assert grid[0] > 0 and grid[1:] == (1, 1) and not enable_fp_fusion
            kernel = partial(self._function, *map(_on_device, arguments), **constants)
            for index in range(grid[0]):
                Program(index, grid[0], num_warps).run(kernel)

        return launch


def _on_device(argument):
    if isinstance(argument, tuple):
        return argument._make(map(_on_device, argument))
    if isinstance(argument, torch.Tensor):
        return Pointer(Buffer(argument))
    if isinstance(argument, float):
        with np.errstate(over="ignore"):
            return np.float32(argument)
    return Integer(argument) if isinstance(argument, int) else argument


def _elementwise(for_tiles, for_integers):
    def function(*operands):
        if not all(isinstance(each, int | np.bool_) for each in operands):
            return tile(for_tiles(*operands))
        result = for_integers(*operands)
        return result if isinstance(result, Integer) else Integer(result)

    return function


def _fma(a, b, c):
    return tile(np.asarray(a, np.float64) * np.asarray(b, np.float64) + c)


def _approximate_tanh(x):
    """With all the error that PTX allows, 2 ** -11 of the result."""
    fraction, exponent = np.frexp(np.tanh(x))
    return np.ldexp(np.round(fraction * 2048) / 2048, exponent)


_INSTRUCTIONS = {
    "mul.rn.f32": np.multiply,
    "tanh.approx.f32": _approximate_tanh,
    "cvt.rn.bf16x2.f32": lambda x: x.to(torch.bfloat16),
    "cvt.rn.f16x2.f32": lambda x: x.to(torch.float16),
    "mov.b32": lambda x: x,
}


def _assembly(text, constraints, operands, dtype, is_pure, pack):
    if barrier := re.match(r"bar\.(sync|arrive) (\d+), (\d+);", text):
        return shared.meet(int(barrier[2]), int(barrier[3]), waits=barrier[1] == "sync")
    return tile(_INSTRUCTIONS[text.split()[0]](*operands))


def _warp_specialize(partitions, warps, registers):
    current().specialize([partial(function, *arguments) for function, arguments in partitions])


def _unmodelled(*arguments, **keywords):
    return None


class _Module(SimpleNamespace):
    """Any other name may appear in an annotation, or in a function that is never called."""

    def __getattr__(self, name):
        return type(name, (), {"__init__": partial(_refuse, name)})


def _refuse(name, *arguments, **keywords):
    raise NotImplementedError(f"the simulator has no {name}")


_LAYOUTS = ("Blocked", "DotOperand", "NVMMADistributed", "NVMMAShared", "Slice")
_language = _Module(
    **{name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "int32", "int64")},
    **{f"{name}Layout": _unmodelled for name in _LAYOUTS},
    abs=np.abs,
    allocate_shared_memory=shared.Shared.allocate,
    arange=lambda start, end, layout: tile(np.arange(start, end)),
    cast=lambda x, dtype: x.to(dtype),
    cdiv=lambda a, b: Integer(a + b - 1) // b,
    constexpr=lambda value: value,
    convert_layout=lambda x, layout, assert_trivial: x,
    exp2=np.exp2,
    fma=_fma,
    inline_asm_elementwise=_assembly,
    load=Pointer.load,
    log2=np.log2,
    # These two pass over NaN, as the GPU's do.
    max=np.fmax.reduce,
    maximum=_elementwise(np.fmax, max),
    minimum=_elementwise(np.fmin, min),
    num_programs=lambda axis: Integer(current().grid),
    num_warps=lambda: current().warps,
    program_id=lambda axis: Integer(current().index),
    static_range=range,
    store=Pointer.store,
    sum=np.sum,
    to_tensor=Integer,
    warp_specialize=_warp_specialize,
    where=_elementwise(np.where, lambda condition, a, b: a if condition else b),
    zeros=lambda shape, dtype, layout: tile(np.zeros(shape)),
)
_hopper = _Module(
    fence_async_shared=shared.fence_async_shared,
    mbarrier=_Module(
        MBarrierLayout=_unmodelled,
        arrive=shared.arrive,
        expect=shared.arrive,
        init=shared.init_barrier,
        wait=shared.wait,
    ),
    tma=_Module(
        async_load=shared.copy_to_shared,
        async_store=shared.copy_to_global,
        store_wait=shared.wait_for_stores,
    ),
    warpgroup_mma=shared.Product,
    warpgroup_mma_wait=shared.wait_for_products,
)
_compiler = _Module(
    __version__="simulated", constexpr_function=lambda function: function, jit=Function, language=_language
)
STAND_INS = {
    "triton": _compiler,
    "triton.language": _language,
    "triton.runtime": _Module(),
    "triton.experimental": _Module(gluon=_compiler),
    "triton.experimental.gluon": _compiler,
    "triton.experimental.gluon.language.nvidia.hopper": _hopper,
    "triton.experimental.gluon.nvidia.hopper": _Module(TensorDescriptor=TensorDescriptor),
    "sdpa_dispatch_kernels.common.interpreter": _Module(INTERPRETED=True),
}
