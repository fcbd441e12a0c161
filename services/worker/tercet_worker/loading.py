"""Loads a replica from its settings. The slow imports happen here, once the worker is already listening."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tercet_common import model_files
from tercet_common.pooling.reading import read_pooling
from tercet_common.settings import WorkerSettings
from tercet_runtime import eagle3, mtp
from tercet_worker.weight_updates.reading import WeightReader, weights_root

if TYPE_CHECKING:
    from tercet_platform import Platform
    from tercet_runtime.compilation_cache.entry import CacheEntry
    from tercet_runtime.execution.drafter_host import DrafterHost
    from tercet_runtime.model import Model
    from tercet_runtime.weight_load_plan import WeightLoadPlan
    from tercet_worker.replica import Replica
    from tercet_worker.spec_decode.own_drafter import Method

logger = logging.getLogger(__name__)

type LoadDrafter = Callable[[WorkerSettings, DrafterHost], Method]


class Loaded(NamedTuple):
    """One host's part of a model."""

    model: "Model"
    platform: "Platform"
    cache: "CacheEntry"
    weights_fingerprint: str
    tokenizer_fingerprint: str
    draft_method: "Method | None"  # Of the worker's own drafter.
    read_weights: WeightReader | None  # With --weights-dir.
    build_fingerprint: str  # See `kv_tiers/fingerprint.py`.

    @property
    def fingerprint(self) -> tuple[str, str]:
        """What the hosts of a replica must agree on: the weights, and all that programs depend on."""
        return self.weights_fingerprint, self.cache.key


def load_replica(settings: WorkerSettings, load_drafter: LoadDrafter | None = None) -> "Replica":
    loaded = load_part(settings, load_drafter)
    from tercet_worker.replica import Replica

    return Replica(settings=settings, **loaded._asdict())


def load_part(settings: WorkerSettings, load_drafter: LoadDrafter | None = None) -> Loaded:
    """With `load_drafter`, this host also runs a drafter, which takes its memory before the KV pool does."""
    is_dummy = settings.load_format == "dummy"
    root = weights_root(settings)
    logger.info("Fetching %s", settings.source.model)
    folder = model_files.fetch(settings.source, weights=not is_dummy)
    pooling = read_pooling(folder, settings)
    hidden_layer_ids = () if pooling else _hidden_layer_ids(settings, folder)

    logger.info("Importing JAX")
    from tercet_runtime.compilation_cache.cache_key import open_cache
    from tercet_runtime.compilation_cache.models import load_model
    from tercet_runtime.platforms import select_platform
    from tercet_runtime.weight_reloading import WeightReloader
    from tercet_worker.inputs.enabling import wants_text_only, with_inputs
    from tercet_worker.kv_tiers.fingerprint import fingerprint_build
    from tercet_worker.kv_tiers.start_checks import check_folder, folder_path

    if disk_folder := folder_path(settings):
        check_folder(disk_folder)  # So that a refusal does not wait for loading and compiling.
    platform = select_platform(
        settings.platform,
        dtype=settings.dtype,
        auto_dtype=_pooling_dtype(folder, with_weights=not is_dummy) if pooling else "auto",
        kv_cache_dtype=settings.kv_cache_dtype,
        quantization=settings.quantization,
        quantization_rules=settings.quantization_rules,
        parallelism=settings.parallelism,
        memory_utilization=settings.gpu_memory_utilization,
    )
    options: dict[str, Any] = {
        "max_model_len": settings.max_model_len,
        "load_format": settings.load_format,
        "max_num_batched_tokens": settings.max_num_batched_tokens,
        "hidden_layer_ids": hidden_layer_ids,
        "pooling": pooling,
        "language_model_only": wants_text_only(settings),
        # The programs then fit new weights of any dtype.
        "matrix_dtype": settings.dtype if root and settings.dtype != "auto" else None,
    }
    plans: list[WeightLoadPlan] = []
    whole_cache = open_cache(settings.compilation_cache_dir, platform)
    model, cache = load_model(whole_cache, folder, platform, on_load_plan=plans.append, **options)
    read_weights = None
    if root:
        reloader = WeightReloader(model, folder, next(iter(plans), None), whole_cache, platform, **options)
        read_weights = WeightReader(root, reloader, pooling, settings)
    model = with_inputs(model, folder, settings)
    logger.info("The weights' fingerprint is %s", model.weights_fingerprint)
    fingerprints = model.weights_fingerprint, model_files.tokenizer_fingerprint(folder)
    draft_method = _load_own_drafter(load_drafter, model, platform, settings) if load_drafter else None
    build = fingerprint_build(folder, model, platform, options)
    return Loaded(model, platform, cache, *fingerprints, draft_method, read_weights, build)


def _pooling_dtype(folder: Path, *, with_weights: bool) -> str:
    """Keep the checkpoint's precision, since a vector is compared with others from other programs."""
    from tercet_runtime.checkpoint import read_checkpoint

    dtype = read_checkpoint(folder, with_weights=with_weights).dtype.name
    return "auto" if dtype == "bfloat16" else dtype


def _load_own_drafter(
    load_drafter: LoadDrafter, model: "Model", platform: "Platform", settings: WorkerSettings
) -> "Method":
    from tercet_worker.spec_decode.hosting import drafter_host

    method = load_drafter(settings, drafter_host(model, platform, settings))
    logger.info("Drafting inside the worker: %s", method.description)
    return method


def _hidden_layer_ids(settings: WorkerSettings, folder: Path) -> tuple[int, ...]:
    if settings.speculative == "mtp":
        return mtp.target_shape(folder).hidden_layer_ids
    if settings.speculative != "eagle3":
        return ()
    if settings.draft_model is None:
        return eagle3.hidden_layer_ids(folder, None)
    head = model_files.fetch_draft_model(settings.draft_model, settings.source, weights=False)
    if settings.draft_devices == "worker":
        eagle3.fit_head(folder, head)  # A wrong head is refused before the model's weights are loaded.
    return eagle3.hidden_layer_ids(folder, head)
