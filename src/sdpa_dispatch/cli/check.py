"""Runs every backend that this machine can, forward and backward, against float64."""

import argparse
from collections.abc import Iterator

import torch

from ..api import explain, scaled_dot_product_attention
from ..errors import dtype_name
from ..selection.names import BACKENDS, SDPBackend
from ..selection.switches import sdpa_kernel
from .accuracy import Yardstick, evaluate
from .workload import TENSOR_KEYWORDS, Workload, present_device, simple


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="by default the CPU and the accelerator, if there is one")


def _workloads(dtype: torch.dtype) -> Iterator[tuple[str, Workload]]:
    sizes = (1, 2, 150, 200, 64)
    dense = simple(sizes, dtype, train=True)
    yield "dense", dense
    yield "causal GQA", simple(sizes, dtype, kv_heads=1, train=True, is_causal=True)
    yield "bool mask", dense._replace(mask=((1, 1, 150, 200), torch.bool))
    yield (
        "learnt bias",
        dense._replace(mask=((1, 2, 150, 200), dtype), gradients=(*dense.gradients, "attn_mask")),
    )
    keywords = simple(sizes, dtype, train=True, window_size=(40, 0), align="bottom_right", softcap=5.0)
    yield "keywords", keywords._replace(tensors=TENSOR_KEYWORDS)
    yield "decode", simple((1, 4, 1, 1100, 64), dtype, kv_heads=1)


def run(options: argparse.Namespace) -> int:
    devices = (
        [present_device(options.device)] if options.device else dict.fromkeys(["cpu", present_device(None)])
    )
    outcomes = [outcome for device in devices for backend in BACKENDS for outcome in _check(backend, device)]
    print(f"{sum(outcomes)} passed, {outcomes.count(False)} failed")
    return 0 if outcomes and all(outcomes) else 1


def _check(backend: str, device: str) -> Iterator[bool]:
    label, reason, has_run = f"{device:<7} {backend:<10}", "", False
    for dtype in BACKENDS[backend].dtypes:
        if dtype == torch.float64 and device.startswith("mps"):
            continue
        errors = {}
        for name, workload in _workloads(dtype):
            arguments = workload.arguments(device)
            with sdpa_kernel(backend):
                rejections = explain(**arguments).rejections[SDPBackend(backend)]
                if rejections:
                    reason = reason or ": ".join(rejections[0])
                    continue
                try:
                    got = evaluate(scaled_dot_product_attention, arguments)
                    errors[name] = Yardstick(arguments).share_of_bound(got)
                except Exception as error:  # Reported, so that the other backends still get their turn.
                    print(f"{label} {dtype_name(dtype):<9} FAILED  {name}: {error!r}")
                    has_run = True
                    yield False
        if errors:
            worst = max(errors, key=errors.__getitem__)
            verdict = "ok" if errors[worst] <= 1 else "FAILED"
            summary = f"{len(errors)} calls, worst error {errors[worst]:.2f} of the bound ({worst})"
            print(f"{label} {dtype_name(dtype):<9} {verdict:<7} {summary}", flush=True)
            has_run = True
            yield from (error <= 1 for error in errors.values())
    if not has_run:
        print(f"{label} {'':<9} skipped {reason}")
