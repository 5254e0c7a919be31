"""Routes a call by its kind of tensors (dense, nested or sharded), and by whether it is being traced."""

from torch import Tensor
from torch.compiler import is_compiling

from sdpa_dispatch_kernels.call import Call

from .._compat import is_any_autocast_on, is_function_mode_on, is_jit_tracing, without_autocast
from ..core.arguments import check_types
from ..core.backend import Output
from ..core.devices import Device
from ..runtime import plans
from ..runtime.fast_cache import runner_for, runners
from ..runtime.tracing import run_portably, trace
from ..selection.decision import Decision
from .autocast import autocast_inputs
from .causal_bias import without_causal_bias
from .context_parallel import is_context_parallel, run_context_parallel
from .functions import has_mods_or_indices, run_with_mods_or_indices, with_block_mask, with_recorded_mods
from .modes import is_visible_to_modes, run_through_modes
from .nested import explain_nested, is_nested, run_nested
from .sharded import is_sharded, local_call, run_sharded


def run(call: Call) -> Output:
    if not is_compiling() and runners and (runner := runner_for(call)):
        return runner(call)
    if _needs_no_adapter(call):
        return plans.run(call, needed_adapter=False)
    call = _unwrapped(call)
    if has_mods_or_indices(call):
        return run_with_mods_or_indices(autocast_inputs(call), _run_dense)
    if not is_compiling() and is_visible_to_modes(call):
        return run_through_modes(call, run)
    if is_sharded(call):
        return (run_context_parallel if is_context_parallel(call) else run_sharded)(call, run)
    return run_nested(call, _run_dense) if is_nested(call) else _run_dense(call)


def _needs_no_adapter(call: Call) -> bool:
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    has_dense_tensors = (
        type(query) is Tensor
        and type(key) is Tensor
        and type(value) is Tensor
        and not (query.is_nested or key.is_nested or value.is_nested)
        and (mask is None or (type(mask) is Tensor and not mask.is_nested))
    )
    if (
        not has_dense_tensors
        or call.key_indices is not None
        or call.score_mod is not None
        or call.mask_mod is not None
    ):
        return False
    # `is_any_autocast_on` does not see autocast on MPS.
    return not (
        is_compiling() or is_any_autocast_on() or is_function_mode_on() or is_jit_tracing() or query.is_mps
    )


def _run_dense(call: Call, nested: str | None = None) -> Output:
    call = autocast_inputs(call)
    if not is_compiling() and is_jit_tracing():
        return run_portably(call)
    if is_compiling() or any(type(size) is not int for operand in call.qkv for size in operand.shape):
        return trace(call)
    with without_autocast():
        return plans.run(call, nested)


def explain(call: Call, device: Device | None) -> Decision:
    call = _unwrapped(call)
    if has_mods_or_indices(call):
        call = with_recorded_mods(autocast_inputs(call))
    if is_sharded(call):
        call = local_call(call)[0]
    return explain_nested(call, device) if is_nested(call) else plans.explain(autocast_inputs(call), device)


def _unwrapped(call: Call) -> Call:
    call = with_block_mask(call)
    check_types(call)
    return call if call.attn_mask is None else without_causal_bias(call)
