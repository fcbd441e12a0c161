"""Translates between the core's types and the messages of the step stream."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

from tercet.v1 import worker_pb2
from tercet_common.protocol import BLOCK_HASH_BYTES, FEATURE_BLOCK_SIZE
from tercet_scheduler.core import kinds
from tercet_scheduler.core.encoder.image_loads import ImageCommand, LoadImage
from tercet_scheduler.core.heads import Head
from tercet_scheduler.core.inputs.images import Tower
from tercet_scheduler.core.kv_transfers import EndTransfer, Offer, TransferCommand, can_transfer
from tercet_scheduler.core.lookahead import Lookahead
from tercet_scheduler.core.lookahead.bursts import Bursts
from tercet_scheduler.core.lookahead.drafts import Drafts
from tercet_scheduler.core.lora_slots import SlotFill
from tercet_scheduler.core.step import ProtocolError, StepPlan, StepResult
from tercet_scheduler.core.tiers import Tier
from tercet_scheduler.core.tiers.index import TierChange
from tercet_scheduler.core.tiers.saves import Save, SaveCommand, Touch
from tercet_scheduler.core.worker_capacity import KVCacheGroup, Role, WorkerCapacity
from tercet_scheduler.engine.interface import Score

_ROLES = {
    worker_pb2.WORKER_ROLE_BOTH: Role.BOTH,
    worker_pb2.WORKER_ROLE_PREFILL: Role.PREFILL,
    worker_pb2.WORKER_ROLE_DECODE: Role.DECODE,
}
_TIERS = {worker_pb2.TIER_HOST: Tier.HOST, worker_pb2.TIER_DISK: Tier.DISK}
_MAX_MILLISECONDS = 2**32 - 1


def milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds * 1000, _MAX_MILLISECONDS))


def input_kinds(info: worker_pb2.WorkerInfo) -> tuple[str, ...]:
    return tuple(info.input_kinds) or ("token_ids",)


def head_kind(info: worker_pb2.WorkerInfo) -> str:
    return info.head_kind or "sample"


def decode_tower(info: worker_pb2.WorkerInfo) -> Tower | None:
    return Tower(*(getattr(info.tower, name) for name in Tower._fields)) if info.HasField("tower") else None


def decode_capacity(
    info: worker_pb2.WorkerInfo, *, has_drafters: bool = False, has_adapters: bool = False
) -> WorkerCapacity:
    """Read a worker's handshake. Raise a ProtocolError that names what this scheduler cannot work with."""
    for kind in input_kinds(info):
        _look_up(kinds.INPUTS, "input", kind)
    groups = _decode_groups(info)
    if info.role not in _ROLES:
        raise ProtocolError(f"it has role {info.role}, which this scheduler does not know")
    lora = info.lora_limits
    if has_adapters and not info.HasField("lora_limits"):
        raise ProtocolError("the cell serves adapters, and it was started without --enable-lora")
    if info.HasField("lora_limits") and not (lora.targets and 0 < lora.num_slots <= lora.max_held_adapters):
        raise ProtocolError("it must have layers for adapters to change, and hold one for each of its slots")
    if info.tower.max_view_features > info.tower.num_cache_blocks * FEATURE_BLOCK_SIZE:
        raise ProtocolError("its encoder cache must hold its largest view")
    capacity = WorkerCapacity(
        role=_ROLES[info.role],
        num_dp_ranks=len(info.block_pools),
        num_stages=info.pipeline_stages or 1,
        groups=groups,
        head=_decode_head(info),
        block_size=info.cache_groups[0].block_size_tokens,
        max_model_len=info.max_model_len,
        max_num_seqs=info.max_num_seqs,
        max_num_batched_tokens=info.max_num_batched_tokens,
        max_steps_in_flight=info.max_steps_in_flight,
        staging_blocks=info.staging_blocks,
        staging_unit_blocks=info.staging_unit_blocks or 1,
        placements=tuple(pool.placement.SerializeToString() for pool in info.block_pools),
        lookaheads=tuple(_decode_lookaheads(info, groups, has_drafters)),
        num_lora_slots=lora.num_slots,
        max_held_adapters=lora.max_held_adapters,
        num_feature_blocks=info.tower.num_cache_blocks,
        block_fingerprint=info.block_fingerprint,
        tier_bytes=_decode_tiers(info),
        tier_ranks=tuple(pool.tier_rank for pool in info.block_pools),
    )
    sizes = capacity.block_size, info.max_num_seqs, info.max_num_batched_tokens, info.max_steps_in_flight
    if 0 in sizes or not capacity.kv_cache_tokens:
        raise ProtocolError(f"it can run nothing: {capacity}")
    if capacity.max_steps_in_flight < capacity.num_stages:
        raise ProtocolError("it allows fewer steps in flight than it has pipeline stages")
    if capacity.tier_bytes and not can_transfer(capacity, capacity):
        raise ProtocolError("it has tiers, and no staging for their blocks")
    return capacity


