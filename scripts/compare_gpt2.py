"""Compares the GPT-2 example with Hugging Face `transformers` on the same weights. Needs torch and transformers."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "The quick brown fox jumps over the lazy dog. In a café near Zürich, two mathematicians argued about whether"
# Relative to the largest value. It admits tf32, so on other devices read the errors themselves.
TOLERANCE = 5e-3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", default=TEXT)
    parser.add_argument("--tokens", type=int, default=64, help="greedy tokens to compare")
    arguments = parser.parse_args()

    command = [str(Path(__file__).with_name("gpt2.sh")), "inspect", f"--model={arguments.model}"]
    run = subprocess.run(command + [f"--text={arguments.text}", f"--tokens={arguments.tokens}"], stdout=subprocess.PIPE)
    if run.returncode:
        return run.returncode
    ours = json.loads(run.stdout)

    tokens = AutoTokenizer.from_pretrained(arguments.model)(arguments.text, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(arguments.model).double().eval()
    output = model(tokens, labels=tokens)
    output.loss.backward()
    # With no end-of-text token, both sides give exactly the number asked for.
    model.generation_config.eos_token_id = None
    greedy = model.generate(tokens, max_new_tokens=arguments.tokens, do_sample=False, pad_token_id=0)

    passed = True
    for name, ids in [("tokens", tokens[0]), ("greedy", greedy[0, tokens.shape[1] :])]:
        same = ours[name] == ids.tolist()
        print(f"{name}: {len(ids)}, {'all the same' if same else f'DIFFERENT: {ours[name]} against {ids.tolist()}'}")
        passed &= same
    for name, theirs in [
        ("logits", output.logits),
        ("loss", output.loss),
        ("attention_gradient", model.transformer.h[0].attn.c_attn.weight.grad),
        ("embedding_gradient_squares", model.transformer.wte.weight.grad.square().sum(1)),
    ]:
        error = (torch.tensor(ours[name], dtype=torch.float64).flatten() - theirs.flatten()).abs().max().item()
        largest = theirs.abs().max().item()
        print(f"{name}: off by {error:.1e} at most, where the largest is {largest:.3g}")
        passed &= error <= TOLERANCE * largest
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
