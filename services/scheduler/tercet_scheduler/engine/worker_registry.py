"""Records each worker's and drafter's status, and checks that a new worker matches the cell."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tercet.v1 import worker_pb2
from tercet_common.pooling.config import PoolingConfig
from tercet_common.protocol import DEFAULT_MAX_LOGPROBS, PROTOCOL_VERSION
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.engine.interface import LoraLimits, ServedModel
from tercet_scheduler.engine.step_messages import decode_tower, head_kind, input_kinds
from tercet_scheduler.errors import no_worker_yet

logger = logging.getLogger(__name__)


@dataclass
class DrafterRecord:
    """A drafter's status, as a worker last reported it."""

    address: str
    live: bool = False
    detail: str = "no worker has reported on it yet"
    compilations: int = 0


@dataclass
class WorkerRecord:
    address: str
    detail: str = "not reached yet"
    kv_cache_tokens: int = 0  # Zero while it is not live.
    compilations: int = 0
    own_drafter: DrafterRecord | None = None  # One that runs inside it, while it is live.
    staging_blocks_used: int = 0  # As of its last heartbeat.


def _identity(info: worker_pb2.WorkerInfo) -> dict[str, object]:
    """The settings that workers must share for a sequence to give the same tokens on any of them."""
    return {
        "protocol version": info.protocol_version,
        "tokenizer": info.tokenizer_fingerprint,
        "weights fingerprint": info.weights_fingerprint,
        "--weights-dir": "set" if info.takes_new_weights else "unset",
        "list of inputs": input_kinds(info),
        "vision tower": decode_tower(info),
        "head": head_kind(info),
        "pooling": _pooling(info),
        "vocabulary size": info.vocab_size,
        "--max-model-len": info.max_model_len,
        "--logprobs-mode": info.logprobs_mode or "raw_logprobs",
        "--max-logprobs": _max_logprobs(info),
        "block size": info.cache_groups[0].block_size_tokens,
        "instruction set (TERCET_CPU_ISA, or a GPU's generation)": info.instruction_set or "none",
        "--dtype": info.dtype,
        "quantization": info.quantization or "none",
        "--kv-cache-dtype": info.cache_groups[0].dtype,
        "list of attention windows": [group.window_tokens or "none" for group in info.cache_groups],
        "KV layout": "; ".join(group.layout for group in info.cache_groups),
        "--kv-transfer path": "encrypted" if info.encrypts_blocks else "direct",
        "--max-lora-rank": info.lora_limits.max_rank or "off",
        "--lora-dtype": info.lora_limits.dtype or "off",
        "number of layers for LoRA": len(info.lora_limits.targets),
    }


def _max_logprobs(info: worker_pb2.WorkerInfo) -> int:
    return info.max_logprobs if info.HasField("max_logprobs") else DEFAULT_MAX_LOGPROBS


def _pooling(info: worker_pb2.WorkerInfo) -> PoolingConfig | None:
    return PoolingConfig.decode(info.head_info) if info.head_kind == "pool" else None


def _lora_limits(info: worker_pb2.WorkerInfo) -> LoraLimits | None:
    targets = {each.name: (each.num_inputs, each.num_outputs) for each in info.lora_limits.targets}
    return LoraLimits(info.lora_limits.max_rank, targets) if targets else None


