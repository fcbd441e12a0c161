"""What an EAGLE3 head asks of its target, read from their configurations without importing JAX."""

from pathlib import Path
from typing import Any

from tercet_runtime.config_file import read_config
from tercet_serving.errors import StartupError

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def hidden_layer_ids(target_folder: Path, head_folder: Path | None) -> tuple[int, ...]:
    """The target's layers whose inputs a head takes: the head's own choice, or else EAGLE3's."""
    num_layers = read_config(target_folder).get("num_hidden_layers")
    if not isinstance(num_layers, int):
        raise StartupError(f"EAGLE3 needs `num_hidden_layers` in {target_folder / 'config.json'}.")
    stated = _stated_layer_ids(read_config(head_folder)) if head_folder else None
    layer_ids = stated or [2, num_layers // 2, num_layers - 3]
    if not isinstance(layer_ids, list) or not all(type(i) is int and 0 <= i <= num_layers for i in layer_ids):
        raise StartupError(
            f"The EAGLE3 head takes hidden states from layers {layer_ids}, "
            f"but the target has {num_layers} layers."
        )
    # Heads are trained on the states in the order in which the target computes them.
    return tuple(sorted(layer_ids))


def _stated_layer_ids(config: dict[str, Any]) -> object:
    match config.get("eagle_config"):
        case dict(nested) if nested.get(_LAYER_IDS):
            return nested[_LAYER_IDS]
        case _:
            return config.get(_LAYER_IDS)
