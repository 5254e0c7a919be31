"""`verify`: every call checks its own results."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from sdpa_dispatch_kernels.call import Call

from .. import _compat
from ..core.dropout import draw_seed
from ..core.readable import has_values, is_capturing
from ..runtime import observers
from ..runtime.observers import Run, Sighting
from ..selection.names import BACKENDS
from .verification import Verification, announce_limit


@contextlib.contextmanager
def verify() -> Iterator[None]:
    """Checks every call in the block, from any thread, and raises `VerificationError` at the first wrong one.

    A sample of each call's rows is compared with float64, and a NaN or an infinity in a result or a gradient is
    traced to its input. Results and random state are the same as without it.
    """
    with observers.observing(_watch):
        yield


def _watch(sighting: Sighting, run: Run | None) -> Run | None:
    call, output = sighting.call, sighting.output
    if call is None:
        announce_limit("checks nothing of nested tensors that cannot be packed")
    elif call.query.is_meta or _compat.is_fake(call.query):
        pass  # There is no result to be wrong.
    elif is_capturing(call.query.device):
        announce_limit("checks nothing in a captured graph")
    elif not has_values(call.query) or (run is None and output is None):
        announce_limit("checks nothing under torch.func, in a traced program or of a tensor subclass")
    elif run is not None:
        return partial(_run_and_check, sighting, run)
    elif output is not None:
        if sighting.decision.spec.gradients:
            announce_limit("checks no gradient in a compiled graph")
        Verification(sighting, call).check_results(output)
    return run


observers.by_variable["SDPA_VERIFY"] = _watch


def _run_and_check(sighting: Sighting, run: Run, call: Call) -> Any:
    backend = sighting.decision.backend
    assert backend is not None
    if call.options.dropout_p and call.seed is None and not BACKENDS[backend.value].has_own_dropout:
        call = call._replace(seed=draw_seed(call.query.device))  # as the backend would have
    output = run(call)
    verification = Verification(sighting, call)
    verification.check_results(output)
    if output[0].requires_grad:
        verification.await_gradients(call, output)
    return output
