"""Builds, fills and converts vLLM's EAGLE3 head, with no target in the process."""

import functools
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from vllm.config import VllmConfig

from tercet_kernels.layout import TokenLayout
from tercet_runtime.adapter import construction, conversion, weights
from tercet_runtime.adapter.checkpoint import Checkpoint, find_embedding, tensor_files
from tercet_runtime.adapter.construction import BuiltModel
from tercet_runtime.adapter.errors import UnsupportedFeatureError
from tercet_runtime.adapter.tracing import ModuleWeights, TracedModule
from tercet_runtime.eagle3 import TargetShape
from tercet_runtime.model import DraftHead, KVCache
from tercet_runtime.platforms import Platform
from tercet_serving.errors import StartupError

_OFFSETS = "d2t"


def build_head(
    checkpoint: Checkpoint, target: TargetShape, platform: Platform, max_model_len: int | None
) -> BuiltModel:
    def configure() -> VllmConfig:
        # Published heads name several classes, and some keep the target's word on tying.
        overrides = {
            "architectures": [checkpoint.architecture],
            "num_aux_hidden_states": len(target.hidden_layer_ids),
            "tie_word_embeddings": False,
        }
        model_config = construction.read_model_config(checkpoint, platform.dtype, overrides)
        model_config.max_model_len = min(model_config.max_model_len, max_model_len or 2**31)
        config = construction.vllm_config(model_config, platform.default_max_num_batched_tokens)
        # The class reads no more of vLLM's settings for speculation, which would need a target's too.
        config.speculative_config = SimpleNamespace(
            draft_model_config=model_config, enable_adaptive_verification=False
        )
        return config

    built = construction.build(checkpoint, platform, configure)
    if not built.module.model.use_aux_hidden_state:
        raise UnsupportedFeatureError(built.architecture, "only the target's final hidden state")
    # vLLM would scatter the logits over the target's vocabulary. Ours stay in the head's.
    built.module.draft_id_to_target_id = None
    built.module.draft_logits = functools.partial(built.module.logits_processor, built.module.lm_head)
    return built


def fill_head(built: BuiltModel, head_folder: Path, target_folder: Path) -> None:
    """A head with no embedding is given the target's, the only tensor that is read from there."""
    files = tensor_files(head_folder)
    sources = {name: (path, name) for name, path in files.items() if name != _OFFSETS}
    if find_embedding(head_folder) is None:
        if (shared := find_embedding(target_folder)) is None:
            raise StartupError(f"The head has no token embedding, and none was found in {target_folder}.")
        sources["embed_tokens.weight"] = shared
    # One by one: the class reads all that it is given before it loads any, which would hide a bad one's name.
    batches = ([(name, _read_tensor(*source))] for name, source in sources.items())
    weights.fill_from_tensors(built.module, built.config, batches)


def read_target_token_ids(head_folder: Path, draft_vocab_size: int, vocab_size: int) -> NDArray[np.int32]:
    """Draft id i stands for the target's token i + d2t[i]."""
    if path := tensor_files(head_folder).get(_OFFSETS):
        offsets = _read_tensor(path, _OFFSETS)
    elif draft_vocab_size == vocab_size:
        offsets = torch.zeros(vocab_size, dtype=torch.int64)
    else:
        raise StartupError(f"The head is missing tensor {_OFFSETS!r}, which its smaller vocabulary needs.")
    if offsets.shape != (draft_vocab_size,) or offsets.is_floating_point():
        raise StartupError(
            f"Tensor {_OFFSETS!r} is {offsets.dtype} {list(offsets.shape)}, "
            f"but by config.json it must hold {draft_vocab_size} integers."
        )
    token_ids = np.arange(draft_vocab_size) + offsets.long().numpy()
    if (outside := np.flatnonzero((token_ids < 0) | (token_ids >= vocab_size))).size:
        raise StartupError(
            f"Tensor {_OFFSETS!r} maps draft id {outside[0]} to token {token_ids[outside[0]]}, "
            f"outside the target's vocabulary of {vocab_size}."
        )
    return token_ids.astype(np.int32)


def draft_vocab_size(built: BuiltModel) -> int:
    return built.module.config.draft_vocab_size


def head_to_jax(
    built: BuiltModel,
    target: TargetShape,
    target_token_ids: NDArray[np.int32],
    platform: Platform,
    place: conversion.Place,
) -> DraftHead:
    traced, head_weights, attention_layers = conversion.convert(built, platform, place)
    return DraftHead(
        target=target,
        draft_vocab_size=len(target_token_ids),
        max_model_len=built.config.model_config.max_model_len,
        attention_layers=attention_layers,
        weights=head_weights,
        target_token_ids=place(target_token_ids),
        combine=functools.partial(_combine, traced, platform.dtype),
        forward=functools.partial(_forward, traced),
        logits=functools.partial(_logits, traced),
    )


def _read_tensor(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, framework="pt") as file:
        return file.get_tensor(name)


def _combine(
    traced: TracedModule, dtype: np.dtype[Any], weights: ModuleWeights, states: jax.Array, num_rows: jax.Array
) -> jax.Array:
    return traced.map_rows("combine_hidden_states", weights, states.astype(dtype), num_rows)


def _forward(
    traced: TracedModule,
    weights: ModuleWeights,
    cache: KVCache,
    token_ids: jax.Array,
    states: jax.Array,
    layout: TokenLayout,
) -> tuple[tuple[jax.Array, jax.Array], KVCache]:
    return traced.forward(weights, cache, layout, token_ids, layout.positions, states)


def _logits(
    traced: TracedModule, weights: ModuleWeights, hidden: jax.Array, num_rows: jax.Array
) -> jax.Array:
    return traced.map_rows("draft_logits", weights, hidden, num_rows).astype(jnp.float32)
