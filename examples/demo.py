"""Routes and explains a few calls, then checks our CPU and flash kernels against torch."""

import os
import timeit
from functools import partial

import torch
import torch.nn.functional as F

import sdpa_dispatch as sd

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported, at the first use of a kernel.


def random(*shape, dtype=torch.float16, device=DEVICE):
    return torch.randn(shape, dtype=dtype, device=device)


def route_here():
    query, key = random(2, 8, 256, 64), random(2, 2, 256, 64)
    padding = torch.arange(256, device=DEVICE) < torch.tensor([256, 100], device=DEVICE).view(2, 1, 1, 1)
    with sd.record() as calls:
        sd.scaled_dot_product_attention(query, query, query, is_causal=True)
        sd.scaled_dot_product_attention(query, key, key, padding, enable_gqa=True)
        sd.scaled_dot_product_attention(query, query, query, window_size=(63, 0), softcap=30.0)
        sd.scaled_dot_product_attention(*[random(3, 2, 4, 64, 32)] * 3)
        cache = sd.quantize(key, "int8")
        sd.scaled_dot_product_attention(query[:, :, -1:], cache, cache, enable_gqa=True)
    print(f"== Five calls on {DEVICE}\n{calls}")


def explain_elsewhere():
    query = random(2, 32, 4096, 128, dtype=torch.bfloat16, device="meta")
    mask = torch.empty(2, 1, 4096, 4096, dtype=torch.bool, device="meta")
    for title, device, keywords in (
        ("A causal call on an H100", "h100", {"is_causal": True}),
        ("A sliding window on an H100", "h100", {"window_size": (1023, 0)}),
        ("A mask tensor on an A100", "a100", {"attn_mask": mask}),
    ):
        print(f"\n== {title}\n{sd.explain(query, query, query, device=device, **keywords)}")


def check(backend, title, inputs, tolerance):
    if rejections := sd.explain(*inputs, is_causal=True).rejections[sd.SDPBackend(backend)]:
        print(f"\n== {title} cannot run here: {rejections[0].message}")
        return
    with sd.sdpa_kernel(backend):
        ours = sd.scaled_dot_product_attention(*inputs, is_causal=True)
    torchs = F.scaled_dot_product_attention(*(each.float() for each in inputs), is_causal=True).to(ours.dtype)
    upstream = torch.randn_like(ours)
    results = [(out, *torch.autograd.grad(out, inputs, upstream)) for out in (ours, torchs)]
    print(f"\n== {title} against torch")
    for name, got, expected in zip(("output", "dQ", "dK", "dV"), *results, strict=True):
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)
        print(f"{name:<7} agrees: largest difference {(got - expected).abs().max():.1e}")


def check_cpu():
    inputs = [random(1, 8, 512, 64, dtype=torch.float32, device="cpu") for _ in range(3)]
    check("cpu", "The CPU kernels", [each.clone().requires_grad_() for each in inputs], 2e-5)
    ours, torchs = (
        min(timeit.repeat(partial(attend, *inputs, is_causal=True), number=1, repeat=20))
        for attend in (sd.scaled_dot_product_attention, F.scaled_dot_product_attention)
    )
    print(f"forward takes {ours * 1e3:.1f} ms here, and {torchs * 1e3:.1f} ms in torch")


def check_flash():
    title = f"The flash kernel ({'interpreted' if DEVICE == 'cpu' else 'compiled'})"
    check("flash", title, [random(1, 2, 256, 64).requires_grad_() for _ in range(3)], 4e-3)


if __name__ == "__main__":
    torch.manual_seed(0)
    route_here()
    explain_elsewhere()
    check_cpu()
    check_flash()
