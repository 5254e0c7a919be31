"""Calls on meta tensors, compiled through the real launchers. Run it to print the figures for sm_90."""

from typing import NamedTuple

import torch
from codes import Codes
from machine_code import machine_code

from sdpa_dispatch_kernels.call import Call, Options, Packing, Wanted
from sdpa_dispatch_kernels.efficient import launch as efficient
from sdpa_dispatch_kernels.flash import launch as flash
from sdpa_dispatch_kernels.tiles import BY_ROW_FLOAT32, FLASH, MAX_DECODE_Q_LEN, Gpu, Tiles, efficient_table
from support.stand_in_driver import ARCHITECTURES, compiling_for, only_triton_ir


class Variant(NamedTuple):
    backend: str
    dim: int
    dtype: torch.dtype = torch.bfloat16
    batches: int = 2
    heads: int = 8
    kv_heads: int = 2
    queries: int = 4096
    keys: int = 4096
    causal: bool = False
    mask: torch.dtype | None = None  # a float32 one gets a gradient
    every_option: bool = False
    backward: bool = True
    packed: bool = False
    page_size: int | None = None
    kind: str | None = None  # of codes, for both keys and values
    groups: int = 1
    dropout: bool = False
    tf32: bool = False
    tiles: Tiles | None = None
    listed: int = 0  # keys for each row
    value_dim: int = 0
    is_latent: bool = True  # values of another dim are the keys' first channels


