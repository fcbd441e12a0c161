"""Reads a checkpoint's config.json."""

import json
from pathlib import Path
from typing import Any

from tercet_common.errors import StartupError
from tercet_common.model_files import read_json

_SIZES = {
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
}


def read_config(folder: Path) -> dict[str, Any]:
    """Quantization settings that ModelOpt has put in a file of their own count as part of the config."""
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
    if not isinstance(config, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    if not config.get("quantization_config") and (settings := read_json(folder / "hf_quant_config.json")):
        config["quantization_config"] = settings
    return config


def read_text_config(folder: Path) -> dict[str, Any]:
    """Read the language model's settings, which a multimodal checkpoint nests under `text_config`."""
    config = read_config(folder)
    if not isinstance(nested := config.get("text_config"), dict):
        return config
    # Some, such as Gemma 3's and LLaVA's, leave out whatever has transformers' default value.
    defaults = {} if nested.keys() >= _SIZES else _default_settings(nested.get("model_type"))
    return config | defaults | nested


def _default_settings(model_type: object) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING  # Slow to import.

    is_known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    return CONFIG_MAPPING[model_type]().to_dict() if is_known else {}


def read_size(config: dict[str, Any], name: str, folder: Path) -> int:
    size = config.get(name)
    if type(size) is not int or size < 1:
        raise StartupError(f"{folder / 'config.json'} needs a positive `{name}`.")
    return size
