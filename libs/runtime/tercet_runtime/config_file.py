"""Reads a checkpoint's config.json."""

import json
from pathlib import Path
from typing import Any

from tercet_common.errors import StartupError
from tercet_common.model_files import read_json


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


def read_size(config: dict[str, Any], name: str, folder: Path) -> int:
    size = config.get(name)
    if type(size) is not int or size < 1:
        raise StartupError(f"{folder / 'config.json'} needs a positive `{name}`.")
    return size
