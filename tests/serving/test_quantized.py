import pytest
import torch

import sdpa_dispatch as sd
from support.conformance import conform, operands, usual_dtype

SERVING = ("math", "cpu", "flash")
# The largest error of one value, as a share of the largest value in its group.
STEPS = {"int8": 1 / 254, "uint8": 1 / 255, "int4": 1 / 14, "uint4": 1 / 15, "fp8_e4m3": 1 / 16}


@pytest.mark.parametrize("group_size", [None, 8])
@pytest.mark.parametrize("kind", STEPS)
def test_round_trip(kind, group_size):
    x = torch.randn(2, 3, 11, 32) * torch.logspace(-3, 3, 11)[:, None] + 0.5
    x[0, 0, 0] = 0
    quantized = sd.quantize(x, kind, group_size)
    assert quantized.shape == x.shape and quantized.data.nbytes == x.numel() // (
        2 if kind.endswith("int4") else 1
    )
    assert (quantized.zero_points is not None) == kind.startswith("u")
    groups = (-1, group_size or 32)
    error = (quantized.dequantize() - x).unflatten(-1, groups).abs()
    assert (error <= 1.001 * STEPS[kind] * x.unflatten(-1, groups).abs().amax(-1, keepdim=True)).all()


def test_four_bit_layout():
    byte = torch.tensor([[0x9F]], dtype=torch.uint8)
    assert sd.QuantizedTensor(byte, torch.tensor(2.0), kind="int4").dequantize().tolist() == [[-2, -14]]
    assert sd.QuantizedTensor(
        byte, torch.tensor(2.0), torch.tensor(8), kind="uint4"
    ).dequantize().tolist() == [[14, 2]]


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    ("key_kind", "value_kind"), [("int8", None), (None, "uint8"), ("int4", "fp8_e4m3"), ("fp8_e4m3", "uint4")]
)
@pytest.mark.parametrize("backend", SERVING)
def test_attention_equals_attention_over_the_dequantised(backend, key_kind, value_kind, rows):
    arguments = operands(heads=4, kv_heads=2, rows=rows, keys=150, dim=32)
    for name, kind, group_size in (("key", key_kind, None), ("value", value_kind, 16)):
        if kind:
            arguments[name] = sd.quantize(arguments[name], kind, group_size)
    keywords = {
        "is_causal": True,
        "align": "bottom_right",
        "seqused_k": torch.tensor([150, 61]),
        "return_lse": True,
    }
    conform(backend, usual_dtype(backend), arguments | keywords, gradients=[])


@pytest.mark.parametrize("shape", [(), (2, 1, 1), (2, 2, 23, 1), (1, 2, 1, 16), (23, 4)], ids=str)
@pytest.mark.parametrize("backend", SERVING)
def test_a_users_own_scales_and_zero_points(backend, shape):
    codes = torch.randint(0, 256, (2, 2, 23, 16), dtype=torch.uint8)
    cache = sd.QuantizedTensor(codes, torch.rand(shape) / 50, torch.randint(100, 150, shape), kind="uint8")
    conform(backend, usual_dtype(backend), operands() | {"key": cache, "value": cache}, gradients=[])


@pytest.mark.parametrize("backend", ["math", "cpu"])
def test_with_a_mask_and_repairs(backend):
    cache = sd.quantize(torch.randn(1, 23, 16), "uint4", 8)
    conform(
        backend,
        torch.float32,
        operands() | {"key": cache, "attn_mask": torch.rand(19, 23) < 0.5},
        gradients=[],
    )


@pytest.mark.parametrize("kind", STEPS)
def test_writing_tokens_in_place(kind):
    whole = torch.randn(3, 4, 2, 16)
    cache = sd.quantize(torch.zeros_like(whole), kind, 8)
    address = cache.data.data_ptr()
    cache[:, :2] = whole[:, :2]
    pages, slots = torch.tensor([0, 0, 1, 1, 2, 2]), torch.tensor([2, 3, 2, 3, 2, 3])
    cache.transpose(0, 1)[slots, pages] = whole[pages, slots]
    assert cache.data.data_ptr() == address
    assert torch.equal(cache.dequantize(), sd.quantize(whole, kind, 8).dequantize())


