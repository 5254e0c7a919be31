"""Says which backend would run a call of the given shapes, and why the others would not."""

import argparse
import json
import re

import torch

from ..api import explain
from ..core.devices import PROFILES
from ..core.shapes import Shape
from ..errors import InvalidArgumentError
from .workload import TENSOR_KEYWORDS, Workload, parse_dtype, present_device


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
    add("--align", default="top_left", help="top_left or bottom_right")
    add("--window", metavar="LEFT,RIGHT", help="write an open left side as --window=-1,8")
    add("--softcap", type=float)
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
        "align": options.align.strip().lower().replace("-", "_"),
        "window_size": options.window and _numbers("--window", options.window, least=-1),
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
    decision = explain(**workload.arguments("meta"), device=options.device or present_device(None))
    print(json.dumps(decision.to_dict(), indent=2) if options.json else decision)
    return 0 if decision.backend else 1


def _numbers(flag: str, text: str, least: int = 0) -> Shape:
    words = [word for word in re.split(r"[\s,xX]+", text.strip().strip("()[]")) if word]
    if not all(re.fullmatch(r"-?\d{1,12}", word) and int(word) >= least for word in words):
        raise InvalidArgumentError(
            f"{flag} takes whole numbers of {least} or more, such as 2,8,1024,64; got {text!r}"
        )
    return tuple(map(int, words))
