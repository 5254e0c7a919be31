"""Every private name of torch that the library uses. Checked on torch 2.11 and 2.14.

Nothing here may import Dynamo, which imports Triton.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import (
    _get_cudnn_sdp_enabled,
    _get_deterministic_algorithms,
    _get_flash_sdp_enabled,
    _get_math_sdp_enabled,
    _get_mem_efficient_sdp_enabled,
    _get_overrideable_sdp_enabled,
    _get_sdp_priority_order,
)
from torch._library.effects import EffectType
from torch.autograd import forward_ad
from torch.nn.attention import current_flash_attention_impl
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

TorchBackend = torch._C._SDPBackend
# `patch` replaces the name in torch.nn.functional, never this one.
torch_attention = torch._C._nn.scaled_dot_product_attention
torch_choice = torch._fused_sdp_choice
cudnn_forward = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default

is_any_autocast_on = torch._C._is_any_autocast_enabled  # but for MPS's
without_autocast = torch._C._DisableAutocast
is_transformed = torch._C._are_functorch_transforms_active
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
count_dispatch_modes = torch._C._len_torch_dispatch_stack
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
without_dispatch_modes = _python_dispatch._disable_current_modes
no_torch_function = torch._C._disabled_torch_function_impl
make_wrapper_subclass = Tensor._make_wrapper_subclass
tree_map_only = _pytree.tree_map_only
assert_when_run = torch._assert_async
is_jit_tracing = torch._C._is_tracing
is_function_mode_on = torch._C._is_torch_function_mode_enabled
never_compiled = torch._disable_dynamo
assume = torch._check
encoded_environment: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
ORDERED_EFFECT = EffectType.ORDERED

TORCH_SWITCHES = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "OVERRIDEABLE", "MATH")


def torch_state() -> tuple[Any, ...]:
    """`TORCH_SWITCHES`, then all else of torch's state that a plan depends on. Every call pays for this."""
    return (
        _get_cudnn_sdp_enabled(), _get_flash_sdp_enabled(), _get_mem_efficient_sdp_enabled(),
        _get_overrideable_sdp_enabled(), _get_math_sdp_enabled(), *_get_sdp_priority_order(),
        _get_deterministic_algorithms() and (torch.is_deterministic_algorithms_warn_only_enabled(),),
        forward_ad._current_level, count_dispatch_modes(), current_flash_attention_impl(),
    )  # fmt: skip


def torch_priority() -> list[str]:
    return [TorchBackend(number).name for number in _get_sdp_priority_order()]


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def requires_grad(tensor: Any) -> bool:
    """Also sees the flag of a tensor inside vmap's wrapper."""
    functorch = torch._C._functorch
    while (
        isinstance(tensor, Tensor)
        and not tensor.requires_grad
        and functorch.is_functorch_wrapped_tensor(tensor)
    ):
        tensor = functorch.get_unwrapped(tensor)
    return tensor is not None and tensor.requires_grad


def tensor_guards(
    tensors: list[Tensor], sizes: list[list[Any]], strides: list[list[Any]]
) -> Callable[..., bool]:
    """A test of whether other tensors are like these, under the same modes. A None lets that number differ."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def version_of(tensor: Tensor) -> int:
    return tensor._version


def writes_in_place(operator: Any) -> bool:
    return operator._schema.is_mutable


def constant_result(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`: it runs while tracing, and only its result is kept."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_result
def is_exporting() -> bool:
    """In torch 2.11, Dynamo takes `torch.compiler.is_exporting()` to be true under `torch.compile` too.

    So the flag behind that function is read where there is one. torch 2.16 has none.
    """
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def holds(condition: Any) -> bool:
    """Whether it is known to. Of a size that depends on data, little is."""
    if not (torch.compiler.is_dynamo_compiling() or isinstance(condition, torch.SymBool)):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def depends_on_data(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None and not size.node.expr.is_number


def example_size(size: Any) -> int:
    """A symbolic size's present value, with no guard on it. Each one that depends on data gets its own."""
    if isinstance(size, int):
        return size
    known = size.node.shape_env.backed_var_to_val
    values = {
        x: known.get(x, 1031 + 2 * int("0" + "".join(filter(str.isdigit, x.name))))
        for x in size.node.expr.free_symbols
    }
    return int(size.node.expr.xreplace(values))


