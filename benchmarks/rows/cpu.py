"""The suite for a CPU. Its targets are for two cores."""

import torch

from ..figures import AGAINST_PEERS
from ..problems.attention import Attention
from ..problems.changing import Changing, Cold
from ..problems.costs import LongWindow, Rescaled, Threaded
from ..problems.decode import Decode
from ..problems.kv_cache import CACHES, CachedStep
from ..problems.masks import Mask
from ..problems.models import Encoder, Model
from ..problems.packed import Packed
from ..problems.peers import AmongPeers
from ..problems.programmed import AgainstFlex, RelativeBias, Sparse, soft_cap
from ..problems.ring import Ring
from ..problems.verified import Verified
from .row import CAUSAL, KINDS, NO_FLEX, ONLY_TORCH, Row, Target, faster, square

SHORT, MEDIUM, LONG = (square(1, 8, length, 64) for length in (1024, 2048, 4096))
TINY = Attention((1, 4, 1, 32, 64), rivals=NO_FLEX)
LATENT = Attention((1, 128, 1, 4096, 576), kv_heads=1, value_dim=512, is_latent=True, rivals=ONLY_TORCH)
DROPOUT = {"dropout_p": 0.1}
WINDOW = {"window_size": (255, 0)}
AS_FAST = faster(0.97)
FEW_TILES = (Target("scratch MiB", most=2),)
INT8_CACHE = (*faster(2), Target("cache / default cache", most=0.333))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
# BERT-tiny, in which attention's overheads show. With dropout it could not be checked.
TINY_BERT = {
    "hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2, "num_hidden_layers": 2,
    "vocab_size": 4096, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0,
}  # fmt: skip
AMONG_PEERS = {
    "dense": AmongPeers(MEDIUM),
    "ViT": AmongPeers(square(8, 12, 197, 64)),
    "Whisper": AmongPeers(square(1, 6, 1500, 64)),
    "padded MiniLM": AmongPeers(square(32, 12, 128, 32), is_padded=True),
    "causal, 512": AmongPeers(square(1, 9, 512, 64), 3, is_causal=True),
    "causal, 2048": AmongPeers(square(1, 16, 2048, 128), 4, is_causal=True),
    "window of 256": AmongPeers(LONG, is_causal=True, window=256),
    "decode, 256": AmongPeers((1, 9, 1, 256, 64), 3),
    "decode, 8192": AmongPeers((1, 32, 1, 8192, 128), 8),
    "decode, float16": AmongPeers((1, 32, 1, 8192, 128), 8, cache="float16"),
    "decode, int8": AmongPeers((1, 32, 1, 8192, 128), 8, cache="int8"),
    "decode, batch of 16": AmongPeers((16, 16, 1, 1024, 128), 4),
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


MEANS = {
    "core": Target("torch / ours", 3.0),
    "peers": Target(AGAINST_PEERS, 1.5),
    "functions": Target("torch / ours", 1.5),
    "pretrained": Target("torch / ours", 1.08),
}
GROUPS = {
    "core": [
        Row("dense", Attention(MEDIUM), faster(1.2)),
        Row("causal, train", Attention(MEDIUM, train=True, keywords=CAUSAL), faster(1.4)),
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
        Row("tiny", TINY, faster(0.9), True),
    ],
    "peers": [Row(name, problem, (Target(AGAINST_PEERS, 0.95),)) for name, problem in AMONG_PEERS.items()],
    "dense": [
        Row("512", Attention(square(4, 8, 512, 64), rivals=NO_FLEX), is_quick=True),
        Row(
            "512, causal",
            Attention(square(1, 9, 512, 64), kv_heads=3, keywords=CAUSAL, rivals=NO_FLEX),
            faster(2),
        ),
        Row(
            "512, causal, train",
            Attention(square(4, 8, 512, 64), train=True, keywords=CAUSAL, rivals=NO_FLEX),
            faster(1.4),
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
        Row("4 x 4096, pages of 16", Decode(decode(4, 4096), page_size=16), faster(0.9, "contiguous"), True),
        *(
            Row(
                f"4 x 4096, {kind}",
                Decode(decode(4, 4096), kind=kind),
                (Target("peak / cache", most=0.25), *faster(2, "unquantised") * (kind == "int8")),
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
            RelativeBias(Attention(square(1, 4, 8192, 64), train=True, rivals=())),
            (Target("peak MiB", most=300),),
        ),
        Row(
            "relative bias, train, 2048",
            RelativeBias(Attention(MEDIUM, train=True, rivals=())),
            (Target("ours / plain", most=1.7),),
        ),
    ],
    "functions": [
        *(
            Row(name, AgainstFlex(Attention(MEDIUM), name), faster(1))
            for name in ("ALiBi", "soft cap", "relative bias")
        ),
        Row("prefix", AgainstFlex(Attention(MEDIUM, mask=Mask("prefix", 512))), faster(1)),
        Row("documents", AgainstFlex(Attention(LONG, mask=Mask("uneven documents", 512))), faster(1)),
        Row("7 x 7 neighbours", AgainstFlex(Attention(LONG, mask=Mask("neighbours", 7))), faster(1)),
    ],
    "packed": [
        Row("8 up to 1024, causal, train", Packed((8, 8, 1024, 64)), faster(1.5)),
        Row("32 up to 256, train", Packed((32, 8, 256, 64), is_causal=False), faster(1.5), True),
    ],
    "changing": [
        Row("prefill", Changing(Attention(SHORT, keywords=CAUSAL)), is_quick=True),
        Row("growing cache", Changing(Attention((1, 9, 1, 1024, 64), kv_heads=3))),
        Row("first call", Cold(Attention(SHORT, keywords=CAUSAL))),
    ],
    "first step": [
        Row(
            "cold cache",
            Cold(Attention(SHORT, train=True, keywords=CAUSAL, rivals=()), is_cached=False),
            (Target("seconds", most=3),),
        ),
        Row(
            "new function",
            Cold(Attention(SHORT, train=True, keywords={"score_mod": soft_cap}, rivals=()), is_cached=False),
            (Target("seconds", most=3),),
        ),
        Row(
            "warm cache", Cold(Attention(SHORT, train=True, keywords=CAUSAL)), (Target("seconds", most=0.3),)
        ),
    ],
    "costs": [
        Row(
            "float16, 32 rows on 16384 keys",
            Attention((1, 8, 32, 16384, 64), torch.float16, rivals=ONLY_TORCH),
            FEW_TILES,
        ),
        Row(
            "float16, batch of 256",
            Attention(square(256, 8, 32, 64), torch.float16, rivals=ONLY_TORCH),
            FEW_TILES,
        ),
        Row(
            "2000 short caches",
            Attention(
                (2000, 4, 1, 32, 64), keywords={"seqused_k": True}, is_shuffled=True, rivals=ONLY_TORCH
            ),
        ),
        Row(
            "scale 3, train",
            Rescaled(
                Attention(square(1, 4, 512, 64), train=True, keywords={"scale": 3.0}, rivals=ONLY_TORCH)
            ),
            faster(0.9, "default scale"),
        ),
        *(
            Row(f"window of 32, {tokens}", LongWindow(tokens, 16, 32), FEW_TILES + faster(0.9, "as a batch"))
            for tokens in (2**17, 2**20)
        ),
        Row(
            "one head, causal, train",
            Threaded(Attention(square(1, 1, 4096, 64), train=True, keywords=CAUSAL, rivals=ONLY_TORCH)),
        ),
        Row("one head, decode", Threaded(Decode(Attention((1, 1, 1, 131072, 128), rivals=ONLY_TORCH)))),
        *(
            Row(f"verify, {name}", Verified(Attention(sizes, rivals=(), **fields)), faster(0.5, "unverified"))
            for name, sizes, fields in (
                ("causal", square(1, 8, 1024, 64), {"keywords": CAUSAL}),
                ("causal, train", square(1, 8, 1024, 64), {"keywords": CAUSAL, "train": True}),
                ("window", square(1, 8, 8192, 64), {"keywords": WINDOW}),
                ("one head", square(1, 1, 1024, 64), {"keywords": CAUSAL}),
                ("decode", (1, 32, 1, 4096, 128), {"kv_heads": 8}),
            )
        ),
    ],
    "small": [
        Row("dispatch", TINY, (Target("dispatch / torch call", most=1),), True),
        Row("GQA decode, 256", Attention((1, 9, 1, 256, 64), kv_heads=3, rivals=NO_FLEX), faster(1.2)),
        Row("padding, 32", Attention(square(4, 12, 32, 64), mask=Mask("padding"), rivals=NO_FLEX)),
        Row(
            "causal, 64, train", Attention(square(2, 8, 64, 64), train=True, keywords=CAUSAL, rivals=NO_FLEX)
        ),
    ],
    "models": [
        Row("Llama prefill", Model("llama", LLAMA, "prefill", 1, 1024), AS_FAST, True),
        Row("Llama padded prefill", Model("llama", LLAMA, "prefill", 4, 512, is_padded=True), AS_FAST),
        Row("Llama generation", Model("llama", LLAMA, "generate", 1, 64, 32), faster(1)),
        Row(
            "Llama padded generation",
            Model("llama", LLAMA, "generate", 4, 128, 32, is_padded=True),
            faster(1),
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
        Row(
            "BERT short padded training",
            Model("bert", TINY_BERT, "train", 128, 16, is_padded=True, is_shuffled=True),
            faster(1),
        ),
        Row(
            "SmolLM2 generation", Model("llama", LLAMA, "generate", 1, 64, 32, checkpoint=SMOLLM2), faster(1)
        ),
    ],
    "pretrained": [
        *(
            Row(
                f"SmolLM2 prefill, {tokens}",
                Model("llama", LLAMA, "prefill", 1, tokens, checkpoint=SMOLLM2),
                faster(1),
            )
            for tokens in (512, 2048)
        ),
        Row("Whisper-tiny encoder", Encoder("whisper", "openai/whisper-tiny", (1, 80, 3000)), faster(1)),
        Row("DINOv2-small", Encoder("dinov2", "facebook/dinov2-small", (1, 3, 518, 518)), faster(1)),
    ],
    "kv_cache": [
        *(Row(f"{name}, 8192", CachedStep(name, 8192), INT8_CACHE * (name == "int8")) for name in CACHES),
        *(Row(f"{name}, 256", CachedStep(name, 256)) for name in ("unquantised", "int8")),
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
    """Every row that has torch as a rival is held to it, but for those that measure something else."""
    is_exempt = (
        group in ("ring", "first step")
        or row.name
        in (
            "first call",
            "dispatch",
        )
        or row.name.startswith("relative bias, train")
    )
    has_rival = getattr(row.problem, "rivals", True)
    has_target = any(target.figure in ("torch / ours", AGAINST_PEERS) for target in row.targets)
    return (
        row if is_exempt or has_target or not has_rival else row._replace(targets=faster(0.95) + row.targets)
    )


GROUPS = {group: [_held_to_torch(group, row) for row in rows] for group, rows in GROUPS.items()}
