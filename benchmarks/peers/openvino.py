"""OpenVINO's attention operator, and the paged attention that it serves language models with."""

import sys

import numpy as np
import torch

from .request import by_token, folded, output_by_token

# OpenVINO imports its model converter if it can, and the converter starts telemetry.
sys.modules.setdefault("openvino.tools.ovc", None)

import openvino as ov  # noqa: E402
import openvino.opset13 as ops  # noqa: E402

_PAGE = 32  # tokens, fixed by the CPU plugin
_CACHE_PRECISIONS = {"": "f32", "float16": "f16", "int8": "u8"}


def _operator(request):
    if request.cache or request.is_decode:
        return None
    # The operator has no groups, and would scale and transpose K in every call.
    key, value = (x.repeat_interleave(request.group, 1) for x in (request.key, request.value))
    inputs = [request.query, (key * request.scale).mT.contiguous(), value]
    if request.needs_mask:
        inputs.append(request.additive_mask())
    parameters = [ops.parameter(list(x.shape), np.float32) for x in inputs]
    node = ops.scaled_dot_product_attention(
        parameters[0],
        ops.transpose(parameters[1], [0, 1, 3, 2]),
        *parameters[2:],
        scale=ops.constant(np.float32(1)),
        causal=request.is_causal and not request.needs_mask,
    )
    out = torch.empty_like(request.query)
    return _bound(_compiled(node, parameters).create_infer_request(), inputs, out, out)


def _paged(request):
    batches, heads, rows, dim = request.query.shape
    keys = request.key.shape[2]
    if not (request.is_causal or request.is_decode) or request.lengths is not None or keys % _PAGE:
        return None
    model, pages = _paged_model(request), batches * keys // _PAGE
    inference, pools = model.create_infer_request(), [_pool(port, pages) for port in model.inputs[3:5]]

    def appending(query, key, value, sequences, past):
        """Each sequence holds `past` tokens, and gains its share of these."""
        tokens = [by_token(x).flatten(0, 1) for x in (query, key, value)]
        steps = torch.arange(sequences + 1, dtype=torch.int32)
        layout = [
            torch.full((sequences,), past, dtype=torch.int32),
            steps * (len(tokens[0]) // sequences),  # each sequence's first token
            torch.arange(pages, dtype=torch.int32),
            steps * (pages // sequences),  # and its first page
        ]
        buffer, out = output_by_token(query)
        return _bound(inference, [*tokens, *pools, *layout], buffer.flatten(0, 1), out)

    if request.is_decode:
        # Only a call can fill the cache, and it is cheapest with each page as a sequence.
        appending(torch.zeros(batches, heads, keys, dim), request.key, request.value, pages, 0)()
    return appending(
        request.query, request.key[:, :, -rows:], request.value[:, :, -rows:], batches, keys - rows
    )


def _paged_model(request):
    heads, (_, kv_heads, keys, dim) = request.query.shape[1], request.key.shape
    parameters = [
        *(ops.parameter([-1, count * dim], np.float32) for count in (heads, kv_heads, kv_heads)),
        *(ops.parameter([-1] * 4, ov.Type.dynamic) for _ in range(2)),  # the pools
        *(ops.parameter([-1], np.int32) for _ in range(4)),  # the layout
    ]
    no_floats, no_ints, zero = np.zeros(0, np.float32), np.zeros(0, np.int32), np.int32(0)
    settings = [np.float32(request.scale), np.int32(request.window), no_floats, np.int32(keys)]  # no ALiBi
    unused_features = [
        no_ints, no_ints, no_ints, no_floats, no_floats, zero, zero, no_floats, zero,
        no_ints, no_ints, no_ints, no_ints, np.zeros(0, np.uint8), no_ints,
    ]  # fmt: skip
    inputs = [*parameters, *map(ops.constant, settings + unused_features)]
    node = ov.op._PagedAttentionExtension([x.output(0) for x in inputs])
    for side in "kv":
        node.get_rt_info()[f"num_{side}_heads"] = kv_heads
        node.get_rt_info()[f"{side}_head_size"] = dim
    return _compiled(node, parameters, KV_CACHE_PRECISION=_CACHE_PRECISIONS[request.cache])


def _pool(port, pages):
    shape = [pages, *port.partial_shape.get_max_shape()[1:]]
    return torch.from_numpy(np.zeros(shape, port.element_type.to_dtype())).clone()  # torch aligns it


def _compiled(node, parameters, **settings):
    settings |= {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",  # or it would round to bfloat16 where the processor has it
        "ENABLE_CPU_PINNING": False,  # or it would pin the thread that the other contenders run on
    }
    return ov.Core().compile_model(ov.Model([node.output(0)], parameters), "CPU", settings)


def _bound(inference, inputs, buffer, out):
    tensors = [ov.Tensor(x.numpy(), shared_memory=True) for x in (*inputs, buffer)]
    inference.set_input_tensors(dict(enumerate(tensors[:-1])))
    inference.set_output_tensor(tensors[-1])
    infer = ov._pyopenvino.InferRequest.infer  # beneath the Python wrapper, which would copy

    def run(kept_alive=tensors):
        infer(inference, {}, True, False)
        return out

    return run


FORMS = {"operator": _operator, "folded operator": folded(_operator), "paged": _paged}
