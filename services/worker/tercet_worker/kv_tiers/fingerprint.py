"""WorkerInfo's `block_fingerprint`: all that decides a block's bits, and that its hash does not cover.

What the promise makes no difference is left out, such as the role, the pools, the sizes of steps and drafts.
"""

import hashlib
import json
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from tercet_common.model_files import read_json
from tercet_platform import Platform
from tercet_runtime.compilation_cache.cache_key import results_key
from tercet_runtime.config_file import read_config
from tercet_runtime.model import Model
from tercet_worker.device import Device

# Any other option of a load counts. Even the context's length does, since some rotary scalings follow it.
_NEUTRAL_OPTIONS = ("max_num_batched_tokens", "hidden_layer_ids")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def fingerprint_build(folder: Path, model: Model, platform: Platform, options: Mapping[str, Any]) -> str:
    """Cover the code, the devices and how the model was loaded. The config has any overrides."""
    counted = {key: value for key, value in options.items() if key not in _NEUTRAL_OPTIONS}
    counted["max_model_len"] = model.max_model_len
    images = None
    if model.tower and model.tower.processor:
        files = [read_json(folder / name) for name in _PROCESSOR_FILES]
        images = model.tower.processor.options, files, metadata.version("pillow")
    files_read = json.dumps([read_config(folder), images], sort_keys=True)
    return _digest(results_key(platform), files_read, sorted(counted.items()))


def fingerprint_blocks(build_fingerprint: str, device: Device) -> str:
    capacity, layout = device.capacity, device.layout
    lora = capacity.lora and (capacity.lora.dtype, capacity.lora.max_lora_rank)
    placement = layout.placements[0]
    blocks = capacity.block_size, capacity.groups, layout.layers, placement.num_shards, placement.layer_stages
    return _digest(build_fingerprint, blocks, lora)


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
