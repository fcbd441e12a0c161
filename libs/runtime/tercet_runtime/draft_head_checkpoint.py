"""Finds a draft head's tensors and vocabulary, for EAGLE3 and MTP."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet_common.errors import StartupError
from tercet_runtime import eagle3, mtp
from tercet_runtime.checkpoint import Checkpoint, list_weights, read_checkpoint
from tercet_runtime.checkpoint_tensors import StoredTensor, Tensors, read_tensors
from tercet_runtime.config_file import read_config, read_text_config
from tercet_runtime.fingerprint import fingerprint_loaded
from tercet_runtime.quantization.formats import read_format
from tercet_runtime.target_shape import TargetShape

EAGLE3_ARCHITECTURE = "Eagle3LlamaForCausalLM"

_OFFSETS = "d2t"
_EMBEDDING_NAMES = ("embed_tokens.weight", "embed_in.weight", "wte.weight")


class DraftHeadCheckpoint(NamedTuple):
    checkpoint: Checkpoint  # With the tensors that vLLM's class is to load, and no others.
    target: TargetShape
    offsets: StoredTensor | None = None  # Draft id i stands for the target's token i + offsets[i].

    def fingerprint(self) -> str:
        """Hash the head as `Checkpoint.fingerprint` does, with its vocabulary's offsets."""
        offsets = {_OFFSETS: self.offsets} if self.offsets else {}
        return fingerprint_loaded(self.checkpoint.folder, {**self.checkpoint.tensors, **offsets})


def read_eagle3_head(folder: Path, target_folder: Path, *, with_weights: bool = True) -> DraftHeadCheckpoint:
    """Describe an EAGLE3 head. If it has no token embedding, it gets the target's."""
    target = eagle3.fit_head(target_folder, folder)
    checkpoint = read_checkpoint(folder, with_weights=with_weights, architecture=EAGLE3_ARCHITECTURE)
    tensors = dict(checkpoint.tensors)
    offsets = tensors.pop(_OFFSETS, None)
    if with_weights and find_embedding(folder) is None:
        if (shared := find_embedding(target_folder)) is None:
            raise StartupError(f"The head has no token embedding, and none was found in {target_folder}.")
        tensors["embed_tokens.weight"] = shared
    return DraftHeadCheckpoint(dataclasses.replace(checkpoint, tensors=tensors), target, offsets)


def read_mtp_head(folder: Path, *, with_weights: bool = True) -> DraftHeadCheckpoint:
    """Describe the first MTP layer in `folder`, with its own embedding and LM head or else the model's."""
    layout = mtp.read_layout(folder)
    checkpoint = read_checkpoint(folder, with_weights=with_weights, architecture=layout.architecture)
    if with_weights:
        checkpoint = dataclasses.replace(checkpoint, tensors=_mtp_tensors(checkpoint, layout))
    return DraftHeadCheckpoint(checkpoint, mtp.target_shape(folder))


def _mtp_tensors(checkpoint: Checkpoint, layout: mtp.MtpLayout) -> Tensors:
    folder, stored = checkpoint.folder, checkpoint.tensors
    # Under a prefix with no layer's number, the first decoder layer has the number 0.
    is_later = re.compile(rf"{re.escape(layout.prefix)}layers\.[1-9]").match
    own = {
        name: stored[name]
        for name in stored
        if name.startswith(layout.prefix) and (layout.has_sublayers or not is_later(name))
    }
    if not own:
        raise StartupError(
            f"{folder} was saved without its MTP layer: no tensor's name begins {layout.prefix!r}."
        )
    embeddings = [f"{layer}weight" for layer in mtp.EMBEDDINGS]
    is_tied = read_text_config(folder).get("tie_word_embeddings")
    lm_heads = embeddings if is_tied else [f"{mtp.LM_HEAD}weight"]
    for name, shared in ((layout.embedding, embeddings), (layout.lm_head, lm_heads)):
        if not (found := own.get(name) or next(filter(None, map(stored.get, shared)), None)):
            raise StartupError(f"The checkpoint is missing tensor {shared[0]!r}, which its MTP layer shares.")
        own[name] = found
    return own


def find_embedding(folder: Path) -> StoredTensor | None:
    tensors = list_weights(folder, read_format(read_config(folder), folder))
    return next((each for each in tensors.values() if each.name.endswith(_EMBEDDING_NAMES)), None)


def read_target_token_ids(head: DraftHeadCheckpoint, draft_vocab_size: int) -> NDArray[np.int32]:
    """Return the target's token id for each of the head's logits."""
    vocab_size = head.target.vocab_size
    if head.offsets:
        ((_, offsets),) = read_tensors({_OFFSETS: head.offsets})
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
