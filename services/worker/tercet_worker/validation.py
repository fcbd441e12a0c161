"""Checks of a scheduler's messages. JAX clamps a bad index silently, so none may reach the device."""

import itertools
from collections.abc import Container, Sequence

from tercet.v1 import worker_pb2
from tercet_common.parallelism import MAX_DEVICES
from tercet_common.protocol import BLOCK_HASH_BYTES
from tercet_worker.capacity import Capacity
from tercet_worker.errors import ProtocolError
from tercet_worker.kv_transfer.parts import CacheLayout, Placement

type TransferMessage = worker_pb2.Offer | worker_pb2.Pull | worker_pb2.Save


def check_plan(plan: worker_pb2.Plan, step_id: int, capacity: Capacity) -> None:
    if plan.step_id != step_id:
        raise ProtocolError(f"step_id must be {step_id}, not {plan.step_id}")
    if len(plan.new_blocks) != len(capacity.groups):
        raise ProtocolError(
            f"new_blocks must have an entry for each cache group: {len(capacity.groups)}, "
            f"not {len(plan.new_blocks)}"
        )
    num_rows = len(plan.sequence_ids)
    for new_blocks, num_blocks in zip(plan.new_blocks, capacity.blocks_by_group, strict=True):
        if not 0 < num_rows == len(plan.num_tokens) == len(new_blocks.counts):
            raise ProtocolError("sequence_ids, num_tokens and counts must have the same length, above 0")
        if sum(new_blocks.counts) != len(new_blocks.block_ids):
            raise ProtocolError("counts must add up to the number of block_ids")
        if (block_id := max(new_blocks.block_ids, default=-1)) >= num_blocks:
            raise ProtocolError(f"block {block_id} is outside the pool of {num_blocks}")
    if plan.views and not (capacity.features and capacity.features.view_buckets):
        raise ProtocolError("the model has no tower, so a plan may have no views")
    if len(set(plan.sequence_ids)) != num_rows:
        raise ProtocolError("a sequence has two rows")


def lookahead_tokens(plan: worker_pb2.Plan, capacity: Capacity) -> Sequence[int]:
    """Check and return how many tokens each row may keep after its first. It is empty if no row may."""
    num_rows = len(plan.sequence_ids)
    if plan.burst_tokens > 1:
        check_range("burst_tokens", plan.burst_tokens, 0, capacity.max_burst_tokens)
        check_range("the number of a burst's rows", num_rows, 1, capacity.burst_rows)
        check_budget(num_rows * plan.burst_tokens, 0, capacity)
        if plan.awaits_masks or plan.max_drafts:
            raise ProtocolError("a burst can neither await masks nor verify drafts")
        return [plan.burst_tokens - 1] * num_rows
    if max_drafts := plan.max_drafts:
        if len(max_drafts) != num_rows:
            raise ProtocolError("max_drafts must be empty, or have an entry for each row")
        check_range("each of max_drafts", max(max_drafts), 0, capacity.max_drafts_per_row)
    return max_drafts


def check_budget(num_tokens: int, max_drafts: int, capacity: Capacity) -> None:
    """Check the totals of one data-parallel rank's rows in a plan."""
    check_range("the sum of max_drafts", max_drafts, 0, capacity.max_drafts_per_step)
    if num_tokens + max_drafts > capacity.max_num_batched_tokens:
        raise ProtocolError(f"the plan is past max_num_batched_tokens, {capacity.max_num_batched_tokens}")


def check_new_sequence(
    new: worker_pb2.NewSequence, capacity: Capacity, num_drafters: int, filled_lora_slots: Container[int]
) -> None:
    check_range("the number of token_ids", len(new.token_ids), 1, capacity.max_model_len)
    check_range("num_prompt_tokens", new.num_prompt_tokens, 1, len(new.token_ids))
    check_range("num_computed_tokens", new.num_computed_tokens, 0, len(new.token_ids) - 1)
    check_range("data_rank", new.data_rank, 0, capacity.num_dp_ranks - 1)
    if len(new.skipped_blocks) not in (0, len(capacity.groups)):
        raise ProtocolError("skipped_blocks must be empty, or have an entry for each cache group")
    for count, group in zip(new.skipped_blocks, capacity.groups, strict=False):
        most = group.state.max_skipped_blocks(new.num_computed_tokens, capacity.block_size)
        check_range("each of skipped_blocks", count, 0, most)
    check_token_ids("token_ids", new.token_ids, capacity.vocab_size)
    if new.HasField("drafter") and new.drafter >= num_drafters:
        raise ProtocolError(f"drafter {new.drafter} is not among the stream's {num_drafters}")
    if new.HasField("adapter_slot") and new.adapter_slot not in filled_lora_slots:
        raise ProtocolError(f"adapter_slot {new.adapter_slot} has not been filled")


