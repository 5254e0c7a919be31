"""A pretrained model's perplexity with each kind of `kv_cache`.

Every token attends to the cache's codes, its own among them, so one pass over a passage scores what decoding would.
"""

import argparse
import hashlib
import json
import math
import platform
from pathlib import Path
from pydoc_data.topics import topics

import torch

import sdpa_dispatch as sd

from .contest import UnavailableError
from .problems.kv_cache import CACHES, cache_argument
from .problems.models import attending, built, imported_transformers
from .results import FOLDER

RECORDED = FOLDER / "perplexity" / "smollm2-135m.json"  # the run that the docs show


def passages_of(ids, count, length):
    """Spread evenly over the text, with no overlap."""
    if count < 1 or length < 2 or count * length > len(ids):
        raise SystemExit(f"a text of {len(ids)} tokens does not give {count} passages of {length} to score")
    return [ids[start : start + length] for start in range(0, len(ids), len(ids) // count)][:count]


@torch.no_grad()
def scores(model, passages):
    """Yields each cache's name, its perplexity, and how often its likeliest token is the unquantised cache's."""
    unquantised = None
    for name, kinds in CACHES.items():
        losses, choices = [], []
        for ids in passages:
            with attending(model, "dispatch"):
                cache = {cache_argument(model): sd.kv_cache(model.config, **kinds)}
                logits = model(ids[None, :-1], **cache).logits[0]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[1:]))
            choices.append(logits.argmax(-1))
        chosen = torch.cat(choices)
        unquantised = unquantised if kinds else chosen
        agreement = float((chosen == unquantised).float().mean())
        yield name, {"perplexity": math.exp(torch.stack(losses).mean()), "agreement": agreement}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's own pydoc_data.topics")
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=2048, help="in each passage")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, help="a JSON file to write")
    options = parser.parse_args(argv)
    try:
        text = (
            options.text.read_text("utf-8") if options.text else "\n".join(topics[x] for x in sorted(topics))
        )
        model = built("AutoModelForCausalLM", "", {}, options.model, options.device).eval()
    except (OSError, UnicodeError, UnavailableError) as problem:
        raise SystemExit(str(problem)) from None
    tokenizer = imported_transformers().AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids, device=options.device)
    document = {
        "model": options.model,
        "text": options.text.name
        if options.text
        else f"pydoc_data.topics of Python {platform.python_version()}",
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "passages": options.passages,
        "tokens": options.tokens,
        "caches": {},
    }
    for name, found in scores(model, passages_of(ids, options.passages, options.tokens)):
        document["caches"][name] = {figure: round(number, 4) for figure, number in found.items()}
        print(
            f"{name:16}perplexity {found['perplexity']:8.3f}   same top token {found['agreement']:6.1%}",
            flush=True,
        )
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
