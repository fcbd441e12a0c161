"""Loads a checkpoint as a `Model` or a `DraftHead`. Importing this does not yet import vLLM."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tercet_common.errors import StartupError
from tercet_common.pooling.config import PoolingConfig
from tercet_kernels.quantizing import Scheme
from tercet_platform import Platform
from tercet_runtime.checkpoint import as_pooling, read_checkpoint
from tercet_runtime.draft_head_checkpoint import DraftHeadCheckpoint, read_target_token_ids
from tercet_runtime.model import DraftHead, Model
from tercet_runtime.vllm_bridge import plugin
from tercet_runtime.weight_load_plan import WeightLoadPlan
from tercet_runtime.weight_sharding import Quantize

LOAD_FORMATS = ("auto", "safetensors", "dummy")

# Called after a load, if the same weights can be loaded again without vLLM.
type OnLoadPlan[M] = Callable[[M, WeightLoadPlan], None]


def load_model(
    folder: Path,
    platform: Platform,
    *,
    max_model_len: int | None = None,
    load_format: str = "auto",
    max_num_batched_tokens: int | None = None,
    seed: int = 0,
    hidden_layer_ids: tuple[int, ...] = (),
    language_model_only: bool = False,
    pooling: PoolingConfig | None = None,
    matrix_dtype: str | None = None,
    on_load_plan: OnLoadPlan[Model] | None = None,
    quantize: Quantize = Scheme.quantize,
) -> Model:
    """Load the checkpoint in `folder`, and place its weights on the platform's devices.

    A `max_model_len` of None means the model's own. `seed` decides the weights of the "dummy" format.
    """
    if load_format not in LOAD_FORMATS:
        raise StartupError(
            f"--load-format {load_format!r} is not supported. Use one of: {', '.join(LOAD_FORMATS)}."
        )
    with_weights = load_format != "dummy"
    checkpoint = read_checkpoint(
        folder, with_weights=with_weights, language_model_only=language_model_only, matrix_dtype=matrix_dtype
    )
    checkpoint = as_pooling(checkpoint, pooling, platform.setup.requested_dtype)
    plugin.activate()
    from tercet_runtime.vllm_bridge import conversion, model_builder, shard_loading

    sizes = max_model_len, max_num_batched_tokens, hidden_layer_ids
    build = functools.partial(model_builder.build_model, checkpoint, platform, *sizes)
    one_by_one = bool(pooling and pooling.max_positions)  # BERT's class reads all that it is given at once.
    shard, source = shard_loading.prepare(build, checkpoint, platform, seed=seed, one_by_one=one_by_one)
    model = conversion.to_jax(shard, hidden_layer_ids)
    source.plan.placement = shard_loading.staged(shard, model, platform)
    placed = source.load(checkpoint, platform, quantize)
    model = dataclasses.replace(model, **placed._asdict(), weights_fingerprint=checkpoint.fingerprint())
    if on_load_plan and source.is_reusable:
        on_load_plan(model, source.plan)
    return model


def abstract_model(
    folder: Path,
    platform: Platform,
    *,
    max_model_len: int | None = None,
    max_num_batched_tokens: int | None = None,
    hidden_layer_ids: tuple[int, ...] = (),
    language_model_only: bool = False,
    pooling: PoolingConfig | None = None,
    matrix_dtype: str | None = None,
    with_weights: bool = False,
) -> Model:
    """Build the model of `folder`'s config.json, with a ShapeDtypeStruct for each weight.

    Its functions can be lowered for compile-only devices. `with_weights` takes dtypes from the tensors'
    headers.
    """
    checkpoint = read_checkpoint(
        folder, with_weights=with_weights, language_model_only=language_model_only, matrix_dtype=matrix_dtype
    )
    checkpoint = as_pooling(checkpoint, pooling, platform.setup.requested_dtype)
    plugin.activate()
    from tercet_runtime.vllm_bridge import conversion, model_builder, shard_loading

    sizes = max_model_len, max_num_batched_tokens, hidden_layer_ids, platform.meshes.parallelism.shards
    built = model_builder.build_model(checkpoint, platform, *sizes)
    shard = conversion.convert(built, checkpoint, platform)
    model = conversion.to_jax(shard, hidden_layer_ids)
    placed = shard_loading.staged(shard, model, platform).describe(shard.arrays.items(), platform)
    return dataclasses.replace(model, **placed._asdict())


def load_draft_head(
    stored: DraftHeadCheckpoint,
    platform: Platform,
    *,
    max_model_len: int | None = None,
    on_load_plan: OnLoadPlan[DraftHead] | None = None,
) -> DraftHead:
    """Load a draft head. Its context length is its own, or `max_model_len` if that is shorter."""
    plugin.activate()
    from tercet_runtime.vllm_bridge import draft_head, shard_loading

    build = functools.partial(draft_head.build_head, stored, platform, max_model_len)
    # EAGLE3's class reads all that it is given before it loads any, which would hide a bad tensor's name.
    shard, source = shard_loading.prepare(build, stored.checkpoint, platform, one_by_one=True)
    token_ids = read_target_token_ids(stored, shard.built.module.config.draft_vocab_size)
    weights = source.load(stored.checkpoint, platform, Scheme.quantize).weights
    loaded = draft_head.head_to_jax(shard, stored.target, weights, platform.meshes.place(token_ids), platform)
    loaded = dataclasses.replace(loaded, weights_fingerprint=stored.fingerprint())
    if on_load_plan and source.is_reusable:
        on_load_plan(loaded, source.plan)
    return loaded


def abstract_draft_head(
    stored: DraftHeadCheckpoint, platform: Platform, *, max_model_len: int | None = None
) -> DraftHead:
    """Build a draft head with a ShapeDtypeStruct for each weight. It needs no tensors."""
    plugin.activate()
    from tercet_runtime.vllm_bridge import conversion, draft_head

    built = draft_head.build_head(stored, platform, max_model_len, platform.meshes.parallelism.shards)
    shard = conversion.convert(built, stored.checkpoint, platform)
    weights = shard.placement.describe(shard.arrays.items(), platform).weights
    token_ids = platform.meshes.describe(np.empty(built.module.config.draft_vocab_size, np.int32))
    return draft_head.head_to_jax(shard, stored.target, weights, token_ids, platform)
