"""An EAGLE3 head's tensors: its own, the embedding that it may borrow, and its vocabulary."""

import dataclasses
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tercet_runtime.checkpoint import Checkpoint, read_checkpoint
from tercet_runtime.tensors import StoredTensor, list_tensors, read_tensors
from tercet_serving.errors import StartupError

HEAD_ARCHITECTURE = "Eagle3LlamaForCausalLM"

_OFFSETS = "d2t"
_EMBEDDING_NAMES = ("embed_tokens.weight", "embed_in.weight", "wte.weight")


def read_head_checkpoint(folder: Path, target_folder: Path) -> Checkpoint:
    """A head with no embedding is given the target's, the only tensor that is read from there."""
    checkpoint = read_checkpoint(folder, with_weights=True, architecture=HEAD_ARCHITECTURE)
    tensors = {name: stored for name, stored in checkpoint.tensors.items() if name != _OFFSETS}
    if find_embedding(folder) is None:
        if (shared := find_embedding(target_folder)) is None:
            raise StartupError(f"The head has no token embedding, and none was found in {target_folder}.")
        tensors["embed_tokens.weight"] = shared
    return dataclasses.replace(checkpoint, tensors=tensors)


def find_embedding(folder: Path) -> StoredTensor | None:
    return next(
        (each for each in list_tensors(folder).values() if each.name.endswith(_EMBEDDING_NAMES)), None
    )


def read_target_token_ids(folder: Path, draft_vocab_size: int, vocab_size: int) -> NDArray[np.int32]:
    """Draft id i stands for the target's token i + d2t[i]."""
    if stored := list_tensors(folder).get(_OFFSETS):
        ((_, offsets),) = read_tensors({_OFFSETS: stored})
    elif draft_vocab_size == vocab_size:
        offsets = np.zeros(vocab_size, np.int64)
    else:
        raise StartupError(f"The head is missing tensor {_OFFSETS!r}, which its smaller vocabulary needs.")
    if offsets.shape != (draft_vocab_size,) or not np.issubdtype(offsets.dtype, np.integer):
        raise StartupError(
            f"Tensor {_OFFSETS!r} is {offsets.dtype} {list(offsets.shape)}, "
            f"but by config.json it must hold {draft_vocab_size} integers."
        )
    token_ids = np.arange(draft_vocab_size) + offsets.astype(np.int64)
    if (outside := np.flatnonzero((token_ids < 0) | (token_ids >= vocab_size))).size:
        raise StartupError(
            f"Tensor {_OFFSETS!r} maps draft id {outside[0]} to token {token_ids[outside[0]]}, "
            f"outside the target's vocabulary of {vocab_size}."
        )
    return token_ids.astype(np.int32)
