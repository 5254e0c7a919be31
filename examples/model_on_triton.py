"""SmolLM2-135M on the flash and efficient kernels: a padded prefill, decode steps and a training step.

Each result is held against eager attention in float32. With no GPU the kernels run in Triton's interpreter, which
takes minutes; `--tiny` takes a small random model instead.
"""

import argparse
import copy
import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig  # noqa: E402

import sdpa_dispatch as sd  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True,
}  # fmt: skip
TINY = {
    "vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2,
}  # fmt: skip
TEXTS = ["The capital of France is Paris, and the capital of Italy is Rome", "Water boils at"]
DECODE_STEPS = 3
# Right padding becomes `seqused_k`. Left padding needs a mask, which only efficient takes.
PADDING = {"flash": "right", "efficient": "left"}
# Of the error that eager attention makes in the same precision.
ALLOWED_MULTIPLE = 3


def load(is_tiny):
    """The model and two sequences of tokens, the longer first."""
    if not is_tiny:
        try:
            model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
            return model, [torch.tensor(ids) for ids in AutoTokenizer.from_pretrained(MODEL)(TEXTS).input_ids]
        except OSError:
            print(f"{MODEL} cannot be downloaded, so this uses its shape with random weights")
    config = LlamaConfig(**(TINY if is_tiny else SHAPE))
    return AutoModelForCausalLM.from_config(config), [torch.randint(config.vocab_size, (n,)) for n in (13, 3)]


def run(model, sequences, side, implementation, in_half):
    model = copy.deepcopy(model).to(DEVICE)
    model.set_attn_implementation(implementation)
    prompts = [sequences[0][:-DECODE_STEPS], sequences[1]]
    ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, side).to(DEVICE)
    is_token = ids >= 0
    batch = {"input_ids": ids.clamp_min(0), "attention_mask": is_token}
    in_precision = torch.autocast(DEVICE, torch.float16, enabled=in_half)

    with torch.no_grad(), in_precision:
        prefill = model(**batch, use_cache=True)
        cache = prefill.past_key_values
        cache.batch_select_indices([0])
        tokens = sequences[0][-DECODE_STEPS:].to(DEVICE).view(-1, 1, 1)
        steps = [model(token, past_key_values=cache).logits for token in tokens]

    # A padding token's prediction means nothing, so the token after it is no target.
    labels = ids.masked_fill(~(is_token & is_token.roll(1, 1)), -100)
    with in_precision:
        loss = model.train()(**batch, labels=labels, use_cache=False).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return {"padded prefill": prefill.logits[is_token], "decode": torch.cat(steps), "gradients": gradients}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    torch.manual_seed(0)
    sd.register_transformers()
    model, sequences = load(parser.parse_args().tiny)
    print("on", torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU, in Triton's interpreter")
    verdicts = []
    for backend, side in PADDING.items():
        exact, plain = (run(model, sequences, side, "eager", in_half) for in_half in (False, True))
        with sd.sdpa_kernel(backend), sd.record() as calls:
            ours = run(model, sequences, side, "dispatch", True)
        print(f"\n{calls}")
        for stage, expected in exact.items():
            error, usual = ((each[stage] - expected).norm() / expected.norm() for each in (ours, plain))
            verdicts.append("agrees" if error <= ALLOWED_MULTIPLE * usual else "DIFFERS")
            print(
                f"{backend}, {stage}: {verdicts[-1]}; relative error {error:.1e}, eager in float16 {usual:.1e}"
            )
    return "DIFFERS" in verdicts


if __name__ == "__main__":
    raise SystemExit(main())
