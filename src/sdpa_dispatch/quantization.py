"""Quantised keys and values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .errors import InvalidArgumentError, dtype_name, unknown


class Kind(NamedTuple):
    storage: torch.dtype
    lowest: int
    highest: int
    per_element: int = 1  # codes in one stored element


KINDS = {
    "int8": Kind(torch.int8, -127, 127),
    "uint8": Kind(torch.uint8, 0, 255),
    "int4": Kind(torch.uint8, -7, 7, per_element=2),
    "uint4": Kind(torch.uint8, 0, 15, per_element=2),
    "fp8_e4m3": Kind(torch.float8_e4m3fn, -448, 448),
}


class QuantizedTensor:
    """A tensor stored as codes: `(code - zero_point) * scale`.

    `data` is int8, uint8 or float8_e4m3fn. The 4-bit kinds are uint8 with two codes to a byte, the even
    channel in the low half, int4 in two's complement. `scales` and `zero_points` broadcast to every dimension
    of `data` but the last. Their own last size is the number of equal groups in the head dim: 1 for all of it,
    the head dim for each channel. `dtype` is what `dequantize` returns, by default that of `scales`.
    """

    is_nested = False
    _has_borrowed_terms = False  # it is part of a tensor whose other tokens share its scales

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        *,
        kind: str,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.kind = kind_name(kind)
        if not isinstance(data, Tensor) or data.dim() == 0 or data.dtype != KINDS[self.kind].storage:
            got = (
                f"{data.dim()}-D {dtype_name(data.dtype)}"
                if isinstance(data, Tensor)
                else type(data).__name__
            )
            storage = dtype_name(KINDS[self.kind].storage)
            raise InvalidArgumentError(
                f"data of kind {self.kind} is a {storage} tensor of 1-D or more, got {got}"
            )
        self.data = data
        self.shape = torch.Size((*data.shape[:-1], data.shape[-1] * KINDS[self.kind].per_element))
        self.scales = self._fitted("scales", scales)
        self.zero_points = None if zero_points is None else self._fitted("zero_points", zero_points)
        if not scales.is_floating_point():
            raise InvalidArgumentError(f"scales must be floating point, got {dtype_name(scales.dtype)}")
        self.dtype = dtype or scales.dtype
        self.device, self.is_cpu = data.device, data.is_cpu
        self.requires_grad = any(part.requires_grad for part in self.parts() if part is not None)

    def _fitted(self, name: str, terms: Tensor) -> Tensor:
        if not isinstance(terms, Tensor):
            raise InvalidArgumentError(f"{name} must be a tensor, got {type(terms).__name__}")
        if terms.device != self.data.device:
            raise InvalidArgumentError(f"{name} is on {terms.device}, but data is on {self.data.device}")
        missing = len(self.shape) - terms.dim()
        lifted = terms[(None,) * missing] if missing else terms
        if (
            lifted.dim() != len(self.shape)
            or any(size not in (1, full) for size, full in zip(lifted.shape[:-1], self.shape, strict=False))
            or lifted.shape[-1] == 0
            or self.shape[-1] % lifted.shape[-1]
        ):
            raise InvalidArgumentError(
                f"{name} of shape {tuple(terms.shape)} do not fit a tensor of shape {tuple(self.shape)}: they "
                f"must broadcast to {tuple(self.shape[:-1])}, then have a size that divides {self.shape[-1]}"
            )
        return lifted

    def parts(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.data, self.scales, self.zero_points

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts() if part is not None)

    def dim(self) -> int:
        return len(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self.data.stride() if dim is None else self.data.stride(dim)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values that the codes stand for."""
        return self.scaled(one_code_each(self.kind, self.data), dtype or self.dtype)

    def scaled(self, unpacked: Tensor, dtype: torch.dtype) -> Tensor:
        values = unpacked.to(torch.float32, memory_format=torch.contiguous_format)
        apply_terms_(values, self.scales, self.zero_points)
        return values.to(dtype)

    def rearranged(self, change: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        """Applies to codes, scales and zero points alike a change that leaves the last dimension alone."""
        return self._with_parts(lambda part: change(part.expand(*self.shape[:-1], -1)))

    def _with_parts(self, change: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        changed = QuantizedTensor.__new__(QuantizedTensor)
        changed.kind, changed.dtype, changed.requires_grad = self.kind, self.dtype, self.requires_grad
        changed.data, changed.scales = change(self.data), change(self.scales)
        changed.zero_points = None if self.zero_points is None else change(self.zero_points)
        changed.shape = torch.Size((*changed.data.shape[:-1], self.shape[-1]))
        changed.device, changed.is_cpu = changed.data.device, changed.data.is_cpu
        changed._has_borrowed_terms = not self._has_terms_for_each_token()
        return changed

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> "QuantizedTensor":
        """Takes a device, a floating-point dtype or both. The codes stay: `dtype` is what `dequantize` returns."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InvalidArgumentError(
                f"a QuantizedTensor stands for floating-point values, got {dtype_name(dtype)}; its codes are `.data`"
            )
        moved = self._with_parts(lambda part: part.to(device))
        moved.dtype = dtype or self.dtype
        return moved

    def transpose(self, first: int, second: int) -> "QuantizedTensor":
        """A view with two dimensions swapped, neither of them the head dim."""
        if self.dim() - 1 in (first % self.dim(), second % self.dim()):
            raise InvalidArgumentError("the head dim of a QuantizedTensor must stay last")
        return self.rearranged(lambda part: part.transpose(first, second))

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        leading = self._leading(index)
        return self.rearranged(lambda part: part[leading])

    def __setitem__(self, index: Any, tokens: Tensor) -> None:
        """Quantises new tokens in place. Scales that tokens share are kept, and what exceeds them saturates."""
        leading = self._leading(index)
        target = self[index]
        if not isinstance(tokens, Tensor) or tokens.shape != target.shape or tokens.device != self.device:
            got = (
                f"{tuple(tokens.shape)} on {tokens.device}"
                if isinstance(tokens, Tensor)
                else type(tokens).__name__
            )
            raise InvalidArgumentError(
                f"the index takes a tensor {tuple(target.shape)} on {self.device}, got {got}"
            )
        tokens = tokens.detach()
        scales, zero_points = target.scales, target.zero_points
        if self._has_terms_for_each_token():
            scales, zero_points = _calibrate(tokens, self.kind, scales.shape[-1], self.dtype)
            self.scales[leading] = scales = scales.to(self.scales.dtype)
            if self.zero_points is not None and zero_points is not None:
                self.zero_points[leading] = zero_points = zero_points.to(self.zero_points.dtype)
        codes = _encode(tokens, self.kind, scales, zero_points)
        # Not every device can index fp8 in place.
        self.data.view(torch.uint8)[leading] = codes.view(torch.uint8)

    def written_parts(self) -> list[Tensor]:
        # What an assignment changes, which is what a caller must save to undo one.
        terms = (self.scales, self.zero_points) if self._has_terms_for_each_token() else ()
        return [self.data.view(torch.uint8), *(part for part in terms if part is not None)]

    def _has_terms_for_each_token(self) -> bool:
        scales, zero_points = self.scales, self.zero_points
        if self._has_borrowed_terms or (KINDS[self.kind].lowest < 0) != (zero_points is None):
            return False
        for terms in (scales,) if zero_points is None else (scales, zero_points):
            spans = zip(terms.shape[:-1], terms.stride(), self.shape, strict=False)
            if terms.shape != scales.shape or any(
                size != full or (full > 1 and not stride) for size, stride, full in spans
            ):
                return False
        return True

    def _leading(self, index: Any) -> tuple[Any, ...]:
        entries = index if isinstance(index, tuple) else (index,)
        has_ellipsis = any(entry is Ellipsis for entry in entries)
        if not has_ellipsis and sum(entry is not None for entry in entries) < self.dim():
            return entries
        if not (isinstance(entries[-1], slice) and entries[-1] == slice(None)):
            raise InvalidArgumentError("an index into a QuantizedTensor must keep the whole head dim")
        return entries

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.kind}, shape={tuple(self.shape)}, scales={tuple(self.scales.shape)})"


def quantize(x: Tensor, kind: str, group_size: int | None = None) -> QuantizedTensor:
    """Quantises with one scale for each token and head, or for each `group_size` channels of them."""
    kind = kind_name(kind)
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dim() == 0 or x.shape[-1] == 0:
        got = f"{tuple(x.shape)} {dtype_name(x.dtype)}" if isinstance(x, Tensor) else type(x).__name__
        raise InvalidArgumentError(f"quantize takes a floating-point tensor with a head dim, got {got}")
    dim = x.shape[-1]
    group_size = dim if group_size is None else group_size
    if not isinstance(group_size, int) or group_size < 1 or dim % group_size:
        raise InvalidArgumentError(
            f"group_size must be an int that divides the head dim {dim}, got {group_size!r}"
        )
    if dim % KINDS[kind].per_element:
        raise InvalidArgumentError(
            f"{kind} packs two codes to a byte, so it needs an even head dim, got {dim}"
        )
    scales, zero_points = _calibrate(x.detach(), kind, dim // group_size, x.dtype)
    codes = _encode(x.detach(), kind, scales, zero_points)
    quantized = QuantizedTensor(codes, scales, zero_points, kind=kind, dtype=x.dtype)
    # Remembered so that attention can refuse the gradient instead of dropping it.
    quantized.requires_grad = x.requires_grad and torch.is_grad_enabled()
    return quantized


def kind_name(kind: str) -> str:
    name = kind.strip().lower() if isinstance(kind, str) else None
    if name not in KINDS:
        raise unknown("kind", kind, KINDS)
    return str(name)


def one_code_each(kind: str, data: Tensor) -> Tensor:
    if kind == "int4":
        data = data.view(torch.int8)
        return torch.stack([data << 4 >> 4, data >> 4], -1).flatten(-2)
    return torch.stack([data & 15, data >> 4], -1).flatten(-2) if kind == "uint4" else data


def apply_terms_(codes: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> None:
    """Turns codes that are held in float32 into their values."""
    for terms, apply in ((zero_points, Tensor.sub_), (scales, Tensor.mul_)):
        if terms is not None and terms.shape[-1] == 1:
            apply(codes, terms.float())
        elif terms is not None:
            apply(_in_groups(codes, terms), terms.float().unsqueeze(-1))


def _in_groups(values: Tensor, terms: Tensor) -> Tensor:
    return values.unflatten(-1, (terms.shape[-1], values.shape[-1] // terms.shape[-1]))


def _calibrate(x: Tensor, kind: str, groups: int, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Scales and zero points, with which no code stands for more than `dtype` can hold."""
    _, lowest, highest, _ = KINDS[kind]
    grouped = x.unflatten(-1, (groups, x.shape[-1] // groups))
    wide = torch.finfo(torch.float32)
    most = min(torch.finfo(dtype).max, wide.max) * (1 - 2 * wide.eps)
    if lowest < 0:
        scales = grouped.abs().amax(-1).float() / highest
        return torch.where(scales.isinf(), scales, scales.clamp(wide.tiny, most / highest)), None
    # The range takes in 0, so that a zero point is itself a code.
    low, high = grouped.amin(-1).float().clamp_max(0), grouped.amax(-1).float().clamp_min(0)
    # In halves, since the whole difference could overflow.
    scales = ((high / 2 - low / 2) / (highest / 2)).clamp_min(wide.tiny)
    zero_points = (-low / scales).round()
    fitting = scales.minimum(most / torch.maximum(zero_points, highest - zero_points))
    return torch.where(scales.isinf(), scales, fitting), zero_points.to(torch.uint8)


def _encode(x: Tensor, kind: str, scales: Tensor, zero_points: Tensor | None) -> Tensor:
    storage, lowest, highest, per_element = KINDS[kind]
    # A scale that has underflowed in a narrow dtype decodes every code to 0.
    codes = (_in_groups(x.float(), scales) / scales.float().unsqueeze(-1)).nan_to_num_().flatten(-2)
    if zero_points is not None:
        codes = (_in_groups(codes, zero_points) + zero_points.float().unsqueeze(-1)).flatten(-2)
    codes = (codes if storage.is_floating_point else codes.round_()).clamp(lowest, highest)
    if per_element == 1:
        return codes.to(storage)
    halves = codes.to(torch.int8).view(torch.uint8) & 15
    return halves[..., 0::2] | halves[..., 1::2] << 4
