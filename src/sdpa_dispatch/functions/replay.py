"""Runs a program as torch operations: on scalars, or on a grid of scores at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _compat
from ..errors import InvalidArgumentError
from .program import ARGUMENT, CAST, CONSTANT, DETACH, DIVISIONS, LOOKUP, OUTPUT, Program, Ref, Step, mapped

GRID_DIMS = 4  # batch, head, row and key


class Replay:
    """On scalars. Dynamo has to follow this class, for FlexAttention."""

    def __init__(self, program: Program, arguments: dict[str, Tensor]) -> None:
        self.program, self.arguments = program, arguments
        self.values: list[Any] = []

    def run(self) -> Tensor:
        for step in self.program.steps[: self.program.result + 1]:
            self.values.append(self.evaluate(step))
        result = self.values[-1]
        if self.program.gradients is None or not torch.is_grad_enabled():
            return result
        if _compat.is_transformed() or _compat.is_forward_mode():
            raise InvalidArgumentError(
                f"{self.program} defines its own gradient, so it has only a first, in reverse"
            )
        inputs = [self.values[step] for step, _ in self.program.gradients]
        result = torch.broadcast_tensors(result.detach(), self.arguments["score"])[0]
        return _RecordedBackward.apply(self, result, *inputs)

    def gradients(self, grad: Tensor) -> list[Tensor]:
        """From the steps that autograd was seen to run."""
        program = self.program
        assert program.gradients is not None
        del self.values[program.result + 1 :]
        self.arguments["grad"] = grad
        for step in program.steps[program.result + 1 :]:
            self.values.append(self.evaluate(step))
        return [self.values[step] for _, step in program.gradients]

    def evaluate(self, step: Step) -> Any:
        if step.name == ARGUMENT:
            return self.arguments[step.args[0]]
        if step.name == CONSTANT:
            return self.constant(step)
        operands = {index: self.operand(step, index) for index in step.operands}
        if step.name == LOOKUP:
            return self.look_up(step, [operands[x.step] if isinstance(x, Ref) else x for x in step.args[1:]])
        return self.apply(step, operands)

    def operand(self, step: Step, index: int) -> Any:
        return self.values[index]

    def constant(self, step: Step) -> Tensor:
        device = self.arguments["j"].device
        if step.shape:
            return torch.tensor(step.args[0], dtype=step.dtype, device=device).view(step.shape)
        return torch.full((), step.args[0], dtype=step.dtype, device=device)

    def look_up(self, step: Step, indices: list[Any]) -> Tensor:
        raise NotImplementedError

    def apply(self, step: Step, operands: dict[int, Any]) -> Any:
        args, kwargs = mapped(Ref, lambda ref: operands[ref.step], (step.args, step.kwargs))
        if step.name == CAST:
            return args[0].to(step.dtype)
        if step.name == DETACH:
            return args[0].detach()
        if step.name == OUTPUT:
            return args[0][args[1]]
        if step.name in ("view", "_unsafe_view"):  # Strides may differ from those that were traced.
            return args[0].reshape(args[1]) if isinstance(args[1], list) else args[0].view(args[1])
        return step.op(*args, **kwargs)


class _RecordedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.replay = replay
        return result.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.replay.gradients(grad)


class GuardedReplay(Replay):
    """On the scalars of FlexAttention's kernel, or on 4-D tensors that broadcast, with `is_grid`.

    An index outside a captured tensor and an integer divisor of 0 are replaced, and noted in `faults`.
    Nothing flows back from a score that is not `visible`, not even 0 times NaN.
    """

    def __init__(
        self,
        program: Program,
        arguments: dict[str, Tensor],
        captured: Sequence[Tensor],
        is_grid: bool,
        visible: Tensor | None = None,
        cuts: list[tuple[int, list[Any], Tensor]] | None = None,
    ) -> None:
        """With `cuts`, what is read from a learned tensor becomes a leaf, and is listed there with its indices."""
        super().__init__(program, arguments)
        self.captured, self.is_grid, self.visible, self.cuts = captured, is_grid, visible, cuts
        self.faults: Tensor | None = None
        self._learns: list[bool] = []  # whether each step depends on a learned tensor

    def evaluate(self, step: Step) -> Any:
        if self.visible is not None and len(self._learns) == len(self.values):
            is_learned = step.name == LOOKUP and self._is_learned(step)
            self._learns.append(is_learned or any([self._learns[index] for index in step.operands]))
        return super().evaluate(step)

    def _is_learned(self, lookup: Step) -> bool:
        tensor = self.captured[lookup.args[0]]
        # Dynamo cannot look inside vmap's wrapper, and FlexAttention never gets one.
        return torch.is_grad_enabled() and (
            _compat.requires_grad(tensor) if self.is_grid else tensor.requires_grad
        )

    def gradients(self, grad: Tensor) -> list[Tensor]:
        return [self._where_visible(each, 0) for each in super().gradients(grad)]

    def operand(self, step: Step, index: int) -> Any:
        value, source = self.values[index], self.program.steps[index]
        # A learned tensor's gradient is summed over the scores, so hidden ones must be made harmless first.
        needs_guard = self.visible is not None and self._learns[len(self.values)] and bool(source.reads)
        is_float = source.dtype is not None and source.dtype.is_floating_point
        if needs_guard and is_float and self.program.gradients is None:
            return self._where_visible(value, 1)
        return value

    def _where_visible(self, value: Tensor, filler: int) -> Tensor:
        if self.visible is None:
            return value
        own_dims = value.dim() - GRID_DIMS if self.is_grid else 0
        visible = self.visible[(..., *[None] * own_dims)] if own_dims else self.visible
        return torch.where(visible, value, value.new_full((), filler))

    def _note(self, is_bad: Tensor) -> None:
        if self.is_grid and is_bad.dim() > GRID_DIMS:
            is_bad = is_bad.flatten(GRID_DIMS).any(GRID_DIMS)
        self.faults = is_bad if self.faults is None else self.faults | is_bad

    def _on_grid(self, value: Tensor) -> Tensor:
        return value[(None,) * GRID_DIMS] if self.is_grid else value

    def constant(self, step: Step) -> Tensor:
        return self._on_grid(super().constant(step))

    def look_up(self, step: Step, indices: list[Any]) -> Tensor:
        tensor = self.captured[step.args[0]]
        for axis, index in enumerate(indices):
            if isinstance(index, Tensor):
                index = index.long()
                wrapped = torch.where(index < 0, index + tensor.shape[axis], index)
                indices[axis] = wrapped.clamp(0, tensor.shape[axis] - 1)
                self._note(indices[axis] != wrapped)
        learns = self._is_learned(step)
        if learns and not self.is_grid and "i" not in step.reads and "j" not in step.reads:
            # Inductor cannot scatter a tile's gradient by a computed index that has no dimension of the tile.
            along_keys = self.arguments["j"].clamp(max=0)
            indices = [each + along_keys if isinstance(each, Tensor) else each for each in indices]
        # Gradients are added up entry by entry, which half precision could not bear. FlexAttention sees to that.
        wide = torch.promote_types(tensor.dtype, torch.float32) if learns and self.is_grid else tensor.dtype
        if self.cuts is not None and learns:
            value = tensor.detach()[tuple(indices)].to(wide).requires_grad_()
            self.cuts.append((step.args[0], indices, value))
        else:
            value = tensor.to(wide)[tuple(indices)] if indices else tensor.to(wide)
        return (value if step.operands else self._on_grid(value)).to(step.dtype)

    def apply(self, step: Step, operands: dict[int, Any]) -> Any:
        if step.name in DIVISIONS and not step.dtype.is_floating_point and isinstance(step.args[1], Ref):
            divisor = operands[step.args[1].step]
            self._note(divisor == 0)
            dividend = operands[step.args[0].step] if isinstance(step.args[0], Ref) else step.args[0]
            # The least integer over -1 would end the process. Over 1, it gives what wrapping would.
            overflows = (divisor == -1) & (dividend == torch.iinfo(step.dtype).min) & step.dtype.is_signed
            operands[step.args[1].step] = torch.where((divisor == 0) | overflows, 1, divisor)
        if step.is_pointwise or step.name == OUTPUT or not self.is_grid:
            return super().apply(step, operands)
        apply = super().apply

        def on_scalars(*own: Tensor) -> Any:
            return apply(step, dict(zip(operands, own, strict=True)))

        try:
            with _compat.vmap_inside_operator():
                return _over_grid(on_scalars, GRID_DIMS, *operands.values())
        except (IndexError, RuntimeError) as error:
            raise InvalidArgumentError(f"{self.program} failed in {step.name}: {error}") from error


def _over_grid(function: Callable[..., Any], dims: int, *tensors: Tensor) -> Any:
    """Maps over the leading dimensions, and keeps a size of 1 where every tensor has it."""
    if dims == 0:
        return function(*tensors)
    mapped_dims = tuple(None if each.shape[0] == 1 else 0 for each in tensors)
    inner = [each[0] if dim is None else each for each, dim in zip(tensors, mapped_dims, strict=True)]
    if 0 not in mapped_dims:
        return mapped(Tensor, lambda each: each[None], _over_grid(function, dims - 1, *inner))
    return torch.vmap(partial(_over_grid, function, dims - 1), mapped_dims)(*inner)
