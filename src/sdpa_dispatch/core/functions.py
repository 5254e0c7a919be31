"""FlexAttention's functions of scalars, and its block masks, evaluated on a grid of scores.

A function runs once for each call, on zeros, while its steps are recorded. Tiles replay those steps, so
backward sees the tensors that were captured at the call, whatever the function would read by then.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sdpa_dispatch_kernels.call import Call

from .._compat import count_dispatch_modes, is_transformed
from ..errors import InvalidArgumentError, dtype_name

Grid = tuple[Tensor, Tensor, Tensor, Tensor]  # indices of batch, head, row and key: 4-D, and they broadcast
HIDDEN, PARTIAL, FULL = range(3)

# These say nothing of a tensor's value. Whatever else returns no tensor would be frozen at its value on zeros.
_DESCRIPTIONS = {"__get__", "__hash__", "__repr__", "__format__", "size", "dim", "numel", "is_floating_point"}
# On these, whole grids give what their scalars would. A function that keeps to them is spared vmap's overhead.
_POINTWISE = {
    "add", "sub", "rsub", "mul", "div", "floordiv", "floor_divide", "remainder", "neg", "abs", "pow", "exp", "exp2",
    "log", "tanh", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "invert", "logical_and", "logical_or",
    "logical_not", "where", "clamp", "minimum", "maximum", "float", "new_ones", "new_zeros",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Function:
    role: str  # "score_mod" or "mask_mod"
    source: Callable[..., Any]
    body: Callable[..., Tensor]  # of `captured`, and then the scalars
    captured: tuple[Tensor, ...] = ()
    reads: tuple[bool, ...] = (True,) * 4  # which of the grid's indices the result depends on
    rereads_learned: bool = False  # it reads a tensor that requires a gradient more than once
    is_pointwise: bool = False
    first_batch: int = 0  # in a part of a call

    def __call__(self, grid: Grid, *scores: Tensor) -> Tensor:
        """The result has a size of 1 wherever it does not depend on the index."""
        indices: tuple[Tensor, ...] = (grid[0] + self.first_batch, *grid[1:])
        indices = tuple(
            x if is_read else x[:1, :1, :1, :1] for x, is_read in zip(indices, self.reads, strict=True)
        )
        if indices[0].is_meta:  # Only the shape is wanted.
            like = torch.broadcast_tensors(*scores, *indices)[0]
            return like.clone() if scores else like.bool()
        try:
            if self.is_pointwise:
                result = self.body(self.captured, *scores, *indices)
                return result[(None,) * (4 - result.dim())]
            return _over_grid(partial(self.body, self.captured), *scores, *indices)
        except (IndexError, RuntimeError) as error:
            raise InvalidArgumentError(
                f"{_named(self.role, self.source)} failed on a tile: {error}"
            ) from error

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Function":
        return replace(self, captured=tuple(map(change, self.captured)))

    def from_batch(self, first: int, stop: int) -> "Function":
        return replace(self, first_batch=self.first_batch + first)


@dataclass(frozen=True, eq=False)
class TiledMask:
    """A `BlockMask`. It hides the tiles that it does not list, and asks its function about the partial ones."""

    source: Any
    states: Tensor  # (B or 1, H or 1, tiles of rows, tiles of keys)
    mask_mod: Function

    @classmethod
    def of(cls, block_mask: Any, mask_mod: Function) -> "TiledMask":
        width = -(-block_mask.seq_lengths[1] // block_mask.BLOCK_SIZE[1])
        states = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, width) * PARTIAL
        if block_mask.full_kv_num_blocks is not None:
            full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, width)
            states = torch.maximum(states, full * FULL)
        return cls(block_mask, states[(None,) * (4 - states.dim())], mask_mod)

    @property
    def captured(self) -> tuple[Tensor, ...]:
        return self.mask_mod.captured

    @property
    def reads(self) -> tuple[bool, ...]:
        batches, heads = self.mask_mod.reads[:2]
        return batches or self.states.shape[0] > 1, heads or self.states.shape[1] > 1, True, True

    def states_at(self, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        (rows, keys), (batches, heads) = self.source.BLOCK_SIZE, self.states.shape[:2]
        return self.states[batch if batches > 1 else 0, head if heads > 1 else 0, row // rows, key // keys]

    def __call__(self, grid: Grid) -> Tensor:
        batch, head, row, key = grid
        height = self.source.BLOCK_SIZE[0]
        if key.shape[2] > 1 or torch.compiler.is_compiling() or count_dispatch_modes() or is_transformed():
            return self.states_at(*grid) + self.mask_mod(grid) >= FULL
        # Where all rows have the same keys, whole lines are copied, which is far quicker than a lookup for each score.
        first, last = (
            (int(each) // height for each in row.aminmax()) if row.is_cpu else (0, self.states.shape[2] - 1)
        )
        lines = self.states_at(
            batch, head, torch.arange(first, last + 1, device=row.device)[:, None] * height, key
        )
        if row.is_cpu and (lines == PARTIAL).all():
            return self.mask_mod(grid)
        return lines.index_select(2, row.flatten() // height - first) + self.mask_mod(grid) >= FULL

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "TiledMask":
        return TiledMask(self.source, change(self.states), self.mask_mod.with_tensors(change))

    def from_batch(self, first: int, stop: int) -> "TiledMask":
        states = self.states[first:stop] if len(self.states) > 1 else self.states
        return TiledMask(self.source, states, self.mask_mod.from_batch(first, stop))


def functions_of(call: Call) -> dict[str, Any]:
    found = {"score_mod": call.score_mod, "mask_mod": call.mask_mod, "block_mask": call.block_mask}
    return {name: each for name, each in found.items() if each is not None}


def mask_functions(call: Call) -> list[Any]:
    return [each for each in (call.mask_mod, call.block_mask) if each is not None]


def allowed_by_functions(call: Call, grid: Grid) -> Tensor:
    first, *others = (function(grid) for function in mask_functions(call))
    return first & others[0] if others else first


def grid_of(device: torch.device, batches: slice, heads: slice, rows: slice, keys: slice | Tensor) -> Grid:
    batch, head, row = (torch.arange(each.start, each.stop, device=device) for each in (batches, heads, rows))
    key = keys if isinstance(keys, Tensor) else torch.arange(keys.start, keys.stop, device=device)
    return (
        batch.view(-1, 1, 1, 1),
        head.view(1, -1, 1, 1),
        row.view(1, 1, -1, 1),
        key[(None,) * (4 - key.dim())],
    )


def _listed(counts: Tensor, indices: Tensor, width: int) -> Tensor:
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    columns = torch.where(is_listed & (indices >= 0) & (indices < width), indices, width).long()
    return indices.new_zeros((*indices.shape[:-1], width + 1), dtype=torch.int8).scatter(-1, columns, 1)[
        ..., :width
    ]


def _over_grid(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    if tensors[0].dim() == 0:
        return function(*tensors)
    dims = tuple(None if each.shape[0] == 1 else 0 for each in tensors)
    inner = [each[0] if dim is None else each for each, dim in zip(tensors, dims, strict=True)]
    if 0 not in dims:
        return _over_grid(function, *inner)[None]
    return torch.vmap(partial(_over_grid, function), dims)(*inner)


def _mapped(kind: type, change: Callable[[Any], Any], holder: Any) -> Any:
    """A tenth of the time that torch's pytrees take, which every step of every tile would pay."""
    if isinstance(holder, kind):
        return change(holder)
    if isinstance(holder, dict):
        return {name: _mapped(kind, change, each) for name, each in holder.items()}
    if isinstance(holder, (tuple, list)):
        return (list if isinstance(holder, list) else tuple)([_mapped(kind, change, each) for each in holder])
    return holder


