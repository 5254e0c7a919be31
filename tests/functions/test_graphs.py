"""Functions under torch.compile, export, checkpoints and dispatch modes."""

import gc
import io
import weakref

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from support.programs import ROOT

from .oracle import (
    assert_means_the_same,
    assert_same,
    attention,
    attention_by_score,
    operands,
    with_gradients,
)
from .test_meaning import Reversed, changed_in_place, under_no_grad


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.linspace(-1, 1, 2 * 64).view(2, 64).sin())

    def forward(self, query, key, value, ids, attend=attention):
        keys = key.shape[2]
        return attend(
            query,
            key,
            value,
            score_mod=lambda s, b, h, i, j: s + self.table[h][(i - j + keys).clamp(0, 63)] * (j / keys),
            mask_mod=lambda b, h, i, j: ids[b, i] == ids[b, j],
            is_causal=True,
        )


def inputs_of(length, batches=3):
    return *operands(length, length, batches=batches), torch.arange(length) // torch.arange(4, 4 + batches)[
        :, None
    ]


def assert_as_eager(run, layer, inputs, table=None):
    leaves = inputs[:3]
    expected = with_gradients(layer(*inputs, attention_by_score), [*leaves, layer.table])
    assert_same(with_gradients(run(*inputs), [*leaves, layer.table if table is None else table]), expected)


@pytest.mark.parametrize(
    ("backend", "compiler"), [("cpu", "inductor"), ("tiled", "aot_eager"), ("math", "aot_eager")]
)
def test_one_graph_serves_every_size(backend, compiler):
    layer = Layer()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    with sd.sdpa_kernel(backend), sd.record() as calls:
        assert_as_eager(compiled, layer, inputs_of(11))
        with torch.compiler.set_stance("fail_on_recompile"):
            for length, batches in ((13, 4), (6, 3)):
                assert_as_eager(compiled, layer, inputs_of(length, batches))
    assert [(call.backend.value, "score_mod" in call.spec.gradients) for call in calls] == [
        (backend, True)
    ] * 3


def test_with_every_other_keyword():
    def attend(query, key, value, table, sinks, block_mask, used, slopes, indices, factor):
        return attention(
            query,
            key,
            value,
            block_mask,
            is_causal=True,
            align="bottom_right",
            window_size=(30, 0),
            scale=0.3,
            softcap=4.0,
            seqused_k=used,
            alibi_slopes=slopes,
            sinks=sinks,
            key_indices=indices,
            return_lse=True,
            score_mod=lambda s, b, h, i, j: s * factor + table[j],
            mask_mod=lambda b, h, i, j: j != 3,
        )

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, keys, factor in ((20, 50, 0.5), (35, 70, 1.5)):
        leaves = [
            *operands(rows, keys),
            torch.randn(keys, requires_grad=True),
            torch.randn(2, requires_grad=True),
        ]
        block_mask = create_block_mask(lambda b, h, i, j: (i + j) % 7 > 0, None, None, rows, keys, "cpu", 16)
        others = (
            block_mask,
            torch.tensor([keys, 40]),
            torch.rand(2),
            torch.randint(keys, (2, 1, rows, 25)),
            factor,
        )
        with sd.sdpa_kernel("tiled"):
            got, expected = (with_gradients(run(*leaves, *others)[0], leaves) for run in (compiled, attend))
        assert_same(got, expected)


def test_a_packed_call():
    def attend(query, offsets, table):
        return sd.varlen_attn(
            query, query, query, offsets, offsets, 9, 9, score_mod=lambda s, b, h, i, j: s + table[b, j]
        )

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    query, table = torch.randn(14, 2, 8, requires_grad=True), torch.randn(3, 9, requires_grad=True)
    with sd.sdpa_kernel("tiled"):
        got, expected = (
            with_gradients(run(query, torch.tensor([0, 9, 11, 14]), table), [query, table])
            for run in (compiled, attend)
        )
    assert_same(got, expected)


@pytest.mark.parametrize(
    "score_mod", [under_no_grad, lambda s, *_: Reversed.apply(s, 0.5), changed_in_place, lambda s, *_: s]
)
def test_a_compiled_function_means_the_same(score_mod):
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    assert_means_the_same(["tiled"], operands(5, 6), attend=compiled, score_mod=score_mod)


def test_a_compiled_function_is_refused_alike():
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match="draws random numbers"):
        compiled(*operands(), mask_mod=lambda b, h, i, j: (i == j) | (torch.rand(()) < 0.5))