class WorkerRegistry:
    def __init__(self, drafters: Iterable[str], tokenizer_fingerprint: str) -> None:
        self._records: dict[str, WorkerRecord] = {}
        self._compilations_of_departed = 0
        self.shared_drafters = [DrafterRecord(address) for address in drafters]
        # The first worker fixes the rest, so no stream resumes on other weights after an outage.
        self._cell_identity: dict[str, object] = {
            "protocol version": PROTOCOL_VERSION,
            "tokenizer": tokenizer_fingerprint,
        }
        self.model: ServedModel | None = None  # Kept when the last worker leaves.

    def __iter__(self) -> Iterator[WorkerRecord]:
        return iter(self._records.values())

    @property
    def drafters(self) -> list[DrafterRecord]:
        return [*self.shared_drafters, *(record.own_drafter for record in self if record.own_drafter)]

    def served_model(self) -> ServedModel:
        if self.model is None:
            raise no_worker_yet()
        return self.model

    def expect(self, address: str) -> None:
        self._records.setdefault(address, WorkerRecord(address))

    def forget(self, address: str) -> None:
        if record := self._records.pop(address, None):
            self._compilations_of_departed += record.compilations

    def use_weights(self, fingerprint: str) -> None:
        self._cell_identity["weights fingerprint"] = fingerprint

    def check(self, info: worker_pb2.WorkerInfo, *, any_weights: bool = False) -> None:
        """If a worker does not match the cell, raise a ProtocolError that says how."""
        identity = _identity(info)
        differences = [
            f"its {name} is {identity[name]} and the cell's is {expected}"
            for name, expected in self._cell_identity.items()
            if identity[name] != expected and not (any_weights and name == "weights fingerprint")
        ]
        if differences:
            raise ProtocolError("; ".join(differences))

    def join(self, address: str, info: worker_pb2.WorkerInfo, kv_cache_tokens: int) -> None:
        """Check a worker, and mark it as live."""
        self.check(info)
        self._cell_identity = _identity(info)
        self._keep_if_restarted(self._records[address].compilations, info.compilations)
        own_drafter = DrafterRecord(address) if info.draft_limits.has_own_drafter else None
        self._records[address] = WorkerRecord(
            address, info.platform, kv_cache_tokens, info.compilations, own_drafter
        )
        largest_pool = max(record.kv_cache_tokens for record in self)
        self.model = ServedModel(
            info.architecture,
            info.vocab_size,
            info.max_model_len,
            largest_pool,
            _lora_limits(info),
            input_kinds(info),
            head_kind(info),
            pooling=_pooling(info),
            tower=decode_tower(info),
            takes_new_weights=info.takes_new_weights,
            max_logprobs=_max_logprobs(info),
        )
        logger.info("worker %s joined: %s", address, info.platform)

    def mark_disconnected(self, address: str, reason: str, *, expected: bool) -> None:
        record = self._records[address]
        was_live = record.kv_cache_tokens > 0
        if was_live and expected:
            logger.info("worker %s left: %s", address, reason)
        elif was_live or (not expected and reason != record.detail):
            logger.warning("worker %s %s: %s", address, "was lost" if was_live else "cannot join", reason)
        record.detail, record.kv_cache_tokens, record.own_drafter = reason, 0, None

    def record_result(self, address: str, result: worker_pb2.Result) -> None:
        self._records[address].compilations = result.compilations
        self.record_drafters(address, result.drafters)

    def record_heartbeat(self, address: str, heartbeat: worker_pb2.Heartbeat) -> None:
        self._records[address].staging_blocks_used = heartbeat.staging_blocks_used
        self.record_drafters(address, heartbeat.drafters)

    def record_drafters(self, address: str, states: Iterable[worker_pb2.DrafterState]) -> None:
        own_drafter = self._records[address].own_drafter
        drafters = [own_drafter] if own_drafter else self.shared_drafters
        for state in states:
            if state.drafter >= len(drafters):
                raise ProtocolError(f"it reported on drafter {state.drafter}, which the cell does not have")
            record = drafters[state.drafter]
            record.live, record.detail = state.live, state.detail
            if state.live:
                self._keep_if_restarted(record.compilations, state.compilations)
                record.compilations = state.compilations

    @property
    def compilations(self) -> int:
        of_workers = self._compilations_of_departed + sum(record.compilations for record in self)
        return of_workers + sum(each.compilations for each in self.shared_drafters)

    def _keep_if_restarted(self, count_before: int, count: int) -> None:
        """Keep a restarted process's old count: it starts from zero, and the cell's total must not fall."""
        if count < count_before:
            self._compilations_of_departed += count_before