def _decode_tiers(info: worker_pb2.WorkerInfo) -> dict[Tier, int]:
    if unknown := [each.tier for each in info.tiers if each.tier not in _TIERS]:
        raise ProtocolError(f"it has tier {unknown[0]}, which this scheduler does not know")
    ranks = [pool.tier_rank for pool in info.block_pools]
    if any(ranks.index(rank) != rank for rank in ranks):
        raise ProtocolError("each tier_rank must be the first of the ranks that have it")
    return {_TIERS[each.tier]: each.size_bytes for each in info.tiers}


def _look_up[Kind](table: Mapping[str, Kind], part: str, name: str) -> Kind:
    if name not in table:
        raise ProtocolError(
            f"its model has the {part} {name[:100]!r}, and this scheduler knows only {', '.join(table)}"
        )
    return table[name]


def _decode_head(info: worker_pb2.WorkerInfo) -> Head:
    try:
        return _look_up(kinds.HEADS, "head", head_kind(info)).of(info.head_info)
    except ValueError as error:
        raise ProtocolError(f"its head_info cannot be read: {error}") from None


def _decode_lookaheads(
    info: worker_pb2.WorkerInfo, groups: Sequence[KVCacheGroup], has_drafters: bool
) -> Iterator[Lookahead]:
    if has_drafters:
        if not info.HasField("draft_limits"):
            raise ProtocolError("the cell has drafters, and it was started without --speculative")
        for group, declared in zip(groups, info.cache_groups, strict=True):
            if not group.manager.can_reject_drafts:
                raise ProtocolError(
                    f"the cell has drafters, and {declared.state_kind!r} state cannot undo a draft"
                )
        limits = info.draft_limits
        yield Drafts(limits.max_drafts_per_row, limits.max_drafts_per_step, limits.doubling_tokens)
    if info.burst_limits.max_tokens > 1:
        if len(info.block_pools) > 1 or info.pipeline_stages > 1:
            raise ProtocolError("it cannot run bursts with data ranks or pipeline stages")
        yield Bursts(info.burst_limits.max_rows, info.burst_limits.max_tokens, ends_at_probes=has_drafters)


def _state_kind(group: worker_pb2.CacheGroup) -> str:
    return group.state_kind or ("sliding_window" if group.window_tokens else "full_attention")


def _decode_groups(info: worker_pb2.WorkerInfo) -> tuple[KVCacheGroup, ...]:
    if len({group.block_size_tokens for group in info.cache_groups}) != 1:
        raise ProtocolError("it must have cache groups, all of one block size")
    pools = {(pool.num_blocks, *pool.later_num_blocks) for pool in info.block_pools}
    if len(pools) != 1:
        raise ProtocolError("it must have a block pool for each data rank, all of one size")
    if len(sizes := pools.pop()) != len(info.cache_groups):
        raise ProtocolError("its block pools must have a size for each cache group")
    for group in info.cache_groups:
        if group.state_kind in ("sliding_window", "chunked_attention") and not group.window_tokens:
            raise ProtocolError(f"its {group.state_kind} state must have window_tokens")
        if group.save_interval_tokens % (group.block_size_tokens or 1):
            raise ProtocolError("its save_interval_tokens must be a multiple of its block size")
    return tuple(
        KVCacheGroup(
            kind=_state_kind(group),
            manager=_look_up(kinds.STATES, "state", _state_kind(group)),
            window=group.window_tokens,
            num_blocks=size,
            save_interval=group.save_interval_tokens,
            staging_weight=group.staging_weight or 1,
            block_bytes=group.block_size_bytes or 1,
        )
        for group, size in zip(info.cache_groups, sizes, strict=True)
    )


