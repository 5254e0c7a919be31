"""ggml's flash attention, which llama.cpp runs."""

import ctypes
import weakref

import ggml
import torch

from .request import output_by_token

_CACHE_TYPES = {"": ggml.GGML_TYPE_F32, "float16": ggml.GGML_TYPE_F16, "int8": ggml.GGML_TYPE_Q8_0}
_CONTEXT_BYTES = 2**20  # for the graph alone: the data is in torch's tensors


def _flash(request):
    context, buffers = ggml.ggml_init(ggml.ggml_init_params(_CONTEXT_BYTES, None, True)), []

    def converted(tensor, kind):
        source, width = tensor.contiguous(), tensor.shape[3]
        floats = ctypes.cast(source.data_ptr(), ctypes.POINTER(ctypes.c_float))
        buffers.append(torch.empty(ggml.ggml_row_size(kind, source.numel()), dtype=torch.uint8))
        ggml.ggml_quantize_chunk(
            kind, floats, buffers[-1].data_ptr(), 0, source.numel() // width, width, None
        )
        made = ggml.ggml_new_tensor_4d(context, kind, *reversed(source.shape))
        made.contents.data = buffers[-1].data_ptr()
        return made

    query = converted(request.query, ggml.GGML_TYPE_F32)
    key, value = (converted(x, _CACHE_TYPES[request.cache]) for x in (request.key, request.value))
    mask = request.additive_mask()
    if mask is not None:
        mask = converted(mask.expand(-1, -1, request.query.shape[2], -1), ggml.GGML_TYPE_F16)
    node = ggml.ggml_flash_attn_ext(context, query, key, value, mask, request.scale, 0, 0)
    buffer, out = output_by_token(request.query)
    node.contents.data = buffer.data_ptr()
    graph = ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, node)
    plan = ggml.ggml_graph_plan(graph, torch.get_num_threads(), None)
    plan.work_data = (ctypes.c_uint8 * plan.work_size)()

    def run(kept_alive=buffers):
        ggml.ggml_graph_compute(graph, ctypes.byref(plan))
        return out

    weakref.finalize(run, ggml.ggml_free, context)
    return run


FORMS = {"flash": _flash}
