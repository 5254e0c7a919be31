"""The suite for a GPU. Its targets are for an H100."""

from dataclasses import replace
from functools import partial
from itertools import product

import torch

from ..problems import attention
from ..problems.backward import Backward
from ..problems.changing import Changing, Cold
from ..problems.decode import Decode
from ..problems.graphs import Replayed
from ..problems.hopper import OnHopper
from ..problems.masks import Mask
from ..problems.models import Model
from ..problems.packed import Packed
from ..problems.programmed import Sparse
from ..problems.prompts import Prompts
from .row import CAUSAL, KINDS, NO_FLEX, ONLY_TORCH, Row, Target, faster, square

HALF = torch.bfloat16
Attention = partial(attention.Attention, dtype=HALF)
LONG, SHORTER = square(2, 16, 8192, 128), square(4, 16, 4096, 128)
# The layers of Llama 3.2 1B.
LLAMA = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8,
    "head_dim": 64, "num_hidden_layers": 4, "vocab_size": 32000,
}  # fmt: skip
LATENT = Attention((32, 128, 1, 8192, 576), kv_heads=1, value_dim=512, is_latent=True, rivals=())


def dense(dim, length, is_causal, train, kv_heads=0):
    """Always 16,384 tokens of 2,048 channels. FlexAttention is slow to compile, so it joins at one length."""
    sizes = square(16384 // length, 2048 // dim, length, dim)
    rivals = (*NO_FLEX, "flex") if length == 8192 else NO_FLEX
    problem = Attention(
        sizes, kv_heads=kv_heads, train=train, keywords={"is_causal": is_causal}, rivals=rivals
    )
    name = f"E {dim}, {length}" + ", GQA" * bool(kv_heads) + ", causal" * is_causal + ", train" * train
    targets = faster(0.97) * (length >= 2048) + faster(1.0 if train else 1.2, "torch:flash", "ours:flash")
    return Row(name, problem, targets, (dim, length) == (128, 2048))


def masked(name, problem, targets=()):
    return Row(name, problem, targets, True), Row(f"{name}, train", replace(problem, train=True), targets)


def decode(batches, keys):
    return Attention((batches, 32, 1, keys, 128), kv_heads=8, rivals=NO_FLEX)


def decode_row(batches, keys):
    targets = faster(1.0) + (Target("share of copy", least=0.8),) * (keys >= 32768)
    return Row(f"{batches} x {keys}", Decode(decode(batches, keys)), targets, batches == 8)


def by_length(series, **fields):
    for length in (2048, 4096, 8192, 16384):
        yield Row(
            f"{series}, {length}",
            Attention(square(1, 16, length, 64), rivals=ONLY_TORCH, **fields),
            series=series,
        )


def replayed(batches, keys):
    problem = Replayed(replace(decode(batches, keys), keywords={"seqused_k": True}))
    return Row(f"{batches} x {keys}, CUDA graph", problem, faster(1.0), batches == 1)


def hopper_dense(dim, length, is_causal, is_backward):
    sizes = square(16384 // length, 2048 // dim, length, dim)
    call = Attention(sizes, train=is_backward, keywords={"is_causal": is_causal}, rivals=NO_FLEX)
    name = f"E {dim}, {length}" + ", causal" * is_causal + ", backward" * is_backward
    over_flash, of_cudnn = (1.5, 0.85) if is_backward else (1.7, 0.95)
    targets, is_headline = faster(over_flash, "torch:flash") + faster(of_cudnn, "torch:cudnn"), sizes == LONG
    return Row(name, OnHopper(Backward(call) if is_backward else call), targets * is_headline, is_headline)


def hopper_beyond_cudnn(name, problem, peer):
    for train in BOTH:
        yield Row(
            name + ", train" * train, OnHopper(replace(problem, train=train)), faster(1.3, peer), not train
        )


AS_FLEX = faster(1.0, "torch:flex")
BOTH = (False, True)
MEANS = {"all": Target("torch / ours", 2.0)}
WINDOWED = Attention(LONG, keywords={"window_size": (1023, 0)})
# torch's function would be eager code here, with 8 GiB of scores.
CAPPED = Attention(LONG, keywords=CAUSAL | {"softcap": 30.0}, rivals=("pinned", "flex"))
GROUPS = {
    "hopper": [
        *(hopper_dense(128, 8192, is_causal, is_backward) for is_backward in BOTH for is_causal in BOTH),
        *hopper_beyond_cudnn("window of 1024", WINDOWED, "torch:flex"),
        *hopper_beyond_cudnn("soft cap", CAPPED, "torch:flex"),
        *hopper_beyond_cudnn("packed, 8 up to 8192", Packed((8, 16, 8192, 128), HALF), "torch:varlen"),
        # Where it should rank.
        *(
            hopper_dense(dim, length, True, is_backward)
            for dim, length in ((128, 512), (128, 2048), (64, 2048), (64, 8192))
            for is_backward in BOTH
        ),
        hopper_dense(256, 8192, True, False),
    ],
    "masked": [
        *masked("padding", Attention(square(8, 16, 2048, 128), mask=Mask("padding"))),
        *masked("causal mask", Attention(SHORTER, mask=Mask("causal")), faster(1.0)),
        *masked("window mask", Attention(LONG, mask=Mask("window", 256)), faster(3)),
        *masked("document mask", Attention(LONG, mask=Mask("documents", 512)), faster(3)),
        *masked("prefix-LM", Attention(SHORTER, mask=Mask("prefix", 1024))),
        *masked("float32, window mask", Attention(SHORTER, dtype=torch.float32, mask=Mask("window", 512))),
        Row("bias", Attention(square(8, 16, 2048, 64), bias="1HLS")),
        Row(
            "learned bias, train",
            Attention(square(8, 16, 2048, 64), train=True, bias="1HLS"),
            faster(1.5),
            True,
        ),
    ],
    "variants": [
        Row("window_size", Attention(LONG, keywords={"window_size": (1023, 0)}), AS_FLEX, True),
        Row("softcap", Attention(SHORTER, keywords=CAUSAL | {"softcap": 30.0}), AS_FLEX, True),
        Row("alibi_slopes", Attention(SHORTER, keywords=CAUSAL | {"alibi_slopes": True}), AS_FLEX, True),
        Row("sinks", Attention(SHORTER, keywords=CAUSAL | {"sinks": True})),
        Row("seqused_k", Attention(square(8, 16, 2048, 128), keywords={"seqused_k": True})),
        Row("align", Attention((4, 16, 2048, 8192, 128), keywords=CAUSAL | {"align": "bottom_right"})),
        Row(
            "return_lse",
            Attention(SHORTER, keywords=CAUSAL | {"return_lse": True}, rivals=(*NO_FLEX, "flex", "aten")),
        ),
    ],
    "decode": [
        *(decode_row(1, keys) for keys in (1024, 8192, 32768, 131072)),
        *(decode_row(*sizes) for sizes in ((8, 8192), (8, 32768), (64, 1024), (64, 8192))),
        *(replayed(*sizes) for sizes in ((1, 8192), (8, 8192), (64, 1024))),
        Row(
            "8 x 32768, pages of 16",
            Decode(decode(8, 32768), page_size=16),
            faster(1 / 1.1, "contiguous"),
            True,
        ),
        *(
            Row(
                f"8 x 32768, {kind}",
                Decode(decode(8, 32768), kind=kind),
                faster(1.5, "unquantised") * ("8" in kind),
                kind == "int8",
            )
            for kind in KINDS
        ),
        Row("latent, 32 x 8192", Decode(LATENT)),
        Row("latent, 32 x 8192, pages of 64", Decode(LATENT, page_size=64)),
    ],
    "programmed": [
        Row(
            "2048 of 65536 keys",
            Sparse(
                Attention(
                    (1, 64, 1024, 65536, 128), kv_heads=1, mask=Mask("listed", 2048), rivals=ONLY_TORCH
                ),
                "key_indices",
            ),
            faster(4),
            True,
        ),
        Row(
            "7 x 7 neighbours, BlockMask",
            Sparse(Attention(square(4, 16, 16384, 64), mask=Mask("neighbours", 7)), "BlockMask"),
            faster(0.9, "torch:flex"),
        ),
    ],
    "packed": [
        Row("16 up to 4096, causal, train", Packed((16, 16, 4096, 128), HALF), is_quick=True),
        Row("128 up to 512, train", Packed((128, 16, 512, 64), HALF, is_causal=False)),
    ],
    "changing": [
        Row("prefill", Changing(Attention(square(1, 16, 4096, 128), keywords=CAUSAL)), is_quick=True),
        # No other row has 24 heads, so none leaves a plan for these shapes.
        Row(
            "prompts, all lengths differ",
            Prompts(Attention(square(1, 24, 4096, 128), kv_heads=8, keywords=CAUSAL)),
            faster(1.0) + faster(1.0, "torch:flash"),
            True,
        ),
        Row("growing cache", Changing(decode(4, 8192))),
        Row("first call", Cold(Attention(square(1, 16, 2048, 128), keywords=CAUSAL))),
    ],
    "small": [
        Row(
            "dispatch",
            Attention((1, 4, 1, 32, 64), rivals=NO_FLEX),
            (Target("dispatch / torch call", most=1),),
            True,
        ),
        Row("padding, 64", Attention(square(4, 12, 64, 32), mask=Mask("padding"), rivals=NO_FLEX)),
        Row(
            "causal, 128, train",
            Attention(square(2, 4, 128, 64), train=True, keywords=CAUSAL, rivals=NO_FLEX),
        ),
    ],
    "models": [
        Row("Llama prefill", Model("llama", LLAMA, "prefill", 1, 4096, dtype=HALF), is_quick=True),
        Row("Llama padded generation", Model("llama", LLAMA, "generate", 8, 1024, 16, True, HALF)),
        Row("Llama training step", Model("llama", LLAMA, "train", 2, 2048, dtype=HALF)),
        Row(
            "Mistral prefill",
            Model("mistral", LLAMA | {"sliding_window": 512}, "prefill", 1, 4096, dtype=HALF),
        ),
    ],
    "length": [*by_length("window of 256, train", train=True, keywords={"window_size": (255, 0)})],
    "dense": [
        *(dense(128, 2048, True, train, kv_heads=4) for train in BOTH),
        *(dense(*each) for each in product((128, 64, 256), (2048, 8192, 512, 16384), BOTH, BOTH)),
    ],
}