def _named(role: str, source: Any) -> str:
    return f"{role} {getattr(getattr(source, 'func', source), '__name__', type(source).__name__)}"


def _are_scalars(index: Any) -> bool:
    entries = index if isinstance(index, tuple) else (index,)
    return all(
        type(each) is int or (isinstance(each, Tensor) and each.dim() == 0 and each.dtype != torch.bool)
        for each in entries
    )


def _index(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]`, which would read the value of an index that is a scalar."""
    entries = index if isinstance(index, tuple) else (index,)
    is_scalar = [
        isinstance(each, Tensor) and each.dim() == 0 and each.dtype != torch.bool for each in entries
    ]
    if any(isinstance(each, Tensor) and each.dim() > 0 for each in entries):
        return tensor[
            tuple(each[None] if flag else each for each, flag in zip(entries, is_scalar, strict=True))
        ]
    shape = tensor[tuple(0 if flag else each for each, flag in zip(entries, is_scalar, strict=True))].shape
    return tensor[
        tuple(each[None] if flag else each for each, flag in zip(entries, is_scalar, strict=True))
    ].reshape(shape)


class _ScalarIndexing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _index(*args) if func is Tensor.__getitem__ else func(*args, **(kwargs or {}))


def traced_inline(role: str, source: Callable[..., Any]) -> Function:
    """For a tracer, which follows the function's own code and finds what it captures."""

    def body(captured: Any, *scalars: Tensor) -> Tensor:
        with _ScalarIndexing():
            return _checked(role, source, source(*scalars))

    return Function(role, source, body)


def recorded(role: str, source: Callable[..., Any], like: Tensor) -> Function:
    scalars = [like.new_zeros((), dtype=torch.int64) for _ in range(4)]
    if role == "score_mod":
        scalars.insert(0, like.new_zeros((), dtype=torch.promote_types(like.dtype, torch.float32)))
    recorder = _Recorder(scalars)
    try:
        with recorder, torch.set_grad_enabled(role == "score_mod" and torch.is_grad_enabled()):
            result = source(*scalars)
    except Exception as error:  # Whatever a user's function raises, it is named.
        raise InvalidArgumentError(f"{_named(role, source)} cannot be traced: {error}") from error
    slot = recorder.slot_of(_checked(role, source, result))
    captured = tuple(each if role == "score_mod" else each.detach() for each in recorder.captured)
    reads = tuple(index in slot.inputs for index in range(len(scalars) - 4, len(scalars)))
    return Function(
        role,
        source,
        partial(_replay, recorder.steps, slot),
        captured,
        reads,
        recorder.rereads_learned,
        recorder.is_pointwise,
    )


def _checked(role: str, source: Any, result: Any) -> Tensor:
    if isinstance(result, Tensor):
        if result.dim() == 0 and (
            result.is_floating_point() if role == "score_mod" else result.dtype == torch.bool
        ):
            return result
        got = f"{dtype_name(result.dtype)} of shape {tuple(result.shape)}"
    else:
        got = f"a Python {type(result).__name__}"
    kind = "floating-point" if role == "score_mod" else "bool"
    raise InvalidArgumentError(f"{_named(role, source)} must return a scalar {kind} tensor, got {got}")


@dataclass(frozen=True)
class _Slot:
    is_captured: bool
    index: int
    inputs: frozenset[int] = frozenset()  # the scalars that it depends on


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # (args, kwargs), with a slot for each tensor

    def run(self, computed: Sequence[Tensor], captured: Sequence[Tensor]) -> Any:
        args, kwargs = _mapped(
            _Slot, lambda slot: (computed, captured)[slot.is_captured][slot.index], self.arguments
        )
        return self.function(*args, **kwargs)


def _replay(steps: list[_Step], result: _Slot, captured: Sequence[Tensor], *scalars: Tensor) -> Tensor:
    computed = list(scalars)
    for step in steps:
        _mapped(Tensor, computed.append, step.run(computed, captured))
    return (computed, captured)[result.is_captured][result.index]


class _Recorder(TorchFunctionMode):
    """Notes each operation that depends on the scalars. The others just run, and their results are captured."""

    def __init__(self, scalars: list[Tensor]) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.captured: list[Tensor] = []
        self.rereads_learned, self.is_pointwise = False, True
        self._computed = list(scalars)
        # Each tensor is held, so that no other can take its id.
        self._slots = {id(x): (x, _Slot(False, index, frozenset([index]))) for index, x in enumerate(scalars)}

    def slot_of(self, tensor: Tensor) -> _Slot:
        if id(tensor) in self._slots:
            slot = self._slots[id(tensor)][1]
            self.rereads_learned |= slot.is_captured and tensor.requires_grad
            return slot
        self._slots[id(tensor)] = tensor, _Slot(True, len(self.captured))
        # Gradients are added up tile by tile, which half precision could not bear.
        tensor = tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
        self.captured.append(tensor.to("meta") if self._computed[0].is_meta else tensor)
        return _Slot(True, len(self.captured) - 1)

    def _inputs_of(self, holder: Any) -> frozenset[int]:
        tensors: list[Tensor] = []
        _mapped(Tensor, tensors.append, holder)
        return frozenset().union(*(self._slots[id(x)][1].inputs for x in tensors if id(x) in self._slots))

    def _check_slice(self, part: slice) -> None:
        if self._inputs_of([part.start, part.stop, part.step]):
            raise ValueError("the bounds of a slice depend on its arguments")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments, name = (args, kwargs or {}), func.__name__
        _mapped(slice, self._check_slice, args)
        inputs = self._inputs_of(arguments)
        if not inputs or name in _DESCRIPTIONS:
            result = func(*args, **arguments[1])
            if not (inputs and isinstance(result, Tensor)):
                return result
        if name == "__setitem__":
            raise ValueError("it assigns to an element; use torch.where")
        pure = name.replace("__i", "__") if name in ("__iand__", "__ior__", "__ixor__") else name
        pure = pure[:-1] if pure.endswith("_") and not pure.endswith("__") else pure
        function = _index if name == "__getitem__" else func if pure == name else getattr(Tensor, pure)
        step = _Step(function, _mapped(Tensor, self.slot_of, arguments))
        result = step.run(self._computed, self.captured)
        if not isinstance(result[0] if isinstance(result, tuple) else result, Tensor):
            raise ValueError(
                f"it reads the value of an argument ({name}), as `if` and `and` do; use torch.where and &"
            )
        self.steps.append(step)
        is_scalar = isinstance(result, Tensor) and result.dim() == 0
        self.is_pointwise &= is_scalar and (
            pure.strip("_") in _POINTWISE
            or (name == "__getitem__" and not self._inputs_of(args[0]) and _are_scalars(args[1]))
        )

        def note(tensor: Tensor) -> None:
            self._slots[id(tensor)] = tensor, _Slot(False, len(self._computed), inputs)
            self._computed.append(tensor)

        _mapped(Tensor, note, result)
        if pure != name:  # The change was made to a copy, which the old name now stands for.
            self._slots[id(args[0])] = args[0], self._slots[id(result)][1]
        return result
