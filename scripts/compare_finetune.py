"""Trains the same LoRA adapters with scripts/finetune.sh and with `transformers` and `peft`, from one start.

It then has each side load the other's adapter. Needs torch, transformers and peft.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
TEXT = "What is the capital of Spain? Ahoy, sailor!"
BATCH, RATE = 4, 5e-4
# The second is relative to the largest logit, and admits tf32.
LOSS_TOLERANCE, LOGIT_TOLERANCE = 0.01, 5e-3


def labelled(tokenizer: Any, line: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A chat's tokens, and the same with -100 for all but the answers and their end tokens."""
    chat = json.loads(line)
    roles = {"user": "prompt", "assistant": "completion"}
    messages = chat.get("messages") or [{"role": role, "content": chat[key]} for role, key in roles.items()]
    tokens = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
    labels = torch.full_like(tokens, -100)
    for nth in (nth for nth, it in enumerate(messages) if it["role"] == "assistant"):
        start = len(tokenizer.apply_chat_template(messages[:nth], add_generation_prompt=True)["input_ids"])
        end = start + tokens[start:].tolist().index(tokenizer.eos_token_id) + 1
        labels[start:end] = tokens[start:end]
    return tokens, labels


def train(model: Any, chats: list[tuple[torch.Tensor, torch.Tensor]], steps: int) -> list[float]:
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=RATE, weight_decay=0)
    losses = []
    for step in range(steps):
        tokens, labels = zip(*(chats[nth % len(chats)] for nth in range(step * BATCH, (step + 1) * BATCH)))
        pad = torch.nn.utils.rnn.pad_sequence
        loss = model(pad(list(tokens), True), labels=pad(list(labels), True, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=HERE.parent / "examples/chats.jsonl")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--programs", nargs=2, default=[HERE / "finetune.sh", HERE / "llama.sh"], help="what runs the examples")
    arguments = parser.parse_args()

    def base() -> Any:
        return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = peft.get_peft_model(base(), peft.LoraConfig(lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    with tempfile.TemporaryDirectory() as folder:
        start, ours, theirs = (Path(folder, it) for it in ["start", "ours", "theirs"])
        model.save_pretrained(start)
        flags = [f"--model={arguments.model}", f"--data={arguments.data}", f"--steps={arguments.steps}", f"--out={ours}"]
        flags += [f"--adapter={start}", f"--batch={BATCH}", f"--learning-rate={RATE}", "--no-shuffle", "--held-out=0"]
        subprocess.run([arguments.programs[0], *flags], check=True)
        found = json.loads((ours / f"step-{arguments.steps}/about.json").read_text())["history"]["losses"]
        expected = train(model, [labelled(tokenizer, it) for it in arguments.data.read_text().splitlines()], arguments.steps)
        model.save_pretrained(theirs)

        gap = max(abs(a / b - 1) for a, b in zip(found, expected, strict=True))
        print(f"the loss falls from {expected[0]:.4f} to {expected[-1]:.4f}, and differs by at most {gap:.3%}")
        passed = gap <= LOSS_TOLERANCE
        for adapter in [ours, theirs]:
            command = [arguments.programs[1], "inspect", f"--adapter={adapter}", f"--text={TEXT}", "--tokens=0"]
            inspected = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            logits = peft.PeftModel.from_pretrained(base(), adapter)(torch.tensor([inspected["tokens"]])).logits[0]
            error, largest = (torch.tensor(inspected["logits"]) - logits).abs().max().item(), logits.abs().max().item()
            print(f"with {adapter.name}, the logits differ by {error:.1e} of {largest:.3g}")
            passed &= error <= LOGIT_TOLERANCE * largest
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
