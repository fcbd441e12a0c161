"""A model made ready to serve: sized, compiled and with its cache allocated."""

import itertools
from collections.abc import Sequence

from tercet.v1 import drafter_pb2, worker_pb2
from tercet_runtime import compilations
from tercet_runtime.model import Model
from tercet_runtime.platforms import Platform
from tercet_serving.protocol import PROTOCOL_VERSION
from tercet_serving.settings import WorkerSettings
from tercet_worker.capacity import MAX_STEPS_IN_FLIGHT, Capacity, choose_capacity
from tercet_worker.device import Device
from tercet_worker.drafting.drafters import Drafters
from tercet_worker.pipeline import Pipeline
from tercet_worker.runner import StepRunner
from tercet_worker.sequences import SequenceTable


class Replica:
    def __init__(
        self,
        model: Model,
        platform: Platform,
        settings: WorkerSettings,
        *,
        weights_fingerprint: str,
        tokenizer_fingerprint: str,
    ) -> None:
        self._capacity = capacity = choose_capacity(model, platform, settings)
        self._runner = StepRunner(Device(model, platform, capacity), capacity)
        self._draft_timeout_seconds = settings.draft_timeout_ms / 1000
        self._target = drafter_pb2.Target(
            protocol_version=PROTOCOL_VERSION,
            tokenizer_fingerprint=tokenizer_fingerprint,
            vocab_size=capacity.vocab_size,
            hidden_size=model.hidden_size,
            hidden_layer_ids=model.hidden_layer_ids,
            max_model_len=capacity.max_model_len,
            max_num_seqs=capacity.max_num_seqs,
        )
        self._info = worker_pb2.WorkerInfo(
            protocol_version=PROTOCOL_VERSION,
            weights_fingerprint=weights_fingerprint,
            tokenizer_fingerprint=tokenizer_fingerprint,
            role=f"WORKER_ROLE_{settings.role.upper()}",
            architecture=model.architecture,
            platform=platform.description,
            vocab_size=capacity.vocab_size,
            max_model_len=capacity.max_model_len,
            max_num_seqs=capacity.max_num_seqs,
            max_num_batched_tokens=capacity.max_num_batched_tokens,
            max_steps_in_flight=MAX_STEPS_IN_FLIGHT,
            block_pools=[worker_pb2.BlockPool(num_blocks=capacity.num_blocks)],
            cache_groups=[
                worker_pb2.CacheGroup(
                    block_size_tokens=capacity.block_size,
                    dtype=platform.kv_cache_dtype.name,
                    layout=_cache_layout(model, platform, capacity),
                )
            ],
            dtype=platform.dtype.name,
            draft_limits=_draft_limits(capacity, platform),
        )

    @property
    def description(self) -> str:
        pool_tokens = self._capacity.num_blocks * self._capacity.block_size
        return (
            f"{self._info.architecture} on {self._info.platform}, with a KV cache of {pool_tokens:,} tokens"
        )

    def info(self) -> worker_pb2.WorkerInfo:
        info = worker_pb2.WorkerInfo(compilations=compilations.count())
        info.MergeFrom(self._info)
        return info

    def new_pipeline(self, drafter_addresses: Sequence[str]) -> Pipeline:
        """A pipeline with no sequences. An earlier one must not be used again."""
        addresses = drafter_addresses if self._capacity.max_drafts_per_row else ()
        drafters = Drafters(addresses, self._target, self._draft_timeout_seconds)
        return Pipeline(SequenceTable(self._capacity, len(addresses)), self._runner, drafters)


def _cache_layout(model: Model, platform: Platform, capacity: Capacity) -> str:
    """Such as `cpu: 30 x [3, 2, 16, 64]`. Each platform's kernels give the axes their own meaning."""
    layers = platform.cache_shapes(model.attention_layers, 1, capacity.block_size)
    runs = itertools.groupby(list(layer.shape[1:]) for layer in layers)
    return f"{platform.name}: " + ", ".join(f"{len(list(run))} x {shape}" for shape, run in runs)


def _draft_limits(capacity: Capacity, platform: Platform) -> worker_pb2.DraftLimits | None:
    if not capacity.max_drafts_per_row:
        return None
    return worker_pb2.DraftLimits(
        max_drafts_per_row=capacity.max_drafts_per_row,
        max_drafts_per_step=capacity.max_drafts_per_step,
        doubling_tokens=platform.doubling_tokens,
    )
