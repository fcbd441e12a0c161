"""`tercet plan`."""

import dataclasses
import json
import logging
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tercet_cli.command_settings import PlanSettings
from tercet_cli.errors import UsageError
from tercet_cli.extras import require_extra
from tercet_cli.roles import model_source
from tercet_common.dataclass_flags import Values, from_values
from tercet_common.settings import WorkerSettings

if TYPE_CHECKING:
    from tercet_worker.planning.planner import SlicePlan
    from tercet_worker.planning.slices import Slice

logger = logging.getLogger(__name__)

_NO_TPU_COMPILER = "libtpu is not installed, so nothing is compiled. Install 'tercet[tpu]' on x86-64."
_NO_GPU_COMPILER = (
    "JAX's CUDA plug-in is not installed, so nothing is compiled, and 5% of the memory is allowed for a "
    "step. Install 'tercet[gpu]', which needs no GPU for this."
)


def plan(values: Values) -> int:
    worker = from_values(WorkerSettings, values, source=model_source(values))
    if "target" not in values:
        raise UsageError("--target is missing: give a TPU slice or GPUs, such as v6e-8 or h100-2")
    from tercet_worker.planning.slices import find_slice

    settings = from_values(PlanSettings, values)
    target = find_slice(settings.target)
    require_extra("worker")
    require_extra("gpu" if target.is_gpu else "tpu", unless=["libtpu", "jax-cuda13-plugin"])
    from tercet_worker.planning import devices, planner

    if not devices.has_compiler(target):
        logger.warning(_NO_GPU_COMPILER if target.is_gpu else _NO_TPU_COMPILER)
    has_sizes = any(key.endswith("_parallel_size") for key in values)
    by_expert = values.get("enable_expert_parallel")
    result = planner.plan(worker, target, choose_parallelism=not has_sizes, by_expert=by_expert)
    lines = (
        [json.dumps(dataclasses.asdict(result))]
        if settings.json
        else _report(result, target, worker.source.model)
    )
    print(*lines, sep="\n")
    return 0


def _report(result: "SlicePlan", target: "Slice", model: str) -> Iterator[str]:
    verdict = "fits" if result.fits else "does not fit"
    wanted = f"{result.streams_wanted:,} × {result.context_tokens:,} tokens"
    yield f"{model} {verdict} {target.with_article}, with {wanted}."
    compiler, lowered = ("GPU", "for CUDA") if target.is_gpu else ("TPU", "to Mosaic")
    source = (
        f"the {compiler} compiler's analysis"
        if result.compiled
        else "the arrays' shapes, with nothing compiled"
    )
    yield f"On each device, by {source}:"
    yield f"  memory    {_gibibytes(result.memory_bytes)}"
    yield f"  weights   {_gibibytes(result.weight_bytes)}"
    yield f"  scratch   {'not known' if result.scratch_bytes is None else _gibibytes(result.scratch_bytes)}"
    within = ", within scratch" if result.compiled else ""
    yield f"  sampler   {_gibibytes(result.sampler_bytes)}, with the logits{within}"
    if result.tower_bytes:
        encoding = f"{_gibibytes(result.tower_scratch_bytes).strip()} to encode the largest image{within}"
        yield f"  tower     {_gibibytes(result.tower_bytes)} of the weights, and {encoding}"
    if result.encoder_cache_bytes:
        yield f"  features  {_gibibytes(result.encoder_cache_bytes)}, for encoded images and embeddings"
    held = f"{result.kv_cache_tokens:,} tokens in blocks of {result.block_size_tokens}"
    link = "with" if result.recurrent_states else "or"
    is_encoder = result.fits and not result.kv_cache_bytes
    yield (
        "  KV cache  none"
        if is_encoder
        else f"  KV cache  {_gibibytes(result.kv_cache_bytes)}, {link} {held}"
    )
    for window, tokens in result.window_cache_tokens.items():
        yield f"            layers with a window of {window:,} hold {tokens:,} tokens"
    if result.recurrent_states:
        each = f"{result.recurrent_state_bytes / 2**20:,.1f} MiB"
        yield f"            recurrent layers hold {result.recurrent_states:,} states of {each}"
    yield f"  staging   {_gibibytes(result.staging_bytes)}, or {result.staging_tokens:,} tokens in transit"
    if result.kernels is not None:
        yield f"Its step lowers {lowered}, with {len(result.kernels)} Pallas kernels."
    yield f"Tokens that the slice holds: {result.slice_cache_tokens:,}"
    yield f"Streams that fit: {result.streams:,}"
    whole = ", the whole context" if result.handover_tokens == result.context_tokens else ""
    yield f"A hand-over can move {result.handover_tokens:,} tokens{whole}."
    if result.fits:
        yield f"Serve it with: tercet serve {shlex.quote(model)} {' '.join(result.flags)}"
        return
    if result.longest_context_tokens:
        yield f"So many streams would fit with --max-model-len {result.longest_context_tokens}."
    yield f"Slices that should fit, by the arrays' shapes: {', '.join(result.alternatives) or 'none'}"


def _gibibytes(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:6.2f} GiB"
