"""The suite for a CPU. Its targets are for two cores."""

import torch

from ..problems.attention import Attention
from ..problems.changing import Changing, Cold
from ..problems.decode import Decode
from ..problems.masks import Mask
from ..problems.models import Model
from ..problems.packed import Packed
from ..problems.programmed import RelativeBias, Sparse
from ..problems.ring import Ring
from .row import CAUSAL, KINDS, NO_FLEX, ONLY_TORCH, Row, Target, faster, square

SHORT, MEDIUM, LONG = (square(1, 8, length, 64) for length in (1024, 2048, 4096))
TINY = Attention((1, 4, 1, 32, 64), rivals=NO_FLEX)
LATENT = Attention((1, 128, 1, 4096, 576), kv_heads=1, value_dim=512, is_latent=True, rivals=ONLY_TORCH)
DROPOUT = {"dropout_p": 0.1}
WINDOW = {"window_size": (255, 0)}
AS_FAST = faster(0.97)
# The layers of SmolLM2-135M and all-MiniLM-L6-v2. Fewer layers and words keep the run short.
LLAMA = {
    "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3,
    "head_dim": 64, "num_hidden_layers": 4, "vocab_size": 4096,
}  # fmt: skip
BERT = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_attention_heads": 12,
    "num_hidden_layers": 4,
    "vocab_size": 4096,
}


def decode(batches, keys, dtype=torch.float32):
    return Attention((batches, 32, 1, keys, 128), dtype, kv_heads=8, rivals=NO_FLEX)


def weighed(name, **fields):
    problem = Attention(square(1, 4, 8192, 64), train=True, rivals=ONLY_TORCH, **fields)
    return Row(f"{name}, train", problem, (Target("peak MiB", most=300),))


def by_length(series, longest_for_torch, **fields):
    for length in (2048, 4096, 8192, 12288, 20480):
        rivals = ONLY_TORCH if length <= longest_for_torch else ()
        problem = Attention(square(1, 4, length, 64), rivals=rivals, **fields)
        yield Row(f"{series}, {length}", problem, is_quick=length == 2048, series=series)


