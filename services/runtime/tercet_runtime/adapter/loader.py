"""Loads a checkpoint as a `Model` or a `DraftHead`."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tercet_runtime.adapter import plugin
from tercet_runtime.adapter.checkpoint import read_checkpoint
from tercet_runtime.eagle3 import fit_head
from tercet_runtime.model import DraftHead, Model
from tercet_runtime.platforms import Platform
from tercet_serving.errors import StartupError

LOAD_FORMATS = ("auto", "safetensors", "dummy")

_HEAD_ARCHITECTURE = "Eagle3LlamaForCausalLM"


def load_model(
    folder: Path,
    platform: Platform,
    *,
    max_model_len: int | None = None,
    load_format: str = "auto",
    max_num_batched_tokens: int | None = None,
    seed: int = 0,
    hidden_layer_ids: tuple[int, ...] = (),
) -> Model:
    """The checkpoint in `folder`, with its weights on the platform's device.

    A `max_model_len` of None is the model's own. `seed` decides the weights of the "dummy" format.
    """
    if load_format not in LOAD_FORMATS:
        raise StartupError(
            f"--load-format {load_format!r} is not supported. Use one of: {', '.join(LOAD_FORMATS)}."
        )
    checkpoint = read_checkpoint(folder, with_weights=load_format != "dummy")
    plugin.activate()
    from tercet_runtime.adapter import construction, conversion, weights

    built = construction.build_model(checkpoint, platform, max_model_len, max_num_batched_tokens)
    construction.request_hidden_states(built, hidden_layer_ids)
    weights.check_fit(built.module, platform.free_memory_bytes())
    if load_format == "dummy":
        weights.fill_randomly(built.module, seed)
    else:
        weights.fill_from_checkpoint(built.module, built.config)
    return conversion.to_jax(built, platform, functools.partial(_place, platform), hidden_layer_ids)


def abstract_model(
    folder: Path,
    platform: Platform,
    *,
    max_model_len: int | None = None,
    hidden_layer_ids: tuple[int, ...] = (),
) -> Model:
    """The model of `folder`'s config.json, with a ShapeDtypeStruct for each weight.

    It takes next to no memory, and its functions can be lowered for a compile-only device.
    """
    checkpoint = read_checkpoint(folder, with_weights=False)
    plugin.activate()
    from tercet_runtime.adapter import construction, conversion

    built = construction.build_model(checkpoint, platform, max_model_len, max_num_batched_tokens=None)
    construction.request_hidden_states(built, hidden_layer_ids)
    return conversion.to_jax(built, platform, functools.partial(_describe, platform), hidden_layer_ids)


def load_head(
    folder: Path, target_folder: Path, platform: Platform, *, max_model_len: int | None = None
) -> DraftHead:
    """The EAGLE3 head in `folder`. Its context is its own, or `max_model_len` if that is shorter.

    `target_folder` needs weights only if the head has no token embedding.
    """
    target = fit_head(target_folder, folder)
    checkpoint = read_checkpoint(folder, with_weights=True, architecture=_HEAD_ARCHITECTURE)
    plugin.activate()
    from tercet_runtime.adapter import head, weights

    built = head.build_head(checkpoint, target, platform, max_model_len)
    weights.check_fit(built.module, platform.free_memory_bytes())
    token_ids = head.read_target_token_ids(folder, head.draft_vocab_size(built), target.vocab_size)
    head.fill_head(built, folder, target_folder)
    return head.head_to_jax(built, target, token_ids, platform, functools.partial(_place, platform))


def abstract_head(folder: Path, target_folder: Path, platform: Platform) -> DraftHead:
    """As `abstract_model`, for a head."""
    target = fit_head(target_folder, folder)
    checkpoint = read_checkpoint(folder, with_weights=False, architecture=_HEAD_ARCHITECTURE)
    plugin.activate()
    from tercet_runtime.adapter import head

    built = head.build_head(checkpoint, target, platform, max_model_len=None)
    token_ids = np.empty(head.draft_vocab_size(built), np.int32)
    return head.head_to_jax(built, target, token_ids, platform, functools.partial(_describe, platform))


def _place(platform: Platform, array: np.ndarray[Any, Any]) -> jax.Array:
    return jax.device_put(array, NamedSharding(platform.mesh, PartitionSpec()))


def _describe(platform: Platform, array: np.ndarray[Any, Any]) -> jax.ShapeDtypeStruct:
    sharding = NamedSharding(platform.mesh, PartitionSpec())
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
