"""Adapters in PEFT's format, for the fake worker's layers."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.fake_adapters import NUM_INPUTS, NUM_OUTPUTS, TARGETS

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def matrices(number=1, rank=2, target=TARGETS[0], inputs=NUM_INPUTS, dtype=np.float32):
    return {
        f"base_model.model.{target}.lora_A.weight": np.full((rank, inputs), number, dtype),
        f"base_model.model.{target}.lora_B.weight": np.ones((NUM_OUTPUTS, rank), dtype),
    }


def write_adapter(folder, number=1, *, tensors=None, **config):
    """With it, the fake worker counts up by `number` + 1."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4} | config
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
    save_file(matrices(number) if tensors is None else tensors, folder / WEIGHTS, {"format": "pt"})
    return folder
