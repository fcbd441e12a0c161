"""A model made ready to serve: sized, compiled and with its cache allocated."""

from tercet.v1 import worker_pb2
from tercet_runtime.model import Model
from tercet_runtime.platforms import Platform
from tercet_serving.protocol import PROTOCOL_VERSION
from tercet_serving.settings import WorkerSettings
from tercet_worker import compilations
from tercet_worker.capacity import MAX_STEPS_IN_FLIGHT, choose_capacity
from tercet_worker.device import Device
from tercet_worker.runner import StepRunner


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
        self._device = Device(model, platform, capacity)
        self._info = worker_pb2.WorkerInfo(
            protocol_version=PROTOCOL_VERSION,
            weights_fingerprint=weights_fingerprint,
            tokenizer_fingerprint=tokenizer_fingerprint,
            role=worker_pb2.WORKER_ROLE_BOTH,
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
                    block_size_tokens=capacity.block_size, dtype=platform.kv_cache_dtype.name
                )
            ],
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

    def new_runner(self) -> StepRunner:
        """A runner with no sequences. An earlier one must not be used again."""
        return StepRunner(self._device, self._capacity)