def transfer_blocks(transfer: TransferMessage, capacity: Capacity) -> list[list[int]]:
    """Check a transfer, and return its blocks for each KV cache group.

    An Offer from the tiers has no ids, so zeros stand for its blocks.
    """
    owner = f"transfer {transfer.transfer_id}'s"
    check_range(f"{owner} data_rank", transfer.data_rank, 0, capacity.num_dp_ranks - 1)
    if isinstance(transfer, worker_pb2.Offer) and transfer.hashes:
        if transfer.block_ids:
            raise ProtocolError(f"{owner} hashes take the place of its block_ids")
        counts = _group_counts(transfer, len(transfer.hashes) // BLOCK_HASH_BYTES, capacity)
        return [[0] * count for count in counts]
    name, left = f"{owner} block_ids", iter(transfer.block_ids)
    counts = _group_counts(transfer, len(transfer.block_ids), capacity)
    by_group = [list(itertools.islice(left, count)) for count in counts]
    for block_ids, num_blocks in zip(by_group, capacity.blocks_by_group, strict=True):
        check_range(f"each of {name}", max(block_ids, default=0), 0, num_blocks - 1)
        if len(set(block_ids)) != len(block_ids):
            raise ProtocolError(f"{name} must be distinct")
    return by_group


def _group_counts(transfer: TransferMessage, total: int, capacity: Capacity) -> Sequence[int]:
    owner, counts = f"transfer {transfer.transfer_id}'s", transfer.group_counts or [total]
    if (len(counts), sum(counts)) != (len(capacity.groups), total):
        raise ProtocolError(f"{owner} group_counts must divide its block_ids among the cache groups")
    is_of_one_sequence = not isinstance(transfer, worker_pb2.Save)
    most = capacity.blocks_per_sequence if is_of_one_sequence else max(capacity.blocks_by_group)
    check_range(f"the number of {owner} block_ids", max(counts), 1, most)
    if is_of_one_sequence and any(counts[group] > 1 for group in capacity.whole_state_groups):
        raise ProtocolError(f"{owner} block_ids must have at most one recurrent state")
    return counts


def transfer_hashes(transfer: TransferMessage, block_ids: list[list[int]]) -> list[list[bytes]]:
    """Check and return the hashes of a transfer's blocks, for each group. It is empty if there are none."""
    if not (transfer.hashes or isinstance(transfer, worker_pb2.Save)):
        return []
    name = f"transfer {transfer.transfer_id}'s hashes"
    if len(hashes := split_hashes(name, transfer.hashes)) != sum(map(len, block_ids)):
        raise ProtocolError(f"{name} must have one for each block")
    left = iter(hashes)
    return [list(itertools.islice(left, len(own))) for own in block_ids]


def split_hashes(name: str, joined: bytes) -> list[bytes]:
    if len(joined) % BLOCK_HASH_BYTES:
        raise ProtocolError(f"{name} must be {BLOCK_HASH_BYTES} bytes each")
    return [joined[start : start + BLOCK_HASH_BYTES] for start in range(0, len(joined), BLOCK_HASH_BYTES)]


def peer_placement(transfer: TransferMessage, layout: CacheLayout) -> Placement:
    """Check and return the placement of a transfer's other end. Its `data_rank` has been checked."""
    if isinstance(transfer, worker_pb2.Save) or not transfer.HasField("peer_placement"):
        return layout.placements[transfer.data_rank]
    name, placement = (
        f"transfer {transfer.transfer_id}'s peer_placement",
        Placement.decode(transfer.peer_placement),
    )
    shards, stages, hosts = placement
    check_range(f"the number of devices in {name}", len(hosts), 1, MAX_DEVICES)
    check_range(f"each host in {name}", max(hosts), 0, MAX_DEVICES - 1)
    if not shards or any(max(shards, each.num_heads) % min(shards, each.num_heads) for each in layout.layers):
        raise ProtocolError(f"{name} has {shards} shards, which do not suit the model's heads")
    if len(stages) != len(layout.layers) or len(hosts) % shards or max(stages) >= len(hosts) // shards:
        raise ProtocolError(f"{name} must give each layer a stage, and each of a stage's shards a host")
    return placement


def check_token_ids(name: str, token_ids: Sequence[int], vocab_size: int) -> None:
    check_range(f"each of {name}", max(token_ids, default=0), 0, vocab_size - 1)


def check_range(name: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:
        raise ProtocolError(f"{name} must be from {lowest} to {highest}, not {value}")
