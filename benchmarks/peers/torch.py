"""torch's own function, as it is called and with a group's heads folded into rows."""

from functools import partial

from torch.nn.functional import scaled_dot_product_attention

import sdpa_dispatch as sd

from .request import folded


def _call(request):
    attend = partial(
        scaled_dot_product_attention,
        attn_mask=request.additive_mask() if request.needs_mask else None,
        is_causal=request.is_causal and not request.needs_mask,
        enable_gqa=request.group > 1,
    )
    if request.cache == "int8":  # which torch cannot read
        key, value = (sd.quantize(x, "int8") for x in (request.key, request.value))
        return lambda: attend(request.query, key.dequantize(), value.dequantize())
    return partial(attend, *(x.half() if request.cache else x for x in request.operands))


FORMS = {"": _call, "folded": folded(_call)}