def encode_plan(
    plan: StepPlan,
    head_fields_of: Callable[[int], Mapping[str, Any]],
    *,
    awaits_masks: bool,
    num_drafters: int = 0,
) -> worker_pb2.StepRequest:
    """`head_fields_of` gives a sequence's `sampling` and `head_params`, by its id."""
    request = worker_pb2.StepRequest()
    message = request.plan
    message.step_id = plan.step_id
    message.awaits_masks = awaits_masks
    message.timeout_factor = plan.timeout_factor
    message.removed_sequence_ids.extend(plan.removed_sequence_ids)
    message.sequence_ids.extend(plan.sequence_ids)
    message.num_tokens.extend([row.num_tokens for row in plan.rows])
    if isinstance(plan.lookahead, Drafts):
        message.max_drafts.extend([row.num_lookahead_tokens for row in plan.rows])
    elif isinstance(plan.lookahead, Bursts):
        message.burst_tokens = 1 + plan.rows[0].num_lookahead_tokens
    for group in range(len(plan.rows[0].new_blocks)):
        by_row = [row.new_blocks[group] for row in plan.rows]
        message.new_blocks.add(counts=list(map(len, by_row)), block_ids=list(chain(*filter(None, by_row))))
    for row in plan.rows:
        if row.is_new:
            sequence = row.allocation.sequence
            spans = (kind.for_worker(span, row.start) for span, _, kind in sequence.spans)
            message.added.add(
                sequence_id=sequence.id,
                epoch=row.allocation.epoch,
                data_rank=row.allocation.dp_rank,
                token_ids=sequence.token_ids,
                num_prompt_tokens=sequence.num_prompt_tokens,
                num_computed_tokens=row.start,
                skipped_blocks=[table.first for table in row.allocation.tables],
                spans=[span._asdict() for span in spans if span],
                drafter=sequence.id % num_drafters if num_drafters else None,
                cache_scope=sequence.cache_scope if num_drafters else None,
                adapter_slot=row.allocation.lora_slot,
                traceparent=sequence.traceparent,
                end_token_ids=sequence.stop_token_ids,
                **head_fields_of(sequence.id),
            )
    for allocation, view, block_ids, image_id in plan.views:
        message.views.add(
            sequence_id=allocation.sequence.id,
            start=view.start,
            end=view.end,
            block_ids=block_ids,
            image_id=image_id,
            index=view.index,
        )
    return request


def encode_image_command(command: ImageCommand) -> worker_pb2.StepRequest:
    if isinstance(command, LoadImage):
        return worker_pb2.StepRequest(load_image=worker_pb2.LoadImage(**command._asdict()))
    return worker_pb2.StepRequest(drop_image=worker_pb2.DropImage(**command._asdict()))


def encode_fills(fills: Sequence[SlotFill]) -> Iterator[worker_pb2.StepRequest]:
    """Yield one message at a time, so that a large adapter is never copied whole."""
    for slot, adapter, is_held, dropped_digest in fills:
        for part in () if is_held else adapter.parts:
            yield worker_pb2.StepRequest(adapter_part=worker_pb2.AdapterPart(**part._asdict()))
        fill = worker_pb2.FillSlot(slot=slot, adapter_id=adapter.digest, dropped_adapter_id=dropped_digest)
        yield worker_pb2.StepRequest(fill_slot=fill)


def encode_transfer(command: TransferCommand | SaveCommand, timeout_seconds: float) -> worker_pb2.StepRequest:
    if isinstance(command, EndTransfer):
        return worker_pb2.StepRequest(end_transfer=worker_pb2.EndTransfer(**command._asdict()))
    if isinstance(command, Touch):
        touch = worker_pb2.Touch(data_rank=command.dp_rank, hashes=b"".join(command.hashes))
        return worker_pb2.StepRequest(touch=touch)
    common: dict[str, Any] = {
        "transfer_id": command.transfer_id,
        "data_rank": command.dp_rank,
        "block_ids": chain(*command.blocks),
        "group_counts": [len(own) for own in command.blocks or command.hashes or ()],
        "hashes": b"".join(chain(*command.hashes or ())),
    }
    if isinstance(command, Save):
        return worker_pb2.StepRequest(save=worker_pb2.Save(**common))
    common["peer_placement"] = worker_pb2.KVPlacement.FromString(command.peer_placement)
    timeout_ms = milliseconds(min(timeout_seconds, command.max_seconds))
    if isinstance(command, Offer):
        offer = worker_pb2.Offer(
            sequence_id=command.sequence_id,
            sequence_stays=command.sequence_stays,
            peer=command.peer,
            timeout_ms=timeout_ms if command.hashes else 0,
            **common,
        )
        return worker_pb2.StepRequest(offer=offer)
    return worker_pb2.StepRequest(
        pull=worker_pb2.Pull(address=command.address, timeout_ms=timeout_ms, **common)
    )


