"""How a pair of passes meets autograd, torch.func and torch's tracers."""

from collections.abc import Callable
from typing import Any

from sdpa_dispatch_kernels.call import Call

from ...core.backend import Output, Runner
from ...core.dropout import draw_seed
from ...core.spec import Spec
from . import operators  # noqa: F401 (registers them)
from .flat import flatten
from .function import Attention, AttentionUnderTransforms, with_saveable_mask
from .passes import LOADERS, Loader, OperatorPasses, load_passes


def make_prepare(name: str, load: Loader) -> Callable[[Spec], Runner]:
    """The `prepare` of a backend whose passes `load` gives. Traced graphs know them by `name`."""
    LOADERS[name] = load

    def prepare(spec: Spec) -> Runner:
        run = _wrapped(name, spec)
        if not spec.dropout_p:
            return run
        return lambda call: run(
            call._replace(seed=draw_seed(call.query.device)) if call.seed is None else call
        )

    return prepare


def _wrapped(name: str, spec: Spec) -> Runner:
    """The cheapest wrapper that will do."""
    return_lse = spec.options.return_lse
    # A tracer, a FLOP counter or a selective checkpoint has to see one operator, not what is inside it.
    passes: Any = (
        OperatorPasses(name, spec.tiles) if spec.traced else load_passes(name, spec.device, spec.tiles)
    )
    forward = passes.forward

    def directly(call: Call) -> Output:
        result = forward(call, return_lse)
        return result.out, result.lse if return_lse else None

    def with_gradients(call: Call) -> Output:
        call = with_saveable_mask(call)
        captured = () if call.score_mod is None else call.score_mod.captured
        outputs = Attention.apply(
            passes, call, call.query, call.key, call.value, call.attn_mask, call.sinks, *captured
        )
        return outputs if return_lse else (outputs, None)

    def under_transforms(call: Call) -> Output:
        tensors, static = flatten(call)
        out, lse, _ = AttentionUnderTransforms.apply(passes, static, *tensors)
        return out, lse if return_lse else None

    if spec.transformed:
        return under_transforms
    return directly if spec.traced or not spec.gradients else with_gradients
