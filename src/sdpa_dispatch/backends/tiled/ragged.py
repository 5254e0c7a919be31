"""Runs a variable-length call as several calls, each over sequences of one length."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Result, Wanted

from ...core import parts
from .results import empty_gradients, empty_result, rounded


class VarlenPasses(NamedTuple):
    # The int is the key length, which the shape of a paged cache does not give.
    dense_forward: Callable[[Call, int, bool], Result]
    dense_backward: Callable[[Call, Result, Tensor, Tensor | None, Wanted], Gradients]

    def forward(self, call: Call, keep_stats: bool) -> Result:
        if call.seqused_k is None and call.packing is None:
            return self.dense_forward(call, call.key.shape[2], keep_stats)

        def of(part: parts.Part) -> Result:
            own, keys = part.call(call), part.keys.length
            return self.dense_forward(own, keys, keep_stats) if keys else empty_result(own, keep_stats)

        pieces = list(parts.split(call))
        if call.packing is None and len(pieces) == 1:
            return of(pieces[0])
        result = empty_result(call, keep_stats, is_filled=parts.cover_all(pieces, call.query, "rows"))
        if result.lse is not None and result.stats is not None and call.sinks is not None:
            result.lse.fill_(-math.inf)  # a token of no sequence has no sink either
            result.stats.zero_()
        for part in pieces:
            own = of(part)
            part.rows.put(result.out, own.out)
            if result.lse is not None and own.lse is not None:
                part.rows.put(result.lse, own.lse)
            if result.stats is not None and own.stats is not None:
                part.rows.put(result.stats, own.stats)
        return result

    def backward(
        self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
    ) -> Gradients:
        if call.seqused_k is None and call.packing is None:
            return rounded(self.dense_backward(call, result, grad_out, grad_lse, wanted), call)
        pieces = [part for part in parts.split(call) if part.keys.length]
        is_filled = parts.cover_all(pieces, call.query, "rows") and parts.cover_all(pieces, call.key, "keys")
        totals = empty_gradients(call, wanted, is_filled)
        for part in pieces:
            take = part.rows.take
            lse, stats, own_grad_lse = (
                None if rows is None else take(rows) for rows in (result.lse, result.stats, grad_lse)
            )
            own_result = Result(out=take(result.out), lse=lse, stats=stats)
            part.put_gradients(
                totals, self.dense_backward(part.call(call), own_result, take(grad_out), own_grad_lse, wanted)
            )
        return rounded(totals, call)
