"""Fine-tune a pretrained model on documents packed into one row, with no padding and no mask."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

import sdpa_dispatch as sd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENTS = [
    "The harbour lights come on at dusk.",
    "A ferry leaves the north pier every twenty minutes, except in fog, when it waits for the horn.",
    "Tickets are sold on board.",
]

sd.register_transformers()
model = AutoModelForCausalLM.from_pretrained(
    MODEL, attn_implementation="dispatch", dtype=torch.float32
).train()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
# The collator restarts `position_ids` at each document, which is what marks the boundaries.
batch = DataCollatorWithFlattening()([tokenizer(document) for document in DOCUMENTS])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

with sd.record() as calls:
    for step in range(3):
        # With a cache, transformers does not look for packed documents.
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
print(calls)
