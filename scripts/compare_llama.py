"""Compares the Llama example with `transformers` for values, and with llama.cpp for perplexity and speed.

`values` needs torch and transformers. The others need gguf, torch, safetensors and huggingface_hub, and
 llama.cpp's programs on the PATH.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
BOOK = HERE.parent / "examples/common/alice.txt"
TEXT = "The quick brown fox jumps over the lazy dog. In a café near Zürich, two mathematicians argued about whether"
# Relative to the largest logit. It admits tf32, so on other devices read the errors themselves.
TOLERANCE = 5e-3
# llama.cpp skips a CPU's Vulkan driver unless it is named. It runs there without cooperative matrices.
SOFTWARE_VULKAN = {"GGML_VK_VISIBLE_DEVICES": "0", "GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}


def output(command: list[str], variables: dict[str, str] | None = None, with_log: bool = False) -> str:
    errors = subprocess.STDOUT if with_log else None
    environment = os.environ | (variables or {})
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=errors, check=True, text=True).stdout


def ours(arguments: argparse.Namespace, *flags: str, mode: str = "auto") -> Any:
    return json.loads(output([arguments.program, *flags], {"BURN_TILE": mode}))


def values(arguments: argparse.Namespace) -> bool:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(arguments.model)(TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, arguments.dtype)).eval()
    # With no end-of-text token, both sides give exactly the number asked for.
    model.generation_config.eos_token_id = None
    greedy = model.generate(tokens, max_new_tokens=32, do_sample=False, pad_token_id=0)[0, tokens.shape[1] :].tolist()
    logits = model(tokens).logits[0].detach()
    del model
    passed = True
    for form in arguments.forms:
        found = ours(arguments, "inspect", f"--model={arguments.model}", f"--form={form}", f"--text={TEXT}")
        same = found["tokens"] == tokens[0].tolist() and found["greedy"] == greedy
        error, largest = (torch.tensor(found["logits"]) - logits).abs().max().item(), logits.abs().max().item()
        print(f"{form}: {'the same' if same else 'DIFFERENT'} tokens; logits off by {error:.1e} of {largest:.3g}")
        passed &= same and error <= TOLERANCE * largest
    return passed


def gguf_file(arguments: argparse.Namespace, kind: str) -> Path:
    """The model in F16, or as `llama-quantize` makes that kind. It is made once."""
    from llama_gguf import convert

    path: Path = arguments.files / f"{Path(arguments.model).name}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if kind == "F16":
            convert(arguments.model, partial)
        else:
            output(["llama-quantize", str(gguf_file(arguments, "F16")), str(partial), kind], with_log=True)
        partial.rename(path)
    return path


def perplexity(arguments: argparse.Namespace) -> bool:
    passed = True
    for kind in arguments.kinds or ["F16", "Q8_0", "Q4_0", "Q4_K_M"]:
        path = gguf_file(arguments, kind)
        flags = ["-m", str(path), "-f", str(BOOK), "-c", "128", "--chunks", "4", "-b", "128", "-dev", "none"]
        log = output(["llama-perplexity", *flags], with_log=True)
        theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])
        found = ours(arguments, "perplexity", str(BOOK), f"--model={path}")["perplexity"]
        print(f"{kind}: {found:.3f}, and {theirs:.3f} on llama.cpp: {found / theirs - 1:+.2%}")
        passed &= abs(found / theirs - 1) <= 0.01
    return passed


def speed(arguments: argparse.Namespace) -> bool:
    print(f"{'weights':8}{'side':28}{'prompt':>9}{'decoding':>10}{'launches a layer':>18}{'MiB':>7}  (tokens a second)")
    for kind in arguments.kinds or ["F16", "Q4_K_M"]:
        path = gguf_file(arguments, kind)
        for side, placement in [("llama.cpp, device", ["-ngl", "99"]), ("llama.cpp, CPU backend", ["-dev", "none"])]:
            flags = [
                "-m",
                str(path),
                "-p",
                "128",
                "-n",
                str(arguments.tokens),
                "-r",
                str(arguments.rounds),
                "-o",
                "json",
            ]
            rows = json.loads(
                output(["llama-bench", *flags, *placement], SOFTWARE_VULKAN if arguments.software else {})
            )
            prompt, decoding = (row["avg_ts"] for row in rows)
            print(
                f"{kind:8}{side:28}{prompt:9.1f}{decoding:10.2f}  {rows[0]['gpu_info'] if '99' in placement else ''}",
                flush=True,
            )
        sides = [(form, "auto") for form in arguments.forms] + [("plain", "off")] * (
            arguments.stock and kind == "F16"
        )
        for form, mode in sides:
            flags = [
                f"--model={path}",
                f"--form={form}",
                f"--tokens={arguments.tokens}",
                f"--rounds={arguments.rounds}",
            ]
            prompt = 128 if mode == "auto" else 0
            it = ours(arguments, "speed", *flags, f"--prompt-tokens={prompt}", "--context=256", mode=mode)
            side, mib = form if mode == "auto" else "plain, stock Burn", (it["device_bytes"] or 0) / 2**20
            rate = f"{it['prompt']:9.1f}" if prompt else " " * 9
            print(f"{kind:8}{side:28}{rate}{it['decoding']:10.2f}{it['launches_a_layer']:18.1f}{mib:7.0f}", flush=True)
    return True


def main() -> int:
    comparisons = {it.__name__: it for it in [values, perplexity, speed]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--files", type=Path, default=Path.home() / ".cache/burn-tile/gguf", help="where GGUF files go")
    parser.add_argument("--program", default=str(HERE / "llama.sh"), help="what runs the example")
    parser.add_argument("--kinds", nargs="+", help="F16, or types that `llama-quantize` takes")
    parser.add_argument("--dtype", default="float64", choices=["float64", "float32"], help="that of `transformers`")
    parser.add_argument("--forms", nargs="+", default=["graph", "fused", "plain"])
    parser.add_argument("--tokens", type=int, default=128, help="tokens to decode, as llama-bench does by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--software", action="store_true", help="the device is a CPU's Vulkan driver")
    parser.add_argument("--stock", action="store_true", help="also decode on stock Burn, which first tunes for long")
    arguments = parser.parse_args()
    return 0 if comparisons[arguments.comparison](arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
