"""A warpgroup's asynchronous matrix products, and its turns at the tensor cores.

With turns, one warpgroup starts its products while the others compute their softmax.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_accumulator

from ..common.arguments import Value
from . import variants

GROUP_ROWS = gl.constexpr(variants.GROUP_ROWS)
# Warpgroups. A bare number among a partition's arguments would not stay a constant.
FIRST, SECOND, THIRD = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


@gluon.constexpr_function
def product_layout(columns: int) -> Value:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def zero_product(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([GROUP_ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def start_dots(
    left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor
) -> warpgroup_mma_accumulator:
    """Starts on the dot product of each row of one shared tile with each row of another."""
    unused = zero_product(right.shape[0])
    return warpgroup_mma(left, right.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def as_operand(tile: gl.tensor, DTYPE: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    """A product's result, as the left side of another. It stays in the same threads."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, product_layout(WIDTH), 2)
    return gl.convert_layout(tile.to(DTYPE), LAYOUT, assert_trivial=True)


@gluon.constexpr_function
def pack_instruction(dtype: gl.dtype) -> str:
    return f"cvt.rn.{'bf16' if dtype == gl.bfloat16 else 'f16'}x2.f32 $0, $3, $2; mov.u32 $1, 0;"


@gluon.jit
def pack_pairs(tile: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounds two neighbours into one word. A loop would carry 16-bit values one to a register, and spend an
    instruction on each to part them and join them again."""
    return gl.inline_asm_elementwise(pack_instruction(DTYPE), "=r,=r,f,f", [tile], gl.int32, True, 2)


@gluon.jit
def unpack_operand(pairs: gl.tensor, like: gl.shared_memory_descriptor, WIDTH: gl.constexpr) -> gl.tensor:
    tile = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], like.dtype, True, 2)
    return as_operand(tile, like.dtype, WIDTH)


@gluon.jit
def scale_rows(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return (
        tile
        * gl.convert_layout(factors, gl.SliceLayout(1, product_layout(tile.shape[1])), assert_trivial=True)[
            :, None
        ]
    )


@gluon.jit
def row_numbers(first: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return first + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, product_layout(COLUMNS)))


@gluon.constexpr_function
def turn_instruction(verb: str, group: int) -> str:
    # Triton numbers its own barriers from 0, one for each partition and one more. Two warpgroups meet at ours.
    return f"bar.{verb} {8 + group}, 256; mov.u32 $0, 0;"


@gluon.jit
def await_turn(GROUP: gl.constexpr, config: gl.constexpr) -> None:
    if config.takes_turns:
        gl.inline_asm_elementwise(turn_instruction("sync", GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def pass_turn(GROUP: gl.constexpr, config: gl.constexpr) -> None:
    if config.takes_turns:
        NEXT: gl.constexpr = (GROUP + 1) % config.groups
        gl.inline_asm_elementwise(turn_instruction("arrive", NEXT), "=r", [], gl.int32, False, 1)


@gluon.jit
def begin_turns(GROUP: gl.constexpr, config: gl.constexpr) -> None:
    if config.groups - 1 == GROUP:
        pass_turn(GROUP, config)


@gluon.jit
def end_turns(GROUP: gl.constexpr, config: gl.constexpr) -> None:
    """Takes the turn that was passed last, so that the program leaves no barrier half full."""
    if GROUP == 0:
        await_turn(GROUP, config)
