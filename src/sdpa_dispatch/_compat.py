"""Every private name of torch and Python that the library uses, and what happens without it.

Nothing here may import Dynamo, which imports Triton.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, current_flash_attention_impl
from torch.utils.module_tracker import ModuleTracker

from ._private_names import declare, find, private, reason, require

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_result(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`: it runs while tracing, and only its result is kept."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_result
def _has(name: str) -> bool:
    return find(name) is not None


@constant_result
def _reason(name: str) -> str:
    return reason(name)


# Public names that take the place of private ones, or stand in for them.

TorchBackend = SDPBackend
is_function_mode_on = functools.partial(torch.overrides.has_torch_function, (None,))
no_torch_function = torch.nn.Parameter.__torch_function__
_tracker = ModuleTracker()


def is_in_backward() -> bool:
    return _tracker.is_bw


def requires_grad(tensor: Any) -> bool:
    """Also sees the flag of a tensor inside vmap's wrapper."""
    while isinstance(tensor, Tensor) and not tensor.requires_grad:
        outer, tensor = tensor, torch.func.debug_unwrap(tensor, recurse=False)
        if tensor is outer:
            break
    return tensor is not None and tensor.requires_grad


def tree_map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return torch.fx.node.map_aggregate(tree, lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf)


class _Untransformable(torch.autograd.Function):
    """torch.func refuses a function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


@constant_result
def _probe_for_transforms() -> bool:
    try:
        _Untransformable.apply()
    except RuntimeError:
        return True
    return False


class _ProbedDualLevel:
    """Outside a dual level, `unpack_dual` returns the very tensor that it was given."""

    probe = torch.empty(0, device="cpu")

    @property
    def _current_level(self) -> int:
        return -1 if forward_ad.unpack_dual(self.probe).primal is self.probe else 0


@contextlib.contextmanager
def _disable_each_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in ("cpu", "cuda", "xpu", "mps"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _disable_when_called(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: torch.compiler.disable(function)(*arguments)


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _is_subclass(tensor: Any) -> bool:
    plain = (Tensor, torch.nn.Parameter)
    return isinstance(tensor, Tensor) and type(torch.func.debug_unwrap(tensor)) not in plain


def _context_needed_if(is_needed: Callable[[], Any], name: str, cost: str) -> Any:
    return private(name, cost, lambda: require(name) if is_needed() else contextlib.nullcontext())


# What every call reads. The public forms are a Python frame slower.

_SLOWER = "each call takes a little longer"
_cuda = torch.backends.cuda
_is_cudnn_on = private("torch._C:_get_cudnn_sdp_enabled", _SLOWER, _cuda.cudnn_sdp_enabled)
_is_flash_on = private("torch._C:_get_flash_sdp_enabled", _SLOWER, _cuda.flash_sdp_enabled)
_is_efficient_on = private(
    "torch._C:_get_mem_efficient_sdp_enabled", _SLOWER, _cuda.mem_efficient_sdp_enabled
)
_is_math_on = private("torch._C:_get_math_sdp_enabled", _SLOWER, _cuda.math_sdp_enabled)
_is_overrideable_on = private(
    "torch._C:_get_overrideable_sdp_enabled", "torch's OVERRIDEABLE backend counts as enabled", lambda: True
)
_priority_order = private(
    "torch._C:_get_sdp_priority_order",
    "set_priority is followed only in our sdpa_kernel, and not in torch's",
    tuple,
)
_is_deterministic = private(
    "torch._C:_get_deterministic_algorithms", _SLOWER, torch.are_deterministic_algorithms_enabled
)
_has_dual_level = _has(declare("torch.autograd.forward_ad:_current_level", _SLOWER))
_dual: Any = forward_ad if _has_dual_level else _ProbedDualLevel()
is_any_autocast_on = private("torch._C:_is_any_autocast_enabled", _SLOWER, lambda: True)  # except on MPS
without_autocast = private("torch._C:_DisableAutocast", _SLOWER, _disable_each_autocast)
is_transformed = private("torch._C:_are_functorch_transforms_active", _SLOWER, _probe_for_transforms)
is_jit_tracing = private("torch._C:_is_tracing", _SLOWER, torch.jit.is_tracing)
count_dispatch_modes = private(
    "torch._C:_len_torch_dispatch_stack", "every call takes the slower way of a traced one", lambda: 1
)
is_legacy_batched = private(
    "torch._C:_functorch.is_legacy_batchedtensor", "backward takes a little longer", lambda tensor: True
)
TENSOR_GUARDS = declare("torch._C:_dynamo.guards.TensorGuards", "a repeated call takes a little longer")
has_tensor_guards = _has(TENSOR_GUARDS)
_has_encoded_environment = all(
    [_has(declare(name, _SLOWER)) for name in ("os:environ._data", "os:environ.encodekey")]
)
encoded_environment = require("os:environ._data") if _has_encoded_environment else os.environ
encode_variable = require("os:environ.encodekey") if _has_encoded_environment else str

TORCH_SWITCHES = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "OVERRIDEABLE", "MATH")


def torch_state() -> tuple[Any, ...]:
    """`TORCH_SWITCHES`, then all else of torch's state that a plan depends on. Every call pays for this."""
    return (
        _is_cudnn_on(),
        _is_flash_on(),
        _is_efficient_on(),
        _is_overrideable_on(),
        _is_math_on(),
        *_priority_order(),
        _is_deterministic() and (torch.is_deterministic_algorithms_warn_only_enabled(),),
        _dual._current_level,
        count_dispatch_modes(),
        current_flash_attention_impl(),
    )


