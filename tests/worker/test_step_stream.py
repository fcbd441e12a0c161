"""How a step stream opens and ends."""

import asyncio
import math

import grpc
import pytest

from tercet.v1 import worker_pb2, worker_pb2_grpc
from tercet.v1.worker_pb2 import Hello, NewBlocks, StepRequest
from tercet_common.protocol import PROTOCOL_VERSION
from tests.support.step_client import HELLO, StepClient, new_sequence
from tests.support.toy_model import BLOCK_BYTES, BLOCK_SIZE, MAX_MODEL_LEN, VOCAB_SIZE, reference_logits

INVALID, UNAVAILABLE = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNAVAILABLE


async def assert_ends(call, code, cause):
    with pytest.raises(grpc.aio.AioRpcError) as ending:
        await call.read()
    assert ending.value.code() == code
    assert cause in ending.value.details()


def open_stream(worker, *requests):
    return worker_pb2_grpc.WorkerServiceStub(worker.channel).Step(iter(requests))


async def assert_serves(client):
    result = await client.step({1: 2}, added=[new_sequence(1, [3, 4])])
    assert result.token_ids == [reference_logits([3, 4])[-1].argmax()]


async def test_the_handshake_gives_the_limits(client):
    info = client.info
    assert (info.protocol_version, info.role) == (PROTOCOL_VERSION, worker_pb2.WORKER_ROLE_BOTH)
    assert (info.weights_fingerprint, info.tokenizer_fingerprint) == ("w", "t")
    assert (info.vocab_size, info.max_model_len, info.max_steps_in_flight) == (VOCAB_SIZE, MAX_MODEL_LEN, 2)
    assert [pool.num_blocks for pool in info.block_pools] == [info.max_num_seqs * MAX_MODEL_LEN // BLOCK_SIZE]
    group = worker_pb2.CacheGroup(
        block_size_tokens=BLOCK_SIZE,
        block_size_bytes=BLOCK_BYTES,
        state_kind="full_attention",
        staging_weight=1,
        dtype="float32",
        layout="toy: 1 x 1 x [4, 1, 2, 32], in pieces of [2, 8]",
    )
    assert (info.cache_groups, info.dtype, info.quantization) == ([group], "float32", "")
    assert (info.input_kinds, info.head_kind) == (["token_ids"], "sample")
    assert not info.HasField("draft_limits")


async def test_a_stream_begins_with_a_hello_of_the_same_version(worker):
    await assert_ends(open_stream(worker), INVALID, "Hello")
    await assert_ends(open_stream(worker, StepRequest(plan={"step_id": 1})), INVALID, "Hello")
    other = StepRequest(hello=Hello(protocol_version=999))
    await assert_ends(open_stream(worker, other), grpc.StatusCode.FAILED_PRECONDITION, "999")


async def test_a_second_scheduler_is_refused_and_harms_nothing(worker, client):
    for _ in range(2):
        await assert_ends(open_stream(worker, HELLO), grpc.StatusCode.ALREADY_EXISTS, "another scheduler")
    await assert_serves(client)


async def test_a_new_stream_starts_empty(worker, client):
    await assert_serves(client)
    assert await client.close() == grpc.StatusCode.OK
    await assert_serves(await StepClient.connect(worker.channel))


async def test_a_stream_dropped_while_it_awaits_masks_frees_the_worker(worker, client):
    await client.send({1: 1}, added=[new_sequence(1, [9], presence_penalty=1)])
    await client.send({1: 1}, awaits_masks=True)
    await client.result()
    client.call.cancel()
    async with asyncio.timeout(30):
        await assert_serves(await StepClient.connect_when_free(worker.channel))


def blocks(*block_ids, counts=None):
    return [NewBlocks(counts=counts or [len(block_ids)], block_ids=block_ids)]


def adding(token_ids=(1, 2, 3), **fields):
    return {"added": [new_sequence(1, token_ids, **fields)]}


def with_spans(*spans):
    new = new_sequence(1, [1, 2, 3])
    for kind, start, length in spans:
        new.spans.add(kind=kind, start=start, length=length)
    return {"added": [new]}


SOUND_PLAN = {"step_id": 1, "sequence_ids": [1], "num_tokens": [3], "new_blocks": blocks(0), **adding()}
BAD_PLANS = [
    ({"step_id": 2}, "step_id"),
    ({"sequence_ids": [], "num_tokens": [], "new_blocks": [NewBlocks()]}, "above 0"),
    ({"num_tokens": [1, 1]}, "same length"),
    ({"sequence_ids": [1, 1], "num_tokens": [1, 1], "new_blocks": blocks(0, counts=[1, 0])}, "two rows"),
    ({"sequence_ids": [2]}, "unknown"),
    ({"removed_sequence_ids": [2]}, "unknown"),
    ({"num_tokens": [0]}, "num_tokens"),
    ({"num_tokens": [4]}, "num_tokens"),
    ({**adding([1] * 25), "num_tokens": [25], "new_blocks": blocks(*range(7))}, "max_num_batched_tokens"),
    ({"new_blocks": []}, "cache group"),
    ({"new_blocks": blocks()}, "too few blocks"),
    ({"new_blocks": blocks(64)}, "outside the pool"),
    ({"new_blocks": blocks(*range(17))}, "more blocks"),
    ({"new_blocks": blocks(0, counts=[2])}, "add up"),
    ({"added": [new_sequence(1, [1, 2, 3])] * 2}, "already added"),
    ({"added": [new_sequence(key, [1, 2, 3]) for key in range(5)]}, "max_num_seqs"),
    ({"max_drafts": [1]}, "max_drafts"),
    ({"burst_tokens": 2}, "burst_tokens"),
    (adding(end_token_ids=[VOCAB_SIZE]), "end_token_ids"),
    (adding(end_token_ids=range(129)), "end_token_ids"),
    (with_spans(("image", 0, 1)), "no input of kind 'image'"),
    (with_spans(("token_ids", 2, 2)), "spans must be in the prompt"),
    (with_spans(("token_ids", 0, 0)), "spans must be in the prompt"),
    (with_spans(("token_ids", 0, 2), ("token_ids", 1, 1)), "spans must be in the prompt"),
    (adding([]), "token_ids"),
    (adding([1] * (MAX_MODEL_LEN + 1)), "token_ids"),
    (adding([1, 2, VOCAB_SIZE]), "token_ids"),
    (adding([1, 2, 2**32 - 1]), "token_ids"),
    (adding(num_prompt_tokens=4), "num_prompt_tokens"),
    (adding(num_computed_tokens=3), "num_computed_tokens"),
    (adding(temperature=math.nan), "temperature"),
    (adding(top_p=1.5), "top_p"),
    (adding(logprobs=21), "logprobs"),
    (adding(stop_token_ids=[VOCAB_SIZE]), "stop_token_ids"),
    (adding(stop_token_ids=range(129)), "stop_token_ids"),
    (adding(bias_token_ids=[VOCAB_SIZE], bias_values=[1]), "bias_token_ids"),
    (adding(bias_token_ids=[1, 1], bias_values=[1, 1]), "distinct"),
    (adding(bias_token_ids=[1]), "bias_values"),
    (adding(bias_token_ids=[1], bias_values=[math.inf]), "bias_values"),
]


@pytest.mark.parametrize(("changes", "cause"), BAD_PLANS, ids=[cause for _, cause in BAD_PLANS])
async def test_a_bad_plan_ends_only_its_stream(worker, client, changes, cause):
    await client.call.write(StepRequest(plan=SOUND_PLAN | changes))
    await assert_ends(client.call, INVALID, cause)
    await assert_serves(await StepClient.connect(worker.channel))


async def test_the_largest_values_of_unbounded_fields_are_served(client):
    most = 2**32 - 1
    new = new_sequence(
        2**64 - 1, [1], epoch=most, choice=most, top_k=most, min_tokens=most, temperature=math.inf
    )
    result = await client.step({new.sequence_id: 1}, added=[new])
    assert (result.sequence_ids, result.epochs, result.num_sampled) == ([new.sequence_id], [most], [1])


async def test_a_step_before_a_bad_plan_is_answered(client):
    await client.send(
        {1: 1}, added=[new_sequence(1, [1] * MAX_MODEL_LEN, num_computed_tokens=MAX_MODEL_LEN - 1)]
    )
    await client.call.write(
        StepRequest(plan={"step_id": 2, "sequence_ids": [1], "num_tokens": [1], "new_blocks": blocks()})
    )
    assert (await client.result()).num_sampled == [1]
    await assert_ends(client.call, INVALID, "max_model_len")


@pytest.mark.parametrize(
    ("make_request", "cause"),
    [
        (lambda client: HELLO, "may follow Hello"),
        (lambda client: StepRequest(plan=client.plan({1: 1})), "unanswered"),
        (lambda client: StepRequest(masks=client.masks(2, {1: [1]})), "not the next"),
        (lambda client: StepRequest(masks=client.masks(1, {2: [1]})), "row of step 1"),
        (lambda client: StepRequest(masks={"step_id": 1, "sequence_ids": [1], "bitmasks": b"1234"}), "bytes"),
    ],
)
async def test_a_bad_message_while_two_steps_await_masks(client, make_request, cause):
    await client.send({1: 1}, added=[new_sequence(1, [1])], awaits_masks=True)
    await client.send({1: 1}, awaits_masks=True)
    await client.call.write(make_request(client))
    await assert_ends(client.call, INVALID, cause)


async def test_heartbeats_come_while_a_step_waits(worker):
    client = await StepClient.connect(worker.channel, heartbeat_interval_ms=5)
    await client.send({1: 1}, added=[new_sequence(1, [1])], awaits_masks=True)
    assert [await client.call.read() for _ in range(3)] == [worker_pb2.StepResponse(heartbeat={})] * 3


async def test_a_stopping_worker_says_so_and_serves_until_the_stream_is_closed(worker, client):
    closing = asyncio.create_task(worker.servicer.close(60))
    assert (await client.call.read()).heartbeat.draining
    await assert_ends(open_stream(worker, HELLO), UNAVAILABLE, "stopping")
    await assert_serves(client)
    assert not closing.done()
    assert await client.close() == grpc.StatusCode.OK
    await asyncio.wait_for(closing, 30)


async def test_a_stopping_worker_keeps_its_deadline(worker, client):
    await client.send({1: 1}, added=[new_sequence(1, [1])])
    await client.send({1: 1}, awaits_masks=True)
    await client.result()
    await worker.servicer.close(0.1)
    assert (await client.call.read()).heartbeat.draining
    await assert_ends(client.call, UNAVAILABLE, "stopping")
