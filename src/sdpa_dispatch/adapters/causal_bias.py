"""torch's causal bias objects."""

import sys

from sdpa_dispatch_kernels.call import Call

from ..errors import InvalidArgumentError


def without_causal_bias(call: Call) -> Call:
    """Turns torch's `causal_upper_left` and `causal_lower_right` into `is_causal` and an alignment."""
    # Importing their module would import Triton, and no such object exists until it has been imported.
    module = sys.modules.get("torch.nn.attention.bias")
    if module is None or not isinstance(call.attn_mask, module.CausalBias):
        return call
    bias = call.attn_mask
    if min(call.query.dim(), call.key.dim()) > 1:
        lengths = (call.query.shape[-2], call.key.shape[-2])
        if (bias.seq_len_q, bias.seq_len_kv) != lengths:
            raise InvalidArgumentError(
                f"attn_mask is a causal bias for query length {bias.seq_len_q} and key length "
                f"{bias.seq_len_kv}, but the call has {lengths[0]} and {lengths[1]}"
            )
    bottom_right = bias.variant == module.CausalVariant.LOWER_RIGHT
    if call.options.bottom_right and not bottom_right:
        raise InvalidArgumentError('attn_mask is causal_upper_left, which contradicts align="bottom_right"')
    return call._replace(attn_mask=None, options=call.options._replace(right=0, bottom_right=bottom_right))
