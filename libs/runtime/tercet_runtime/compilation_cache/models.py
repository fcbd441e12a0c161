"""Loads a model or a draft head by its cached weight load plan, or else through vLLM."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tercet_kernels.quantizing import Scheme
from tercet_platform import Platform
from tercet_runtime.checkpoint import Checkpoint, as_pooling, read_checkpoint
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.compilation_cache.rounded_weights import RoundedWeights
from tercet_runtime.config_file import read_config
from tercet_runtime.draft_head_checkpoint import DraftHeadCheckpoint, read_target_token_ids
from tercet_runtime.model import DraftHead, Model
from tercet_runtime.multimodal import vision_obstacle
from tercet_runtime.vllm_bridge import loader
from tercet_runtime.weight_load_plan import WeightLoadPlan
from tercet_runtime.weight_sharding import PlacedWeights, Quantize

logger = logging.getLogger(__name__)

# These follow from the tensors' values, which differ among the checkpoints that share an entry.
_VALUE_FIELDS = ("weights", "stage_weights", "target_token_ids", "weights_fingerprint")


def load_model(
    cache: CacheEntry,
    folder: Path,
    platform: Platform,
    *,
    load_format: str,
    on_load_plan: Callable[[WeightLoadPlan], None] = lambda _: None,
    **options: Any,
) -> tuple[Model, CacheEntry]:
    """Load with `loader.load_model`'s options. Also return the entry for the model's programs."""
    has_weights = load_format != "dummy"
    is_asked = options.get("language_model_only", False)
    checkpoint = read_checkpoint(
        folder,
        with_weights=has_weights,
        language_model_only=is_asked,
        matrix_dtype=options.get("matrix_dtype"),
    )
    if checkpoint.has_towers and not checkpoint.with_vision:
        reason = "" if is_asked else f", since {vision_obstacle(folder, checkpoint.architecture)}"
        logger.info("%s is loaded as a text model%s", checkpoint.architecture, reason)
    checkpoint = as_pooling(checkpoint, options.get("pooling"), platform.setup.requested_dtype)
    entry = cache.under(_checkpoint_key(checkpoint), sorted(options.items()))
    quantize = RoundedWeights(cache).quantize

    def save(model: Model, plan: WeightLoadPlan) -> None:
        _save(entry, model, plan)
        on_load_plan(plan)

    if saved := entry.read(tuple):
        on_load_plan(saved[-1])
        build = functools.partial(loader.abstract_model, folder, platform, with_weights=True, **options)
        fields, placed = _restore(
            *saved, checkpoint=checkpoint, platform=platform, build=build, quantize=quantize
        )
        model = Model(**fields, **placed._asdict(), weights_fingerprint=checkpoint.fingerprint())
    else:
        logger.info("Importing vLLM and loading the model onto %s", platform.description)
        model = loader.load_model(
            folder, platform, load_format=load_format, on_load_plan=save, quantize=quantize, **options
        )
    # Whether the LM head is a matrix of its own can depend on its values.
    entry = entry.under(sorted(model.weights.matrices))
    lora_layers = functools.cache(functools.partial(_read_or_make, entry.under("lora"), model.lora_layers))
    return dataclasses.replace(model, lora_layers=lora_layers), entry


def load_draft_head(
    cache: CacheEntry, stored: DraftHeadCheckpoint, platform: Platform, *, max_model_len: int | None
) -> tuple[DraftHead, CacheEntry]:
    entry = cache.under(_checkpoint_key(stored.checkpoint), stored.target, max_model_len)
    if saved := entry.read(tuple):
        build = functools.partial(loader.abstract_draft_head, stored, platform, max_model_len=max_model_len)
        fields, placed = _restore(*saved, checkpoint=stored.checkpoint, platform=platform, build=build)
        token_ids = read_target_token_ids(stored, fields["draft_vocab_size"])
        return DraftHead(
            **fields,
            weights=placed.weights,
            target_token_ids=platform.meshes.place(token_ids),
            weights_fingerprint=stored.fingerprint(),
        ), entry
    logger.info("Importing vLLM and loading the head onto %s", platform.description)
    save = functools.partial(_save, entry)
    return loader.load_draft_head(stored, platform, max_model_len=max_model_len, on_load_plan=save), entry


def _read_or_make[T](entry: CacheEntry, make: Callable[[], tuple[T, ...]]) -> tuple[T, ...]:
    if saved := entry.read(tuple):
        return saved
    made = make()
    entry.write(lambda: made)
    return made


def _checkpoint_key(checkpoint: Checkpoint) -> object:
    """Return what identifies a checkpoint, apart from its path and its weights' values."""
    shapes = sorted((name, each.dtype, each.shape) for name, each in checkpoint.tensors.items())
    return (
        checkpoint.architecture,
        checkpoint.dtype.name,
        read_config(checkpoint.folder),
        checkpoint.with_vision,
        shapes,
    )


def _save(entry: CacheEntry, model: Model | DraftHead, plan: WeightLoadPlan) -> None:
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    functions = [name for name, value in fields.items() if callable(value)]
    facts = {name: value for name, value in fields.items() if name not in (*functions, *_VALUE_FIELDS)}
    entry.write(lambda: (facts, functions, plan))


def _restore(
    facts: dict[str, Any],
    functions: list[str],
    plan: WeightLoadPlan,
    *,
    checkpoint: Checkpoint,
    platform: Platform,
    build: Callable[[], Model | DraftHead],
    quantize: Quantize = Scheme.quantize,
) -> tuple[dict[str, Any], PlacedWeights]:
    """Load the weights by the plan, and rebuild the fields. The functions import vLLM only if traced."""
    logger.info("Loading the weights onto %s", platform.description)

    @functools.cache
    def built() -> Model | DraftHead:
        logger.info("Importing vLLM")
        # Build on another thread, outside the current JAX trace: torchax's state must outlive the trace.
        with ThreadPoolExecutor(1, "builder") as builder:
            return builder.submit(build).result()

    def call(name: str, *arguments: Any) -> Any:
        return getattr(built(), name)(*arguments)

    lazy = {name: functools.partial(call, name) for name in functions}
    return facts | lazy, plan.load(checkpoint.tensors, platform, quantize)
