"""Hand-overs between two workers in this process."""

import asyncio
import functools
import socket

import grpc
import jax
import pytest

from tercet.v1.worker_pb2 import Offered
from tercet_runtime import compilation_counter
from tercet_worker.kv_transfer import addresses, servers
from tercet_worker.kv_transfer.addresses import reach
from tests.support.step_client import StepClient, new_sequence
from tests.support.toy_model import BLOCK_BYTES, BLOCK_SIZE, MAX_MODEL_LEN, toy_replica, toy_settings
from tests.worker.cases import (
    OPTIONS,
    PROMPT,
    assert_continues,
    expected_output,
    hand_over,
    prefill,
    sequence_with,
    tokens_of,
)
from tests.worker.conftest import serving
from tests.worker.test_step_stream import INVALID, assert_ends, assert_serves

on_both_paths = pytest.mark.parametrize("kv_transfer", ["direct", "auto"], ids=["direct", "encrypted"])


@pytest.fixture
def kv_transfer():
    return "direct"


@pytest.fixture(scope="module")
def replica_with(compiled, certificates):
    """Every one has certificates, so its `kv_transfer` alone chooses the path."""
    credentials = {"cell_key": "key", "cell_tls_dir": str(certificates / "worker")}
    return functools.cache(
        lambda **settings: toy_replica(toy_settings(**credentials, **settings), cache=compiled)
    )


@pytest.fixture
def replica(replica_with, kv_transfer):
    return replica_with(kv_transfer=kv_transfer)


@pytest.fixture
def other_replica(replica_with, kv_transfer):
    """On every interface as far as it knows, so that Hello gives its address."""
    return replica_with(kv_transfer=kv_transfer, host="0.0.0.0", role="decode")


@pytest.fixture
def source(client):
    return client


@pytest.fixture
async def other(other_replica):
    async with serving(other_replica) as worker:
        yield worker


@pytest.fixture
async def target(other):
    return await StepClient.connect(other.channel, worker_host="127.0.0.1")


def staged_arrays():
    return [array for array in jax.live_arrays() if array.ndim == 6]


