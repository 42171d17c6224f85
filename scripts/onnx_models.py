"""The models that compare_onnx.py exports: published ones, and a tiny one of each kind for CI."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as hf
from huggingface_hub import hf_hub_download


@dataclass
class Model:
    # A module to export, or a file that its authors exported.
    source: torch.nn.Module | Path
    inputs: dict[str, torch.Tensor]
    outputs: tuple[str, ...] = ("last_hidden_state",)
    # Whether it goes through PyTorch's default exporter, or through the older one that traces it.
    dynamo: bool = True


def tokens(vocabulary: int, length: int, batch: int = 1, types: bool = False) -> dict[str, torch.Tensor]:
    """The last sequence ends in padding, so that the mask matters."""
    ids = torch.randint(vocabulary, (batch, length))
    mask = torch.ones_like(ids)
    mask[-1, length - length // 8 :] = 0
    return {"input_ids": ids, "attention_mask": mask} | ({"token_type_ids": torch.zeros_like(ids)} if types else {})


def with_added_mask(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """burn-onnx generates code that does not compile for the indexing with which `transformers` 5 would build this mask."""
    hidden = 1.0 - inputs["attention_mask"][:, None, None, :].float()
    return inputs | {"attention_mask": hidden * torch.finfo(torch.float32).min}


def pixels(side: int) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(1, 3, side, side)}


def spectrum(bands: int, frames: int) -> dict[str, torch.Tensor]:
    return {"input_features": torch.rand(1, bands, frames) * 2 - 1}


PUBLISHED: dict[str, Callable[[], Model]] = {
    "minilm": lambda: Model(
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), tokens(30522, 128, types=True)
    ),
    "dinov2": lambda: Model(hf.AutoModel.from_pretrained("facebook/dinov2-small"), pixels(224)),
    "resnet": lambda: Model(
        hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), pixels(224), ("logits",)
    ),
    "whisper": lambda: Model(hf.AutoModel.from_pretrained("openai/whisper-tiny").get_encoder(), spectrum(80, 3000)),
    # The default exporter fails on a view of the result of T5's attention.
    "t5": lambda: Model(
        hf.AutoModelForTextEncoding.from_pretrained("google-t5/t5-small"),
        with_added_mask(tokens(32100, 128)),
        dynamo=False,
    ),
}


def tiny(kind: str, auto: type = hf.AutoModel, **settings: object) -> torch.nn.Module:
    """Every weight is random. A new model's zero biases, unit scales and small matrices would hide mistakes."""
    model = getattr(auto, "from_config")(hf.AutoConfig.for_model(kind, **settings))
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5)
        elif tensor.is_floating_point():
            tensor.uniform_(*((-0.5, 0.5) if name.endswith(("bias", "mean")) else (0.5, 1.5)))
    return model


LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY: dict[str, Callable[[], Model]] = {
    "bert": lambda: Model(
        tiny("bert", hf.AutoModel, **LAYERS, intermediate_size=64, vocab_size=50, max_position_embeddings=16),
        with_added_mask(tokens(50, 16, batch=2, types=True)),
        dynamo=False,
    ),
    "dinov2": lambda: Model(tiny("dinov2", hf.AutoModel, **LAYERS, mlp_ratio=2, image_size=16, patch_size=4), pixels(16)),
    "resnet": lambda: Model(
        tiny("resnet", hf.AutoModelForImageClassification, embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
        pixels(32),
        ("logits",),
    ),
    "whisper": lambda: Model(
        tiny(
            "whisper",
            d_model=32,
            encoder_layers=1,
            encoder_attention_heads=2,
            decoder_attention_heads=2,
            encoder_ffn_dim=64,
            num_mel_bins=8,
            max_source_positions=16,
        ).get_encoder(),
        spectrum(8, 32),
    ),
    "t5": lambda: Model(
        tiny("t5", hf.AutoModelForTextEncoding, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, vocab_size=50),
        with_added_mask(tokens(50, 16, batch=2)),
        dynamo=False,
    ),
    "lstm": lambda: Model(torch.nn.LSTM(16, 32), {"input": torch.randn(4, 2, 16)}, ("output", "hidden", "cell"), False),
    "gru": lambda: Model(torch.nn.GRU(16, 32), {"input": torch.randn(4, 2, 16)}, ("output", "hidden"), False),
}
