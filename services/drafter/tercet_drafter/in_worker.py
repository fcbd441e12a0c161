"""Loads a draft head or a draft model inside a worker's process. Importing this does not import JAX."""

from typing import TYPE_CHECKING

from tercet_common.settings import DrafterSettings, WorkerSettings

if TYPE_CHECKING:
    from tercet_drafter.draft_head.method import ModelMethod
    from tercet_runtime.execution.drafter_host import DrafterHost


def load_drafter(worker: WorkerSettings, host: "DrafterHost") -> "ModelMethod":
    from tercet_drafter import draft_model
    from tercet_drafter.draft_head import loading

    assert worker.speculative
    settings = DrafterSettings(
        source=worker.source,
        speculative=worker.speculative,
        draft_model=worker.draft_model,
        draft_quantization=worker.draft_quantization,
        max_model_len=host.max_model_len,
        max_num_seqs=worker.max_num_seqs,
        platform=worker.platform,
        dtype=worker.dtype,
        compilation_cache_dir=worker.compilation_cache_dir,
    )
    load_method = draft_model.load_method if worker.speculative == "draft" else loading.load_method
    return load_method(settings, host)