def _meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def _stored(variant, heads, rows, dim, dtype, page_size=None):
    if page_size is None and not variant.packed:
        return _meta(variant.batches, heads, rows, dim, dtype=dtype)
    rows = variant.batches * rows
    slots = (1, rows) if page_size is None else (-(-rows // page_size), page_size)
    return _meta(*slots, heads, dim, dtype=dtype).transpose(1, 2)


def _cache(variant):
    def stored(dim, dtype):
        return _stored(variant, variant.kv_heads, variant.keys, dim, dtype, variant.page_size)

    if variant.kind is None:
        return stored(variant.dim, variant.dtype)
    dtype = {"int8": torch.int8, "fp8_e4m3": torch.float8_e4m3fn}.get(variant.kind, torch.uint8)
    codes = stored(variant.dim // 2 if variant.kind.endswith("int4") else variant.dim, dtype)
    scales = stored(variant.groups, torch.float32)
    return Codes(variant.kind, codes, scales, scales if variant.kind[0] == "u" else None)


def _values(variant, cache):
    if not variant.value_dim:
        return cache
    return cache[..., : variant.value_dim] if variant.is_latent else cache[..., : variant.value_dim].clone()


def _call(variant):
    query = _stored(variant, variant.heads, variant.queries, variant.dim, variant.dtype)
    cache, options = _cache(variant), Options(scale=0.125, right=0 if variant.causal else None)
    call = Call(query=query, key=cache, value=_values(variant, cache))
    if variant.listed:
        call = call._replace(
            key_indices=_meta(variant.batches, 1, variant.queries, variant.listed, dtype=torch.int32)
        )
    if variant.packed:
        offsets = _meta(variant.batches + 1, dtype=torch.int32)
        key_offsets = None if variant.page_size else offsets
        call = call._replace(
            packing=Packing(cu_seq_q=offsets, cu_seq_k=key_offsets, max_q=variant.queries, max_k=variant.keys)
        )
    if variant.page_size:
        table = _meta(variant.batches, -(-variant.keys // variant.page_size), dtype=torch.int32)
        call = call._replace(block_table=table, seqused_k=_meta(variant.batches, dtype=torch.int32))
    if variant.mask is not None:
        call = call._replace(attn_mask=_meta(1, 1, variant.queries, variant.keys, dtype=variant.mask))
    if variant.every_option:
        options = options._replace(left=256, right=0, bottom_right=True, softcap=30.0)
        call = call._replace(
            seqused_k=_meta(variant.batches, dtype=torch.int64),
            alibi_slopes=_meta(variant.batches, variant.heads, dtype=torch.float32),
            sinks=_meta(variant.heads, dtype=variant.dtype),
        )
    if variant.dropout or variant.every_option:
        options, call = options._replace(dropout_p=0.1), call._replace(seed=_meta(3, dtype=torch.int32))
    return call._replace(options=options)


def run(variant, architecture):
    launcher = {"flash": flash, "efficient": efficient}[variant.backend]
    call, gpu = _call(variant), Gpu(ARCHITECTURES[architecture].family, 132, variant.tiles)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if variant.tf32 else "ieee"
    passes = launcher.make_passes(gpu)
    result = passes.forward(call, variant.backward)
    if variant.backward:
        wanted = Wanted(query=True, key=True, value=True, attn_mask=variant.mask == torch.float32)
        passes.backward(call, result, result.out, result.lse, wanted)


def launches_of(variant, architecture, to_binary=True):
    with compiling_for(architecture, to_binary) as launches:
        run(variant, architecture)
    return launches


def first_ir_of(variant):
    with only_triton_ir():
        return launches_of(variant, "sm_90")


def multiplies(launch):
    return launch.name.endswith(("_forward", "_grad"))


DECODE = Variant("flash", 128, queries=1, backward=False)
LATENT = Variant("efficient", 576, heads=128, kv_heads=1, queries=1, backward=False, value_dim=512)
BY_ROW = {
    "listed keys": Variant("efficient", 128, heads=64, kv_heads=1, listed=2048),
    "latent decode": LATENT,
    "paged latent decode": LATENT._replace(page_size=64, packed=True),
    "listed latent keys": LATENT._replace(listed=2048),
}
COMMON = {
    **{
        f"flash, E={dim}, {'causal' if causal else 'full'}": Variant("flash", dim, causal=causal)
        for dim in (64, 128, 256)
        for causal in (False, True)
    },
    **{f"efficient, E={dim}, bool mask": Variant("efficient", dim, mask=torch.bool) for dim in (64, 128)},
    "efficient, E=64, float mask": Variant("efficient", 64, mask=torch.bfloat16),
    "flash, E=128, packed": Variant("flash", 128, causal=True, packed=True),
    "flash, E=128, decode": DECODE,
    "flash, E=128, paged decode": DECODE._replace(page_size=16, packed=True),
    **{f"flash, E=128, {kind} decode": DECODE._replace(kind=kind) for kind in ("int8", "uint4", "fp8_e4m3")},
}


def table_entries(architecture):
    """Each entry of the architecture's tables, in the forms that need the most shared memory."""
    family = ARCHITECTURES[architecture].family
    for dim in FLASH[family]:
        largest = Variant("flash", dim, every_option=True)
        yield largest
        for queries in (MAX_DECODE_Q_LEN, 4096):
            cached = largest._replace(queries=queries, backward=False)
            yield cached._replace(page_size=16)
            yield cached._replace(kind="uint8", groups=dim // 16)
            yield cached._replace(kind="uint8", groups=dim // 16, page_size=16)
            yield cached._replace(kind="uint4", groups=dim, page_size=16)
    for dtype in (torch.bfloat16, torch.float32):
        for dim in efficient_table(dtype.itemsize)[family]:
            largest = Variant("efficient", dim, dtype, mask=torch.float32, every_option=True)
            yield largest._replace(queries=MAX_DECODE_Q_LEN, backward=False)
            yield largest
            yield largest._replace(
                mask=None, packed=True, queries=MAX_DECODE_Q_LEN, backward=False, page_size=16
            )
            yield largest._replace(mask=None, packed=True, backward=False, page_size=16)


def row_entries(architecture):
    """Likewise for the kernels that take one row for each program."""
    largest = BY_ROW["listed keys"]._replace(every_option=True, mask=torch.bfloat16)
    yield largest._replace(dim=576, backward=False, value_dim=512, is_latent=False, heads=128)
    yield from (
        largest,
        largest._replace(dim=256),
        largest._replace(
            dim=max(BY_ROW_FLOAT32[ARCHITECTURES[architecture].family]), dtype=torch.float32, mask=torch.bool
        ),
    )


def print_figures(variants):
    print(
        "| call | kernel | registers | spilled bytes | shared bytes | pipelined bytes | direct loads | wgmma |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for name, variant in variants.items():
        for launch in filter(multiplies, launches_of(variant, "sm_90")):
            code = machine_code(launch)
            wgmma = "yes" if "wgmma.mma_async" in launch.matrix_instructions else "no"
            cells = (
                name,
                launch.name.partition("_")[2],
                code.registers,
                f"{code.spilled_bytes}, in a loop" if code.spills_in_a_loop else code.spilled_bytes,
                launch.shared_memory,
                ", ".join(map(str, sorted(code.copy_widths))) or "none",
                "yes" if code.waits_for_loads else "no",
                "serialised" if code.serialises_wgmma else wgmma,
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    print_figures(COMMON | BY_ROW)
