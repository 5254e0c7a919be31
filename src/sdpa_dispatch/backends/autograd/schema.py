"""A flat call as the arguments of our operators. This is a stored format: exported programs name them."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from sdpa_dispatch_kernels.call import Call, Options

from ...core.functions import Function, TiledMask, functions_of
from ...functions.program import parse
from .flat import FIXED_TENSORS, StaticArgs, Tensors, by_field, flatten, unflatten

# There is no `key_indices`. Only a dense call has them, and it passes them as `block_table`, which it lacks.
TENSORS = (
    "query",
    "key",
    "value",
    "attn_mask",
    "sinks",
    "seqused_k",
    "alibi_slopes",
    "key_scales",
    "key_zero_points",
    "value_scales",
    "value_zero_points",
    "cu_seq_q",
    "cu_seq_k",
    "block_table",
)
TENSOR_SCHEMA = ", ".join(f"Tensor{'?' if index > 2 else ''} {name}" for index, name in enumerate(TENSORS))
SCALAR_SCHEMA = (
    "float dropout_p, bool is_causal, float? scale, bool enable_gqa, bool return_lse, bool bottom_right, "
    "SymInt? left, SymInt? right, float? softcap, "
    "str? key_kind, str? value_kind, SymInt max_q, SymInt max_k, int? num_splits"
)
SCALARS = tuple(each.split()[1] for each in SCALAR_SCHEMA.split(","))
_STATIC_ARGS = ("key_kind", "value_kind", "max_q", "max_k")

# The operators that run one pass also take the dropout seed.
PASS_SCHEMA = f"{TENSOR_SCHEMA}, Tensor? seed, {SCALAR_SCHEMA}"
PASS_ARGUMENTS = len(TENSORS) + 1 + len(SCALARS)
# Each operator has a twin for calls with functions, whose arguments start with these: the tensors that the functions
# hold, and JSON with each one's program and a `BlockMask`'s block size.
FUNCTION_SCHEMA = "Tensor[] held, str functions, "
WITH_FUNCTIONS = "_with_functions"


def function_arguments(call: Call) -> tuple[Any, ...]:
    """Those of `FUNCTION_SCHEMA`, or none."""
    functions = functions_of(call)
    if not functions:
        return ()
    stored = {name: getattr(each, "mask_mod", each).program.text for name, each in functions.items()}
    if call.block_mask is not None:
        stored["block_size"] = call.block_mask.block_size
    return list(flatten(call)[0][FIXED_TENSORS:]), json.dumps(stored)


def split_functions(arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Those of `FUNCTION_SCHEMA`, and the rest."""
    count = 2 if isinstance(arguments[0], (list, tuple)) else 0
    return arguments[:count], arguments[count:]


def operator_for(name: str, arguments: Sequence[Any]) -> Any:
    return getattr(torch.ops.sdpa_dispatch, name + WITH_FUNCTIONS if split_functions(arguments)[0] else name)


def with_functions(call: Call, arguments: Sequence[Any]) -> Call:
    if not arguments:
        return call
    held, stored, functions = iter(arguments[0]), json.loads(arguments[1]), dict[str, Any]()
    block_size = stored.pop("block_size", None)
    for name, text in stored.items():
        program, states = parse(text), next(held) if name == "block_mask" else None
        function = Function(program, tuple(next(held) for _ in range(program.captured_count)))
        functions[name] = function if states is None else TiledMask(states, tuple(block_size), function)
    return call._replace(**functions)


def to_schema(call: Call) -> tuple[list[Any], list[Any]]:
    """`TENSORS` and `SCALARS`. What the schema lacks would be dropped, so it is refused."""
    flat, static = flatten(call)
    tensors, options = by_field(flat), static.options
    for name in Options._fields:
        if name not in SCALARS and getattr(options, name) is not Options._field_defaults[name]:
            raise NotImplementedError(f"a traced graph cannot hold the option {name}")
    for name in call.extras:
        if name in Tensors._fields and name not in (*TENSORS, "key_indices", "seed"):
            raise NotImplementedError(f"a traced graph cannot hold {name}")
    table = tensors.key_indices if call.packing is None else tensors.block_table
    return (
        [table if name == "block_table" else getattr(tensors, name) for name in TENSORS],
        [getattr(static if name in _STATIC_ARGS else options, name) for name in SCALARS],
    )


def from_schema(tensors: Sequence[Any], scalars: Sequence[Any], seed: Any = None) -> Call:
    by_name = dict.fromkeys(Tensors._fields) | dict(zip(TENSORS, tensors, strict=True), seed=seed)
    if by_name["cu_seq_q"] is None:
        by_name["key_indices"], by_name["block_table"] = by_name["block_table"], None
    options = dict(zip(SCALARS, scalars, strict=True))
    if options.pop("is_causal"):
        options["right"] = 0
    static_args = {name: options.pop(name) for name in _STATIC_ARGS}
    return unflatten(Tensors(**by_name), StaticArgs(options=Options(**options), **static_args))


def to_pass_arguments(call: Call) -> tuple[Any, ...]:
    tensors, scalars = to_schema(call)
    return *function_arguments(call), *tensors, call.seed, *scalars


def from_pass_arguments(arguments: Sequence[Any]) -> Call:
    """Any arguments after those of `PASS_SCHEMA` are left alone."""
    functions, arguments = split_functions(arguments)
    seed, *scalars = arguments[len(TENSORS) : PASS_ARGUMENTS]
    return with_functions(from_schema(arguments[: len(TENSORS)], scalars, seed), functions)
