"""Generates from a pretrained model with a paged int8 KV cache. Prompts are packed, with no padding."""

import itertools

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import sdpa_dispatch as sd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Water boils at a temperature of about"]
NEW_TOKENS, PAGES, PAGE_SIZE = 12, 32, 8
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class PagedCache:
    def __init__(self, config, sequences):
        empty = torch.zeros(
            PAGES, PAGE_SIZE, config.num_key_value_heads, config.head_dim, dtype=DTYPE, device=DEVICE
        )
        self.pools = [
            (sd.quantize(empty, "int8"), sd.quantize(empty, "int8")) for _ in range(config.num_hidden_layers)
        ]
        self.free_pages = list(range(PAGES))
        self.pages = [[] for _ in range(sequences)]
        self.lengths = [0] * sequences

    def make_room(self, counts):
        """Finds slots for so many new tokens of each sequence, and returns their positions."""
        positions, pages = [], []
        for sequence, count in enumerate(counts):
            own = self.pages[sequence]
            for position in range(self.lengths[sequence], self.lengths[sequence] + count):
                if position % PAGE_SIZE == 0:
                    own.append(self.free_pages.pop())
                positions.append(position)
                pages.append(own[-1])
            self.lengths[sequence] += count
        self.slots = integers(pages), integers(positions) % PAGE_SIZE
        widest = max(map(len, self.pages))
        self.step = {
            "cu_seq_q": integers([0, *itertools.accumulate(counts)]),
            "cu_seq_k": None,
            "max_q": max(counts),
            "max_k": max(self.lengths),
            "seqused_k": integers(self.lengths),
            # Entries past a sequence's length are never read.
            "block_table": integers([own + [-1] * (widest - len(own)) for own in self.pages]),
        }
        return integers(positions)

    def attend(self, module, query, key, value, attention_mask, scaling, **_):
        """transformers' attention interface. Its tensors are (1, heads, tokens, head dim)."""
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        keys, values = self.pools[module.layer_idx]
        keys[self.slots], values[self.slots] = key, value  # quantised in place
        out = sd.varlen_attn(query, keys, values, **self.step, scale=scaling, is_causal=True, enable_gqa=True)
        return out[None], None


@torch.inference_mode()
def generate(model, cache, prompts):
    texts, fresh = [list(prompt) for prompt in prompts], prompts
    for _ in range(NEW_TOKENS):
        positions = cache.make_room([len(tokens) for tokens in fresh])
        logits = model(
            integers([list(itertools.chain(*fresh))]),
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=cache.step["cu_seq_q"][1:] - 1,
        ).logits
        fresh = [[token] for token in logits[0].argmax(-1).tolist()]
        texts = [text + tokens for text, tokens in zip(texts, fresh, strict=True)]
    return texts


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE).to(DEVICE)
    cache = PagedCache(model.config, len(PROMPTS))
    AttentionInterface.register("paged_int8", cache.attend)
    model.set_attn_implementation("paged_int8")
    with sd.record() as calls:
        texts = generate(model, cache, tokenizer(PROMPTS).input_ids)
    for text in tokenizer.batch_decode(texts):
        print(repr(text))
    print(calls)
