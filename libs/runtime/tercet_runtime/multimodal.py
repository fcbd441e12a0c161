"""Decides which of a multimodal checkpoint's towers are built, and tells their tensors from the others.

A tower encodes images or sound. Without its towers, a checkpoint is served as a text model.
"""

import re
from pathlib import Path
from typing import Any

from tercet_runtime.config_file import read_config

# The architectures whose vision tower Tercet can run. It runs no audio tower.
VISION_ARCHITECTURES: tuple[str, ...] = (
    "Gemma3ForConditionalGeneration",
    "Gemma4ForConditionalGeneration",
    "Idefics3ForConditionalGeneration",
    "LlavaForConditionalGeneration",
    "Mistral3ForConditionalGeneration",
    "Qwen2_5_VLForConditionalGeneration",
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

_TOWER_CONFIG = re.compile(r"(vision|visual|audio|encoder|thinker)_config")
# By the outermost module in a tensor's name. Should one match a tensor of the language model, the load fails.
_OUTERMOST = r"(?:model\.|thinker\.)*(?:{})(?:\.|$)"
_AUDIO_TENSOR = re.compile(
    _OUTERMOST.format(r"\w*(audio|acoustic|semantic)\w*|apm|talker|token2wav|code2wav")
)
_VISION_TENSOR = re.compile(
    _OUTERMOST.format(
        r"\w*(vision|visual|image|projector|connector)\w*|vit\w*|vpm|vqmodel|resampler|merger|mlp1"
        "|patch_merge_mlp"
    )
)


def has_towers(config: dict[str, Any]) -> bool:
    return any(value and _TOWER_CONFIG.fullmatch(key) for key, value in config.items())


def vision_obstacle(folder: Path, architecture: str) -> str | None:
    """Say why a checkpoint's vision tower cannot be built, if it cannot."""
    if architecture not in VISION_ARCHITECTURES or not read_config(folder).get("vision_config"):
        return "Tercet cannot run its towers"
    if not any((folder / name).is_file() for name in _PROCESSOR_FILES):
        return f"it has no {_PROCESSOR_FILES[0]}"
    return None


def is_unused_tensor(name: str, *, with_vision: bool) -> bool:
    """Whether a tensor of a checkpoint with towers belongs to one that is not built."""
    return bool(_AUDIO_TENSOR.match(name) or (not with_vision and _VISION_TENSOR.match(name)))


def auto_model_class(folder: Path) -> Any:
    """Return the auto class with which transformers builds the checkpoint's model, LM head and all."""
    from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM  # They import torch.

    return AutoModelForMultimodalLM if has_towers(read_config(folder)) else AutoModelForCausalLM
