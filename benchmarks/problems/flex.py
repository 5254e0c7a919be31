"""Compiled FlexAttention for a call, with its block mask ready and with the time to build it."""

import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention


def flex_functions(definition, backend):
    torch.compiler.reset()  # or a few rows would use up the limit on recompilations
    compiled, build = (
        torch.compile(x, backend=backend, dynamic=False) for x in (flex_attention, create_block_mask)
    )
    query, key, sinks = definition.query, definition.key, definition.sinks
    terms = definition.softcap, definition.slopes, definition.bias, definition.score_mod
    changes_scores = any(each is not None for each in terms)
    needs_lse = definition.return_lse or sinks is not None
    keywords = {
        "score_mod": (lambda s, b, h, q, k: definition.score(s, b, h, q, k)) if changes_scores else None,
        "scale": definition.scale,
        "enable_gqa": query.shape[1] != key.shape[1],
        "return_aux": AuxRequest(lse=True) if needs_lse else None,
    }

    def attend(query, key, value, block_mask):
        result = compiled(query, key, value, block_mask=block_mask, **keywords)
        if not needs_lse:
            return result
        out, lse = result[0], result[1].lse
        return (
            (out, lse) if sinks is None else out * (lse - sinks[:, None]).sigmoid()[..., None].to(out.dtype)
        )

    if definition.is_live is None:
        return {"torch:flex": lambda query, key, value: attend(query, key, value, None)}
    b, h, q, k = definition.indices()
    batches = len(definition.is_live(b, h, q[:, :, :1], k))
    sizes = (batches if batches > 1 else None, None, query.shape[2], key.shape[2])
    kept = []

    def building(query, key, value):
        return attend(query, key, value, build(definition.is_live, *sizes, device=query.device))

    def ready(query, key, value):
        if not kept:  # in the check, where a failure to compile is caught
            kept.append(build(definition.is_live, *sizes, device=query.device))
        return attend(query, key, value, kept[0])

    return {"torch:flex": ready, "torch:flex+mask": building}
