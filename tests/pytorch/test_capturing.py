"""Wherever torch's function can be captured, ours can, and the capture follows new inputs."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import sdpa_dispatch as sd
from sdpa_dispatch import scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
TORCHS = F.scaled_dot_product_attention


class Patched(torch.nn.Module):
    def forward(self, query, key, lengths):
        mask = torch.arange(key.shape[2]) < lengths[:, None, None, None]
        return F.scaled_dot_product_attention(query, key, key, attn_mask=mask)


class Keywords(torch.nn.Module):
    def forward(self, query, key, lengths):
        return scaled_dot_product_attention(
            query, key, key, is_causal=True, align="bottom_right", window_size=(3, 0), seqused_k=lengths,
            alibi_slopes=torch.tensor([0.5, 0.1]),
        )  # fmt: skip


class Capped(torch.nn.Module):
    def forward(self, query, key, lengths):
        return scaled_dot_product_attention(
            query, key, key, softcap=1.0, seqused_k=lengths, sinks=key[0, :, 0, 0]
        )


class Packed(torch.nn.Module):
    def forward(self, query, key, lengths):
        tokens, starts = key.transpose(1, 2).flatten(0, 1), F.pad(lengths.cumsum(0), (1, 0))
        return sd.varlen_attn(
            tokens, tokens, tokens, starts, starts, lengths.max(), lengths.max(), is_causal=True
        )


def inputs(rows, keys, *lengths):
    return torch.randn(2, 2, rows, 8), torch.randn(2, 2, keys, 8), torch.tensor(lengths)


def lengths_vary():
    return {2: torch.export.Dim.DYNAMIC}, {2: torch.export.Dim.DYNAMIC}, None


def from_onnx(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)

    def run(*tensors):
        given = dict(zip(("query", "key", "lengths"), tensors, strict=True))
        return torch.from_numpy(
            session.run(None, {x.name: given[x.name].numpy() for x in session.get_inputs()})[0]
        )

    return run


def by_onnx(dynamo):
    def capture(module, example, folder):
        names = ["query", "key", "lengths"]
        sizes = (
            {"dynamic_shapes": lengths_vary()}
            if dynamo
            else {"dynamic_axes": {"query": {2: "L"}, "key": {2: "S"}}}
        )
        torch.onnx.export(
            module, example, folder / "model.onnx", dynamo=dynamo, input_names=names, verbose=False, **sizes
        )
        return from_onnx(folder / "model.onnx")

    return capture


def saved(script, folder):
    assert "sdpa_dispatch::" not in str(script.inlined_graph)
    script.save(folder / "model.pt")
    return torch.jit.load(folder / "model.pt")


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
CAPTURES = {
    "jit.trace": lambda module, example, folder: saved(torch.jit.trace(module, example), folder),
    "jit.script": lambda module, example, folder: saved(torch.jit.script(module), folder),
    "symbolic_trace": lambda module, example, folder: torch.fx.symbolic_trace(module),
    "make_fx": lambda module, example, folder: make_fx(module, tracing_mode="symbolic")(*example),
    "export": lambda module, example, folder: torch.export.export(
        module, example, dynamic_shapes=lengths_vary()
    ).module(),
    "compile": lambda module, example, folder: torch.compile(
        module, fullgraph=True, dynamic=True, backend="aot_eager"
    ),
    "onnx by tracing": by_onnx(dynamo=False),
    "onnx by export": by_onnx(dynamo=True),
}


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        pytest.param(kind, how, id=f"{kind.__name__}-{how}", marks=needs_torchscript if "jit" in how else ())
        for kind in (Patched, Keywords, Capped, Packed)
        for how in CAPTURES
        if how != "jit.script" or kind in (Patched, Keywords)
    ],
)
def test_a_capture_follows_new_values_and_lengths(kind, how, tmp_path):
    torch._dynamo.reset()
    module, example = kind().eval(), inputs(3, 7, 7, 5)
    with sd.patch():
        captured = CAPTURES[how](module, example, tmp_path)
        for tensors in (example, inputs(4, 11, 6, 10)):
            torch.testing.assert_close(captured(*tensors), module(*tensors))


@needs_torchscript
@pytest.mark.parametrize("how", ["trace", "script"])
def test_a_patched_transformer_layer(how):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    tokens, padding = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[6], [4]])
    with sd.patch():
        example = {"src": tokens, "src_key_padding_mask": padding}
        script = (
            torch.jit.script(layer)
            if how == "script"
            else torch.jit.trace(layer, example_kwarg_inputs=example)
        )
    other = {"src": tokens, "src_key_padding_mask": padding.flip(0)}
    torch.testing.assert_close(script(**other), layer(**other))


@pytest.mark.parametrize("backend", ["cpu", "native", "math"])
def test_a_graph_of_real_values_bakes_none_in(backend):
    with sd.sdpa_kernel(backend):
        graph = make_fx(Keywords())(*inputs(3, 7, 7, 5))
    other = inputs(3, 7, 2, 6)
    torch.testing.assert_close(graph(*other), Keywords()(*other))


def among_kept(tokens, is_kept):
    kept = tokens[is_kept].transpose(0, 1)[None]
    return scaled_dot_product_attention(
        tokens.transpose(0, 1)[None], kept, kept
    ), scaled_dot_product_attention(kept, kept, kept, is_causal=True)


def unpadded(tokens, is_kept):
    kept, starts = tokens[is_kept], F.pad(is_kept.view(2, -1).sum(1).cumsum(0), (1, 0))
    longest = starts.diff().max().item()
    return (sd.varlen_attn(kept, kept, kept, starts, starts, longest, longest, is_causal=True),)


@pytest.mark.parametrize(
    ("function", "backend"),
    [
        (among_kept, "math"),
        (among_kept, "tiled"),
        (unpadded, "cpu"),
        (unpadded, "efficient"),
        (unpadded, "math"),
    ],
)
def test_sizes_that_depend_on_data(function, backend):
    torch._dynamo.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    tokens = torch.randn(12, 2, 8, requires_grad=True)
    for share in (0.4, 0.9, *([0] if backend != "math" else [])):
        is_kept = torch.rand(12) < share
        with sd.sdpa_kernel(backend):
            got = compiled(tokens, is_kept)
        expected = function(tokens, is_kept)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(sum(x.sin().sum() for x in outs), tokens) for outs in (got, expected))
        )


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_mode_sees_torchs_function_and_we_still_run(is_patched):
    seen = []

    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is TORCHS and func is F.scaled_dot_product_attention:
                seen.append(kwargs["is_causal"])
                return 2 * func(*args, **kwargs)
            return func(*args, **(kwargs or {}))

    query, key, _ = inputs(3, 7)
    with (
        sd.patch() if is_patched else contextlib.nullcontext(),
        sd.record() as calls,
        torch.device("cpu"),
        Doubling(),
    ):
        out = scaled_dot_product_attention(query, key, key, is_causal=True)
        assert (F.scaled_dot_product_attention is TORCHS) != is_patched
    assert seen == [True] and [call.backend.value for call in calls] == ["cpu"]
    torch.testing.assert_close(out, 2 * TORCHS(query, key, key, is_causal=True))
