"""From settings to the method. The slow imports happen here, once the drafter is already listening."""

import logging

from tercet_drafter.method import Method
from tercet_runtime.eagle3 import fit_head
from tercet_serving import checkpoint
from tercet_serving.errors import StartupError
from tercet_serving.parallelism import Parallelism
from tercet_serving.settings import DrafterSettings, ModelSource

logger = logging.getLogger(__name__)


def load_method(settings: DrafterSettings) -> Method:
    if settings.draft_model is None:
        raise StartupError("--speculative eagle3 needs --draft-model. `tercet train-drafter` can make one.")
    logger.info("Fetching %s", settings.draft_model)
    head_source = ModelSource(model=settings.draft_model, download_dir=settings.source.download_dir)
    head_folder = checkpoint.fetch(head_source, weights=True)
    target_folder = checkpoint.fetch(settings.source, weights=False)
    fit_head(target_folder, head_folder)  # A wrong head is refused before anything slow.

    logger.info("Importing JAX")
    from tercet_drafter.head.method import HeadMethod
    from tercet_runtime.cache.build import open_cache
    from tercet_runtime.cache.models import load_head
    from tercet_runtime.head_checkpoint import find_embedding
    from tercet_runtime.platforms import select_platform

    if find_embedding(head_folder) is None:
        target_folder = checkpoint.fetch(settings.source, weights=True)
    platform = select_platform(
        settings.platform, dtype=settings.dtype, parallelism=Parallelism(shards=settings.tensor_parallel_size)
    )
    cache = open_cache(settings.compilation_cache_dir, platform)
    head, cache = load_head(cache, head_folder, target_folder, platform, max_model_len=settings.max_model_len)
    return HeadMethod(head, platform, settings, cache)
