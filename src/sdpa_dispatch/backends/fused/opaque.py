"""A `Kernel` whose passes go through the operators, so that a tracer sees each as one step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.request import Result

from ...selection.checks import TileChoice
from .flops import teach_counters
from .kernel import Inputs


class OpaqueKernel(NamedTuple):
    name: str
    tiles: TileChoice

    def run_forward(self, options: Sequence[Any], inputs: Inputs) -> Result:
        teach_counters()
        return Result(
            *torch.ops.sdpa_dispatch.forward.default(
                *inputs, *options, self.name, " ".join(map(str, self.tiles))
            )
        )

    def run_backward(
        self,
        options: Sequence[Any],
        inputs: Inputs,
        result: Result,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        wanted: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        teach_counters()
        if result.stats is None:  # the cpu engine keeps none
            result = result._replace(stats=result.out.new_empty(0))
        shared = (*inputs, *options, self.name, " ".join(map(str, self.tiles)))
        computed = torch.ops.sdpa_dispatch.backward.default(
            *shared, *result, grad_out, grad_lse, list(wanted)
        )
        return tuple(each if is_wanted else None for each, is_wanted in zip(computed, wanted, strict=True))