@on_both_paths
@pytest.mark.parametrize("length", [1, 3, 4, 5, 31, 32, 33, 45, 57])
async def test_tokens_and_logprob_bits_are_those_of_one_worker(source, target, length):
    prompt, options = (PROMPT * 6)[:length], OPTIONS[length % len(OPTIONS)] | {"logprobs": 3}
    before = compilation_counter.count()
    first = await prefill(source, sequence_with(1, prompt, options))
    pulled, block_ids = await hand_over(source, target, 1)
    moved = sequence_with(1, [*prompt, first], options, num_prompt_tokens=length, num_computed_tokens=length)
    there = [await target.step({1: 1}, added=[moved], prefixes={1: block_ids}), *await target.decode([1], 5)]
    here = await source.decode([1], 6)

    assert [result.logprobs for result in there] == [result.logprobs for result in here]
    del options["logprobs"]
    assert [first, *tokens_of(there)[1]] == expected_output(prompt, 7, options)
    assert pulled.size_bytes == -(-length // BLOCK_SIZE) * BLOCK_BYTES
    assert compilation_counter.count() == before


@pytest.mark.parametrize("options", OPTIONS)
async def test_output_from_before_the_move_counts_for_penalties_and_min_tokens(source, target, options):
    output = expected_output(PROMPT, 9, options)
    await prefill(source, sequence_with(1, PROMPT, options))
    await source.decode([1], 1)
    _, block_ids = await hand_over(source, target, 1)
    moved = sequence_with(1, PROMPT + output[:2], options, num_prompt_tokens=10, num_computed_tokens=11)
    results = [
        await target.step({1: 1}, added=[moved], prefixes={1: block_ids}),
        *await target.decode([1], 6),
    ]
    assert tokens_of(results)[1] == output[2:]


async def test_a_hand_over_after_an_idle_time_goes_through_new_servers(source, target, monkeypatch):
    connected = []
    monkeypatch.setattr(addresses, "reach", lambda *args: connected.append(args[0]) or reach(*args))
    monkeypatch.setattr(servers, "IDLE_SECONDS", 0)
    for sequence_id in (1, 2):
        await prefill(source, new_sequence(sequence_id, PROMPT))
        offered, block_ids = await source.offer(sequence_id), target.take_blocks(3)
        await asyncio.sleep(0.7)  # A sweep drops both sides' servers, though the offer holds on to its own.
        assert not (await target.pull(offered, block_ids)).error
        await assert_continues(target, sequence_id, PROMPT, block_ids)
    assert len(set(connected)) == 2


@on_both_paths
async def test_only_missing_blocks_move_and_padding_is_written_nowhere(source, target):
    await prefill(source, new_sequence(1, PROMPT))
    await prefill(target, new_sequence(2, PROMPT[:8]))
    # The blocks that padding would reach if its id were clamped, wrapped or zero.
    edges = [0, target.info.block_pools[0].num_blocks - 1]
    assert not {*edges} & {*target.blocks[2]}
    await target.step({3: 8}, added=[new_sequence(3, PROMPT[2:])], prefixes={3: edges})
    block_ids = target.take_blocks(1)
    assert not (await target.pull(await source.offer(1, source.blocks[1][2:]), block_ids)).error
    await assert_continues(target, 1, PROMPT, target.blocks[2] + block_ids)
    await assert_continues(target, 4, PROMPT[2:], edges)


@on_both_paths
async def test_the_copy_is_taken_after_a_waiting_plan_and_before_a_later_one(source, target):
    await source.send({1: 5}, added=[new_sequence(1, PROMPT)], awaits_masks=True)
    await source.send({1: 5})
    block_ids = list(source.blocks[1])
    await source.write(offer={"transfer_id": 1, "sequence_id": 1, "block_ids": block_ids})
    await source.send_masks(1, {})
    await source.result(), await source.result()
    await source.step({2: 12}, removed=[1], added=[new_sequence(2, [7] * 12)], prefixes={2: block_ids})
    assert not (await target.pull(await source.read("offered"), block_ids)).error
    await assert_continues(target, 1, PROMPT, block_ids)


@on_both_paths
async def test_the_write_comes_after_an_earlier_plan_that_uses_its_blocks(source, target):
    await prefill(source, new_sequence(1, PROMPT))
    await target.send({2: 1}, added=[new_sequence(2, [7] * 12)], awaits_masks=True)
    await target.send({2: 11})
    await target.send_pull(await source.offer(1), target.blocks[2])
    await asyncio.sleep(0.2)  # For the blocks to arrive.
    await target.send_masks(1, {})
    await target.result(), await target.result()
    assert not (await target.read("pulled")).error
    await assert_continues(target, 1, PROMPT, target.blocks[2])


@on_both_paths
@pytest.mark.parametrize("cause", ["ended", "more than 100 ms", "deleted"])
async def test_a_pull_that_does_not_succeed_never_writes(source, target, cause, kv_transfer):
    await prefill(source, new_sequence(1, [7] * 12))
    await prefill(target, new_sequence(2, PROMPT))
    offered = await source.offer(1)
    if cause == "deleted":
        await source.end(offered)
        await source.step({1: 1})
        cause = "deleted" if kv_transfer == "direct" else "not on offer"
    step_id = await target.send({3: 1}, added=[new_sequence(3, [1])], awaits_masks=True)
    await target.send_pull(offered, target.blocks[2], 100 if "100" in cause else 60_000)
    if cause == "ended":
        await target.end(offered)
    assert cause in (await target.read("pulled")).error
    await target.send_masks(step_id, {})
    await target.result()
    await asyncio.sleep(0.05)
    await assert_continues(target, 1, PROMPT, target.blocks[2])


async def test_an_offer_ended_before_its_turn_is_answered(source):
    await source.send({1: 1}, added=[new_sequence(1, [1])], awaits_masks=True)
    await source.write(offer={"transfer_id": 1, "sequence_id": 1, "block_ids": [0]})
    await source.write(end_transfer={"transfer_id": 1})
    await source.write(end_transfer={"transfer_id": 2})
    await source.send_masks(1, {})
    assert await source.read("offered") == Offered(transfer_id=1, error="the transfer was ended")


async def test_staging_is_bounded_and_freed(worker, source):
    await assert_serves(source)
    whole = range(MAX_MODEL_LEN // BLOCK_SIZE)  # A quarter of the bound.
    offers = [await source.offer(1, whole, peer) for peer in "aabcd"]
    assert ["staging memory" in offered.error for offered in offers] == [False] * 4 + [True]
    assert offers[0].address == offers[1].address != offers[2].address
    staged = staged_arrays()
    await source.end(offers[0], failed=True)
    await source.end(offers[1])
    assert (await source.offer(1, whole, "a")).address not in ("", offers[0].address)
    assert sum(array.is_deleted() for array in staged) == 4
    await source.close()
    assert sum(array.is_deleted() for array in staged) == 8

    source = await StepClient.connect(worker.channel)
    await assert_serves(source)
    assert all([(await source.offer(1, whole, peer)).address for peer in "abcd"])


async def test_a_source_may_hold_half_of_the_targets_staging_and_then_waits(source, target):
    await assert_serves(source)
    whole = range(MAX_MODEL_LEN // BLOCK_SIZE)
    offers = [await source.offer(1, whole, peer) for peer in "aaab"]
    await target.send({2: 1}, added=[new_sequence(2, [1])], awaits_masks=True)  # No write can pass it.
    offered = staged_arrays()
    for each in offers:
        await target.send_pull(each, whole)
    await asyncio.sleep(0.3)
    assert len(staged_arrays()) - len(offered) == 3 * 2  # Each has two pieces.
    await target.send_masks(1, {})
    assert [(await target.read("pulled")).error for _ in offers] == [""] * 4


async def test_a_worker_with_no_staging_compiles_no_copies_and_moves_nothing():
    replica = toy_replica(toy_settings(kv_staging_tokens=0, max_num_batched_tokens=4))
    assert not [key for key in replica._device.compiled if key.name.startswith(("gather", "write"))]
    assert replica.description.endswith("no room for KV transfers")
    async with serving(replica) as worker:
        client = await StepClient.connect(worker.channel)
        await assert_serves(client)
        assert "no staging memory" in (await client.offer(1)).error
        assert "no staging memory" in (await client.pull(Offered(transfer_id=1), [0])).error


@on_both_paths
async def test_the_end_of_a_stream_drops_its_pulls(source, other, target):
    await prefill(source, new_sequence(1, [7] * 12))
    await target.send({2: 10}, added=[new_sequence(2, PROMPT)], awaits_masks=True)
    await target.send_pull(await source.offer(1), block_ids := target.blocks[2])
    await asyncio.sleep(0.1)
    target.call.cancel()
    await assert_continues(await StepClient.connect_when_free(other.channel), 1, PROMPT, block_ids)


@on_both_paths
async def test_a_bad_address_costs_only_its_pull(source, other, target, kv_transfer):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        causes = {
            "": "not an IP address",
            f"localhost:{port}": "not an IP address",
            "127.0.0.1:65536": "not an IP address",
            "127.0.0.1:²": "not an IP address",
            f"0.0.0.0:{port}": "one host",
            f"127.0.0.1:{port}": "cannot reach" if kv_transfer == "direct" else "refused",
        }
        if kv_transfer == "direct":
            causes[f"[::1]:{port}"] = "IPv6"
        for key, (address, cause) in enumerate(causes.items()):
            assert cause in (await target.pull(Offered(transfer_id=key, address=address), [0])).error
    assert (await target.pull(Offered(transfer_id=99, address=other.address), [0], 500)).error
    await prefill(source, new_sequence(1, PROMPT))
    await assert_continues(target, 1, PROMPT, (await hand_over(source, target, 1))[1])


@on_both_paths
@pytest.mark.parametrize(
    ("host", "address", "error"),
    [
        ("::1", "[::1]", ""),
        ("::ffff:127.0.0.1", "127.0.0.1", ""),
        ("", "", "IP address"),
        ("::", "", "one host"),
    ],
)
async def test_a_worker_on_every_interface_offers_where_it_was_reached(other, host, address, error):
    client = await StepClient.connect(other.channel, worker_host=host)
    await assert_serves(client)
    offered = await client.offer(1)
    assert offered.address.rpartition(":")[0] == address
    assert error in offered.error


@pytest.mark.parametrize("kind", ["offer", "pull"])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"block_ids": []}, "the number of"),
        ({"block_ids": range(17)}, "the number of"),
        ({"block_ids": [64]}, "each of"),
        ({"block_ids": [1, 1]}, "distinct"),
        ({"transfer_id": 1}, "already begun"),
        ({"peer_placement": {"num_shards": 1, "layer_stages": [0]}}, "the number of devices"),
        ({"peer_placement": {"layer_stages": [0], "hosts": [0]}}, "0 shards"),
        ({"peer_placement": {"num_shards": 1, "layer_stages": [1], "hosts": [0]}}, "each layer a stage"),
    ],
)
async def test_a_bad_transfer_ends_only_its_stream(worker, client, kind, changes, cause):
    await client.pull(Offered(transfer_id=1), [0])
    await client.write(**{kind: {"transfer_id": 2, "block_ids": [0]} | changes})
    await assert_ends(client.call, INVALID, cause)
    await assert_serves(await StepClient.connect(worker.channel))


async def test_an_offer_of_an_unknown_sequence_is_refused(client):
    await client.write(offer={"transfer_id": 1, "sequence_id": 5, "block_ids": [0]})
    await assert_ends(client.call, INVALID, "sequence 5 is unknown")


async def test_open_transfers_are_bounded(client):
    await client.send({1: 1}, added=[new_sequence(1, [1])], awaits_masks=True)
    for key in range(1025):
        await client.write(offer={"transfer_id": key, "sequence_id": 1, "block_ids": [0]})
    assert await client.call.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "1024 transfers" in await client.call.details()


async def test_heartbeats_say_how_much_staging_room_is_held(worker):
    async with asyncio.timeout(60):
        client = await StepClient.connect(worker.channel, heartbeat_interval_ms=5)
        await client.step({1: len(PROMPT)}, added=[new_sequence(1, PROMPT)])
        offered = await client.offer(1)
        while not (held := (await client.read("heartbeat")).staging_blocks_used):
            pass
        assert held >= len(client.blocks[1])
        await client.end(offered)
        while (await client.read("heartbeat")).staging_blocks_used:
            pass
