"""Queues a step's pooling on the device."""

from typing import TYPE_CHECKING

import numpy as np

from tercet.v1 import worker_pb2
from tercet_common.errors import StartupError
from tercet_common.settings import WorkerSettings
from tercet_platform import Platform
from tercet_runtime.execution.programs import ProgramKey
from tercet_runtime.model import Model
from tercet_worker.errors import ProtocolError
from tercet_worker.heads import Head, PendingStep, StepLimits
from tercet_worker.heads.pool import programs
from tercet_worker.heads.pool.outputs import PendingValues
from tercet_worker.heads.pool.sequence import PooledSequence, pooled
from tercet_worker.input_batch import InputBatch
from tercet_worker.sequences import Step

if TYPE_CHECKING:
    from tercet_worker.device import Device

# An encoder is small, and no stream waits for its step, so by default a step has this many times the tokens.
_ENCODER_STEP_FACTOR = 2
# Sequences count until they are answered. With one for so many tokens, inputs of 8 fill two steps in flight.
_TOKENS_PER_SEQUENCE = 4
_MOST_SEQUENCES = 1024


class PoolHead(Head):
    lower = staticmethod(programs.lower_bucket)
    reserved_bytes = staticmethod(programs.reserved_bytes)

    def __init__(self, device: "Device") -> None:
        super().__init__(device)
        assert self.capacity.pooling
        self._config = self.capacity.pooling
        self.info = self._config.encode()

    @staticmethod
    def step_limits(model: Model, platform: Platform, settings: WorkerSettings) -> StepLimits:
        assert model.pooling
        if settings.enable_lora or settings.enable_prompt_embeds:
            flag = "--enable-lora" if settings.enable_lora else "--enable-prompt-embeds"
            raise StartupError(f"{flag} is not supported for a pooling model.")
        limits, config = Head.step_limits(model, platform, settings), model.pooling
        if config.can_split:
            return limits
        default = platform.default_max_num_batched_tokens * (_ENCODER_STEP_FACTOR if config.is_encoder else 1)
        tokens = settings.max_num_batched_tokens or max(default, model.max_model_len)
        if tokens < model.max_model_len:
            raise StartupError(
                f"This model takes each input in one step, so --max-num-batched-tokens ({tokens}) must be at "
                f"least --max-model-len ({model.max_model_len})."
            )
        many = min(-(-tokens // _TOKENS_PER_SEQUENCE), _MOST_SEQUENCES)
        return StepLimits(
            max_num_seqs=settings.max_num_seqs or many if config.is_encoder else limits.max_num_seqs,
            max_num_batched_tokens=tokens,
            reads_every_token=not set(config.modes) <= {"cls", "lasttoken"},
        )

    def new_sequence(self, new: worker_pb2.NewSequence, seq_slot: int) -> PooledSequence:
        return PooledSequence(new, seq_slot, self._config)

    async def start(self, step: Step, batch: InputBatch) -> PendingStep:
        if not self._config.can_split and any(row.start or not row.has_output for row in step.rows):
            raise ProtocolError("this model takes each input whole, in one row")
        packed, places = self._pool_input(step, batch)
        outputs = self.device.run_on_weights(
            ProgramKey("pool", batch.token_bucket), self.forward(batch), packed
        )
        return PendingValues(step, self._config, outputs, places, checks_chunks=self.device.checks_chunks)

    def _pool_input(self, step: Step, batch: InputBatch) -> tuple[np.ndarray, list[int]]:
        """Return the input of `programs.py` for all ranks, and the place of each row among its outputs."""
        tokens, rows = batch.token_bucket, self.capacity.row_bucket(batch.token_bucket)
        packed = np.zeros((self.capacity.num_dp_ranks, programs.input_size(tokens, rows)), np.int32)
        packed[:, :tokens] = rows
        by_rank = [programs.split_input(own, tokens)[0] for own in packed]
        counts, places = [0] * len(packed), []
        for row in step.rows:
            sequence = pooled(row.sequence)
            rank, origin = sequence.dp_rank, batch.offsets[sequence]
            (owners, origins, firsts, ends), index = by_rank[rank], counts[rank]
            first, end = origin + sequence.pooling.num_skipped_tokens, origin + row.end - row.start
            owners[first:end], origins[index], firsts[index], ends[index] = index, origin, first, end
            places.append(rank * rows + index)
            counts[rank] += 1
        packed[:, -1] = counts
        return packed.reshape(-1), places
