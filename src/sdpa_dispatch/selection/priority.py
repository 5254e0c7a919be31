"""The default order of the backends, with each exception and its reason."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from sdpa_dispatch_kernels.tiles import MAX_DECODE_Q_LEN

from .._compat import size_hint
from ..backends.aten.native import is_for_flash_impl
from ..core.spec import Spec
from ..errors import dtype_name

Reason = Callable[[Spec], str | None]

_ROUND_LENGTH = 128
# torch's names for the instructions that multiply half precision without converting it.
_HALF_PRODUCTS = {torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"), torch.float16: ("amx_fp16",)}


class Place(NamedTuple):
    backend: str
    on: str | None = None  # a kind of device
    only_if: Reason | None = None  # `explain` shows it as "ranked higher"
    unless: Reason | None = None  # and this as "ranked lower"


def _torch_multiplies_faster(spec: Spec) -> str | None:
    """Our CPU kernels multiply in float32, which loses to these instructions where products take most of the time."""
    if spec.device.kind != "cpu":
        return None
    instructions = next(filter(torch.cpu.get_capabilities().get, _HALF_PRODUCTS.get(spec.dtype, ())), None)
    if instructions and torch.backends.mkldnn.is_available() and _suits_torchs_cpu_kernel(spec):
        return f"torch multiplies {dtype_name(spec.dtype)} with this processor's {instructions}"
    return None


def _suits_torchs_cpu_kernel(spec: Spec) -> bool:
    # Triton's interpreter would come before it.
    if spec.device.interpreted:
        return False
    # It takes no `score_mod`, and computes what a mask function hides.
    if spec.has_functions:
        return False
    # In a graph it can take keywords only as one mask of all the scores.
    if spec.features and not spec.is_static:
        return False
    # Its gradients are wrong in a row that a mask fills with finfo.min.
    if spec.gradients and spec.mask is not None and spec.mask.dtype != torch.bool:
        return False
    # It would take a call from Python for each length.
    least_rows = 128 if {"seqused_k", "packed"}.intersection(spec.features) else 32
    # Both are right at any size, so a graph is not tied to the answer.
    return size_hint(spec.queries) >= least_rows and size_hint(spec.keys) >= 64


def _user_chose_a_flash_kernel(spec: Spec) -> str | None:
    is_chosen = spec.flash_impl and is_for_flash_impl(spec)
    return f"torch's activate_flash_attention_impl has chosen {spec.flash_impl}" if is_chosen else None


def _is_decode(spec: Spec) -> str | None:
    is_decode = spec.device.kind == "cuda" and spec.is_static and spec.queries <= MAX_DECODE_Q_LEN
    return "it does not split the keys of a decode step" if is_decode else None


def _cudnn_is_slower(spec: Spec) -> str | None:
    if spec.mask is not None:
        return "it skips no masked tile"
    if why := _is_decode(spec) or spec.device.cudnn_demotion:
        return why
    # Round lengths are few and recur. Others come from prompts, which seldom repeat.
    if not spec.is_static or spec.queries % _ROUND_LENGTH or spec.keys % _ROUND_LENGTH:
        return f"it builds a plan for each new shape, so it leads only on multiples of {_ROUND_LENGTH}"
    return None


def _has_functions(spec: Spec) -> str | None:
    return "it skips more of what a function hides than native does" if spec.has_functions else None


# A backend has the first of its places that applies to the call. Its last one always does.
PRIORITY = (
    Place("cpu", on="cpu", unless=_torch_multiplies_faster),
    Place("native", only_if=_user_chose_a_flash_kernel),
    Place("cudnn", on="cuda", unless=_cudnn_is_slower),
    Place("hopper", unless=_is_decode),
    Place("flash"),
    Place("efficient"),
    Place("hopper"),
    Place("flex"),
    Place("cudnn"),
    Place("cpu", unless=_torch_multiplies_faster),  # On another device, this is where `explain` lists it.
    Place("tiled", on="cpu", only_if=_has_functions),
    Place("native"),
    Place("cpu"),
    Place("tiled"),
    Place("math"),
)


class Ranking(NamedTuple):
    order: list[str]
    promotions: dict[str, str]
    demotions: dict[str, str]


def rank(spec: Spec) -> Ranking:
    ranking = Ranking([], {}, {})
    for backend, device_kind, only_if, unless in PRIORITY:
        if backend in ranking.order or device_kind not in (None, spec.device.kind):
            continue
        if unless and (why := unless(spec)):
            ranking.demotions[backend] = why
        elif only_if is None:
            ranking.order.append(backend)
        elif why := only_if(spec):
            ranking.order.append(backend)
            ranking.promotions[backend] = why
    return ranking
