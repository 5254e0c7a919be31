"""A call given by its sizes, from flags or from a file that `record()` saved, and tensors to fill it."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.arguments import as_call
from ..core.devices import find_device
from ..core.shapes import Shape, batch_shape_of, broadcast_size, heads_of
from ..core.spec import FEATURES
from ..core.validate import validate
from ..errors import InvalidArgumentError, unknown

DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}
_SHORT_NAMES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
}
TENSOR_KEYWORDS = ("seqused_k", "alibi_slopes", "sinks")
_NOT_BY_SIZES = {"packed", "quantized", "row_sinks", "key_indices", "score_mod", "mask_mod", "block_mask"}
_LARGEST_FILE = 64 * 2**20


class Workload(NamedTuple):
    query: Shape
    key: Shape
    value: Shape
    dtype: torch.dtype
    mask: tuple[Shape, torch.dtype] | None = None
    gradients: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()  # of TENSOR_KEYWORDS, or "key_indices"
    options: tuple[tuple[str, Any], ...] = ()  # the other keywords

    @property
    def nbytes(self) -> int:
        mask = math.prod(self.mask[0]) * self.mask[1].itemsize if self.mask else 0
        return sum(map(math.prod, self[:3])) * self.dtype.itemsize + mask

    def arguments(self, device: str) -> dict[str, Any]:
        """Seeded random inputs. A bool mask hides a fifth of the keys, in no pattern."""
        generator = torch.Generator().manual_seed(0)

        def normal(shape: Shape, dtype: torch.dtype) -> Tensor:
            if device == "meta":
                return torch.empty(shape, dtype=dtype, device=device)
            return torch.randn(shape, generator=generator).to(device, dtype)

        found = {name: normal(getattr(self, name), self.dtype) for name in ("query", "key", "value")}
        if self.mask is not None:
            shape, dtype = self.mask
            found["attn_mask"] = (
                normal(shape, torch.float32) > -0.85 if dtype == torch.bool else normal(shape, dtype)
            )
        heads = (broadcast_size(*map(heads_of, self[:3])),)
        if "seqused_k" in self.tensors:
            used = self.key[-2] if len(self.key) > 1 else 0
            found["seqused_k"] = torch.full(batch_shape_of(*self[:3]), used, dtype=torch.int32, device=device)
        if "alibi_slopes" in self.tensors:
            found["alibi_slopes"] = normal(heads, torch.float32).abs() / 8
        if "sinks" in self.tensors:
            found["sinks"] = normal(heads, torch.float32)
        if "key_indices" in self.tensors:
            listed = torch.randint(-1, self.key[-2], (1, 1, self.query[-2], 40), generator=generator)
            found["key_indices"] = listed.to(device)
        for name in self.gradients:
            found[name].requires_grad_()
        return found | dict(self.options)


def simple(
    sizes: tuple[int, int, int, int, int],
    dtype: torch.dtype,
    kv_heads: int = 0,
    train: bool = False,
    **options: Any,
) -> Workload:
    """Takes (B, H, L, S, E)."""
    batches, heads, rows, keys, dim = sizes
    kv = (batches, kv_heads or heads, keys, dim)
    options |= {"enable_gqa": True} if kv_heads else {}
    gradients = ("query", "key", "value") if train else ()
    return Workload(
        (batches, heads, rows, dim), kv, kv, dtype, gradients=gradients, options=tuple(options.items())
    )


def parse_dtype(text: str, with_bool: bool = False) -> torch.dtype:
    valid = {"bool": torch.bool, **DTYPES} if with_bool else DTYPES
    name = text.strip().lower().removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    if name not in valid:
        raise unknown("dtype", text, valid)
    return valid[name]


def present_device(text: str | None) -> str:
    """A device of this machine: the one named, or the accelerator if there is one."""
    if text is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        text = "cpu" if accelerator is None else accelerator.type
    device = find_device(text)
    if not device.is_present:
        raise InvalidArgumentError(
            f"this command runs kernels, so it needs a device of this machine, not {text!r}"
        )
    return device.label


def load_calls(path: Path) -> tuple[list[Workload], int]:
    """The calls that can be rebuilt from their sizes, and how many cannot."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is larger than the limit of {_LARGEST_FILE} bytes")
        document = json.loads(path.read_bytes())
        if document["version"] != 1:
            raise ValueError(f"it has version {document['version']!r}, and this release reads version 1")
        calls = [call | {"features": _features(call["features"])} for call in document["calls"]]
        dense = [call for call in calls if not _NOT_BY_SIZES & set(call["features"])]
        return [_workload(call) for call in dense], len(calls) - len(dense)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from error
    except KeyError as error:
        raise InvalidArgumentError(
            f"cannot use {path} as calls saved from record(): {error} is missing"
        ) from error
    # RuntimeError is for nesting too deep to parse, and for sizes that no tensor can have.
    except (ValueError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
        raise InvalidArgumentError(f"cannot use {path} as calls saved from record(): {error}") from error


def _features(typed: list[str]) -> list[str]:
    features = [name.strip().lower() for name in typed]
    for name in features:
        if name not in FEATURES:
            raise unknown("feature", name, FEATURES)
    return features


def _workload(call: dict[str, Any]) -> Workload:
    features, mask = call["features"], call["mask"]
    options = {
        "dropout_p": float(call["dropout_p"]),
        **{name: call[name] for name in ("is_causal", "enable_gqa")},
        "window_size": tuple(call["window"]),
        "align": "bottom_right" if "align" in features else "top_left",
        "softcap": 30.0 if "softcap" in features else None,
        "return_lse": "return_lse" in features,
    }
    tensors = tuple(name for name in TENSOR_KEYWORDS if name in features)
    if not set(call["gradients"]) <= {"query", "key", "value", *tensors, *(["attn_mask"] if mask else [])}:
        raise ValueError(f"there can be no gradients of {call['gradients']}")
    workload = Workload(
        _sizes(call["query"]),
        _sizes(call["key"]),
        _sizes(call["value"]),
        parse_dtype(call["dtype"]),
        mask and (_sizes(mask["shape"]), parse_dtype(mask["dtype"], with_bool=True)),
        tuple(call["gradients"]),
        tensors,
        tuple(options.items()),
    )
    validate(as_call(**workload.arguments("meta")))
    return workload


def _sizes(sizes: list[int]) -> Shape:
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError(f"sizes must be whole numbers of 0 or more, got {sizes}")
    return tuple(sizes)
