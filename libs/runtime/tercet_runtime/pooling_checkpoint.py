"""The tensors that a pooling model loads, from its checkpoint and from its sentence-transformers modules."""

import re
from pathlib import Path

from tercet_common.errors import StartupError
from tercet_common.model_files import MODULE_WEIGHTS
from tercet_common.pooling.config import PoolingConfig
from tercet_runtime.checkpoint_tensors import StoredTensor, Tensors, list_tensors

HEAD_LAYERS = "sentence_layers"  # The attribute of a model that holds `PoolingConfig.layers`.

# An encoder that was saved with a head has its own tensors under one of these prefixes.
_ENCODER_TENSOR = re.compile(r"(?:(?:bert|roberta|model)\.)?((?:embeddings|encoder|layers|final_norm)\..*)")
# Old checkpoints saved these tables of whole numbers.
_INDEX_TABLE = re.compile(r".*embeddings\.(position_ids|token_type_ids)")


def model_tensors(tensors: Tensors, pooling: PoolingConfig) -> Tensors:
    """Leave out the tensors of any head that is not used, and name the others as vLLM's class does."""
    tensors = {name: stored for name, stored in tensors.items() if not _INDEX_TABLE.fullmatch(name)}
    if pooling.has_classifier or pooling.score_token_ids:
        return tensors
    if pooling.max_positions:
        return {
            match[1]: stored for name, stored in tensors.items() if (match := _ENCODER_TENSOR.fullmatch(name))
        }
    return {name: stored for name, stored in tensors.items() if not name.startswith(("lm_head.", "score."))}


def head_tensors(folder: Path, pooling: PoolingConfig) -> Tensors:
    tensors: dict[str, StoredTensor] = {}
    for index, layer in enumerate(pooling.layers):
        if not (own := list_tensors(folder / layer.folder)):
            raise StartupError(
                f"{folder / layer.folder} has no {MODULE_WEIGHTS}; other formats are not loaded."
            )
        tensors |= {f"{HEAD_LAYERS}.{index}.{name}": stored for name, stored in own.items()}
    return tensors
