"""A warpgroup's asynchronous matmuls (wgmma), and ping-pong scheduling between warpgroups.

With ping-pong, one warpgroup issues its matmuls while the others compute their softmax.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_accumulator

from ..common.arguments import Value
from . import variants

WARPGROUP_ROWS = gl.constexpr(variants.WARPGROUP_ROWS)
# Warpgroups. A bare number among a partition's arguments would not stay a constant.
FIRST, SECOND, THIRD = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


@gluon.constexpr_function
def mma_layout(columns: int) -> Value:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def zero_acc(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([WARPGROUP_ROWS, COLUMNS], gl.float32, mma_layout(COLUMNS))


@gluon.jit
def issue_mma_nt(
    left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor
) -> warpgroup_mma_accumulator:
    """Issues `left @ right.T` from shared memory, as for QK^T and dO V^T."""
    unused = zero_acc(right.shape[0])
    return warpgroup_mma(left, right.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def as_operand(tile: gl.tensor, DTYPE: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    """Converts an accumulator into the A operand of another wgmma. No data moves between threads."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, mma_layout(WIDTH), 2)
    return gl.convert_layout(tile.to(DTYPE), LAYOUT, assert_trivial=True)


@gluon.constexpr_function
def pack_instruction(dtype: gl.dtype) -> str:
    return f"cvt.rn.{'bf16' if dtype == gl.bfloat16 else 'f16'}x2.f32 $0, $3, $2; mov.u32 $1, 0;"


@gluon.jit
def pack_pairs(tile: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounds two neighbouring elements into one 32-bit word. Otherwise the loop carries one 16-bit value per
    register, and spends instructions on unpacking and repacking them."""
    return gl.inline_asm_elementwise(pack_instruction(DTYPE), "=r,=r,f,f", [tile], gl.int32, True, 2)


@gluon.jit
def unpack_operand(pairs: gl.tensor, like: gl.shared_memory_descriptor, WIDTH: gl.constexpr) -> gl.tensor:
    tile = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], like.dtype, True, 2)
    return as_operand(tile, like.dtype, WIDTH)


@gluon.jit
def scale_rows(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.SliceLayout(1, mma_layout(tile.shape[1]))
    return tile * gl.convert_layout(factors, LAYOUT, assert_trivial=True)[:, None]


@gluon.jit
def row_numbers(first: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return first + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, mma_layout(COLUMNS)))


@gluon.constexpr_function
def barrier_instruction(verb: str, warpgroup: int) -> str:
    # Triton numbers its own barriers from 0, one for each partition and one more. Two warpgroups meet at ours.
    return f"bar.{verb} {8 + warpgroup}, 256; mov.u32 $0, 0;"


@gluon.jit
def pingpong_wait(WARPGROUP: gl.constexpr, config: gl.constexpr) -> None:
    if config.pingpong:
        gl.inline_asm_elementwise(barrier_instruction("sync", WARPGROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def pingpong_arrive(WARPGROUP: gl.constexpr, config: gl.constexpr) -> None:
    if config.pingpong:
        NEXT: gl.constexpr = (WARPGROUP + 1) % config.warpgroups
        gl.inline_asm_elementwise(barrier_instruction("arrive", NEXT), "=r", [], gl.int32, False, 1)


@gluon.jit
def pingpong_start(WARPGROUP: gl.constexpr, config: gl.constexpr) -> None:
    if config.warpgroups - 1 == WARPGROUP:
        pingpong_arrive(WARPGROUP, config)


@gluon.jit
def pingpong_drain(WARPGROUP: gl.constexpr, config: gl.constexpr) -> None:
    """Consumes the last arrival, so that the program leaves no named barrier half full."""
    if WARPGROUP == 0:
        pingpong_wait(WARPGROUP, config)
