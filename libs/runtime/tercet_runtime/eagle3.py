"""Checks an EAGLE3 head's config against its target's, without importing JAX."""

from pathlib import Path
from typing import Any

from tercet_common.errors import StartupError
from tercet_runtime.config_file import read_config, read_size, read_text_config
from tercet_runtime.target_shape import TargetShape

# The format that the trainer writes. Users keep their heads, so every release must load all earlier formats.
HEAD_FORMAT = 1
HEAD_FORMAT_KEY = "tercet_head_format"

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def fit_head(target_folder: Path, head_folder: Path) -> TargetShape:
    """Return the target's shape, or refuse a head that was made for another model."""
    head, target = _layer_config(head_folder), read_text_config(target_folder)
    layer_ids = hidden_layer_ids(target_folder, head_folder)
    wanted = TargetShape(
        vocab_size=read_size(head, "vocab_size", head_folder),
        hidden_size=read_size(
            head, "target_hidden_size" if head.get("target_hidden_size") else "hidden_size", head_folder
        ),
        hidden_layer_ids=layer_ids,
    )
    found = TargetShape(
        vocab_size=read_size(target, "vocab_size", target_folder),
        hidden_size=read_size(target, "hidden_size", target_folder),
        hidden_layer_ids=layer_ids,
    )
    if difference := wanted.difference_from(found):
        raise StartupError(difference)
    return found


def hidden_layer_ids(target_folder: Path, head_folder: Path | None) -> tuple[int, ...]:
    """Return the target's layers whose inputs the head takes: its own choice, or EAGLE3's default."""
    target = read_text_config(target_folder)
    listed = len(target.get("layers_block_type") or ())  # transformers saves no count for Nemotron-H.
    num_layers = read_size({"num_hidden_layers": listed} | target, "num_hidden_layers", target_folder)
    stated = _stated_layer_ids(read_config(head_folder)) if head_folder else None
    layer_ids = stated or [2, num_layers // 2, num_layers - 3]
    if not isinstance(layer_ids, list) or not all(type(i) is int and 0 <= i <= num_layers for i in layer_ids):
        raise StartupError(
            f"The EAGLE3 head takes hidden states from layers {layer_ids}, "
            f"but the target has {num_layers} layers."
        )
    # Heads are trained on the states in the order in which the target computes them.
    return tuple(sorted(layer_ids))


def _layer_config(head_folder: Path) -> dict[str, Any]:
    """Read the head's config, and flatten it if it is in the `speculators` layout."""
    config = read_config(head_folder)
    if (head_format := config.get(HEAD_FORMAT_KEY, 1)) not in range(1, HEAD_FORMAT + 1):
        raise StartupError(
            f"The head in {head_folder} has format {head_format!r}, and the newest that this release "
            f"loads is {HEAD_FORMAT}."
        )
    if isinstance(nested := config.get("transformer_layer_config"), dict):
        config |= {"model_type": "llama"} | nested
    kind, layer_kind = config.get("speculators_model_type", "eagle3"), config.get("model_type")
    if kind != "eagle3":
        raise StartupError(f"{head_folder} holds a drafter of type {kind!r}, not an EAGLE3 head.")
    if layer_kind != "llama":
        raise StartupError(f"The head in {head_folder} has {layer_kind!r} layers. Tercet runs only 'llama'.")
    return config


def _stated_layer_ids(config: dict[str, Any]) -> object:
    match config.get("eagle_config"):
        case dict(nested) if nested.get(_LAYER_IDS):
            return nested[_LAYER_IDS]
        case _:
            return config.get(_LAYER_IDS)