@constant_result
def may_break_graph() -> bool:
    """Not under `fullgraph`, nor in an export."""
    if is_exporting():
        return False
    return not sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx().one_graph


@contextlib.contextmanager
def recompile_limit(limit: int, message: str) -> Iterator[None]:
    """For a function that was compiled with `fullgraph`."""
    try:
        with torch._dynamo.config.patch(recompile_limit=limit):
            yield
    except torch._dynamo.exc.FailOnRecompileLimitHit as error:
        raise RuntimeError(message) from error


@contextlib.contextmanager
def paused_jit_trace() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def has_function_modes() -> bool:
    """Other than the one that sets a default device."""
    modes = torch.overrides._get_current_function_mode_stack() if is_function_mode_on() else ()
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


@contextlib.contextmanager
def beneath_function_modes(mode: Any) -> Iterator[None]:
    def restack(*lowest: Any, dropped: int) -> None:
        modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
        for each in (*lowest, *modes[::-1][dropped:]):
            torch.overrides._push_mode(each)

    restack(mode, dropped=0)
    try:
        yield
    finally:
        restack(dropped=1)


@contextlib.contextmanager
def off_the_record(has_fake_tensors: bool) -> Iterator[None]:
    """No graph, counter or selective checkpoint sees the operations inside."""
    with torch.no_grad(), torch._C.DisableTorchFunction():
        if has_fake_tensors:
            from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

            with disable_proxy_modes_tracing():
                yield
        else:
            with without_dispatch_modes(), torch._C._DisableFuncTorch():
                yield


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """A custom operator's body runs with autograd's dispatch keys switched off."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack, torch.enable_grad():
        for key in (
            keys.AutogradFunctionality,
            keys.AutogradOther,
            keys.AutogradNestedTensor,
            keys.ADInplaceOrView,
        ):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def without_guards() -> Any:
    """What is asked of symbolic sizes inside does not tie the graph to the answers."""
    mode: Any = torch._guards.detect_fake_mode()
    return mode.shape_env.suppress_guards() if mode and mode.shape_env else contextlib.nullcontext()


def is_fake(tensor: Any) -> bool:
    return torch._subclasses.fake_tensor.is_fake(tensor)


def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx


def known_lengths(jagged: Any) -> tuple[int | None, int | None]:
    """The shortest and the longest sequence, where the tensor remembers them."""
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen


def longest_length(jagged: Any) -> int:
    return jagged._get_max_seqlen()


def nested_shapes(strided: Any) -> list[list[int]]:
    return strided._nested_tensor_size().tolist()


def multihead_helpers() -> list[Any]:
    """Dynamo cannot trace the first, nor in torch 2.11 the second under a default device."""
    functional: Any = torch.nn.functional
    return [functional._check_key_padding_mask, functional._in_projection_packed]


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """True where it cannot be told, which costs only a slower way."""
    return bool(getattr(module, "_forward_hooks", True) or getattr(module, "_forward_pre_hooks", True))


def _context_parallel() -> Any:
    return sys.modules.get("torch.distributed.tensor.experimental._context_parallel._attention")


@constant_result
def context_parallel_layout() -> str | None:
    """How torch's `context_parallel` has dealt out the tokens, or None outside it."""
    module = _context_parallel()
    if module is None or cudnn_forward not in module.DTensor._op_dispatcher._custom_op_handlers:
        return None
    return "zigzag" if module._cp_options.enable_load_balance else "contiguous"


def in_place_of(current: Any, function: Any) -> Any:
    """`function`, inside a copy of `context_parallel`'s wrapper if `current` is that."""
    module = _context_parallel()
    if module is None or current not in module._replaced_functions:
        return function
    cells = zip(current.__code__.co_freevars, current.__closure__, strict=True)
    closure = tuple(CellType(function) if name == "target_fn" else cell for name, cell in cells)
    wrapper = FunctionType(current.__code__, current.__globals__, closure=closure)
    module._replaced_functions[wrapper] = module._replaced_functions[current]
    return wrapper
