"""Loads a checkpoint as a `Model` or a `DraftHead`. Importing this does not yet import vLLM."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tercet_runtime.adapter import plugin
from tercet_runtime.checkpoint import Checkpoint, check_fit, read_checkpoint
from tercet_runtime.eagle3 import fit_head
from tercet_runtime.head_checkpoint import HEAD_ARCHITECTURE, read_head_checkpoint, read_target_token_ids
from tercet_runtime.model import DraftHead, Model
from tercet_runtime.platforms import Platform
from tercet_runtime.recipe import Recipe
from tercet_serving.errors import StartupError

if TYPE_CHECKING:
    from tercet_runtime.adapter.construction import BuiltModel

LOAD_FORMATS = ("auto", "safetensors", "dummy")

# Called once a load has ended, if its weights can be loaded again without vLLM.
type OnRecipe[M] = Callable[[M, Recipe], None]


def load_model(
    folder: Path,
    platform: Platform,
    *,
    max_model_len: int | None = None,
    load_format: str = "auto",
    max_num_batched_tokens: int | None = None,
    seed: int = 0,
    hidden_layer_ids: tuple[int, ...] = (),
    on_recipe: OnRecipe[Model] | None = None,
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
    _check_fit(built, platform)
    convert = functools.partial(conversion.to_jax, built, platform, platform.place, hidden_layer_ids)
    if load_format == "dummy":
        weights.fill_randomly(built.module, seed)
        return convert()
    return _fill_and_convert(built, checkpoint, convert, on_recipe, one_by_one=False)


def abstract_model(
    folder: Path,
    platform: Platform,
    *,
    max_model_len: int | None = None,
    max_num_batched_tokens: int | None = None,
    hidden_layer_ids: tuple[int, ...] = (),
    with_weights: bool = False,
) -> Model:
    """The model of `folder`'s config.json, with a ShapeDtypeStruct for each weight.

    Its functions can be lowered for a compile-only device. `with_weights` reads the tensors' dtypes.
    """
    checkpoint = read_checkpoint(folder, with_weights=with_weights)
    plugin.activate()
    from tercet_runtime.adapter import construction, conversion

    built = construction.build_model(checkpoint, platform, max_model_len, max_num_batched_tokens)
    construction.request_hidden_states(built, hidden_layer_ids)
    return conversion.to_jax(built, platform, functools.partial(_describe, platform), hidden_layer_ids)


def load_head(
    folder: Path,
    target_folder: Path,
    platform: Platform,
    *,
    max_model_len: int | None = None,
    on_recipe: OnRecipe[DraftHead] | None = None,
) -> DraftHead:
    """The EAGLE3 head in `folder`. Its context is its own, or `max_model_len` if that is shorter.

    `target_folder` needs weights only if the head has no token embedding.
    """
    target = fit_head(target_folder, folder)
    checkpoint = read_head_checkpoint(folder, target_folder)
    plugin.activate()
    from tercet_runtime.adapter import head

    built = head.build_head(checkpoint, target, platform, max_model_len)
    _check_fit(built, platform)
    token_ids = read_target_token_ids(folder, head.draft_vocab_size(built), target.vocab_size)
    convert = functools.partial(head.head_to_jax, built, target, token_ids, platform, platform.place)
    # The class reads all that it is given before it loads any, which would hide a bad tensor's name.
    return _fill_and_convert(built, checkpoint, convert, on_recipe, one_by_one=True)


def abstract_head(
    folder: Path,
    target_folder: Path,
    platform: Platform,
    *,
    max_model_len: int | None = None,
    with_weights: bool = False,
) -> DraftHead:
    """As `abstract_model`, for a head."""
    target = fit_head(target_folder, folder)
    checkpoint = read_checkpoint(folder, with_weights=with_weights, architecture=HEAD_ARCHITECTURE)
    plugin.activate()
    from tercet_runtime.adapter import head

    built = head.build_head(checkpoint, target, platform, max_model_len)
    token_ids = np.empty(head.draft_vocab_size(built), np.int32)
    return head.head_to_jax(built, target, token_ids, platform, functools.partial(_describe, platform))


def _check_fit(built: "BuiltModel", platform: Platform) -> None:
    check_fit(sum(each.nbytes for each in built.module.parameters()), platform.free_memory_bytes())


def _fill_and_convert[M: (Model, DraftHead)](
    built: "BuiltModel",
    checkpoint: Checkpoint,
    convert: Callable[[], M],
    on_recipe: OnRecipe[M] | None,
    *,
    one_by_one: bool,
) -> M:
    from tercet_runtime.adapter import recording, weights

    with recording.Recorder(built.module, checkpoint.tensors) as recorder:
        tensors = recorder.read()
        batches = ([each] for each in tensors) if one_by_one else [tensors]
        weights.fill_from_tensors(built.module, built.config, batches)
    assemblies = recorder.assemblies() if on_recipe else None
    model = convert()
    if on_recipe and assemblies:
        on_recipe(model, recording.write_recipe(assemblies, model.weights))
    return model


def _describe(platform: Platform, array: np.ndarray[Any, Any]) -> jax.ShapeDtypeStruct:
    sharding = NamedSharding(platform.mesh, PartitionSpec())
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
