"""A decode step with nothing to skip or convert. The route knows that, so no call has to find out."""

import torch

from ...call import Call, Output
from ...selection.spec import Spec
from . import aten
from .results import laid_out


def fits(spec: Spec) -> bool:
    # Comparing a traced size would tie the graph to the answer.
    sizes = (spec.queries, spec.dim, spec.value_dim)
    if not all(type(size) is int for size in sizes):
        return False
    return (
        spec.dtype in (torch.float32, torch.float64)
        and sizes == (1, spec.dim, spec.dim)
        and not (spec.mask or spec.features or spec.is_causal or spec.dropout_p)
    )


def run(call: Call) -> Output:
    query, key = call.query, call.key
    if call.enable_gqa:
        out, _ = aten.attend(query, key, call.value, None, False, call.scale)
    else:
        out, _ = aten.attend_by_head(query, key, call.value, None, False, call.scale, key.shape[2])
    return out if out.is_contiguous() else laid_out(out, query), None
