"""ONNX Runtime's three attention operators, each as a model of one node on buffers that are bound beforehand."""

import os
from functools import partial
from unittest import mock

import torch

from .request import by_token, folded, output_by_token

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # its wheels report by default

import onnxruntime
from onnx import helper

_STANDARD, _CONTRIBUTED = "", "com.microsoft"
_OPSETS = {_STANDARD: 24, _CONTRIBUTED: 1}


def _multi_head(request):
    if request.is_causal or request.cache or request.group > 1:
        return None
    buffer, out = output_by_token(request.query)
    inputs = {
        "query": by_token(request.query),
        "key": request.key,
        "value": request.value,
        "bias": None,
        "key_padding_mask": None if request.lengths is None else request.lengths.int(),
    }
    heads = request.query.shape[1]
    return _bound("MultiHeadAttention", _CONTRIBUTED, inputs, {"output": buffer}, out, num_heads=heads)


def _standard(request):
    if request.cache or request.window:
        return None
    out = torch.empty_like(request.query)
    inputs = dict(zip("QKV", request.operands, strict=True))
    inputs |= dict.fromkeys(("attn_mask", "past_key", "past_value")) | {"nonpad_kv_seqlen": request.lengths}
    return _bound("Attention", _STANDARD, inputs, {"Y": out}, out, is_causal=int(request.is_causal))


def _grouped(request, is_tiled):
    (batches, heads, rows, _), (_, kv_heads, keys, _) = request.query.shape, request.key.shape
    dtype = torch.float16 if request.cache == "float16" else torch.float32
    attributes = {
        "num_heads": heads,
        "kv_num_heads": kv_heads,
        "local_window_size": request.window or -1,
        "causal": int(request.is_causal or request.is_decode),
    }
    caches, scales = [x.to(dtype, copy=True) for x in (request.key, request.value)], [None, None]
    if request.cache == "int8":
        scales = [x.abs().amax((0, 2), keepdim=True) / 127 for x in caches]
        caches = [(x / scale).round().to(torch.int8) for x, scale in zip(caches, scales, strict=True)]
        attributes |= {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": 8}
    query, key, value = (by_token(x[:, :, -rows:]).to(dtype) for x in request.operands)
    lengths = torch.full((batches,), keys) if request.lengths is None else request.lengths
    inputs = {
        "query": query,
        "key": key,
        "value": value,
        "past_key": caches[0],
        "past_value": caches[1],
        "seqlens_k": lengths.int() - 1,
        "total_sequence_length": torch.tensor(keys, dtype=torch.int32),
        **dict.fromkeys(("cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink")),
        "k_scale": scales[0],
        "v_scale": scales[1],
    }
    buffer, out = output_by_token(request.query.to(dtype))
    # Where past and present share a buffer, only the new tokens are copied.
    outputs = {"output": buffer, "present_key": caches[0], "present_value": caches[1]}
    with mock.patch.dict(os.environ, ORT_GQA_DISABLE_FLASH_ATTENTION=str(int(not is_tiled))):
        return _bound("GroupQueryAttention", _CONTRIBUTED, inputs, outputs, out, **attributes)


def _bound(operator, domain, inputs, outputs, out, **attributes):
    """Inputs and outputs are in the operator's order, with None for one that is left out."""
    names = ["" if x is None else name for name, x in inputs.items()]
    node = helper.make_node(operator, names, list(outputs), domain=domain, **attributes)
    read, written = (
        {name: x.numpy() for name, x in own.items() if x is not None} for own in (inputs, outputs)
    )
    session = _session(helper.make_graph([node], operator, _declared(read), _declared(written)))
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, read), (binding.bind_output, written)):
        for name, array in arrays.items():
            bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run(kept_alive=(read, written)):
        session.run_with_iobinding(binding)
        return out

    return run


def _declared(arrays):
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]


def _session(graph):
    opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # a refusal is raised too, and goes into the results
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


FORMS = {
    "multi-head": _multi_head,
    "folded multi-head": folded(_multi_head),
    "standard": _standard,
    "folded standard": folded(_standard),
    "grouped": partial(_grouped, is_tiled=True),
    "untiled grouped": partial(_grouped, is_tiled=False),
}
