"""Checkpoints that have a published model's shapes and random weights, for timing it beside other servers."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

# The sizes in each model's config.json. Qwen3.5's are those of its language model.
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        "max_position_embeddings": 262144,
    },
    "LFM2-350M": {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "block_dim": 1024,
        "conv_dim": 1024,
        "block_ff_dim": 6656,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "num_hidden_layers": 16,
        "layer_types": ["full_attention" if each in (2, 5, 8, 10, 12, 14) else "conv" for each in range(16)],
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "conv_L_cache": 3,
        "norm_eps": 1e-5,
        "rope_theta": 1_000_000.0,
        "max_position_embeddings": 128000,
    },
}
_COMMON = {"dtype": "bfloat16", "tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2}
_NUM_DRAWS = 4_000_037  # Matrices repeat them, which saves time. It is prime, so that no two rows are alike.
_DEVIATION = 0.02


def write_checkpoint(sizes: Mapping[str, Any], tokenizer_folder: Path, folder: Path) -> int:
    """Write a checkpoint in bfloat16, with another model's tokenizer. Return its number of weights."""
    config = {**_COMMON, **sizes}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_tokenizer(tokenizer_folder, folder, config["vocab_size"])
    rng = np.random.default_rng(0)
    draws = rng.normal(0, _DEVIATION, _NUM_DRAWS).astype(ml_dtypes.bfloat16)

    def random_tensor(shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
        if len(shape) == 1:  # A norm's weight, or a gate's parameter.
            return rng.uniform(0.5, 1, shape).astype(draws.dtype)
        return np.resize(np.roll(draws, rng.integers(_NUM_DRAWS)), shape)

    shapes = _tensor_shapes(folder)
    tensors = {name: random_tensor(shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return sum(map(math.prod, shapes.values()))


def _tensor_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    import torch  # The other commands start without these.
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    return {name: tuple(weight.shape) for name, weight in model.named_parameters()}


def _write_tokenizer(source: Path, folder: Path, vocab_size: int) -> None:
    """Pad the vocabulary with tokens that no text gives, so that every sampled id can be decoded."""
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"unused{index}": index for index in range(len(vocabulary), vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
