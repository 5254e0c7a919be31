"""Peak memory, from the allocator's own record."""

import pytest
import torch

import sdpa_dispatch as sd
from benchmarks import memory
from sdpa_dispatch.quantization import KINDS, quantize

from .cases import attend, by_backend, make_call, output_gradient

pytestmark = pytest.mark.usefixtures("backend", "scratch_on_record")

MIB = 2**20


@pytest.fixture(autouse=True)
def one_thread():
    """Each thread has buffers of its own."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def peak_bytes(run):
    return memory.peak_bytes(run, "cpu")


def training_peak(tokens, case):
    fields = {
        "dropout": {"dropout_p": 0.1, "right": 0},
        "value dim": {"dim": 8, "value_dim": 3, "right": 0},
        "learned bias per key": {"mask": torch.zeros(1, 1, 1, tokens)},
        "padding and causal": {"mask": (torch.arange(tokens) > 9).expand(1, 1, tokens, tokens), "right": 0},
        "soft cap and ALiBi": {"softcap": 9.0, "alibi_slopes": torch.ones(1), "right": 0},
    }[case]
    call = make_call(1, 1, tokens, tokens, **fields)
    grad_out = output_gradient(call)
    return peak_bytes(lambda: by_backend(call, grad_out, mask_grad=case == "learned bias per key"))


def test_the_record_sees_temporaries():
    assert peak_bytes(lambda: [torch.ones(MIB).sum() for _ in range(3)]) == pytest.approx(4 * MIB, rel=0.01)


@pytest.mark.parametrize(
    "case", ["dropout", "value dim", "learned bias per key", "padding and causal", "soft cap and ALiBi"]
)
def test_training_grows_linearly(case):
    short, long = training_peak(3000, case), training_peak(12000, case)
    assert long < 6 * short  # quadratic growth would be 16 times
    assert long < 12000**2 * 4 / 8


def test_a_bool_mask_is_converted_a_part_at_a_time():
    mask = torch.rand(1, 1, 6000, 6000) < 0.5
    call = make_call(1, 1, 6000, 6000, mask=mask)
    assert peak_bytes(lambda: attend(call, return_lse=False)) < mask.numel() * 4 / 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kv_heads", "keys"), [(1, 32768), (8, 4096)])
def test_quantised_decode_never_holds_a_quarter_of_the_cache(kind, dtype, kv_heads, keys):
    plain = make_call(1, 4 * kv_heads, 1, keys, kv_heads=kv_heads, dtype=dtype)
    call = plain._replace(key=quantize(plain.key, kind), value=quantize(plain.value, kind))
    assert peak_bytes(lambda: attend(call, return_lse=False)) < (plain.key.nbytes + plain.value.nbytes) / 4


@pytest.mark.parametrize("keywords", [{}, {"softcap": 5.0}], ids=str)
@pytest.mark.parametrize("rows", [1, 17, 130])
def test_keys_that_batches_share_are_converted_once(rows, keywords):
    query, key = torch.randn(16, 2, rows, 32).half(), torch.randn(1, 2, 4000, 32).half()
    peak = peak_bytes(lambda: sd.scaled_dot_product_attention(query, key, key, **keywords))
    assert peak < 4 * MIB + 6 * key.nbytes