def test_writing_keeps_shared_scales_and_saturates():
    cache = sd.QuantizedTensor(torch.zeros(3, 2, dtype=torch.int8), torch.tensor(0.5), kind="int8")
    cache[1] = torch.tensor([1.0, 1000.0])
    assert cache.dequantize().tolist() == [[0, 0], [1, 63.5], [0, 0]]


@pytest.mark.parametrize(
    "part",
    [
        lambda x: x[:, :, 3],
        lambda x: x[:, :, 3:4],
        lambda x: x.transpose(0, 2)[3],
        lambda x: x[0][:, 3].to("cpu"),
    ],
)
def test_writing_through_a_view_leaves_the_other_tokens(part):
    codes = torch.randint(-127, 127, (1, 2, 8, 16), dtype=torch.int8)
    cache = sd.QuantizedTensor(codes, torch.full((1, 2, 1, 1), 0.5), kind="int8")
    expected = cache.dequantize().index_fill(2, torch.tensor(3), 2.0)
    slot = part(cache)
    slot[:] = torch.full(slot.shape, 2.0)
    assert torch.equal(cache.dequantize(), expected)


def test_to_a_dtype_changes_what_it_stands_for():
    cache = sd.quantize(torch.randn(4, 8), "int8")
    assert torch.equal(cache.to(torch.float16).dequantize(), cache.dequantize(torch.float16))
    with pytest.raises(ValueError, match="floating-point values, got int32"):
        cache.to(torch.int32)


def test_gradients_are_given_by_math_or_refused_by_name():
    arguments = operands()
    arguments["value"] = sd.quantize(arguments["value"], "int8")
    conform(None, torch.float32, arguments, ["query"])
    arguments["query"].requires_grad_()
    assert sd.explain(**arguments).rejections[sd.SDPBackend.CPU_ATTENTION][0].check == "gradient"
    arguments["key"] = sd.quantize(arguments["key"].requires_grad_(), "int8")
    with pytest.raises(RuntimeError, match="key is quantised, and no gradient"):
        sd.scaled_dot_product_attention(**arguments)


CODES = torch.zeros(2, 5, 8, dtype=torch.int8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sd.quantize(torch.zeros(4, 8), "int3"), "'int3'.*int8, uint8, int4, uint4, fp8_e4m3"),
        (lambda: sd.quantize(torch.zeros(4, 8), "int8", 3), "group_size.*head dim 8, got 3"),
        (lambda: sd.quantize(torch.zeros(4, 7), "int4"), "even head dim, got 7"),
        (lambda: sd.quantize(CODES, "int8"), "floating-point"),
        (lambda: sd.QuantizedTensor(CODES, torch.ones(1), kind="uint8"), "uint8 tensor.*got 3-D int8"),
        (lambda: sd.QuantizedTensor(CODES, torch.ones(2, 5), kind="int8"), r"scales of shape \(2, 5\)"),
        (
            lambda: sd.QuantizedTensor(CODES, torch.ones(1), torch.ones(3), kind="int8"),
            "zero_points of shape",
        ),
        (lambda: sd.quantize(torch.zeros(4, 8), "int8")[:, :4], "whole head dim"),
        (lambda: sd.quantize(torch.zeros(4, 8), "int8").__setitem__(0, torch.zeros(7)), r"\(8,\).*\(7,\)"),
    ],
)
def test_refused(make, message):
    with pytest.raises(RuntimeError, match=message):
        make()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", STEPS)
def test_the_largest_numbers_stay_finite(kind, dtype):
    most = torch.finfo(dtype).max
    x = torch.tensor([[most, -most, 1, 3], [most, 0, 1, 3], [-most, most / 3, 0, 0]], dtype=dtype)
    stored = sd.quantize(x, kind)
    appended = sd.quantize(torch.zeros_like(x), kind)
    appended[:] = x
    for each in (stored, appended):
        assert ((each.dequantize().double() - x.double()).abs() <= 2.1 * STEPS[kind] * most).all()
