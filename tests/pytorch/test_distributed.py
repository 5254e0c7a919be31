"""Ring attention and DTensors on 2 and 4 processes, against the reference on the whole input."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from sdpa_dispatch.distributed import ring_attention, shard_sequence, unshard_sequence
from sdpa_dispatch.distributed.schedule import Pattern, schedule
from support import reference
from support.ranks import Ranks

pytestmark = pytest.mark.xdist_group("ranks")
LAYOUTS = ("contiguous", "zigzag")


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request, tmp_path_factory):
    ranks = Ranks(request.param, tmp_path_factory.mktemp("ranks") / "store")
    yield ranks
    ranks.close()


def whole_inputs(batch=2, heads=4, kv_heads=2, length=48):
    shapes = ((heads, length, 8), (kv_heads, length, 8), (kv_heads, length, 6))
    return [torch.randn(batch, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def check_ring(layout, keywords, with_sinks, has_infinite_sink=False):
    whole = whole_inputs()
    sinks = torch.randn(4, dtype=torch.float64, requires_grad=True)
    if has_infinite_sink:
        sinks.detach()[1] = torch.inf
    keywords = {"enable_gqa": True, "sinks": sinks if with_sinks else None, **keywords}
    shard = functools.partial(shard_sequence, layout=layout)
    expected = reference.attention(*whole, **keywords)
    upstream = [torch.randn_like(each) for each in expected]
    *gradients, of_sinks = torch.autograd.grad(expected, [*whole, sinks], upstream, allow_unused=True)

    shards = [shard(each.detach()).requires_grad_() for each in whole]
    out, lse = ring_attention(*shards, layout=layout, return_lse=True, **keywords)
    torch.autograd.backward((out, lse), (shard(upstream[0]), shard(upstream[1], dim=-1)))
    torch.testing.assert_close(unshard_sequence(out, layout=layout), expected[0])
    torch.testing.assert_close(unshard_sequence(lse, layout=layout, dim=-1), expected[1])
    torch.testing.assert_close([each.grad for each in shards], list(map(shard, gradients)))
    if with_sinks:
        dist.all_reduce(sinks.grad)
        torch.testing.assert_close(sinks.grad, of_sinks)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("keywords", "with_sinks"),
    [
        ({}, False),
        ({"is_causal": True}, False),
        ({"is_causal": True, "window_size": (7, 0), "softcap": 2.0, "scale": 0.7}, True),
        ({"window_size": (13, 3)}, True),
        ({"window_size": (0, 0)}, False),
        ({"window_size": (0, None)}, False),
    ],
    ids=str,
)
def test_ring(ranks, layout, keywords, with_sinks):
    ranks.check(check_ring, layout, keywords, with_sinks)


def test_ring_with_an_infinite_sink(ranks):
    ranks.check(check_ring, "zigzag", {"is_causal": True}, True, True)


def check_half_precision():
    whole = [each.detach().bfloat16() for each in whole_inputs()]
    shards = [shard_sequence(each).requires_grad_() for each in whole]
    out = ring_attention(*shards, is_causal=True, enable_gqa=True)
    out.sum().backward()
    expected, _ = reference.attention(*whole, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(out, shard_sequence(expected).bfloat16(), atol=2**-6, rtol=2**-7)
    assert all(each.grad.dtype == torch.bfloat16 for each in shards)


def test_ring_in_half_precision(ranks):
    ranks.check(check_half_precision)


def check_subgroups():
    group, _ = dist.new_subgroups_by_enumeration(
        [list(range(start, dist.get_world_size(), 2)) for start in (0, 1)]
    )
    whole = whole_inputs()
    out = ring_attention(*(shard_sequence(each, group=group) for each in whole), group=group, enable_gqa=True)
    expected, _ = reference.attention(*whole, enable_gqa=True)
    torch.testing.assert_close(unshard_sequence(out, group=group), expected)


def test_ring_within_a_subgroup(ranks):
    ranks.check(check_subgroups)


def check_misfits():
    is_last = dist.get_rank() == dist.get_world_size() - 1
    x = torch.randn(1, 2, 8, 4)
    for odd_one, message in (
        ({"query": x[:, :, :6]}, r"shape of query is \(1, 2, 8, 4\) on rank 0 and \(1, 2, 6, 4\)"),
        ({"key": x[..., :2]}, "on rank .: query and key differ in head dim"),
        ({"is_causal": True}, "do not fit together"),
        ({"layout": "striped"}, "unknown layout 'striped'"),
        ({"value": x.clone().requires_grad_()}, "the need for gradients"),
    ):
        with pytest.raises(sd.InvalidArgumentError, match=message):
            ring_attention(**{"query": x, "key": x, "value": x} | (odd_one if is_last else {}))
    with pytest.raises(sd.InvalidArgumentError, match="do not fit together"):
        unshard_sequence(x[:, :, is_last:])
    with pytest.raises(sd.InvalidArgumentError, match="does not divide"):
        shard_sequence(x[:, :, :7])


def test_shards_that_do_not_fit_raise_on_every_rank(ranks):
    ranks.check(check_misfits)


def check_memory():
    def peak(length):
        shards = [torch.randn(1, 1, length, 8, requires_grad=True) for _ in range(3)]
        return peak_bytes(lambda: ring_attention(*shards, is_causal=True).sum().backward(), "cpu")

    short, long = peak(2048), peak(4096)
    assert long < 2.5 * short
    assert long < 4096 * 4096 * 4 / 3


def test_a_rank_never_holds_its_scores(ranks):
    ranks.check(check_memory)


def test_zigzag_evens_causal_work_and_windows_end_the_ring_early():
    def work(layout, left=None):
        pattern = Pattern(4, layout, 100, 100, left, 0)
        return [[len(blocks) for blocks in schedule(pattern, rank)] for rank in range(4)]

    assert list(map(sum, work("contiguous"))) == [1, 2, 3, 4]
    assert work("zigzag") == [[3, 2, 2, 2]] * 4
    assert work("contiguous", left=50) == [[1, 0], [1, 1], [1, 1], [1, 1]]


def test_no_process_group():
    with pytest.raises(sd.InvalidArgumentError, match="init_process_group"):
        ring_attention(*whole_inputs(), enable_gqa=True)


def check_dtensors(dims, batch, kv_heads, is_local):
    ranks = dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,) if len(dims) == 1 else (2, ranks // 2))
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    whole = [
        *whole_inputs(batch, 8, kv_heads, 12),
        torch.randn(1, 8, 12, 12, dtype=torch.float64, requires_grad=True),
    ]
    keywords = {"is_causal": True, "enable_gqa": True, "sinks": torch.randn(8, dtype=torch.float64)}
    expected, _ = reference.attention(*whole, **keywords)
    gradients = torch.autograd.grad(expected.sin().sum(), whole)

    sharded = [distribute_tensor(each.detach(), mesh, placements).requires_grad_() for each in whole[:3]]
    sharded.append(distribute_tensor(whole[3].detach(), mesh, [Replicate()] * mesh.ndim).requires_grad_())
    with CommDebugMode() as transfers, sd.record() as calls:
        out = sd.scaled_dot_product_attention(*sharded, **keywords)
    assert [call.backend.value for call in calls] == ["cpu"] or not out.to_local().numel()
    assert (transfers.get_total_counts() == 0 and list(out.placements) == placements) == is_local
    out.full_tensor().sin().sum().backward()
    torch.testing.assert_close(out.full_tensor(), expected)
    torch.testing.assert_close([each.grad.full_tensor() for each in sharded], list(gradients))


@pytest.mark.parametrize(
    ("dims", "batch", "kv_heads", "is_local"),
    [
        ((0,), 4, 4, True),
        ((0,), 5, 4, True),
        ((1,), 2, 4, True),
        ((0, 1), 2, 2, True),
        ((None,), 2, 4, True),
        ((2,), 2, 4, False),
    ],
    ids=["batch", "uneven batch", "heads", "batch and heads", "replicated", "length"],
)
def test_dtensors(ranks, dims, batch, kv_heads, is_local):
    ranks.check(check_dtensors, dims, batch, kv_heads, is_local)


def check_compiled_dtensors():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    whole = whole_inputs(kv_heads=4)
    sharded = [distribute_tensor(each.detach(), mesh, [Shard(1)]) for each in whole]
    out = torch.compile(sd.scaled_dot_product_attention, fullgraph=True, backend="aot_eager")(*sharded)
    torch.testing.assert_close(out.full_tensor(), reference.attention(*whole)[0])


def test_compiled_dtensors(ranks):
    ranks.check(check_compiled_dtensors)


def check_context_parallel(is_causal, patch_first):
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    whole = whole_inputs(kv_heads=4)
    expected, _ = reference.attention(*whole, is_causal=is_causal)
    gradients = torch.autograd.grad(expected.sin().sum(), whole)
    shards = [each.detach().clone() for each in whole]
    blocks = [sd.patch, lambda: context_parallel(mesh, buffers=shards, buffer_seq_dims=[2] * 3)]
    with blocks[not patch_first](), blocks[patch_first]():
        leaves = [each.clone().requires_grad_() for each in shards]
        out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=is_causal)
        got = [out.detach(), *torch.autograd.grad(out.sin().sum(), leaves)]
        torch.testing.assert_close(context_parallel_unshard(mesh, got, [2] * 4), [expected, *gradients])


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("is_causal", [False, True])
def test_torchs_context_parallel(ranks, is_causal, patch_first):
    ranks.check(check_context_parallel, is_causal, patch_first)
