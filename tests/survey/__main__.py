"""Tries every architecture, and writes the tables in docs/models.md. Or tries the model types given."""

import functools
import gc
import importlib
import os
import sys
import tempfile
from pathlib import Path

from tercet_runtime.vllm_bridge import plugin
from tests.survey.isolation import Lost, map_isolated
from tests.survey.registry import architectures
from tests.survey.table import row, write_tables
from tests.survey.trial import FAILS, Outcome, try_architecture

# What each trial would otherwise import for itself. None of it opens a device, which a fork would break.
_PRELOADED = (
    "tercet_runtime.vllm_bridge.shard_loading",
    "torchax.ops.jaten",
    "torchax.ops.jtorch",
    "torchax.decompositions",
    "transformers.models.llama.modeling_llama",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.transformers",
    "vllm.v1.executor",
)
_LIMITS = {"at_once": min(len(os.sched_getaffinity(0)), 8), "max_seconds": 300, "max_bytes": 4 * 2**30}


def main(model_types):
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    plugin.activate()
    for name in _PRELOADED:
        importlib.import_module(name)
    chosen = [each for each in architectures() if not model_types or each.model_type in model_types]
    if unknown := set(model_types) - {each.model_type for each in chosen}:
        sys.exit(f"No architecture of the survey has the model type {', '.join(sorted(unknown))}.")
    gc.freeze()  # Or each trial's collector would copy the pages of all that was imported.

    outcomes = dict.fromkeys(chosen)
    with tempfile.TemporaryDirectory() as root:
        for each, result in map_isolated(functools.partial(_try_under, Path(root)), chosen, **_LIMITS):
            outcomes[each] = Outcome(FAILS, result.reason) if isinstance(result, Lost) else result
            print(row(each, outcomes[each]), flush=True)
    if not model_types:
        write_tables(outcomes)


def _try_under(root, architecture):
    return try_architecture(architecture, root / architecture.name)


if __name__ == "__main__":
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    main(sys.argv[1:])