def torch_priority() -> list[str]:
    return [TorchBackend(number).name for number in _priority_order()]


def is_forward_mode() -> bool:
    return _dual._current_level >= 0


def tensor_guards(
    tensors: list[Tensor], sizes: list[list[Any]], strides: list[list[Any]]
) -> Callable[..., bool]:
    """A predicate: whether other tensors match these, under the same modes. A size or stride of None matches any."""
    return require(TENSOR_GUARDS)(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


# torch's own kernels.

# `patch` replaces the name in torch.nn.functional, never this one.
torch_attention = private(
    "torch._C:_nn.scaled_dot_product_attention",
    "native calls whatever torch.nn.functional held when this library was imported",
    F.scaled_dot_product_attention,
)
_CHOICE = "torch:_fused_sdp_choice"
_CUDNN_FORWARD = "torch:ops.aten._scaled_dot_product_cudnn_attention.default"
_CUDNN_BACKWARD = "torch:ops.aten._scaled_dot_product_cudnn_attention_backward.default"
torch_choice = private(_CHOICE, "the native backend is unavailable")
cudnn_forward = private(_CUDNN_FORWARD, "the cudnn backend is unavailable")
cudnn_backward = private(_CUDNN_BACKWARD, "the cudnn backend is unavailable")
_NEEDED_BY_BACKEND = {"native": [_CHOICE], "cudnn": [_CUDNN_FORWARD, _CUDNN_BACKWARD]}


def lacked_by(backend: str) -> list[str]:
    """The reason for each missing name that this backend cannot do without."""
    return [reason(name) for name in _NEEDED_BY_BACKEND.get(backend, ()) if not _has(name)]


# Tensors and operators.

make_wrapper_subclass = private(
    "torch:Tensor._make_wrapper_subclass", 'attn_implementation="dispatch" is unavailable'
)
_VERSION = declare("torch:Tensor._version", "profile reads a mask again at each call")
_SCHEMA = declare(
    "torch:ops.aten.add_.Tensor._schema",
    'no function can be traced, and a model that computes with its mask cannot run on "dispatch"',
)
_DECOMPOSITIONS = declare(
    "torch._decomp:decomposition_table",
    "more functions run on tiled, since the cpu kernels lack their operations",
)


def version_of(tensor: Tensor) -> int | None:
    """None where edits are not counted."""
    return tensor._version if _has(_VERSION) and not tensor.is_inference() else None


def written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """The position and the name of each that it changes in place."""
    require(_SCHEMA)
    return tuple((at, each.name) for at, each in enumerate(operator._schema.arguments) if each.is_write)


def writes_in_place(operator: Any) -> bool:
    return bool(written_arguments(operator))


def decomposition_for(operator: Any) -> Callable[..., Any] | None:
    return (find(_DECOMPOSITIONS) or {}).get(operator)


# Tracing.

assert_when_run = private(
    "torch:_assert_async", "a check of values waits for the device, and breaks a compiled graph", _assert_now
)
assume = private("torch:_check", "sizes that depend on data cannot be traced beside a mask or a value")
never_compiled = private(
    "torch:_disable_dynamo", "a compiled call with functions breaks the graph twice", _disable_when_called
)
_NOT_WHOLE = "a call with functions cannot be compiled with fullgraph"
_BYPASS = declare("torch._higher_order_ops.wrap:dynamo_bypassing_wrapper", _NOT_WHOLE)
_SIDE_EFFECTS = declare(
    "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer", _NOT_WHOLE
)
is_fake = private(
    "torch._subclasses.fake_tensor:is_fake", "profile gives no advice on tensor subclasses", _is_subclass
)
_detect_fake_mode = private(
    "torch._guards:detect_fake_mode", "a graph compiled under record may serve fewer sizes", lambda: None
)
ORDERED_EFFECT = find(
    declare(
        "torch._library.effects:EffectType.ORDERED", "record, profile and the log may miss compiled calls"
    )
)
_CURRENT_TRANSLATOR = declare(
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "a compiled call with functions always runs as it does under fullgraph, and a graph's calls share one site",
)
_RECOMPILE_ERROR = declare(
    "torch._dynamo.exc:FailOnRecompileLimitHit", "flex gives no advice when it has compiled too often"
)
_NO_JIT_TRACE = "torch.jit.trace cannot follow a call"
_get_tracing_state = private("torch._C:_get_tracing_state", _NO_JIT_TRACE)
_set_tracing_state = private("torch._C:_set_tracing_state", _NO_JIT_TRACE)
_exclude_dispatch_key = private(
    "torch._C:_SetExcludeDispatchKeyGuard",
    'functions cannot train or use vectors, nor a compiled model on "dispatch" train on packed documents',
)


@constant_result
def is_exporting() -> bool:
    """In torch 2.11, Dynamo takes `torch.compiler.is_exporting()` to be true under `torch.compile` too.

    So the flag behind that function is read where there is one. torch 2.16 has none.
    """
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def statically_known(condition: Any) -> bool:
    """Whether the condition is known to be true. For a size that depends on data, it seldom is."""
    if not (torch.compiler.is_dynamo_compiling() or isinstance(condition, torch.SymBool)):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def is_unbacked(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None and not size.node.expr.is_number


def size_hint(size: Any) -> int:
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
    if is_exporting() or not _has(_CURRENT_TRANSLATOR):
        return False
    return not getattr(require(_CURRENT_TRANSLATOR)(), "one_graph", True)


def as_subgraph(wrapper: Callable[..., Any], body: Callable[..., Any], *arguments: Any) -> Any:
    """Dynamo traces `body`, which may enter a mode. Its graph calls `wrapper(subgraph)`, which it does not trace."""
    for name in (_BYPASS, _SIDE_EFFECTS):
        if not _has(name):
            raise RuntimeError(_reason(name))
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as unchecked
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper

    return dynamo_bypassing_wrapper(wrapper, lambda *own: unchecked(body, *own), *arguments)


def frames_in_dynamo() -> Iterator[tuple[str, Any, int, Any]]:
    """The module's name, the code, the line and the `self` of each function being traced, innermost first."""
    frame = require(_CURRENT_TRANSLATOR)().output.current_tx if _has(_CURRENT_TRANSLATOR) else None
    while frame is not None:
        owner = getattr(frame.symbolic_locals.get("self"), "value", None)
        yield frame.f_globals.get("__name__", ""), frame.f_code, frame.lineno, owner
        frame = frame.parent


@contextlib.contextmanager
def recompile_limit(limit: int, message: str) -> Iterator[None]:
    """For a function that was compiled with `fullgraph`."""
    config: Any = torch.compiler.config
    try:
        with config.patch(recompile_limit=limit):
            yield
    except find(_RECOMPILE_ERROR) or () as error:  # noqa: B030
        raise RuntimeError(message) from error


@contextlib.contextmanager
def paused_jit_trace() -> Iterator[None]:
    state = _get_tracing_state()
    _set_tracing_state(None)
    try:
        yield
    finally:
        _set_tracing_state(state)


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """A custom operator's body runs with autograd's dispatch keys switched off."""
    keys = torch.DispatchKey
    with contextlib.ExitStack() as stack, torch.enable_grad():
        for key in (
            keys.AutogradFunctionality,
            keys.AutogradOther,
            keys.AutogradNestedTensor,
            keys.ADInplaceOrView,
        ):
            stack.enter_context(_exclude_dispatch_key(key, False))
        yield


@contextlib.contextmanager
def vmap_inside_operator() -> Iterator[None]:
    """Under a dispatch mode, a custom operator's body also runs with vmap's dispatch keys switched off."""
    with contextlib.ExitStack() as stack:
        for name in ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode"):
            stack.enter_context(_exclude_dispatch_key(getattr(torch.DispatchKey, f"FuncTorch{name}"), False))
        yield


def without_guards() -> Any:
    """What is asked of symbolic sizes inside does not tie the graph to the answers."""
    mode = _detect_fake_mode()
    return mode.shape_env.suppress_guards() if mode and mode.shape_env else contextlib.nullcontext()


# Modes.

dispatch_modes = private(
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "FlopCounterMode does not count our kernels",
    list,
)
without_dispatch_modes = _context_needed_if(
    count_dispatch_modes,
    "torch.utils._python_dispatch:_disable_current_modes",
    "a call that is traced or under a dispatch mode cannot use native, cudnn or a repair",
)
_without_transforms = _context_needed_if(
    is_transformed, "torch._C:_DisableFuncTorch", "torch.func cannot transform our kernels"
)
_without_function_modes = private(
    "torch._C:DisableTorchFunction",
    "a TorchFunctionMode also sees a call being planned",
    contextlib.nullcontext,
)
_FUNCTION_MODE_STACK = [
    declare(f"torch.overrides:{name}", "a TorchFunctionMode does not see a call as torch's own function")
    for name in ("_get_current_function_mode_stack", "_pop_mode", "_push_mode")
]
_function_modes, _pop_mode, _push_mode = map(find, _FUNCTION_MODE_STACK)

_DISPATCH_MODE = declare("torch.utils._python_dispatch:TorchDispatchMode", "no function can be traced")


def dispatch_mode(handler: Callable[[Any, Any, dict[str, Any]], Any]) -> Any:
    """A mode that hands over each operator with its arguments and keywords."""
    mode = _forwarding_mode()()
    mode.handler = handler
    return mode


@functools.cache
def _forwarding_mode() -> type:
    def forward(self: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _without_function_modes():
            return self.handler(operator, args, kwargs or {})

    mode: Any = type("ForwardingMode", (require(_DISPATCH_MODE),), {})
    mode.__torch_dispatch__ = forward  # In the class's body, torch would wrap it in code that imports Dynamo.
    return mode


def has_function_modes() -> bool:
    """Other than the one that sets a default device."""
    modes = _function_modes() if is_function_mode_on() and all(map(_has, _FUNCTION_MODE_STACK)) else ()
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


@contextlib.contextmanager
def beneath_function_modes(mode: Any) -> Iterator[None]:
    def restack(*lowest: Any, dropped: int) -> None:
        modes = [_pop_mode() for _ in _function_modes()]
        for each in (*lowest, *modes[::-1][dropped:]):
            _push_mode(each)

    restack(mode, dropped=0)
    try:
        yield
    finally:
        restack(dropped=1)


@contextlib.contextmanager
def untraced_grad_mode(is_enabled: bool) -> Iterator[None]:
    """An export would put each change of the mode into its graph."""
    was_enabled = torch.is_grad_enabled()
    try:
        with _without_function_modes():
            torch.set_grad_enabled(is_enabled)
        yield
    finally:
        with _without_function_modes():
            torch.set_grad_enabled(was_enabled)


@contextlib.contextmanager
def disable_tracing(has_fake_tensors: bool, keeps_grad: bool = False) -> Iterator[None]:
    """No graph, counter or selective checkpoint sees the operations inside."""
    with _without_function_modes(), torch.set_grad_enabled(keeps_grad and torch.is_grad_enabled()):
        if has_fake_tensors:
            from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

            with disable_proxy_modes_tracing():
                yield
        else:
            with without_dispatch_modes(), _without_transforms():
                yield


# Nested tensors.

_SHORTEST, _LONGEST, _FIND_LONGEST = (
    declare(
        f"torch.nested._internal.nested_tensor:NestedTensor.{name}",
        "a jagged tensor's lengths are read again at each call",
    )
    for name in ("_maybe_min_seqlen", "_maybe_max_seqlen", "_get_max_seqlen")
)
_RAGGED_DIM = declare(
    "torch.nested._internal.nested_tensor:NestedTensor._ragged_idx",
    "a call on jagged tensors cannot be compiled",
)


def ragged_dim(jagged: Any) -> int:
    if _has(_RAGGED_DIM):
        return jagged._ragged_idx
    if torch.compiler.is_compiling():  # Any size may be symbolic there.
        raise RuntimeError(_reason(_RAGGED_DIM))
    return [type(size) is int for size in jagged.shape].index(False)


def known_lengths(jagged: Any) -> tuple[int | None, int | None]:
    """The shortest and the longest sequence, where the tensor remembers them."""
    if not (_has(_SHORTEST) and _has(_LONGEST)):
        return None, None
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen


def longest_length(jagged: Any) -> int:
    """The tensor remembers the answer of its own method."""
    return jagged._get_max_seqlen() if _has(_FIND_LONGEST) else int(jagged.offsets().diff().max())


def nested_shapes(strided: Any) -> list[list[int]]:
    return [list(part.shape) for part in strided.unbind()]


# torch's layers and context parallelism.

_MULTIHEAD_HELPERS = [
    declare(f"torch.nn.functional:{name}", "a compiled MultiheadAttention may break the graph under patch()")
    for name in ("_check_key_padding_mask", "_in_projection_packed")
]
_CONTEXT_PARALLEL = "torch.distributed.tensor.experimental._context_parallel._attention"
_HANDLERS, _BALANCES_LOAD, _REPLACED = (
    declare(f"{_CONTEXT_PARALLEL}:{name}", "torch's context_parallel is unavailable")
    for name in (
        "DTensor._op_dispatcher._custom_op_handlers",
        "_cp_options.enable_load_balance",
        "_replaced_functions",
    )
)


def multihead_helpers() -> list[Any]:
    """Dynamo cannot trace the first, nor in torch 2.11 the second under a default device."""
    return [find(name) for name in _MULTIHEAD_HELPERS if _has(name)]


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """True where it cannot be told, which only disables a fast path."""
    return bool(getattr(module, "_forward_hooks", True) or getattr(module, "_forward_pre_hooks", True))


def _is_context_parallel_wrapper(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.distributed.")


@constant_result
def context_parallel_layout() -> str | None:
    """How torch's `context_parallel` has dealt out the tokens, or None outside it."""
    module = sys.modules.get(_CONTEXT_PARALLEL)
    if module is not None and _has(_HANDLERS) and _has(_CUDNN_FORWARD):
        is_inside = cudnn_forward in module.DTensor._op_dispatcher._custom_op_handlers
    else:  # The wrapper is weaker evidence, since a later patch can hide it.
        is_inside = _is_context_parallel_wrapper(F.scaled_dot_product_attention)
    if not is_inside:
        return None
    require(_HANDLERS)
    require(_BALANCES_LOAD)
    return "zigzag" if sys.modules[_CONTEXT_PARALLEL]._cp_options.enable_load_balance else "contiguous"


def in_place_of(current: Any, function: Any) -> Any:
    """`function`, inside a copy of `context_parallel`'s wrapper if `current` is that."""
    if not _is_context_parallel_wrapper(current):
        return function
    replaced = require(_REPLACED)
    cells = zip(current.__code__.co_freevars, current.__closure__, strict=True)
    closure = tuple(CellType(function) if name == "target_fn" else cell for name, cell in cells)
    wrapper = FunctionType(current.__code__, current.__globals__, closure=closure)
    replaced[wrapper] = replaced[current]
    return wrapper
