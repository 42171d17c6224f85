"""Writes tests/stored/decoders: tiny random models, with what transformers, peft and llama.cpp's gguf make of them.

It needs torch, transformers, peft and gguf, and llama.cpp's programs on the PATH.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import peft
import torch
import transformers as hf

sys.path.insert(0, str(Path(__file__).parents[1]))
from llama_gguf import write_tensors  # noqa: E402

STORED = Path(__file__).resolve().parents[2] / "tests/stored/decoders"
TEXT = [1, 5, 9, 30, 2, 17, 4, 4, 23, 11]
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 64, "bos_token_id": 0, "eos_token_id": 1}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.3, "logits_scaling": 2.0}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 3},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "granitemoe": GRANITE | {"num_local_experts": 3, "num_experts_per_tok": 2, "rms_norm_eps": 0.05},
}
# Each letter is a token, after the two that start and end a turn.
CHATS = [("abc", "defgh"), ("zy", "xwvutsrq"), ("mnopq", "ab"), ("k", "lmn")]


def model_of(kind: str, **settings: Any) -> Any:
    """Every weight is random and exact in bf16. A new model's zero biases and unit scales would hide mistakes."""
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **SIZES | settings))
    for name, tensor in model.named_parameters():
        spread = 0.5 if tensor.dim() == 1 or "embed" in name else 1.5 * tensor.shape[-1] ** -0.5
        tensor.data = (torch.empty_like(tensor).uniform_(-spread, spread) + ("norm" in name)).bfloat16().float()
    return model.eval()


def logits(model: Any) -> list[float]:
    return [round(it, 5) for it in model(torch.tensor([TEXT])).logits.flatten().tolist()]


def greedy(model: Any) -> list[int]:
    text = list(TEXT)
    for _ in range(6):
        text.append(int(model(torch.tensor([text])).logits[0, -1].argmax()))
    return text[len(TEXT) :]


def losses(model: Any) -> list[float]:
    """Of steps on two chats each, in their order."""
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=0.01, weight_decay=0)
    found = []
    for step in range(6):
        terms = []
        for chat in CHATS[step % 2 * 2 :][:2]:
            prompt, answer = ([ord(it) - ord("a") + 2 for it in text] for text in chat)
            tokens = torch.tensor([0, *prompt, 1, 0, *answer, 1])
            each = torch.nn.functional.cross_entropy(model(tokens[None, :-1]).logits[0], tokens[1:], reduction="none")
            terms.append(each[-len(answer) - 1 :])
        loss = torch.cat(terms).mean()
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        found.append(round(loss.item(), 5))
    return found


def store_model(kind: str) -> None:
    folder, model = STORED / kind, model_of(kind, **MODELS[kind])
    model.bfloat16().save_pretrained(folder)
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected: dict[str, Any] = {"logits": logits(model), "greedy": greedy(model)}
    if kind in ("llama", "qwen3", "granitemoe"):
        write_gguf(kind, folder, folder / "model.gguf", gguf.GGMLQuantizationType.BF16)

    targets = ["q_proj", "k_proj", "o_proj"] if kind == "granitemoe" else "all-linear"
    settings = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(model, settings)
    adapted.peft_config["default"].base_model_name_or_path = "model"
    adapted.save_pretrained(folder / "adapter")
    expected |= {"adapted": logits(adapted), "losses": losses(adapted)}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    for unread in ["adapter/README.md", "generation_config.json"]:
        (folder / unread).unlink()


def write_gguf(kind: str, folder: Path, target: Path, stored: Any) -> None:
    writer = gguf.GGUFWriter(target, kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(["<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz", "ab", "0", "1", "2"])
    writer.add_token_types([3, 3] + [1] * 30)
    writer.add_token_merges(["a b"])
    write_tensors(writer, folder, stored)


def store_quants() -> None:
    """One model has a tensor in each format, from llama.cpp's own quantizer, and lies in three files."""
    kinds = {"attn_q": "q4_k", "attn_k": "q4_k", "attn_v": "q6_k", "attn_output": "q5_1", "ffn_gate": "q5_k"}
    kinds |= {"ffn_up": "q5_0", "ffn_down": "q4_1"}
    model = model_of("qwen2", hidden_size=256, num_hidden_layers=1, num_key_value_heads=1, tie_word_embeddings=True)
    folder = STORED / "quants"
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        floats, mixed = Path(scratch, "floats.gguf"), Path(scratch, "mixed.gguf")
        model.save_pretrained(scratch)
        write_gguf("qwen2", Path(scratch), floats, gguf.GGMLQuantizationType.F16)
        flags = [flag for name, kind in kinds.items() for flag in ["--tensor-type", f"{name}={kind}"]]
        subprocess.run(["llama-quantize", *flags, floats, mixed, "Q4_K_M"], check=True)
        subprocess.run(["llama-gguf-split", "--split-max-tensors", "5", mixed, folder / "model"], check=True)
        values = {it.name: gguf.dequantize(it.data, it.tensor_type).copy() for it in gguf.GGUFReader(mixed).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 1)
    for name, tensor in model.named_parameters():
        tensor.data = torch.from_numpy(values[names.get_name(name, try_suffixes=[".weight", ".bias"])])
    (folder / "expected.json").write_text(json.dumps({"logits": logits(model), "greedy": greedy(model)}) + "\n")


def store_blocks() -> None:
    """Two blocks of each format, whose bytes are random."""
    random, blocks = np.random.default_rng(0), {}
    for name in ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]:
        kind, values = gguf.GGMLQuantizationType[name], np.array([np.nan])
        while not np.isfinite(values).all():
            data = random.integers(0, 256, 2 * gguf.GGML_QUANT_SIZES[kind][1], dtype=np.uint8)
            values = gguf.dequantize(data, kind)
        blocks[name] = [data.tolist(), [float(f"{it:.8g}") for it in values]]
    (STORED / "blocks.json").write_text(json.dumps(blocks) + "\n")


if __name__ == "__main__":
    for architecture in MODELS:
        store_model(architecture)
    store_quants()
    store_blocks()
