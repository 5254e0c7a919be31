"""The file that `verify` writes and `replay` reads. This is a stored format: tensors and plain data only."""

import math
import pickle
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Options

from ..backends.autograd.flat import StaticArgs, Tensors, by_field, flatten, unflatten
from ..backends.autograd.schema import function_arguments, with_functions
from ..core.functions import traced_functions
from ..core.layouts import copy_with_layout, span_of
from ..core.metadata import check_metadata, has_metadata
from ..core.validate import validate
from ..errors import InvalidArgumentError
from ..functions.program import Step, leaves
from .blocks import Blocks
from .yardstick import Upstream

VERSION = 1
_FORMAT = "sdpa_dispatch call"
_STATIC = ("key_kind", "value_kind", "max_q", "max_k")
_WIDEST_GAPS = 4  # a view keeps its strides unless it spans more than so many times its own elements


class SavedCall(NamedTuple):
    call: Call
    gradients: tuple[str, ...]  # the arguments that needed one
    upstream: Upstream | None  # if it was the backward pass that failed
    device_kind: str
    failure: str


def save(saved: SavedCall) -> Path:
    """To a new file in the temporary folder, which only its owner can read."""
    tensors, static = flatten(saved.call)
    named = by_field(tensors)._asdict()
    named |= {
        f"grad_{name}": each for name, each in (saved.upstream._asdict() if saved.upstream else {}).items()
    }
    document = {
        "format": _FORMAT,
        "version": VERSION,
        "tensors": {name: _compact(each) for name, each in named.items() if each is not None},
        "options": static.options._asdict(),
        **{name: getattr(static, name) for name in _STATIC},
        "functions": _stored_functions(saved.call),
        "gradients": list(saved.gradients),
        "device": saved.device_kind,
        "failure": saved.failure,
    }
    with tempfile.NamedTemporaryFile(prefix="sdpa-call-", suffix=".pt", delete=False) as file:
        try:
            torch.save(document, file)
        except BaseException:
            Path(file.name).unlink()
            raise
    return Path(file.name)


def _compact(tensor: Tensor) -> Tensor:
    """On the CPU, without the rest of the storage that it is a view of."""
    is_sparse = span_of(tensor.shape, tensor.stride()) > _WIDEST_GAPS * tensor.numel()
    return copy_with_layout(tensor.contiguous() if is_sparse else tensor, "cpu")


def _stored_functions(call: Call) -> list[Any]:
    """As an operator takes them: the tensors that they hold, and their programs."""
    stored = list(function_arguments(call))
    return [list(map(_compact, stored[0])), stored[1]] if stored else []


def _with_functions(call: Call, stored: list[Any]) -> Call:
    call = with_functions(call, stored)
    for function in traced_functions(call):
        for step in function.program.steps:
            if not _only_computes(step):
                raise ValueError(
                    f"{function.program} uses {step.op}, and a file may run only torch's arithmetic"
                )
    return call


def _only_computes(step: Step) -> bool:
    """Not a custom or a private operator, nor one that could name a file."""
    if isinstance(step.op, str):
        return True
    is_public = step.op.namespace == "aten" and not re.match(
        "_(?!_|unsafe_view|softmax|log_softmax)", step.name
    )
    return is_public and bool(step.operands) and not any(True for _ in leaves(str, step.args))


def load(path: Path) -> SavedCall:
    """Its tensors are on the CPU. Nothing in the file can run as code, but for the arithmetic of its functions."""
    try:
        document = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from error
    except (pickle.UnpicklingError, EOFError, RuntimeError, LookupError, ValueError) as error:
        raise InvalidArgumentError(
            f"cannot replay {path}: it is damaged, or no call that verify saved"
        ) from error
    try:
        return _parsed(document)
    except KeyError as error:
        raise InvalidArgumentError(f"cannot replay {path}: {error} is missing") from error
    except (ValueError, TypeError, AttributeError, IndexError, RuntimeError, StopIteration) as error:
        raise InvalidArgumentError(f"cannot replay {path}: {error}") from error


def _parsed(document: Any) -> SavedCall:
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError("it is no call that verify saved")
    if document["version"] != VERSION:
        raise ValueError(f"it has version {document['version']!r}, and this release reads version {VERSION}")
    tensors = dict(document["tensors"])
    gradients = tuple(name for name in document["gradients"] if name != "score_mod")
    grad_out, grad_lse = (tensors.pop(name, None) for name in ("grad_out", "grad_lse"))
    static = StaticArgs(Options(**document["options"]), **{name: document[name] for name in _STATIC})
    operands = {name: tensors[name] for name in ("query", "key", "value")}
    call = unflatten(Tensors(**dict.fromkeys(Tensors._fields) | tensors | operands), static)
    call = _with_functions(call, document["functions"])
    validate(call)
    if has_metadata(call):
        check_metadata(call)
    if wrong := [name for name in gradients if not tensors[name].is_floating_point()]:
        raise ValueError(f"{wrong[0]} can have no gradient")
    rows = Blocks(call).row_shape
    for name, each, size in (("grad_out", grad_out, call.value.shape[-1]), ("grad_lse", grad_lse, 1)):
        if each is not None and each.numel() != math.prod(rows) * size:
            raise ValueError(f"{name} of shape {tuple(each.shape)} does not fit the call")
    upstream = None if grad_out is None else Upstream(grad_out, grad_lse)
    return SavedCall(call, gradients, upstream, str(document["device"]), str(document["failure"]))