def decode_tier_changes(report: worker_pb2.TierReport, capacity: WorkerCapacity) -> list[TierChange]:
    changes, size = [], BLOCK_HASH_BYTES
    for change in report.changes:
        tier, joined = _TIERS.get(change.tier), change.hashes
        if tier is None or tier not in capacity.tier_bytes or change.tier_rank not in capacity.tier_ranks:
            raise ProtocolError("it reported on a tier that it does not have")
        if change.group >= len(capacity.groups) or len(joined) % size:
            raise ProtocolError("it reported blocks that are not whole hashes of one of its cache groups")
        hashes = [joined[start : start + size] for start in range(0, len(joined), size)]
        changes.append(TierChange(tier, change.tier_rank, change.group, hashes, change.removed))
    return changes


def decode_seconds(answer: worker_pb2.Offered | worker_pb2.Pulled) -> float:
    if not 0 <= answer.fetch_seconds < math.inf:
        raise ProtocolError(f"it says that transfer {answer.transfer_id} took {answer.fetch_seconds} s")
    return answer.fetch_seconds


def decode_result(result: worker_pb2.Result, vocab_size: int) -> StepResult:
    num_rows = len(result.sequence_ids)
    token_ids = _split_sampled(result, vocab_size)
    num_drafted = list(result.num_drafted[:]) or [0] * num_rows
    if not len(result.epochs) == len(token_ids) == len(num_drafted) == num_rows:
        raise ProtocolError(f"the arrays of step {result.step_id} differ in length")
    failed_rows = {each.row: each.num_good_tokens for each in result.failed_rows}
    sequence_ids, epochs = list(result.sequence_ids[:]), list(result.epochs[:])
    return StepResult(
        result.step_id, sequence_ids, epochs, token_ids, num_drafted, failed_rows, result.values or {}
    )


def decode_drafts(drafts: worker_pb2.Drafts, plan: StepPlan | None, vocab_size: int) -> dict[int, list[int]]:
    """Return the drafts of the oldest plan in flight, by sequence id."""
    if plan is None or (drafts.step_id, len(drafts.counts)) != (plan.step_id, len(plan.rows)):
        raise ProtocolError(f"the drafts of step {drafts.step_id} were not the ones due")
    if any(count > row.num_lookahead_tokens for count, row in zip(drafts.counts, plan.rows, strict=True)):
        raise ProtocolError(f"step {drafts.step_id} has more drafts than were planned")
    token_ids = _split_tokens(drafts.token_ids, drafts.counts, vocab_size)
    return dict(zip(plan.sequence_ids, token_ids, strict=True))


def _split_sampled(result: worker_pb2.Result, vocab_size: int) -> Sequence[Sequence[int]]:
    token_ids, counts = result.token_ids[:], result.num_sampled[:]
    if counts.count(1) == len(counts) == len(token_ids) and max(token_ids, default=0) < vocab_size:
        return list(zip(token_ids))  # Most steps give each row one token.
    return _split_tokens(token_ids, counts, vocab_size)


def _split_tokens(packed: Sequence[int], counts: Sequence[int], vocab_size: int) -> list[list[int]]:
    # Protobuf copies a slice several times as fast as it iterates.
    token_ids, bounds = list(packed[:]), list(accumulate(counts[:], initial=0))
    if bounds[-1] != len(token_ids):
        raise ProtocolError("it sent token counts that do not add up to its tokens")
    if max(token_ids, default=0) >= vocab_size:
        raise ProtocolError("it sent a token outside the vocabulary")
    return [token_ids[start:end] for start, end in pairwise(bounds)]


def decode_scores(message: worker_pb2.Logprobs) -> list[Score]:
    count = len(message.logprobs)
    width = len(message.top_token_ids) // max(count, 1)
    top_lengths = {len(message.top_token_ids), len(message.top_logprobs)}
    if len(message.ranks) != count or top_lengths != {count * width}:
        raise ProtocolError(f"the logprobs of sequence {message.sequence_id} differ in length")
    tops = [slice(index * width, (index + 1) * width) for index in range(count)]
    return [
        Score(logprob, rank, message.top_token_ids[top], message.top_logprobs[top])
        for logprob, rank, top in zip(message.logprobs, message.ranks, tops, strict=True)
    ]
