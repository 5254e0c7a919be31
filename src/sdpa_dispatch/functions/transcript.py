"""Notes the ATen operators that a function runs on its scalars.

It runs on probes, which are zeros on the CPU. Each captured tensor that meets one is replaced by a probe too, so its
values, its device and its autograd graph play no part. What depends on no probe just runs, and is then captured.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.cpu.graph import COMPARISONS

from .. import _compat
from . import program
from .program import ARGUMENT, CAST, CONSTANT, DETACH, DIVISIONS, LOOKUP, OUTPUT, Ref, leaves, mapped

MAX_STEPS = 10_000
WRITES = "it writes into a tensor that it has captured, which would happen once and not for each score"
WRITES_AN_ARGUMENT = "it has {} write its result into an argument; use what it returns"
READS_A_VALUE = "it reads the value of an argument ({}), as `if` and `and` do; use torch.where and &"

_CONDITION_OF = {"where": 0, "masked_fill": 1}  # the one operand that is not promoted
_ALIASES = ("detach", "detach_", "alias", "lift_fresh")
_OF_MEMORY = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
_CPU = torch.device("cpu")
_SCALAR_ZERO = functools.partial(torch.zeros, ())


class _Operator(NamedTuple):
    name: str
    is_pointwise: bool
    is_random: bool
    reads_values: bool  # to decide the shape of its result, or to return a number
    is_factory: bool  # it takes only a dtype or a shape from its tensors
    written: tuple[tuple[int, str], ...]  # the position and the name of each argument that it changes


@functools.cache
def _described(op: Any) -> _Operator:
    name, tags = program.short_name(op), op.tags
    has_dynamic_shape = torch.Tag.dynamic_output_shape in tags and name != "index"
    return _Operator(
        name,
        program.is_pointwise(op),
        torch.Tag.nondeterministic_seeded in tags,
        has_dynamic_shape or torch.Tag.data_dependent_output in tags,
        name.startswith("new_") or name.endswith("_like"),
        _compat.written_arguments(op),
    )


def _pure(op: Any) -> Any:
    """The twin of an in-place operator that returns a copy."""
    _, name, overload = str(op).split(".")
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    return getattr(getattr(torch.ops.aten, name), overload)


def _is_continuous(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _storage(tensor: Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except NotImplementedError:  # a sparse tensor, or a wrapper of torch.func
        return None


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Transcript:
    """A value is known by its memory, so `.data`, `detach` and saved tensors all find the step that made it."""

    def __init__(self, decomposition_for: Callable[[Any], Any] | None = None) -> None:
        self.steps: list[tuple[str, Any, dict[str, Any], Any, Sequence[int]]] = []
        self.captured: list[Tensor] = []
        self.differentiable: dict[int, Tensor] = {}  # the score and the lookups, by step
        self.has_own_backward = False  # its gradients are not those of its steps
        self._decomposition_for = decomposition_for
        self._is_tracked: list[bool] = []  # whether a gradient could flow back from each step
        self._values: dict[Any, dict[Any, int]] = {}  # by storage, and then by layout
        self._lookups: dict[Any, int | None] = {}  # by storage. None is for the memory of `_in_full`.
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the tensor, which is held
        self._captured_storages: set[Any] = set()
        self._made: dict[Any, bool] = {}  # storages that the function has made, and whether they have no view
        self._has_outer_modes = bool(_compat.count_dispatch_modes() or _compat.is_transformed())
        self._has_outer_modes |= _compat.is_function_mode_on() or torch.compiler.is_compiling()
        self._is_paused = self._is_on_probes = False

    def mode(self) -> Any:
        """A new one each time: a cycle of references would keep the captured tensors alive."""
        return _compat.dispatch_mode(self._on_operator)

    def is_captured(self, probe: Tensor) -> bool:
        return _storage(probe) in self._lookups

    def step_of(self, tensor: Tensor) -> int | None:
        layouts = self._values.get(_storage(tensor))
        return None if layouts is None else layouts[_layout(tensor)]

    def depends(self, tensor: Tensor) -> bool:
        """Whether it has come from the function's arguments."""
        if _storage(tensor) in self._values:
            return True
        _, stand_in = self._stand_ins.get(id(tensor), (None, None))
        return stand_in is not None and self.lookup_of(stand_in) is None  # It has been written to.

    def lookup_of(self, tensor: Tensor) -> Sequence[Any] | None:
        """The arguments of the lookup that this probe stands for, unless it is a copy or a reshaped view."""
        step = self._lookups.get(_storage(tensor))
        return self.steps[step][1] if step is not None and step == self.step_of(tensor) else None

    @contextlib.contextmanager
    def on_probes(self, is_paused: bool = False) -> Iterator[None]:
        """No tracer, counter or transform of the caller sees what runs inside."""
        before = self._is_on_probes, self._is_paused
        self._is_on_probes, self._is_paused = True, is_paused
        try:
            if self._has_outer_modes and not before[0]:
                with _compat.disable_tracing(has_fake_tensors=False, keeps_grad=True), self.mode():
                    yield
            else:
                yield
        finally:
            self._is_on_probes, self._is_paused = before

    def argument(self, name: str, dtype: torch.dtype, is_tracked: bool) -> Tensor:
        with self.on_probes(is_paused=True):
            leaf = torch.zeros((), dtype=dtype, device=_CPU, requires_grad=is_tracked)
            probe = leaf.clone() if is_tracked else leaf  # A leaf could not be changed in place.
        step = self._add(ARGUMENT, (name,), {}, probe, is_tracked)
        if is_tracked:
            self.differentiable[step] = leaf
        return probe

    def look_up(
        self, number: int, indices: Sequence[Any], dtype: torch.dtype, shape: Sequence[int], may_learn: bool
    ) -> Tensor:
        """A probe for part of a captured tensor. Its elements share memory, so that a large table costs nothing."""
        with self.on_probes(is_paused=True):
            make = functools.partial(torch.empty_strided, shape, [0] * len(shape)) if shape else _SCALAR_ZERO
            leaf = make(dtype=dtype, device=_CPU, requires_grad=may_learn)
        step = self._add(LOOKUP, (number, *mapped(Tensor, self.ref, indices)), {}, leaf, may_learn)
        self._lookups[leaf.untyped_storage()] = step
        if may_learn:
            self.differentiable[step] = leaf
        return leaf

    def capture(self, tensor: Tensor) -> int:
        for number, each in enumerate(self.captured):
            if each is tensor:
                return number
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ValueError("it captures a sparse or nested tensor; make that dense")
        self.captured.append(tensor)
        self._captured_storages.add(_storage(tensor))
        return len(self.captured) - 1

    def may_learn(self, tensor: Tensor) -> bool:
        """An exported program may be trained later, so every float counts but the function's own constants."""
        is_constant = _storage(tensor) in self._made and not tensor.requires_grad
        return _is_continuous(tensor.dtype) and not is_constant and not torch.is_inference_mode_enabled()

    def probe_for(self, tensor: Tensor) -> Tensor:
        """Itself if it is one."""
        if _storage(tensor) in self._values:
            return tensor
        if id(tensor) not in self._stand_ins:
            shape = [int(size) for size in tensor.shape]
            stand_in = self.look_up(self.capture(tensor), (), tensor.dtype, shape, self.may_learn(tensor))
            self._stand_ins[id(tensor)] = tensor, stand_in
        return self._stand_ins[id(tensor)][1]

    def ref(self, tensor: Tensor, is_tracked: bool | None = None) -> Ref:
        """A use of the tensor, which cuts its gradient wherever autograd does."""
        step = self.step_of(self.probe_for(tensor))
        assert step is not None
        if is_tracked is None:
            # A view that was made under `no_grad` has the flag, but no path back.
            has_path = tensor.grad_fn is not None or any(
                tensor is each for each in self.differentiable.values()
            )
            is_tracked = has_path and torch.is_grad_enabled()
        if self._is_tracked[step] and not is_tracked:
            return self._derived(DETACH, Ref(step), self.steps[step][3], False)
        return Ref(step)

    def _derived(self, op: str, operand: Ref, dtype: torch.dtype, is_tracked: bool) -> Ref:
        self.steps.append((op, (operand,), {}, dtype, self.steps[operand.step][4]))
        self._is_tracked.append(is_tracked and _is_continuous(dtype))
        return Ref(len(self.steps) - 1)

    def _cast(self, operand: Ref, dtype: torch.dtype) -> Ref:
        if self.steps[operand.step][3] == dtype:
            return operand
        return self._derived(CAST, operand, dtype, self._is_tracked[operand.step])

    def _add(self, op: str, args: Any, kwargs: dict[str, Any], result: Any, is_tracked: bool) -> int:
        step, is_tensor = len(self.steps), isinstance(result, Tensor)
        if step >= MAX_STEPS:
            raise ValueError(f"it runs more than {MAX_STEPS:,} operations")
        dtype, shape = (result.dtype, result.shape) if is_tensor else (None, ())
        self.steps.append((op, args, kwargs, dtype, shape))
        self._is_tracked.append(is_tracked and (dtype is None or _is_continuous(dtype)))
        if is_tensor:
            # A view of a detached tensor may lie just where the original does, whose gradient must still flow.
            earlier = self._values.get(result.untyped_storage(), {}).get(_layout(result))
            if earlier is None or not self._is_tracked[earlier]:
                self._bind(result, Ref(step))
        else:
            for index, each in enumerate(result):
                if isinstance(each, Tensor):
                    self._add(OUTPUT, (Ref(step), index), {}, each, is_tracked)
        return step

    def _bind(self, tensor: Tensor, value: Ref) -> None:
        self._values.setdefault(tensor.untyped_storage(), {})[_layout(tensor)] = value.step

    def _on_operator(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_paused:
            return op(*args, **kwargs)
        own, tensors = _described(op), list(leaves(Tensor, (args, kwargs)))
        is_on_probes = self._is_on_probes or any(map(self.depends, tensors))
        # In inference mode or from a decomposition, operators arrive before torch has taken them apart.
        if (is_on_probes or own.is_random) and (torch.is_inference_mode_enabled() or self._decomposition_for):
            with self.mode():
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if own.is_random:
            raise ValueError(
                f"it draws random numbers ({own.name}), and all scores would get one draw; draw a tensor outside it"
            )
        if not is_on_probes:
            return self._run_on_captured(op, own, args, kwargs, tensors)
        if self._decomposition_for and (decomposition := self._decomposition_for(op)):
            with self.mode():
                return decomposition(*args, **kwargs)
        if self._has_outer_modes and not self._is_on_probes:  # from TorchScript
            with _compat.without_dispatch_modes():
                return self._record(op, own, args, kwargs, tensors)
        return self._record(op, own, args, kwargs, tensors)

    def _run_on_captured(
        self, op: Any, own: _Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in own.written]
        for storage in map(_storage, leaves(Tensor, targets)):
            if storage not in self._made or storage in self._captured_storages:
                raise ValueError(WRITES)
        result = op(*args, **kwargs)
        inputs = () if own.name == "lift_fresh" else list(map(_storage, tensors))
        for storage in map(_storage, () if own.written else leaves(Tensor, result)):
            if storage not in inputs or storage in self._made:
                self._made[storage] = storage not in inputs
        return result

    def _record(
        self, op: Any, own: _Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        if own.reads_values or (own.name == "index" and any(x.dtype.itemsize == 1 for x in tensors[1:])):
            raise ValueError(READS_A_VALUE.format(own.name))
        kwargs = kwargs | {"device": _CPU} if "device" in kwargs else kwargs
        if own.is_factory or not tensors or (own.name == "lift_fresh" and not self.depends(args[0])):
            constant = op(*args, **kwargs)
            constant = constant.zero_() if "empty" in own.name else constant
            self._add(CONSTANT, (constant.tolist(),), {}, constant, False)
            return constant
        if own.name in _ALIASES:
            return op(self.probe_for(args[0]))
        refs, keywords = mapped(Tensor, self.ref, (args, kwargs))
        args, kwargs = mapped(Tensor, self.probe_for, (args, kwargs))
        if own.written:
            return self._write(op, own, args, kwargs, refs, keywords)
        return self._compute(op, own, args, kwargs, refs, keywords)

    def _compute(self, op: Any, own: _Operator, args: Any, kwargs: Any, refs: Any, keywords: Any) -> Any:
        """Integers are kept at 0, which any index may be. So a divisor has to be replaced."""
        if own.name in DIVISIONS and isinstance(args[1], Tensor):
            args = (args[0], torch.ones_like(args[1]))
        if not own.is_pointwise:
            args, kwargs = mapped(Tensor, self._in_full, (args, kwargs))
        result = op(*args, **kwargs)
        for each in leaves(Tensor, result):
            if not each.is_floating_point() and each.untyped_storage() not in self._values:
                each.zero_()
        if own.name in ("_to_copy", "clone"):
            self._bind(result, self._cast(refs[0], result.dtype))
            return result
        if not isinstance(result, (Tensor, tuple, list)):
            raise ValueError(READS_A_VALUE.format(own.name))
        is_tracked = any(self._is_tracked[ref.step] for ref in leaves(Ref, (refs, keywords)))
        keywords = {name: each for name, each in keywords.items() if name not in _OF_MEMORY}
        if own.is_pointwise and isinstance(result, Tensor):
            refs, wide = self._promoted(own.name, args, refs, result)
            if wide != result.dtype:
                self._add(str(op), refs, keywords, result.to(wide), is_tracked)
                self._bind(result, self._cast(Ref(len(self.steps) - 1), result.dtype))
                return result
        self._add(str(op), refs, keywords, result, is_tracked)
        return result

    def _in_full(self, probe: Tensor) -> Tensor:
        """Gives each element of a lookup its own memory, or its views could not be told apart."""
        if not probe.dim() or self.lookup_of(probe) is None:
            return probe
        full = torch.zeros(probe.shape, dtype=probe.dtype, device=_CPU)
        self._bind(full, self.ref(probe, True))
        self._lookups[full.untyped_storage()] = None
        return full

    def _promoted(self, name: str, args: Any, refs: Any, result: Tensor) -> tuple[list[Any], torch.dtype]:
        """Casts the operands as torch has. Promotion tells scalars from other tensors, so a grid would differ.

        Also returns the dtype that the step gives.
        """
        dtype = torch.result_type(args[0], args[1]) if name in COMPARISONS else result.dtype
        is_complex = any(each.is_complex() for each in leaves(Tensor, args))
        if is_complex or (dtype == torch.bool and name not in _CONDITION_OF):
            return refs, result.dtype
        promoted = [
            self._cast(ref, dtype) if isinstance(ref, Ref) and at != _CONDITION_OF.get(name) else ref
            for at, ref in enumerate(refs)
        ]
        # In half precision, torch multiplies or divides by a scalar without rounding it first.
        is_half = dtype in (torch.float16, torch.bfloat16)
        if is_half and name in ("mul", "div") and not getattr(args[1], "shape", ()):
            widened = mapped(Ref, lambda ref: self._cast(ref, torch.float32), [promoted[0], refs[1]])
            return widened, torch.float32
        return promoted, result.dtype

    def _write(self, op: Any, own: _Operator, args: Any, kwargs: Any, refs: Any, keywords: Any) -> Tensor:
        """Records the operator that returns a copy, and lets the target's memory stand for its result."""
        target, step = args[0], self.step_of(args[0])
        if [at for at, _ in own.written] != [0] or not own.name.endswith("_"):
            raise ValueError(WRITES_AN_ARGUMENT.format(own.name))
        if torch.Tag.inplace_view in op.tags:  # It changes only the shape.
            view = self._compute(_pure(op), _described(_pure(op)), args, kwargs, refs, keywords)
            self._bind(op(*args, **kwargs), self.ref(view, True))
            return target
        if self.is_captured(target):
            lookup = self.lookup_of(target)
            if lookup is None or len(lookup) > 1 or not self._made.get(_storage(self.captured[lookup[0]])):
                raise ValueError(WRITES)
            del self._lookups[target.untyped_storage()]
        if len(self._values[target.untyped_storage()]) > 1 or 0 in target.stride():
            raise ValueError("it changes a tensor in place that it has a view of; use torch.where")
        # The value changes, and the gradient still flows as if it had not.
        self.has_own_backward |= refs[0].step != step
        if own.name in ("copy_", "fill_") and isinstance(args[1], Tensor):
            copy, value = args[1], refs[1]
        elif own.name in ("fill_", "zero_"):
            copy = op(target.clone(), *args[1:])
            value = Ref(self._add(CONSTANT, (copy.tolist(),), {}, copy, False))
        else:
            copy = self._compute(_pure(op), _described(_pure(op)), args, kwargs, refs, keywords)
            value = self.ref(copy, True)
        takes_dtype = own.name == "copy_" or torch.can_cast(copy.dtype, target.dtype)
        if copy.shape != target.shape or not takes_dtype:
            raise ValueError(f"the result of {own.name} does not fit the tensor that it is to change")
        self._bind(target, self._cast(value, target.dtype))
        return target
