"""Translates between the core's types and the messages of the step stream."""

from collections.abc import Callable

from tercet.v1 import worker_pb2
from tercet_scheduler.core.replica import Capacity
from tercet_scheduler.core.step import Plan, ProtocolError, RowResult
from tercet_scheduler.engine.interface import Score


def decode_capacity(info: worker_pb2.WorkerInfo) -> Capacity:
    if len(info.block_pools) != 1 or len(info.cache_groups) != 1:
        raise ProtocolError("this scheduler drives only workers with one block pool and one cache group")
    capacity = Capacity(
        num_blocks=info.block_pools[0].num_blocks,
        block_size=info.cache_groups[0].block_size_tokens,
        max_num_seqs=info.max_num_seqs,
        max_num_batched_tokens=info.max_num_batched_tokens,
        max_steps_in_flight=info.max_steps_in_flight,
    )
    if 0 in vars(capacity).values():
        raise ProtocolError(f"it can run nothing: {capacity}")
    return capacity


def encode_plan(
    plan: Plan, sampling_of: Callable[[int], worker_pb2.SamplingParams], *, awaits_masks: bool
) -> worker_pb2.StepRequest:
    request = worker_pb2.StepRequest()
    message = request.plan
    message.step_id = plan.step_id
    message.awaits_masks = awaits_masks
    message.removed_sequence_ids.extend(plan.removed_sequence_ids)
    message.sequence_ids.extend([row.placement.sequence.id for row in plan.rows])
    message.num_tokens.extend([row.num_tokens for row in plan.rows])
    message.new_blocks.add(
        counts=[len(row.new_blocks) for row in plan.rows],
        block_ids=[block for row in plan.rows for block in row.new_blocks],
    )
    for row in plan.rows:
        if row.admits:
            sequence = row.placement.sequence
            message.added.add(
                sequence_id=sequence.id,
                epoch=row.placement.epoch,
                token_ids=sequence.token_ids,
                num_prompt_tokens=sequence.num_prompt_tokens,
                num_computed_tokens=row.start,
                sampling=sampling_of(sequence.id),
            )
    return request


def decode_rows(result: worker_pb2.Result, vocab_size: int) -> list[RowResult]:
    token_ids = list(result.token_ids)
    num_rows = len(result.sequence_ids)
    if (len(result.epochs), len(result.num_sampled), sum(result.num_sampled)) != (
        num_rows,
        num_rows,
        len(token_ids),
    ):
        raise ProtocolError(f"the arrays of step {result.step_id} differ in length")
    if max(token_ids, default=0) >= vocab_size:
        raise ProtocolError(f"step {result.step_id} sampled a token outside the vocabulary")
    rows = []
    start = 0
    for sequence_id, epoch, count in zip(result.sequence_ids, result.epochs, result.num_sampled, strict=True):
        rows.append(RowResult(sequence_id, epoch, token_ids[start : start + count]))
        start += count
    return rows


def decode_scores(message: worker_pb2.Logprobs) -> list[Score]:
    count = len(message.logprobs)
    width = len(message.top_token_ids) // max(count, 1)
    if (len(message.ranks), len(message.top_token_ids), len(message.top_logprobs)) != (
        count,
        count * width,
        count * width,
    ):
        raise ProtocolError(f"the logprobs of sequence {message.sequence_id} differ in length")
    tops = [slice(index * width, (index + 1) * width) for index in range(count)]
    return [
        Score(logprob, rank, message.top_token_ids[top], message.top_logprobs[top])
        for logprob, rank, top in zip(message.logprobs, message.ranks, tops, strict=True)
    ]
