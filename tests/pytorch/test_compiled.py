"""torch.compile, torch.export and the operators behind them."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend as TorchBackend
from torch.nn.attention import sdpa_kernel as torch_sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import sdpa_dispatch as sd
from sdpa_dispatch.backends.autograd.schema import to_pass_arguments
from sdpa_dispatch.core.arguments import as_call
from support.conformance import EXACT, RUNNABLE, device_of, operands, prepared, results, usual_dtype

QKV = ("query", "key", "value")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def attend(**arguments):
    return sd.scaled_dot_product_attention(**arguments)


def assert_same(compiled, arguments, gradients=QKV, eager=attend):
    def upstream(name, like):
        return torch.linspace(-1, 1, like.numel(), device=like.device).view(like.shape).to(like.dtype)

    found = []
    for function in (compiled, eager):
        torch.manual_seed(1)
        found.append(results(function, arguments, gradients, upstream))
    torch.testing.assert_close(*found)


def ran(calls):
    return [call.backend.value for call in calls]


@pytest.mark.parametrize("backend", RUNNABLE)
def test_one_graph_forward_and_backward(backend):
    arguments = prepared({**operands(heads=4, kv_heads=2), "is_causal": True}, backend, usual_dtype(backend))
    with sd.sdpa_kernel(backend), sd.record() as calls:
        assert_same(torch.compile(attend, fullgraph=True, backend="inductor"), arguments)
    assert ran(calls) == [backend] * 2


@pytest.mark.parametrize("backend", RUNNABLE)
def test_new_lengths_need_no_new_graph(backend):
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    with sd.sdpa_kernel(backend), torch._dynamo.config.patch(error_on_recompile=True):
        for rows, keys in ((19, 23), (33, 70), (130, 41)):
            arguments = {**operands(1, 3, rows, keys), "is_causal": True}
            assert_same(compiled, prepared(arguments, backend, usual_dtype(backend)))


@pytest.mark.parametrize(
    ("backend", "dynamic"), [("math", True), ("cpu", False), ("flash", False), ("efficient", True)]
)
def test_every_keyword(backend, dynamic):
    arguments = {
        **operands(heads=4, kv_heads=2, value_dim=24),
        **({} if backend == "flash" else {"attn_mask": torch.randn(1, 4, 19, 23)}),
        "dropout_p": 0.25,
        "align": "bottom_right",
        "window_size": (7, 2),
        "seqused_k": torch.tensor([23, 11]),
        "softcap": 3.0,
        "alibi_slopes": torch.rand(4),
        "sinks": torch.randn(4),
        "return_lse": True,
    }
    gradients = [name for name in (*QKV, "attn_mask", "sinks") if name in arguments]
    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    with sd.sdpa_kernel(backend):
        assert_same(compiled, prepared(arguments, backend, usual_dtype(backend)), gradients)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (7, 8), (7, 4), (7,)],
        [(2, 3, 4, 5, 8), (3, 1, 7, 8), (3, 1, 7, 8), (2, 1, 1, 5, 7)],
        [(2, 4, 5, 8), (1, 1, 7, 8), (2, 4, 7, 8), (4, 5, 7)],
    ],
)
def test_repairs(shapes, dynamic):
    arguments = dict(zip((*QKV, "attn_mask"), map(torch.randn, shapes), strict=True))
    with sd.sdpa_kernel("cpu"):
        assert_same(torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager"), arguments)


@pytest.mark.parametrize("backend", ["math", "cpu", "flash", "hopper"])
def test_packed(backend):
    def packed(query, key, value, offsets):
        return sd.varlen_attn(query, key, value, offsets, offsets, 30, 30, window_size=(-1, 0))

    compiled = torch.compile(packed, fullgraph=True, dynamic=True, backend="aot_eager")
    with sd.sdpa_kernel(backend), torch._dynamo.config.patch(error_on_recompile=True):
        for offsets in ([0, 5, 5, 25], [0, 30, 33, 40, 41]):
            arguments = {name: torch.randn(offsets[-1], 2, 16) for name in QKV} | {
                "offsets": torch.tensor(offsets)
            }
            assert_same(compiled, prepared(arguments, backend, usual_dtype(backend)), eager=packed)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "keywords", [{"window_size": (40, 0)}, {"seqused_k": torch.tensor([300, 9])}], ids=["window", "lengths"]
)
def test_lowerings(keywords, dynamic):
    arguments = prepared(operands(rows=300, keys=300) | keywords, "native", torch.float32)
    with sd.sdpa_kernel("native"):
        assert_same(torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager"), arguments)


def test_quantized_cache():
    arguments = operands(rows=1)
    arguments |= {
        "key": sd.quantize(arguments["key"], "uint4"),
        "value": sd.quantize(arguments["value"], "int8"),
    }
    torch.testing.assert_close(
        torch.compile(attend, fullgraph=True, backend="aot_eager")(**arguments), attend(**arguments)
    )


def test_jagged():
    def causal(tokens):
        heads = tokens.transpose(1, 2)
        return sd.scaled_dot_product_attention(heads, heads, heads, is_causal=True).values()

    tokens = torch.nested.nested_tensor([torch.randn(n, 2, 8) for n in (5, 9, 3)], layout=torch.jagged)
    torch.testing.assert_close(
        torch.compile(causal, fullgraph=True, backend="aot_eager")(tokens), causal(tokens)
    )


def test_causal_bias():
    arguments = {**operands(), "attn_mask": causal_lower_right(19, 23)}
    assert_same(torch.compile(attend, fullgraph=True, backend="aot_eager"), arguments)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
        assert compiled(**operands()).dtype == torch.bfloat16
        assert_same(compiled, operands())


def test_patch_reaches_a_compiled_function_and_leaves_it_again():
    compiled = torch.compile(
        lambda **given: F.scaled_dot_product_attention(**given), fullgraph=True, backend="aot_eager"
    )
    with sd.record() as calls:
        with sd.patch():
            assert_same(compiled, operands())
        compiled(**operands())
    assert ran(calls) == ["cpu", "cpu"]


def test_a_compiled_transformer_layer_follows_the_patch_and_our_switches():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    tokens = torch.randn(2, 9, 16)
    expected = layer(tokens)

    def backends():
        with sd.record() as calls:
            torch.testing.assert_close(compiled(tokens), expected)
        return ran(calls)

    assert backends() == []
    with sd.patch():
        compiled(tokens)
        assert backends() == backends() == ["cpu"]
        with sd.sdpa_kernel("math"):
            assert backends() == ["math"]
    assert backends() == []


@pytest.mark.parametrize("training", [True, False])
def test_a_patched_transformer_compiles_once_for_all_lengths(training):
    model = torch.nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True).train(training)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, sources, targets in (("default", 9, 5), ("fail_on_recompile", 14, 7)):
        tokens = torch.randn(3, sources, 16), torch.randn(3, targets, 16)
        masks = {
            "tgt_mask": torch.ones(targets, targets, dtype=torch.bool).triu(1),
            "tgt_is_causal": True,
            "memory_key_padding_mask": torch.arange(sources) >= torch.tensor([[4], [9], [6]]),
        }
        expected = model(*tokens, **masks)
        with sd.patch(), sd.record() as calls, torch.device("cpu"), torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*tokens, **masks), expected)
        assert ran(calls) == ["cpu"] * 3


class Graphs(list):
    """A compiler that notes which kernel each graph calls, each time that it runs."""

    def __call__(self, graph, inputs):
        def note(graph, inputs):
            targets = " ".join(str(node.target) for node in graph.graph.nodes)
            name = "ours" if "sdpa_dispatch" in targets else "torch's" if "flash" in targets else "math"
            return lambda *inputs: (self.append(name), graph(*inputs))[1]

        return torch._dynamo.backends.common.aot_autograd(fw_compiler=note)(graph, inputs)


def test_our_switches_take_effect_after_compiling(monkeypatch):
    graphs = Graphs()
    compiled = torch.compile(attend, fullgraph=True, backend=graphs)
    compiled(**operands())
    with sd.sdpa_kernel("math"):
        compiled(**operands())
    with sd.sdpa_kernel(["cpu", "native"]):
        sd.enable_backend("cpu", False)
        compiled(**operands())
    monkeypatch.setenv("SDPA_BACKENDS", "math")
    compiled(**operands())
    monkeypatch.delenv("SDPA_BACKENDS")
    compiled(**operands())
    assert graphs == ["ours", "math", "torch's", "math", "ours"]


@pytest.mark.parametrize(
    "block", [lambda: sd.sdpa_kernel("math"), lambda: torch_sdpa_kernel(TorchBackend.MATH)]
)
def test_a_switch_inside_the_compiled_function(block):
    def pinned(**arguments):
        with block():
            return attend(**arguments)

    graphs = Graphs()
    compiled = torch.compile(pinned, fullgraph=True, backend=graphs)
    compiled(**operands())
    compiled(**operands())
    assert graphs == ["math", "math"]
    assert sd.explain(**operands()).backend.value == "cpu"


def test_torchs_switches_are_read_when_tracing():
    graphs = Graphs()
    with torch_sdpa_kernel(TorchBackend.MATH):
        torch.compile(attend, fullgraph=True, backend=graphs)(**operands())
    assert graphs == ["math"]


def test_debug_log_of_a_compiled_call(monkeypatch, capsys):
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    compiled(**operands())
    monkeypatch.setenv("SDPA_DEBUG", "2")
    compiled(**operands())
    compiled(**operands())
    assert capsys.readouterr().err.count("cpu        selected") == 2


def test_bad_input_keeps_its_message():
    arguments = {**operands(), "key": torch.randn(2, 2, 23, 8)}
    with pytest.raises(RuntimeError, match="query and key differ in head dim: 16 and 8"):
        torch.compile(attend, backend="aot_eager")(**arguments)


class Windowed(torch.nn.Module):
    def forward(self, query, key, value):
        return sd.scaled_dot_product_attention(query, key, value, is_causal=True, window_size=(5, 0))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("backend", EXACT)
def test_export(backend, strict, tmp_path):
    def inputs(length):
        return tuple(prepared(operands(rows=length, keys=length), backend, usual_dtype(backend)).values())

    length = {2: torch.export.Dim("length", min=17, max=4096)}
    with sd.sdpa_kernel(backend):
        program = torch.export.export(Windowed(), inputs(19), dynamic_shapes=[length] * 3, strict=strict)
        torch.export.save(program, tmp_path / "attention.pt2")
        longer = inputs(70)
        for each in (torch.export.load(tmp_path / "attention.pt2"), program.run_decompositions()):
            torch.testing.assert_close(each.module()(*longer), Windowed()(*longer))


@pytest.mark.parametrize("backend", ["cpu", "flash", "efficient", "hopper"])
def test_opcheck(backend):
    arguments = prepared({**operands(1), "sinks": torch.randn(2)}, backend, usual_dtype(backend))
    call = as_call(**{name: tensor.requires_grad_() for name, tensor in arguments.items()}, is_causal=True)
    shared = (*to_pass_arguments(call), backend, "")
    assert set(torch.library.opcheck(torch.ops.sdpa_dispatch.forward.default, shared).values()) == {"SUCCESS"}

    shared = [each.detach() if torch.is_tensor(each) else each for each in shared]
    out, lse, stats = torch.ops.sdpa_dispatch.forward.default(*shared)
    wanted = [True, True, True, False, True]
    checks = torch.library.opcheck(
        torch.ops.sdpa_dispatch.backward.default,
        (*shared, out, lse, stats, torch.randn_like(out), None, wanted),
    )
    assert set(checks.values()) == {"SUCCESS"}


def test_eager_calls_stay_off_the_operators():
    arguments = {name: tensor.requires_grad_() for name, tensor in operands().items()}
    with torch.profiler.profile() as profiler:
        attend(**arguments, window_size=(3, 0)).sum().backward()
    names = {event.name for event in profiler.events()}
    assert "Attention" in names
    assert not [name for name in names if name.startswith("sdpa_dispatch::")]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flash", "efficient", "cudnn"])
def test_reduce_overhead(backend):
    compiled = torch.compile(attend, fullgraph=True, mode="reduce-overhead")
    with sd.sdpa_kernel(backend):
        for _ in range(4):  # warm-up, recording and two replays
            torch.compiler.cudagraph_mark_step_begin()
            arguments = prepared(operands(rows=200, keys=200, dim=64), backend, torch.float16)
            assert arguments["query"].device.type == device_of(backend)
            assert_same(compiled, arguments)
