"""A call's `score_mod`, `mask_mod` and `BlockMask` once they are traced, and their values on a grid of scores."""

import copy
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import FULL, PARTIAL, Call
from sdpa_dispatch_kernels.cpu.graph import Fused

from .. import _compat
from ..errors import InvalidArgumentError, dtype_name
from ..functions.fusion import fused
from ..functions.program import INDICES, Program
from ..functions.replay import GuardedReplay
from ..functions.tracing import Query, trace
from .band import Band, is_visible
from .readable import is_readable

Grid = tuple[Tensor, Tensor, Tensor, Tensor]  # indices of batch, head, row and key: 4-D, and they broadcast
FUNCTION_FEATURES = ("shared_capture", "custom_gradient", "vector_steps")


@dataclass(frozen=True, eq=False)
class Function:
    program: Program
    captured: tuple[Tensor, ...]
    batches: Tensor | None = None  # in a part of a call, the `b` of each of its batches

    @classmethod
    def of(cls, role: str, name: str, source: Callable[..., Any], query: Query) -> "Function":
        program, captured = trace(role, name, source, query)
        return cls(
            program, tuple(_kept(x if role == "score_mod" else x.detach(), query.device) for x in captured)
        )

    @property
    def reads(self) -> tuple[bool, ...]:
        """Which of the grid's indices the result depends on."""
        return tuple(name in self.program.steps[self.program.result].reads for name in INDICES)

    @property
    def learned(self) -> tuple[bool, ...]:
        return tuple(map(_compat.requires_grad, self.captured))

    def __call__(
        self, grid: Grid, scores: Tensor | None = None, **keywords: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The result, of size 1 wherever it does not depend on the index, and the scores on which it has failed.

        The keywords are those of `GuardedReplay`.
        """
        batch = grid[0] if self.batches is None else self.batches[grid[0]]
        arguments = dict(zip(INDICES, (batch, *grid[1:]), strict=True))
        if batch.is_meta:  # Only the shape is wanted.
            read = (index for index, is_read in zip(grid, self.reads, strict=True) if is_read)
            shape = torch.broadcast_shapes((1,) * 4, *(index.shape for index in read))
            return batch.new_empty(shape, dtype=torch.bool) if scores is None else scores.clone(), None
        arguments |= {} if scores is None else {"score": scores}
        replay = GuardedReplay(self.program, arguments, self.captured, is_grid=True, **keywords)
        result, faults = replay.run(), replay.faults
        if faults is None or (is_readable(faults) and not faults.any()):
            return result, None
        # So that it does not hide the score, and with it the failure.
        return result | faults if scores is None else torch.where(faults, 0, result), faults

    def fused(self, learned: tuple[bool, ...] | None = None) -> Fused:
        found = fused(self.program, learned)
        if isinstance(found, str):  # A program that was exported elsewhere may name the cpu backend.
            raise NotImplementedError(f"{self.program} uses {found}, which the cpu kernels lack")
        # A graph may be given other tensors than it was traced with, which a kernel would read outside of.
        for node in (found.graph.nodes[load] for load in found.graph.loads):
            tensor, rank = self.captured[node.detail], len(node.operands)
            if tensor.dtype != node.dtype or tensor.dim() != rank or tensor.numel() == 0:
                raise InvalidArgumentError(
                    f"{self.program} reads a {rank}-D tensor of {dtype_name(node.dtype)} that is not empty, "
                    f"got {dtype_name(tensor.dtype)} of shape {tuple(tensor.shape)}"
                )
        return found

    @staticmethod
    def failure(suspects: Sequence["Function"]) -> Exception:
        names = " or ".join(str(each.program) for each in suspects)
        return InvalidArgumentError(
            f"{names} indexes outside a tensor, or divides an integer by 0, on a score that is not hidden"
        )

    def check(self, faults: Tensor | None, find_visible: Callable[[], Tensor | None]) -> None:
        """Raises if it has failed on a visible score: at once on the CPU, and elsewhere when the device gets there."""
        if faults is None:
            return
        visible = find_visible()
        is_right = ~torch.func.debug_unwrap(faults if visible is None else faults & visible).any()
        if not is_readable(is_right := torch.func.debug_unwrap(is_right)):
            _compat.assert_when_run(is_right, str(self.failure([self])))
        elif not is_right:
            raise self.failure([self])

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Function":
        return replace(self, captured=tuple(map(change, self.captured)))

    def of_batches(self, batches: Tensor) -> "Function":
        return replace(self, batches=batches if self.batches is None else self.batches[batches])


@dataclass(frozen=True, eq=False)
class TiledMask:
    """A `BlockMask`. It hides the blocks that it does not list, and asks its function about the partial ones."""

    states: Tensor  # (B or 1, H or 1, blocks of rows, blocks of keys)
    block_size: tuple[int, int]
    mask_mod: Function
    # The `BlockMask` itself without its function, for FlexAttention. Nothing keeps it until backward.
    lists: Any = None

    @classmethod
    def of(cls, block_mask: Any, mask_mod: Function) -> "TiledMask":
        lists = copy.copy(block_mask)
        lists.mask_mod = None
        return cls(block_states(block_mask), block_mask.BLOCK_SIZE, mask_mod, lists)

    @property
    def reads(self) -> tuple[bool, ...]:
        batches, heads = self.mask_mod.reads[:2]
        return batches or self.states.shape[0] > 1, heads or self.states.shape[1] > 1, True, True

    def states_at(self, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        (rows, keys), (batches, heads) = self.block_size, self.states.shape[:2]
        return self.states[batch if batches > 1 else 0, head if heads > 1 else 0, row // rows, key // keys]

    def __call__(self, grid: Grid) -> tuple[Tensor, Tensor | None]:
        allowed, faults = self.mask_mod(grid)
        states = self._states_on(grid)
        if states is None:
            return allowed, faults
        return states + allowed >= FULL, None if faults is None else faults & (states == PARTIAL)

    def _states_on(self, grid: Grid) -> Tensor | None:
        """None if they are all partial."""
        batch, head, row, key = grid
        if key.shape[2] > 1 or not is_readable(row):
            return self.states_at(*grid)
        # Where all rows have the same keys, whole lines are copied, which is far quicker than a lookup for each score.
        height = self.block_size[0]
        first, last = (int(each) // height for each in row.aminmax())
        lines = self.states_at(
            batch, head, torch.arange(first, last + 1, device=row.device)[:, None] * height, key
        )
        return None if (lines == PARTIAL).all() else lines.index_select(2, row.flatten() // height - first)

    def check(self, faults: Tensor | None, find_visible: Callable[[], Tensor | None]) -> None:
        self.mask_mod.check(faults, find_visible)

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "TiledMask":
        return TiledMask(change(self.states), self.block_size, self.mask_mod.with_tensors(change))

    def of_batches(self, batches: Tensor) -> "TiledMask":
        states = self.states[batches] if len(self.states) > 1 else self.states
        return TiledMask(states, self.block_size, self.mask_mod.of_batches(batches))


def _kept(tensor: Tensor, device: torch.device) -> Tensor:
    """On the query's device, and fit to be saved for backward."""
    if tensor.device == device and not (torch.is_grad_enabled() and tensor.is_inference()):
        return tensor
    if tensor.dim() == 0 and not tensor.requires_grad and is_readable(tensor):
        # A copy would wait for the device.
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    return tensor.to(device, copy=True)


def block_states(block_mask: Any) -> Tensor:
    width = -(-block_mask.seq_lengths[1] // block_mask.BLOCK_SIZE[1])
    # One more column takes the entries that are not in use.
    states = block_mask.kv_indices.new_zeros((*block_mask.kv_indices.shape[:-1], width + 1), dtype=torch.int8)
    for state, counts, indices in (
        (PARTIAL, block_mask.kv_num_blocks, block_mask.kv_indices),
        (FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    ):
        if counts is not None:
            indices = indices[..., : int(counts.max())] if is_readable(counts) and counts.numel() else indices
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            columns = torch.where(is_listed & (indices >= 0) & (indices < width), indices, width)
            states = states.scatter(-1, columns.long(), state)
    return states[(None,) * (4 - states.dim())][..., :width]


def functions_of(call: Call) -> dict[str, Any]:
    found = {"score_mod": call.score_mod, "mask_mod": call.mask_mod, "block_mask": call.block_mask}
    return {name: each for name, each in found.items() if each is not None}


def mask_functions(call: Call) -> list[Any]:
    return [each for each in (call.mask_mod, call.block_mask) if each is not None]


def allowed_by_functions(call: Call, grid: Grid, find_visible: Callable[[], Tensor | None]) -> Tensor:
    """`find_visible` gives what the other rules leave. It is called only if a function may have failed."""
    answers = [(function, *function(grid)) for function in mask_functions(call)]
    allowed = functools.reduce(operator.and_, (each for _, each, _ in answers))
    for function, _, faults in answers:
        function.check(None if faults is None else faults & allowed, find_visible)
    return allowed


def visible_on(grid: Grid, band: Band, mask: Tensor | None) -> Tensor:
    """What a band of one length and a 4-D mask tensor leave."""
    visible = is_visible(grid[2] + band.offset, grid[3], None, band.left, band.right)
    if mask is None:
        return visible
    entries = mask[
        tuple(index if size > 1 else index * 0 for index, size in zip(grid, mask.shape, strict=True))
    ]
    return visible & (entries if mask.dtype == torch.bool else entries != -math.inf)


def grid_of(device: torch.device, batches: slice, heads: slice, rows: slice, keys: slice | Tensor) -> Grid:
    batch, head, row = (torch.arange(each.start, each.stop, device=device) for each in (batches, heads, rows))
    key = keys if isinstance(keys, Tensor) else torch.arange(keys.start, keys.stop, device=device)
    return (
        batch.view(-1, 1, 1, 1),
        head.view(1, -1, 1, 1),
        row.view(1, 1, -1, 1),
        key[(None,) * (4 - key.dim())],
    )


def function_features(call: Call) -> dict[str, bool]:
    """What FlexAttention cannot compile."""
    score_mod = call.score_mod
    learned = (
        [] if score_mod is None else [each for each in score_mod.program.lookups if score_mod.learned[each]]
    )
    return {
        "shared_capture": len(learned) > len(set(learned)),
        "custom_gradient": score_mod is not None and score_mod.program.gradients is not None,
        "vector_steps": any(each.program.has_vector_steps for each in traced_functions(call)),
    }


def unfused_operation(call: Call, has_backward: bool) -> str | None:
    """Which function uses what that the CPU kernels lack."""
    for function in traced_functions(call):
        # torch.func would not let autograd derive a backward pass, and no kernel runs a function under it.
        is_differentiated = has_backward and function is call.score_mod and not _compat.is_transformed()
        learned = function.learned if is_differentiated else None
        if isinstance(lacked := fused(function.program, learned), str):
            return f"{lacked} in {function.program}"
    return None


def traced_functions(call: Call) -> list[Function]:
    """With a `BlockMask`'s in its place."""
    return [getattr(each, "mask_mod", each) for each in functions_of(call).values()]
