"""Says which backend would run a call of the given shapes, and why the others would not."""

import argparse
import json
import math
import re
from typing import Any

import torch

from ..api import explain
from ..core.devices import PROFILES
from ..core.shapes import Shape
from ..diagnostics.workload import TENSOR_KEYWORDS, Workload, parse_dtype, present_device
from ..errors import InvalidArgumentError
from ..quantization import KINDS, quantize
from ..varlen import explain_varlen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--query", "-q", required=True, metavar="B,H,L,E", help="the query's shape")
    add("--key", "-k", metavar="B,H,S,E", help="by default the query's")
    add("--value", "-v", metavar="B,H,S,Ev", help="by default the key's")
    add("--dtype", default="float16", help="by default float16")
    add("--device", help=f"a device of this machine, or a profile: {', '.join(PROFILES)}")
    add("--mask", metavar="SHAPE", help="the shape of attn_mask")
    add("--mask-dtype", help="by default bool, or with --mask-grad the query's")
    add("--mask-grad", action="store_true", help="the mask requires a gradient")
    add("--grad", action="store_true", help="query, key and value require gradients")
    add("--causal", action="store_true")
    add("--gqa", action="store_true", help="enable_gqa")
    add("--dropout", type=float, default=0.0, metavar="P")
    add("--align", help="top_left or bottom_right; by default the first, or with --packed the second")
    add("--window", metavar="LEFT,RIGHT", help="write an open left side as --window=-1,8")
    add("--scale", type=float)
    add("--softcap", type=float)
    add("--packed", metavar="N", help="so many sequences laid end to end; the shapes are then TOKENS,H,E")
    add("--max-q", metavar="L", help="with --packed, the longest sequence's rows; by default all the tokens")
    add("--max-k", metavar="S", help="likewise its keys")
    add("--paged", action="store_true", help="with --packed: the key is a pool, PAGES,PAGE_SIZE,H,E")
    add("--quantized", metavar="KIND", help=f"key and value are codes: {', '.join(KINDS)}")
    for name in (*TENSOR_KEYWORDS, "return_lse"):
        add(f"--{name.replace('_', '-')}", action="store_true")
    add("--json", action="store_true")


def run(options: argparse.Namespace) -> int:
    query = _numbers("--query", options.query)
    key = _numbers("--key", options.key) if options.key else query
    dtype, mask = parse_dtype(options.dtype), None
    if options.mask is not None:
        default = dtype if options.mask_grad else torch.bool
        mask = (
            _numbers("--mask", options.mask),
            parse_dtype(options.mask_dtype, True) if options.mask_dtype else default,
        )
    elif options.mask_grad or options.mask_dtype:
        raise InvalidArgumentError("--mask-grad and --mask-dtype need --mask")
    if options.mask_grad and mask and mask[1] == torch.bool:
        raise InvalidArgumentError("--mask-grad needs a floating-point --mask-dtype")
    keywords = {
        "is_causal": options.causal,
        "enable_gqa": options.gqa,
        "dropout_p": options.dropout,
        "align": (options.align or ("bottom_right" if options.packed else "top_left"))
        .strip()
        .lower()
        .replace("-", "_"),
        "window_size": options.window and _numbers("--window", options.window, least=-1),
        "scale": options.scale,
        "softcap": options.softcap,
        "return_lse": options.return_lse,
    }
    workload = Workload(
        query,
        key,
        _numbers("--value", options.value) if options.value else key,
        dtype,
        mask,
        ("query", "key", "value") * options.grad + ("attn_mask",) * options.mask_grad,
        tuple(name for name in TENSOR_KEYWORDS if getattr(options, name)),
        tuple(keywords.items()),
    )
    arguments, device = workload.arguments("meta"), options.device or present_device(None)
    if options.quantized:
        arguments |= {
            name: quantize(arguments[name].detach(), options.quantized) for name in ("key", "value")
        }
    if options.packed:
        decision = explain_varlen(**arguments | _packing(options, arguments), device=device)
    elif options.paged or options.max_q or options.max_k:
        raise InvalidArgumentError("--paged, --max-q and --max-k need --packed")
    else:
        decision = explain(**arguments, device=device)
    print(json.dumps(decision.to_dict(), indent=2) if options.json else decision)
    return 0 if decision.backend else 1


def _packing(options: argparse.Namespace, arguments: dict[str, Any]) -> dict[str, Any]:
    query, key = arguments["query"].shape, arguments["key"].shape
    if options.mask is not None or len(query) != 3 or len(key) != 3 + options.paged:
        raise InvalidArgumentError(
            "--packed takes no mask, a query TOKENS,H,E and a key of that form, or with --paged PAGES,PAGE_SIZE,H,E"
        )
    count, room = _number("--packed", options.packed), math.prod(key[:-2])
    max_q = _number("--max-q", options.max_q) if options.max_q else query[0]
    max_k = _number("--max-k", options.max_k) if options.max_k else room

    def blank(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    found = {"cu_seq_q": blank(count + 1), "cu_seq_k": blank(count + 1), "max_q": max_q, "max_k": max_k}
    found |= {
        name: blank(query[1], dtype=torch.float32) for name in ("alibi_slopes", "sinks") if name in arguments
    }
    if options.paged or options.seqused_k:
        found["seqused_k"] = blank(count)
    if options.paged:
        found["block_table"] = blank(count, -(-max_k // max(key[1], 1)))
    return found


def _number(flag: str, text: str) -> int:
    if not re.fullmatch(r"\d{1,12}", text.strip()):
        raise InvalidArgumentError(f"{flag} takes one whole number, got {text!r}")
    return int(text)


def _numbers(flag: str, text: str, least: int = 0) -> Shape:
    words = [word for word in re.split(r"[\s,xX]+", text.strip().strip("()[]")) if word]
    if not all(re.fullmatch(r"-?\d{1,12}", word) and int(word) >= least for word in words):
        raise InvalidArgumentError(
            f"{flag} takes whole numbers of {least} or more, such as 2,8,1024,64; got {text!r}"
        )
    return tuple(map(int, words))
