"""A sequence that is pooled, with its parameters."""

from typing import cast

from tercet.v1 import worker_pb2
from tercet_common.pooling.config import PoolingConfig
from tercet_common.pooling.params import PoolingParams
from tercet_runtime.model import TOKEN_TYPE_BIT
from tercet_worker.errors import ProtocolError
from tercet_worker.sequences import Sequence


class PooledSequence(Sequence):
    def __init__(self, new: worker_pb2.NewSequence, seq_slot: int, config: PoolingConfig) -> None:
        super().__init__(new, seq_slot)
        try:
            self.pooling = PoolingParams.decode(new.head_params, config, len(self.token_ids))
        except ValueError as error:
            raise ProtocolError(f"head_params: {error}") from None
        if second := self.pooling.second_segment_start:
            self.token_ids[second:] |= TOKEN_TYPE_BIT
        if "cls" in config.modes:
            self.read_until = self.pooling.num_skipped_tokens + 1


def pooled(sequence: Sequence) -> PooledSequence:
    """Every sequence of a replica is its head's."""
    return cast(PooledSequence, sequence)
