"""Writes a model as a GGUF file, for `compare_llama.py` and for the tests' stored models."""

import json
from pathlib import Path
from typing import Any

import gguf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file


def convert(model: str, target: Path) -> None:
    """In F16, for a model with SmolLM's tokenizer."""
    folder = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    )
    config, tokenizer, texts = (
        json.loads((folder / f"{it}.json").read_text()) for it in ["config", "tokenizer", "tokenizer_config"]
    )
    steps = [it["type"] for it in (tokenizer["pre_tokenizer"] or {}).get("pretokenizers", [])]
    if steps != ["Digits", "ByteLevel"] or config.get("rope_scaling"):
        raise SystemExit(
            f"{model} is unlike SmolLM: convert it with llama.cpp's own script, to {target.with_suffix('.gguf')}"
        )
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)

    ids = tokenizer["model"]["vocab"]
    tokens, special = sorted(ids, key=ids.get), {it["content"] for it in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if it in special else gguf.TokenType.NORMAL for it in tokens])
    writer.add_token_merges([it if isinstance(it, str) else " ".join(it) for it in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(texts.get("chat_template"))

    write_tensors(writer, folder, gguf.GGMLQuantizationType.F16)


def write_tensors(writer: Any, folder: Path, stored: Any) -> None:
    """Adds the sizes and the weights, with the matrices in `stored`, and closes the file."""
    config = json.loads((folder / "config.json").read_text())
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    if writer.arch == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == writer.arch)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if ("q_proj" in name or "k_proj" in name) and not writer.arch.startswith("qwen"):
            # Such a GGUF file pairs neighbouring features of a head, and `transformers` pairs its halves.
            tensor = tensor.reshape(-1, 2, head // 2, *tensor.shape[1:]).transpose(1, 2).reshape(tensor.shape)
        parts = {names.get_name(name, try_suffixes=[".weight", ".bias"]): tensor}
        if "input_linear" in name:
            layer = name.split(".")[2]
            parts = dict(zip([f"blk.{layer}.ffn_{it}_exps.weight" for it in ["gate", "up"]], tensor.chunk(2, dim=1)))
        for part, values in parts.items():
            kind = stored if values.dim() > 1 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(part, gguf.quantize(values.float().contiguous().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
