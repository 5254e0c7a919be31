"""Faults that others have reported on GPUs, and what only a GPU can show, through the public calls."""

import itertools

import pytest
import torch
from torch.nn.attention import SDPBackend as TorchBackend
from torch.utils.checkpoint import checkpoint

import sdpa_dispatch as sd
from sdpa_dispatch._compat import torch_attention, torch_choice
from support import reference
from support.conformance import (
    assert_close,
    conform,
    device_of,
    operands,
    prepared,
    results,
    skip_if_rejected,
)

pytestmark = pytest.mark.gpu

DEVICE = device_of("flash")
QKV = ("query", "key", "value")
# None is the default choice.
ROUTES = [None, "cudnn", "native", "flash"]
halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def integers(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    ("rows", "keys"), [(128, 64), (128, 192), (1, 128), (2, 128), (128, 200), (128, 256)]
)
@pytest.mark.parametrize("backend", ROUTES[:3])
def test_very_negative_logits_have_finite_gradients(backend, rows, keys, is_masked):
    """cuDNN gives NaN at the first three sizes (NVIDIA/cudnn-frontend#628 and #1072). The rest lie beside them."""
    arguments = operands(1, 2, rows, keys, 64)
    arguments["query"][..., 0], arguments["key"][..., 0] = 32.0, -32.0  # takes 128 off every logit
    if is_masked:
        arguments["attn_mask"] = torch.rand(rows, keys) < 0.8
    is_guarded = rows == 1 or keys % 128 == 64
    conform(backend, torch.bfloat16, arguments, may_reject=["backward_lengths"] if is_guarded else ())


def test_cudnn_comes_first_only_where_torch_puts_it_first():
    arguments = prepared(operands(2, 4, 256, 256, 128), None, torch.bfloat16)
    before = sd.explain(**arguments).backend.value
    # This is also when torch settles its own order, which must not be mistaken for a user's.
    theirs = torch_choice(*arguments.values())
    assert sd.explain(**arguments).backend.value == before
    assert (before == "cudnn") == (theirs == TorchBackend.CUDNN_ATTENTION.value)


def test_prompts_of_changing_length_build_no_cudnn_plan():
    with sd.record() as calls:
        for length in (77, 300, 1001):
            arguments = operands(1, 4, length, length, 128, kv_heads=2) | {"is_causal": True}
            conform(None, torch.bfloat16, arguments, [])
    assert {call.backend.value for call in calls} == {"flash"}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("first", "again"), list(itertools.permutations(["cudnn", "flash", "efficient"], 2)))
def test_a_checkpoint_is_recomputed_on_another_backend(first, again, reentrant):
    arguments = prepared(operands(2, 4, 256, 256, 64), first, torch.bfloat16)
    if "cudnn" in (first, again):
        skip_if_rejected("cudnn", arguments)

    def attend(*tensors):
        return sd.scaled_dot_product_attention(*tensors, is_causal=True)

    def defined(dtype):
        return results(
            lambda **tensors: reference.attention(**tensors, is_causal=True, dtype=dtype)[0],
            {name: each.to(dtype) for name, each in arguments.items()},
            QKV,
            lambda _, like: grad_out.to(dtype),
        )

    leaves, grad_out = (
        [each.requires_grad_() for each in arguments.values()],
        torch.randn_like(arguments["query"]),
    )
    with sd.record() as calls:
        with sd.sdpa_kernel(first):
            out = checkpoint(attend, *leaves, use_reentrant=reentrant)
        with sd.sdpa_kernel(again):
            out.backward(grad_out)
    assert [call.backend.value for call in calls] == [first, again]
    exact, plain = defined(torch.float64), defined(torch.bfloat16)
    for name, leaf in zip(QKV, leaves, strict=True):
        assert_close(f"d{name}", leaf.grad, exact[f"d{name}"], plain[f"d{name}"], torch.bfloat16)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 1, 3)], ids=["heads first", "sequence first"])
def test_eager_compiled_and_torchs_own_calls_share_cudnns_plans(order):
    """Whichever comes second reads the output and its gradient with the strides of the first."""
    stored = torch.randn(3, 2, 6, 384, 64).to(DEVICE, torch.bfloat16).permute(0, *(1 + x for x in order))
    stored = stored.contiguous().permute(0, *(1 + order.index(axis) for axis in range(4)))
    grad_out = torch.randn(2, 384, 6 * 64).to(stored)
    skip_if_rejected("cudnn", dict(zip(QKV, stored, strict=True)))

    def layer(attend):
        return lambda *tensors: attend(*tensors).transpose(1, 2).flatten(2)

    def gradients(function, dtype=torch.bfloat16):
        leaves = [each.to(dtype).detach().requires_grad_() for each in stored]
        return torch.autograd.grad(function(*leaves), leaves, grad_out.to(dtype))

    exact, plain = (
        gradients(layer(lambda *tensors: reference.attention(*tensors, dtype=tensors[0].dtype)[0]), dtype)
        for dtype in (torch.float64, torch.bfloat16)
    )
    ours = layer(sd.scaled_dot_product_attention)
    for function in (ours, torch.compile(ours, backend="aot_eager"), layer(torch_attention)):
        with torch.nn.attention.sdpa_kernel(TorchBackend.CUDNN_ATTENTION):
            for name, *each in zip(QKV, gradients(function), exact, plain, strict=True):
                assert_close(f"d{name}", *each, torch.bfloat16)


