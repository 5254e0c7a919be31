"""Runs every backend that this machine can, forward and backward, against float64."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch

from ..api import explain, scaled_dot_product_attention
from ..core import environment
from ..diagnostics.accuracy import evaluate
from ..diagnostics.trial import Child
from ..diagnostics.workload import TENSOR_KEYWORDS, Workload, present_device, simple
from ..diagnostics.yardstick import Yardstick
from ..errors import dtype_name
from ..selection.names import BACKENDS, SDPBackend, names_meant_by
from ..selection.switches import sdpa_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="by default the CPU and the accelerator, if there is one")
    parser.add_argument("--backend", nargs="+", help="by default all of them")
    parser.add_argument("--quick", action="store_true", help="one call for each backend, in one dtype")


def _workloads(dtype: torch.dtype, quick: bool) -> Iterator[tuple[str, Workload]]:
    if quick:
        yield "causal GQA", simple((1, 2, 300, 400, 128), dtype, kv_heads=1, train=True, is_causal=True)
        return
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
    wide = simple((2, 2, 150, 200, 128), dtype, train=True, window_size=(40, 0), softcap=5.0)
    yield "wide window", wide._replace(tensors=("seqused_k", "sinks"))
    yield (
        "listed keys",
        simple((1, 4, 9, 200, 64), dtype, kv_heads=1, train=True)._replace(tensors=("key_indices",)),
    )
    yield "decode", simple((1, 4, 1, 1100, 64), dtype, kv_heads=1)


def run(options: argparse.Namespace) -> int:
    devices = (
        [present_device(options.device)] if options.device else dict.fromkeys(["cpu", present_device(None)])
    )
    names = dict.fromkeys(names_meant_by(each)[0] for each in options.backend or BACKENDS)
    # A kernel that failed its self-test would be skipped, where it should be shown to fail.
    with environment.overridden("SDPA_SELF_TEST", "0"), Child() as child:
        outcomes = [
            outcome
            for device in devices
            for name in names
            for outcome in _check(name, device, options.quick, child)
        ]
    print(f"{sum(outcomes)} passed, {outcomes.count(False)} failed")
    return 0 if outcomes and all(outcomes) else 1


def _error(backend: str, workload: Workload, device: str) -> float:
    arguments = workload.arguments(device)
    with sdpa_kernel(backend):
        got = evaluate(scaled_dot_product_attention, arguments)
    return Yardstick.of_arguments(arguments).share_of_bound(got)


def _check(backend: str, device: str, quick: bool, child: Child) -> Iterator[bool]:
    label, reason, has_run = f"{device:<7} {backend:<10}", "", False
    measure = partial(child.call, _error) if BACKENDS[backend].opt_in else _error
    for dtype in BACKENDS[backend].dtypes[: 1 if quick else None]:
        if dtype == torch.float64 and device.startswith("mps"):
            continue
        errors = {}
        for name, workload in _workloads(dtype, quick):
            with sdpa_kernel(backend):
                rejections = explain(**workload.arguments(device)).rejections[SDPBackend(backend)]
            if rejections:
                reason = reason or ": ".join(rejections[0])
                continue
            try:
                errors[name] = measure(backend, workload, device)
            except Exception as error:  # Reported, so that the other backends still get their turn.
                print(f"{label} {dtype_name(dtype):<9} FAILED  {name}: {error!r}", flush=True)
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
