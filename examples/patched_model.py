"""Generates with an unmodified pretrained model under `patch()`, and shows where its attention ran."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sdpa_dispatch as sd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Water boils at a temperature of about"]
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE).to(DEVICE)
inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True).to(DEVICE)

with sd.patch(), sd.record() as calls:
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)

for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
    print(repr(text))
print(calls)
