"""Loads a draft head. The slow imports happen here, once the drafter is already listening."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from tercet_common import model_files
from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism, tensor_parallel_sizes
from tercet_common.settings import DrafterSettings
from tercet_runtime import eagle3, mtp
from tercet_runtime.config_file import read_text_config

if TYPE_CHECKING:
    from tercet_drafter.draft_head.method import ModelMethod
    from tercet_platform import Platform
    from tercet_runtime.compilation_cache.entry import CacheEntry
    from tercet_runtime.draft_head_checkpoint import DraftHeadCheckpoint
    from tercet_runtime.execution.drafter_host import DrafterHost

logger = logging.getLogger(__name__)


def load_method(settings: DrafterSettings, host: "DrafterHost | None" = None) -> "ModelMethod":
    stored = _fetch_mtp(settings) if settings.speculative == "mtp" else _fetch_eagle3(settings)
    from tercet_drafter.draft_head.kv_cache import HeadCache
    from tercet_drafter.draft_head.method import ModelMethod
    from tercet_runtime.compilation_cache.models import load_draft_head

    platform, cache = open_platform(settings, stored.checkpoint.folder, host)
    head, cache = load_draft_head(cache, stored, platform, max_model_len=settings.max_model_len)
    logger.info("The head's fingerprint is %s", head.weights_fingerprint)
    return ModelMethod(settings.speculative.upper(), head, HeadCache, platform, settings, cache, host)


def open_platform(
    settings: DrafterSettings, folder: Path, host: "DrafterHost | None"
) -> tuple["Platform", "CacheEntry"]:
    """Return the platform for the head or model in `folder`, and the compilation cache for it."""
    from tercet_runtime.compilation_cache.cache_key import open_cache
    from tercet_runtime.platforms import select_platform

    shards = _most_shards(folder, len(host.devices)) if host else settings.tensor_parallel_size
    platform = select_platform(
        settings.platform,
        parallelism=Parallelism(shards=shards),
        devices=host.devices[:shards] if host else (),
        dtype=settings.dtype,
        quantization=settings.draft_quantization,
    )
    return platform, open_cache(settings.compilation_cache_dir, platform)


def _most_shards(folder: Path, num_devices: int) -> int:
    """Return the largest divisor of a worker's tensor shards that the drafter's attention heads allow."""
    config = read_text_config(folder)
    config |= config.get("transformer_layer_config") or {}  # The `speculators` layout.
    heads = config.get("num_attention_heads") or 1
    sizes = tensor_parallel_sizes(heads, config.get("num_key_value_heads") or heads)
    shards = max(size for size in sizes if num_devices % size == 0)
    if shards < num_devices:
        logger.info("The drafter's attention heads let it use %d of %d tensor shards", shards, num_devices)
    return shards


def _fetch_eagle3(settings: DrafterSettings) -> "DraftHeadCheckpoint":
    if settings.draft_model is None:
        raise StartupError("--speculative eagle3 needs --draft-model. `tercet train-drafter` can make one.")
    logger.info("Fetching %s", settings.draft_model)
    head_folder = model_files.fetch_draft_model(settings.draft_model, settings.source, weights=True)
    target_folder = model_files.fetch(settings.source, weights=False)
    eagle3.fit_head(target_folder, head_folder)  # A wrong head is refused before anything slow.

    logger.info("Importing JAX")
    from tercet_runtime.draft_head_checkpoint import find_embedding, read_eagle3_head

    if find_embedding(head_folder) is None:
        target_folder = model_files.fetch(settings.source, weights=True)
    return read_eagle3_head(head_folder, target_folder)


def _fetch_mtp(settings: DrafterSettings) -> "DraftHeadCheckpoint":
    folder = model_files.fetch(settings.source, weights=False)
    layout = mtp.read_layout(folder)  # A model with no MTP layer is refused before anything slow.
    logger.info("Fetching the MTP layer of %s", settings.source.model)
    folder = model_files.fetch_shards_with_prefix(
        settings.source, layout.prefix, *mtp.EMBEDDINGS, mtp.LM_HEAD
    )

    logger.info("Importing JAX")
    from tercet_runtime.draft_head_checkpoint import read_mtp_head

    return read_mtp_head(folder)
