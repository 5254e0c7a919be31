"""The kernels' conversions and elementary functions, each by itself."""

import math
import platform
import struct

import pytest
import torch

from sdpa_dispatch_kernels.cpu.vector import arithmetic, compiler, denormals, elementary, formats, ir
from sdpa_dispatch_kernels.cpu.vector.memory import Pointer
from sdpa_dispatch_kernels.cpu.vector.target import Target

_LANES = 8


@pytest.fixture(params=["host", "x86-64"])
def target(request, tmp_path, monkeypatch):
    monkeypatch.setenv("SDPA_CACHE_DIR", str(tmp_path))
    if request.param == "host":
        return compiler.host()
    if platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("needs an x86-64 processor")
    return Target.of(compiler.host().triple, "x86-64", "")


def mapped(function, source, dtype, target):
    """Reads the source, applies the function and writes `dtype`, in the kernels' floating-point mode."""
    padded = torch.cat([source.view(torch.uint8), torch.zeros(_LANES * 8, dtype=torch.uint8)])
    result = torch.empty(len(source) + _LANES, dtype=dtype)
    with ir.module(target) as module:
        with ir.function("apply", [ir.ADDRESS]) as (block,):
            old, new = (
                Pointer(Pointer(block, ir.ADDRESS)[index], formats.STORED[each])
                for index, each in enumerate((source.dtype, dtype))
            )
            for first in ir.loop(0, len(source), _LANES):
                values = function(formats.read(old + first, source.dtype, _LANES, _LANES))
                formats.write(new + first, dtype, _LANES, values)
        with ir.function(compiler.ENTRY, [ir.ADDRESS], ir.I64) as (block,):
            with denormals.flushed():
                ir.call("@apply", ir.VOID, block)
            ir.ret(ir.constant(0))
    compiler.load(str(module), target, lambda: str(module))(
        struct.pack("2Q", padded.data_ptr(), result.data_ptr())
    )
    return result[: len(source)]


def assert_converts_as_torch(source, dtype, target):
    found, expected = mapped(lambda values: values, source, dtype, target), source.to(dtype)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit() | found.isnan(), expected.signbit() | expected.isnan())


def every_value(dtype):
    half = 2 ** (8 * dtype.itemsize - 1)
    return torch.arange(-half, half).to(torch.int8 if dtype.itemsize == 1 else torch.int16).view(dtype)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.uint8]
)
def test_reading_every_value(dtype, target):
    assert_converts_as_torch(every_value(dtype), torch.float32, target)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_writing_every_value_every_tie_and_their_neighbours(dtype, target):
    values = every_value(dtype).double()
    ties = (values[1:] + values[:-1]) / 2
    beyond = torch.tensor([65520.0, -65520.0, 65536.0, 1e30, 3.4e38, -3.4e38, 1e-30])
    bits = torch.cat([values.float(), ties.float(), beyond]).view(torch.int32)
    assert_converts_as_torch(torch.cat([bits - 1, bits, bits + 1]).view(torch.float32), dtype, target)


def _sizes(least, most):
    return torch.logspace(math.log10(least), math.log10(most), 20_000, dtype=torch.float64)


FUNCTIONS = {
    "exp": -_sizes(1e-10, 60),
    "exp2": -_sizes(1e-10, 100),
    "log2": torch.cat([1 + _sizes(1e-6, 1), _sizes(2, 1e30)]),
    "tanh": torch.cat([_sizes(1e-20, 1e3), -_sizes(1e-20, 1e3)]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementary_functions_against_float64(name, dtype, target):
    x = FUNCTIONS[name].to(dtype)
    exact = getattr(torch, name)(x.double())
    error = (mapped(getattr(elementary, name), x, dtype, target) / exact - 1).abs() / torch.finfo(dtype).eps
    # Rounding x itself moves exp by |x| / 2 of these units, and so may rounding `x * log2(e)`.
    assert (error / (3 + x.abs() * (name == "exp"))).max() <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_values_that_softmax_needs_exactly(dtype, target):
    lowest, inf, nan = torch.finfo(dtype).min, math.inf, math.nan
    for function, x, expected in [
        (elementary.exp, [0, -0.0, -inf, lowest, -750, -1e4, nan], [1, 1, 0, 0, 0, 0, nan]),
        (elementary.exp2, [0, -1, -20, -inf, lowest, nan], [1, 0.5, 2**-20, 0, 0, nan]),
        (elementary.log2, [1, 2, 2**20, nan], [0, 1, 20, nan]),
        (elementary.tanh, [0, inf, -inf, lowest, 50, nan], [0, 1, -1, -1, 1, nan]),
    ]:
        found = mapped(function, torch.tensor(x, dtype=dtype), dtype, target)
        torch.testing.assert_close(found, torch.tensor(expected, dtype=dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_functions_of_a_score_mod_over_their_whole_domain(dtype, target):
    sizes = torch.cat([torch.logspace(-30, 30, 400, dtype=dtype), torch.arange(0, 80, 0.25).to(dtype)])
    values = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan])])
    whole = {"floor": torch.floor, "ceil": torch.ceil, "trunc": torch.trunc, "nearest": torch.round}
    for name, exact in whole.items():
        assert_equal(mapped(getattr(arithmetic, name), values, dtype, target), exact(values), 0)
    # An exponential's error grows with its argument, as it does with that argument's rounding.
    moderate = torch.cat([values[~((values.abs() > 80) & (values.abs() < 1e4))], values.new_tensor([88.5])])
    for name, ulps in {"exp": 32, "exp2": 3, "expm1": 32, "sigmoid": 32}.items():
        found = mapped(getattr(arithmetic, name), moderate, dtype, target)
        assert_equal(found, getattr(torch, name)(moderate.double()), ulps)
    for name in ("log", "log2", "log10", "log1p"):
        found = mapped(getattr(arithmetic, name), values, dtype, target)
        assert_equal(found, getattr(torch, name)(values.double()), 0 if dtype == torch.float32 else 3)
    bases = values[((values.abs() > 1e-9) & (values.abs() < 1e9)) | (values == 0) | ~values.isfinite()]
    for exponent in (0.0, 1.5, -3.0, 2.0):
        found = mapped(lambda x: arithmetic.power(*ir.promote(x, exponent)), bases, dtype, target)  # noqa: B023
        assert_equal(found, bases.double() ** exponent, 1 if dtype == torch.float32 else 64)


def assert_equal(found, exact, ulps):
    rtol = ulps * torch.finfo(found.dtype).eps
    torch.testing.assert_close(found, exact.to(found.dtype), rtol=rtol, atol=0, equal_nan=True)
