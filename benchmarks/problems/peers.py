"""One inference call, against the fastest form of each library that is installed."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch

import sdpa_dispatch as sd

from ..contest import Contender, Problem, UnavailableError, checked, is_right, summary
from ..peers import PEERS, forms_of
from ..peers.request import Request
from ..turns import quickest_calls, weighed_and_timed
from .attention import shown, torch_attention

# Of the error's norm over the result's. Each side rounds a narrow cache in its own way, and that counts as error.
_TOLERANCE = {"": 1e-5, "float16": 2e-2, "int8": 3e-2}
_CACHE_BYTES = {"": 4, "float16": 2, "int8": 1}
_CLOSE = 1.3  # a form that is slower than its peer's best by more than this is not timed further
_SMALL_LENGTH = 64


@dataclass(frozen=True)
class AmongPeers(Problem):
    """A peer's contenders are called "peer" or "peer form". Nothing that a peer does fails the row."""

    sizes: tuple[int, int, int, int, int]  # B, H, L, S, E
    kv_heads: int = 0
    is_causal: bool = False
    window: int = 0
    is_padded: bool = False  # to lengths from half of the keys to all of them, in no order
    cache: str = ""

    def __str__(self):
        return shown(self.sizes) + f", {self.kv_heads} KV" * bool(self.kv_heads)

    def shrunk(self):
        batches, _, rows, keys, dim = self.sizes
        sizes = (min(batches, 2), 4, min(rows, _SMALL_LENGTH), min(keys, _SMALL_LENGTH), dim)
        return replace(self, sizes=sizes, kv_heads=min(self.kv_heads, 2), window=min(self.window, 16))

    def measure(self, device, seconds):
        if device != "cpu":
            raise UnavailableError("the peers are for a CPU")
        torch.manual_seed(0)
        request, tolerance = self._request(), _TOLERANCE[self.cache]
        expected = _exact(request)
        contenders = {"ours": _contender(_ours(request), expected)}
        found = {"ours": checked("ours", contenders["ours"], tolerance)}
        for peer in PEERS:
            for name, entry, contender in _entrants(peer, request, expected, tolerance):
                found[name], contenders[name] = entry, contender
        right = {name: contenders[name] for name, entry in found.items() if is_right(entry)}
        if seconds:
            outrun = _outrun(right)
            finalists = {name: each for name, each in right.items() if name not in outrun}
            for name, entry in (outrun | weighed_and_timed(finalists, device, seconds)).items():
                found[name] |= entry
        return {"tolerance": tolerance, **self._work(request), "peers": list(PEERS), "contenders": found}

    def _request(self):
        batches, heads, rows, keys, dim = self.sizes
        key, value = (torch.randn(batches, self.kv_heads or heads, keys, dim) for _ in range(2))
        lengths = None
        if self.is_padded:
            lengths = torch.linspace(keys // 2, keys, batches).long()[torch.arange(batches) * 13 % batches]
        query = torch.randn(batches, heads, rows, dim)
        return Request(query, key, value, self.is_causal, self.window, lengths, self.cache)

    def _work(self, request):
        mask = request.additive_mask()
        live_share = 1 if mask is None else float(mask.eq(0).double().mean())
        facts = {"flops": 4 * math.prod(self.sizes) * live_share}
        if request.is_decode:
            facts["cache_bytes"] = 2 * request.key.numel() * _CACHE_BYTES[self.cache]
        return facts


def _exact(request):
    mask = request.additive_mask()
    operands = (x.double() for x in request.operands)
    return torch_attention(*operands, None if mask is None else mask.double(), enable_gqa=True)


def _ours(request):
    query, key, value = (x.half() if request.cache == "float16" else x for x in request.operands)
    if request.cache == "int8":
        key, value = sd.quantize(key, "int8"), sd.quantize(value, "int8")
    keywords = {
        "is_causal": request.is_causal,
        "enable_gqa": request.group > 1,
        "window_size": (request.window - 1, 0) if request.window else None,
        "seqused_k": request.lengths,
    }
    return partial(sd.scaled_dot_product_attention, query, key, value, **keywords)


def _contender(run, expected, runtime="torch"):
    def error():
        return float((run().reshape(expected.shape) - expected).norm() / expected.norm())

    return Contender(run, error, runtime=runtime)


def _entrants(peer, request, expected, tolerance):
    """The name, the verdict and the contender of each form that takes the request."""
    try:
        forms = forms_of(peer)
    except Exception as problem:  # A wheel whose library does not load raises more than ImportError.
        yield peer, {"missing": summary(problem)}, None
        return
    for label, form in forms.items():
        name = f"{peer} {label}".strip()
        try:
            if (run := form(request)) is None:
                continue
            contender = _contender(run, expected, peer)
            error = contender.error()
        except Exception as problem:
            yield name, {"declined": summary(problem)}, None
        else:
            yield (
                name,
                {"error": error} if error <= tolerance else {"wrong": f"off by {error:.3g}"},
                contender,
            )


def _outrun(contenders):
    """Entries for the forms that a short heat shows to be far behind another of the same peer."""
    times, found = quickest_calls(contenders, "cpu"), {}
    for name, seconds in times.items():
        best = min((each for each in times if each.split()[0] == name.split()[0]), key=times.get)
        if seconds > _CLOSE * times[best] and name != "torch":  # which every row shows
            found[name] = {"outrun": f"{seconds / times[best]:.2f} times as slow as {best}"}
    return found
