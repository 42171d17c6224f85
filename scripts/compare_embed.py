"""Compares the embedding example with Hugging Face `transformers` on the same weights. Needs torch and transformers."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

LINES = [
    "Hello.",
    "In a café near Zürich, two mathematicians argued about whether a sum of many small terms can be trusted.",
    "The quick brown fox jumps over the lazy dog.",
    "東京は日本の首都です。",
]
# For f32. A device that multiplies in tf32 needs about 1e-3.
TOLERANCE = 1e-5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="one that pools by the mean")
    parser.add_argument("--program", default=str(Path(__file__).with_name("embed.sh")))
    arguments = parser.parse_args()

    batch = AutoTokenizer.from_pretrained(arguments.model)(LINES, padding=True, return_tensors="pt")
    hidden = AutoModel.from_pretrained(arguments.model).double().eval()(**batch).last_hidden_state
    expected = torch.nn.functional.normalize((hidden * batch.attention_mask[..., None]).sum(1))

    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "lines.txt")
        text.write_text("\n".join(LINES), encoding="utf-8")
        for form in ["plain", "padded", "varlen"]:
            command = [arguments.program, str(text), f"--model={arguments.model}", f"--form={form}"]
            rows = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
            error = (torch.tensor([json.loads(row)["embedding"] for row in rows]) - expected).abs().max().item()
            print(f"{form}: off by {error:.1e} at most")
            worst = max(worst, error)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