MEANS = {"core": 3.0}
GROUPS = {
    "core": [
        Row("dense", Attention(MEDIUM), faster(0.95)),
        Row("causal, train", Attention(MEDIUM, train=True, keywords=CAUSAL), faster(0.95)),
        Row("causal mask", Attention(LONG, mask=Mask("causal")), faster(1.5)),
        Row("window mask", Attention(LONG, mask=Mask("window", 256)), faster(6), True),
        Row("document mask, train", Attention(LONG, train=True, mask=Mask("documents", 512)), faster(5)),
        Row("GQA decode", decode(4, 8192), faster(2), True),
        Row(
            "E 96, Ev 64, causal", Attention(square(1, 8, 2048, 96), value_dim=64, keywords=CAUSAL), faster(3)
        ),
        Row("3-D bias", Attention(MEDIUM, bias="HLS"), faster(2.5)),
        Row("float16, train", Attention(square(1, 4, 1024, 64), torch.float16, train=True), faster(3)),
        Row("dropout, causal, train", Attention(MEDIUM, train=True, keywords=CAUSAL | DROPOUT), faster(2.5)),
        Row("tiny", TINY, faster(0.65), True),
    ],
    "dense": [
        Row("512", Attention(square(4, 8, 512, 64), rivals=NO_FLEX), is_quick=True),
        Row(
            "512, causal, train",
            Attention(square(4, 8, 512, 64), train=True, keywords=CAUSAL, rivals=NO_FLEX),
        ),
        Row(
            "E 128, GQA, causal",
            Attention(square(1, 8, 2048, 128), kv_heads=2, keywords=CAUSAL, rivals=NO_FLEX),
        ),
        Row("E 256, causal", Attention(square(1, 4, 1024, 256), keywords=CAUSAL, rivals=NO_FLEX)),
        Row("bfloat16, causal", Attention(SHORT, torch.bfloat16, keywords=CAUSAL, rivals=NO_FLEX)),
        Row("1531 by 2777, E 80", Attention((1, 6, 1531, 2777, 80), rivals=NO_FLEX)),
    ],
    "masked": [
        Row("padding", Attention(square(8, 8, 512, 64), mask=Mask("padding")), is_quick=True),
        Row("padding, train", Attention(square(8, 8, 512, 64), train=True, mask=Mask("padding"))),
        Row("causal mask, 768", Attention(square(1, 8, 768, 64), mask=Mask("causal"), rivals=NO_FLEX)),
        Row("prefix-LM", Attention(MEDIUM, mask=Mask("prefix", 512))),
        Row("window of finfo.min", Attention(MEDIUM, mask=Mask("window", 256, as_lowest=True))),
        Row("learned bias, train", Attention(SHORT, train=True, bias="1HLS")),
    ],
    "short": [
        Row(
            f"{pattern} mask, {length}",
            Attention(square(batches, 12, length, 64), mask=Mask(pattern), rivals=ONLY_TORCH),
        )
        for length in (128, 256, 512)
        for pattern, batches in (("padding", 4), ("causal", 1))
    ],
    "irregular": [
        Row("uneven documents", Attention(square(1, 6, 3001, 64), mask=Mask("uneven documents", 300))),
        Row(
            "uneven documents, train",
            Attention(square(2, 5, 1777, 80), train=True, mask=Mask("uneven documents", 300)),
        ),
        Row(
            "window and first keys",
            Attention(square(1, 7, 2500, 64), mask=Mask("window and first keys", 333)),
        ),
        Row("scattered blocks", Attention(square(1, 8, 2222, 64), mask=Mask("blocks", 100))),
        Row("random mask", Attention(MEDIUM, mask=Mask("random")), is_quick=True),
        Row(
            "random mask, train",
            Attention(square(2, 4, 999, 64), train=True, mask=Mask("random")),
        ),
    ],
    "variants": [
        Row("window_size", Attention(LONG, keywords=WINDOW), faster(8) + faster(1, ours="ours:native")),
        Row("softcap", Attention(LONG, keywords=CAUSAL | {"softcap": 30.0}), faster(2)),
        Row("alibi_slopes", Attention(MEDIUM, keywords=CAUSAL | {"alibi_slopes": True})),
        Row("sinks", Attention(MEDIUM, keywords=CAUSAL | {"sinks": True})),
        Row("seqused_k", Attention(square(8, 8, 512, 64), keywords={"seqused_k": True}), is_quick=True),
        Row("align", Attention((1, 8, 1024, 3072, 64), keywords=CAUSAL | {"align": "bottom_right"})),
        Row(
            "return_lse", Attention(MEDIUM, keywords=CAUSAL | {"return_lse": True}, rivals=(*NO_FLEX, "aten"))
        ),
    ],
    "decode": [
        *(Row(f"{b} x {keys}", Decode(decode(b, keys))) for b, keys in ((1, 1024), (64, 1024), (1, 131072))),
        Row("4 x 4096, bfloat16", Decode(decode(4, 4096, torch.bfloat16))),
        Row("4 x 4096, no GQA", Decode(Attention((4, 8, 1, 4096, 128), rivals=NO_FLEX))),
        Row(
            "8 x 2048, left padding",
            Decode(Attention((8, 32, 1, 2048, 128), kv_heads=8, mask=Mask("left padding"), rivals=NO_FLEX)),
        ),
        Row("4 x 4096, pages of 16", Decode(decode(4, 4096), page_size=16), faster(0.5, "contiguous"), True),
        *(
            Row(
                f"4 x 4096, {kind}",
                Decode(decode(4, 4096), kind=kind),
                (Target("peak / cache", most=0.25), *faster(0.5, "unquantised") * (kind == "int8")),
                kind == "int8",
            )
            for kind in KINDS
        ),
        Row("latent, 4096", Decode(LATENT)),
        Row("latent, 4096, pages of 64", Decode(LATENT, page_size=64)),
    ],
    "programmed": [
        Row(
            "7 x 7 neighbours, BlockMask",
            Sparse(Attention(LONG, mask=Mask("neighbours", 7)), "BlockMask"),
            faster(3),
        ),
        Row(
            "128 of 8192 keys",
            Sparse(
                Attention((1, 16, 1024, 8192, 64), kv_heads=1, mask=Mask("listed", 128), rivals=ONLY_TORCH),
                "key_indices",
            ),
            faster(5),
            True,
        ),
        Row(
            "relative bias, train",
            RelativeBias(Attention(square(1, 4, 8192, 64), train=True)),
            (Target("peak MiB", most=300),),
        ),
    ],
    "packed": [
        Row("8 up to 1024, causal, train", Packed((8, 8, 1024, 64)), faster(1.5)),
        Row("32 up to 256, train", Packed((32, 8, 256, 64), is_causal=False), faster(1.5), True),
    ],
    "changing": [
        Row("prefill", Changing(Attention(SHORT, keywords=CAUSAL)), is_quick=True),
        Row("growing cache", Changing(Attention((1, 9, 1, 1024, 64), kv_heads=3)), faster(0.9)),
        Row("first call", Cold(Attention(SHORT, keywords=CAUSAL))),
    ],
    "small": [
        Row("dispatch", TINY, (Target("dispatch / torch call", most=1),), True),
        Row("GQA decode, 256", Attention((1, 9, 1, 256, 64), kv_heads=3, rivals=NO_FLEX), faster(0.9)),
        Row(
            "padding, 32",
            Attention(square(4, 12, 32, 64), mask=Mask("padding"), rivals=NO_FLEX),
            faster(0.85),
        ),
        Row(
            "causal, 64, train",
            Attention(square(2, 8, 64, 64), train=True, keywords=CAUSAL, rivals=NO_FLEX),
            faster(0.85),
        ),
    ],
    "models": [
        Row("Llama prefill", Model("llama", LLAMA, "prefill", 1, 1024), AS_FAST, True),
        Row("Llama padded prefill", Model("llama", LLAMA, "prefill", 4, 512, is_padded=True), AS_FAST),
        Row("Llama generation", Model("llama", LLAMA, "generate", 1, 64, 32), faster(0.99)),
        Row(
            "Llama padded generation", Model("llama", LLAMA, "generate", 4, 128, 32, is_padded=True), AS_FAST
        ),
        Row("Llama training step", Model("llama", LLAMA, "train", 1, 512), AS_FAST),
        Row(
            "Mistral prefill", Model("mistral", LLAMA | {"sliding_window": 256}, "prefill", 1, 2048), AS_FAST
        ),
        Row("Llama long padded prefill", Model("llama", LLAMA, "prefill", 2, 3072, is_padded=True), AS_FAST),
        Row("Llama packed training", Model("llama", LLAMA, "train", 1, 3072, document=384), AS_FAST),
        Row(
            "Mistral long prefill",
            Model("mistral", LLAMA | {"sliding_window": 512}, "prefill", 1, 4096),
            AS_FAST,
        ),
        Row("BERT padded batch", Model("bert", BERT, "prefill", 8, 256, is_padded=True), AS_FAST),
    ],
    "ring": [
        Row(f"2 ranks, {layout}", Ring((1, 4, 4096, 64), 2, layout)) for layout in ("contiguous", "zigzag")
    ],
    "memory": [
        weighed("dropout", keywords=DROPOUT),
        weighed("Ev 32", value_dim=32),
        weighed("5-D", five_d=True),
        weighed("learned bias per key", bias="111S"),
    ],
    "length": [
        # Beyond these lengths torch needs more memory than many machines have.
        *by_length("dropout, causal, train", 8192, train=True, keywords=CAUSAL | DROPOUT),
        *by_length("window of 256", 12288, keywords=WINDOW),
    ],
}


def _held_to_torch(group, row):
    """Every row that has torch as a rival is held to it, but for those that Python's own time decides."""
    is_exempt = group in ("small", "ring") or row.name in ("first call", "relative bias, train")
    has_rival = getattr(row.problem, "rivals", True)
    has_target = any(target.figure == "torch / ours" for target in row.targets)
    return (
        row if is_exempt or has_target or not has_rival else row._replace(targets=faster(0.95) + row.targets)
    )


GROUPS = {group: [_held_to_torch(group, row) for row in rows] for group, rows in GROUPS.items()}
