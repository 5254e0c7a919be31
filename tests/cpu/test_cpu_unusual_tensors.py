"""Tensors whose values are not at their address, or not what forward saved; and the caller's floating-point mode."""

from random import Random

import pytest
import torch
from torch.utils._pytree import tree_map_only

import sdpa_dispatch as sd

from . import direct
from .direct import assert_same


class Wrapper(torch.Tensor):
    """Has no storage, like DTensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, strides=inner.stride(), storage_offset=inner.storage_offset(), dtype=inner.dtype
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        arguments, keywords = unwrapped((arguments, keywords or {}))
        return tree_map_only(torch.Tensor, cls, function(*arguments, **keywords))


def unwrapped(tree):
    return tree_map_only(Wrapper, lambda each: each.inner, tree)


def _zeros(tensor, offset):
    zeros = torch._efficientzerotensor(tensor.numel() + offset)[offset:].view(tensor.shape)
    return zeros, torch.zeros_like(tensor)


# Each gives an unusual tensor, and a plain one with the same values.
FORMS = {
    "negated": lambda tensor: (torch._neg_view(-tensor), tensor),
    "zeros": lambda tensor: _zeros(tensor, 0),
    "a slice of zeros": lambda tensor: _zeros(tensor, 8),
    "wrapped": lambda tensor: (Wrapper(tensor.clone()), tensor),
    "a wrapped slice": lambda tensor: (Wrapper(torch.stack([tensor, tensor])[1]), tensor),
}


@pytest.fixture(autouse=True)
def on_cpu():
    with sd.sdpa_kernel("cpu"):
        yield


def operands(rows):
    lengths = {"query": rows, "key": 40, "value": 40}
    return {name: torch.randn(2, 2, length, 32) for name, length in lengths.items()}


def both_passes(grad_out, **arguments):
    leaves = {name: arguments[name].detach().requires_grad_() for name in ("query", "key", "value")}
    out = sd.scaled_dot_product_attention(**arguments | leaves)
    return unwrapped([out, *torch.autograd.grad(out, list(leaves.values()), grad_out)])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("name", ["query", "key", "value", "attn_mask", "sinks", "grad_out"])
def test_as_an_input_or_as_the_outputs_gradient(form, rows, name):
    extras = {"attn_mask": torch.randn(rows, 40), "sinks": torch.randn(2)}
    arguments = operands(rows) | {"grad_out": torch.randn(2, 2, rows, 32)}
    unusual, plain = (arguments | {name: each} for each in FORMS[form]((arguments | extras)[name]))
    expected = both_passes(**plain)
    assert_same(both_passes(**unusual), expected)
    del unusual["grad_out"]
    assert_same([unwrapped(sd.scaled_dot_product_attention(**unusual))], expected[:1])


def _unpacking(unpack):
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpack)


@pytest.mark.parametrize("form", ["negated", "wrapped", "a wrapped slice"])
def test_from_a_saved_tensor_hook(form):
    arguments = operands(20) | {"grad_out": torch.randn(2, 2, 20, 32)}
    with _unpacking(lambda tensor: FORMS[form](tensor)[0]):
        found = both_passes(**arguments)
    assert_same(found, both_passes(**arguments))


CHANGES = {
    "half": lambda tensor: tensor.half() if tensor.is_floating_point() else tensor,
    "double": lambda tensor: tensor.double() if tensor.is_floating_point() else tensor,
    "fewer rows": lambda tensor: tensor[:, :, :5] if tensor.shape[2:] == (20, 32) else tensor,
    "narrow lengths": lambda tensor: tensor if tensor.is_floating_point() else tensor.short(),
    "no lengths": lambda tensor: tensor[:0] if tensor.dim() == 1 and tensor.dtype == torch.int64 else tensor,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_hook_that_returns_another_dtype_or_shape(change):
    with (
        _unpacking(CHANGES[change]),
        pytest.raises(RuntimeError, match="come back with another shape or dtype"),
    ):
        both_passes(torch.randn(2, 2, 20, 32), **operands(20), seqused_k=torch.tensor([7, 30]))


def test_scales_and_zero_points_of_rare_dtypes():
    query, codes = torch.randn(1, 2, 1, 32), torch.randint(16, (1, 2, 40, 32), dtype=torch.uint8)
    scales, zero_points = 0.5 ** torch.randint(1, 4, (1, 2, 40, 1)), torch.full((1,), 8.0)
    rare, usual = (
        sd.QuantizedTensor(codes, scales.to(first), zero_points.to(second), kind="uint8", dtype=torch.float32)
        for first, second in ((torch.float8_e8m0fnu, torch.uint16), (torch.float32, torch.float32))
    )
    assert_same(*([sd.scaled_dot_product_attention(query, each, each)] for each in (rare, usual)))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("flushes", [False, True])
def test_each_threads_denormal_mode_is_restored(threads, flushes):
    call = direct.draw_call(direct.Features(), Random(0), 2, 4, 1, 200, 200)._replace(seqused_k=None)
    smallest = torch.ones(2**18, dtype=torch.int32).view(torch.float32)  # enough for each thread to get some

    def survivors():
        return int((smallest * 2).view(torch.int32).count_nonzero())

    with direct.threads(threads):
        assert survivors() == len(smallest)  # This also starts the threads, which inherit the mode.
        try:
            if not torch.set_flush_denormal(flushes):
                pytest.skip("torch cannot set this processor's mode")
            before = survivors()
            direct.run(direct.passes_with(), call, direct.upstream_of(call))
            assert survivors() == before
            assert (before < len(smallest)) == flushes
        finally:
            torch.set_flush_denormal(False)
