"""The checks that `verify` makes of one call, and the error that a failed one raises."""

import contextlib
import functools
import logging
import shlex
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .. import _compat
from ..backends.autograd.flat import FIXED_TENSORS, by_field, flatten, map_tensors
from ..core.backend import Output
from ..core.metadata import check_metadata, has_metadata
from ..core.readable import has_values
from ..errors import InvalidArgumentError, VerificationError
from ..runtime.observers import Sighting
from . import non_finite, saved_call
from .accuracy import Results, describe_miss, result_name
from .blocks import Blocks
from .gradient_watch import GradientPart, GradientWatch
from .sample import Sample, sampled_blocks
from .yardstick import Upstream, without_mps


@functools.cache
def announce_limit(limit: str) -> None:
    """Once in a process."""
    logging.getLogger("sdpa_dispatch").warning("sdpa: verify %s", limit)


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    with _compat.disable_tracing(has_fake_tensors=False), _compat.without_autocast():
        yield


class Verification:
    """It holds the call's inputs, but nothing of autograd's graph."""

    def __init__(self, sighting: Sighting, call: Call) -> None:
        self._origin, self._decision = sighting.origin, sighting.decision
        self._samples: list[Sample] = []
        self._query_grads: dict[Sample, Tensor] = {}
        self._upstream: Upstream | None = None
        self._call = call
        if self._decision.spec.gradients or call.query.is_mps:
            with _unseen():
                self._call = map_tensors(call, without_mps)

    def check_results(self, output: Output) -> None:
        call = self._call
        if not output[0].numel():
            return
        with _unseen():
            if has_metadata(call) and self._decision.spec.device.kind != "cpu":
                self._check_metadata()
            blocks, out = Blocks(call), without_mps(output[0])
            lse = without_mps(output[1]) if call.options.return_lse and output[1] is not None else None
            if not non_finite.is_finite(out):
                self._trace("out", out.view(*blocks.row_shape, -1), ~out.isfinite(), blocks)
            if lse is not None and lse.isnan().any():
                self._trace("lse", lse.view(*blocks.row_shape, 1), lse.isnan(), blocks)
            if call.options.dropout_p and call.seed is None:
                announce_limit(
                    "looks only for NaN where dropout runs on cudnn, on native or in a compiled graph"
                )
                return
            self._samples = [Sample(blocks, block) for block in sampled_blocks(blocks, call.options)]
            for sample in self._samples:
                got = {"out": sample.rows_of(out)}
                self._judge(sample, got if lse is None else got | {"lse": sample.rows_of(lse, False)})

    def _check_metadata(self) -> None:
        """Off the CPU a call does not read it, and gives NaN."""
        try:
            check_metadata(self._call)
        except InvalidArgumentError as error:
            self._fail(str(error))

    def _trace(self, name: str, result: Tensor, is_wrong: Tensor, blocks: Blocks) -> NoReturn:
        index = non_finite.first_of(is_wrong.view(result.shape))
        assert index is not None
        found = f"{result_name(name)} has {non_finite.spelt(result[tuple(index)])}"
        if (row := blocks.containing(index[:-1])) is None:
            self._fail(f"{found} at token {index[-2]}, which is in no sequence: the backend is at fault")
        cause = non_finite.cause_in(self._call, blocks, row)
        self._fail(f"{found} at {non_finite.place_of(self._call, row)}. {cause}")

    def _judge(self, sample: Sample, got: Results, upstream: Upstream | None = None) -> None:
        if misses := sample.misses(got, upstream):
            found = ", and ".join(describe_miss(*each) for each in misses.items())
            place = f"{non_finite.batch_of(self._call, sample.block)}, heads {sample.block.heads}"
            inputs = "".join(f". Its {each}" for each in non_finite.in_inputs(self._call))
            self._fail(f"against float64, {found}, in sampled rows of {place}{inputs}")

    def await_gradients(self, call: Call, output: Output) -> None:
        """`call` and `output` are still in the graph."""
        tensors = flatten(call)[0]
        captured = {f"score_mod's tensor {at}": each for at, each in enumerate(tensors[FIXED_TENSORS:])}
        inputs = {
            x: each
            for x, each in (by_field(tensors)._asdict() | captured).items()
            if _compat.requires_grad(each)
        }
        out, other = output
        results = {"out": out}
        if other is not None and other.requires_grad:
            results["lse" if call.options.return_lse else "weights"] = other
        with _compat.without_dispatch_modes():
            watch = GradientWatch(inputs, results, self._check_gradient)
        # A broadcast query's gradient adds up rows that are not sampled.
        is_broadcast = call.query.shape[:-1].numel() != out.shape[:-1].numel()
        if is_broadcast or "query" not in inputs or "weights" in results or not watch.has_separate_outputs:
            self._samples = []

    def _check_gradient(self, part: GradientPart) -> None:
        gradient, grad_out = part.gradient, part.upstream.get("out")
        if gradient is None or not has_values(gradient) or _compat.is_legacy_batched(gradient):
            return
        self._upstream = None if grad_out is None else Upstream(grad_out, part.upstream.get("lse"))
        # The nodes of this call will then carry the gradients of its gradients too.
        if torch.is_grad_enabled():
            self._samples = []
        with _unseen():
            if not non_finite.is_finite(gradient):
                self._trace_gradient(part.name, gradient, part.upstream)
            elif part.name == "query":
                self._check_query_gradient(gradient, part.is_last)

    def _check_query_gradient(self, gradient: Tensor, is_last_part: bool) -> None:
        for sample in self._samples:
            self._query_grads[sample] = sample.rows_of(gradient).double() + self._query_grads.get(sample, 0)
        if not is_last_part or (whole := self._upstream) is None:
            return
        for sample in self._samples:
            own = Upstream(
                sample.rows_of(whole.out), None if whole.lse is None else sample.rows_of(whole.lse, False)
            )
            self._judge(sample, {"dquery": self._query_grads[sample]}, own)

    def _is_scaled_up(self, gradient: Tensor) -> bool:
        """A loss scaler raises float16's gradients until they overflow, and then skips the step."""
        if self._call.query.dtype != torch.float16:
            return False
        if gradient.isinf().any() or self._upstream is None:
            return bool(gradient.isinf().any())
        value = self._call.value
        largest = float(self._upstream.out.abs().max()) * float(value.nan_to_num(0, 0, 0).abs().max())
        return not largest * value.shape[-1] < torch.finfo(torch.float16).max

    def _trace_gradient(self, name: str, gradient: Tensor, upstream: dict[str, Tensor | None]) -> None:
        self._samples = []
        if self._is_scaled_up(gradient):
            announce_limit("lets float16 gradients overflow, since loss scaling relies on that")
            return
        words = {"out": result_name("out"), "lse": result_name("lse"), "weights": "the weights"}
        arrived = (
            non_finite.describe(f"the gradient that arrived for {words[x]}", upstream[x]) for x in upstream
        )
        cause = next(filter(None, (*arrived, *non_finite.in_inputs(self._call))), None)
        because = f"Before that, {cause}" if cause else "The inputs and the gradient that arrived are finite"
        self._fail(f"{non_finite.describe(f'the gradient of {name}', gradient)}. {because}")

    def _fail(self, finding: str) -> NoReturn:
        spec, backend = self._decision.spec, self._decision.backend
        assert backend is not None
        failure = f"attention at {self._origin}, on backend {backend.value}: {finding}.\n  {spec}"
        try:
            path = saved_call.save(
                saved_call.SavedCall(self._call, spec.gradients, self._upstream, spec.device.kind, failure)
            )
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter.
            raise VerificationError(f"{failure}\nThe call could not be saved: {error}") from error
        raise VerificationError(
            f"{failure}\nThe call is saved. The file holds your tensors, so think before you share it. "
            f"To run it on every backend:\n  python -m sdpa_dispatch replay {shlex.quote(str(path))}",
            path,
        )
