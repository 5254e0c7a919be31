"""Ring attention: queries stay where they are, while keys and values pass from rank to rank."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..api import explain, scaled_dot_product_attention
from ..errors import InvalidArgumentError
from ..merge import merge_attention
from .schedule import Block, Pattern, schedule
from .shards import agree, check_length, require_group


class Ring(NamedTuple):
    group: Any
    steps: list[list[Block]]
    keywords: dict[str, Any]

    def attend(self, block: Block, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return scaled_dot_product_attention(
            query, key, value, window_size=block.window, return_lse=True, **self.keywords
        )

    def send(self, tensors: Sequence[Tensor], places: int, tag: int) -> Callable[[], list[Tensor]]:
        """Starts moving contiguous tensors so many ranks on. The result waits for those that arrive here."""
        rank, ranks = dist.get_rank(self.group), dist.get_world_size(self.group)
        if places % ranks == 0:
            return lambda: list(tensors)
        arrivals = [torch.empty_like(tensor) for tensor in tensors]
        transfers = [
            dist.P2POp(move, tensor, group=self.group, tag=tag + index, group_peer=peer % ranks)
            for move, peer, moved in (
                (dist.isend, rank + places, tensors),
                (dist.irecv, rank - places, arrivals),
            )
            for index, tensor in enumerate(moved)
        ]
        requests = dist.batch_isend_irecv(transfers)

        def wait() -> list[Tensor]:
            for request in requests:
                request.wait()
            return arrivals

        return wait

    def circulate(self, key: Tensor, value: Tensor) -> Iterator[tuple[list[Block], Tensor, Tensor]]:
        """The next step's keys and values travel while the caller computes on this step's."""
        held = [key.contiguous(), value.contiguous()]
        for step, blocks in enumerate(self.steps, 1):
            arrived = self.send(held, 1 if step < len(self.steps) else 0, tag=0)
            yield blocks, held[0], held[1]
            held = arrived()


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(query.dtype, torch.float32)
        out = query.new_zeros((*query.shape[:3], value.shape[3]), dtype=wide)
        lse = query.new_full(query.shape[:3], -math.inf, dtype=wide)
        for blocks, keys, values in ring.circulate(key, value):
            for block in blocks:
                rows = (slice(None), slice(None), block.rows)
                part, part_lse = ring.attend(
                    block, query[rows], keys[:, :, block.keys], values[:, :, block.keys]
                )
                out[rows], lse[rows] = merge_attention([out[rows], part.to(wide)], [lse[rows], part_lse])
        ctx.ring = ring
        ctx.save_for_backward(query, key, value, out, lse)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        ring: Ring = ctx.ring
        query, key, value, out, lse = ctx.saved_tensors
        deltas = torch.linalg.vecdot(out, grad_out) - grad_lse
        origin = lse.masked_fill(lse == -math.inf, 0)
        grad_query = out.new_zeros(query.shape)
        arrived = None
        for step, (blocks, keys, values) in enumerate(ring.circulate(key, value), 1):
            totals = [out.new_zeros(key.shape), out.new_zeros(value.shape)]
            for block in blocks:
                rows, columns = ((slice(None), slice(None), span) for span in (block.rows, block.keys))
                inputs = [
                    each.detach().requires_grad_() for each in (query[rows], keys[columns], values[columns])
                ]
                with torch.enable_grad():
                    part, part_lse = ring.attend(block, *inputs)
                # The derivative of the merge, with the whole row's output and log-sum-exp known.
                share = torch.exp(part_lse - origin[rows])
                grad_part = (grad_out[rows] * share[..., None]).to(part.dtype)
                grad_part_lse = share * (
                    torch.linalg.vecdot(part.to(out.dtype), grad_out[rows]) - deltas[rows]
                )
                gradients = torch.autograd.grad((part, part_lse), inputs, (grad_part, grad_part_lse))
                grad_query[rows] += gradients[0]
                totals[0][columns] += gradients[1]
                totals[1][columns] += gradients[2]
            # dK and dV travel one step behind their keys, and return to their owner after the last.
            if arrived is not None:
                totals = [own.add_(earlier) for own, earlier in zip(totals, arrived(), strict=True)]
            arrived = ring.send(totals, 1 if step < len(ring.steps) else 1 - step, tag=2)
        assert arrived is not None
        return None, *(gradient.to(query.dtype) for gradient in (grad_query, *arrived()))


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    group: Any = None,
    layout: str = "contiguous",
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    check_shards: bool = True,
) -> Any:
    """Attention over the whole sequence, for this rank's shard (B, H, L, E) of it. Every rank must call it.

    Positions count along the whole sequence. The gradient of `sinks` is this rank's part, to be summed like any
    replicated parameter's. `check_shards` costs one small collective, which waits for the device.
    """
    require_group()
    keywords: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa, "softcap": softcap}

    def describe() -> dict[str, Any]:
        spec = explain(
            query, key, value, is_causal=is_causal, window_size=window_size, sinks=sinks, **keywords
        ).spec
        if not all(
            isinstance(each, Tensor) and not each.is_nested and each.dim() == 4
            for each in (query, key, value)
        ):
            raise InvalidArgumentError(
                "ring_attention takes dense 4-D shards (batch, heads, length, head dim)"
            )
        if spec.output_shape[:2] != query.shape[:2]:
            raise InvalidArgumentError(
                f"ring_attention does not broadcast a query of shape {spec.query.shape}"
            )
        check_length("a query shard", spec.queries, 1, layout)
        check_length("a key shard", spec.keys, 1, layout)
        return {
            **{f"the shape of {name}": operand.shape for name, operand in spec.operands.items()},
            "the dtype": spec.dtype,
            "the need for gradients": bool(set(spec.gradients) & set(spec.operands)),
            "layout": layout,
            "the band": (spec.options.left, spec.options.right),
            **keywords,
        }

    if check_shards:
        agree(describe, group)
    described = describe()
    pattern = Pattern(
        dist.get_world_size(group), layout, query.shape[2], key.shape[2], *described["the band"]
    )
    dtype = described["the dtype"]  # autocast's, if that is on
    ring = Ring(group, schedule(pattern, dist.get_rank(group)), keywords)
    with torch.autocast(query.device.type, enabled=False):
        out, lse = RingAttention.apply(ring, query.to(dtype), key.to(dtype), value.to(dtype))
        if sinks is not None:
            out, lse = merge_attention(
                [out, torch.zeros_like(out)],
                [lse, (sinks[:, None] if sinks.dim() == 1 else sinks).to(lse.dtype).expand_as(lse)],
            )
    return (out.to(dtype), lse) if return_lse else out.to(dtype)