def test_a_window_cuts_a_mask_off_its_alignment():
    keywords = {"attn_mask": torch.randn(1, 1, 1, 1024), "window_size": (100, 0), "align": "bottom_right"}
    conform("native", torch.float16, operands(1, 2, 1, 1024, 64) | keywords, [])


@halves
@pytest.mark.parametrize("is_float", [False, True])
@pytest.mark.parametrize("backend", ["native", "cudnn"])
def test_a_row_with_no_key_gives_zeros_on_torchs_fused_kernels(backend, is_float, dtype):
    mask = torch.ones(128, 256, dtype=torch.bool)
    mask[[0, 77]] = False
    arguments = operands(2, 2, 128, 256, 64) | {"attn_mask": mask.double().log() if is_float else mask}
    got = conform(backend, dtype, arguments)
    assert not got["out"][:, :, [0, 77]].any() and not got["dquery"][:, :, [0, 77]].any()


@pytest.mark.parametrize(
    "fronts",
    [[(3, 4), (1, 4), (1, 4)], [(1, 4), (3, 4), (3, 4)], [(3, 4), (3, 1), (3, 4)], [(3, 1), (3, 4), (1, 1)]],
    ids=str,
)
@pytest.mark.parametrize("backend", ROUTES)
def test_a_stride_of_0_from_a_repair(backend, fronts):
    arguments = {name: torch.randn(*front, 128, 64) for name, front in zip(QKV, fronts, strict=True)}
    conform(backend, torch.float16, arguments)


@pytest.mark.parametrize("stride", [0, 1, 7])
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "head", "row"])
@pytest.mark.parametrize("backend", ROUTES)
def test_any_stride_on_a_dimension_of_size_1(backend, axis, stride):
    arguments = operands(*(1 if index == axis else size for index, size in enumerate((2, 2, 128))), 128, 64)
    for name, tensor in arguments.items():
        strides = [
            stride if size == 1 else each for size, each in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        arguments[name] = tensor.as_strided(tensor.shape, strides)
    # In training, cudnn would reject a single row.
    conform(backend, torch.float16, arguments, [] if axis == 2 else None)


@pytest.mark.parametrize("keys", [128, 200])
@pytest.mark.parametrize("scale", [0.0, -0.2])
@pytest.mark.parametrize("backend", ROUTES)
def test_a_scale_that_is_not_positive_without_causality(backend, scale, keys):
    conform(backend, torch.float16, operands(2, 2, 128, keys, 64) | {"scale": scale})


@pytest.mark.parametrize("rows", [1, 40])
def test_with_one_split_a_sequence_gets_the_same_bits_in_any_batch(rows):
    query, key = (
        torch.randn(length, heads, 128).to(DEVICE, torch.bfloat16) for length, heads in ((400, 8), (9000, 2))
    )

    def first_of(row_counts, key_counts):
        cu_seq_q, cu_seq_k = (integers(0, *itertools.accumulate(each)) for each in (row_counts, key_counts))
        keywords = {"enable_gqa": True, "is_causal": True, "num_splits": 1}
        tokens = query[: sum(row_counts)], key[: sum(key_counts)], key[: sum(key_counts)]
        return sd.varlen_attn(*tokens, cu_seq_q, cu_seq_k, max(row_counts), max(key_counts), **keywords)[
            :rows
        ]

    alone = first_of([rows], [3000])
    for others in (([1], [5]), ([300], [6000]), ([1] * 200, [30] * 200)):
        assert torch.equal(first_of([rows, *others[0]], [3000, *others[1]]), alone)


def captured(function):
    function()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function()

    def replay():
        graph.replay()
        return out

    return replay


def assert_sequence(got, query, key, value):
    """Causal attention over one sequence, with tokens before heads."""
    tensors = [each.transpose(0, 1) for each in (query, key, value)]
    keywords = {"is_causal": True, "align": "bottom_right", "enable_gqa": True}
    exact, plain = (reference.attention(*tensors, **keywords, dtype=x)[0] for x in (torch.float64, got.dtype))
    assert_close("out", got.transpose(0, 1), exact, plain, got.dtype)


def test_a_replay_follows_new_offsets():
    query, key, value = torch.randn(3, 600, 2, 64).to(DEVICE, torch.float16)
    offsets = integers(0, 200, 400, 600)
    replay = captured(lambda: sd.varlen_attn(query, key, value, offsets, offsets, 600, 600, is_causal=True))
    for bounds in ([0, 1, 599, 600], [0, 333, 333, 450]):
        offsets.copy_(integers(*bounds))
        out = replay()
        for own in itertools.starmap(slice, itertools.pairwise(sorted(set(bounds)))):
            assert_sequence(out[own], query[own], key[own], value[own])
        assert not out[bounds[-1] :].any()


def test_a_replay_follows_new_pages_and_lengths():
    query = torch.randn(2, 8, 64).to(DEVICE, torch.float16)
    key, value = torch.randn(2, 256, 16, 2, 64).to(DEVICE, torch.float16)
    offsets, used, table = integers(0, 1, 2), integers(1, 1), integers(*range(256)).view(2, 128)
    paging = {"seqused_k": used, "block_table": table, "enable_gqa": True, "is_causal": True}
    replay = captured(lambda: sd.varlen_attn(query, key, value, offsets, None, 1, 2048, **paging))
    for lengths in ([17, 2048], [1500, 3]):
        used.copy_(integers(*lengths))
        table.copy_(torch.randperm(256).view(2, 128))
        out = replay()
        for index, length in enumerate(lengths):
            cache = (pool[table[index].long()].flatten(0, 1)[:length] for pool in (key, value))
            assert_sequence(out[index, None], query[index, None], *cache)