def exported(strict):
    length = torch.export.Dim("length", min=2, max=2**20)
    with torch.no_grad():
        inputs = tuple(each.detach() for each in inputs_of(11))
        return torch.export.export(
            Layer(), inputs, dynamic_shapes=[{2: length}] * 3 + [{1: length}], strict=strict
        )


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_and_trains_at_other_sizes(strict):
    program, file = exported(strict), io.BytesIO()
    torch.export.save(program, file)
    for each in (torch.export.load(file), program.run_decompositions()):
        assert "sdpa_dispatch" in each.graph_module.code
        module = each.module()
        assert_as_eager(module, Layer(), inputs_of(14), module.table.requires_grad_())


def test_a_stored_program_still_opens():
    module = torch.export.load(ROOT / "tests" / "fixtures" / "functions-v1.pt2").module()
    assert_as_eager(module, Layer(), inputs_of(14), module.table.requires_grad_())


def test_compiled_training_takes_linear_memory():
    compiled = torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")

    def peak(length):
        inputs = inputs_of(length)
        return peak_bytes(lambda: compiled(*inputs).sum().backward(), "cpu")

    compiled(*inputs_of(100)).sum().backward()
    assert peak(2048) < 2.3 * peak(1024)


@pytest.mark.parametrize("backend", ["tiled", "cpu"])
def test_a_checkpoint_frees_what_a_function_has_captured(backend):
    tensors, weight, alive = operands(), torch.randn(2, 2, 11, 13, requires_grad=True), []

    def layer(query, key, value, attend=attention):
        bias = weight * 2
        alive.append(weakref.ref(bias))
        return attend(
            query,
            key,
            value,
            score_mod=lambda s, b, h, i, j: s.tanh() + bias[b, h, i, j] * weight[0, 0, 0].exp()[j],
        )

    gc.disable()
    try:
        with sd.sdpa_kernel(backend):
            out = checkpoint(layer, *tensors, use_reentrant=False)
            assert alive[0]() is None
            got = with_gradients(out, [*tensors, weight])
    finally:
        gc.enable()
    assert_same(got, with_gradients(layer(*tensors, attention_by_score), [*tensors, weight]))


def test_a_custom_gradient_inside_a_checkpoint():
    def attend(*tensors, **keywords):
        with torch.autograd.graph.save_on_cpu():
            return checkpoint(attention, *tensors, use_reentrant=False, **keywords)

    assert_means_the_same(
        ["tiled"], operands(5, 6), attend=attend, score_mod=lambda s, *_: Reversed.apply(s.exp(), 0.5)
    )


def test_flops_are_counted():
    layer, inputs = Layer(), inputs_of(11)
    with FlopCounterMode(display=False) as counter, sd.record() as calls:
        out = layer(*inputs)
    assert calls[0].backend.value == "cpu" and counter.get_total_flops() == 2 * 3 * 2 * 11 * 11 * 16
    assert_as_eager(lambda *_: out, layer, inputs)


def test_a_compiled_checkpoint_with_a_function_of_vectors():
    spots = torch.randn(6, 3, requires_grad=True)

    def attend(*tensors, **functions):
        return checkpoint(lambda *own: attention(*own, **functions), *tensors, use_reentrant=False)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    functions = {"score_mod": lambda s, b, h, i, j: s + (spots[i] * spots[j]).sum()}
    assert_means_the_same([["cpu", "tiled"]], operands(5, 6), [spots], attend=compiled, **functions)


def test_a_symbolic_size_is_not_rounded_to_half_precision():
    halves = torch.linspace(1, 6e4, 300).half()

    def attend(query):
        size = query.shape[2]
        return attention(query, query, query, score_mod=lambda s, b, h, i, j: s + halves[j] / (size * 300))

    query = torch.randn(1, 1, 300, 8)
    with sd.sdpa_kernel("math"):
        assert_same(
            [torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")(query)], [attend(query)]
        )


@pytest.mark.parametrize("ids", [torch.zeros(3, 14, dtype=torch.int8), torch.zeros(3, 0, dtype=torch.int64)])
def test_a_stored_program_reads_nothing_outside_an_unexpected_tensor(ids):
    program = torch.export.load(ROOT / "tests" / "fixtures" / "functions-v1.pt2")
    with pytest.raises(sd.InvalidArgumentError, match="reads a 2-D tensor of int64 that is not empty"):
        program.graph_module(Layer().table, *operands(14, 14, batches=3), ids)
