"""Lets Triton 3.6's interpreter run a loop with a run-time bound under numpy 2.4 or later."""

from typing import Any

import triton

# Each kernel is made for the interpreter or for the compiler as it is imported.
INTERPRETED: bool = triton.knobs.runtime.interpret


def mend_scalar_loop_bounds() -> None:
    # That interpreter keeps a scalar as an array of one element, which numpy no longer turns into an int.
    if not (INTERPRETED and triton.__version__.startswith("3.6.")):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_with_index
