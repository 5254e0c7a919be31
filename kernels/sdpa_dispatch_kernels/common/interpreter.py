"""Patches the bugs that keep the interpreters of Triton 3.6 and 3.9 from running the kernels."""

from typing import Any

import triton

# Each kernel is made for the interpreter or for the compiler as it is imported.
INTERPRETED: bool = triton.knobs.runtime.interpret


def patch_scalar_loop_bounds() -> None:
    # That interpreter keeps a scalar as an array of one element, which numpy no longer turns into an int.
    if not (INTERPRETED and triton.__version__.startswith("3.6.")):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_with_index


def patch_scalar_masks() -> None:
    # A comparison keeps its operands' type, so a broadcast one becomes integers, which 3.9 refuses as a mask.
    if not INTERPRETED or triton.__version__.startswith(("3.6.", "3.7.", "3.8.")):
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_keeping_bools(builder: Any, block_type: Any, scalar: Any) -> Any:
        is_bool = scalar.data.dtype == bool
        return splat(
            builder, block_type, TensorHandle(scalar.data, triton.language.int1) if is_bool else scalar
        )

    InterpreterBuilder.create_splat = splat_keeping_bools
